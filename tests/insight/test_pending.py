"""`pending()` and the handlers' statistics."""

import asyncio
import math

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.collectives.worlds import every_placement, one_loop, results, world
from tests.support import until


def summary(records):
    return [(each.kind, each.peer, each.tag, each.size) for each in records]


async def test_an_idle_worker_has_nothing_pending(pair):
    await pair.client.send("unread")
    await pair.client.flush()
    assert pair.client.worker.pending() == pair.server.worker.pending() == []
    assert aiocomm.Worker().pending() == []


async def test_receives_are_listed_oldest_first_beside_the_unread_tags(pair):
    client, server = pair
    for tag in 7, 8, 7:
        await client.send("misaddressed", tag=tag)
    await client.flush()
    first = server.recv(tag=5)
    await asyncio.sleep(0.05)
    second = server.recv_into(bytearray(24), tag=0x100, mask=0xF00)
    await asyncio.sleep(0.01)
    third = server.worker.recv(tag=6)

    found = server.worker.pending()

    assert summary(found) == [
        ("recv", server, 5, None),
        ("recv", server, 0x100, 24),
        ("recv", aiocomm.ANY, 6, None),
    ]
    assert [each.mask for each in found] == [None, 0xF00, None]
    assert [each.unread_tags for each in found] == [(7, 8)] * 3
    assert found[0].age - found[1].age > 0.04
    for request in first, second, third:
        request.cancel()
    assert server.worker.pending() == []


async def test_another_thread_may_ask_if_the_thread_mode_allows():
    async with aiocomm.Worker(thread_mode="multi") as worker:
        receive = worker.recv()
        assert [each.kind for each in await asyncio.to_thread(worker.pending)] == ["recv"]
        receive.cancel()


async def test_a_receive_that_is_used_again_has_a_new_age(pair):
    receive = pair.server.recv()
    await asyncio.sleep(0.3)
    await pair.client.send(1)
    await receive
    del receive
    receive = pair.server.recv()
    [record] = pair.server.worker.pending()
    assert record.age < 0.3
    receive.cancel()


@pytest.mark.parametrize(
    ("size", "complete", "cause"),
    [(1 << 20, "local", "max_unread_bytes"), (8, "matched", "a receive to match it")],
)
async def test_a_send_says_what_it_waits_for(transport, size, complete, cause):
    async with endpoint_pair(transport, max_unread_bytes="64KiB") as (client, server):
        send = client.send(np.zeros(size, np.uint8), tag=3, complete=complete)
        await until(lambda: cause in client.worker.pending()[0].waits_for)
        assert summary(client.worker.pending()) == [("send", client, 3, size)]
        await server.recv(tag=3)
        await send
        assert client.worker.pending() == []


async def test_calls_handlers_and_streams_are_listed_by_name(pair):
    client, server = pair
    release = asyncio.Event()

    async def generate():
        yield await release.wait()

    server.worker.register("wait", release.wait)
    server.worker.register("generate", generate)
    call = client.call("wait")
    async with client.stream("generate") as items:
        item = asyncio.ensure_future(anext(items))
        await until(lambda: len(server.worker.pending()) == 2)
        assert {(each.kind, each.name, each.peer) for each in server.worker.pending()} == {
            ("handler", "wait", server),
            ("handler", "generate", server),
        }
        kinds = {(each.kind, each.name) for each in client.worker.pending()}
        assert kinds >= {("call", "wait"), ("stream", None)}
        release.set()
        assert await call and await item
    await until(lambda: client.worker.pending() == server.worker.pending() == [])


@one_loop
@every_placement
async def test_a_communicator_lists_its_own_work_by_rank(placement):
    async with world(3, placement) as comms:
        me = comms[1]
        copies = await results(comm.split(0) for comm in comms)
        await comms[2].send("misaddressed", 1, tag=4, complete="delivered")
        await results(comm.barrier() for comm in comms)
        waits = [me.allreduce(np.zeros(5)), me.barrier(), me.recv(2, tag=9), copies[1].recv(0)]
        await asyncio.sleep(0.01)

        found = {each.kind: each for each in me.pending()}
        number = found["allreduce"].tag
        assert sorted(summary(found.values())) == [
            ("allreduce", None, number, 40),
            ("barrier", None, number + 1, 0),
            ("recv", 2, 9, None),
        ]
        assert found["recv"].unread_tags == (4,)
        assert [(each.peer, each.unread_tags) for each in copies[1].pending()] == [(0, ())]
        assert len(me.worker.pending()) == 4

        for comm in comms[::2]:
            waits += [comm.allreduce(np.zeros(5)), comm.barrier()]
        await results([*waits, comms[2].send(1, 1, tag=9), copies[0].send(1, 1)])
        await results(comm.close() for comm in copies)
        assert me.pending() == copies[1].pending() == []


async def test_handlers_count_calls_errors_and_times(pair):
    client, server = pair
    release = asyncio.Event()

    def divide(divisor):
        return object() if divisor is None else 1 / divisor

    def counts(name):
        found = server.worker.statistics().handlers[name]
        return found.calls, found.errors, found.running, found.waiting

    server.worker.register("divide", divide)
    server.worker.register("wait", release.wait, concurrency=2)
    assert counts("divide") == (0, 0, 0, 0)
    calls = [client.call("wait") for _ in range(5)]
    for divisor in 1, 2:
        await client.call("divide", divisor)
    for failing in ("divide", 0), ("divide", None), ("missing",):
        with pytest.raises(aiocomm.RemoteError):
            await client.call(*failing)
    await until(lambda: counts("wait") == (0, 0, 2, 3))
    await asyncio.sleep(0.03)
    release.set()
    await results(calls)

    await until(lambda: counts("wait") == (5, 0, 0, 0))
    assert counts("divide") == (4, 2, 0, 0)
    handlers = server.worker.statistics().handlers
    assert set(handlers) == {"divide", "wait"}
    histogram = handlers["wait"].histogram
    assert list(histogram) == sorted(histogram) and max(histogram) == math.inf
    assert sum(histogram.values()) == 5
    assert sum(count for bound, count in histogram.items() if bound > 0.025) >= 2
    assert handlers["wait"].seconds > 0.05


async def test_a_cancelled_call_and_a_generator_each_count_once(pair):
    client, server = pair

    def failing():
        yield 1
        raise ValueError

    def counts(name):
        found = server.worker.statistics().handlers[name]
        return found.calls, found.errors, found.running

    server.worker.register("wait", asyncio.Event().wait)
    server.worker.register("failing", failing)
    call = client.call("wait")
    await until(lambda: counts("wait") == (0, 0, 1))
    call.cancel()
    await until(lambda: counts("wait") == (1, 0, 0))
    with pytest.raises(aiocomm.RemoteError):
        async for _ in client.stream("failing"):
            pass
    await until(lambda: counts("failing") == (1, 1, 0))
