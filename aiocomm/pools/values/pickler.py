"""The pickler for values in either direction. It is imported late, since cloudpickle is slow to."""

from __future__ import annotations

import contextlib
import pickle
import sys
import types
from typing import Any

import cloudpickle
import numpy as np

from aiocomm._fast import as_array
from aiocomm._system.cpython.processes import multiprocessing_reducer
from aiocomm.arrays import as_tensor
from aiocomm.messages import Reference
from aiocomm.pools.values import mirror
from aiocomm.pools.values.forms import SMALL_BYTES, Packed
from aiocomm.pools.values.plain import is_plain_array
from aiocomm.pools.values.snapshots import snapshot


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It can be used again after each `pack`, which saves most of the time for a small value."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._buffers: list[Any] = []
        self._stand_ins: dict[int, Any] = {}
        self._importable: dict[int, object] = {}
        self._copies = True
        file = types.SimpleNamespace(write=self._chunks.append)
        super().__init__(file, 5, buffer_callback=self._stays_in_pickle)

    def pack(self, value: object, copies: bool) -> Packed:
        """Pickle `value`. Without `copies`, the result's buffers are the value's own memory."""
        self._copies = copies
        try:
            self.dump(value)
            return b"".join(self._chunks), self._buffers
        finally:
            self._buffers = []
            self._chunks.clear()
            self._stand_ins.clear()
            self.globals_ref.clear()
            # `clear_memo` would keep a table as large as the largest value has needed.
            self.memo: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._importable:
            return NotImplemented
        kind = type(value)
        if kind is np.ndarray:
            return NotImplemented if value.flags.writeable else self._reduce_read_only(value)
        if kind is Reference:
            return _same, (self._stand_in_for(value),)
        if kind.__name__ == "Tensor" and (array := _array_of_plain_tensor(value)) is not None:
            return as_tensor, (array,)
        if (reducer := multiprocessing_reducer(kind)) is not None:
            return reducer(value)
        return self.reduce_code(value)

    def reduce_code(self, value: Any) -> Any:
        """Reduce `value` if it is a function or a class."""
        if (key := mirror.keys_by_id.get(id(value))) is not None:
            return mirror.look_up, (key,)
        reduced = super().reducer_override(value)
        is_code = isinstance(value, type | types.FunctionType)
        return self.by_name(value) if is_code and reduced is NotImplemented else reduced

    def by_name(self, value: object) -> Any:
        """Leave a function or a class to `pickle`, now and without another look in future."""
        self._importable[id(value)] = value
        return NotImplemented

    def _reduce_read_only(self, array: np.ndarray[Any, Any]) -> Any:
        """It arrives writable, as it does from the standard library's pools."""
        reduced: Any = array.__reduce_ex__(5)
        buffer, *rest = reduced[1]
        if isinstance(buffer, pickle.PickleBuffer):
            return reduced[0], (self._stand_in_for(self._bytes_of(buffer)), *rest), *reduced[2:]
        return reduced

    def _stand_in_for(self, item: object) -> pickle.PickleBuffer:
        """Return what unpickles as `item`, which travels beside the pickle."""
        stand_in = pickle.PickleBuffer(bytearray())
        self._stand_ins[id(stand_in)] = item
        return stand_in

    def _stays_in_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        if id(buffer) in self._stand_ins:
            self._buffers.append(self._stand_ins.pop(id(buffer)))
        elif buffer.raw().nbytes < SMALL_BYTES:
            return True
        else:
            self._buffers.append(self._bytes_of(buffer))
        return False

    def _bytes_of(self, buffer: pickle.PickleBuffer) -> np.ndarray[Any, Any]:
        view = np.frombuffer(buffer.raw(), np.uint8)
        return snapshot(view) if self._copies else view


def _array_of_plain_tensor(value: Any) -> np.ndarray[Any, Any] | None:
    """torch's own pickling takes several copies, and much time even for a small tensor."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.requires_grad or vars(value):
        return None
    if value.is_cpu and value.layout is torch.strided and not value.is_nested:
        with contextlib.suppress(TypeError, BufferError, RuntimeError):  # NumPy has no such array.
            array = as_array(value)
            return array if is_plain_array(array) else None
    return None


def _same(value: object) -> object:
    return value
