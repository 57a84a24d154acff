"""What the engine needs to know about a class, to send its instances."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Kind(NamedTuple):
    name: str
    """On the wire. It starts with the name of its family in `registry.py`."""
    cls: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    has_attributes: bool = False
    """Whether the state is a dict of the instance's attributes."""
    fields: tuple[str, ...] | None = None
    """If the state is just these attributes, the engine reads and sets them itself, which is
    quicker. It calls `decode` only with a state that has others."""
    encode_apart: Callable[[Any, Callable[[Any], bool]], Any] | None = None
    """For an `encode` that hides arrays among other bytes. This gives a state in which those that
    pass the test stand by themselves."""


class Encoded(NamedTuple):
    """Travels as the instance that `state` was taken from."""

    kind: Kind
    state: Any


class Joined(NamedTuple):
    """Bytes-like objects that are sent from where they lie, and arrive as one array of bytes."""

    pieces: Sequence[Any]
