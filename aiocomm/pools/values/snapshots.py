"""Copies of arrays, which stay as they were when their call was made."""

from __future__ import annotations

import weakref
from typing import Any

from numpy.typing import NDArray

from aiocomm._fast import recycled_array
from aiocomm._kernels.copy import address_of, have_same_bytes
from aiocomm.pools.values.forms import SMALL_BYTES

_by_source: weakref.WeakValueDictionary[object, NDArray[Any]] = weakref.WeakValueDictionary()


def snapshot(source: NDArray[Any]) -> NDArray[Any]:
    """Copy a C-contiguous array. Calls that pass the same large, unchanged array share one copy."""
    if source.nbytes < SMALL_BYTES:
        return source.copy()
    place = address_of(source), source.shape, source.dtype
    copy = _by_source.get(place)
    if copy is None or not have_same_bytes(copy, source):
        copy = recycled_array(source.shape, source.dtype)
        copy[...] = source
        _by_source[place] = copy
    return copy
