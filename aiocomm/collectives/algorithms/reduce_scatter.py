"""Reduce-scatter, which is also the first half of a large allreduce or reduce.

A reduce-scatter reduces all ranks' `blocks[r]` into the `target` of rank r.
"""

from __future__ import annotations

from collections.abc import Sequence

from aiocomm._fast import Space
from aiocomm.collectives.algorithms.allgather import halvings
from aiocomm.collectives.algorithms.regions import Region, joined
from aiocomm.collectives.algorithms.team import Team


def direct_reduce_scatter(
    team: Team, blocks: Sequence[Region], target: Region, divisor: int
) -> None:
    """Send `blocks[r]` straight to rank r, which reduces them all at once, in rank order."""
    team.plan.fold(target, deal(team, blocks), divisor)


def direct_reduce(team: Team, source: Region, target: Region, root: int) -> None:
    """Each rank reduces one block in rank order, and sends the result to `root`."""
    plan, sums = team.plan, target.cut(team.size)
    own = sums[root] if team.rank == root else plan.scratch(sums[team.rank])
    direct_reduce_scatter(team, source.cut(team.size), own, team.size)
    if team.rank == root:
        for other in team.others:
            team.recv([sums[other]], other)
    else:
        team.send([own], root)
    plan.wait()


def deal(team: Team, blocks: Sequence[Region]) -> list[Region]:
    """Send `blocks[r]` to rank r, and return what each rank has for this one."""
    dealt = [blocks[team.rank]] * team.size
    for other in team.others:
        team.send([blocks[other]], other)
    for other in reversed(team.others):
        dealt[other] = team.plan.scratch(blocks[team.rank])
        team.recv([dealt[other]], other)
    team.plan.wait()
    return dealt


def halving_reduce_scatter(
    team: Team, blocks: Sequence[Region], target: Region, divisor: int
) -> None:
    """In each round, hand the far half of this rank's sums to the rank that they start at.

    This is recursive halving on a ring, which works for any number of ranks.
    """
    plan, sums = team.plan, team.from_own(blocks)
    for kept, count in halvings(team):
        theirs = plan.scratch_for_each(sums[:count])
        team.exchange(sums[kept:], team.rank + kept, theirs, team.rank - kept)
        ours = sums[:kept]
        if kept == 1:
            plan.fold(target, [*ours, *theirs], divisor)
            return
        # The first round must leave the input as it is.
        sums = plan.scratch_for_each(ours) if len(sums) == team.size else ours
        for total, *inputs in zip(
            *(joined(each[:count]) for each in (sums, ours, theirs)), strict=True
        ):
            plan.fold(total, inputs)
        if sums is not ours:
            for total, block in zip(joined(sums[count:]), joined(ours[count:]), strict=True):
                plan.copy(total, block)


def ring_reduce_scatter(ring: Team, blocks: Sequence[Region], target: Region, divisor: int) -> None:
    """Pass partial sums round the ring. Each rank adds its own block to the sum that comes by."""
    plan, blocks = ring.plan, ring.from_own(blocks)
    places = [plan.scratch(blocks[0]).place for _ in range(2)]
    partial = blocks[-1]
    for step in range(2, ring.size + 1):
        own = blocks[-step]
        theirs = own.kept_in(Space.SCRATCH, place=places[step % 2])
        ring.exchange([partial], ring.rank + 1, [theirs], ring.rank - 1)
        partial = theirs
        if step < ring.size:
            plan.fold(partial, [theirs, own])
    plan.fold(target, [partial, blocks[0]], divisor)
