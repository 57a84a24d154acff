"""Where a communicator's ranks run, which all of them know alike."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")


class Placement(NamedTuple):
    machines: list[list[int]]
    """The ranks on each machine, between which messages never reach a network."""
    hosts: list[list[int]]
    """The ranks that share each segment of memory. A rank that has none is a host by itself."""
    is_crowded: bool = False
    """Whether some machine has more ranks than cores. Results must not depend on this."""

    @classmethod
    def of(cls, machines: Iterable[Hashable]) -> Placement:
        """Place each rank on its machine, with no shared segments."""
        return cls(grouped(machines), []).without_segments()

    def without_segments(self) -> Placement:
        return self._replace(hosts=[[rank] for rank in range(self.size)])

    @property
    def size(self) -> int:
        return sum(map(len, self.machines))

    def machines_from(self, root: int) -> list[list[int]]:
        """Return `machines`, rotated so that `root` is the first rank of the first.

        All are rotated alike, so a rank meets only the ranks at its own place on other machines.
        """
        first = next(index for index, ranks in enumerate(self.machines) if root in ranks)
        place = self.machines[first].index(root)
        return [_rotated(ranks, place % len(ranks)) for ranks in _rotated(self.machines, first)]

    def ring(self) -> list[int]:
        """Return all ranks, ordered so that a ring crosses the network as seldom as it can."""
        return [rank for ranks in self.machines for rank in ranks]

    def hosts_by_machine(self) -> list[list[list[int]]]:
        led_by = {host[0]: host for host in self.hosts}
        return [[led_by[rank] for rank in ranks if rank in led_by] for ranks in self.machines]

    def visits(self) -> list[int]:
        """Return how many runs of consecutive ranks each machine has."""
        return [len(set(ranks).difference(rank + 1 for rank in ranks)) for ranks in self.machines]


def interleaved(machines: Sequence[Sequence[_T]]) -> tuple[list[_T], int]:
    """Return an order for the machines' members, and its `period` as a Team has it.

    The machines take turns if they all have as many members.
    """
    if len(set(map(len, machines))) > 1:
        return [member for members in machines for member in members], 1
    return [member for turn in zip(*machines, strict=True) for member in turn], len(machines)


def grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """Group the ranks by their `keys`."""
    groups: dict[Hashable, list[int]] = {}
    for rank, key in enumerate(keys):
        groups.setdefault(key, []).append(rank)
    return list(groups.values())


def _rotated(items: list[_T], first: int) -> list[_T]:
    return items[first:] + items[:first]


def parties(name: str, root: int, size: int) -> tuple[Sequence[int], Sequence[int] | None]:
    """Return who has payloads in a collective, and for whom. None means one that is for all."""
    everyone = range(size)
    sources = {"barrier": (), "broadcast": [root], "scatter": [root]}.get(name, everyone)
    return sources, {"gather": [root], "scatter": everyone, "alltoall": everyone}.get(name)
