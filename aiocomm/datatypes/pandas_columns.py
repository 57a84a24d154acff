"""The values of a pandas column or index, as sendable data and back.

A column that pandas keeps in a NumPy array travels as that array, so it is not copied on either
side and stays writable. Most other columns travel as an Arrow table.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import pandas as pd

from aiocomm.datatypes.checks import checked_array, listed
from aiocomm.errors import NotSupportedError


def encode_values(holder: Any) -> Any:
    """`holder` is a Series or an Index."""
    dtype, array = holder.dtype, holder.array
    if isinstance(dtype, np.dtype):
        return holder.to_numpy().tolist() if dtype.kind == "O" else holder.to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        return "categorical", array.codes, spelt_out(dtype.categories), dtype.ordered
    if isinstance(dtype, pd.StringDtype) and dtype.storage == "python":
        return (
            "string",
            dtype.storage,
            dtype.na_value,
            array.to_numpy(object, na_value=None).tolist(),
        )
    if isinstance(dtype, pd.SparseDtype):
        raise TypeError("cannot send a sparse column; call sparse.to_dense() or sparse.to_coo()")
    arrow = _arrow()
    if isinstance(dtype, pd.StringDtype):
        return "string", dtype.storage, dtype.na_value, arrow.table([arrow.array(array)], [""])
    if isinstance(dtype, pd.ArrowDtype):
        return "arrow", arrow.table([arrow.array(array)], [""])
    frame = pd.Series(array, copy=False).to_frame("")
    return "extension", arrow.Table.from_pandas(frame, preserve_index=False)


def decode_values(state: Any) -> Any:
    """Return a NumPy array or an extension array."""
    match state:
        case np.ndarray():
            return checked_array(state)
        case list():
            return np.fromiter(state, object, len(state))
        case ("categorical", np.ndarray() as codes, pd.Index() as categories, bool(is_ordered)):
            return pd.Categorical.from_codes(checked_array(codes), stored(categories), is_ordered)
        case ("string", str(storage), missing, texts):
            dtype = (
                pd.StringDtype(storage) if missing is pd.NA else pd.StringDtype(storage, missing)
            )
            if storage == "python":
                return pd.array(decode_values(list(listed(texts))), dtype)
            return dtype.__from_arrow__(_dense(texts).column(0))
        case ("arrow", table):
            return pd.arrays.ArrowExtensionArray(table.column(0))
        case ("extension", table):
            return _dense(table).to_pandas().iloc[:, 0].array.copy()  # Arrow's view is read-only.
    raise ValueError("an unknown kind of column")


def spelt_out(index: Any) -> Any:
    """Return `index` as one that `stored` accepts."""
    return pd.Index(index.to_numpy(), name=index.name) if type(index) is pd.RangeIndex else index


def stored(index: Any) -> Any:
    """Refuse a range where pandas would spell it out, since it can be of any length."""
    if not isinstance(index, pd.Index) or isinstance(index, pd.RangeIndex):
        raise ValueError("an index that does not hold its values")
    return index


def _dense(table: Any) -> Any:
    """Refuse a table that claims far more rows than it has bytes for, as one of nulls can."""
    if table.num_columns != 1 or table.num_rows > 8 * table.get_total_buffer_size():
        raise ValueError("a column with more rows than data")
    return table


def _arrow() -> Any:
    try:
        return importlib.import_module("pyarrow")
    except ImportError:
        raise NotSupportedError("this column's dtype needs `pip install pyarrow`") from None
