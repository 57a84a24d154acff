"""What does and does not prove that a rank is out for good."""

import os

import pytest

import aiocomm
from aiocomm import AbortedError
from aiocomm.collectives.recovery import agreement
from aiocomm.collectives.recovery.lifelines import MAX_LIFELINES, lifeline_peers
from tests.collectives.worlds import (
    check_shrinks,
    closing,
    errors,
    every_placement,
    one_loop,
    rendezvous,
    results,
    world,
)
from tests.support import peer_process, until


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(agreement, "PROOF_SECONDS", 0.05)


def lifelines(comm):
    return comm._job._lifelines


def disconnect(comm, others):
    """Break the connections that carry messages, as a firewall would."""
    for other in others:
        for near, far in (comm, other), (other, comm):
            near._job.record_failure(far._job.rank, "cut off")
            near._job.endpoints[far._job.rank].abort()


@pytest.mark.parametrize("size", [1, 2, 3, 64, 65, 66, 200, 1000, 1 << 20])
def test_lifelines_are_mutual_and_bounded(size):
    for rank in {0, size // 3, size - 1}:
        own = lifeline_peers(rank, size)
        assert all(rank in lifeline_peers(other, size) for other in own)
        assert rank not in own
        if size <= MAX_LIFELINES + 1:
            assert len(own) == size - 1
        else:
            assert MAX_LIFELINES // 4 <= len(own) <= MAX_LIFELINES


@every_placement
async def test_a_rank_that_left_by_an_exception_is_out_though_its_process_lives(placement):
    async with world(2, placement) as (leaver, survivor):
        await leaver.__aexit__(KeyError, None, None)
        await check_shrinks([survivor])


@every_placement
async def test_a_rank_whose_worker_was_closed_is_out(placement):
    async with world(2, placement) as (leaver, survivor):
        await leaver.worker.close()
        await check_shrinks([survivor])


@every_placement
@pytest.mark.usefixtures("little_patience")
async def test_a_rank_that_has_aborted_and_is_cut_off_may_still_be_alive(placement):
    async with world(2, placement) as comms:
        comms[1].abort()
        disconnect(comms[0], comms[1:])
        await errors((comm.shrink() for comm in comms), AbortedError, "may still be alive")


@pytest.mark.parametrize("resetter", [0, 1])
async def test_a_lifeline_that_is_reset_proves_nothing_and_is_replaced(resetter):
    async with world(2, "mixed") as comms:
        before = [lifelines(comm)._held[1 - comm.rank] for comm in comms]
        lifelines(comms[resetter])._reset(1 - resetter)
        if resetter == 0:  # as it would after reading a firewall's reset
            lifelines(comms[0])._start_dialling(1)
        await until(
            lambda: all(set(lifelines(comm)._held.values()).difference(before) for comm in comms)
        )
        assert not comms[0]._job.gone and not comms[1]._job.gone
        await comms[1].__aexit__(KeyError, None, None)
        await check_shrinks(comms[:1])


@pytest.mark.usefixtures("little_patience")
@pytest.mark.parametrize("outcast", [0, 1, 2])
async def test_a_rank_left_behind_does_not_go_on_after_the_others_have_finished(outcast):
    async with world(3, "apart") as comms:
        late = comms.pop(outcast)
        async with closing([late]):
            disconnect(late, comms)
            await check_shrinks(comms)
            await results(comm.close() for comm in comms)
            await until(lambda: not lifelines(late)._held)
            await errors([late.shrink()], AbortedError, "may still be alive")


async def test_proof_that_came_while_the_loop_was_blocked_still_counts(monkeypatch):
    monkeypatch.setattr(agreement, "PROOF_SECONDS", 0)
    async with world(2, "mixed") as (survivor, victim):
        disconnect(survivor, [victim])
        victim._job.close()
        async with await survivor.shrink() as alone:
            assert alone.parent_ranks == [0]


@one_loop
async def test_making_and_closing_communicators_leaks_no_lifeline():
    counts = []
    for _ in range(4):
        async with world(4, "mixed") as comms:
            async with closing(await results(comm.split(comm.rank // 2) for comm in comms)):
                assert [len(lifelines(comm)._held) for comm in comms] == [2] * 4
            await check_shrinks(comms)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert len(set(counts)) == 1


@one_loop
@pytest.mark.parametrize("machine", ["this one", "another"])
async def test_a_job_can_be_closed_after_its_loop(machine):
    body = """
        from aiocomm.collectives import job
        if MACHINE == "another":
            job.machine_key = lambda: MACHINE
        comm = aiocomm.Communicator(1, 2, ADDRESS)

        async def connect():
            await comm.__aenter__()
            await asyncio.to_thread(input)

        await asyncio.to_thread(asyncio.run, connect())
        comm._job.close()
        input()
    """
    async with (
        rendezvous() as address,
        peer_process(body, ADDRESS=address, MACHINE=machine) as peer,
        aiocomm.Communicator(0, 2, address) as comm,
    ):
        comm._job.record_failure(1, "its loop has ended")
        peer.tell()
        await check_shrinks([comm])
