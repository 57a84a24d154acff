from typing import Any

import numpy as np
from numpy.typing import NDArray

def encode(
    values: NDArray[Any], scale: float, bound: float, words: NDArray[np.uint64], is_wide: bool
) -> bool:
    """Round each float32 or float64 value times `scale`. Fail if one is not within `bound`."""

def decode(words: NDArray[np.uint64], is_wide: bool, divisor: float, values: NDArray[Any]) -> None:
    """Store each number over `divisor` in a float32 or float64 array."""

def add_wide(total: NDArray[np.uint64], term: NDArray[np.uint64], subtracts: bool) -> None:
    """Add or subtract wide numbers in place, modulo 2**128."""
