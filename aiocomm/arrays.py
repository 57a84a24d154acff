"""The rarer kinds of array: other libraries' tensors, and dtypes that need spelling out."""

from __future__ import annotations

import functools
import hashlib
import importlib
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from aiocomm.errors import LimitError, NotSupportedError

MAX_DTYPE_DEPTH = 32
TENSOR_MOVED = (
    "the tensor was resized or moved to shared memory while an operation held it, so its contents "
    "are unspecified; wait for the operation first"
)

_DLPACK_HOST_DEVICES = (1, 3, 11)  # These are ordinary memory, and memory pinned by CUDA or ROCm.
_SIMPLE_DTYPE = re.compile(r"[<>|][biufcSUVmM]\d+(\[\w+\])?")
_USER_DEFINED = 2  # This is a value of numpy.dtype.isbuiltin.


def plain_view(array: NDArray[Any]) -> NDArray[Any]:
    """View an ndarray subclass as a plain array, if that loses nothing."""
    if type(array) not in (np.memmap, np.matrix, np.recarray):
        raise TypeError(
            f"a {type(array).__name__} would arrive as a plain array and lose the rest; "
            "pass numpy.asarray() of it if that is what you want"
        )
    return np.asarray(array)


def placeholder(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an array that has only a shape and a dtype, and takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class DeviceArrayError(NotSupportedError):
    """An array is in device memory. Messages and collectives catch this, and stage the array."""

    @classmethod
    def about(cls, array: Any) -> DeviceArrayError:
        return cls(
            f"this {type(array).__name__} is in device memory, which this call cannot use; copy "
            "it to the host first"
        )


def is_on_device(data: Any) -> bool:
    if not hasattr(type(data), "__dlpack_device__"):
        return hasattr(data, "__cuda_array_interface__")
    try:
        return data.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES
    except (BufferError, RuntimeError, ValueError) as error:
        raise unviewable(data, error) from None


def is_torch_tensor(data: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def as_tensor(array: NDArray[Any]) -> Any:
    """Return a torch tensor on the memory of `array`."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise NotSupportedError('tensors="torch" needs `pip install torch`') from None
    if array.dtype.type.__module__ != "ml_dtypes":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def unviewable(tensor: Any, error: Exception) -> TypeError:
    return TypeError(f"cannot view this {type(tensor).__name__} as an array: {error}")


def check_elements_apart(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> None:
    """Refuse a buffer in which writing one element would change another."""
    if _overlaps_itself(shape, strides, itemsize):
        raise ValueError(
            "the buffer's elements share memory, as after expand() or broadcast_to(), so it cannot "
            "hold a different value in each; pass a contiguous copy of it"
        )


@functools.lru_cache(maxsize=256)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    if 0 in shape or itemsize == 0:
        return False
    # Only its addresses are used. The widest steps come first, which makes the usual cases quick.
    axes = sorted(zip(map(abs, strides), shape, strict=True), reverse=True)
    steps, sizes = zip(*axes, (1, itemsize), strict=True)
    part = as_strided(np.empty(1, np.uint8), sizes, steps)
    for _ in shape:
        # Any two elements that meet can be shifted together, until one of them is in part[0].
        if np.shares_memory(part[:1], part[1:]):
            return True
        part = part[0]
    return False


@functools.cache
def dtype_of_torch(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return _ml_dtype(name) if name.startswith(("bfloat16", "float8")) else np.dtype(name)


def _ml_dtype(name: str) -> np.dtype[Any]:
    try:
        ml_dtypes = importlib.import_module("ml_dtypes")
    except ImportError:
        raise NotSupportedError(f"{name} arrays need `pip install ml_dtypes`") from None
    kind = vars(ml_dtypes).get(name)
    if not (isinstance(kind, type) and issubclass(kind, np.generic)):
        raise NotSupportedError(f"this version of ml_dtypes has no {name!r}; upgrade it")
    return np.dtype(kind)


def describe_dtype(dtype: np.dtype[Any], depth: int = 0) -> Any:
    """Return a description that msgpack can carry, and `build_dtype` can read."""
    if depth > MAX_DTYPE_DEPTH:
        raise LimitError(f"the dtype is nested more than {MAX_DTYPE_DEPTH} deep, the limit")
    if dtype.hasobject:
        raise TypeError(f"cannot send or receive an array of {dtype}: it holds Python objects")
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        return ["subarray", describe_dtype(base, depth + 1), shape]
    if dtype.names is not None and dtype.fields is not None:
        fields = []
        for name in dtype.names:
            kind, offset, *title = dtype.fields[name]
            if title and not isinstance(title[0], str):
                raise TypeError(f"cannot send field {name!r}, whose title is not a string")
            fields.append([name, describe_dtype(kind, depth + 1), offset, *(title or [None])])
        return ["fields", fields, dtype.itemsize, dtype.isalignedstruct]
    if dtype.type.__module__ == "ml_dtypes":
        return ["ml_dtypes", dtype.name, dtype.str[0]]
    if dtype.isbuiltin == _USER_DEFINED or not _SIMPLE_DTYPE.fullmatch(dtype.str):
        raise TypeError(f"cannot send an array of {dtype}; view it as a NumPy or ml_dtypes dtype")
    return dtype.str


def build_dtype(description: Any, depth: int = 0) -> np.dtype[Any]:
    """Build the dtype that a peer described. It never holds objects."""
    if depth > MAX_DTYPE_DEPTH:
        raise ValueError(f"a dtype nested more than {MAX_DTYPE_DEPTH} deep")
    match description:
        case str() if _SIMPLE_DTYPE.fullmatch(description):
            return np.dtype(description)
        case ["subarray", base, shape]:
            return np.dtype((build_dtype(base, depth + 1), tuple(shape)))
        case ["ml_dtypes", str(name), "<" | ">" | "|" as order]:
            dtype = _ml_dtype(name)
            return dtype if dtype.str[0] == order else dtype.newbyteorder()
        case ["fields", fields, int(itemsize), bool(aligned)]:
            layout: Any = {
                "names": [field[0] for field in fields],
                "formats": [build_dtype(field[1], depth + 1) for field in fields],
                "offsets": [field[2] for field in fields],
                "titles": [field[3] for field in fields],
                "itemsize": itemsize,
            }
            built: np.dtype[Any] = np.dtype(layout, align=aligned)
            return built
    raise ValueError("an unknown dtype")


@functools.lru_cache(maxsize=256)
def fingerprint(dtype: np.dtype[Any]) -> int:
    """Return 64 bits that are equal for dtypes that differ in byte order at most."""
    description = describe_dtype(dtype)
    if dtype.names is None and not dtype.isnative:
        description = describe_dtype(dtype.newbyteorder())
    elif dtype.names is not None:
        description = description[:3]
    return int.from_bytes(hashlib.blake2b(ascii(description).encode(), digest_size=8).digest())
