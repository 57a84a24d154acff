"""No two members get different worlds from a `grow`, whoever dies and whenever."""

import asyncio
import contextlib
import gc
import os

import pytest

import aiocomm
from tests.collectives.network import Network
from tests.collectives.newcomers import heal, knocking, naming
from tests.collectives.worlds import one_loop, results, world, world_with_processes
from tests.support import peer_process, turns, until

# A step is anything that the process sends while it grows or joins.
DIE_AT_STEP = """\
from aiocomm.collectives import shared_segments
from aiocomm.collectives.growth import admission
from aiocomm.collectives.recovery.control import ControlMessages
from aiocomm.transports.wireup import HandshakeLink
left = {step}
def counted(function):
    def call(*args, **kwargs):
        nonlocal left
        if (left := left - 1) < 0:
            os.kill(os.getpid(), 9)
        return function(*args, **kwargs)
    return call
send = counted(ControlMessages.send)
ControlMessages.send = lambda self, dests, *words: [send(self, [dest], *words) for dest in dests]
HandshakeLink.send = counted(HandshakeLink.send)
shared_segments._Host.send = counted(shared_segments._Host.send)
admission.share = shared_segments.share = counted(admission.share)
"""
STEPS = 36


async def newcomer_heals(task, size):
    return await heal(await task, size)


def check_one_world(seen, grown, survivors):
    """`grown` has what each surviving member got from each of its grows: members, or None."""
    assert all(each == grown[0] for each in grown), grown
    assert all(each == seen[0] for each in seen)
    assert seen[0][: len(survivors)] == [comm.worker.uid for comm in survivors]


@one_loop
@pytest.mark.sampled("4-0-0-shm", "9-1-1-tcp")
@pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])
@pytest.mark.parametrize(("victim", "sponsor"), [(0, 0), (1, 1), (0, 2), (2, 0)])
@pytest.mark.parametrize("step", range(STEPS))
async def test_a_member_dies(step, victim, sponsor, shared_memory):
    body = DIE_AT_STEP.format(step=step) + "await comm.grow(1)\nos.kill(os.getpid(), 9)"
    options = {"shared_memory": shared_memory}
    async with world_with_processes(3, {victim: body}, **options) as ranks:
        survivors = [ranks[rank] for rank in range(3) if rank != victim]
        invitation = survivors[0].invitation
        async with knocking(naming(invitation, sponsor), **options) as [first]:

            async def joins_in_the_end():
                with contextlib.suppress(aiocomm.PeerFailedError):
                    return await first
                return await aiocomm.join(invitation, **options).__aenter__()

            async def another_joins():
                await ranks[victim].wait()
                return await aiocomm.join(invitation, **options).__aenter__()

            grown = [[], []]
            seen = await results(
                [
                    *map(heal, survivors, [4, 4], grown),
                    newcomer_heals(joins_in_the_end(), 4),
                    newcomer_heals(another_joins(), 4),
                ]
            )
        check_one_world(seen, grown, survivors)


@one_loop
@pytest.mark.sampled("3-3-shm", "7-1-tcp")
@pytest.mark.parametrize("placement", ["shm", "tcp"])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("step", range(STEPS))
async def test_a_newcomer_dies_and_no_member_gets_an_error(step, size, placement):
    body = DIE_AT_STEP.format(step=step)
    body += "await aiocomm.join(INVITATION).__aenter__()\nos.kill(os.getpid(), 9)"
    async with world(size, placement) as comms:
        invitation = comms[0].invitation

        async def another_joins():
            async with peer_process(body, INVITATION=invitation) as victim:
                await victim.wait()
            return await aiocomm.join(invitation).__aenter__()

        grown = [[] for _ in comms]
        members = map(heal, comms, [size + 1] * size, grown)
        seen = await results([*members, newcomer_heals(another_joins(), size + 1)])
        check_one_world(seen, grown, comms)
        assert None not in grown[0]


@one_loop
@pytest.mark.parametrize("delay", range(0, 24, 2))
async def test_newcomers_come_during_a_shrink(delay):
    async with world(4) as comms:
        invitation = comms[0].invitation
        await comms[0].__aexit__(OSError, None, None)
        grown = [[] for _ in comms[1:]]
        members = [
            asyncio.create_task(heal(c, 5, g)) for c, g in zip(comms[1:], grown, strict=True)
        ]
        await turns(delay)
        async with knocking(invitation, 2) as tasks:
            seen = await results([*members, *(newcomer_heals(task, 5) for task in tasks)])
        check_one_world(seen, grown, comms[1:])


@one_loop
@pytest.mark.parametrize("placement", ["shm", "tcp"])
async def test_healing_over_and_over_keeps_nothing_of_the_dead(placement):
    def held():
        gc.collect()
        job, kinds = comm._job, (aiocomm.Endpoint, aiocomm.Communicator)
        objects = sum(isinstance(each, kinds) for each in gc.get_objects())
        tables = job.records, job.endpoints, job.failures, job.gone, job._lifelines._tried
        return len(os.listdir("/proc/self/fd")), objects, *map(len, tables)

    async with world(1, placement) as [founder]:
        comm, counts = founder, []
        for _ in range(6):
            async with comm, knocking(comm.invitation) as [task]:
                grown = await comm.grow(1)
                await (await task).__aexit__(OSError, None, None)
            async with grown:
                comm = await grown.shrink()
            await until(lambda job=comm._job: len(job.records) == 1 and not job.failures)
            await until(lambda worker=comm.worker: not worker.statistics().endpoints)
            await asyncio.sleep(0.1 if comm.worker._fabric else 0)  # A provider closes in its time.
            counts.append(held())
        await comm.close()
    assert len(set(counts[1:])) == 1, counts


MEMBER = """
    async with aiocomm.Communicator(RANK, 3, ADDRESS, token="secret", peer_timeout=2) as comm:
        print(comm.invitation)
        await asyncio.to_thread(input)
        from tests.collectives.newcomers import heal
        try:
            print(await heal(comm, 4))
        except aiocomm.AbortedError:
            print("out")
"""
NEWCOMER = """
    from tests.collectives.newcomers import heal
    comm = await aiocomm.join(INVITATION, peer_timeout=2).__aenter__()
    print(await heal(comm, 4))
"""


@one_loop
@pytest.mark.parametrize("loss", ["none", "kill", "partition"])
async def test_a_job_grows_across_network_namespaces(loss):
    with Network(5) as network:
        async with contextlib.AsyncExitStack() as stack:

            async def start(body, host, **constants):
                process = peer_process(body, prefix=network.prefixes[host], **constants)
                return await stack.enter_async_context(process)

            ranks = [await start(MEMBER, r, RANK=r, ADDRESS=Network.ADDRESS) for r in range(3)]
            [invitation] = set(await results(rank.line() for rank in ranks))
            hosts = [3] if loss == "none" else [3, 4]
            if loss == "kill":
                ranks[0].kill()
            elif loss == "partition":
                network.cut_off(0)
                ranks[0].tell()
            newcomers = [await start(NEWCOMER, host, INVITATION=invitation) for host in hosts]
            members = ranks if loss == "none" else ranks[1:]
            for rank in members:
                rank.tell()
            [seen] = set(await results(each.line() for each in [*members, *newcomers]))
            assert seen.count(",") == 3
            if loss == "partition":
                assert await ranks[0].line() == "out"
