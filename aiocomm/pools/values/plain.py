"""A short way to pack the commonest values: numbers, text and ordinary arrays."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from aiocomm.pools.values.forms import SMALL_BYTES, Packed
from aiocomm.pools.values.snapshots import snapshot

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""The types whose values hold nothing else and never change."""

_PICKLED_ATOMS = ATOMS - {bytes}
# A message carries arrays of these as they are. Equal dtypes may differ, as in their metadata.
_PLAIN_DTYPES = {id(dtype): dtype for dtype in map(np.dtype, "?bBhHiIlLefdFD")}
# This unpickles as the next of the buffers, whatever kind of object that is.
_STAND_IN = pickle.PickleBuffer(bytearray())
_ONE_BUFFER = pickle.dumps(_STAND_IN, 5, buffer_callback=lambda _: False)


def is_plain_array(value: Any) -> bool:
    return (
        type(value) is np.ndarray and id(value.dtype) in _PLAIN_DTYPES and value.flags.c_contiguous
    )


def _goes_beside(value: object) -> bool:
    return len(value) >= SMALL_BYTES if type(value) is bytes else type(value) not in ATOMS


def pack_plain_value(value: Any, copies: bool) -> Packed | None:
    if type(value) in _PICKLED_ATOMS or not _goes_beside(value):
        return pickle.dumps(value, 5), ()
    if type(value) is bytes:
        return _ONE_BUFFER, (value,)
    if is_plain_array(value):
        return _ONE_BUFFER, (snapshot(value) if copies else value,)
    return None


def pack_plain_arguments(args: tuple[Any, ...]) -> Packed | None:
    """Pack `(args, None, None)`, which is a call with no keywords and no function of its own."""
    if _PICKLED_ATOMS.issuperset(map(type, args)):
        return pickle.dumps((args, None, None), 5), ()
    beside = list(filter(_goes_beside, args))
    are_plain = all(type(value) is bytes or is_plain_array(value) for value in beside)
    if not are_plain or len(set(map(id, beside))) < len(beside):
        return None
    stand_ins = tuple([_STAND_IN if _goes_beside(value) else value for value in args])
    data = pickle.dumps((stand_ins, None, None), 5, buffer_callback=lambda _: False)
    return data, [value if type(value) is bytes else snapshot(value) for value in beside]
