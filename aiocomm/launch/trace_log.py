"""The memory into which one rank records its spans. It outlives the rank, however that ends."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from aiocomm._system.linux import memory_files

CAPACITY = 1 << 16
"""How many of a rank's latest spans are kept."""

UNFINISHED = 0
OUTCOMES = {UNFINISHED: "unfinished when its process ended", 2: "failed", 3: "cancelled"}
"""What a span's `state` says, unless it finished well."""

# This is the layout of the engine's `TraceSpan`.
_NUMBERS = "start", "end", "worker", "peer", "number", "size"
_SPAN = np.dtype(
    [*((name, "u8") for name in _NUMBERS), ("kind", "u1"), ("state", "u1"), ("name", "S46")]
)


class TraceLog:
    """A rank's replacement goes on in the same log."""

    def __init__(self) -> None:
        # One slot holds the count, and a killed rank may have been halfway through another.
        self.descriptor = memory_files.create_sealed((CAPACITY + 2) * _SPAN.itemsize)
        self.variable = f"{os.getpid()} {self.descriptor} {os.fstat(self.descriptor).st_ino}"
        self.memory = mmap.mmap(self.descriptor, 0)
        self._slots = np.frombuffer(self.memory, _SPAN)

    @property
    def dropped(self) -> int:
        """How many older spans have been overwritten."""
        return max(0, self._count - CAPACITY)

    def note_exit(self, seconds: float) -> None:
        """End the spans that the process has left open, at that `time.monotonic()`."""
        spans = self._slots[1 : 1 + self._count]
        is_open = spans["end"] == 0
        spans["end"][is_open] = np.maximum(spans["start"][is_open], np.uint64(seconds * 1e9))

    def spans(self) -> Any:
        """Return those that are kept, in the order of their starts."""
        kept = self._slots[1 + np.arange(self.dropped, self._count) % (CAPACITY + 1)]
        return kept[np.argsort(kept["start"], kind="stable")]

    @property
    def _count(self) -> int:
        return int(self._slots[0]["start"])
