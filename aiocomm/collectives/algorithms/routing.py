"""Passing records to the ranks that need them, in few rounds and over few connections.

A record is a payload's envelope, with the payload itself if that is small. The ranks are in groups.
Records go up a tree to their group's first rank, between those ranks by Bruck's algorithm, and down
the trees again. A message is sent even if it has no record, so every rank hears from every other.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.trees import WIDE, k_nomial_tree


class Traffic:
    """Each of `sources` has a record for each of `dests`, or with None, one that is for all."""

    def __init__(
        self, rank: int, size: int, sources: Sequence[int], dests: Sequence[int] | None
    ) -> None:
        self.everyone = frozenset(range(size))
        self.is_personal = dests is not None
        self._rank, self._size = rank, size
        self._sources, self._dests = frozenset(sources), frozenset(dests or ())
        self._in_transit: dict[tuple[int, int], int] = {}

    def between(self, senders: Collection[int], receivers: Collection[int]) -> list[int]:
        """Return this rank's numbers for the records that `senders` have for `receivers`."""
        sources = sorted(self._sources.intersection(senders))
        if not self.is_personal:
            return [-1 if source == self._rank else source for source in sources]
        dests = sorted(self._dests.intersection(receivers))
        return [self._number(source, dest) for source in sources for dest in dests]

    def _number(self, source: int, dest: int) -> int:
        if source == self._rank:
            return -1 - dest
        if dest == self._rank:
            return source
        return self._in_transit.setdefault((source, dest), self._size + len(self._in_transit))


def route(plan: Plan, groups: Sequence[Sequence[int]], radix: int, traffic: Traffic) -> None:
    own = next(group for group in groups if plan.rank in group)
    tree = k_nomial_tree(own, plan.rank, WIDE)
    for branch in reversed(tree.branches):
        plan.recv_records(traffic.between(branch, traffic.everyone.difference(branch)), branch[0])
    plan.wait()
    if tree.parent is None:
        _bruck(plan, groups, groups.index(own), radix, traffic)
    else:
        below = {plan.rank}.union(*tree.branches)
        plan.send_records(traffic.between(below, traffic.everyone - below), tree.parent)
        plan.recv_records(traffic.between(traffic.everyone - below, below), tree.parent)
        plan.wait()
    for branch in tree.branches:
        plan.send_records(traffic.between(traffic.everyone.difference(branch), branch), branch[0])
    plan.wait()


def _bruck(
    plan: Plan, groups: Sequence[Sequence[int]], place: int, radix: int, traffic: Traffic
) -> None:
    """A record covers the distance to its group one digit at a time, the lowest digit first."""
    count, unit = len(groups), 1

    def bundle(sender: int, hop: int) -> list[int]:
        # A record for all stays at every group that it passes, so it need go no further than this.
        farthest = count if traffic.is_personal else min(count, unit * radix)
        records = []
        for distance in range(hop, farthest):
            if distance // unit % radix == hop // unit:
                origin = sender - distance % unit
                records += traffic.between(
                    groups[origin % count], groups[(origin + distance) % count]
                )
        return records

    while unit < count:
        hops = range(unit, min(unit * radix, count), unit)
        for hop in hops:
            plan.send_records(bundle(place, hop), groups[(place + hop) % count][0])
        for hop in hops:
            plan.recv_records(bundle(place - hop, hop), groups[(place - hop) % count][0])
        plan.wait()
        unit *= radix
