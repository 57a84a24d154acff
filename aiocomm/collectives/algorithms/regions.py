"""How a plan names memory before there is any: as regions of the slice that is being worked on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from aiocomm._fast import Space

CACHE_LINE = 64


class Region(NamedTuple):
    """Some bytes of the current slice, and where they are kept.

    The slice is cut into `blocks` blocks of whole cache lines, of which the last may be short or
    empty. The region is `width` of them, from block `first` on.
    """

    space: Space
    owner: int = 0
    """The rank whose payload, stage or input it is in, or the number of its record."""
    part: int = -1
    """In a reduce-scatter, the rank whose rows the slice is taken from."""
    holds_all_parts: bool = True
    first: int = 0
    width: int = 1
    blocks: int = 1
    place: int = 0
    """Where block `origin` starts, in scratch memory or in a stage."""
    origin: int = 0

    def cut(self, count: int, finer: int = 1) -> list[Region]:
        """Cut it into `count` regions, each of which can be cut into `finer` again."""
        whole = (
            self if self.blocks > 1 else self._replace(width=count * finer, blocks=count * finer)
        )
        width = whole.width // count
        return [whole._replace(first=whole.first + n * width, width=width) for n in range(count)]

    def rows_of(self, rank: int) -> Region:
        """Return the part that `rank` gets in a reduce-scatter."""
        return self._replace(part=rank, holds_all_parts=self.space != Space.OUTPUT)

    def kept_in(self, space: Space, owner: int = 0, place: int = 0) -> Region:
        """Return a region for a copy of just these bytes."""
        return self._replace(
            space=space, owner=owner, holds_all_parts=self.part < 0, place=place, origin=self.first
        )

    def capacity(self, slice_bytes: int) -> int:
        """Return the most bytes that it can have."""
        if self.blocks == 1:
            return slice_bytes
        return min(slice_bytes, self.width * whole_lines(-(-slice_bytes // self.blocks)))


NOTHING = Region(Space.NOTHING)
INPUT, OUTPUT = Region(Space.INPUT), Region(Space.OUTPUT)
"""A reduction's `x`, and its result."""


def outgoing(dest: int = 0) -> Region:
    """Return what has not ridden of the payload for `dest`, or of the one that is for all."""
    return Region(Space.OUTGOING, dest)


def incoming(source: int) -> Region:
    """Return the room for what has not ridden of the payload from `source`."""
    return Region(Space.INCOMING, source)


def joined(regions: Sequence[Region]) -> list[Region]:
    """Join the regions that lie side by side, so that each run of them is one message."""
    runs: list[Region] = []
    for region in regions:
        last = runs[-1] if runs else NOTHING
        if region == last._replace(first=last.first + last.width, width=region.width):
            runs[-1] = last._replace(width=last.width + region.width)
        else:
            runs.append(region)
    return runs


def whole_lines(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE
