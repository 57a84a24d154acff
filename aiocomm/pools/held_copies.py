"""Holds `Executor.submit` back while the copies of its arguments take much memory."""

from __future__ import annotations

import collections
import threading

from aiocomm._system.cpython.running_loop import running_loop_or_none
from aiocomm.pools.values.forms import Packed, size_of

MOST_BYTES = 256 << 20
PATIENCE_SECONDS = 1.0


class HeldCopies:
    """Any thread may use it. A copy that several calls share counts once."""

    def __init__(self) -> None:
        self._nbytes = 0
        self._holders: collections.Counter[int] = collections.Counter()  # by the id of a buffer
        self._has_shrunk = threading.Condition()
        self._is_stalled = False

    def add(self, packed: Packed) -> None:
        self._count(packed, 1)

    def remove(self, packed: Packed) -> None:
        with self._has_shrunk:
            self._count(packed, -1)
            self._is_stalled = False
            self._has_shrunk.notify_all()

    def wait_for_room(self) -> None:
        """Wait only while calls keep ending, since they may need something of the caller first."""
        if self._nbytes > MOST_BYTES and running_loop_or_none() is None:
            with self._has_shrunk:
                while self._nbytes > MOST_BYTES and not self._is_stalled:
                    self._is_stalled = not self._has_shrunk.wait(PATIENCE_SECONDS)

    def _count(self, packed: Packed, change: int) -> None:
        with self._has_shrunk:
            self._nbytes += change * len(packed[0])
            for buffer in packed[1]:
                before = self._holders.pop(id(buffer), 0)
                if before + change:
                    self._holders[id(buffer)] = before + change
                if not (before and before + change):
                    self._nbytes += change * size_of((b"", [buffer]))
