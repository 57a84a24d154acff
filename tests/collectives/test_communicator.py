"""Messages between ranks, splitting, and closing."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiocomm import ANY, AbortedError, EndpointClosedError, PeerFailedError, StateError
from aiocomm.collectives import shared_segments
from aiocomm.transports import UnavailableError
from tests.collectives.worlds import closing, errors, every_placement, results, world
from tests.support import turns, until


async def test_messages_go_between_any_two_ranks_and_to_oneself(transport):
    async with world(8, transport) as comms:
        sends = [comm.send({"from": comm.rank}, dest, dest) for comm in comms for dest in range(8)]
        for comm in comms:
            for source in range(8):
                assert await comm.recv(source, comm.rank) == {"from": source}
        await results(sends)


async def test_a_large_message_to_oneself_needs_no_receive_first():
    async with world(1) as [comm]:
        x, buffer = np.arange(1 << 20), np.empty(1 << 20, int)
        await comm.send(x, 0)
        assert await comm.recv_into(buffer, 0) == (0, x.nbytes, 0)
        assert np.array_equal(buffer, x)


async def test_any_names_the_source_and_steals_nothing(transport):
    async with world(3, transport) as comms:
        first, second, third = comms
        waiting = first.recv_message(ANY, ANY)
        await results(comm.allgather(np.ones(10_000)) for comm in comms)
        await second.endpoint(0).send("apart")
        assert await first.endpoint(1).recv() == "apart"
        assert first.endpoint(1).transport == transport
        assert not waiting.done()
        await third.send("hello", 0, tag=9)
        assert await waiting == ("hello", 9, 2)
        await second.send(b"abc", 0, tag=0x12, complete="delivered")
        assert first.probe(2, ANY) is None
        assert first.probe(ANY, 0x10, mask=0xF0) == (0x12, 3, 1)
        assert await first.recv(1, 0x10, mask=0xF0) == b"abc"


async def test_a_rank_that_does_not_exist_is_refused():
    async with world(2) as (comm, _):
        for rank in (999, -1, 2):
            for call, arguments in [
                (comm.send, (1, rank)),
                (comm.recv, (rank,)),
                (comm.recv_into, (bytearray(1), rank)),
                (comm.probe, (rank,)),
                (comm.sendrecv, (1, rank, 0)),
                (comm.sendrecv, (1, 0, rank)),
                (comm.endpoint, (rank,)),
                (comm.broadcast, (1, rank)),
                (comm.reduce, (1, rank)),
                (comm.gather, (1, rank)),
                (comm.scatter, ([1, 2], rank)),
            ]:
                with pytest.raises(ValueError, match="ranks are 0 to 1"):
                    call(*arguments)
        assert comm.probe(0) is None


async def test_sendrecv_shifts_round_a_ring_in_place_beyond_the_credit(transport):
    async with world(3, transport, max_unread_bytes="64KiB") as comms:
        arrays = [np.arange(500_000) + rank for rank in range(3)]
        found = await results(
            comm.sendrecv(x, (comm.rank + 1) % 3, (comm.rank - 1) % 3, out=x)
            for comm, x in zip(comms, arrays, strict=True)
        )
        for rank, x in enumerate(arrays):
            assert found[rank] is x and np.array_equal(x, np.arange(500_000) + (rank - 1) % 3)


async def test_sendrecv_skips_a_half_whose_rank_is_none(transport):
    async with world(2, transport) as (first, second):
        requests = [first.sendrecv("a", 1, None), second.sendrecv("b", None, 0)]
        assert await results([*requests, first.sendrecv("c", None, None)]) == [None, "a", None]


async def test_a_cancelled_sendrecv_consumes_nothing_and_takes_back_its_send(transport):
    async with world(2, transport, max_unread_bytes="64KiB") as (first, second):
        await second.send("kept", 0, complete="delivered")
        assert first.sendrecv(bytes(1 << 20), 1, 1).cancel()
        first.sendrecv(bytes(1 << 20), 1, None).close()  # as a coroutine that is collected does
        await until(lambda: not first._job.endpoint(1).statistics().queued_sends)
        finished = first.sendrecv("sent", 1, 1)
        await until(finished.done)
        assert finished.cancel()
        assert await first.recv(1) == "kept"
        assert await second.recv(0) == "sent"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first.sendrecv(None, None, 1), 0.001)
        first.sendrecv(None, None, 1).release()
        await second.send("later", 0)
        assert await first.recv(1) == "later"


async def test_local_rank_counts_the_ranks_on_one_machine():
    async with world(5, "mixed") as comms:
        assert [comm.local_rank for comm in comms] == [0, 0, 1, 1, 2]
        async with closing(await results(comm.split(0, -comm.rank) for comm in comms)) as children:
            assert [comm.local_rank for comm in children] == [2, 1, 1, 0, 0]


async def test_ranks_that_cannot_share_a_segment_use_messages(monkeypatch, caplog):
    def refuse(*arguments):
        raise UnavailableError("no luck")

    async with world(3) as parents:
        monkeypatch.setattr(shared_segments.handover, "map_memory", refuse)
        async with closing(await results(comm.split(0) for comm in parents)) as comms:
            for result in await results(comm.allreduce(np.ones(100_000)) for comm in comms):
                assert (result == 3).all()
    assert "will use messages" in caplog.text


@every_placement
async def test_split_orders_by_key_and_outlives_its_parent(placement):
    async with world(6, placement) as parents:
        colors, keys = [7, -1, 7, None, 7, -1], [1, 0, 1, 0, 0, 0]
        children = await results(comm.split(colors[comm.rank], keys[comm.rank]) for comm in parents)
        assert children.pop(3) is None
        async with closing(children):
            await parents[0].send("the parent's", 2)
            await results(comm.close() for comm in parents)
            members = [[4, 0, 2], [1, 5], [4, 0, 2], [4, 0, 2], [1, 5]]
            assert [comm.parent_ranks for comm in children] == members
            gathers = [comm.allgather(comm.parent_ranks[comm.rank]) for comm in children]
            assert await results(gathers) == members
            await children[0].send("the child's", 2)
            assert await children[2].recv_message(ANY) == ("the child's", 0, 1)


async def test_aborting_a_child_spares_its_parent(transport):
    async with world(2, transport) as parents:
        async with closing(await results(comm.split(0) for comm in parents)) as children:
            children[0].abort()
            await errors((comm.barrier() for comm in children), AbortedError)
        assert await results(comm.allreduce(1) for comm in parents) == [2, 2]


@every_placement
async def test_close_finishes_this_ranks_work_and_waits_for_nobody(placement):
    async with world(3, placement) as (first, second, third):
        x = np.ones(1 << 19)
        sent, total = first.send(x, 1), first.allreduce(x)
        requests = [total, second.allreduce(x), third.allreduce(x)]
        totals = (await results([*requests, sent, first.close()]))[:3]
        assert all((total == 3).all() for total in totals)
        assert np.array_equal(await second.recv(0), x)
        with pytest.raises(StateError, match="closed"):
            first.barrier()
        with pytest.raises(StateError, match="used already"):
            await first.__aenter__()


@pytest.mark.parametrize("has_child", [False, True])
async def test_a_rank_that_left_is_named_and_is_no_failure(transport, has_child):
    async with world(8, transport) as (*others, leaver):
        splits = [comm.split(comm.rank if has_child else None) for comm in (*others, leaver)]
        async with closing([child for child in await results(splits) if child]):
            waiting = others[0].recv(7)
            await leaver.close()
            await errors([waiting], EndpointClosedError, "rank 7")
            found = await errors((c.barrier() for c in others), PeerFailedError, "7 has closed")
            assert {error.rank for error in found} == {7}
            await errors((comm.recv(7) for comm in others), EndpointClosedError, "rank 7")
            await errors((comm.send(1, 7) for comm in others), EndpointClosedError, "rank 7")
            assert [comm.failed_ranks for comm in others] == [set()] * 7
            assert 7 not in others[2]._job.endpoints  # it heard from others, and did not dial


async def test_closing_ends_this_ranks_receives(transport):
    async with world(2, transport) as (comm, _):
        receives = [comm.recv(1), comm.recv(ANY), comm.sendrecv(1, 1, 1)]
        await results([errors(receives, EndpointClosedError), comm.close()])


async def test_a_collective_that_cannot_finish_makes_close_time_out(transport):
    async with world(2, transport, close_timeout=0.05) as (first, second):
        stuck = first.allreduce(np.ones(1 << 20))
        await errors([first.close()], TimeoutError, "close_timeout")
        await errors([stuck], AbortedError, "closed")
        await errors([second.allreduce(np.ones(1 << 20))], PeerFailedError, "rank 0")


async def test_single_mode_refuses_another_thread():
    async with world(1) as [comm]:
        with ThreadPoolExecutor() as pool:
            for call in (comm.barrier, comm.broadcast, comm.abort):
                await errors([asyncio.wrap_future(pool.submit(call))], StateError, "thread")


async def test_multi_mode_lets_other_threads_call_and_block(transport):
    def work(comm):
        other = 1 - comm.rank
        assert comm.sendrecv(comm.rank, other, other).result(30) == other
        assert comm.allgather(comm.rank).result(30) == [0, 1]
        return [comm.allreduce(number).result(30) for number in range(20)]

    async with world(2, transport, thread_mode="multi") as comms:
        with ThreadPoolExecutor(2) as pool:
            found = await results(asyncio.wrap_future(pool.submit(work, comm)) for comm in comms)
        assert found == [list(range(0, 40, 2))] * 2


@every_placement
async def test_communicators_made_over_and_over_leave_nothing_behind(placement, caplog):
    def holdings(comm):
        statistics = comm.worker.statistics()
        return statistics.unread_messages, statistics.endpoints, len(comm._job.memberships)

    for _ in range(3):
        async with world(3, placement) as parents:
            descriptors = len(os.listdir("/proc/self/fd"))
            for _ in range(10):
                async with closing(await results(comm.split(0) for comm in parents)) as comms:
                    await comms[0].send("never read", 1)
                    assert comms[1].probe(ANY, 1) is None
                    await results(comm.allreduce(np.ones(50_000)) for comm in comms)
                await turns(1)
            await until(lambda: all(holdings(comm) == (0, 2, 1) for comm in parents))
            assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("size", [1, 2])
async def test_ranks_that_close_do_not_wait_for_each_others_receives(transport, size):
    async with world(size, transport, max_unread_bytes="4KiB", close_timeout=None) as comms:
        sends = [comm.send(bytes(100_000), (comm.rank + 1) % size) for comm in comms]
        refused = asyncio.create_task(errors(sends, EndpointClosedError, "closed"))
        await turns()
    await refused
