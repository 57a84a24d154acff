"""Newcomers on the test's own loop, and the healing loop that a program would have."""

import asyncio
import contextlib
import dataclasses

import aiocomm
from aiocomm import AbortedError, PeerFailedError
from aiocomm.collectives.growth.invitation import Invitation
from tests.collectives.worlds import outcomes, results
from tests.support import until


def naming(invitation, *ranks):
    """The same invitation, with only those ranks' addresses."""
    parsed = Invitation.parse(invitation)
    return dataclasses.replace(parsed, addresses=[parsed.addresses[r] for r in ranks]).encode()


def visitors(comm):
    return len(comm._job.door.waiting(comm._membership.key))


@contextlib.asynccontextmanager
async def knocking(invitation, count=1, at=(), **options):
    """Tasks that give admitted communicators. The block starts once all wait at `at`."""
    comms = [aiocomm.join(invitation, **options) for _ in range(count)]
    expected = [visitors(comm) + count for comm in at]
    tasks = [asyncio.create_task(comm.__aenter__()) for comm in comms]
    try:
        await until(lambda: [visitors(comm) for comm in at] == expected)
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await outcomes(tasks)
        await outcomes(comm.close() for comm in comms)


async def check_world(comms, members):
    """`comms`, in any order, are all the ranks of one communicator, which works."""
    size = len(comms)
    comms = sorted(comms, key=lambda comm: comm.rank)
    assert [(comm.rank, comm.world_size) for comm in comms] == [(r, size) for r in range(size)]
    parent_ranks = [*range(members), *[None] * (size - members)]
    assert [comm.parent_ranks for comm in comms] == [parent_ranks] * size
    rows = [[(source, dest) for dest in range(size)] for source in range(size)]
    columns = await results(comm.alltoall(row) for comm, row in zip(comms, rows, strict=True))
    assert [list(map(tuple, column)) for column in columns] == list(
        map(list, zip(*rows, strict=True))
    )
    await results(comm.sendrecv(comm.rank, size - 1 - comm.rank, aiocomm.ANY) for comm in comms)


async def heal(comm, size, outcomes_of_grow=None):
    """Shrink and grow until `size` ranks have finished a collective. Gives their workers' uids."""
    outcomes_of_grow = [] if outcomes_of_grow is None else outcomes_of_grow
    try:
        while True:
            try:
                if comm.world_size == size:
                    return await comm.allgather(comm.worker.uid)
                outcomes_of_grow.append(None)
                following = await comm.grow(size - comm.world_size)
                outcomes_of_grow[-1] = following._members
            except (PeerFailedError, AbortedError):
                following = await comm.shrink()
            old, comm = comm, following
            await old.close()
    finally:
        await comm.close()
