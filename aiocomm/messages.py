"""What receives take and give, besides data."""

from __future__ import annotations

import enum
from typing import Any, Final, NamedTuple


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
