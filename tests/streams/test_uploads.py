"""Calls and streams that have an async iterable among their arguments."""

import asyncio

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.engine.helpers import MiB, assert_same, pattern
from tests.streams.helpers import Source, collect, until_nothing_is_left, until_steady
from tests.support import until


async def add_up(start, numbers, end=0):
    return start + sum([number async for number in numbers]) + end


async def double(numbers):
    async for number in numbers:
        yield 2 * number


@pytest.mark.parametrize("count", [0, 1, 20_000])
async def test_an_argument_may_be_an_async_iterable(pair, count):
    source, total = Source(), 3 + sum(range(count))
    pair.server.worker.register("add", add_up)
    assert await pair.client.call("add", 1, source(count), 2) == total
    assert await pair.client.call("add", 1, end=2, numbers=source(count)) == total
    assert source.closed == 2
    await until_nothing_is_left(pair)


async def test_large_items_arrive_whole(pair):
    chunks = [pattern(size, size) for size in (70 * MiB, 0, 3 * MiB, 5)]
    kept = []

    async def keep(items):
        kept.extend(await collect(items))

    pair.server.worker.register("keep", keep)
    await pair.client.call("keep", Source(chunks.__getitem__)(4))
    assert_same(kept, chunks)


async def test_a_stream_may_answer_each_item_before_the_next_is_made(pair):
    answered = asyncio.Queue()

    async def numbers():
        number = 1
        while number < 1000:
            yield number
            number = await answered.get()

    pair.server.worker.register("double", double)
    async for number in pair.client.stream("double", numbers()):
        answered.put_nowait(number)
    assert number == 1024


async def test_one_stream_may_feed_another_call(pair):
    pair.server.worker.register("count", Source())
    pair.server.worker.register("double", double)
    pair.server.worker.register("add", add_up)
    doubled = pair.client.stream("double", pair.client.stream("count", 3000))
    assert await pair.client.call("add", 0, doubled) == 2 * sum(range(3000))


async def test_a_slow_handler_pauses_the_iterable_and_a_result_closes_it(pair):
    source, proceed, kept = Source(), asyncio.Event(), []

    async def first(numbers):
        kept.append(numbers)
        await proceed.wait()
        return await anext(numbers)

    pair.server.worker.register("first", first)
    call = pair.client.call("first", source())
    assert 0 < await until_steady(pair, lambda: source.yielded) <= 4096
    proceed.set()
    assert await call == 0
    assert source.closed == 1
    with pytest.raises(aiocomm.StateError, match="has ended"):
        await anext(kept[0])
    await until_nothing_is_left(pair)


@pytest.mark.parametrize("how", ["call", "stream"])
@pytest.mark.parametrize("error", [KeyError, TypeError, aiocomm.StateError])
async def test_a_failed_iterable_never_looks_whole_to_the_handler(pair, how, error):
    endings = []

    async def handler(numbers):
        try:
            await collect(numbers)
            endings.append("whole")
        except asyncio.CancelledError:
            endings.append("cancelled")
            raise

    async def numbers():
        yield 1
        await asyncio.sleep(0.01)
        if error is TypeError:
            yield object()
        raise KeyError("lost") if error is KeyError else asyncio.CancelledError()

    pair.server.worker.register("handler", handler)
    started = getattr(pair.client, how)("handler", numbers())
    with pytest.raises(error) as caught:
        await (started if how == "call" else anext(started))
    assert not isinstance(caught.value, aiocomm.RemoteError)
    await until_nothing_is_left(pair)
    assert endings == ["cancelled"]


async def test_cancelling_the_call_closes_the_iterable_and_the_handler(pair):
    source = Source(lambda _: np.zeros(MiB))
    pair.server.worker.register("wait", lambda _: asyncio.Future())
    call = pair.client.call("wait", source())
    await until(lambda: source.yielded)
    assert call.cancel()
    await until_nothing_is_left(pair)
    assert source.closed == 1


async def test_an_iterable_is_not_read_for_a_handler_that_does_not_start(pair):
    source = Source()
    with pytest.raises(aiocomm.RemoteError, match="LookupError"):
        await pair.client.call("missing", source())
    with pytest.raises(TypeError, match="only one"):
        pair.client.call("missing", source(), other=source())
    with pytest.raises(TypeError, match=r"args\[0\]\[0\].*of its own"):
        pair.client.call("missing", [source()])
    with pytest.raises(TypeError, match=r"args\[1\]"):
        pair.client.call("missing", source(), object())
    assert source.started == 0
    await until_nothing_is_left(pair)


async def test_data_that_is_also_an_async_iterable_is_sent_as_data(pair):
    class Rows(list):
        def __aiter__(self):
            raise NotImplementedError

    pair.server.worker.register("echo", lambda x: x)
    assert await pair.client.call("echo", Rows([1])) == [1]


async def test_calls_that_hold_all_the_credit_do_not_stop_those_that_run(transport):
    async with endpoint_pair(transport, max_unread_messages=16, max_unread_bytes="4KiB") as pair:
        pair.server.worker.register("add", add_up, concurrency=2)
        calls = [pair.client.call("add", 0, Source()(50)) for _ in range(100)]
        assert await asyncio.gather(*calls) == [sum(range(50))] * 100
