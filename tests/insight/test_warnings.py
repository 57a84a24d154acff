"""What is logged after `warn_after`, and what never is."""

import asyncio

import numpy as np
import pytest

from aiocomm.testing import endpoint_pair
from tests.collectives.worlds import every_placement, one_loop, results, world, world_with_processes
from tests.support import until

SOON = 0.05


@one_loop
@every_placement
async def test_a_collective_logs_once_which_ranks_have_not_entered_it(placement, caplog):
    async with world(4, placement, warn_after=SOON) as comms:
        await results(comm.barrier() for comm in comms)
        caplog.clear()
        waits = [comm.allreduce(1) for comm in (comms[0], comms[3])]
        await until(lambda: len(caplog.messages) == 2)
        await asyncio.sleep(4 * SOON)
        messages = sorted(caplog.messages, key=lambda text: "on rank 3" in text)
        waits += [comm.allreduce(1) for comm in comms[1:3]]
        assert await results(waits) == [4] * 4
    for rank, message in zip((0, 3), messages, strict=True):
        assert message.startswith("allreduce #")
        assert f"on rank {rank}, and ranks 1, 2 have not entered it" in message


@one_loop
async def test_a_rank_whose_loop_is_blocked_is_named(caplog):
    body = "input()\nawait comm.barrier()"
    async with world_with_processes(3, {1: body}, warn_after=SOON) as ranks:
        caplog.clear()
        waits = [comm.barrier() for comm in ranks[::2]]
        await until(lambda: sum("rank 1 has not entered" in each for each in caplog.messages) == 2)
        ranks[1].tell()
        await results(waits)


@one_loop
async def test_each_slow_collective_gets_its_own_warning(caplog):
    async with world(2, warn_after=SOON) as (early, late):
        for name in "barrier", "allgather":
            arguments = [1] * (name == "allgather")
            wait = getattr(early, name)(*arguments)
            await until(lambda: any(each.startswith(name) for each in caplog.messages))  # noqa: B023
            await results([wait, getattr(late, name)(*arguments)])
            await asyncio.sleep(3 * SOON)  # The timer lapses.


@one_loop
async def test_in_a_large_world_only_the_neighbours_of_the_absent_ask(caplog):
    async with world(36, "tcp", warn_after="1 s") as comms:
        caplog.clear()
        waits = [comm.barrier() for comm in comms if comm.rank != 20]
        await until(lambda: any("on rank 21, and rank" in each for each in caplog.messages))
        assert len(caplog.messages) < 35
        await results([*waits, comms[20].barrier()])


@pytest.mark.parametrize(
    ("size", "complete", "cause"),
    [(1 << 20, "local", "max_unread_bytes"), (8, "matched", "a receive to match it")],
)
async def test_a_blocked_send_logs_once_what_it_waits_for(transport, caplog, size, complete, cause):
    options = {"max_unread_bytes": "64KiB", "warn_after": SOON}
    async with endpoint_pair(transport, **options) as (client, server):
        sends = [client.send(np.zeros(size, np.uint8), 3, complete=complete) for _ in range(3)]
        await until(lambda: caplog.messages)
        await asyncio.sleep(4 * SOON)
        [message] = caplog.messages
        assert "with tag 3" in message and cause in message and "2 later ones" in message
        await results([*sends, *(server.recv(3) for _ in sends)])


async def test_what_a_server_waits_for_when_idle_never_warns(transport, caplog):
    async with endpoint_pair(transport, warn_after=SOON) as (client, server):
        topic = server.worker.topic("news")
        server.worker.register("wait", asyncio.Event().wait)
        async with client.subscribe("news") as news:
            item = asyncio.ensure_future(anext(news))
            waits = [server.recv(), server.worker.recv(), client.call("wait")]
            await results([client.send(1, 5, complete="matched"), server.recv(5)])
            await asyncio.sleep(5 * SOON)
            await topic.publish(1)
            assert await item == 1
        for wait in waits:
            wait.cancel()
    assert caplog.messages == []


@one_loop
async def test_with_none_nothing_warns(caplog):
    async with world(2, warn_after=None) as (early, late):
        waits = [early.barrier(), early.send(1, 1, complete="matched")]
        await asyncio.sleep(0.1)
        assert early.worker._watchdog._timer is None
        await results([*waits, late.barrier(), late.recv(0)])
    assert caplog.messages == []


@one_loop
async def test_a_worker_that_has_become_idle_keeps_no_timer():
    async with world(2, warn_after=SOON) as comms:
        await results(comm.barrier() for comm in comms)
        await until(lambda: all(comm.worker._watchdog._timer is None for comm in comms))
        assert await results(comm.allreduce(1) for comm in comms) == [2, 2]
