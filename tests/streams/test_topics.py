import asyncio
import contextlib
import dataclasses
import random

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.engine.helpers import KiB, MiB, assert_same, pattern, round_trips
from tests.streams.helpers import collect, until_nothing_is_left, until_steady
from tests.support import peer_process, turns, until

TIGHT = {"max_unread_messages": 16, "max_unread_bytes": "4KiB"}


@contextlib.asynccontextmanager
async def subscriptions(endpoint, *modes):
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(endpoint.subscribe("t", mode)) for mode in modes]


class Counting:
    """Publishes arrays of 0, 1, 2 and so on from one buffer, and then closes the topic."""

    def __init__(self, topic, count, size=8):
        self.published = 0
        self.task = asyncio.create_task(self.run(topic, count, np.zeros(size // 8, np.int64)))

    async def run(self, topic, count, buffer):
        for number in range(count):
            buffer[:] = number
            await topic.publish(buffer)
            self.published += 1
        buffer[:] = -1
        topic.close()


async def numbers_in(arrays):
    found = [(array.min(), array.max()) async for array in arrays]
    assert all(low == high for low, high in found)
    return [low for low, _ in found]


@pytest.mark.parametrize("options", [{}, TIGHT], ids=["default", "tight"])
async def test_every_subscriber_gets_every_later_item(transport, options):
    items = [None, b"", np.zeros(0), {"a": {1}}, np.eye(3)[::2], pattern(MiB), pattern(9 * MiB)] * 2
    async with endpoint_pair(transport, **options) as pair:
        topic = pair.server.worker.topic("t")
        await topic.publish("before")
        async with subscriptions(pair.client, "wait", " WAIT ", "wait") as updates:
            assert topic.subscribers == 3
            readers = asyncio.gather(*map(collect, updates))
            requests = [topic.publish(item) for item in items]
            topic.close()
            await asyncio.gather(*requests)
            assert_same(await readers, [items] * 3)
            assert [each.skipped for each in updates] == [0] * 3
        await until_nothing_is_left(pair)
        assert topic.subscribers == 0


@pytest.mark.parametrize("size", [8, 10 * MiB])
@pytest.mark.parametrize("mode", ["wait", "skip"])
async def test_a_new_subscriber_first_gets_the_retained_item(pair, mode, size):
    topic, buffer = pair.server.worker.topic("t", retain=True), np.zeros(size // 8)
    async with pair.client.subscribe("t", "skip"):
        for number in 1, 2:
            buffer[:] = number
            await topic.publish(buffer)
    buffer[:] = 3
    async with pair.client.subscribe("t", mode) as updates:
        assert (await anext(updates) == 2).all()
        await topic.publish(buffer)
        topic.close()
        assert await numbers_in(updates) == [3]


@pytest.mark.parametrize("size", [KiB, 2 * MiB, 70 * MiB])
async def test_an_item_is_encoded_once_and_no_subscriber_sees_anothers_changes(pair, size):
    @dataclasses.dataclass
    class Weights:
        values: np.ndarray

    encoded = []
    aiocomm.register_type(
        Weights, lambda weights: encoded.append(1) or weights.values, Weights, name="tests.Weights"
    )
    topic, shared = pair.server.worker.topic("t"), aiocomm.zeros(size, np.uint8)
    async with subscriptions(pair.client, "wait", "skip", "wait") as updates:
        await topic.publish(Weights(shared))
        shared[:] = 1
        for each in updates:
            values = (await anext(each)).values
            assert not values.any()
            values[:] = 2
        await topic.publish(aiocomm.by_reference(shared))
        for each in updates:
            values = await anext(each)
            assert (values == 1).all()
            values[:] = 2
    assert len(encoded) == 1 and (shared == 1).all()


@pytest.mark.parametrize(("size", "count"), [(8, 20_000), (64 * KiB, 1500), (20 * MiB, 6)])
async def test_a_waiting_subscriber_holds_the_publisher_back_and_loses_nothing(pair, size, count):
    topic = pair.server.worker.topic("t")
    async with subscriptions(pair.client, "wait", "wait") as (slow, fast):
        reading = asyncio.create_task(numbers_in(fast))
        counting = Counting(topic, count, size)
        await until(lambda: counting.published)
        assert await until_steady(pair, lambda: counting.published) < count
        assert pair.client.statistics().unread_bytes <= 32 * MiB
        assert await numbers_in(slow) == await reading == list(range(count))
    await counting.task


@pytest.mark.parametrize("options", [{}, TIGHT], ids=["default", "tight"])
@pytest.mark.parametrize(
    ("size", "count"), [(8, 20_000), (64 * KiB, 1500), (3 * MiB, 30), (40 * MiB, 5)]
)
async def test_a_skipping_subscriber_holds_nobody_back_and_keeps_the_newest(
    transport, options, size, count
):
    async with endpoint_pair(transport, **options) as pair:
        topic = pair.server.worker.topic("t")
        async with pair.client.subscribe("t", when_slow="skip") as updates:
            await Counting(topic, count, size).task
            await until_steady(pair, lambda: updates.skipped)
            assert pair.client.statistics().unread_bytes <= 8 * MiB
            kept = await numbers_in(updates)
            assert 1 <= len(kept) <= 1 + min(128, 4 * MiB // size)
            assert kept == list(range(updates.skipped, count))
        await until_nothing_is_left(pair)


@pytest.mark.parametrize("size", [8, 100 * KiB, 2 * MiB])
async def test_an_uneven_reader_can_account_for_every_item(pair, size):
    topic, rng = pair.server.worker.topic("t"), random.Random(size)
    count = min(30_000, 400 * MiB // size)
    async with pair.client.subscribe("t", "skip") as updates:
        counting, found = Counting(topic, count, size), []
        async for array in updates:
            assert array[0] == array[-1] <= len(found) + updates.skipped
            found.append(array[0])
            await turns(rng.choice([0, 0, 0, 5]))
        await counting.task
    assert found == sorted(set(found)) and found[-1] == count - 1
    assert len(found) + updates.skipped == count


BLOCKED_SUBSCRIBER = """
    async with aiocomm.Worker(shared_memory=SHM) as worker:
        publisher = await worker.connect(ADDRESS)
        async with publisher.subscribe("t", MODE) as updates:
            print("subscribed")
            input()
            found = [(int(array.min()), int(array.max())) async for array in updates]
            are_whole = all(low == high for low, high in found)
            print(are_whole, found[-1][0], len(found) + updates.skipped)
"""


@contextlib.asynccontextmanager
async def blocked_subscriber(transport, mode):
    async with aiocomm.Worker() as worker:
        topic, address = worker.topic("t"), str(await worker.listen())
        constants = {"SHM": transport == "shm", "ADDRESS": address, "MODE": mode}
        async with peer_process(BLOCKED_SUBSCRIBER, **constants) as subscriber:
            assert await subscriber.line() == "subscribed"
            yield topic, subscriber


@pytest.mark.asyncio(loop_factories=["uvloop"])
@pytest.mark.parametrize(("size", "count"), [(8, 20_000), (MiB, 100), (30 * MiB, 5)])
async def test_a_skipping_subscriber_may_block_its_loop(transport, size, count):
    async with blocked_subscriber(transport, "skip") as (topic, subscriber):
        await Counting(topic, count, size).task
        subscriber.tell()
        assert await subscriber.line() == f"True {count - 1} {count}"


@pytest.mark.asyncio(loop_factories=["uvloop"])
@pytest.mark.parametrize("mode", ["wait", "skip"])
async def test_an_item_that_is_copied_on_its_way_arrives_as_it_was_published(transport, mode):
    async with blocked_subscriber(transport, mode) as (topic, subscriber):
        subscriber.tell()
        buffer, rng, published = np.zeros(3 * MiB, np.int64), random.Random(0), 0
        while published < 25:
            buffer[:] = published
            request = topic.publish(buffer)
            await asyncio.sleep(rng.random() * 0.005)
            published += not request.cancel()
            request.release()
        buffer[:] = -1
        topic.close()
        assert await subscriber.line() == "True 24 25"


@pytest.mark.asyncio(loop_factories=["uvloop"])
@pytest.mark.parametrize("size", [8, MiB])
async def test_a_dead_subscriber_holds_nobody_back(transport, size):
    async with blocked_subscriber(transport, "wait") as (topic, subscriber):
        counting = Counting(topic, 5000 if size == 8 else 100, size)
        # On a fabric, even the first large item waits for the subscriber to read it.
        await until(lambda: counting.published or transport == "ofi")
        await asyncio.sleep(0.05)
        assert not counting.task.done()
        subscriber.kill()
        await counting.task
        assert topic.subscribers == 0


async def test_a_cancelled_item_goes_to_every_subscriber_or_to_none(pair):
    topic, published = pair.server.worker.topic("t"), 0
    async with subscriptions(pair.client, "wait", "wait") as updates:
        while (request := topic.publish(published)).done():
            published += 1
            await request
        later = topic.publish(published)
        assert request.cancel()
        topic.close()
        assert await asyncio.gather(*map(collect, updates)) == [list(range(published + 1))] * 2
        await later


async def test_leaving_or_dropping_ends_a_subscription(pair):
    topic = pair.server.worker.topic("t", retain=True)
    await topic.publish(1)
    async for item in pair.client.subscribe("t"):
        assert (item, topic.subscribers) == (1, 1)
        break
    await until(lambda: topic.subscribers == 0)
    for delay in range(8):
        entering = asyncio.ensure_future((updates := pair.client.subscribe("t")).__aenter__())
        await turns(1 + delay)
        if not entering.cancel():
            await updates.aclose()
        await round_trips(pair)
        await until(lambda: topic.subscribers == 0)
    await until_nothing_is_left(pair)


async def test_a_subscriber_with_a_lower_limit_fails_alone():
    async with (
        aiocomm.Worker(max_message_bytes="1MiB") as publisher,
        aiocomm.Worker(max_message_bytes="4KiB") as narrow,
    ):
        topic, address = publisher.topic("t"), await publisher.listen()
        async with (
            (await narrow.connect(address)).subscribe("t") as refusing,
            (await publisher.connect(address)).subscribe("t") as taking,
        ):
            with pytest.raises(aiocomm.LimitError):
                topic.publish(bytes(2 * MiB))
            await topic.publish(bytes(8 * KiB))
            assert await anext(taking) == bytes(8 * KiB)
            with pytest.raises(aiocomm.RemoteError, match="max_message_bytes"):
                await anext(refusing)


async def test_mistakes_are_named(pair):
    worker = pair.server.worker
    worker.register("t", print)
    with pytest.raises(aiocomm.RemoteError, match="no topic is open as 't'"):
        async with pair.client.subscribe("t"):
            pass
    topic = worker.topic("t")
    for error, phrase, mistake in [
        (ValueError, "already", lambda: worker.topic("t")),
        (TypeError, "str", lambda: worker.topic(b"t")),
        (ValueError, '"wait" or "skip"', lambda: pair.client.subscribe("t", "drop")),
        (TypeError, r"data\[0\]", lambda: topic.publish([object()])),
        (aiocomm.StateError, "closed", lambda: topic.close() or topic.publish(1)),
    ]:
        with pytest.raises(error, match=phrase):
            mistake()
    topic.close()
    assert worker.topic("t") is not topic
