"""SciPy's sparse matrices and arrays, as the arrays that their constructors take."""

from __future__ import annotations

import functools
from typing import Any

import scipy.sparse

from aiocomm.datatypes.checks import checked_array, listed
from aiocomm.datatypes.kind import Kind

_COMPRESSED = ("csr", "csc", "bsr")
# These keep Python objects, and travel in a format whose size is like theirs.
_STAND_INS = {"lil": "csr", "dok": "coo"}


def _encode(matrix: Any) -> tuple[Any, ...]:
    matrix = matrix.asformat(_STAND_INS.get(matrix.format, matrix.format))
    if matrix.format in _COMPRESSED:
        return matrix.shape, matrix.data, matrix.indices, matrix.indptr
    if matrix.format == "dia":
        return matrix.shape, matrix.data, matrix.offsets
    return matrix.shape, matrix.data, *matrix.coords


def _decode(wanted: str, flavour: str, state: Any) -> Any:
    shape, *arrays = listed(state)
    data, *indices = map(checked_array, arrays)
    sent = _STAND_INS.get(wanted, wanted)
    arguments = (data, tuple(indices)) if sent == "coo" else (data, *indices)
    if len(arguments) != (3 if sent in _COMPRESSED else 2):
        raise ValueError("a sparse matrix with the wrong number of arrays")
    matrix = getattr(scipy.sparse, f"{sent}_{flavour}")(arguments, shape=tuple(listed(shape)))
    if sent in _COMPRESSED:
        # SciPy's compiled code trusts the indices, and its own check skips an empty matrix's.
        matrix.check_format(full_check=True)
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("a sparse matrix whose index pointers decrease")
    return matrix.asformat(wanted)


KINDS = [
    Kind(
        f"scipy.{layout}_{flavour}",
        getattr(scipy.sparse, f"{layout}_{flavour}"),
        _encode,
        functools.partial(_decode, layout, flavour),
    )
    for layout in (*_COMPRESSED, "coo", "dia", *_STAND_INS)
    for flavour in ("matrix", "array")
]
