"""What a party brings to a round, and the arithmetic that makes the round's result of them all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocomm._fast import REDUCTION_TYPES, Operand, Reduction, find_reduction, fold

_STEP_BYTES = 1 << 20  # read in one step, so that its scratch memory stays in the cache


class Piece(NamedTuple):
    """Bytes, and a description of them that is passed on unread."""

    envelope: bytes
    contents: Operand


@dataclass(slots=True, eq=False)
class Contribution:
    signature: tuple[str, ...]
    """The kind of call, then everything else that ranks must agree on, in words."""
    piece: Piece | None = None
    reduction: Reduction | None = None
    target: Operand | None = None
    """Where a reduction may go, if not over the piece itself."""
    arrays: Sequence[NDArray[Any]] = ()
    """Those to average: flat views of the piece, in the signature's order."""
    weight: float = 1.0


def to_reduce(piece: Piece, reduction: Reduction, target: Operand | None = None) -> Contribution:
    count, rest = divmod(piece.contents.nbytes, reduction.itemsize)
    name = REDUCTION_TYPES[reduction.type_code]
    if rest:
        raise ValueError(f"{piece.contents.nbytes} bytes are not a whole number of {name}")
    signature = ("allreduce", f"{name}[{count}]", f"op={reduction.op}")
    return Contribution(signature, piece, reduction, target)


class Result:
    """The `pieces` are ready once `steps` is exhausted. Each step is short.

    Sums overwrite the first contribution, and the others are freed after the last step.
    """

    def __init__(self, contributions: list[Contribution]) -> None:
        first = contributions[0]
        self.pieces = [each.piece for each in contributions if each.piece is not None]
        self.steps: Iterator[None] = iter(())
        if first.reduction is not None:
            sources = [piece.contents for piece in self.pieces]
            target = sources[0] if first.target is None else first.target
            self.pieces = [Piece(self.pieces[0].envelope, target)]
            self.steps = _reduce(first.reduction, target, sources)
        elif first.signature[0] == "average":
            del self.pieces[1:]
            self.steps = _average(first.arrays, [each for each in contributions if each.weight])
        self.nbytes = sum(piece.contents.nbytes for piece in self.pieces)


def _reduce(reduction: Reduction, target: Operand, sources: list[Operand]) -> Iterator[None]:
    divisor = len(sources) if reduction.averages else 1
    if target.nbytes * len(sources) <= _STEP_BYTES:
        fold(reduction, target, sources, divisor)
        return
    step = max(_STEP_BYTES // len(sources) // 4096, 1) * 4096
    for start in range(0, target.nbytes, step):
        if start:
            yield
        parts = [source.part(start, step) for source in sources]
        fold(reduction, target.part(start, step), parts, divisor)


def _average(targets: Sequence[NDArray[Any]], contributions: list[Contribution]) -> Iterator[None]:
    # Scaling by a power of two changes no bit of the average, and keeps huge weights finite.
    _, exponent = math.frexp(max(each.weight for each in contributions))
    weights = [math.ldexp(each.weight, -exponent) for each in contributions]
    step = max(_STEP_BYTES // 16 // len(weights), 256)
    room = np.empty((len(weights), step), np.complex128)
    since_pause = 0
    for index, target in enumerate(targets):
        scratch = room if target.dtype.kind == "c" else room.view(np.float64)
        for start in range(0, target.size, step):
            if since_pause >= step:
                since_pause = 0
                yield
            part = slice(start, start + step)
            sources = [each.arrays[index][part] for each in contributions]
            _average_part(target[part], sources, weights, scratch)
            since_pause += max(sources[0].size, step // 16)


def _average_part(
    target: NDArray[Any], sources: list[NDArray[Any]], weights: list[float], scratch: NDArray[Any]
) -> None:
    terms = list(scratch[:, : target.size])
    with np.errstate(all="ignore"):  # a party's NaN or infinity is data, and no fault of ours
        for term, source, weight in zip(terms, sources, weights, strict=True):
            term[:] = source
            term.view(np.float64)[:] *= weight
        total = terms[0]
        find_reduction(total.dtype, "sum").apply(total, terms)
        total.view(np.float64)[:] /= sum(weights)
        if target.dtype.kind in "biu":
            np.rint(total, out=total)
            if target.itemsize == 8:  # whose largest values round up, out of its range
                np.minimum(total, np.nextafter(float(np.iinfo(target.dtype).max), 0), out=total)
        target[:] = total
