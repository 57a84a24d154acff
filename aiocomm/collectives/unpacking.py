"""Where the data of a broadcast, gather, scatter or alltoall ends up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiocomm._fast import Landing, Operand
from aiocomm.errors import MismatchError


class Unpacking:
    """Fills the user's `out` with the parcels in turn or, without one, makes new objects."""

    def __init__(self, out: Any) -> None:
        self._out = out
        self.buffer = None if out is None else Operand(out)
        self._landings: list[Landing] = []

    def land(self, envelopes: Sequence[bytes], limit: int) -> list[Landing]:
        offset = 0
        for envelope in envelopes:
            landing = Landing(envelope, limit, self.buffer, offset)
            self._landings.append(landing)
            offset += landing.body_size
        if self.buffer is not None and offset != self.buffer.nbytes:
            raise MismatchError(
                f"out has {self.buffer.nbytes} bytes, and the ranks passed {offset} for it; "
                "give it the size of the result, or leave it out"
            )
        return self._landings

    def areas(self) -> list[Operand]:
        """The user's memory that will be written."""
        return [] if self.buffer is None else [self.buffer]

    def results(self) -> Any:
        values = [landing.result() for landing in self._landings]
        return values if self.buffer is None else self._out

    def one_result(self) -> Any:
        return self.results()[0] if self.buffer is None else self.results()


def detached(piece: Operand, counterpart: Operand | None, written: Sequence[Operand]) -> Operand:
    """`piece`, or a copy of it if the collective could overwrite it before it has been sent.

    It may lie exactly where its `counterpart` goes: the two move in step.
    """
    if not any(map(piece.may_overlap, written)):
        return piece
    if counterpart is not None and piece.is_same_memory(counterpart):
        return piece
    duplicate = Operand(np.empty(piece.nbytes, np.uint8))
    duplicate.copy_from(piece)
    return duplicate
