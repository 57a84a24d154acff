"""Arrays that other processes on this host can map."""

from __future__ import annotations

import errno
import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike, NDArray

from aiocomm._fast import MAX_DEPTH, as_array
from aiocomm.arrays import describe_dtype, is_torch_tensor
from aiocomm.datatypes.kind import Encoded
from aiocomm.datatypes.registry import find_kind
from aiocomm.errors import LimitError
from aiocomm.messages import Reference
from aiocomm.transports.heap import SharedBlock, heap

_Shape = SupportsIndex | Iterable[SupportsIndex]
_MAX_BYTES = 1 << 46  # No address space has room for more.


def empty(shape: _Shape, dtype: DTypeLike = float) -> NDArray[Any]:
    """Make an array that other processes on this host can map, without setting its contents.

    `by_reference`, `Worker.expose` and the collectives share such an array instead of copying it.
    It may hold data from arrays that were dropped earlier.

    Args:
        shape: The array's shape, or its length.
        dtype: Its dtype, which must not hold Python objects.

    Returns:
        An ordinary C-ordered NumPy array. Its memory lives while any process holds a view of it.

    Raises:
        ValueError: The shape has a negative size.
        TypeError: The dtype cannot be sent.
        MemoryError: There is no room for it in the address space.
        OSError: The process has run out of descriptors.
    """
    return _allocate(shape, dtype, zeroed=False)


def zeros(shape: _Shape, dtype: DTypeLike = float) -> NDArray[Any]:
    """Make an array of zeros that other processes on this host can map.

    `by_reference`, `Worker.expose` and the collectives share such an array instead of copying it.

    Args:
        shape: The array's shape, or its length.
        dtype: Its dtype, which must not hold Python objects.

    Returns:
        An ordinary C-ordered NumPy array. Its memory lives while any process holds a view of it.

    Raises:
        ValueError: The shape has a negative size.
        TypeError: The dtype cannot be sent.
        MemoryError: There is no room for it in the address space.
        OSError: The process has run out of descriptors.
    """
    return _allocate(shape, dtype, zeroed=True)


def by_reference(array: object) -> Reference:
    """Mark a shared array to be sent without copying it.

    A peer that uses shared memory gets a view of the same memory, so each side sees the other's
    later writes. Any other peer gets a copy.

    Args:
        array: An array from `empty` or `zeros`, one that came by reference, or a view of either.
            Or a frame, a table, a sparse matrix, a masked array or an instance of a registered
            class that holds such arrays. Its other parts are copied as usual.

    Returns:
        A marker that can stand anywhere in a message, or in a call's arguments or result.

    Raises:
        TypeError: `array` is none of those.
        ValueError: All of it is in private memory.
    """
    if find_kind(type(array)) is not None:
        marked: list[Reference] = []
        reference = Reference(_mark_arrays(array, marked, 0), None)
        is_private = not marked
    elif (view := as_array(array)) is not None:
        reference = Reference(view.view(), block_behind(view), is_torch_tensor(array))
        is_private = reference.block is None and view.size > 0
    else:
        raise TypeError(f"by_reference takes an array, not a {type(array).__name__}")
    if is_private:
        raise ValueError(
            f"this {type(array).__name__} is in private memory; make its array with "
            "aiocomm.empty() or aiocomm.zeros(), or send it without by_reference"
        )
    return reference


def _mark_arrays(data: Any, marked: list[Reference], depth: int) -> Any:
    """Return what travels as `data` does, with references in the place of its shared arrays."""
    if depth > MAX_DEPTH:
        raise LimitError(f"the data is nested over {MAX_DEPTH} deep, the limit, or contains itself")
    if type(data) is dict:
        return {key: _mark_arrays(item, marked, depth + 1) for key, item in data.items()}
    if type(data) in (list, tuple):
        return type(data)([_mark_arrays(item, marked, depth + 1) for item in data])
    kind = find_kind(type(data))
    if kind is not None:
        count = len(marked)
        state = kind.encode_apart(data, _is_shared) if kind.encode_apart else kind.encode(data)
        state = _mark_arrays(state, marked, depth + 1)
        return Encoded(kind, state) if len(marked) > count else data
    if _is_shared(data):
        data = by_reference(data)
    if type(data) is Reference:
        marked.append(data)
    return data


def _is_shared(data: Any) -> bool:
    if not (isinstance(data, np.ndarray) or (is_torch_tensor(data) and data.is_cpu)):
        return False
    view = as_array(data)
    return view is not None and block_behind(view) is not None


def block_behind(array: NDArray[Any]) -> SharedBlock | None:
    """Return a hold on the shared block that contains `array`, or None for private memory."""
    return heap.find(*byte_bounds(array)) if array.size else None


def _allocate(shape: _Shape, dtype: DTypeLike, zeroed: bool) -> NDArray[Any]:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    # NumPy gives "U" a length here, and refuses what is not a dtype.
    template = np.empty(0, dtype)
    describe_dtype(template.dtype)
    nbytes = math.prod(sizes + template.shape[1:]) * template.itemsize
    try:
        if nbytes > _MAX_BYTES:
            raise OSError(errno.ENOMEM, "")
        block, is_zero = heap.allocate(max(nbytes, 1))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"cannot allocate {nbytes} bytes of shared memory") from None
        raise
    buffer: Any = block  # NumPy's stubs know only the standard library's buffers.
    if zeroed and not is_zero:
        np.ndarray(nbytes, np.uint8, buffer).fill(0)
    return np.ndarray(sizes + template.shape[1:], template.dtype, buffer)
