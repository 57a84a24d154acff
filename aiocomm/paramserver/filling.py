"""Makes a server's part of a new parameter, in slices, so that a cancellation ends the work."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiocomm._fast import recycled_array
from aiocomm.paramserver.distributions import Distribution
from aiocomm.paramserver.optimizers import Optimizer
from aiocomm.paramserver.room import check_room
from aiocomm.paramserver.serial import SerialExecutor
from aiocomm.paramserver.shard import Array, Part, step_dtype

_SLICE = 4 << 20


async def given_part(
    compute: SerialExecutor,
    shape: tuple[int, ...],
    first_row: int,
    optimizer: Optimizer,
    values: Array,
) -> Part:
    _check_room(values.size * _state_bytes(optimizer, values.dtype))
    part = Part.new(shape, first_row, optimizer, values)
    await _fill(compute, part, lambda start, out: None)
    return part


async def drawn_part(
    compute: SerialExecutor, distribution: Distribution, start: int, stop: int, optimizer: Optimizer
) -> Part:
    """Make the rows from `start` up to `stop`."""
    shape, dtype = distribution.shape, np.dtype(distribution.dtype)
    own_shape = (stop - start, *shape[1:]) if shape else ()
    _check_room(math.prod(own_shape) * (dtype.itemsize + _state_bytes(optimizer, dtype)))
    part = Part.new(shape, start, optimizer, recycled_array(own_shape, dtype))
    first = start * math.prod(shape[1:])
    await _fill(compute, part, lambda place, out: distribution._fill(first + place, out))
    return part


async def _fill(
    compute: SerialExecutor, part: Part, fill_values: Callable[[int, Array], None]
) -> None:
    def fill_slice(start: int) -> None:
        some = slice(start, start + _SLICE)
        fill_values(start, part.values.reshape(-1)[some])
        for role, value in part.optimizer.initial_state().items():
            part.state[role].reshape(-1)[some] = value

    for start in range(0, part.values.size, _SLICE):
        await compute.complete(fill_slice, start)


def _state_bytes(optimizer: Optimizer, dtype: np.dtype[Any]) -> int:
    return len(optimizer.initial_state()) * step_dtype(dtype).itemsize


def _check_room(nbytes: int) -> None:
    check_room(nbytes, "its share, with the optimizer's state,", "use more servers")
