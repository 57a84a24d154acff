"""The types that go with messages: the wildcard, the results of receives, and references."""

from __future__ import annotations

import enum
from typing import Any, Final, NamedTuple

import numpy as np


class Wildcard(enum.Enum):
    """The type of `ANY`."""

    ANY = "ANY"

    def __repr__(self) -> str:
        return "aiocomm.ANY"


ANY: Final = Wildcard.ANY
"""Matches every tag when it is given as a tag, and every rank when it is given as a source."""


class Status(NamedTuple):
    """What is known of a message apart from its data.

    Attributes:
        tag: The tag with which it was sent.
        nbytes: The size of its data in bytes.
        source: The `Endpoint` that it came from or, on a communicator, the sender's rank.
    """

    tag: int
    nbytes: int
    source: Any


class Message(NamedTuple):
    """A received message, with its tag and its sender.

    Attributes:
        data: What was sent.
        tag: The tag with which it was sent.
        source: The `Endpoint` that it came from or, on a communicator, the sender's rank.
    """

    data: Any
    tag: int
    source: Any


class Reference:
    """What `by_reference` returns. It holds the array's memory until it has been sent."""

    __slots__ = ("array", "block", "is_tensor")

    def __init__(self, array: Any, block: object, is_tensor: bool = False) -> None:
        self.array = array  # With no block it is sent as it is, and may be data that holds others.
        self.block = block
        self.is_tensor = is_tensor

    def __repr__(self) -> str:
        if not isinstance(self.array, np.ndarray):
            return f"by_reference(<{self.array.kind.cls.__name__}>)"
        return f"by_reference(<{self.array.dtype} array of shape {self.array.shape}>)"
