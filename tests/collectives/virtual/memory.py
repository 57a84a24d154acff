"""Memory that holds no bytes, only what each range of it stands for."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


class PlanError(AssertionError):
    """The plans would hang, race or give a wrong result."""


@dataclass(frozen=True, eq=False, slots=True)
class Sum:
    """Some ranks' inputs, added in one way. Equal sums are the same object."""

    ranks: int
    """A bit for each rank."""
    is_in_order: bool = True
    roundings: int = 0
    divisor: int = 1
    terms: tuple[Sum, ...] = field(default=(), repr=False)


@functools.cache
def input_of(rank: int) -> Sum:
    return Sum(1 << rank)


@functools.cache
def added(terms: tuple[Sum, ...], divisor: int) -> Sum:
    """Return the sum of `terms`, added from left to right in one pass."""
    if len(terms) == 1 and divisor == 1:
        return terms[0]
    ranks, is_in_order = 0, terms[0].is_in_order
    for term in terms:
        if term.ranks & ranks:
            raise PlanError("an input is added twice")
        if term.divisor != 1:
            raise PlanError("an average is added to")
        is_in_order &= not ranks or term.ranks == 1 << ranks.bit_length()
        ranks |= term.ranks
    return Sum(ranks, is_in_order, 1 + max(term.roundings for term in terms), divisor, terms)


class Arriving(NamedTuple):
    """What memory holds from when a receive is posted until it has been waited for."""

    receive: object


Piece: TypeAlias = tuple[int, object, int]
"""A length, what those bytes are part of, and where in that they start."""


class Memory:
    def __init__(self, name: str, size: int, contents: object = None) -> None:
        self.name, self.size = name, size
        self._starts = [0, size]
        # For each range, its contents, and their offset less the address.
        self._ranges: list[tuple[object, int]] = [(contents, 0), (None, 0)]

    def piece_at(self, address: int) -> Piece:
        index = bisect.bisect(self._starts, address) - 1
        if not 0 <= address < self.size:
            raise PlanError(f"a read passes the end of {self.name}")
        contents, shift = self._ranges[index]
        return self._starts[index + 1] - address, contents, address + shift

    def peek(self, address: int, length: int) -> list[Piece]:
        """Return the fewest pieces that describe the range."""
        pieces: list[Piece] = []
        end = address + length
        while address < end:
            run, contents, offset = self.piece_at(address)
            run = min(run, end - address)
            address += run
            if pieces and pieces[-1][1:] == (contents, offset - pieces[-1][0]):
                before, _, offset = pieces.pop()
                run += before
            pieces.append((run, contents, offset))
        return pieces

    def read(self, address: int, length: int) -> list[Piece]:
        pieces = self.peek(address, length)
        for _, contents, _ in pieces:
            if contents is None:
                raise PlanError(f"{self.name} is read where nothing has been written")
            if type(contents) is Arriving:
                raise PlanError(f"{self.name} is read before its receive has been waited for")
        return pieces

    def write(self, address: int, pieces: Sequence[Piece]) -> None:
        starts, ranges = self._starts, self._ranges
        for length, contents, offset in pieces:
            end = address + length
            if address < 0 or end > self.size:
                raise PlanError(f"a write passes the end of {self.name}")
            first, last = bisect.bisect_left(starts, address), bisect.bisect(starts, end)
            ranges[first:last] = (contents, offset - address), ranges[last - 1]
            starts[first:last] = address, end
            address = end


def folded(inputs: Sequence[Sequence[Piece]], divisor: int) -> list[Piece]:
    """Add ranges of the same length, element by element."""
    stacks, sums = [list(reversed(pieces)) for pieces in inputs], list[Piece]()
    while stacks[0]:
        length, offset, terms = min(stack[-1][0] for stack in stacks), stacks[0][-1][2], []
        for stack in stacks:
            run, term, start = stack.pop()
            if start != offset or not isinstance(term, Sum):
                raise PlanError("different elements of the inputs are added")
            if run > length:
                stack.append((run - length, term, start + length))
            terms.append(term)
        sums.append((length, added(tuple(terms), divisor), offset))
    return sums
