"""The worlds and the calls that can be simulated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from aiocomm._fast import MAX_SEGMENT_RANKS
from aiocomm.collectives.algorithms.placement import Placement, grouped

REDUCTIONS = ("allreduce", "reduce", "reduce_scatter", "scan")
MOVES = ("broadcast", "allgather", "gather", "scatter", "alltoall")
ROOTED = ("reduce", "broadcast", "gather", "scatter")
ITEM_BYTES = 4


class World(NamedTuple):
    counts: tuple[int, ...]
    """How many ranks each machine has."""
    is_dealt: bool = False
    """Whether ranks go to the machines in turn, as cards are dealt."""
    unshared: Sequence[int] = ()
    """The machines whose ranks share no memory."""
    is_crowded: bool = False
    reproducible: bool = False

    @classmethod
    def even(cls, size: int, machines: int) -> World:
        return cls(tuple(size // machines + (n < size % machines) for n in range(machines)))

    def without_segments(self) -> World:
        return self._replace(unshared=range(len(self.counts)))

    @property
    def size(self) -> int:
        return sum(self.counts)

    def placement(self) -> Placement:
        seats = [(seat, n) for n, count in enumerate(self.counts) for seat in range(count)]
        machines = grouped(machine for _, machine in (sorted(seats) if self.is_dealt else seats))
        hosts = []
        for index, ranks in enumerate(machines):
            most = 1 if index in self.unshared else MAX_SEGMENT_RANKS
            hosts += [ranks[start : start + most] for start in range(0, len(ranks), most)]
        return Placement(machines, sorted(hosts), self.is_crowded)

    def __str__(self) -> str:
        traits = {
            "uneven": len(set(self.counts)) > 1,
            "dealt": self.is_dealt,
            "unshared": len(self.unshared) == len(self.counts),
            "mixed": 0 < len(self.unshared) < len(self.counts),
            "crowded": self.is_crowded,
            "reproducible": self.reproducible,
        }
        return "-".join([f"{self.size}on{len(self.counts)}", *filter(traits.get, traits)])


class Call(NamedTuple):
    name: str
    nbytes: int = 0
    """The size of a reduction's whole input, or of each payload."""
    root: int = 0
    in_place: bool = False
    is_half: bool = False
    is_shared: bool = False
    """Whether the inputs of a reduction are shared arrays."""
    ragged: Sequence[int] = ()
    """Sizes that the payloads take turns to have, in place of `nbytes`."""

    @property
    def is_personal(self) -> bool:
        return self.name in ("gather", "scatter", "alltoall")

    def sources_for(self, rank: int, size: int) -> Sequence[int]:
        if self.name in ("broadcast", "scatter"):
            return [self.root]
        gets_none = self.name == "barrier" or (self.name == "gather" and rank != self.root)
        return () if gets_none else range(size)

    def dests_of(self, rank: int, size: int) -> Sequence[int]:
        """Return the numbers of the payloads that `rank` has. One that is for all is number 0."""
        if self.name == "barrier" or (self.name in ("broadcast", "scatter") and rank != self.root):
            return ()
        return [self.root] if self.name == "gather" else range(size if self.is_personal else 1)

    def payload_bytes(self, source: int, dest: int) -> int:
        return self.ragged[(source + 3 * dest) % len(self.ragged)] if self.ragged else self.nbytes

    def part(self, rank: int, size: int) -> tuple[int, int]:
        """Return where the part of a reduce-scatter for `rank` starts, and its length."""
        each, extra = divmod(self.nbytes // ITEM_BYTES, size)
        return (rank * each + min(rank, extra)) * ITEM_BYTES, (each + (rank < extra)) * ITEM_BYTES

    def longest(self, size: int) -> int:
        """Return the size of the data that is sliced."""
        if self.name == "reduce_scatter":
            return self.part(0, size)[1]
        return max(self.ragged, default=self.nbytes)

    def planned(self, size: int) -> int:
        return planned_bytes(self.longest(size))


def planned_bytes(nbytes: int) -> int:
    """Return the size that the engine asks the planner about."""
    return max(32, 1 << (nbytes - 1).bit_length())
