"""The candidates for reductions.

A reduction is `in_order` if it must add the ranks' inputs one at a time, from rank 0 up. That is so
with `reproducible`, and for half types. Those are rounded only once, so one rank must see all the
inputs of an element and add them in a single pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from aiocomm.collectives.algorithms import model, opening
from aiocomm.collectives.algorithms.allreduce import (
    MOST_BLOCKS,
    STAGED_BYTES,
    Allreduce,
    direct_allreduce,
    doubling_allreduce,
    exchange_allreduce,
    halving_allreduce,
    tree_allreduce,
    two_level_allreduce,
)
from aiocomm.collectives.algorithms.candidates import FEW, ROUND_BYTES, Candidate, Site, Slicing
from aiocomm.collectives.algorithms.double_tree import DoubleTree, double_reduce
from aiocomm.collectives.algorithms.model import Cost, Spread
from aiocomm.collectives.algorithms.placement import interleaved
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.reduce_scatter import (
    direct_reduce,
    direct_reduce_scatter,
    halving_reduce_scatter,
    ring_reduce_scatter,
)
from aiocomm.collectives.algorithms.regions import INPUT, OUTPUT, Region
from aiocomm.collectives.algorithms.scan import chain_scan, doubling_scan, transposed_scan
from aiocomm.collectives.algorithms.team import Team
from aiocomm.collectives.algorithms.trees import (
    BINOMIAL,
    CHAIN,
    WIDE,
    confirmed,
    k_nomial_tree,
    tree_reduce,
)

_RAIL_BYTES = 64 << 10
"""Less than this is not worth a rail of its own."""


def allreduce(site: Site, nbytes: int, in_order: bool) -> Iterator[Candidate]:
    for name, cost, slicing, write in _allreduces(site, nbytes, in_order):
        yield Candidate(name, cost, slicing, partial(write, OUTPUT))


def reduce(site: Site, nbytes: int, in_order: bool, root: int) -> Iterator[Candidate]:
    def up_tree(radix: int, plan: Plan) -> None:
        with confirmed(plan, site.tree(root, WIDE)):
            tree_reduce(plan, site.tree(root, radix), INPUT, OUTPUT, site.size)

    def up_double_tree(trees: DoubleTree, plan: Plan) -> None:
        with confirmed(plan, site.tree(root, WIDE)):
            double_reduce(plan, trees, INPUT, OUTPUT, site.size)

    def keeping_at_root(write: Callable[[Region, Plan], None], plan: Plan) -> None:
        write(OUTPUT if site.rank == root else plan.scratch(INPUT), plan)

    yield from _by_allreduce(site, nbytes, in_order, keeping_at_root)
    if in_order:
        yield from _reduces_in_order(site, nbytes, root)
        return
    slicing, spread = site.slicing(nbytes), site.spread
    for name, radix in ("wide tree", WIDE), ("binomial tree", BINOMIAL):
        cost = model.tree(spread, radix, nbytes, slicing.slices, folds=True)
        yield Candidate(name, _confirmed(site, cost), slicing, partial(up_tree, radix))
    cost, slicing = site.pipelined(nbytes, partial(model.chain, spread, nbytes, folds=True))
    yield Candidate("chain", _confirmed(site, cost), slicing, partial(up_tree, CHAIN))
    if site.size >= FEW:
        trees = DoubleTree(site.placement.machines_from(root), site.rank)
        cost_of = partial(model.double_tree, spread, nbytes, folds=True)
        cost, slicing = site.pipelined(nbytes, cost_of)
        slicing, write = slicing._replace(depth=trees.height), partial(up_double_tree, trees)
        yield Candidate("double tree", _confirmed(site, cost), slicing, write)


def _reduces_in_order(site: Site, nbytes: int, root: int) -> Iterator[Candidate]:
    def up_star(plan: Plan) -> None:
        star = k_nomial_tree([*range(root, site.size), *range(root)], site.rank, WIDE)
        with confirmed(plan, site.tree(root, WIDE)):
            tree_reduce(plan, star, INPUT, OUTPUT, site.size)

    def in_blocks(plan: Plan) -> None:
        direct_reduce(site.everyone(plan), INPUT, OUTPUT, root)

    if site.size <= WIDE:
        slicing = site.slicing(nbytes)
        cost = model.star(site.spread, nbytes, slicing.slices, folds=True)
        yield Candidate("star", _confirmed(site, cost), slicing, up_star)
    if site.size > 2:
        slicing, each = _slicing_in_blocks(site, nbytes), nbytes / site.size
        cost = model.total(
            model.all_pairs(site.spread, each, slicing.slices, folds=True),
            model.star(site.spread, each, slicing.slices),
        )
        yield Candidate("direct", cost, slicing, in_blocks)


def reduce_scatter(site: Site, each: int, in_order: bool) -> Iterator[Candidate]:
    def by_parts(
        algorithm: Callable[[Team, Sequence[Region], Region, int], None],
        members: Sequence[int],
        period: int,
        plan: Plan,
    ) -> None:
        plan.slices_parts = True
        blocks = [INPUT.rows_of(member) for member in members]
        algorithm(Team(plan, members, period), blocks, OUTPUT.rows_of(site.rank), site.size)

    def keeping_own_part(write: Callable[[Region, Plan], None], plan: Plan) -> None:
        write(total := plan.scratch(INPUT), plan)
        plan.copy(OUTPUT.rows_of(site.rank), total.rows_of(site.rank))

    slicing, spread, size = site.slicing_for_each(each), site.spread, site.size
    if size <= FEW or in_order:
        cost = model.all_pairs(spread, each, slicing.slices, folds=True)
        write = partial(by_parts, direct_reduce_scatter, range(size), 1)
        yield Candidate("direct", cost, slicing, write)
    if size > 2 and not in_order:
        cost = model.halving(spread, each, size - 1, slicing.slices, folds=True)
        write = partial(by_parts, halving_reduce_scatter, *interleaved(site.placement.machines))
        yield Candidate("halving", cost, slicing, write)
        cost = model.ring(spread, each, slicing.slices, folds=True)
        write = partial(by_parts, ring_reduce_scatter, site.placement.ring(), 1)
        yield Candidate("ring", cost, slicing, write)
    # Each part is a message of its own in those, so small parts are better reduced as one array.
    yield from _by_allreduce(site, size * each, in_order, keeping_own_part)


def scan(site: Site, nbytes: int, in_order: bool, is_half: bool) -> Iterator[Candidate]:
    def upwards(algorithm: Callable[[Team], None], plan: Plan) -> None:
        with confirmed(plan, site.tree(site.size - 1, WIDE)):
            algorithm(site.everyone(plan))

    if not is_half or site.size <= 2:
        cost_of = partial(model.chain_by_rank, site.placement, nbytes)
        cost, slicing = site.pipelined(nbytes, cost_of)
        yield Candidate("chain", _confirmed(site, cost), slicing, partial(upwards, chain_scan))
    slicing = site.slicing(nbytes)
    if not in_order and site.size >= FEW:
        cost = _confirmed(site, model.doubling_scan(site.spread, nbytes, slicing.slices))
        yield Candidate("doubling", cost, slicing, partial(upwards, doubling_scan))
    if in_order and site.size > 2:
        one_way = model.all_pairs(site.spread, nbytes / site.size, slicing.slices, folds=True)
        cost = model.total(one_way, one_way._replace(folded=site.size * nbytes / 2))
        yield Candidate(
            "transposed", cost, slicing, lambda plan: transposed_scan(site.everyone(plan))
        )
    yield from _gathered(site, nbytes, site.rank + 1)


def _by_allreduce(
    site: Site,
    nbytes: int,
    in_order: bool,
    keep: Callable[[Callable[[Region, Plan], None], Plan], None],
) -> Iterator[Candidate]:
    """For data of one slice, do an allreduce, and `keep` only some of its result."""
    if nbytes <= min(site.medium.slice_bytes, STAGED_BYTES):
        for name, cost, _, write in _allreduces(site, nbytes, in_order):
            yield Candidate(f"{name} allreduce", cost, Slicing.whole(nbytes), partial(keep, write))


def _gathered(site: Site, nbytes: int, count: int) -> Iterator[Candidate]:
    """All ranks get all the inputs, and this one adds the first `count` of them."""

    def write(plan: Plan) -> None:
        if inputs := opening.gather_inputs(site, plan)[:count]:
            plan.fold(OUTPUT, inputs, count)

    if opening.can_gather(site, nbytes):
        cost = opening.gathering_cost(site, nbytes)
        yield Candidate("gathered", cost, Slicing.whole(nbytes), write)


def _confirmed(site: Site, cost: Cost) -> Cost:
    """Add the cost of `confirmed`. Two ranks need not wait for that."""
    if site.size <= 2:
        return cost
    down = model.tree(site.spread, WIDE, 0, 1)
    # Nothing answers these messages, so TCP follows each with an acknowledgement of its own.
    return model.total(cost, down._replace(messages=2 * down.messages))


def _slicing_in_blocks(site: Site, nbytes: int) -> Slicing:
    """Slice data of which every rank gets one block, so that the blocks are not tiny."""
    slice_bytes = min(site.size * site.medium.slice_bytes, ROUND_BYTES)
    return Slicing(nbytes, max(slice_bytes, site.size * 1024), site.medium.depth)


class _Allreduce(NamedTuple):
    """Like a Candidate, but `write` is told where the result goes."""

    name: str
    cost: Cost
    slicing: Slicing
    write: Callable[[Region, Plan], None]


def _allreduces(site: Site, nbytes: int, in_order: bool) -> Iterator[_Allreduce]:
    """Each host reduces its own inputs first, unless the order forbids that."""
    placement = site.placement.without_segments() if in_order else site.placement
    machines, size = placement.hosts_by_machine(), len(placement.hosts)
    in_turn = placement.hosts if in_order else [host for hosts in machines for host in hosts]
    smallest, largest = min(map(len, in_turn)), max(map(len, in_turn))
    rails = max(1, min(smallest, FEW, nbytes // _RAIL_BYTES, MOST_BLOCKS // size))
    spread, each, slicing = Spread.of(machines), nbytes / size, site.slicing(nbytes)
    within = Cost(0, 0, 0)
    if largest > 1:
        slicing = slicing._replace(slice_bytes=min(slicing.slice_bytes, STAGED_BYTES))
        within = model.through_segment(largest, rails, nbytes)
    slices = slicing.slices

    def across(
        name: str,
        algorithm: Allreduce,
        cost: Cost,
        slicing: Slicing,
        order: tuple[list[list[int]], int] = (in_turn, 1),
    ) -> _Allreduce:
        def write(target: Region, plan: Plan) -> None:
            two_level_allreduce(plan, *order, rails, algorithm, INPUT, target)

        return _Allreduce(name, model.total(cost, within), slicing, write)

    def gathered(target: Region, plan: Plan) -> None:
        plan.fold(target, opening.gather_inputs(site, plan), size)

    if size <= FEW:
        cost = model.all_pairs(spread, nbytes, slices, folds=True)
        yield across("exchange", exchange_allreduce, cost, slicing)
    if size <= FEW or in_order:
        blocks = slicing if largest > 1 else _slicing_in_blocks(site, nbytes)
        cost = model.there_and_back(model.all_pairs(spread, each, blocks.slices, folds=True))
        yield across("direct", direct_allreduce, cost, blocks)
    # In the next two the ranks differ in their number of rounds, so slices cannot overlap.
    if size > 2 and (size <= WIDE or not in_order):
        cost = model.there_and_back(model.tree(spread, WIDE, nbytes, slices, folds=True))
        yield across("tree", tree_allreduce, cost, slicing._replace(depth=0))
    if size > 2 and not in_order:
        cost = model.doubling(spread, nbytes, slices)
        yield across("doubling", doubling_allreduce, cost, slicing._replace(depth=0))
        messages = 1.5 * model.log(size)  # A run of blocks that wraps round is two messages.
        cost = model.there_and_back(model.halving(spread, each, messages, slices, folds=True))
        yield across("halving", halving_allreduce, cost, slicing, interleaved(machines))
    if in_order and opening.can_gather(site, nbytes):
        cost = opening.gathering_cost(site, nbytes)
        yield _Allreduce("gathered", cost, Slicing.whole(nbytes), gathered)
