"""A view of another library's device array, and copies to and from it in its stream's order."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from aiocomm import current_streams
from aiocomm._kernels.dlpack import is_exported_writable
from aiocomm._threads import in_thread
from aiocomm.arrays import TENSOR_MOVED, dtype_of_torch, is_torch_tensor
from aiocomm.cuda.devices import selected
from aiocomm.errors import NotSupportedError, StateError

_DLPACK_CUDA_DEVICES = (2, 13)  # These are ordinary and managed memory.
_NO_WAIT, _LEGACY_STREAM, _PER_THREAD_STREAM = -1, 1, 2


@dataclasses.dataclass(frozen=True)
class DeviceArray:
    """Where a device array's elements lie, and the stream that orders the work on them."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """The strides in bytes, or None if the array is contiguous."""
    dtype: np.dtype[Any]
    device: int
    stream: int
    is_writable: bool
    stream_owner: Any
    """The library's object for the stream, which destroys the stream when it is dropped."""
    export: Any = None
    """Whatever else keeps the memory in place, such as a DLPack capsule."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, shape: tuple[int, ...]) -> Any:
        """Make an array with this dtype and device: a tensor for a tensor, and otherwise CuPy's."""
        if is_torch_tensor(self.owner):
            with sys.modules["torch"].cuda.stream(self.stream_owner):
                return self.owner.new_empty(shape)
        with self._on_stream():
            return cupy.empty(shape, self.dtype)

    def mark(self) -> Mark:
        """Record an event that passes when the stream has done all that it was given so far."""
        return Mark(self.device, self.stream)

    def packed(self) -> Any:
        """Return the contents in C order as CuPy bytes, which are a view if it is contiguous."""
        if is_torch_tensor(self.owner) and self.owner.data_ptr() != self.address:
            raise StateError(TENSOR_MOVED)
        with self._on_stream():
            return cupy.ascontiguousarray(self._words()).reshape(-1).view(np.uint8)

    def read_into(self, address: int) -> Any:
        """Start copying it to `address`. Returns what must live until the stream has done so."""
        packed = self.packed()
        self._copy(address, packed.data.ptr, self.nbytes)
        return packed

    def write_from(self, address: int, nbytes: int) -> Any:
        """Start filling its first `nbytes`, in C order. Returns as `read_into` does."""
        packed = self.packed()
        self._copy(packed.data.ptr, address, nbytes)
        if packed.data.ptr != self.address:
            with self._on_stream():
                words = self._words()
                cupy.copyto(words, packed.view(words.dtype).reshape(words.shape))
        return packed

    def _copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            with selected(self.device):
                runtime.memcpyAsync(to, source, nbytes, runtime.memcpyDefault, self.stream)

    def _words(self) -> Any:
        """View it as unsigned integers, so that dtypes which CuPy lacks can be moved too."""
        word = math.gcd(8, self.dtype.itemsize, self.address, *self.strides or ())
        shape = (*self.shape, self.dtype.itemsize // word)
        strides = None if self.strides is None else (*self.strides, word)
        memory = cupy.cuda.UnownedMemory(self.address, 0, self.owner, self.device)
        return cupy.ndarray(shape, f"u{word}", cupy.cuda.MemoryPointer(memory, 0), strides)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        with selected(self.device), cupy.cuda.Stream.from_external(self):
            yield

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


def view(data: Any) -> DeviceArray:
    """Describe `data`, which must be in device memory, without copying it."""
    device = None
    if hasattr(data, "__dlpack_device__"):
        kind, device = data.__dlpack_device__()
        if kind not in _DLPACK_CUDA_DEVICES:
            raise NotSupportedError(
                f"this {type(data).__name__} is in device memory that is not CUDA's; copy it to "
                "the host first"
            )
    if is_torch_tensor(data):
        return _view_tensor(data)
    facts = getattr(data, "__cuda_array_interface__", None)
    if facts is None:
        assert device is not None
        return _view_by_dlpack(data, device)
    if facts.get("mask") is not None:
        raise TypeError(f"this {type(data).__name__} has a mask, which would be lost")
    address, is_read_only = facts["data"]
    dtype = getattr(data, "dtype", None)
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(facts["descr"] if len(facts.get("descr", ())) > 1 else facts["typestr"])
    if device is None:
        device = runtime.pointerGetAttributes(address).device if address else runtime.getDevice()
    # CuPy's interface names the stream that this thread has now, on whichever GPU it has selected.
    named = None if isinstance(data, cupy.ndarray) else facts.get("stream")
    current = current_streams.of_cupy(device)
    stream, export = _shared_by_threads(named or current.ptr), None
    if not (named or isinstance(data, cupy.ndarray)) and hasattr(data, "__dlpack__"):
        # JAX's interface does not wait for the array to be computed. This makes the stream wait.
        with selected(device):
            export = data.__dlpack__(stream=stream or _LEGACY_STREAM)
    strides = tuple(facts.get("strides") or ()) or None
    layout = address, tuple(facts["shape"]), strides, dtype
    return DeviceArray(data, *layout, device, stream, not is_read_only, current, export)


def _view_by_dlpack(data: Any, device: int) -> DeviceArray:
    with selected(device), current_streams.of_cupy(device):
        array = cupy.from_dlpack(data)  # The stream waits for the producer's.
        # JAX has the interface only for some dtypes, and its capsules do not say that it is frozen.
        by_default = not hasattr(type(data), "__cuda_array_interface__")
        is_writable = is_exported_writable(data, by_default, stream=_NO_WAIT)
    return dataclasses.replace(view(array), is_writable=is_writable, export=data)


def _shared_by_threads(stream: int) -> int:
    """Each thread's own default stream has one number. The legacy stream is in order with all."""
    return _LEGACY_STREAM if stream == _PER_THREAD_STREAM else stream


def _view_tensor(tensor: Any) -> DeviceArray:
    # Its CUDA array interface names no stream, and refuses tensors that need a gradient.
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided:
        raise TypeError(f"cannot view a tensor of layout {tensor.layout} as an array")
    stream = current_streams.of_torch(tensor.device.index)
    with torch.cuda.stream(stream):
        plain = tensor.detach().resolve_conj().resolve_neg()
    dtype = dtype_of_torch(tensor.dtype)
    return DeviceArray(
        plain,
        plain.data_ptr(),
        tuple(plain.shape),
        None if plain.is_contiguous() else tuple(step * dtype.itemsize for step in plain.stride()),
        dtype,
        plain.device.index,
        _shared_by_threads(stream.cuda_stream),
        is_writable=plain.data_ptr() == tensor.data_ptr(),  # Resolving may have made a copy.
        stream_owner=stream,
    )


class Mark:
    """An event on a stream. Any thread may ask about it."""

    def __init__(self, device: int, stream: int) -> None:
        self._device = device
        with selected(device):
            self._event = cupy.cuda.Event(block=True, disable_timing=True)
            runtime.eventRecord(self._event.ptr, stream)

    def has_passed(self) -> bool:
        with selected(self._device):
            return bool(self._event.done)

    def wait(self) -> None:
        with selected(self._device):
            self._event.synchronize()

    def passed(self, *kept: object) -> concurrent.futures.Future[None]:
        """Wait on another thread, which keeps `kept` alive until then."""

        def wait(kept: object = kept) -> None:
            self.wait()

        return in_thread(wait)
