"""Parties that are late, cut off, killed or finished; and a server that is."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocomm
from aiocomm.federated import FederatedCommunicator, FederatedServer
from aiocomm.testing import FaultProxy
from tests.federated.helpers import arrived, each, federation, party, pass_deadline
from tests.support import peer_process, until


async def test_the_deadline_names_the_missing_ranks():
    async with federation(round_timeout=0.05) as (_, (first, second, _)):
        for comm in (second, first):  # the one that waited, and then the one that was late
            with pytest.raises(TimeoutError, match=r"round 1 \(barrier\).* without ranks 0, 2"):
                await comm.barrier()


async def test_a_quorum_closes_at_the_deadline():
    async with federation(2, round_timeout=0.05, quorum=1) as (_, (first, _)):
        assert await first.average(4.0) == 4.0
        assert first.contributors == (0,)


async def test_a_latecomer_gets_the_current_average_and_carries_on():
    async with federation(quorum=2) as (server, (first, second, late)):
        for value in (10.0, 20.0):
            averages = asyncio.gather(first.average(value, 3), second.average(0.0, 1))
            await arrived(server, 0, 1)
            pass_deadline(server)
            assert await averages == [0.75 * value] * 2
        assert await late.average(1e9) == 15.0
        assert (late.round, late.contributors) == (2, (0, 1))
        assert await each([first, second, late], lambda c: c.average(float(c.rank))) == [1.0] * 3
        assert (late.round, late.contributors) == (3, (0, 1, 2))


async def test_a_stale_call_is_refused_until_the_party_catches_up():
    async with federation(2, quorum=1) as (server, (first, late)):
        average = first.average(np.ones(2))
        await arrived(server, 0)
        pass_deadline(server)
        await average
        waiting = first.allreduce(1)
        with pytest.raises(aiocomm.StateError, match=r"stale.*latest\(\)"):
            await late.allreduce(100)
        assert_array_equal(await late.latest(), [1, 1])
        assert (await late.allreduce(2), await waiting) == (3, 3)


async def test_a_party_that_is_cut_off_anywhere_is_counted_once():
    size = 600_000
    async with (
        FederatedServer(2) as server,
        FaultProxy(server.address) as proxy,
        party(proxy, 0, 2) as flaky,
        party(server, 1, 2) as steady,
    ):
        waiting = flaky.allreduce(1)
        await arrived(server, 0)
        proxy.cut()
        assert (await steady.allreduce(10), await waiting) == (11, 11)
        # On the way up, and on the way down, when the result has overwritten part of the input.
        for cut_at in (10, 2 * size, 4 * size + 200, 6 * size, 8 * size - 10):
            x = np.ones(size, np.float32)
            proxy.cut_after(cut_at)
            await asyncio.gather(flaky.allreduce(x, out=x), steady.allreduce(x * 10))
            assert (x == 11).all()
        assert flaky.round == steady.round == 6


async def test_a_killed_party_restarts_and_catches_up():
    program = """
        from aiocomm.federated import FederatedCommunicator
        async with FederatedCommunicator(1, 2, address) as comm:
            await comm.average({"w": 3.0})
            await comm.barrier()
            input()
    """
    async with FederatedServer(2) as server, party(server, 0, 2) as survivor:
        async with peer_process(program, address=str(server.address)) as doomed:
            await survivor.average({"w": 1.0})
            await survivor.barrier()
            waiting = survivor.average({"w": 10.0})
            doomed.kill()
        async with party(server, 1, 2) as restarted:
            assert await restarted.latest() == {"w": 2.0}
            assert restarted.round == 1
            await restarted.barrier()
            assert await restarted.average({"w": 20.0}) == await waiting == {"w": 15.0}


async def test_before_an_average_latest_gives_the_last_result():
    async with federation(1) as (_, [comm]):
        assert await comm.latest() is None
        await comm.broadcast("start")
        await comm.barrier()
        assert await comm.latest() == "start"
        await comm.barrier()
        await comm.allgather(1)
        assert await comm.latest() == [1]
        await comm.allreduce(np.eye(2, dtype=np.int8))
        assert_array_equal(await comm.latest(), np.eye(2, dtype=np.int8), strict=True)


async def test_a_party_that_left_in_order_may_come_back_to_a_job_that_goes_on():
    async with federation(2) as (server, (stayer, leaver)):
        await each([stayer, leaver], lambda c: c.average(5.0))
        await leaver.close()
        waiting = stayer.allreduce(1)
        await arrived(server, 0)
        async with party(server, 1, 2) as again:
            assert await again.latest() == 5.0
            assert (await again.allreduce(1), await waiting) == (2, 2)


async def test_one_server_runs_job_after_job(transport):
    async def work(rank):
        for job in range(4):
            async with party(server, rank, 3, transport) as comm:
                if job % 2:
                    assert await comm.latest() is None
                assert await comm.average(float(job)) == job
                assert comm.round == 1
                await asyncio.sleep(0.005 * rank)  # so that rank 0 is early for the next job

    async with FederatedServer(3) as server:
        await asyncio.gather(*map(work, range(3)))


async def test_after_a_cancelled_call_the_party_must_catch_up():
    async with federation(2) as (server, (quitter, other)):
        cancelled, queued = quitter.average(1.0), quitter.barrier()
        await arrived(server, 0)
        assert cancelled.cancel()
        with pytest.raises(aiocomm.AbortedError, match=r"latest\(\)"):
            await queued
        assert await other.average(3.0) == await quitter.latest() == 2.0
        assert await each([quitter, other], lambda c: c.allreduce(1)) == [2, 2]


async def test_closing_lets_calls_finish_and_then_gives_up_on_them():
    async with FederatedServer(2) as server:
        async with party(server, 0, 2, close_timeout=0.01) as impatient:
            hopeless = asyncio.create_task(impatient.barrier())
        with pytest.raises(aiocomm.EndpointClosedError):
            await hopeless
        async with party(server, 1, 2) as other:
            async with party(server, 0, 2) as leaver:
                sums = asyncio.gather(leaver.allreduce(1), other.allreduce(1))
            assert await sums == [2, 2]


async def test_stopping_the_server_fails_the_open_round_at_once():
    async with federation() as (server, (waiter, idler, _)):
        forever, waiting = asyncio.create_task(server.serve_forever()), waiter.barrier()
        await arrived(server, 0)
        await server.close()
        await forever
        for request in (waiting, idler.barrier()):
            with pytest.raises(aiocomm.EndpointClosedError, match="federated server"):
                await request


async def test_stopping_the_server_still_delivers_a_closed_round():
    x = np.ones(10_000_000, np.float32)
    async with (
        FederatedServer(2) as server,
        FaultProxy(server.address) as proxy,
        party(proxy, 0, 2) as slow,
        party(server, 1, 2) as quick,
    ):
        waiting = slow.allreduce(x)
        await arrived(server, 0)
        proxy.stall()
        await quick.allreduce(x)
        asyncio.get_running_loop().call_soon(proxy.resume)
        await server.close()
        assert (await waiting == 2).all()


async def test_a_restarted_server_tells_parties_that_their_job_is_gone():
    program = """
        from aiocomm.federated import FederatedServer
        async with FederatedServer(1) as server:
            print(server.address.port)
            await server.serve_forever()
    """
    async with peer_process(program) as doomed:
        port = int(await doomed.line())
        async with FederatedCommunicator(0, 1, ("127.0.0.1", port)) as comm:
            await comm.barrier()
            doomed.kill()
            await doomed.wait()
            async with FederatedServer(1, port=port):
                with pytest.raises(aiocomm.AbortedError, match="the server restarted"):
                    await comm.barrier()


def test_a_server_that_stays_out_of_reach_fails_calls_after_peer_timeout():
    async def scenario():
        async with (
            FederatedServer(2) as server,
            FaultProxy(server.address) as proxy,
            party(proxy, 0, 2, peer_timeout=2) as comm,
        ):
            waiting = comm.barrier()
            await until(lambda: proxy.forwarded)
            proxy.cut()
            proxy.stall()
            with pytest.raises(aiocomm.PeerFailedError, match="could not reconnect"):
                await waiting

    asyncio.run(scenario())
