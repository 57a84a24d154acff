from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

PARAMETER_DTYPES: tuple[np.dtype[Any], ...]

def all_finite(array: NDArray[Any]) -> bool: ...
def rows_ascend_below(rows: NDArray[np.int64], limit: int) -> bool: ...
def rows_lie_below(rows: NDArray[np.int64], limit: int) -> bool: ...
def take_rows(values: NDArray[Any], rows: NDArray[np.int64], out: NDArray[Any]) -> None: ...
def add_up_rows(
    rows: NDArray[np.int64], gradient: NDArray[Any], sums: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[Any]]: ...
def optimizer_step(
    rule: str,
    values: NDArray[Any],
    state: Iterable[NDArray[Any]],
    gradient: NDArray[Any],
    rows: NDArray[np.int64] | None,
    *,
    lr: float,
    weight_decay: float = 0.0,
    shrink: float = 0.0,
    decay: tuple[float, float] = (0, 0),
    gain: float = 1.0,
    correction: float = 1.0,
    eps: float = 0.0,
    maximize: bool = False,
    nesterov: bool = False,
) -> None: ...
