"""Runs one collective on all ranks of a world, checks its results, and says what it cost."""

from __future__ import annotations

import collections
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from aiocomm.collectives.algorithms.placement import Placement
from aiocomm.collectives.algorithms.selection import Planner
from tests.collectives.virtual.calls import Call, World
from tests.collectives.virtual.executor import Executor, Planning
from tests.collectives.virtual.memory import Piece, PlanError, Sum, added
from tests.collectives.virtual.network import Event, Network
from tests.collectives.virtual.numpy_check import check_against_numpy
from tests.collectives.virtual.workspace import Host, Workspace


class Figures(NamedTuple):
    """Each is that of the rank, or the link, for which it is greatest."""

    seconds: float
    rounds: int
    """The longest chain of messages and syncs."""
    hops: int
    """The most times that a chain crosses the network."""
    rank_bytes: int
    """Sent or received, whichever is more. On one host, what is read from other ranks counts."""
    link_bytes: int
    connections: int
    memory: int
    """Scratch memory, bundles of records, and copies that are made for sending."""


def simulate(
    world: World,
    call: Call,
    has_credit: bool = True,
    planner: Callable[[int, Placement, bool], Planning] = Planner,
) -> Figures:
    """Raises PlanError if the plans could hang, race or give a wrong result."""
    placement = world.placement()
    network = Network(placement.machines, has_credit)
    hosts = [Host() for _ in placement.hosts]
    host_of = {r: host for host, ranks in zip(hosts, placement.hosts, strict=True) for r in ranks}
    ranks = [
        Executor(
            Workspace(rank, world.size, call, host_of[rank]),
            planner(rank, placement, world.reproducible),
            network,
        )
        for rank in range(world.size)
    ]
    # Collections would take a third of the time, and there is no garbage until the end.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        _run(ranks, network)
        network.check_drained()
        _check_ends(ranks, hosts)
        _check_results(ranks, call, world.reproducible or call.is_half or len(hosts) == 1)
    except PlanError as error:
        error.add_note(f"in {call}, on {world}")
        raise
    finally:
        added.cache_clear()
        if was_collecting:
            gc.enable()
    is_one_host = len(hosts) == 1
    return Figures(
        max(rank.clock for rank in ranks),
        max(rank.news.rounds for rank in ranks),
        max(rank.news.hops for rank in ranks),
        max(max(rank.sent, rank.received + is_one_host * rank.read_from_peers) for rank in ranks),
        max(network.bytes_out + network.bytes_in),
        max(len(rank.peers) for rank in ranks),
        max(rank.memory for rank in ranks),
    )


def _run(ranks: Sequence[Executor], network: Network) -> None:
    ready: collections.deque[tuple[Executor, Iterator[Event]]] = collections.deque(
        (rank, rank.run()) for rank in ranks
    )
    unfinished = dict.fromkeys(ranks)
    while ready or network.step():
        while ready:
            rank, run = ready.popleft()
            try:
                event = next(run, None)
            except PlanError as error:
                error.add_note(f"at rank {rank.rank}, {_describe(rank)}")
                raise
            if event is None:
                del unfinished[rank]
            else:
                event.waiters.append(functools.partial(ready.append, (rank, run)))
    if unfinished:
        waits = [f"rank {rank.rank} at {_describe(rank)}" for rank in list(unfinished)[:4]]
        raise PlanError(f"deadlock of {len(unfinished)} ranks: " + "; ".join(waits))


def _describe(rank: Executor) -> str:
    if (step := rank.step) is None:
        return "the end of a schedule"
    return f"{step.action.name} (round {step.round}, lag {step.lag}, peer {step.peer})"


def _check_ends(ranks: Sequence[Executor], hosts: Sequence[Host]) -> None:
    for rank in ranks:
        if missing := ~rank.news.heard & ((1 << len(ranks)) - 1):
            other = missing.bit_length() - 1
            raise PlanError(f"rank {rank.rank} ends without having heard from rank {other}")
    if any(step.peer_reads for host in hosts for step in host.steps):
        raise PlanError("a rank ends while another may be reading its memory")


def _check_results(ranks: Sequence[Executor], call: Call, is_in_order: bool) -> None:
    first: list[Piece] | None = None
    sums: set[Sum] = set()
    for rank in ranks:
        workspace = rank.workspace
        dest = rank.rank if call.is_personal else 0
        for source, memory in workspace.incoming.items():
            if memory.peek(0, memory.size) != [(memory.size, (source, dest), 0)]:
                raise PlanError(f"rank {rank.rank} has not got the payload of rank {source}")
        if not workspace.is_reduction:
            continue
        memory, address, length = workspace.output
        if memory is not workspace.input and not workspace.is_input_intact():
            raise PlanError(f"the input of rank {rank.rank} has changed")
        pieces = memory.peek(address, length)
        first = pieces if first is None else first
        if call.name == "allreduce" and pieces != first:
            raise PlanError(f"ranks 0 and {rank.rank} do not add in the same order")
        count = rank.rank + 1 if call.name == "scan" else len(ranks)
        start = call.part(rank.rank, len(ranks))[0] if call.name == "reduce_scatter" else 0
        for length, total, offset in pieces:
            where = f"byte {start} of the result on rank {rank.rank}"
            if not isinstance(total, Sum) or (total.ranks, offset) != ((1 << count) - 1, start):
                raise PlanError(f"{where} is not the sum of the inputs")
            if total.divisor != count:
                raise PlanError(f"an average would divide {where} by {total.divisor}")
            if is_in_order and not total.is_in_order:
                raise PlanError(f"{where} is not added in rank order")
            if call.is_half and total.roundings > 1:
                raise PlanError(f"{where} is rounded {total.roundings} times")
            start += length
            sums.add(total)
    check_against_numpy(sums, len(ranks), call.is_half, is_in_order)
