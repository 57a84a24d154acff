"""The models that `average` takes: an array, or dicts, lists and tuples that nest arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocomm._fast import MAX_DEPTH, as_array
from aiocomm._kernels.reduce import find_reduction
from aiocomm.arrays import as_tensor, is_torch_tensor
from aiocomm.errors import LimitError

_LONGEST_PATH = 160
_NUMBERS = (int, float, complex, np.generic)


def as_arrays(model: Any, depth: int = 0) -> Any:
    """Return the same structure, with an array for each tensor or number. Nothing is copied."""
    if depth > MAX_DEPTH:
        raise LimitError(f"the model is nested more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(model, Mapping):
        return {key: as_arrays(item, depth + 1) for key, item in model.items()}
    if isinstance(model, list | tuple):
        return [as_arrays(item, depth + 1) for item in model]
    array = np.asarray(model) if isinstance(model, _NUMBERS) else as_array(model)
    if array is None:
        raise TypeError(
            f"cannot average a {type(model).__name__}; pass an array, or a dict or list of arrays"
        )
    find_reduction(array.dtype, "sum")
    return array


def shaped_like(model: Any, arrays: Any, gives_tensors: bool) -> Any:
    """Undo `as_arrays`, with `model`'s order of keys, its tuples and its scalars."""
    if isinstance(model, Mapping):
        return {key: shaped_like(item, arrays[key], gives_tensors) for key, item in model.items()}
    if isinstance(model, list | tuple):
        items = [
            shaped_like(item, array, gives_tensors)
            for item, array in zip(model, arrays, strict=True)
        ]
        return items if isinstance(model, list) else tuple(items)
    if gives_tensors and is_torch_tensor(model):
        return as_tensor(arrays)
    if isinstance(model, np.generic):
        return arrays[()]
    return arrays.item() if isinstance(model, _NUMBERS) else arrays


def leaves(model: Any, path: str = "") -> Iterator[tuple[str, NDArray[Any] | None]]:
    """Yield each array and each empty container of a model, with a description of it."""
    if len(path) > _LONGEST_PATH:
        # Shorten the path, or one long key would cost its length for every leaf below it.
        path = f"{path[: _LONGEST_PATH // 2]}...{hashlib.sha256(path.encode()).hexdigest()[:16]}"
    where = f" at {path}" if path else ""
    if isinstance(model, np.ndarray):
        find_reduction(model.dtype, "sum")
        yield f"{model.dtype.name}{list(model.shape)}{where}", model
    elif not isinstance(model, dict | list):
        raise TypeError(f"cannot average a {type(model).__name__}")
    elif not model:
        yield f"{model}{where}", None
    elif isinstance(model, dict):
        # Sort the keys, because parties need not agree on their order.
        for key in sorted(model, key=repr):
            yield from leaves(model[key], f"{path}{{{key!r}}}")
    else:
        for index, item in enumerate(model):
            yield from leaves(item, f"{path}[{index}]")
