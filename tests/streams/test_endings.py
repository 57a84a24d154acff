"""A stream or a subscription whose peer, endpoint, worker or loop ends."""

import asyncio

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.engine.helpers import MiB, round_trips
from tests.streams.helpers import Source, collect
from tests.support import peer_process, until

SERVER = """
    async def count(size):
        for number in range(1 << 60):
            yield number, bytes(size)

    async with aiocomm.Worker(shared_memory=SHM) as worker:
        worker.register("count", count)
        worker.register("wait", lambda items: asyncio.Future())
        worker.topic("t")
        print(await worker.listen())
        await asyncio.Future()
"""
CLIENT = """
    async def forever():
        while True:
            yield bytes(SIZE)

    async with aiocomm.Worker(shared_memory=SHM) as worker:
        server = await worker.connect(ADDRESS)
        stalled, upload = server.stream("count"), server.call("drain", forever())
        async for _ in server.stream("count"):
            pass
"""


@pytest.mark.asyncio(loop_factories=["uvloop"])
@pytest.mark.parametrize("size", [8, 5 * MiB])
async def test_a_killed_server_fails_all_that_waits_for_it(transport, size):
    async with peer_process(SERVER, SHM=transport == "shm") as server, aiocomm.Worker() as worker:
        endpoint, source, found = await worker.connect(await server.line()), Source(), []
        upload = endpoint.call("wait", source())
        async with endpoint.subscribe("t") as updates:
            with pytest.raises(aiocomm.PeerFailedError):
                async for number, _ in endpoint.stream("count", size):
                    found.append(number)
                    if number == 20:
                        server.kill()
            for waiting in upload, anext(updates), anext(endpoint.stream("count", 1)):
                with pytest.raises(aiocomm.PeerFailedError):
                    await waiting
        assert found == list(range(len(found))) and source.closed == 1
        await until(lambda: worker.statistics().endpoints == 0)


@pytest.mark.asyncio(loop_factories=["uvloop"])
@pytest.mark.parametrize("size", [8, 5 * MiB])
async def test_a_killed_client_ends_its_handlers(transport, size):
    source, drained = Source(lambda _: bytes(size)), []

    async def drain(items):
        try:
            async for _ in items:
                drained[:] = ["some"]
            drained[:] = ["all"]
        except (asyncio.CancelledError, aiocomm.PeerFailedError):
            drained[:] = ["cut"]
            raise

    async with aiocomm.Worker() as worker:
        worker.register("count", source)
        worker.register("drain", drain)
        constants = {"SHM": transport == "shm", "ADDRESS": str(await worker.listen()), "SIZE": size}
        async with peer_process(CLIENT, **constants) as client:
            await until(lambda: source.started == 2 and drained)
            client.kill()
            await until(lambda: source.closed == 2 and worker.statistics().endpoints == 0)
        await until(lambda: drained == ["cut"])
        assert worker.statistics().committed_bytes == 0


@pytest.mark.parametrize("size", [8, 70 * MiB])
@pytest.mark.parametrize("how", ["close", "discard", "abort"])
@pytest.mark.parametrize("side", ["client", "server"])
async def test_ending_an_endpoint_never_looks_like_the_end_of_a_stream(pair, side, how, size):
    payload, endings = bytes(size), []
    source, topic = Source(lambda _: payload), pair.server.worker.topic("t")

    async def idle():
        await asyncio.Future()
        yield

    async def read_later(items):
        try:
            await pair.server.wait_closed()
            await collect(items)
        except (asyncio.CancelledError, ConnectionError):
            endings.append("cut")

    pair.server.worker.register("count", source)
    pair.server.worker.register("idle", idle)
    pair.server.worker.register("read", read_later)
    streams = [pair.client.stream("count"), pair.client.stream("idle")]
    upload = pair.client.call("read", source())
    async with pair.client.subscribe("t") as updates:
        await topic.publish(payload)
        await until(lambda: source.started == 2)
        if ending := getattr(getattr(pair, side), how)():
            await ending
        is_failure = how == "abort" and side == "server"
        for waiting in *map(collect, [*streams, updates]), upload:
            with pytest.raises(
                aiocomm.PeerFailedError if is_failure else aiocomm.EndpointClosedError
            ):
                await waiting
    await until(lambda: len(asyncio.all_tasks()) == 1)
    assert (source.closed, endings, topic.subscribers) == (2, ["cut"], 0)
    for endpoint in pair:
        await until(lambda: endpoint.worker.statistics().endpoints == 0)  # noqa: B023


async def test_a_whole_stream_can_be_read_after_its_peer_has_closed_but_not_after_closing(pair):
    pair.server.worker.register("count", source := Source())
    read, dropped = pair.client.stream("count", 5), pair.client.stream("count", 5)
    await until(lambda: source.closed == 2)
    await round_trips(pair)
    await pair.server.close()
    await pair.client.wait_closed()
    assert await collect(read) == list(range(5))
    await pair.client.close()
    with pytest.raises(aiocomm.EndpointClosedError):
        await anext(dropped)
    await until(lambda: pair.client.worker.statistics().endpoints == 0)


@pytest.mark.parametrize("mode", ["wait", "skip"])
async def test_a_closing_worker_lets_streams_finish_and_delivers_the_last_item(pair, mode):
    worker, last = pair.server.worker, np.ones(70 * MiB, np.uint8)
    topic, source = worker.topic("t"), Source()

    async def count_and_publish():
        async for number in source(3000):
            yield number
        await topic.publish(last)

    worker.register("count", count_and_publish)
    async with pair.client.subscribe("t", mode) as updates:
        items = pair.client.stream("count")
        await until(lambda: source.started)
        closing = asyncio.create_task(worker.close())
        assert await collect(items) == list(range(3000))
        await asyncio.sleep(0.05)
        [found] = await collect(updates)
        await closing
    assert np.array_equal(found, last)
    with pytest.raises(aiocomm.StateError):
        topic.publish(1)


async def test_a_closing_worker_gives_up_on_readers_that_have_stopped(transport):
    async with endpoint_pair(transport, close_timeout=0.5) as pair:
        worker, source = pair.server.worker, Source()
        worker.register("count", source)
        topic, items = worker.topic("t"), pair.client.stream("count")
        async with pair.client.subscribe("t") as updates:
            requests = [topic.publish(bytes(70 * MiB)) for _ in range(2)]
            waiting = asyncio.gather(*requests)
            await worker.close()
            await waiting
            with pytest.raises(aiocomm.RemoteError, match="cancelled"):
                await collect(items)
            with pytest.raises(aiocomm.EndpointClosedError):
                await collect(updates)
        assert source.closed == 1


async def test_closing_the_readers_worker_does_not_wait_for_its_streams(transport):
    async with endpoint_pair(transport, close_timeout=None) as pair:
        source = Source()
        pair.server.worker.register("echo", lambda items: items)
        topic, echoed = pair.server.worker.topic("t"), pair.client.stream("echo", source())
        async with pair.client.subscribe("t"):
            assert await anext(echoed) == 0
            await pair.client.worker.close()
            assert source.closed == 1
        await until(lambda: topic.subscribers == 0)


def test_streams_end_with_their_loop():
    async def main():
        server, client = aiocomm.Worker(), aiocomm.Worker()
        server.register("echo", lambda items: items)
        topic = server.topic("t")
        endpoint = await client.connect(await server.listen())
        kept = [endpoint.stream("echo", source()), await endpoint.subscribe("t").__aenter__()]
        await anext(kept[0])
        for _ in range(2):
            topic.publish(bytes(70 * MiB)).release()
        return kept, topic

    source = Source()
    with pytest.warns(ResourceWarning, match="its loop was closed"):
        kept, topic = asyncio.run(main())
    assert (source.closed, topic.subscribers) == (1, 0)
    assert all("ended" in repr(each) for each in kept)
