"""Allgather, which is also the second half of a large allreduce.

In each algorithm, rank r starts with `blocks[r]`, and ends with all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from aiocomm.collectives.algorithms.regions import Region
from aiocomm.collectives.algorithms.team import Team


def direct_allgather(team: Team, blocks: Sequence[Region]) -> None:
    """Send this rank's block straight to every other, in one round."""
    for other in team.others:
        team.send([blocks[team.rank]], other)
    for other in reversed(team.others):
        team.recv([blocks[other]], other)
    team.plan.wait()


def doubling_allgather(team: Team, blocks: Sequence[Region]) -> None:
    """Bruck's algorithm: in each round, fetch about as many blocks as this rank already has."""
    blocks = team.from_own(blocks)
    for held, count in reversed(halvings(team)):
        team.exchange(
            blocks[:count], team.rank - held, blocks[held : held + count], team.rank + held
        )


def ring_allgather(ring: Team, blocks: Sequence[Region]) -> None:
    """Pass blocks round the ring until every rank holds them all."""
    blocks = ring.from_own(blocks)
    for step in range(ring.size - 1):
        ring.exchange([blocks[-step]], ring.rank + 1, [blocks[-step - 1]], ring.rank - 1)


def halvings(team: Team) -> list[tuple[int, int]]:
    """Halve the team until 1 is left. Gives the larger and the smaller half of each step.

    The larger half is also the distance to that step's partner. It is a multiple of the period for
    as long as it can be, so the steps that move the most stay within a machine.
    """
    size, steps = team.size, []
    for unit in team.period, 1:
        while size > unit:
            larger = (size // unit + 1) // 2 * unit
            steps.append((larger, size - larger))
            size = larger
    return steps
