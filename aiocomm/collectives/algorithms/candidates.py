"""An algorithm that could be chosen, and what the choice may depend on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from aiocomm.collectives.algorithms import model
from aiocomm.collectives.algorithms.model import Cost, Spread
from aiocomm.collectives.algorithms.placement import Placement
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.team import Team
from aiocomm.collectives.algorithms.trees import Tree, two_level_tree

FEW = 8
"""Up to this many ranks may all connect to each other, when that is faster."""
ROUND_BYTES = 4 << 20
"""What a rank should send for one slice, if it has a block for every other."""
_FLIGHT_BYTES = 32 << 20
"""What it may send for all the slices that are on their way, which bounds its working memory."""
_LEAST_BLOCK_BYTES = 16 << 10


class Slicing(NamedTuple):
    """Data of `nbytes` goes in slices of `slice_bytes`, with `depth` of them on their way."""

    nbytes: int
    slice_bytes: int
    depth: int = 0

    @classmethod
    def whole(cls, nbytes: int) -> Slicing:
        return cls(nbytes, nbytes)

    @property
    def slices(self) -> int:
        return -(-self.nbytes // self.slice_bytes)


class Candidate(NamedTuple):
    name: str
    cost: Cost
    slicing: Slicing
    write: Callable[[Plan], None]


class Site:
    """A rank among the others. Only the steps may depend on `rank`, and never a cost."""

    def __init__(self, rank: int, placement: Placement) -> None:
        self.rank, self.size, self.placement = rank, placement.size, placement
        self.medium = model.LOOPBACK if len(placement.machines) == 1 else model.NETWORK
        self.spread = Spread.of(placement.machines)

    def everyone(self, plan: Plan) -> Team:
        return Team(plan, range(self.size))

    def tree(self, root: int, radix: int) -> Tree:
        return two_level_tree(self.placement.machines_from(root), self.rank, radix)

    def slicing(self, nbytes: int) -> Slicing:
        return Slicing(nbytes, self.medium.slice_bytes, self.medium.depth)

    def slicing_for_each(self, nbytes: int) -> Slicing:
        """Slice a block of `nbytes` for every rank."""
        slice_bytes = max(
            _LEAST_BLOCK_BYTES, min(self.medium.slice_bytes, ROUND_BYTES // self.size)
        )
        in_flight = max(1, _FLIGHT_BYTES // (self.size * slice_bytes))
        return Slicing(nbytes, slice_bytes, min(self.medium.depth, in_flight - 1))

    def pipelined(self, nbytes: int, cost_of: Callable[[int], Cost]) -> tuple[Cost, Slicing]:
        """Slice data that passes through many ranks. `cost_of` takes the number of slices.

        Smaller slices fill the pipeline sooner, but take more messages.
        """
        medium = self.medium
        slicings = [
            Slicing(nbytes, medium.slice_bytes >> times, medium.depth << times)
            for times in range(1 + medium.halvings)
        ]
        best = min(slicings, key=lambda slicing: medium.seconds(cost_of(slicing.slices)))
        return cost_of(best.slices), best
