"""The forms in which values, definitions and calls travel."""

from __future__ import annotations

from collections.abc import AsyncIterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from aiocomm.messages import Reference

Packed: TypeAlias = tuple[bytes, Sequence[Any]]
"""A pickle, and the buffers that travel beside it."""

SMALL_BYTES = 16 << 10
"""A smaller buffer stays in its pickle, and only smaller calls are sent in batches."""

Key: TypeAlias = int | str | tuple[str, str]
"""A function's or class's number, a source file's name, or a global's module and name."""


class Revision(NamedTuple):
    """One state of a definition. A later one has a higher version."""

    key: Key
    version: int
    data: bytes | str
    """A pickle, or the reason why there is none."""
    buffers: Sequence[Any]


CallParts: TypeAlias = tuple[
    bytes | str | None, Packed, Sequence[Revision], tuple[int | str, AsyncIterable[Any]] | None
]
"""A call's target, its arguments, the definitions that they need, and any async iterable.

The target is a function's pickle, a method's name, or None if it is packed with the arguments.
The iterable comes after its position or its keyword.
"""


def size_of(packed: Sequence[Any]) -> int:
    data, buffers = packed
    sent = [buffer for buffer in buffers if type(buffer) is not Reference]
    return len(data) + sum([len(each) if type(each) is bytes else each.nbytes for each in sent])
