"""Inclusive scan. For an average, rank r divides by r + 1."""

from __future__ import annotations

from aiocomm.collectives.algorithms.reduce_scatter import deal
from aiocomm.collectives.algorithms.regions import INPUT, OUTPUT
from aiocomm.collectives.algorithms.team import Team


def chain_scan(chain: Team) -> None:
    """Each rank adds its input to the prefix that comes down the chain, and passes it on."""
    plan, inputs = chain.plan, [INPUT]
    if chain.rank > 0:
        inputs.insert(0, plan.scratch(INPUT))
        chain.exchange([], 0, inputs[:1], chain.rank - 1)
    if chain.rank < chain.size - 1:
        if chain.rank > 0:
            plan.fold(inputs[0], inputs)
        inputs = inputs[:1]
        chain.exchange(inputs, chain.rank + 1, [], 0)
    plan.fold(OUTPUT, inputs, chain.rank + 1)


def doubling_scan(team: Team) -> None:
    """Hillis and Steele's algorithm: in round k, add the sum of the rank that is 2**k lower."""
    plan, prefix = team.plan, INPUT
    total, theirs = plan.scratch(INPUT), plan.scratch(INPUT)
    for distance in (1 << bit for bit in range((team.size - 1).bit_length())):
        if team.rank + distance < team.size:
            team.send([prefix], team.rank + distance)
        if team.rank >= distance:
            team.recv([theirs], team.rank - distance)
        plan.wait()
        if team.rank >= distance:
            plan.fold(total, [theirs, prefix])
            prefix = total
    plan.fold(OUTPUT, [prefix], team.rank + 1)


def transposed_scan(team: Team) -> None:
    """Each rank works out all the prefixes of one block, and sends each to its rank.

    No partial sum is added to again, so half types are rounded once.
    """
    plan, results = team.plan, OUTPUT.cut(team.size)
    inputs = deal(team, INPUT.cut(team.size))
    for other in team.others:
        prefix = plan.scratch(results[team.rank])
        plan.fold(prefix, inputs[: other + 1], other + 1)
        team.send([prefix], other)
    # This comes last, because in place it overwrites one of the inputs.
    plan.fold(results[team.rank], inputs[: team.rank + 1], team.rank + 1)
    for other in reversed(team.others):
        team.recv([results[other]], other)
    plan.wait()
