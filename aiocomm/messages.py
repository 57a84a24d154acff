"""What messages are made of and come with, besides plain data."""

from __future__ import annotations

import enum
from typing import Any, Final, NamedTuple

from numpy.typing import NDArray


class Wildcard(enum.Enum):
    ANY = "ANY"

    def __repr__(self) -> str:
        return "aiocomm.ANY"


ANY: Final = Wildcard.ANY
"""As a tag, matches every tag; as a communicator's source, every rank."""


class Status(NamedTuple):
    """A message without its data. `source` is an `Endpoint` or, on a communicator, a rank."""

    tag: int
    nbytes: int
    source: Any


class Message(NamedTuple):
    """`source` is an `Endpoint` or, on a communicator, a rank."""

    data: Any
    tag: int
    source: Any


class Reference:
    """What `by_reference` returns. It holds the array's memory until it has been sent."""

    __slots__ = ("array", "block")

    def __init__(self, array: NDArray[Any], block: object) -> None:
        self.array = array
        self.block = block

    def __repr__(self) -> str:
        return f"by_reference(<{self.array.dtype} array of shape {self.array.shape}>)"
