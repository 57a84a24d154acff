"""The algorithms, as coroutines over a `Team`. `plans.py` chooses among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from aiocomm._fast import Operand, Reduction, find_reduction, fold
from aiocomm.collectives.team import CHUNK_BYTES, Team

_T = TypeVar("_T")


async def recursive_doubling(team: Team, value: _T, merge: Callable[[_T, _T], _T]) -> _T:
    """Merge every rank's value in log2(size) rounds. All ranks merge the same pairs."""
    core = 1 << (team.size.bit_length() - 1)
    if team.rank >= core:
        # Beyond a power of two, a rank has another stand in for it.
        await team.send(value, team.rank - core)
        result: _T = await team.recv(team.rank - core)
        return result
    stands_in = team.rank + core < team.size
    if stands_in:
        value = merge(value, await team.recv(team.rank + core))
    for bit in range(core.bit_length() - 1):
        partner = team.rank ^ (1 << bit)
        theirs = await team.swap(value, partner)
        value = merge(value, theirs) if team.rank < partner else merge(theirs, value)
    if stands_in:
        await team.send(value, team.rank + core)
    return value


async def two_level_doubling(
    host: Team, leaders: Team | None, value: _T, merge: Callable[[_T, _T], _T]
) -> _T:
    """Merge within each host, between the hosts' first ranks, and spread within each host."""
    if leaders is None:
        await host.send(value, 0)
        result: _T = await host.recv(0)
        return result
    for member in range(1, host.size):
        value = merge(value, await host.recv(member))
    value = await recursive_doubling(leaders, value, merge)
    for member in range(1, host.size):
        await host.send(value, member)
    return value


async def ring_reduce_scatter(
    ring: Team, reduction: Reduction, blocks: Sequence[Operand], target: Operand, divisor: int
) -> None:
    """Pass partial sums round the ring, until rank r has reduced all ranks' `blocks[r]`."""
    partial = blocks[ring.previous]
    if ring.size == 1:
        fold(reduction, target, [partial], divisor)
    for step in range(1, ring.size):
        own = blocks[(ring.previous - step) % ring.size]
        incoming = ring.scratch("partial sum in", own.nbytes)
        await ring.exchange(partial, ring.next, incoming, ring.previous)
        if step == ring.size - 1:
            fold(reduction, target, [incoming, own], divisor)
        else:
            partial = ring.scratch("partial sum out", own.nbytes)
            fold(reduction, partial, [incoming, own])


async def direct_reduce_scatter(
    team: Team, reduction: Reduction, blocks: Sequence[Operand], target: Operand, divisor: int
) -> None:
    """Send `blocks[r]` straight to rank r, which reduces them all at once, in rank order."""
    size = target.nbytes
    area = team.scratch("contributions", size * team.size)
    contributions = [area.part(rank * size, size) for rank in range(team.size)]
    contributions[team.rank] = blocks[team.rank]
    for step in range(1, team.size):
        dest, source = (team.rank + step) % team.size, (team.rank - step) % team.size
        await team.exchange(blocks[dest], dest, contributions[source], source)
    fold(reduction, target, contributions, divisor)


async def ring_allgather(ring: Team, blocks: Sequence[Operand]) -> None:
    """Pass blocks round the ring until every rank holds them all."""
    for step in range(ring.size - 1):
        outgoing = (ring.rank - step) % ring.size
        incoming = (outgoing - 1) % ring.size
        await ring.exchange(blocks[outgoing], ring.next, blocks[incoming], ring.previous)


async def binomial_broadcast(team: Team, data: Operand, root: int) -> None:
    """In each round, every rank that has the data sends it to one that has not."""
    place = (team.rank - root) % team.size
    for bit in range((team.size - 1).bit_length()):
        distance = 1 << bit
        if place < distance and place + distance < team.size:
            await team.exchange(data, (team.rank + distance) % team.size, None, 0)
        elif distance <= place < 2 * distance:
            await team.exchange(None, 0, data, (team.rank - distance) % team.size)


async def chain_broadcast(ring: Team, data: Operand, root: int) -> None:
    """Stream the data down a chain: each rank forwards one chunk while the next comes in."""
    forward = None
    for offset in range(0, data.nbytes + CHUNK_BYTES, CHUNK_BYTES):
        chunk = data.part(offset, CHUNK_BYTES)
        if ring.rank == root:
            await ring.relay(chunk, ring.next, None, 0)
        else:
            await ring.relay(forward, ring.next, chunk, ring.previous)
            forward = None if ring.next == root else chunk


async def pairwise_values(
    team: Team, outgoing: Sequence[_T | None], sources: Sequence[int]
) -> list[_T]:
    """Send each small value in `outgoing` to its rank, and take one from each of `sources`."""
    incoming: list[Any] = list(outgoing)
    for partner in _pairings(team):
        if partner == team.rank:
            continue
        if outgoing[partner] is not None and partner in sources:
            incoming[partner] = await team.swap(outgoing[partner], partner)
        elif outgoing[partner] is not None:
            await team.send(outgoing[partner], partner)
        elif partner in sources:
            incoming[partner] = await team.recv(partner)
    return incoming


async def pairwise_exchange(
    team: Team, outgoing: Sequence[Operand | None], incoming: Sequence[Operand | None]
) -> None:
    """Every two ranks meet once, and trade what they have for each other."""
    for partner in _pairings(team):
        send, recv = outgoing[partner], incoming[partner]
        if partner != team.rank:
            await team.exchange(send, partner, recv, partner)
        elif send is not None and recv is not None:
            await team.copy(recv, send)


def _pairings(team: Team) -> Iterator[int]:
    """A partner for each of `size` rounds, so that every two ranks meet once."""
    return ((step - team.rank) % team.size for step in range(team.size))


async def chain_scan(
    chain: Team, reduction: Reduction, source: Operand, target: Operand, divisor: int
) -> None:
    """Each rank adds its chunk to the prefix that comes down the chain, and passes it on."""
    # Half types travel as float32, so that each result is rounded once.
    wide = find_reduction(np.float32, reduction.op) if is_half(reduction) else reduction
    for offset in range(0, source.nbytes, CHUNK_BYTES):
        own = _converted(source.part(offset, CHUNK_BYTES), reduction, wide)
        prefix = chain.scratch("prefix", own.nbytes)
        if chain.rank == 0:
            fold(wide, prefix, [own])
        else:
            await chain.exchange(None, 0, prefix, chain.previous)
            fold(wide, prefix, [prefix, own])
        if chain.rank < chain.size - 1:
            await chain.exchange(prefix, chain.next, None, 0)
        if divisor > 1:
            fold(wide, prefix, [prefix], divisor)
        await chain.copy(target.part(offset, CHUNK_BYTES), _converted(prefix, wide, reduction))


def is_half(reduction: Reduction) -> bool:
    return reduction.dtype.name in ("float16", "bfloat16")


def _converted(operand: Operand, old: Reduction, new: Reduction) -> Operand:
    if old is new:
        return operand
    with np.errstate(all="ignore"):
        return Operand(np.frombuffer(operand.tobytes(), old.dtype).astype(new.dtype))
