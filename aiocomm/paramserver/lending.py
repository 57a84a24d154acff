"""Accounts for the memory that replies hold until they have left."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aiocomm.paramserver.shard import Array


class Lane:
    """Room for copies. One that is larger than all of it may still be made, alone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.line = asyncio.Lock()

    def has_room(self, nbytes: int) -> bool:
        return self.held == 0 or self.held + nbytes <= self.limit


@dataclass
class Version:
    """An array that holds a part's values, and the number of replies that are sent from it."""

    values: Array | None
    readers: int = 0
    lane: Lane | None = None  # It is charged `nbytes` until the last reader has gone.
    nbytes: int = 0


_Loan = tuple[Lane, int, Sequence[Version]]


class Loans:
    """A loan ends when its reply is dropped, which the engine does once the reply has left."""

    def __init__(self, on_shortage: Callable[[], None]) -> None:
        self.waiters = 0
        self._on_shortage = on_shortage
        self._loop = asyncio.get_running_loop()
        self._open: dict[int, tuple[weakref.ref[Array], _Loan]] = {}
        self._dropped: deque[weakref.ref[Array]] = deque()
        self._changed = asyncio.Event()

    def open(self, reply: list[Array], lane: Lane, nbytes: int, lent: Sequence[Version]) -> int:
        """Charge `lane` and pin the `lent` versions for as long as `reply` lives."""
        lane.held += nbytes
        for version in lent:
            version.readers += 1
        witness = weakref.ref(reply[0], self._on_dropped)
        self._open[id(witness)] = witness, (lane, nbytes, lent)
        return id(witness)

    def cancel(self, loan: int) -> None:
        """End the loan of a reply that will not be sent, which a traceback may keep alive."""
        self._end(loan)
        self.wake()

    def collect(self) -> None:
        while self._dropped:
            witness = self._dropped.popleft()
            self._end(id(witness))

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def wait_until(self, is_ready: Callable[[], bool]) -> None:
        self.waiters += 1
        try:
            while True:
                self.collect()
                if is_ready():
                    return
                self._on_shortage()
                await self._changed.wait()
        finally:
            self.waiters -= 1

    def _on_dropped(self, witness: weakref.ref[Array]) -> None:
        # This may run on any thread.
        self._dropped.append(witness)
        if self.waiters and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.wake)

    def _end(self, loan: int) -> None:
        if loan not in self._open:
            return
        _, (lane, nbytes, lent) = self._open.pop(loan)
        lane.held -= nbytes
        for version in lent:
            version.readers -= 1
            if version.readers == 0 and version.lane is not None:
                version.lane.held -= version.nbytes
