"""Inclusive scan of large data. For an average, rank r divides by r + 1."""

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
