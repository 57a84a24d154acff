"""One place in a pool: it starts a process, and another whenever that dies."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from aiocomm._fast import critical
from aiocomm.core.reconnecting import back_off
from aiocomm.errors import PeerFailedError
from aiocomm.launch.exits import describe_end
from aiocomm.launch.job import KILL_AFTER_SECONDS
from aiocomm.launch.tied_process import TiedProcess
from aiocomm.pools import protocol
from aiocomm.pools.balancer import Balancer
from aiocomm.pools.calls import PendingCall
from aiocomm.pools.member import Member
from aiocomm.pools.starter import Starter
from aiocomm.pools.values.forms import CallParts, Packed

log = logging.getLogger("aiocomm.pool")

MOST_FAILED_SETUPS = 5
MOST_EARLY_DEATHS = 20  # of processes that had finished their setup, and had started no call
MOST_DEATHS_PER_CALL = 3
_EARLY_SECONDS = 1.0


class _Setup(PendingCall):
    def __init__(self, parts: CallParts) -> None:
        super().__init__(parts)
        self.mode = protocol.SETUP
        self.error: asyncio.Future[BaseException | None] = asyncio.Future()

    def on_result(self, packed: Packed) -> None:
        self.error.set_result(None)

    def on_error(self, error: BaseException) -> None:
        self.error.set_result(error)


class Slot:
    """Its task runs `keep_filled`.

    Attributes:
        member: The connection to its process, from the end of the setup until the process's calls
            have been failed.
        is_stopping: Set this before ending the process, and it is not replaced.
    """

    def __init__(
        self, index: int, starter: Starter, balancer: Balancer, setup: CallParts | None
    ) -> None:
        self.index = index
        self.process: TiedProcess | None = None
        self.member: Member | None = None
        self.has_been_ready = self.is_stopping = False
        self._starter = starter
        self._balancer = balancer
        self._setup = setup
        self._failed_setups = self._early_deaths = 0
        self._delays = back_off()

    async def keep_filled(self, on_ready: Callable[[], None]) -> BaseException | None:
        """Run until it is stopped, or return the error that makes it give up."""
        while True:
            if delay := next(self._delays):
                await asyncio.sleep(delay)
            if self.is_stopping:
                return None
            error = await self._run_process(on_ready)
            if self._failed_setups >= MOST_FAILED_SETUPS or self._early_deaths >= MOST_EARLY_DEATHS:
                return error
            if not self.is_stopping:
                log.warning("replacing a process: %s: %s", type(error).__name__, error)

    async def _run_process(self, on_ready: Callable[[], None]) -> BaseException:
        """Return how the process ended."""
        try:
            newcomer = self._starter.start(self.index)
        except (OSError, RuntimeError) as error:  # The system has no process or thread to spare.
            return self._note_raised(error)
        process = self.process = newcomer.process
        try:
            if (member := await newcomer.member()) is None:
                self._failed_setups += 1
                return await _death_of(process, " as it started")
            reader = asyncio.ensure_future(member.start_reading())
            try:
                if (failure := await self._set_up(member, process, reader)) is not None:
                    return failure
                return await self._serve(member, process, reader, on_ready)
            finally:
                member.hang_up()
        finally:
            process.kill()
            newcomer.claims.release_memory()

    def _note_raised(self, error: BaseException) -> BaseException:
        # The first time, it is a mistake in the program. Later, something may have gone away.
        self._failed_setups += 1 if self.has_been_ready else MOST_FAILED_SETUPS
        return error

    async def _set_up(
        self, member: Member, process: TiedProcess, reader: asyncio.Future[None]
    ) -> BaseException | None:
        if self._setup is None:
            return None
        setup = _Setup(self._setup)
        critical(member.send)([setup])
        await _first_of(setup.error, reader, process.returncode)
        if not setup.error.done():
            self._failed_setups += 1
            return await _death_of(process, " during its setup")
        if (error := setup.error.result()) is None:
            return None
        member.hang_up()  # It exits by itself, with what it has printed.
        await asyncio.wait([process.returncode], timeout=KILL_AFTER_SECONDS)
        await _death_of(process)
        return self._note_raised(error)

    async def _serve(
        self,
        member: Member,
        process: TiedProcess,
        reader: asyncio.Future[None],
        on_ready: Callable[[], None],
    ) -> BaseException:
        ready_at = time.monotonic()
        self.member, self.has_been_ready, self._failed_setups = member, True, 0
        self._balancer.add(member)
        on_ready()
        try:
            await _first_of(reader, process.returncode)
            # Its last replies are still to be read, but a process that it forked may hold the link.
            await asyncio.wait([reader], timeout=KILL_AFTER_SECONDS)
        finally:
            member.hang_up()
            unstarted = self._balancer.remove(member)
        if self.is_stopping:
            await asyncio.wait([process.returncode])
        error = await _death_of(process)
        if member.has_worked or member.calls or time.monotonic() - ready_at > _EARLY_SECONDS:
            self._early_deaths, self._delays = 0, back_off()
        else:
            self._early_deaths += 1
        if unstarted and not member.calls:
            _suspect(unstarted[0], ready_at, error)
        self._fail_running_calls(member, error)
        return error

    @critical
    def _fail_running_calls(self, member: Member, error: PeerFailedError) -> None:
        self.member = None
        for call in member.calls.values():
            call.holder = None
            call.fail(PeerFailedError(f"{error} while it ran this call"))
        self._balancer.note_end()


@critical
def _suspect(call: PendingCall, ready_at: float, error: PeerFailedError) -> None:
    """A call may kill whoever reads it, as by its size. Processes that died together count once."""
    if not call.deaths or ready_at > call.deaths[-1]:
        call.deaths = *call.deaths, time.monotonic()
        if len(call.deaths) == MOST_DEATHS_PER_CALL:
            call.fail(PeerFailedError(f"{error} when it was sent this call, as others had been"))


async def _first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def _death_of(process: TiedProcess, when: str = "") -> PeerFailedError:
    process.kill()
    await asyncio.wait([process.returncode])
    how = describe_end(process.returncode.result())
    return PeerFailedError(f"the pool's process {process.pid} {how}{when}")
