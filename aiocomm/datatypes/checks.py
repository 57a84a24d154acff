"""Checks on the parts of a peer's state.

A few bytes can stand for a range or an empty array of any length. So a `decode` iterates over a
part, or hands it to a constructor, only once it knows that the part holds its items.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


def listed(part: Any) -> Sequence[Any]:
    if type(part) not in (list, tuple):
        raise TypeError(f"a {type(part).__name__} in place of a list")
    return part  # type: ignore[no-any-return]


def checked_dict(part: Any) -> dict[Any, Any]:
    if type(part) is not dict:
        raise TypeError(f"a {type(part).__name__} in place of a dict")
    return part


def checked_array(part: Any) -> np.ndarray[Any, Any]:
    if not isinstance(part, np.ndarray) or part.size > part.nbytes:
        raise TypeError(f"a {type(part).__name__} in place of an array with contents")
    return part
