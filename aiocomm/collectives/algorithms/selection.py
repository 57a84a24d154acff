"""Which algorithm each collective uses.

All ranks must make the same choice, so it rests only on what they all know: the call's signature,
the size of its data, and their placement. Among the algorithms that keep the promises about bits,
the one that `model.py` expects to be fastest is chosen.

A reduction is *in order* if one rank must see all the inputs of an element and add them in a single
pass. That is so with `reproducible`, and for half types, which must be rounded only once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from aiocomm._fast import ENVELOPE_BYTES, Phase, Space
from aiocomm.collectives.algorithms import allgather, allreduce, model, reduce_scatter, scan, trees
from aiocomm.collectives.algorithms.alltoall import direct_exchange
from aiocomm.collectives.algorithms.host_selection import plan_on_one_host
from aiocomm.collectives.algorithms.model import Cost
from aiocomm.collectives.algorithms.placement import Placement, parties
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import (
    CACHE_LINE,
    INPUT,
    OUTPUT,
    Region,
    incoming,
    outgoing,
)
from aiocomm.collectives.algorithms.routing import Traffic, route
from aiocomm.collectives.algorithms.team import Team

_T = TypeVar("_T")

FEW = 8
"""Up to this many ranks may all connect to each other, when that is faster."""
_FRAME_BYTES = 64 << 10
_BUNDLE_BYTES = 256 << 10
_LEAST_RIDING_BYTES = 128
_RAIL_BYTES = 64 << 10
_ROUND_BYTES = 4 << 20
"""The most that a rank sends for one slice, which bounds its working memory."""
_LEAST_SLICE_BYTES = 16 << 10


class Planner:
    """Writes this rank's plans. The engine calls it once for each kind of call."""

    def __init__(self, rank: int, placement: Placement, reproducible: bool) -> None:
        self._rank, self._size = rank, placement.size
        self._placement = placement
        self._reproducible = reproducible
        self._medium = model.LOOPBACK if len(placement.machines) == 1 else model.NETWORK

    def __call__(self, name: str, root: int, nbytes: int, phase: int, is_half: bool) -> Plan:
        """Plan one phase of a collective of up to `nbytes`, or for reduce_scatter, of each part."""
        if self._size > 1 and len(self._placement.hosts) == 1:
            crowded = self._placement.is_crowded
            return plan_on_one_host(
                self._rank, self._size, crowded, name, root, nbytes, Phase(phase), is_half
            )
        if phase == Phase.OPENING:
            return self._opening(name, root)
        in_order = is_half or self._reproducible
        match name:
            case "allreduce":
                return self._allreduce(nbytes, in_order)[1]()
            case "reduce":
                return self._reduce(root, nbytes, in_order)
            case "reduce_scatter":
                return self._reduce_scatter(nbytes, in_order)
            case "scan":
                return self._scan(nbytes, is_half)
            case "broadcast":
                return self._broadcast(root, nbytes)
            case "allgather":
                return self._allgather(nbytes)
        # Only the two ends of such a payload know its size, so the slices must not depend on that.
        plan = self._new_plan(nbytes, self._slice_for_each(self._size))
        sources, dests = parties(name, root, self._size)
        direct_exchange(self._everyone(plan), sources, dests or ())
        return plan

    def _cheapest(self, costs: Mapping[_T, Cost]) -> _T:
        return min(costs, key=lambda choice: self._medium.seconds(costs[choice]))

    def _new_plan(self, nbytes: int, slice_bytes: int = 0) -> Plan:
        return Plan(self._rank, nbytes, slice_bytes or self._medium.slice_bytes, self._medium.depth)

    def _slice_for_each(self, ranks: int) -> int:
        return max(_LEAST_SLICE_BYTES, min(self._medium.slice_bytes, _ROUND_BYTES // ranks))

    def _everyone(self, plan: Plan) -> Team:
        return Team(plan, range(self._size))

    # Records: the envelopes of the collectives that move data, and all small payloads.

    def _groups(self, root: int, wants_direct: bool = False) -> list[list[int]]:
        if self._size == 2 or (wants_direct and self._size <= FEW):
            return [[rank] for rank in range(self._size)]
        return self._placement.machines_from(root)

    def _radix(self, groups: int) -> int:
        return self._cheapest({radix: model.bruck(groups, radix) for radix in range(2, FEW + 1)})

    def _opening(self, name: str, root: int) -> Plan:
        plan, size = Plan(self._rank), self._size
        groups = self._groups(root, wants_direct=name == "alltoall")
        radix = self._radix(len(groups))
        bundled = 1 if name == "broadcast" else size - 1
        if name == "alltoall" and size <= FEW:
            radix, bundled = FEW, 1
        elif name == "alltoall":
            bundled *= max(map(len, groups))
        elif name in ("gather", "scatter") and len(groups) == 1 and size <= trees.WIDE:
            bundled = 1
        riding = min(_FRAME_BYTES, _BUNDLE_BYTES // (bundled or 1)) - ENVELOPE_BYTES
        plan.riding_bytes, plan.records = max(_LEAST_RIDING_BYTES, riding), size
        route(plan, groups, radix, Traffic(self._rank, size, *parties(name, root, size)))
        return plan

    def _gathering_cost(self, nbytes: int) -> Cost:
        groups = self._groups(0)
        within = model.tree(max(map(len, groups)), trees.WIDE, 0, 1)
        between = model.bruck(len(groups), self._radix(len(groups)))
        sent = (within.messages + (len(groups) > 1)) * (self._size - 1) * nbytes
        messages = 2 * within.messages + between.messages
        return Cost(2 * within.rounds + between.rounds, messages, sent, self._size * nbytes)

    def _gather_inputs(self, plan: Plan) -> list[Region]:
        """Pass every rank's whole input to all, as records."""
        groups, everyone = self._groups(0), range(self._size)
        plan.riding_bytes, plan.records = plan.slice_bytes, self._size
        route(
            plan, groups, self._radix(len(groups)), Traffic(self._rank, self._size, everyone, None)
        )
        return [INPUT if rank == self._rank else Region(Space.RECORD, rank) for rank in everyone]

    def _can_gather(self, nbytes: int) -> bool:
        return nbytes * self._size <= 4 * _BUNDLE_BYTES

    # Collectives that only move data, for what has not ridden.

    def _tree_radix(self, nbytes: int, folds: bool) -> int:
        machines, slices = self._placement.machines, self._medium.slices(nbytes)
        size = len(machines) if len(machines) > 1 else self._size
        radixes = trees.WIDE, trees.BINOMIAL, trees.CHAIN
        return self._cheapest({r: model.tree(size, r, nbytes, slices, folds) for r in radixes})

    def _tree(self, root: int, radix: int) -> trees.Tree:
        return trees.two_level_tree(self._placement.machines_from(root), self._rank, radix)

    def _broadcast(self, root: int, nbytes: int) -> Plan:
        plan = self._new_plan(nbytes)
        if self._rank == root:
            plan.copy(incoming(root), outgoing())
        tree = self._tree(root, self._tree_radix(nbytes, folds=False))
        trees.tree_broadcast(plan, tree, outgoing() if self._rank == root else incoming(root))
        return plan

    def _allgather(self, nbytes: int) -> Plan:
        size = self._size
        plan = self._new_plan(nbytes, self._slice_for_each(size))
        algorithm = self._cheapest(
            self._spreading_costs(
                nbytes,
                -(-nbytes // plan.slice_bytes),
                (
                    allgather.direct_allgather,
                    allgather.doubling_allgather,
                    allgather.ring_allgather,
                ),
                folds=False,
            )
        )
        ring = self._placement.ring()
        plan.copy(incoming(self._rank), outgoing())
        algorithm(Team(plan, ring), [outgoing() if r == self._rank else incoming(r) for r in ring])
        return plan

    def _spreading_costs(
        self, each: int, slices: int, algorithms: tuple[_T, _T, _T], folds: bool
    ) -> dict[_T, Cost]:
        """Cost the direct, logarithmic and ring forms of allgather, or of reduce-scatter."""
        size, (direct, logarithmic, ring) = self._size, algorithms
        # Except in a ring, all ranks of a machine send through its one link to the network.
        machines = self._placement.machines
        crossing = each * max(map(len, machines)) if len(machines) > 1 else each
        costs = {direct: model.all_pairs(size, crossing, slices, folds)} if size <= FEW else {}
        if size > 2:
            costs[logarithmic] = model.halving(size, crossing, size - 1, slices, folds)
            costs[ring] = model.ring(size, each, slices, folds)
        return costs

    # Reductions.

    def _allreduce(
        self, nbytes: int, in_order: bool, is_sliced: bool = True
    ) -> tuple[Cost, Callable[..., Plan]]:
        """Return the cost, and a function that plans it. That may be given another target."""
        hosts = self._placement.hosts
        if in_order:
            hosts = [[rank] for rank in range(self._size)]
        rails = max(1, min(*map(len, hosts), FEW, nbytes // _RAIL_BYTES, 1024 // len(hosts)))
        costs = self._allreduce_costs(len(hosts), nbytes, in_order)
        if in_order and self._can_gather(nbytes):
            costs[None] = self._gathering_cost(nbytes)
        algorithm = self._cheapest(costs)

        def write(place_result: Callable[[Plan], Region] = lambda plan: OUTPUT) -> Plan:
            slice_bytes = self._medium.slice_bytes
            if algorithm is allreduce.direct_allreduce and len(hosts) == self._size:
                slice_bytes *= len(hosts)
                slice_bytes = max(min(slice_bytes, _ROUND_BYTES), len(hosts) * 1024)
            elif rails > 1:
                # With no padding between its blocks, a slice is sure to fit a stage.
                slice_bytes -= slice_bytes % (rails * len(hosts) * CACHE_LINE)
            # In these two, the ranks differ in their number of rounds.
            has_depth = algorithm not in (allreduce.tree_allreduce, allreduce.doubling_allreduce)
            plan = Plan(
                self._rank,
                nbytes,
                slice_bytes if is_sliced and algorithm else nbytes,
                self._medium.depth * has_depth,
            )
            target = place_result(plan)
            if algorithm is None:
                plan.fold(target, self._gather_inputs(plan), self._size)
            else:
                allreduce.two_level_allreduce(plan, hosts, rails, algorithm, INPUT, target)
            return plan

        return costs[algorithm], write

    def _allreduce_costs(
        self, size: int, nbytes: int, in_order: bool
    ) -> dict[allreduce.Allreduce | None, Cost]:
        slices, each = self._medium.slices(nbytes), nbytes / size
        costs: dict[allreduce.Allreduce | None, Cost] = {}
        if size <= FEW:
            costs[allreduce.exchange_allreduce] = model.all_pairs(size, nbytes, slices, True)
        if size <= FEW or in_order:
            fewer = -(-slices // size)
            costs[allreduce.direct_allreduce] = model.both(
                model.all_pairs(size, each, fewer, True), model.all_pairs(size, each, fewer)
            )
        if size > 2 and (size <= trees.WIDE or not in_order):
            up = model.tree(size, trees.WIDE, nbytes, slices, True)
            costs[allreduce.tree_allreduce] = model.both(up, up._replace(folded=0))
        if size > 2 and not in_order:
            messages = 1.5 * model.log(size)  # A run of blocks that wraps round is two messages.
            costs[allreduce.doubling_allreduce] = model.doubling(size, nbytes, slices)
            costs[allreduce.halving_allreduce] = model.both(
                model.halving(size, each, messages, slices, True),
                model.halving(size, each, messages, slices),
            )
        return costs

    def _reduce(self, root: int, nbytes: int, in_order: bool) -> Plan:
        if not in_order:
            tree = self._tree(root, self._tree_radix(nbytes, folds=True))
        elif self._size <= trees.WIDE:
            star = [root, *(rank for rank in range(self._size) if rank != root)]
            tree = trees.k_nomial_tree(star, self._rank, trees.WIDE)
        else:
            write = self._allreduce(nbytes, in_order)[1]
            return write() if self._rank == root else write(lambda plan: plan.scratch(OUTPUT))
        plan = self._new_plan(nbytes)
        with trees.confirmed(plan, self._tree(root, trees.WIDE)):
            trees.tree_reduce(plan, tree, INPUT, OUTPUT, self._size)
        return plan

    def _reduce_scatter(self, each: int, in_order: bool) -> Plan:
        size = self._size
        plan = self._new_plan(each, self._slice_for_each(size))
        slices = -(-each // plan.slice_bytes)
        direct = reduce_scatter.direct_reduce_scatter
        algorithms = (
            direct,
            reduce_scatter.halving_reduce_scatter,
            reduce_scatter.ring_reduce_scatter,
        )
        costs = self._spreading_costs(each, slices, algorithms, folds=True)
        if in_order:
            costs = {direct: model.all_pairs(size, each, slices, True)}
        algorithm = self._cheapest(costs)
        if size * each <= self._medium.slice_bytes:
            cost, write = self._allreduce(size * each, in_order, is_sliced=False)
            if self._medium.seconds(cost) < self._medium.seconds(costs[algorithm]):
                plan = write(lambda plan: plan.scratch(INPUT))
                total = INPUT.kept_in(Space.SCRATCH)
                plan.copy(OUTPUT.rows_of(self._rank), total.rows_of(self._rank))
                return plan
        plan.slices_parts = True
        members = range(size) if in_order else self._placement.ring()
        blocks = [INPUT.rows_of(member) for member in members]
        algorithm(Team(plan, members), blocks, OUTPUT.rows_of(self._rank), size)
        return plan

    def _scan(self, nbytes: int, is_half: bool) -> Plan:
        size, slices = self._size, self._medium.slices(nbytes)
        if is_half and size > 2:
            one_way = model.all_pairs(size, nbytes / size, slices, True)
            cost = model.both(one_way, one_way)
        else:
            cost = model.tree(size, trees.CHAIN, nbytes, slices, True)
            if size > 2:
                cost = model.both(cost, model.tree(size, trees.WIDE, 0, 1))
        seconds = self._medium.seconds
        if self._can_gather(nbytes) and seconds(self._gathering_cost(nbytes)) < seconds(cost):
            plan = Plan(self._rank, nbytes)
            plan.fold(OUTPUT, self._gather_inputs(plan)[: self._rank + 1], self._rank + 1)
            return plan
        plan = self._new_plan(nbytes)
        if is_half and size > 2:
            scan.transposed_scan(self._everyone(plan))
            return plan
        with trees.confirmed(plan, self._tree(size - 1, trees.WIDE)):
            scan.chain_scan(self._everyone(plan))
        return plan
