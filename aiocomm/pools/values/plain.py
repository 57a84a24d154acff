"""A short way to pack the commonest values: numbers, text and ordinary arrays."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from aiocomm.pools.values.forms import Packed
from aiocomm.pools.values.snapshots import snapshot

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""The types whose values hold nothing else and never change."""

# A message carries arrays of these as they are. Equal dtypes may differ, as in their metadata.
_PLAIN_DTYPES = {id(dtype): dtype for dtype in map(np.dtype, "?bBhHiIlLefdFD")}
# This unpickles as the next of the buffers, whatever kind of object that is.
_STAND_IN = pickle.PickleBuffer(bytearray())
_ONE_BUFFER = pickle.dumps(_STAND_IN, 5, buffer_callback=lambda _: False)


def _is_plain_array(value: Any) -> bool:
    return (
        type(value) is np.ndarray and id(value.dtype) in _PLAIN_DTYPES and value.flags.c_contiguous
    )


def pack_plain_value(value: Any, copies: bool) -> Packed | None:
    if type(value) in ATOMS:
        return pickle.dumps(value, 5), ()
    if _is_plain_array(value):
        return _ONE_BUFFER, (snapshot(value) if copies else value,)
    return None


def pack_plain_arguments(args: tuple[Any, ...]) -> Packed | None:
    """Pack `(args, None, None)`, which is a call with no keywords and no function of its own."""
    if ATOMS.issuperset(map(type, args)):
        return pickle.dumps((args, None, None), 5), ()
    arrays = [value for value in args if type(value) not in ATOMS]
    if not all(map(_is_plain_array, arrays)) or len(set(map(id, arrays))) < len(arrays):
        return None
    stand_ins = tuple([value if type(value) in ATOMS else _STAND_IN for value in args])
    data = pickle.dumps((stand_ins, None, None), 5, buffer_callback=lambda _: False)
    return data, list(map(snapshot, arrays))
