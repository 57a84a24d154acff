"""Pinned host arrays that stand in for device arrays, in one message or collective."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Mapping
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from aiocomm._threads import in_thread
from aiocomm.arrays import check_elements_apart, describe_dtype, is_on_device
from aiocomm.cuda.array import DeviceArray, view
from aiocomm.cuda.devices import selected
from aiocomm.datatypes.kind import Encoded
from aiocomm.datatypes.refusals import check_is_plain_container
from aiocomm.datatypes.registry import REGISTERED, find_kind
from aiocomm.errors import LimitError


class Staging:
    """Copies between device arrays and their stand-ins, queued on each array's own stream.

    Nothing here waits for the device.
    """

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        # Each entry is a mark, followed by the objects that must live until it has passed.
        self._copies: list[tuple[Any, ...]] = []
        self._target: tuple[Any, DeviceArray, NDArray[Any]] | None = None
        self._original: tuple[Any, Any] = None, None

    def source(self, data: Any, depth: int = 0) -> Any:
        """Return `data` with host arrays for its device arrays. Wait for `filled` before use."""
        if isinstance(data, DeviceArray) or is_on_device(data):
            array = data if isinstance(data, DeviceArray) else view(data)
            host = _pinned_like(array)
            packed = array.read_into(host.ctypes.data)
            self._copies.append((array.mark(), array, packed, host))
            return host
        kind = find_kind(type(data))
        is_registered = kind is not None and kind.name.startswith(REGISTERED)
        if not is_registered and (kind or not isinstance(data, list | tuple | Mapping)):
            return data
        if depth >= self._max_depth:
            raise LimitError(
                f"the data is nested over {self._max_depth} deep, the limit, or contains itself"
            )
        if kind is not None:
            return Encoded(kind, self.source(kind.encode(data), depth + 1))
        if not isinstance(data, tuple):
            check_is_plain_container(data)
        if isinstance(data, Mapping):
            return {key: self.source(item, depth + 1) for key, item in data.items()}
        items = [self.source(item, depth + 1) for item in data]
        return items if isinstance(data, list) else tuple(items)

    def target(self, buffer: Any, array: DeviceArray | None = None) -> Any:
        """Return a host array to fill for a device `buffer`, and any other buffer as it is.

        `land` copies the host array to the device. `array` is the view of `buffer`, if one exists.
        """
        if not is_on_device(buffer):
            return buffer
        array = array or writable_view(buffer)
        self._target = buffer, array, _pinned_like(array)
        return self._target[2]

    def answer_with(self, result: Any, original: Any) -> None:
        """Have `land` give `original` in place of `result`, which `source` made of it."""
        self._original = result, original

    def filled(self) -> concurrent.futures.Future[None]:
        """Return a future that is done when the arrays from `source` have their contents."""
        copies, self._copies = self._copies, []
        if all(mark.has_passed() for mark, *_ in copies):
            future: concurrent.futures.Future[None] = concurrent.futures.Future()
            future.set_result(None)
            return future

        def wait() -> None:
            for mark, *_ in copies:
                mark.wait()

        return in_thread(wait)

    def land(self, result: Any, nbytes: int | None = None) -> Any:
        """Return the user's result. For the array from `target`, start its copy to the device."""
        if self._target is None or result is not self._target[2]:
            return self._original[1] if result is self._original[0] else result
        buffer, array, host = self._target
        packed = array.write_from(host.ctypes.data, array.nbytes if nbytes is None else nbytes)
        self._copies.append((array.mark(), array, packed, host))
        self.filled()
        return buffer

    def __del__(self) -> None:
        if self._copies:  # The call was refused, but the device still writes to these arrays.
            self.filled()


def writable_view(buffer: Any) -> DeviceArray:
    array = view(buffer)
    if not array.is_writable:
        raise ValueError("the buffer is read-only; pass a writable array")
    if array.strides is not None:
        check_elements_apart(array.shape, array.strides, array.dtype.itemsize)
    return array


def _pinned_like(array: DeviceArray) -> NDArray[Any]:
    describe_dtype(array.dtype)  # This refuses a dtype that holds objects.
    with selected(array.device):
        memory = cupy.cuda.alloc_pinned_memory(max(array.nbytes, 1))
    return np.ndarray(array.shape, array.dtype, memory)
