"""Aggregates the parties' inputs to a round: sums and weighted averages."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocomm._fast import Operand, fold
from aiocomm._kernels.reduce import REDUCTION_TYPES, Reduction, find_reduction

# One step reads this much, so that its scratch memory stays in the cache.
_STEP_BYTES = 1 << 20


class Payload(NamedTuple):
    """A party's bytes, and an envelope that describes them, which the server passes on."""

    envelope: bytes
    contents: Operand


@dataclass(slots=True, eq=False)
class Input:
    """What one party submits to one round."""

    signature: tuple[str, ...]
    """The kind of call, then everything else that ranks must agree on, in words."""
    payload: Payload | None = None
    reduction: Reduction | None = None
    target: Operand | None = None
    """Where a reduction's result goes if the payload cannot be overwritten."""
    arrays: Sequence[NDArray[Any]] = ()
    """The arrays to average, as flat views of the payload, in the signature's order."""
    weight: float = 1.0


def to_reduce(payload: Payload, reduction: Reduction, target: Operand | None = None) -> Input:
    """Make the input of an allreduce."""
    return Input(_sign_reduction(reduction, payload.contents.nbytes), payload, reduction, target)


@functools.lru_cache(maxsize=256)
def _sign_reduction(reduction: Reduction, nbytes: int) -> tuple[str, ...]:
    count, rest = divmod(nbytes, reduction.itemsize)
    name = REDUCTION_TYPES[reduction.type_code]
    if rest:
        raise ValueError(f"{nbytes} bytes are not a whole number of {name}")
    return "allreduce", f"{name}[{count}]", f"op={reduction.op}"


class Aggregate:
    """A round's result, which is computed in short steps so that the loop can run between them.

    `payloads` is ready once `steps` is exhausted, or is None.
    """

    def __init__(self, payloads: list[Payload], steps: Iterator[None] | None = None) -> None:
        self.payloads = payloads
        self.steps = steps
        self.nbytes = sum([payload.contents.nbytes for payload in payloads])


def aggregate(inputs: list[Input]) -> Aggregate:
    """Sums overwrite the first input, and the others are freed after the last step."""
    first = inputs[0]
    payloads = [each.payload for each in inputs if each.payload is not None]
    if first.reduction is not None:
        sources = [payload.contents for payload in payloads]
        target = sources[0] if first.target is None else first.target
        steps = _reduce(first.reduction, target, sources)
        return Aggregate([Payload(payloads[0].envelope, target)], steps)
    if first.signature[0] == "average":
        steps = _average(first.arrays, [each for each in inputs if each.weight])
        return Aggregate(payloads[:1], steps)
    return Aggregate(payloads)


def _reduce(reduction: Reduction, target: Operand, sources: list[Operand]) -> Iterator[None] | None:
    """Do a small reduction at once, and return the steps of a large one."""
    divisor = len(sources) if reduction.averages else 1
    if target.nbytes * len(sources) <= _STEP_BYTES:
        fold(reduction, target, sources, divisor)
        return None
    return _reduce_in_steps(reduction, target, sources, divisor)


def _reduce_in_steps(
    reduction: Reduction, target: Operand, sources: list[Operand], divisor: int
) -> Iterator[None]:
    step = max(_STEP_BYTES // len(sources) // 4096, 1) * 4096
    for start in range(0, target.nbytes, step):
        if start:
            yield
        parts = [source.part(start, step) for source in sources]
        fold(reduction, target.part(start, step), parts, divisor)


def _average(targets: Sequence[NDArray[Any]], inputs: list[Input]) -> Iterator[None]:
    # Scaling by a power of two changes no bit of the average, and keeps huge weights finite.
    _, exponent = math.frexp(max(each.weight for each in inputs))
    weights = [math.ldexp(each.weight, -exponent) for each in inputs]
    step = max(_STEP_BYTES // 16 // len(weights), 256)
    buffer = np.empty((len(weights), step), np.complex128)
    since_pause = 0
    for index, target in enumerate(targets):
        scratch = buffer if target.dtype.kind == "c" else buffer.view(np.float64)
        for start in range(0, target.size, step):
            if since_pause >= step:
                since_pause = 0
                yield
            part = slice(start, start + step)
            sources = [each.arrays[index][part] for each in inputs]
            _average_part(target[part], sources, weights, scratch)
            since_pause += max(sources[0].size, step // 16)


def _average_part(
    target: NDArray[Any], sources: list[NDArray[Any]], weights: list[float], scratch: NDArray[Any]
) -> None:
    terms = list(scratch[:, : target.size])
    with np.errstate(all="ignore"):  # A party's NaN or infinity is data, not an error.
        for term, source, weight in zip(terms, sources, weights, strict=True):
            term[:] = source
            term.view(np.float64)[:] *= weight
        total = terms[0]
        find_reduction(total.dtype, "sum").apply(total, terms)
        total.view(np.float64)[:] /= sum(weights)
        store_rounded(target, total)


def store_rounded(target: NDArray[Any], values: NDArray[Any]) -> None:
    """Store double-precision `values`, which this may overwrite, as the nearest of any dtype."""
    if target.dtype.kind in "biu":
        np.rint(values, out=values)
        if target.itemsize == 8:
            # The largest 64-bit integers round up in float64, out of their type's range.
            np.minimum(values, np.nextafter(float(np.iinfo(target.dtype).max), 0), out=values)
    target[:] = values
