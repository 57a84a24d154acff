"""Several ranks on the test's own loop, over real sockets and shared memory."""

import asyncio
import contextlib
import contextvars
import socket
import threading
from unittest import mock

import pytest

import aiocomm
from aiocomm.collectives.rendezvous.records import machine_key
from tests.support import peer_process, until

PLACEMENTS = ["shm", "tcp", "mixed"]

every_placement = pytest.mark.parametrize("placement", PLACEMENTS)
one_loop = pytest.mark.asyncio(loop_factories=["uvloop"])

_SHARING = ("shm", "three hosts")
_machine = contextvars.ContextVar("machine")


@contextlib.asynccontextmanager
async def rendezvous(host="127.0.0.1"):
    """A unique_id, whose thread has ended after the block."""
    before = set(threading.enumerate())
    address = aiocomm.unique_id(host)
    [thread] = set(threading.enumerate()) - before
    yield address
    await until(lambda: not thread.is_alive())


@contextlib.contextmanager
def reserved_address():
    """A host:port that nobody else gets, and that a listener with SO_REUSEADDR can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextlib.asynccontextmanager
async def closing(comms):
    try:
        yield comms
    except BaseException as error:
        await outcomes(comm.__aexit__(type(error), error, None) for comm in comms)
        raise
    await results(comm.close() for comm in comms)


@contextlib.asynccontextmanager
async def world(size, placement="shm", **options):
    """Connected communicators, by rank.

    In a mixed world, odd and even ranks are on different machines, and rank 1 uses TCP alone.
    Ranks that are "apart" have a machine each, and those on "three hosts" take turns.
    """

    async def enter(comm):
        machines = {"mixed": 2, "apart": size, "three hosts": 3}.get(placement, 1)
        _machine.set(f"machine {comm.rank % machines}" if comm.rank % machines else machine_key())
        await comm.__aenter__()

    async with rendezvous() as address:
        comms = [
            aiocomm.Communicator(
                rank,
                size,
                address,
                shared_memory=rank != 1 if placement == "mixed" else placement in _SHARING,
                **options,
            )
            for rank in range(size)
        ]
        async with closing(comms):
            with mock.patch("aiocomm.collectives.job.machine_key", _machine.get):
                await results(map(enter, comms))
            yield comms


@contextlib.asynccontextmanager
async def world_with_processes(size, bodies, **options):
    """The ranks in `bodies` are processes, which run theirs with `comm`. Gives a list by rank."""
    async with rendezvous() as address, contextlib.AsyncExitStack() as stack:
        ranks = []
        for rank in range(size):
            if rank in bodies:
                # One that died sooner could fail the connecting of the others.
                script = ["print()", "await asyncio.to_thread(input)", *bodies[rank].splitlines()]
                lines = "".join(f"\n    {line}" for line in script)
                body = f"async with aiocomm.Communicator(*PLACE, **OPTIONS) as comm:{lines}"
                process = peer_process(body, PLACE=(rank, size, address), OPTIONS=options)
                ranks.append(await stack.enter_async_context(process))
            else:
                ranks.append(aiocomm.Communicator(rank, size, address, **options))
        comms = [ranks[rank] for rank in range(size) if rank not in bodies]
        async with closing(comms):
            await results(comm.__aenter__() for comm in comms)
            await results(ranks[rank].line() for rank in bodies)
            for rank in bodies:
                ranks[rank].tell()
            yield ranks


async def outcomes(awaitables):
    """Each one's result or exception."""
    return await asyncio.gather(*awaitables, return_exceptions=True)


async def results(awaitables):
    found = await outcomes(awaitables)
    for outcome in found:
        if isinstance(outcome, BaseException):
            raise outcome
    return found


async def errors(awaitables, kind, *phrases):
    """Check that each raises `kind`, with all of `phrases` in its message."""
    found = await outcomes(awaitables)
    for error in found:
        assert isinstance(error, kind), found
        assert all(phrase in str(error) for phrase in phrases), found
    return found


async def check_shrinks(comms):
    """Shrinking gives exactly `comms` a communicator that works, renumbered in order."""
    old_ranks = [comm.rank for comm in comms]
    async with closing(await results(comm.shrink() for comm in comms)) as shrunk:
        assert [comm.rank for comm in shrunk] == list(range(len(comms)))
        assert [comm.parent_ranks for comm in shrunk] == [old_ranks] * len(comms)
        sums = await results(map(aiocomm.Communicator.allreduce, shrunk, old_ranks))
        assert sums == [sum(old_ranks)] * len(comms)
