"""Adds real numbers in the way that the plans did, and compares the results with NumPy's."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from tests.collectives.virtual.memory import PlanError, Sum

_COLUMNS = 16


def check_against_numpy(sums: Collection[Sum], size: int, is_half: bool, is_in_order: bool) -> None:
    """Each of `sums` is of the inputs of the first so many of `size` ranks."""
    dtype = np.float16 if is_half else np.float32
    inputs = np.random.default_rng(size).uniform(1, 2, (size, _COLUMNS)).astype(dtype)
    needed, unopened = set(sums), list(sums)
    while unopened:
        unopened += (terms := set(unopened.pop().terms) - needed)
        needed |= terms
    values: dict[Sum, Any] = {}
    for total in sorted(needed, key=lambda total: total.roundings):
        if total.terms:
            rows = [values[term] for term in total.terms]
            values[total] = np.cumsum(rows, 0, np.float32)[-1].astype(dtype)
        else:
            values[total] = inputs[total.ranks.bit_length() - 1]
    prefixes = np.cumsum(inputs, 0, np.float32).astype(dtype)
    for total in sums:
        expected = prefixes[total.ranks.bit_length() - 1]
        if (abs(values[total] - expected) > (0 if is_in_order else 1e-5) * expected).any():
            raise PlanError(f"the sum of {total.ranks.bit_count()} inputs differs from NumPy's")
