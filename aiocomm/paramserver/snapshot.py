"""A shard as it was at one moment, which one thread reads while another goes on updating it."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np

from aiocomm.arrays import placeholder
from aiocomm.paramserver.shard import Array, Part, Rows, SaveInTheWayError, Shard

# The smallest parts are simply copied, up to this much in all.
COPIED_BYTES = 32 << 20
_PIECE_BYTES = 1 << 20
# Each piece searches all the kept rows of its part, so a large part has large pieces.
_MOST_PIECES = 128
_KEPT_FRACTION = 1 / 8


class Snapshot:
    """Make it between two updates, and close it whatever happens, since updates may wait for it.

    Attributes:
        shard: The shard's fields and step counts. Its parts' values come only from `pieces`.
        applied: The record of applied gradients.
    """

    def __init__(self, shard: Shard) -> None:
        self._live = shard
        self.applied = shard.applied.pairs()
        parts = {name: dataclasses.replace(part) for name, part in shard.parts.items()}
        self.shard = dataclasses.replace(shard, parts=parts)
        self._copies: dict[str, dict[str, Array]] = {}
        self._guards: dict[str, _Guard] = {}
        total = 0
        for name, part in sorted(shard.parts.items(), key=lambda item: item[1].nbytes):
            total += part.nbytes
            if total <= COPIED_BYTES:
                self._copies[name] = {role: each.flatten() for role, each in part.arrays().items()}
            else:
                self._guards[name] = _Guard(part)
            # Holding its values would keep them alive after an update has replaced them.
            parts[name].values = placeholder(part.values.shape, part.values.dtype)
        shard.before_step = {name: guard.before_step for name, guard in self._guards.items()}

    def pieces(self) -> Iterator[tuple[str, int, dict[str, Array]]]:
        """Yield a part's name, the place of an element, and its arrays from there on, by role."""
        for name, guard in self._guards.items():
            for start, arrays in guard.pieces():
                yield name, start, arrays
        self.close()
        while self._copies:
            name, arrays = self._copies.popitem()
            yield name, 0, arrays

    def close(self) -> None:
        for guard in self._guards.values():
            guard.close()
        self._live.before_step = {}


class _Guard:
    """Keeps the old contents of the rows that are updated before the reader has got to them.

    An update that it has no room for must wait until the part has been read.
    """

    def __init__(self, part: Part) -> None:
        self._part = part
        width = math.prod(part.values.shape[1:])
        row_bytes = width * sum(array.itemsize for array in part.arrays().values())
        # Rows that are larger than a piece are read by element, and none is kept.
        self._keeps_rows = 0 < row_bytes <= _PIECE_BYTES and part.values.ndim > 0
        self._width = width if self._keeps_rows else 1
        self._length = part.values.size // self._width
        room = int(part.nbytes * _KEPT_FRACTION / (row_bytes + 8)) if self._keeps_rows else 0
        # The pages of these arrays are not allocated until they are used.
        self._is_kept = np.zeros(self._length // 8 + 1 if room else 0, np.uint8)
        self._kept_rows = np.empty(room, np.int64)
        self._kept = {role: self._empty(room, each) for role, each in part.arrays().items()}
        self._kept_count = 0
        self._unread_from = 0
        self._lock = threading.Lock()
        self._finished: Future[None] = Future()
        self._finished.set_running_or_notify_cancel()  # One waiter must not cancel it for all.

    def before_step(self, rows: Rows | None) -> None:
        with self._lock:
            if self._unread_from < self._length and not self._keep(rows):
                raise SaveInTheWayError(self._finished)

    def pieces(self) -> Iterator[tuple[int, dict[str, Array]]]:
        count = min(_MOST_PIECES, self._part.nbytes // _PIECE_BYTES) or 1
        stride = -(-self._length // count) or 1
        buffers = {role: self._empty(stride, each) for role, each in self._kept.items()}
        for start in range(0, self._length, stride):
            stop = min(start + stride, self._length)
            arrays = {role: buffer[: stop - start] for role, buffer in buffers.items()}
            # An update may tear a row here, but only one that it has kept first.
            self._copy_out(slice(start, stop), arrays)
            with self._lock:
                kept_rows = self._kept_rows[: self._kept_count]
                [places] = ((kept_rows >= start) & (kept_rows < stop)).nonzero()
                for role, array in arrays.items():
                    array[kept_rows[places] - start] = self._kept[role][places]
                self._unread_from = stop
            yield start * self._width, arrays
        self.close()

    def close(self) -> None:
        with self._lock:
            self._unread_from = self._length
            self._kept, self._kept_rows = {}, np.empty(0, np.int64)
            self._is_kept = np.empty(0, np.uint8)
        if not self._finished.done():
            self._finished.set_result(None)

    def _keep(self, rows: Rows | None) -> bool:
        if rows is None or len(self._kept_rows) == 0:
            return False
        rows = rows[rows.searchsorted(self._unread_from) :]
        rows = rows[self._is_kept[rows >> 3] >> (rows & 7) & 1 == 0]
        places = slice(self._kept_count, self._kept_count + len(rows))
        if places.stop > len(self._kept_rows):
            return False
        for role, array in self._part.arrays().items():
            array.reshape(-1, self._width).take(rows, 0, self._kept[role][places], "clip")
        np.bitwise_or.at(self._is_kept, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
        self._kept_rows[places] = rows
        self._kept_count = places.stop
        return True

    def _copy_out(self, rows: slice, targets: dict[str, Array]) -> None:
        for role, array in self._part.arrays().items():
            np.copyto(targets[role], array.reshape(-1, self._width)[rows])

    def _empty(self, rows: int, like: Array) -> Array:
        return np.empty((rows, self._width), like.dtype)
