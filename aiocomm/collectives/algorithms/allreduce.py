"""Allreduce. Each algorithm reduces all ranks' `source` into every rank's `target`.

All ranks get the same bits, since they all add in the same order or copy one rank's result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from aiocomm._fast import STAGE_BYTES
from aiocomm.collectives.algorithms.allgather import direct_allgather, doubling_allgather
from aiocomm.collectives.algorithms.host import Host
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.reduce_scatter import (
    deal,
    direct_reduce_scatter,
    halving_reduce_scatter,
)
from aiocomm.collectives.algorithms.regions import CACHE_LINE, Region
from aiocomm.collectives.algorithms.team import Team
from aiocomm.collectives.algorithms.trees import WIDE, k_nomial_tree, tree_broadcast, tree_reduce

Allreduce: TypeAlias = Callable[[Team, Region, Region, int], None]

STAGED_BYTES = 1 << 20
"""The largest slice of a two-level allreduce."""
MOST_BLOCKS = (STAGE_BYTES - STAGED_BYTES) // CACHE_LINE - 2
"""Such a slice still fits a stage if it is padded for so many blocks, over all rails and hosts."""


def exchange_allreduce(team: Team, source: Region, target: Region, divisor: int) -> None:
    """Every rank sends all of its data to every other, and adds in rank order."""
    team.plan.fold(target, deal(team, [source] * team.size), divisor)


def tree_allreduce(team: Team, source: Region, target: Region, divisor: int) -> None:
    """Reduce up a tree, and broadcast down it. No algorithm has fewer messages."""
    tree = k_nomial_tree(team.members, team.plan.rank, WIDE)
    tree_reduce(team.plan, tree, source, target, divisor)
    tree_broadcast(team.plan, tree, target)


def doubling_allreduce(team: Team, source: Region, target: Region, divisor: int) -> None:
    """Recursive doubling: in round k, swap sums with the rank whose number differs in bit k."""
    plan, core = team.plan, 1 << (team.size.bit_length() - 1)
    if team.rank >= core:
        # The ranks beyond the largest power of two each let a lower rank act for them.
        team.exchange([source], team.rank - core, [target], team.rank - core)
        return
    total, theirs = plan.scratch(source), plan.scratch(source)
    extra = team.rank + core
    if extra < team.size:
        team.exchange([], extra, [theirs], extra)
        plan.fold(total, [source, theirs])
        source = total
    for bit in range(core.bit_length() - 1):
        partner = team.rank ^ (1 << bit)
        team.exchange([source], partner, [theirs], partner)
        pair = [source, theirs] if team.rank < partner else [theirs, source]
        if 2 << bit == core:
            plan.fold(target, pair, divisor)
        else:
            plan.fold(total, pair)
        source = total
    if extra < team.size:
        team.exchange([target], extra, [], extra)


def direct_allreduce(team: Team, source: Region, target: Region, divisor: int) -> None:
    """Each rank reduces one block in rank order, and sends the result to all."""
    sums = target.cut(team.size)
    direct_reduce_scatter(team, source.cut(team.size), sums[team.rank], divisor)
    direct_allgather(team, sums)


def halving_allreduce(team: Team, source: Region, target: Region, divisor: int) -> None:
    """Rabenseifner's algorithm: reduce-scatter by halving, and then allgather by doubling."""
    sums = target.cut(team.size)
    halving_reduce_scatter(team, source.cut(team.size), sums[team.rank], divisor)
    doubling_allgather(team, sums)


def two_level_allreduce(
    plan: Plan,
    hosts: Sequence[Sequence[int]],
    period: int,
    rails: int,
    across: Allreduce,
    source: Region,
    target: Region,
) -> None:
    """Reduce within each host, then `across` the hosts, and share the result within each host.

    The data is cut into `rails` blocks. The nth ranks of all hosts form a *rail*, which carries the
    nth block, so several cores and connections of each host share the work.
    """
    host = Host(plan, next(members for members in hosts if plan.rank in members))
    blocks, sums = source.cut(rails, len(hosts)), target.cut(rails, len(hosts))
    divisor = sum(map(len, hosts))
    rail = [members[host.rank % rails] for members in hosts]
    if host.size == 1:
        across(Team(plan, rail, period), blocks[0], sums[0], divisor)
        return
    dealt = host.deal(dict(enumerate(blocks)))
    if host.rank < rails:
        total = plan.scratch(blocks[host.rank])
        plan.fold(total, dealt)
        across(Team(plan, rail, period), total, sums[host.rank], divisor)
        plan.copy(host.stage(total), sums[host.rank])
    else:
        # This rank must lag as far as the rails do, to meet them at the same step of the segment.
        stand_in = Plan(rail[0])
        across(Team(stand_in, rail, period), blocks[0], sums[0], divisor)
        plan.rounds += stand_in.rounds
    host.collect(dict(enumerate(sums)))
