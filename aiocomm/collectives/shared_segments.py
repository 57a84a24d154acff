"""Setting up one shared segment for the ranks of each host, when a communicator connects."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from aiocomm._fast import (
    MAX_SEGMENT_RANKS,
    CommunicatorBase,
    Group,
    MemoryMap,
    Request,
    SharedSegment,
    Traffic,
    segment_memory_size,
)
from aiocomm._system.linux import abi, hardware
from aiocomm.collectives.algorithms.placement import Placement, grouped
from aiocomm.collectives.parts import share
from aiocomm.collectives.rendezvous.records import AddressRecord
from aiocomm.collectives.signature import sign
from aiocomm.transports import UnavailableError, handover
from aiocomm.transports.forking import close_in_forked_child

log = logging.getLogger("aiocomm.communicator")


class _Host:
    """The ranks that are to share a segment, renumbered from 0, and messages between them."""

    def __init__(self, comm: CommunicatorBase, members: list[int]) -> None:
        self.engine = comm._engine
        self.members = members
        self.size, self.rank = len(members), members.index(comm._group.rank)
        self._group: Group = comm._group

    def send(self, value: object, dest: int) -> Request[None]:
        return self._group.send(Traffic.COLLECTIVE, value, self.members[dest], 0)

    def recv(self, source: int) -> Request[Any]:
        return self._group.recv(Traffic.COLLECTIVE, self.members[source], 0)


async def set_up_segments(
    comm: CommunicatorBase, records: list[AddressRecord]
) -> tuple[Placement, SharedSegment | None]:
    """Share a segment with this host's ranks, and learn which of all the ranks have one.

    If that fails for any rank of a host, each of its ranks counts as a host of its own.
    """
    hosts = _by_machine(records)
    host = _Host(comm, next(members for members in hosts if comm._group.rank in members))
    segment = None
    if host.size > 1:
        segment = await (_make_segment if host.rank == 0 else _join_segment)(host)
    own = [host.size > 1 and segment is None, hardware.usable_core_mask()]
    try:
        signature = sign("connect", comm._engine.options.reproducible)
        has_failed, cores = zip(*await share(comm, signature, own), strict=True)
    except BaseException:
        if segment is not None:
            segment.close()
        raise
    if segment is not None and any(has_failed[rank] for rank in host.members):
        segment.close()
        segment = None
    working = []
    for members in hosts:
        shares = not any(has_failed[rank] for rank in members)
        working += [members] if shares else [[rank] for rank in members]
    machines = grouped(record.machine for record in records)
    is_crowded = any(len(ranks) > _count_cores(cores[rank] for rank in ranks) for ranks in machines)
    return Placement(machines, sorted(working), is_crowded), segment


def _count_cores(masks: Iterable[bytes]) -> int:
    union = 0
    for mask in masks:
        union |= int.from_bytes(mask, "little")
    return union.bit_count()


def _by_machine(records: list[AddressRecord]) -> list[list[int]]:
    keys = (record.machine if record.shares_memory else rank for rank, record in enumerate(records))
    return [
        ranks[start : start + MAX_SEGMENT_RANKS]
        for ranks in grouped(keys)
        for start in range(0, len(ranks), MAX_SEGMENT_RANKS)
    ]


async def _make_segment(host: _Host) -> SharedSegment | None:
    size = segment_memory_size(host.size)
    descriptors: list[int] = []  # The memory comes first, and then an eventfd to wake each rank.
    try:
        memory = None
        with _falling_back():
            descriptors.append(handover.create_memory(size))
            for _ in range(host.size):
                descriptors.append(abi.eventfd())
            memory = MemoryMap(descriptors[0], size)
        # One rank at a time, since descriptors in flight count towards the user's limit.
        for member in range(1, host.size):
            terms = await host.recv(member)
            with contextlib.ExitStack() as stack:
                if memory is not None:
                    # The receiving rank logs the warning, if it is still there.
                    with _falling_back(logging.INFO):
                        stack.enter_context(handover.deliver(terms, descriptors))
                await host.send(None, member)
                await host.recv(member)
        return None if memory is None else _open(host, memory, descriptors)
    finally:
        _close_all(descriptors)


async def _join_segment(host: _Host) -> SharedSegment | None:
    descriptors: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: _close_all(descriptors))
        inbox, memory = None, None
        terms: Any = None
        with _falling_back():
            inbox = stack.enter_context(contextlib.closing(handover.Inbox()))
            terms = inbox.terms
        await host.send(terms, 0)
        await host.recv(0)
        if inbox is not None:
            with _falling_back():
                connection, descriptors = inbox.collect(1 + host.size)
                with connection:
                    handover.peer_process(connection)
                memory = handover.map_memory(descriptors[0], segment_memory_size(host.size))
        await host.send(None, 0)
        return None if memory is None else _open(host, memory, descriptors)


def _open(host: _Host, memory: MemoryMap, descriptors: list[int]) -> SharedSegment:
    """Make the segment, which takes over the eventfds. They are removed from `descriptors`."""
    segment = SharedSegment(host.engine, memory, host.rank, descriptors[1:])
    del descriptors[1:]
    return close_in_forked_child(segment)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


@contextlib.contextmanager
def _falling_back(level: int = logging.WARNING) -> Iterator[None]:
    try:
        yield
    except (UnavailableError, OSError) as error:
        # Log only the text. A record that is kept would keep the traceback and its memory alive.
        reason = str(error)
        log.log(level, "collectives on this host will use messages, not shared memory: %s", reason)
