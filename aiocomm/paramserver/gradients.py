"""Takes a gradient as a training program holds it, which may be sparse or missing."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from aiocomm.arrays import is_torch_tensor
from aiocomm.errors import MismatchError
from aiocomm.paramserver.layout import Layout, to_array
from aiocomm.paramserver.shard import Array, Rows


def read_gradient(layout: Layout, grad: Any, rows: object) -> tuple[Array, Rows | None]:
    """Return the gradient as an array, and the rows that it is for, or None for all."""
    if grad is None:
        raise TypeError(
            f"the gradient of {layout.name!r} is None, as it is for a parameter that is frozen or "
            "had no part in the loss; call backward() first, or leave this parameter out"
        )
    chosen = None if rows is None else layout.check_rows(rows)
    entries = None if type(grad) is np.ndarray else _sparse_entries(grad)
    if entries is None:
        return to_array(grad), chosen
    shape = layout.shape_of(chosen)
    if tuple(grad.shape) != shape:
        raise MismatchError(
            f"the gradient of {layout.name!r} must have the shape {shape}, not {tuple(grad.shape)}"
        )
    indices, values = entries
    row_axes = 1 if chosen is None else chosen.ndim
    if not 0 < row_axes <= len(indices):
        return to_array(grad.to_dense() if is_torch_tensor(grad) else grad.toarray()), chosen
    named = layout.check_rows(indices[0] if chosen is None else chosen[tuple(indices[:row_axes])])
    if len(indices) == row_axes:
        return values, named
    named, places = np.unique(named, return_inverse=True)
    gradient = np.zeros((len(named), *layout.shape[1:]), values.dtype)
    np.add.at(gradient, (places, *indices[row_axes:]), values)
    return gradient, named


def _sparse_entries(grad: Any) -> tuple[Array, Array] | None:
    """Return a sparse gradient's indices, by axis, and the values there. Indices may repeat."""
    if is_torch_tensor(grad) and "sparse" in str(grad.layout):
        entries = grad.detach().to_sparse_coo()
        return to_array(entries._indices()), to_array(entries._values())
    scipy = sys.modules.get("scipy.sparse")
    if scipy is not None and scipy.issparse(grad):
        entries = grad.tocoo()
        return np.array(entries.coords), entries.data
    return None
