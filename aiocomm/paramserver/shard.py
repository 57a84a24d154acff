"""What one server holds, and the operations on it. Nothing here knows of the loop or the disk."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocomm._fast import recycled_array
from aiocomm._kernels.optimizer import (
    PARAMETER_DTYPES,
    all_finite,
    optimizer_step,
    rows_ascend_below,
    rows_lie_below,
    take_rows,
)
from aiocomm.errors import MismatchError
from aiocomm.paramserver.applied import AppliedGradients
from aiocomm.paramserver.optimizers import Optimizer

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = NDArray[np.int64]
Update: TypeAlias = tuple[str, Array, Rows | None]
Selection: TypeAlias = tuple[str, Rows | None]


def step_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of the gradients and optimizer state of a parameter of `dtype`."""
    return dtype if dtype.kind == "f" else np.dtype(np.float64)


class SaveInTheWayError(Exception):
    """An update must be tried again once a save has read the part, which `finished` tells."""

    def __init__(self, finished: Future[None]) -> None:
        self.finished = finished


class ShardId(NamedTuple):
    """Which shard a server holds: its position in the clients' list, and the list's length."""

    position: int
    servers: int

    def __str__(self) -> str:
        return f"number {self.position + 1} of {self.servers}"


@dataclass
class Part:
    """The rows of a parameter from `first_row` on. `shape` is that of the whole parameter."""

    shape: tuple[int, ...]
    first_row: int
    optimizer: Optimizer
    values: Array
    state: dict[str, Array]
    steps: int = 0

    @classmethod
    def new(
        cls, shape: tuple[int, ...], first_row: int, optimizer: Optimizer, values: Array
    ) -> Part:
        """Make a part whose state is not filled in yet."""
        if values.dtype not in PARAMETER_DTYPES:
            raise MismatchError(f"a parameter cannot be {values.dtype}")
        dtype = step_dtype(values.dtype)
        state = {role: recycled_array(values.shape, dtype) for role in optimizer.initial_state()}
        values = np.require(values, requirements=["C", "A", "W"])
        return cls(shape, first_row, optimizer, values, state)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    def arrays(self) -> dict[str, Array]:
        return {"values": self.values, **self.state}

    def shape_of(self, rows: Rows | None) -> tuple[int, ...]:
        return self.values.shape if rows is None else (len(rows), *self.values.shape[1:])

    def bytes_of(self, rows: Rows | None) -> int:
        return math.prod(self.shape_of(rows)) * self.values.itemsize

    def check(self, name: str, gradient: Array, rows: Rows | None) -> None:
        if gradient.shape != self.shape_of(rows) or gradient.dtype != step_dtype(self.values.dtype):
            raise MismatchError(f"the gradient of {name!r} has the wrong shape or dtype")
        if rows is not None and not rows_ascend_below(rows, len(self.values)):
            raise MismatchError(f"the rows of {name!r} are repeated, out of order or out of range")
        if not all_finite(gradient):
            raise MismatchError(f"the gradient of {name!r} holds NaN or infinity")

    def step(self, gradient: Array, rows: Rows | None) -> None:
        rule = type(self.optimizer).__name__
        coefficients = self.optimizer.coefficients(self.steps + 1)
        optimizer_step(rule, self.values, self.state.values(), gradient, rows, **coefficients)
        self.steps += 1

    def read(self, rows: Rows | None, out: Array) -> None:
        if rows is None:
            np.copyto(out, self.values)
        elif not rows_lie_below(rows, len(self.values)):
            raise MismatchError("rows are out of range")
        else:
            take_rows(self.values, rows, out)


@dataclass
class Shard:
    """One server's part of a job's parameters.

    Attributes:
        job: A random id of the attempt at initializing, which is the same on all its servers.
        committed: Whether that attempt is known to have succeeded on every server.
        changes: How often the shard has changed since it was made or loaded.
        before_step: While a save reads a part, what to call before changing its rows.
    """

    job: str
    id: ShardId
    committed: bool = False
    parts: dict[str, Part] = field(default_factory=dict)
    applied: AppliedGradients = field(default_factory=AppliedGradients)
    changes: int = 0
    before_step: dict[str, Callable[[Rows | None], None]] = field(default_factory=dict)

    def apply(
        self,
        client: int,
        number: int,
        updates: Sequence[Update],
        is_retry: bool,
        sent_after: int | None,
    ) -> int:
        """Apply all of a client's update, unless that has been done; or raise and apply none.

        Returns the clock of `applied`.
        """
        if not self.applied.includes(client, number, is_retry, sent_after):
            for name, gradient, rows in updates:
                self.parts[name].check(name, gradient, rows)
            for name, _, rows in updates:
                if (before_step := self.before_step.get(name)) is not None:
                    before_step(rows)
            for name, gradient, rows in updates:
                self.parts[name].step(gradient, rows)
            self.changes += 1
            self.applied.add(client, number, len(updates))
        return self.applied.clock
