import asyncio
import contextlib
import gc
import itertools
import random

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.engine.helpers import KiB, MiB, assert_same, pattern, round_trips
from tests.streams.helpers import Source, collect, until_nothing_is_left, until_steady
from tests.support import turns, until

TIGHT = {"max_unread_messages": 16, "max_unread_bytes": "4KiB"}


@pytest.mark.parametrize("count", [0, 1, 20_000])
async def test_each_kind_of_generator_gives_its_items_in_order(pair, count):
    source = Source()

    async def returns_one(count):
        return source(count)

    handlers = [source, source.plain, returns_one, lambda count: iter(range(count))]
    for number, handler in enumerate(handlers):
        pair.server.worker.register(str(number), handler)
        async with pair.client.stream(str(number), count=count) as items:
            assert await collect(items) == list(range(count))
            assert await anext(items, "over") == "over"
    assert source.closed == 3
    await until_nothing_is_left(pair)


@pytest.mark.parametrize("options", [{}, TIGHT, {"segment_size": 1024}], ids=str)
async def test_items_of_any_kind_and_size_arrive_whole(transport, options):
    sizes = [0, 1, 5000, 70 * KiB, 3 * MiB, 0, 9 * MiB, 17, 20 * MiB, 20 * MiB]
    items = [None, b"", "text", {"a": (1, {2})}, np.eye(3)[::2], np.zeros(2, "i2,f4")]
    items += [pattern(size, size) for size in sizes] + items
    async with endpoint_pair(transport, **options) as pair:
        pair.server.worker.register("items", lambda: iter(items))
        assert_same(await collect(pair.client.stream("items")), items)
        await until_nothing_is_left(pair)


@pytest.mark.parametrize("size", [8, 100 * KiB, 5 * MiB])
async def test_a_generator_may_yield_the_same_buffer_again(pair, size):
    def refill():
        buffer = np.empty(size, np.uint8)
        for number in range(12):
            buffer[:] = number
            yield {"buffer": buffer}

    pair.server.worker.register("refill", refill)
    async with pair.client.stream("refill") as items:
        await turns(100)
        found = [(item["buffer"].min(), item["buffer"].max()) async for item in items]
    assert found == [(number, number) for number in range(12)]


async def test_a_shared_array_goes_by_reference():
    shared = aiocomm.zeros(1000)
    async with endpoint_pair() as (client, server):
        server.worker.register("share", lambda: iter([aiocomm.by_reference(shared)] * 100))
        async for array in client.stream("share"):
            array += 1
    assert (shared == 100).all()


async def test_a_generator_knows_its_caller_and_keeps_one_task(pair):
    async def who():
        for _ in range(3):
            async with asyncio.timeout(60):
                await asyncio.sleep(0)
            yield aiocomm.caller() is pair.server, id(asyncio.current_task())

    pair.server.worker.register("who", who)
    [(is_caller, _)] = set(await collect(pair.client.stream("who")))
    assert is_caller


async def test_a_handlers_error_comes_after_its_items(pair):
    async def fail_after(count):
        for number in range(count):
            yield number
        raise KeyError("no more")

    pair.server.worker.register("fail", fail_after)
    for count in 0, 3, 5000:
        items, found = pair.client.stream("fail", count), []
        await round_trips(pair)
        with pytest.raises(aiocomm.RemoteError, match="no more") as caught:
            async for item in items:
                found.append(item)
        assert found == list(range(count))
        assert caught.value.type_name == "KeyError" and "fail_after" in caught.value.traceback
    await until_nothing_is_left(pair)


async def test_mistakes_are_named(pair):
    client, register = pair.client, pair.server.worker.register
    source = Source(lambda number: {"bad": object()} if number else number)
    register("bad item", source)
    register("single", lambda: [1, 2])
    for name, phrase in [("bad item", r'\["bad"\]'), ("single", r"use call\(\)"), ("?", "Lookup")]:
        with pytest.raises(aiocomm.RemoteError, match=phrase):
            await collect(client.stream(name))
    assert source.closed == 1
    with pytest.raises(aiocomm.RemoteError, match=r"use stream\(\)"):
        await client.call("bad item")
    with pytest.raises(aiocomm.RemoteError, match="TypeError"):
        await collect(client.stream("bad item", "too", "many"))
    with pytest.raises(TypeError, match=r"args\[0\]"):
        client.stream("single", object())
    with pytest.raises(TypeError, match="str"):
        client.stream(5)
    await until_nothing_is_left(pair)


async def test_an_item_past_the_limit_ends_its_stream_only(transport):
    async with endpoint_pair(transport, max_message_bytes="64KiB") as pair:
        pair.server.worker.register("sizes", lambda *sizes: map(bytes, sizes))
        items = pair.client.stream("sizes", 1, 100 * KiB, 1)
        assert await anext(items) == b"\0"
        with pytest.raises(aiocomm.RemoteError, match="max_message_bytes"):
            await anext(items)
        assert await collect(pair.client.stream("sizes", 1)) == [b"\0"]


@pytest.mark.parametrize("options", [{}, TIGHT], ids=["default", "tight"])
@pytest.mark.parametrize("size", [8, 40 * KiB, 3 * MiB, 64 * MiB])
async def test_slow_readers_pause_their_generators_and_nothing_else(transport, options, size):
    payload = bytes(size)
    stalled, other = Source(lambda _: payload), Source()
    async with endpoint_pair(transport, **options) as pair:
        client, server = pair
        server.worker.register("stalled", stalled)
        server.worker.register("other", other)
        server.worker.register("echo", lambda x: x)
        streams = [client.stream("stalled") for _ in range(40)]
        await until_steady(pair, lambda: stalled.yielded)
        held = client.statistics()
        assert held.unread_bytes <= client.get_option("max_unread_bytes") // 2
        assert held.unread_messages <= client.get_option("max_unread_messages") // 2 + 40

        assert await collect(client.stream("other", 1000)) == list(range(1000))
        assert await client.call("echo", 5) == 5
        await server.send("needs no receive")
        await server.flush()
        assert await client.recv() == "needs no receive"
        assert await anext(streams[-1]) == await anext(streams[-1]) == payload
        del streams
        await until_nothing_is_left(pair)
    assert stalled.closed == 40


async def test_a_fast_reader_that_stops_holds_a_bounded_window(pair):
    source = Source()
    pair.server.worker.register("count", source)
    async with pair.client.stream("count") as items:
        for number in range(30_000):
            assert await anext(items) == number
        assert await until_steady(pair, lambda: source.yielded) <= 30_000 + 4096


async def test_a_large_item_is_fetched_while_the_reader_works(pair):
    pair.server.worker.register("batches", Source(lambda _: bytes(6 * MiB)))
    async with pair.client.stream("batches") as batches:
        for count in 1, 2:
            await until(lambda: pair.client.statistics().bytes_received == count * 6 * MiB)  # noqa: B023
            await anext(batches)


@pytest.mark.parametrize("size", [8, 300 * KiB])
async def test_a_cancelled_anext_loses_no_item(pair, size):
    count, rng = 2000 if size == 8 else 200, random.Random(0)

    async def uneven():
        for number in range(count):
            yield np.full(size // 8, number)
            if number % 3 == 0:
                await asyncio.sleep(0)

    pair.server.worker.register("uneven", uneven)
    found = []
    async with pair.client.stream("uneven") as items:
        while len(found) < count:
            task = asyncio.ensure_future(anext(items))
            await turns(rng.randrange(4))
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                found.append((await task)[-1])
            anext(items)  # dropped without an await
        assert await collect(items) == []
    assert found == list(range(count))


async def test_a_pending_anext_keeps_its_stream_open(pair):
    pair.server.worker.register("count", source := Source())
    assert await anext(pair.client.stream("count")) == 0
    await until(lambda: source.closed == 1)


async def test_several_tasks_may_share_a_stream(pair):
    pair.server.worker.register("count", Source())
    items = pair.client.stream("count", 3000)
    shares = await asyncio.gather(*(collect(items) for _ in range(5)))
    assert sorted(itertools.chain(*shares)) == list(range(3000))


async def test_leaving_cancels_a_generator_that_waits(pair):
    cancelled = asyncio.Event()

    async def wait_after_one():
        yield 1
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        cancelled.set()
        while True:
            yield "it ignores the cancellation"

    pair.server.worker.register("wait", wait_after_one)
    async with pair.client.stream("wait") as items:
        assert await anext(items) == 1
    await cancelled.wait()
    assert await collect(items) == []
    await until_nothing_is_left(pair)


async def test_a_generator_that_never_awaits_does_not_starve_other_tasks(pair):
    pair.server.worker.register("count", Source().plain)
    reading = asyncio.create_task(collect(pair.client.stream("count")))
    await asyncio.sleep(0.01)
    reading.cancel()
    await asyncio.wait([reading])
    del reading
    gc.collect()
    await until_nothing_is_left(pair)


async def test_concurrency_counts_a_stream_until_its_end(pair):
    source = Source()
    pair.server.worker.register("count", source, concurrency=2)
    streams = [pair.client.stream("count") for _ in range(4)]
    assert await until_steady(pair, lambda: source.started) == 2
    await streams[2].aclose()
    await streams[0].aclose()
    assert await anext(streams[3]) == 0
    assert source.started == 3
    del streams
    await until_nothing_is_left(pair)


async def test_a_stream_may_start_before_the_handshake(transport):
    options = {"shared_memory": transport == "shm"}
    async with aiocomm.Worker(**options) as server, aiocomm.Worker(**options) as client:
        server.register("count", Source())
        endpoint = client.endpoint(await server.listen())
        endpoint.stream("count")
        assert await collect(endpoint.stream("count", 500)) == list(range(500))


async def test_another_thread_may_read_a_stream(transport):
    def read():
        items = pair.client.stream("count")
        return [anext(items).result(60) for _ in range(100)]

    async with endpoint_pair(transport, thread_mode="multi") as pair:
        pair.server.worker.register("count", source := Source())
        assert await asyncio.to_thread(read) == list(range(100))
        await until(lambda: source.closed == 1)


@pytest.mark.sampled("uvloop-shm", "asyncio-tcp", "shm-uvloop", "tcp-asyncio")
async def test_streams_dropped_at_random_points_leave_nothing_behind(pair):
    client, rng = pair.client, random.Random(1)
    payloads = [b"", bytes(100), bytes(20 * KiB), bytes(200 * KiB)]
    source = Source(lambda number: payloads[rng.choice([0, 1, 1, 1, 1, 2]) + (number == 5)])

    async def awaits_first(count):
        await asyncio.sleep(0)
        return source(count)

    async def echo(items):
        async for item in items:
            yield item

    handlers = {"async": source, "plain": source.plain, "awaits": awaits_first, "echo": echo}
    for name, handler in handlers.items():
        pair.server.worker.register(name, handler, concurrency=8)

    async def drop_some(times):
        for _ in range(times):
            name, count = rng.choice(list(handlers)), rng.choice([2, 8, None])
            items = client.stream(name, source(count) if name == "echo" else count)
            for _ in range(rng.randrange(7)):
                await anext(items, None)
            await turns(rng.randrange(3))
            if rng.random() < 0.3:
                anext(items)
            if rng.random() < 0.5:
                await items.aclose()

    async def run_ahead():
        probe = Source()
        pair.server.worker.register(f"probe {id(probe)}", probe)
        async with client.stream(f"probe {id(probe)}"):
            return await until_steady(pair, lambda: probe.yielded)

    first_window = await run_ahead()
    await asyncio.gather(*(drop_some(500) for _ in range(20)))
    await until_nothing_is_left(pair)
    assert source.started == source.closed > 5000
    assert await run_ahead() == first_window
    await until_nothing_is_left(pair)
    assert client.worker.statistics().committed_bytes <= 4 * MiB
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each).__name__ in ("Inlet", "Spout")]
