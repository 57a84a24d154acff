"""A party's arrays as a vector of fixed-point numbers, and the sum of such vectors as arrays.

A vector has a section of wide numbers, of 128 bits, and then one of narrow numbers, of 64. Half
of the bits are the fraction, except that a sum of integers has none. The first two wide numbers
are the weight and a zero, which shows whether the masks have cancelled.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocomm._fast import recycled_array
from aiocomm._kernels import fixed_point
from aiocomm.errors import LimitError, ProtocolError
from aiocomm.federated.aggregation import store_rounded

Array: TypeAlias = NDArray[Any]
Words: TypeAlias = NDArray[np.uint64]

HEADER_NUMBERS = 2
WORD = np.dtype(np.uint64)

# These three are indexed by whether the numbers are wide.
_ONE = (2.0**32, 2.0**64)
_LARGEST_SUM = (2.0**62, 2.0**126)
_LEAST_WEIGHT = (2.0**-8, 1e-10)  # With it, rounding moves an average by less than 1e-7.

_MOST_ALWAYS_WIDE = 4096  # So few numbers cost nothing, so they get the range and the precision.
_SCAN_NUMBERS = 64 << 10


class Section(NamedTuple):
    is_wide: bool
    arrays: list[Array]

    def blocks(self, nbytes: int) -> Iterator[tuple[slice, list[tuple[Array, slice]]]]:
        """Cut it into blocks of `nbytes`. Yield their words, and each array's part with its own."""
        width = 1 + self.is_wide
        room, start, used = nbytes // 8, 0, 0
        parts: list[tuple[Array, slice]] = []
        for rest in self.arrays:
            while rest.size:
                part = rest[: (room - used) // width]
                rest = rest[part.size :]
                parts.append((part, slice(used, used + part.size * width)))
                used += part.size * width
                if used == room:
                    yield slice(start, start + used), parts
                    start, used, parts = start + used, 0, []
        if used:
            yield slice(start, start + used), parts


def is_wide_in(dtype: np.dtype[Any], is_all_wide: bool) -> bool:
    return is_all_wide or dtype.itemsize == 8


def sections_of(arrays: Sequence[Array], is_all_wide: bool) -> list[Section]:
    wide, narrow = Section(True, []), Section(False, [])
    for array in arrays:
        (wide if is_wide_in(array.dtype, is_all_wide) else narrow).arrays.append(array)
    return [wide, narrow]


def real_numbers(array: Array) -> Array:
    """Return a flat array of real numbers in this machine's byte order: a view, if possible."""
    flat = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"]).reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def add_to(total: Words, term: Words, is_wide: bool, subtracts: bool = False) -> None:
    if is_wide:
        fixed_point.add_wide(total, term, subtracts)
    else:
        (np.subtract if subtracts else np.add)(total, term, total)


class Encoder:
    """One party's input to a sum, or with a `weight` to an average.

    No party's number may pass its share of the range, so the sum cannot wrap.

    Attributes:
        needs_all_wide: Whether narrow numbers lack the range or the precision for this input.

    Raises:
        LimitError: Even wide numbers cannot hold a value or the weight.
    """

    def __init__(
        self, arrays: Sequence[tuple[str, Array]], weight: float | None, world_size: int
    ) -> None:
        self._arrays = [real_numbers(array) for _, array in arrays]
        self._keeps_integers = weight is None
        self._weight = weight = 1.0 if weight is None else weight
        self._header = np.array([1.0, 0.0])  # Like any value, it is multiplied by the weight.
        self._bounds = [largest / world_size for largest in _LARGEST_SUM]
        narrow, wide = (bound / one for bound, one in zip(self._bounds, _ONE, strict=True))
        if not _LEAST_WEIGHT[True] <= weight <= wide:
            raise LimitError(
                f"secure aggregation takes a weight from {_LEAST_WEIGHT[True]:g} to {wide:.3g}, "
                f"not {weight:g}; scale all the parties' weights alike"
            )
        self.needs_all_wide = (
            weight < _LEAST_WEIGHT[False]
            or sum(array.size for array in self._arrays) <= _MOST_ALWAYS_WIDE
        )
        for (description, _), array in zip(arrays, self._arrays, strict=True):
            if self._is_exact(array):
                continue
            largest = _largest_magnitude(array)
            if not largest * weight <= wide:
                raise LimitError(
                    f"secure aggregation cannot hold the value of magnitude {largest:g} in "
                    f"{description}: values must be finite, and within {wide / weight:.3g} for a "
                    f"weight of {weight:g}"
                )
            if largest * weight > narrow and not is_wide_in(array.dtype, False):
                self.needs_all_wide = True

    def blocks(self, is_all_wide: bool, nbytes: int) -> Iterator[tuple[Words, bool]]:
        """Yield the vector in new blocks, each with whether its numbers are wide."""
        for section in sections_of([self._header, *self._arrays], is_all_wide):
            for whole, parts in section.blocks(nbytes):
                words = recycled_array((whole.stop - whole.start,), WORD)
                for values, place in parts:
                    self._encode(values, words[place], section.is_wide)
                yield words, section.is_wide

    def _is_exact(self, values: Array) -> bool:
        return self._keeps_integers and values.dtype.kind in "biu"

    def _encode(self, values: Array, words: Words, is_wide: bool) -> None:
        if self._is_exact(values):
            words[:: 1 + is_wide] = values
            if is_wide:
                words.view(np.int64)[1::2] = -(values < 0).astype(np.int64)
            return
        scale, bound = self._weight * _ONE[is_wide], self._bounds[is_wide]
        if not fixed_point.encode(_as_floats(values), scale, bound, words, is_wide):
            raise LimitError("a value left the fixed-point range after the call; do not change it")


class Decoder:
    """Turns the unmasked sum of `count` vectors into the result of `op`: sum, avg or average."""

    def __init__(self, op: str, count: int, header: Words) -> None:
        if header[2:].any():
            raise ProtocolError("the masks did not cancel, so a party sent wrong keys or shares")
        total_weight = np.empty(1)
        fixed_point.decode(header[:2], True, _ONE[True], total_weight)
        self._is_sum = op == "sum"
        self._divisor = {"sum": 1, "avg": count}.get(op, float(total_weight[0]))

    def decode(self, words: Words, is_wide: bool, values: Array) -> None:
        divisor = self._divisor * _ONE[is_wide]
        if self._is_sum and values.dtype.kind in "biu":
            _decode_integers(words, is_wide, values)
        elif values.dtype.char in "fd":
            fixed_point.decode(words, is_wide, divisor, values)
        else:
            floats = np.empty(values.size)
            fixed_point.decode(words, is_wide, divisor, floats)
            # A sum may be too large for a float16, as in the clear.
            with np.errstate(all="ignore"):
                store_rounded(values, floats)


def _decode_integers(words: Words, is_wide: bool, values: Array) -> None:
    low = words[:: 1 + is_wide]
    totals = low if values.dtype.kind == "u" else low.view(np.int64)
    values[:] = totals
    fits = values.dtype.kind == "b" or (values == totals).all()
    if is_wide:
        fits = fits and (words.view(np.int64)[1::2] == -(totals < 0).astype(np.int64)).all()
    if not fits:
        raise LimitError(f"a sum does not fit in {values.dtype}; use a wider dtype")


def _as_floats(values: Array) -> Array:
    return values if values.dtype.char in "fd" else values.astype(np.float64)


def _largest_magnitude(values: Array) -> float:
    """It is NaN if any value is."""
    extremes = [0.0]
    for start in range(0, values.size, _SCAN_NUMBERS):
        part = _as_floats(values[start : start + _SCAN_NUMBERS])
        extremes += part.max(), part.min()
    return float(np.abs(extremes).max())
