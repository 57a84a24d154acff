"""What an algorithm sees: some ranks in a ring, and ways to move data between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import Region, joined

_T = TypeVar("_T")


class Team:
    """Some of a communicator's ranks, renumbered from 0 in the order of `members`.

    The methods take the new numbers, modulo the size. Members that are a multiple of `period` apart
    are on one machine, if `period` is more than 1.
    """

    def __init__(self, plan: Plan, members: Sequence[int], period: int = 1) -> None:
        self.plan = plan
        self.members = members
        self.size, self.period = len(members), period
        self.rank = members.index(plan.rank)
        self.others = self.from_own(range(self.size))[1:]
        """Starting with the next rank, so that not all ranks turn to the same one first."""

    def from_own(self, items: Sequence[_T]) -> list[_T]:
        """Rotate a list by rank, so that it starts with this rank's item."""
        return [*items[self.rank :], *items[: self.rank]]

    def send(self, regions: Sequence[Region], dest: int) -> None:
        for run in joined(regions):
            self.plan.send(run, self.members[dest % self.size])

    def recv(self, regions: Sequence[Region], source: int) -> None:
        for run in joined(regions):
            self.plan.recv(run, self.members[source % self.size])

    def exchange(
        self, send: Sequence[Region], dest: int, recv: Sequence[Region], source: int
    ) -> None:
        self.send(send, dest)
        self.recv(recv, source)
        self.plan.wait()
