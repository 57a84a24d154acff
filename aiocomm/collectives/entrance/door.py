"""Where newcomers wait at one member, until a `grow` admits them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from aiocomm.collectives.changes import Changes
from aiocomm.collectives.entrance.line import Line
from aiocomm.collectives.ranks import is_newcomer
from aiocomm.collectives.rendezvous.records import COLLECTIVES_VERSION, AddressRecord, read_record
from aiocomm.core.handshake import Challenge
from aiocomm.core.listener import RefusalError
from aiocomm.core.worker import Worker
from aiocomm.transports.wireup import HandshakeLink

ANSWER_SECONDS = 2.0
"""A newcomer that takes longer to say that it is ready is passed over, until it has said so."""

OTHER_RELEASE = "release"
OTHER_REPRODUCIBLE = "reproducible"

_KNOCKING_SECONDS = 0.1
_KNOCKING_PAUSE_SECONDS = 0.001


@dataclass
class _Visitor:
    key: bytes
    line: Line
    owes_answer: bool = False
    record: AddressRecord | None = None


class Door:
    """A newcomer is known by its number in the job, which it has chosen itself.

    Args:
        worker: The job's worker.
        open_keys: Gives the keys of the job's open communicators.
    """

    def __init__(self, worker: Worker, open_keys: Callable[[], Collection[bytes]]) -> None:
        self.changes = Changes()
        self._worker = worker
        self._open_keys = open_keys
        self._visitors: dict[int, _Visitor] = {}
        self._reserved: set[int] = set()
        self._connections_seen = 0

    def on_knock(self, knock: list[Any], challenge: Challenge) -> Callable[[HandshakeLink], None]:
        """Return what takes over the connection, or raise `RefusalError`."""
        match knock:
            case [version, *_] if version != COLLECTIVES_VERSION:
                raise RefusalError(OTHER_RELEASE)
            case [_, int(member), bytes(proof), bool(reproducible)] if is_newcomer(member):
                for key in self._open_keys():
                    if hmac.compare_digest(proof, challenge.proof_of(key)):
                        if reproducible != self._worker._options.reproducible:
                            raise RefusalError(OTHER_REPRODUCIBLE)
                        return functools.partial(self._let_wait, member, key)
        raise RefusalError("no such job here")

    def may_have_visitors(self, key: bytes) -> bool:
        """Whether a newcomer waits, or a connection has come that may be one's."""
        return self._has_new_connections() or bool(self._visitors and self.waiting(key))

    async def let_knocks_end(self) -> None:
        """Give new connections a moment for their handshakes, once each.

        A handshake takes several turns of the loop, which a busy rank may run only once a step.
        """
        listener = self._worker._listener
        if listener is not None and self._has_new_connections():
            self._connections_seen = listener.accept_waiting()
            loop = asyncio.get_running_loop()
            deadline = loop.time() + _KNOCKING_SECONDS
            while listener.unauthenticated and loop.time() < deadline:
                await self.changes.until(bool, _KNOCKING_PAUSE_SECONDS)

    def waiting(self, key: bytes) -> list[int]:
        """Return the newcomers that could be admitted now, in the order in which they came."""
        visitors = self._visitors.items()
        return [
            member
            for member, each in visitors
            if each.key == key and not (each.owes_answer or member in self._reserved)
        ]

    @contextlib.contextmanager
    def reserving(self, members: Iterable[int]) -> Iterator[list[int]]:
        """Give those of `members` that no other `grow` of this process is admitting.

        A newcomer could not tell two of them apart on one line, and would mix up their messages.
        """
        free = [member for member in members if member not in self._reserved]
        self._reserved.update(free)
        try:
            yield free
        finally:
            self._reserved.difference_update(free)
            self.changes.notify()

    async def ask(self, members: Iterable[int], everyone: list[int]) -> dict[int, AddressRecord]:
        """Have `members` get ready for messages from `everyone`. Return those that have done so."""
        asked = {member: self._visitors[member] for member in members if member in self._visitors}
        for visitor in asked.values():
            if not visitor.owes_answer:
                visitor.owes_answer, visitor.record = True, None
                visitor.line.send("ready?", everyone)
        await self.changes.until(
            lambda: not any(each.owes_answer and each.line.is_open for each in asked.values()),
            ANSWER_SECONDS,
        )
        return {member: each.record for member, each in asked.items() if each.record is not None}

    def tell(self, member: int, *message: object) -> None:
        if member in self._visitors:
            self._visitors[member].line.send(*message)

    def is_here(self, member: int) -> bool:
        return member in self._visitors

    def dismiss(self, member: int) -> None:
        if (visitor := self._visitors.pop(member, None)) is not None:
            visitor.line.close()
            self.changes.notify()

    def dismiss_stale(self) -> None:
        """Send away the newcomers for which no communicator is open any more."""
        keys = self._open_keys()
        for member in [member for member, each in self._visitors.items() if each.key not in keys]:
            self.dismiss(member)

    def close(self) -> None:
        for member in list(self._visitors):
            self.dismiss(member)

    def _has_new_connections(self) -> bool:
        listener = self._worker._listener
        if listener is None:
            return False
        count = listener.accept_waiting()
        if not listener.unauthenticated:
            self._connections_seen = count
        return count != self._connections_seen

    def _let_wait(self, member: int, key: bytes, link: HandshakeLink) -> None:
        self.dismiss(member)
        on_message = functools.partial(self._on_message, member)
        line = Line(self._worker._engine, link, on_message, lambda _: self.dismiss(member))
        self._visitors[member] = _Visitor(key, line)
        line.start()
        self.dismiss_stale()
        self.changes.notify()

    def _on_message(self, member: int, line: Line, message: Any) -> None:
        visitor = self._visitors[member]
        visitor.record, visitor.owes_answer = read_record(message), False
        self.changes.notify()
