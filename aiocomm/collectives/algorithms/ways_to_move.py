"""The candidates for the payloads that have not ridden with their envelopes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from aiocomm.collectives.algorithms import model
from aiocomm.collectives.algorithms.allgather import (
    direct_allgather,
    doubling_allgather,
    ring_allgather,
)
from aiocomm.collectives.algorithms.alltoall import direct_exchange
from aiocomm.collectives.algorithms.candidates import FEW, Candidate, Site
from aiocomm.collectives.algorithms.double_tree import DoubleTree, double_broadcast
from aiocomm.collectives.algorithms.placement import interleaved, parties
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import Region, incoming, outgoing
from aiocomm.collectives.algorithms.team import Team
from aiocomm.collectives.algorithms.trees import BINOMIAL, CHAIN, WIDE, tree_broadcast


def broadcast(site: Site, nbytes: int, root: int) -> Iterator[Candidate]:
    def data(plan: Plan) -> Region:
        if site.rank != root:
            return incoming(root)
        plan.copy(incoming(root), outgoing())
        return outgoing()

    def down_tree(radix: int, plan: Plan) -> None:
        tree_broadcast(plan, site.tree(root, radix), data(plan))

    slicing = site.slicing(nbytes)
    for name, radix in ("wide tree", WIDE), ("binomial tree", BINOMIAL):
        cost = model.tree(site.spread, radix, nbytes, slicing.slices)
        yield Candidate(name, cost, slicing, partial(down_tree, radix))
    cost, slicing = site.pipelined(nbytes, partial(model.chain, site.spread, nbytes))
    yield Candidate("chain", cost, slicing, partial(down_tree, CHAIN))
    if site.size >= FEW:
        trees = DoubleTree(site.placement.machines_from(root), site.rank)
        cost, slicing = site.pipelined(nbytes, partial(model.double_tree, site.spread, nbytes))
        slicing = slicing._replace(depth=trees.height)
        yield Candidate(
            "double tree", cost, slicing, lambda plan: double_broadcast(plan, trees, data(plan))
        )


def allgather(site: Site, nbytes: int) -> Iterator[Candidate]:
    def write(
        algorithm: Callable[[Team, Sequence[Region]], None],
        members: list[int],
        period: int,
        plan: Plan,
    ) -> None:
        plan.copy(incoming(site.rank), outgoing())
        blocks = [outgoing() if rank == site.rank else incoming(rank) for rank in members]
        algorithm(Team(plan, members, period), blocks)

    slicing, spread, ring = site.slicing_for_each(nbytes), site.spread, site.placement.ring()
    if site.size <= FEW:
        cost = model.all_pairs(spread, nbytes, slicing.slices)
        yield Candidate("direct", cost, slicing, partial(write, direct_allgather, ring, 1))
    if site.size > 2:
        cost = model.halving(spread, nbytes, site.size - 1, slicing.slices)
        order = interleaved(site.placement.machines)
        yield Candidate("doubling", cost, slicing, partial(write, doubling_allgather, *order))
        cost = model.ring(spread, nbytes, slicing.slices)
        yield Candidate("ring", cost, slicing, partial(write, ring_allgather, ring, 1))


def exchange(site: Site, nbytes: int, name: str, root: int) -> Iterator[Candidate]:
    """Gather, scatter and alltoall.

    Only the two ends of such a payload know its size. So no other rank can pass it on, and the size
    of its slices must not depend on `nbytes`.
    """
    sources, dests = parties(name, root, site.size)
    slicing = site.slicing_for_each(nbytes)
    yield Candidate(
        "direct",
        model.all_pairs(site.spread, nbytes, slicing.slices),
        slicing,
        lambda plan: direct_exchange(site.everyone(plan), sources, dests or ()),
    )
