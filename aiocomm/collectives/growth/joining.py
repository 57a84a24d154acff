"""The newcomer's side of `grow`: it waits at the members' doors until it has been admitted."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

from aiocomm._fast import Request, Traffic
from aiocomm._text import quote_reason
from aiocomm.address import Address
from aiocomm.collectives.contexts import Contexts
from aiocomm.collectives.entrance.door import OTHER_RELEASE, OTHER_REPRODUCIBLE
from aiocomm.collectives.entrance.line import Line
from aiocomm.collectives.lifecycle import CommunicatorLifecycle
from aiocomm.collectives.recovery.agreement import PROOF_SECONDS
from aiocomm.collectives.rendezvous.client import listen_facing, resolve_wildcard
from aiocomm.collectives.rendezvous.records import COLLECTIVES_VERSION, read_record
from aiocomm.core.dialer import knock
from aiocomm.core.handshake import Challenge
from aiocomm.core.listener import RefusalError
from aiocomm.errors import (
    AiocommError,
    AuthenticationError,
    ConfigError,
    MismatchError,
    PeerFailedError,
    ProtocolError,
    StateError,
)
from aiocomm.transports.sockets import OUT_OF_RESOURCES

_LAST_WORD_SECONDS = 2 * PROOF_SECONDS


class NoDoorError(PeerFailedError):
    """None of the ranks that a newcomer knows of is in the job."""


class Joining:
    """One try at joining the job whose communicators have `key`, by way of `addresses`."""

    def __init__(
        self, comm: CommunicatorLifecycle, key: bytes, addresses: Sequence[Address]
    ) -> None:
        self._comm = comm
        self._key = key
        self._addresses = addresses
        self._job, self._worker = comm._job, comm._job.worker
        self._changes = self._job.door.changes
        self._knocks: list[Request[None]] = []
        self._unanswered = len(addresses)
        self._refusals: list[Exception] = []
        self._lines: dict[Line, tuple[Address, str]] = {}
        """For each open line, the member's address, and this side's on the route to it."""
        self._contexts: dict[Line, Contexts] = {}
        self._inbox: collections.deque[tuple[Line, Any]] = collections.deque()

    async def run(self) -> None:
        """Return once the communicator has been admitted. It must run in an asyncio task."""
        try:
            for address in self._addresses:
                self._knocks.append(self._worker._engine.run(self._knock(address), "knock"))
                self._knocks[-1].release()
            while not await self._obey(*await self._next_message()):
                pass
        finally:
            for line in self._lines:
                line.close()
            if self._worker._engine.is_on_thread():
                for knocking in self._knocks:
                    knocking.cancel()
                for contexts in self._contexts.values():
                    contexts.close(*Traffic)

    async def _knock(self, address: Address) -> None:
        options = self._worker._options

        def words(challenge: Challenge) -> list[object]:
            proof = challenge.proof_of(self._key)
            return [COLLECTIVES_VERSION, self._job.rank, proof, options.reproducible]

        try:
            link = await knock(options, address, words)
            line = Line(self._worker._engine, link, self._on_message, self._on_end)
            self._lines[line] = address, link.socket.getsockname()[0]
            line.start()
        except (RefusalError, AiocommError, OSError) as error:
            self._refusals.append(error)
        self._unanswered -= 1
        self._changes.notify()

    def _on_message(self, line: Line, message: Any) -> None:
        self._inbox.append((line, message))
        self._changes.notify()

    def _on_end(self, line: Line) -> None:
        del self._lines[line]
        self._changes.notify()

    async def _next_message(self) -> tuple[Line, Any]:
        await self._changes.until(
            lambda: self._inbox or self._job.is_closed or not (self._lines or self._unanswered)
        )
        self._check_open()
        if not self._inbox:
            raise self._why_nobody_answers()
        return self._inbox.popleft()

    def _check_open(self) -> None:
        if self._job.is_closed:
            raise StateError("the communicator was closed while it was joining")

    def _why_nobody_answers(self) -> Exception:
        for error in self._refusals:
            if isinstance(error, RefusalError) and str(error) == OTHER_RELEASE:
                return ConfigError("the job runs another release of aiocomm; install the same one")
            if isinstance(error, RefusalError) and str(error) == OTHER_REPRODUCIBLE:
                own = self._worker._options.reproducible
                return MismatchError(f"the job has reproducible={not own}; pass that to join too")
            if isinstance(error, OSError) and error.errno in OUT_OF_RESOURCES:
                return error
        for error in self._refusals:
            if isinstance(error, AuthenticationError):
                return AuthenticationError(f"the invitation was refused, and may be stale: {error}")
        cause = f" ({quote_reason(self._refusals[0])})" if self._refusals else ""
        return NoDoorError(
            "the invitation is stale, or this machine cannot reach the job: no rank that it names "
            f"answers for the job any more{cause}; take a new one from a running rank"
        )

    async def _obey(self, line: Line, message: Any) -> bool:
        """Do what a member has asked, and return whether that has ended in admission."""
        match message:
            case ["ready?", list(candidates)]:
                if line in self._lines:
                    await self._get_ready(line, candidates)
            case ["plan", list(members), list(firsts), list(records), int(voters)]:
                if line in self._contexts:
                    known = dict(zip(members, map(read_record, records), strict=True))
                    self._job.learn_records(known)
                    contexts = self._contexts.pop(line)
                    self._comm._join_as_newcomer(contexts, members, firsts, self._key, voters)
                    return await self._attempt(line)
            case ["verdict", _]:
                pass  # It is about an attempt that has ended.
            case ["failed", str(reason)]:
                raise PeerFailedError(f"the job takes this rank for failed: {quote_reason(reason)}")
            case _:
                raise ProtocolError("a rank of the job sent a message that cannot be read")
        return False

    async def _get_ready(self, line: Line, candidates: list[int]) -> None:
        member, source = self._lines[line]
        if self._job.rank not in self._job.records:
            own = resolve_wildcard(await listen_facing(self._worker, member, source), member)
            self._job.learn_records({self._job.rank: self._job.open(own, 0)})
        if line in self._contexts:
            self._contexts[line].close(*Traffic)
        contexts = self._contexts[line] = Contexts(self._job, candidates)
        line.send(*self._job.records[self._job.rank]._replace(first_context=contexts.first))

    async def _attempt(self, sponsor: Line) -> bool:
        """Connect, and wait for the verdict. It alone counts, even if connecting has failed."""
        comm, membership = self._comm, self._comm._membership
        verdict = membership.verdict
        assert verdict is not None
        is_connecting = True

        async def connect() -> None:
            nonlocal is_connecting
            with contextlib.suppress(AiocommError, OSError):
                await comm._connect()
            is_connecting = False
            self._changes.notify()

        def is_over() -> bool:
            for line, message in self._inbox:
                if line is sponsor and message in (["verdict", True], ["verdict", False]):
                    verdict.learn(message[1])
            # Another member that asks has left this attempt behind, or belongs to another group.
            is_overtaken = bool(self._inbox) and (membership.is_broken or not sponsor.is_open)
            return verdict.outcome is not None or verdict.is_closed or is_overtaken

        comm._engine.run(connect(), "join").release()
        await self._changes.until(lambda: is_over() or not sponsor.is_open)
        await self._changes.until(is_over, _LAST_WORD_SECONDS)
        await self._changes.until(lambda: not (verdict.outcome and is_connecting))
        self._check_open()
        if not verdict.outcome:
            comm._go_back_to_waiting()
        return bool(verdict.outcome)
