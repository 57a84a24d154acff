"""Which server holds which rows of a parameter, and how a client's arrays are cut to match."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aiocomm._fast import as_array, recycled_array
from aiocomm._kernels.optimizer import (
    PARAMETER_DTYPES,
    add_up_rows,
    rows_ascend_below,
    rows_lie_below,
)
from aiocomm.arrays import check_elements_apart
from aiocomm.errors import MismatchError
from aiocomm.paramserver.shard import Array, Rows, Update, step_dtype

SPLIT_FROM_BYTES = 1 << 20


class Piece(NamedTuple):
    """The rows from `start` up to `stop`, which `server` holds."""

    server: int
    start: int
    stop: int


@dataclass(frozen=True)
class Layout:
    """How one parameter is spread over the servers. `pieces` are in the order of their rows."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: list[Piece]

    @classmethod
    def plan(cls, name: str, array: Array, servers: int) -> Layout:
        """Spread a parameter that has the shape and dtype of `array`."""
        dtype = np.dtype(array.dtype.name) if array.dtype.kind in "iuf" else array.dtype
        if dtype not in PARAMETER_DTYPES:
            allowed = ", ".join(each.name for each in PARAMETER_DTYPES)
            raise MismatchError(f"{name!r} is {array.dtype}; a parameter is one of {allowed}")
        digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()
        home = int.from_bytes(digest[:8], "big")
        length = len(array) if array.ndim else 1
        count = min(servers, length) if array.nbytes >= SPLIT_FROM_BYTES else 1
        pieces = [
            Piece((home + i) % servers, length * i // count, length * (i + 1) // count)
            for i in range(count)
        ]
        return cls(name, dtype, array.shape, pieces)

    def cut(self, whole: Array) -> Iterator[tuple[Piece, Array]]:
        for piece in self.pieces:
            yield piece, whole[piece.start : piece.stop] if self.shape else whole

    def check_rows(self, rows: object) -> Rows:
        given = to_array(rows)
        if not self.shape:
            raise IndexError(f"{self.name!r} is a scalar, so it has no rows")
        if given.size and given.dtype.kind not in "iu":
            raise TypeError(f"rows must be integers, not {given.dtype}")
        chosen = given.astype(np.int64, order="C")
        if not rows_lie_below(chosen, self.shape[0]):
            low, high = int(given.min()), int(given.max())
            raise IndexError(
                f"row {low if low < 0 else high} is out of range: "
                f"{self.name!r} has {self.shape[0]} rows, numbered from 0"
            )
        return chosen

    def shape_of(self, rows: Rows | None) -> tuple[int, ...]:
        return self.shape if rows is None else rows.shape + self.shape[1:]

    def updates(self, gradient: Array, rows: Rows | None) -> list[tuple[int, Update]]:
        """Check a gradient's shape and dtype, and give each server its share.

        A server whose rows are all untouched gets an empty share, so that it counts the step too.
        """
        gradient = self._check_gradient(gradient, self.shape_of(rows))
        if rows is not None:
            gradient, rows = gradient.reshape(rows.size, *self.shape[1:]), rows.reshape(-1)
            if not rows_ascend_below(rows, self.shape[0]):
                sums = recycled_array(gradient.shape, gradient.dtype)
                rows, gradient = add_up_rows(rows, gradient, sums)
        if rows is None or len(self.pieces) == 1:
            return [(piece.server, (self.name, share, rows)) for piece, share in self.cut(gradient)]
        updates: list[tuple[int, Update]] = []
        for server, start, stop in self.pieces:
            share = slice(*rows.searchsorted((start, stop)))
            updates.append((server, (self.name, gradient[share], rows[share] - start)))
        return updates

    def takes_as_it_is(self, gradient: Array) -> bool:
        flags = gradient.flags
        return flags.c_contiguous and flags.aligned and gradient.dtype == step_dtype(self.dtype)

    def _check_gradient(self, gradient: Array, shape: tuple[int, ...]) -> Array:
        if gradient.shape != shape:
            raise MismatchError(
                f"the gradient of {self.name!r} must have the shape {shape}, not {gradient.shape}"
            )
        # An unsigned parameter could never grow without a signed gradient.
        takes_floats = self.dtype.kind != "f"
        if not (same_type(gradient, self.dtype) or (takes_floats and gradient.dtype.kind == "f")):
            raise MismatchError(
                f"the gradient of {self.name!r} must be {self.dtype}{' or floats' * takes_floats}, "
                f"not {gradient.dtype}; convert it with astype()"
            )
        gradient = np.asarray(gradient, step_dtype(self.dtype), order="C")
        return gradient if gradient.flags.aligned else gradient.copy()

    def check_out(self, out: object, rows: Rows | None) -> Array:
        array, shape = as_array(out), self.shape_of(rows)
        if array is None or isinstance(out, np.generic):
            raise TypeError(f"out must be an array, not a {type(out).__name__}")
        if not array.flags.writeable:
            raise ValueError("out is read-only; pass a writable array")
        check_elements_apart(array.shape, array.strides, array.itemsize)
        if array.shape != shape or not same_type(array, self.dtype):
            raise MismatchError(
                f"out must be {self.dtype} of shape {shape} to hold this of {self.name!r}, "
                f"not {array.dtype} of shape {array.shape}"
            )
        return array

    def reads(self, rows: Rows | None) -> list[Read]:
        """Return what to ask of each server that holds some of `rows`."""
        if rows is None:
            return [Read(piece.server, None, piece.start) for piece in self.pieces]
        rows = rows.reshape(-1)
        if len(self.pieces) == 1:
            return [Read(self.pieces[0].server, rows, 0)]
        reads = []
        for server, start, stop in self.pieces:
            [places] = ((rows >= start) & (rows < stop)).nonzero()
            if len(places):
                reads.append(Read(server, rows[places] - start, places))
        return reads


class Read(NamedTuple):
    """What to read from one server, and where it goes in the result."""

    server: int
    rows: Rows | None  # They count from the first row that this server holds.
    destination: int | Rows  # This is the first row of the result to fill, or all of them.


def to_array(data: object) -> Array:
    array = as_array(data)
    return np.asarray(data) if array is None else array


def same_type(array: Array, dtype: np.dtype[Any]) -> bool:
    """Return whether `array` has `dtype`, in either byte order."""
    return (array.dtype.kind, array.itemsize) == (dtype.kind, dtype.itemsize)
