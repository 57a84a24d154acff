"""Copies of large buffers, which stay as they were when their call was made."""

from __future__ import annotations

import weakref

import numpy as np
from numpy.typing import NDArray

from aiocomm._fast import recycled_array
from aiocomm._kernels.copy import have_same_bytes

_BYTE = np.dtype(np.uint8)
_by_source: weakref.WeakValueDictionary[tuple[int, int], NDArray[np.uint8]] = (
    weakref.WeakValueDictionary()
)


def snapshot(source: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Copy `source`. Calls that pass the same unchanged buffer share one copy."""
    place = source.__array_interface__["data"][0], source.nbytes
    copy = _by_source.get(place)
    if copy is None or not have_same_bytes(copy.data, source.data):
        copy = recycled_array(source.shape, _BYTE)
        copy[:] = source
        _by_source[place] = copy
    return copy
