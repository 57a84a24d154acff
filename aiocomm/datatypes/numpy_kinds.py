"""NumPy's arrays that are more than their bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiocomm.datatypes.checks import checked_array, checked_dict, listed
from aiocomm.datatypes.kind import Kind


def _encode_masked(array: Any) -> tuple[Any, ...]:
    mask, fill = np.ma.getmask(array), array.fill_value
    # The default does not fit a small dtype, and would be cut short if it were passed in.
    is_default = array.dtype.kind in "iufSU" and fill == np.ma.default_fill_value(array)
    return (
        array.data,
        None if mask is np.ma.nomask else mask,
        None if is_default else fill,
        array.hardmask,
    )


def _decode_masked(state: Any) -> Any:
    data, mask, fill, is_hard = state
    if mask is not None and checked_array(mask).shape != checked_array(data).shape:
        raise ValueError("a mask of another shape than its array's")
    if not isinstance(fill, np.generic | str | None):
        raise TypeError("a fill value that is no scalar")
    mask = np.ma.nomask if mask is None else mask
    return np.ma.MaskedArray(checked_array(data), mask, fill_value=fill, hard_mask=bool(is_hard))


def _encode_strings(array: Any) -> tuple[Any, ...]:
    dtype = array.dtype
    missing = {"na_object": dtype.na_object} if hasattr(dtype, "na_object") else {}
    return array.shape, array.ravel().tolist(), {"coerce": dtype.coerce, **missing}


def _decode_strings(state: Any) -> Any:
    shape, texts, keywords = state
    dtype = np.dtypes.StringDType(**checked_dict(keywords))
    # One at a time, since an array among them could stand for far more elements than it holds.
    array = np.empty(len(listed(texts)), dtype)
    for index, text in enumerate(texts):
        array[index] = text if isinstance(text, str) else dtype.na_object
    return array.reshape(listed(shape))


KINDS = [
    Kind("numpy.matrix", np.matrix, np.asarray, lambda array: checked_array(array).view(np.matrix)),
    Kind("numpy.masked", np.ma.MaskedArray, _encode_masked, _decode_masked),
    # The engine looks for this one by the class of an array's dtype.
    Kind("numpy.strings", np.dtypes.StringDType, _encode_strings, _decode_strings),
]
