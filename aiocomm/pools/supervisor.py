"""All that `Pool` and `Executor` have in common: a worker, its processes and their calls."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from aiocomm._fast import critical
from aiocomm._system.cpython.processes import pickling_for_new_process
from aiocomm.core.worker import Worker
from aiocomm.errors import AiocommError, EndpointClosedError, PeerFailedError
from aiocomm.keywords import WorkerOptions
from aiocomm.launch.job import KILL_AFTER_SECONDS
from aiocomm.pools import protocol
from aiocomm.pools.balancer import Balancer
from aiocomm.pools.calls import PendingCall
from aiocomm.pools.slot import Slot, log
from aiocomm.pools.starter import Starter, own_options
from aiocomm.pools.uploads import send_upload


class Supervisor:
    """Any thread may make one. After that it belongs to the loop that starts it.

    Attributes:
        slots: Those that have not given up, by index.
        make_refusal: Once no call can run any more, it makes the error that says why.
    """

    def __init__(
        self,
        size: int,
        setup: Callable[..., object] | None,
        args: Sequence[Any],
        concurrency: int,
        options: WorkerOptions,
        variables: Mapping[str, str],
        spins: bool = True,
    ) -> None:
        # This is imported late, so that `import aiocomm` does not load cloudpickle.
        from aiocomm.pools.values.catalog import Catalog

        options = own_options(options)
        self.worker = Worker(**options)
        if not spins:
            self.worker.set_option("spin", 0)
        self.catalog = Catalog()
        self.balancer = Balancer(size, concurrency)
        self.make_refusal: Callable[[], AiocommError] | None = None
        self._args = args  # They own the descriptors that each process inherits.
        with pickling_for_new_process() as descriptors:
            parts = None if setup is None else self.catalog.pack_call(setup, tuple(args), {}, True)
        self._starter = Starter(options, concurrency, variables, descriptors)
        self.slots = {
            index: Slot(index, self._starter, self.balancer, parts) for index in range(size)
        }
        self._tasks: list[asyncio.Task[None]] = []
        self._started = asyncio.Event()
        self._drained = asyncio.Event()
        self._setup_error: BaseException | None = None

    async def start(self) -> None:
        """Start the processes, and wait until each has run its setup. If this fails, `abort`."""
        await self._starter.listen(self.worker)
        upload = functools.partial(send_upload, self.balancer, self.catalog.pack_item)
        self.worker.register(protocol.ITEMS_HANDLER, upload)
        self.worker._at_loop_end[self] = self.kill
        self._tasks.append(asyncio.create_task(self._starter.accept_all(self.worker)))
        for slot in self.slots.values():
            self._tasks.append(asyncio.create_task(self._fill(slot), name="aiocomm pool's slot"))
        await self._started.wait()
        if self.make_refusal is not None:
            raise self._setup_error or self.make_refusal()

    def calls(self) -> Iterator[PendingCall]:
        """Yield every call that has not ended. Those that have not been sent come first."""
        yield from self.balancer.waiting()
        for slot in self.slots.values():
            if slot.member is not None:
                yield from slot.member.calls.values()

    @critical
    def fail_streams(self) -> None:
        """A stream lasts as long as its reader likes, so `drain` should not wait for one."""
        for call in [call for call in self.calls() if call.mode == protocol.STREAM]:
            call.fail(closed_error())

    async def drain(self, timeout: float | None) -> None:
        """Wait until no call is left that anyone wants, or for `timeout` seconds."""

        def look() -> None:
            if not any(call.is_wanted and not call.is_cancelled for call in self.calls()):
                self._drained.set()

        self.balancer.on_end = look
        look()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._drained.wait(), timeout)

    async def close(self) -> None:
        """Like `abort`, but first let the processes exit by themselves and flush their files."""
        try:
            self.stop(closed_error)
            is_busy = any(self.calls())
            exits = []
            for slot in self.slots.values():
                if slot.member is not None and slot.process is not None:
                    slot.member.hang_up()
                    exits.append(slot.process.returncode)
            if exits:
                patience = self.worker.get_option("close_timeout")
                await asyncio.wait(exits, timeout=KILL_AFTER_SECONDS if is_busy else patience)
        finally:
            await self.abort()

    async def abort(self) -> None:
        """Fail every call, kill the processes, and wait until they have gone."""
        self.stop(closed_error)
        self.kill()
        self._args = ()
        endings: list[asyncio.Future[Any]] = [*self._tasks]
        endings += [slot.process.returncode for slot in self.slots.values() if slot.process]
        for task in self._tasks:
            task.cancel()
        try:
            await self.worker._shut_down(in_order=False)
        finally:
            if not all(ending.done() for ending in endings):
                await asyncio.wait(endings)

    def kill(self) -> None:
        """Any thread may call this."""
        for slot in list(self.slots.values()):
            slot.is_stopping = True
            if slot.process is not None:
                slot.process.kill()

    @critical
    def stop(self, make_refusal: Callable[[], AiocommError]) -> None:
        """Fail every call, and replace no more processes."""
        self.make_refusal = self.make_refusal or make_refusal
        self._started.set()
        for slot in self.slots.values():
            slot.is_stopping = True
        for call in list(self.calls()):
            call.fail(self.make_refusal())
        self._drained.set()
        self.balancer.stop()

    async def _fill(self, slot: Slot) -> None:
        try:
            error = await slot.keep_filled(self._note_ready)
        except asyncio.CancelledError:  # Perhaps by the end of `asyncio.run`.
            self.stop(closed_error)
            raise
        if error is not None:
            self._give_up(slot, error)

    def _note_ready(self) -> None:
        if all(slot.has_been_ready for slot in self.slots.values()):
            self._started.set()

    @critical
    def _give_up(self, slot: Slot, error: BaseException) -> None:
        del self.slots[slot.index]
        make_refusal = functools.partial(gave_up, error)
        if not self._started.is_set():
            self._setup_error = error
            self.stop(make_refusal)
        elif self.slots:
            log.error("the pool goes on with one process fewer: %s", error)
        else:
            self.stop(make_refusal)
        for call in self.balancer.pinned_to(slot.index):
            call.fail(make_refusal())


def closed_error() -> EndpointClosedError:
    return EndpointClosedError("the pool was closed before this call had finished")


def gave_up(cause: BaseException) -> PeerFailedError:
    reason = f"{type(cause).__name__}: {cause}"
    error = PeerFailedError(f"the pool has given up starting a process, after {reason}")
    error.__cause__ = cause
    return error
