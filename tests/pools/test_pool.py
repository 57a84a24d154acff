"""A pool's calls, streams, maps and broadcasts, while its processes live."""

import asyncio
import itertools
import os
import random
import threading
import traceback

import numpy as np
import pytest

import aiocomm
from tests.pools.helpers import fail, is_alive, log_run, runs_in, same, warm_up
from tests.support import certificates, turns, until


class Counter:
    def __init__(self, start):
        self.value = start
        self.events = []

    def add(self, amount=1):
        self.value += amount
        return self.value

    def history(self):
        return self.events

    def count(self):
        try:
            yield from itertools.count()
        finally:
            self.events.append("closed")

    async def count_slowly(self):
        try:
            yield 0
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            self.events.append("closed")

    async def hang(self, marker):
        try:
            marker.touch()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise


async def collect(items):
    return [item async for item in items]


async def test_every_kind_of_target_runs_on_every_transport(transport):
    async def later(value):
        await asyncio.sleep(0)
        return value

    async def make(start):
        return Counter(start)

    big = np.arange(3_000_000)
    async with aiocomm.Pool(1, make, args=[10], shared_memory=transport == "shm") as pool:
        assert await pool.call(os.getpid) == pool.pids[0] != os.getpid()
        assert await pool.call(lambda target, self: target - self, target=5, self=2) == 3
        assert await asyncio.create_task(pool.call(later, 4)) == 4
        assert [await pool.call("add"), await pool.call("add", amount=5)] == [11, 16]
        assert await pool.call(lambda: asyncio.run(later(7))) == 7
        assert await pool.call("x".join, ["a", "b"]) == "axb"
        assert (await pool.call(np.negative, big) == -big).all()
        pids = pool.pids
    assert not any(map(is_alive, pids)) and pool.pids == []


async def test_a_pool_works_over_tls(tmp_path):
    async with aiocomm.Pool(1, tls=certificates(tmp_path)(), shared_memory=False) as pool:
        assert await collect(pool.stream(lambda: iter("ab"))) == ["a", "b"]


async def test_mistakes_are_refused_and_the_pool_goes_on():
    for keywords in {"size": 0}, {"size": 10**9}, {"concurrency": 0}, {"sipn": 0}:
        with pytest.raises(aiocomm.ConfigError):
            aiocomm.Pool(**keywords)
    for keywords in {"size": 1.5}, {"setup": 1}, {"setup": same, "args": "a"}, {"args": [1]}:
        with pytest.raises(TypeError):
            aiocomm.Pool(**keywords)
    pool = aiocomm.Pool(1, max_message_bytes="1MiB")
    with pytest.raises(aiocomm.StateError, match="not started"):
        pool.call(same, 1)
    async with pool:
        for arguments in [5], ["name"], [same, threading.Lock()], [same, pool]:
            with pytest.raises(TypeError):
                pool.call(*arguments)
        with pytest.raises(TypeError, match="not iterable"):
            pool.map(same, 5)
        with pytest.raises(TypeError, match="pickle"):
            await pool.call(threading.Lock)
        with pytest.raises(TypeError, match="use stream"):
            await pool.call(lambda: (n for n in [1]))
        with pytest.raises(TypeError, match="use call"):
            await collect(pool.stream(same, [1]))
        with pytest.raises(aiocomm.LimitError):
            await pool.call(len, bytes(2 << 20))
        with pytest.raises(aiocomm.LimitError):
            await pool.call(bytes, 2 << 20)
        with pytest.raises(aiocomm.AiocommError, match="max_message_bytes"):
            await collect(pool.stream(map, bytes, [1, 2 << 20]))
        assert await pool.call(os.getpid) == pool.pids[0]
    with pytest.raises(aiocomm.StateError, match="closed"):
        pool.call(same, 1)


async def test_an_exception_keeps_its_type_and_traceback():
    async with aiocomm.Pool(1) as pool:
        with pytest.raises(KeyError) as caught:
            await pool.call(fail, KeyError("k"))
        text = "".join(traceback.format_exception(caught.value))
        assert caught.value.args == ("k",) and "in fail\n    raise error" in text
        assert "runner.py" not in text
        for error in StopIteration(1), asyncio.CancelledError():
            with pytest.raises(aiocomm.RemoteError, match=type(error).__name__):
                await pool.call(fail, error)


@pytest.mark.parametrize("payload", [0, np.zeros(100_000)], ids=["small", "large"])
async def test_work_never_waits_behind_a_long_call(gate, payload):
    async with aiocomm.Pool(2) as pool:
        await warm_up(pool)
        before = [pool.call(same, payload) for _ in range(50)]
        long = pool.call(gate, "long")
        after = [pool.call(same, payload) for _ in range(200)]
        await asyncio.gather(*before, *after)
        assert not long.done()
        gate.open()
        assert await long == "long"


async def test_a_call_behind_a_long_one_moves_although_no_process_is_idle(gate):
    async def keep_busy():
        while True:
            await asyncio.gather(*[pool.call(same, 0) for _ in range(100)])

    async with aiocomm.Pool(2) as pool:
        await warm_up(pool)
        load = [asyncio.create_task(keep_busy()) for _ in range(20)]
        await turns()
        long = pool.call(gate)
        await asyncio.gather(*[pool.call(same, 0) for _ in range(1000)])
        gate.open()
        await long
        for task in load:
            task.cancel()
        await asyncio.wait(load)


async def test_a_cancelled_call_that_had_not_started_never_runs(gate, tmp_path):
    async with aiocomm.Pool(1) as pool:
        await warm_up(pool)
        long = pool.call(gate)
        calls = [pool.call(log_run, tmp_path / "runs", number) for number in range(400)]
        assert all(call.cancel() for call in calls[::2])
        gate.open()
        await asyncio.gather(long, *calls[1::2])
    assert runs_in(tmp_path / "runs") == [str(number) for number in range(1, 400, 2)]


async def test_a_process_stays_busy_until_its_cancelled_call_has_ended(gate):
    async with aiocomm.Pool(2) as pool:
        call = pool.call(gate)
        [busy] = await gate.reached()
        call.cancel()
        assert busy not in await asyncio.gather(*[pool.call(os.getpid) for _ in range(20)])
    assert not is_alive(busy)


async def test_cancelling_reaches_an_async_target(tmp_path):
    async with aiocomm.Pool(1, Counter, args=[0]) as pool:
        task = asyncio.create_task(pool.call("hang", tmp_path / "started"))
        await until((tmp_path / "started").exists)
        task.cancel()
        assert await pool.call("history") == ["cancelled"]


async def test_concurrency_bounds_the_calls_in_a_process():
    class Gauge:
        now = most = 0

        async def work(self):
            self.now += 1
            self.most = max(self.most, self.now)
            while self.most < 3:
                await asyncio.sleep(0)
            await asyncio.sleep(0)
            self.now -= 1
            return self.most

    async with aiocomm.Pool(1, Gauge, concurrency=3) as pool:
        assert set(await asyncio.gather(*[pool.call("work") for _ in range(300)])) == {3}


async def test_arguments_are_copied_at_the_call(gate):
    async with aiocomm.Pool(1) as pool:
        long, calls = pool.call(gate), []
        data = {"small": np.zeros(4), "large": np.zeros(500_000), "list": [0]}
        for number in range(5):
            for part in data.values():
                part[-1] = number
            calls.append(pool.call(lambda data: {part[-1] for part in data.values()}, data))
            calls.append(pool.call(lambda array: {array[-1]}, data["large"]))
        gate.open()
        await long
        assert await asyncio.gather(*calls) == [{number // 2} for number in range(10)]


async def test_a_stream_gives_its_items_and_then_its_error(transport):
    def items():
        yield from (np.full(size, size) for size in (1, 100_000, 2))
        raise ValueError("no more")

    async with aiocomm.Pool(1, shared_memory=transport == "shm") as pool:
        sizes = []
        with pytest.raises(ValueError, match="no more"):
            async for item in pool.stream(items):
                sizes.append(item[-1])
        assert sizes == [1, 100_000, 2]
        assert await collect(pool.stream(iter, range(5000))) == list(range(5000))


@pytest.mark.parametrize("target", ["count", "count_slowly"])
async def test_leaving_or_dropping_a_stream_closes_its_generator(target):
    async with aiocomm.Pool(1, Counter, args=[0]) as pool:
        async with pool.stream(target) as items:
            assert await anext(items) == 0
        assert await collect(items) == []
        async for _ in pool.stream(target):
            break
        assert await pool.call("history") == ["closed"] * 2


async def test_streams_that_are_dropped_at_any_point_free_their_process():
    draw = random.Random(1)
    async with aiocomm.Pool(2, Counter, args=[0], concurrency=2) as pool:
        for _ in range(300):
            items = pool.stream(draw.choice(["count", "count_slowly"]))
            reading = asyncio.create_task(collect(items))
            await turns(draw.randrange(30))
            reading.cancel()
            await items.aclose()
            await asyncio.wait([reading])
        await until(lambda: not any(pool._supervisor.calls()))


async def test_an_argument_may_be_an_async_iterable():
    async def chunks(error=None):
        try:
            for number in range(100):
                yield np.full(10_000, number)
            if error:
                raise error
        finally:
            closed.append(True)

    async def add_up(arrays):
        return sum([array[0] async for array in arrays])

    async def doubled(arrays):
        async for array in arrays:
            yield 2 * array[0]

    closed = []
    async with aiocomm.Pool(1) as pool:
        assert await pool.call(add_up, chunks()) == 4950
        assert sum(await collect(pool.stream(doubled, arrays=chunks()))) == 9900
        with pytest.raises(OSError, match="disk"):
            await pool.call(add_up, chunks(OSError("disk")))
        with pytest.raises(OSError, match="disk"):
            await collect(pool.stream(doubled, chunks(OSError("disk"))))
        assert (await pool.call(anext, chunks()))[0] == 0
        await until(lambda: len(closed) == 5)


async def test_broadcast_reaches_each_process_once(gate):
    async with aiocomm.Pool(3, Counter, args=[0]) as pool:
        assert await pool.broadcast(os.getpid) == pool.pids
        long = pool.call(gate)
        await gate.reached()
        adding = pool.broadcast("add", 2)
        gate.open()
        assert await adding == [2, 2, 2] and await long is None
        with pytest.raises(ZeroDivisionError):
            await pool.broadcast(divmod, 1, 0)
        pool.broadcast(same, 1).cancel()
        assert await pool.broadcast("add") == [3, 3, 3]


async def test_map_keeps_order_and_draws_only_as_needed():
    def numbers():
        for number in itertools.count():
            drawn.append(number)
            yield number

    drawn = []
    async with aiocomm.Pool(2) as pool:
        async with pool.map(lambda number: -number, numbers()) as results:
            await turns()
            assert len(drawn) == 4
            for number in range(3000):
                assert await anext(results) == -number
                assert len(drawn) <= number + 1 + 64
        count = len(drawn)
        assert await collect(pool.map(same, [])) == [] and len(drawn) == count


async def test_map_goes_on_past_a_slow_item_and_loses_nothing_when_cancelled(gate, tmp_path):
    def work(number):
        return gate(0) if number == 0 else log_run(tmp_path / "runs", number)

    async with aiocomm.Pool(2) as pool:
        results = pool.map(work, range(40))
        first = asyncio.create_task(anext(results))
        await until(lambda: len(runs_in(tmp_path / "runs")) == 39)
        first.cancel()
        gate.open()
        await asyncio.wait([first])
        assert await collect(results) == list(range(40))


async def test_map_raises_an_error_in_its_place():
    def broken():
        yield from (1, 2)
        raise OSError("disk")

    async with aiocomm.Pool(2) as pool:
        for items, kind in (broken(), OSError), ([1, 2, 0, 4], ZeroDivisionError):
            results = pool.map(lambda number: 2 // number, items)
            assert [await anext(results), await anext(results)] == [2, 1]
            with pytest.raises(kind):
                await anext(results)
            assert await collect(results) == []


async def test_map_gives_a_result_while_its_async_iterable_waits():
    async def questions():
        while (number := await queue.get()) < 5:
            yield number

    queue = asyncio.Queue()
    queue.put_nowait(0)
    async with aiocomm.Pool(1) as pool:
        async for answer in pool.map(lambda number: number + 1, questions()):
            queue.put_nowait(answer)
    assert answer == 5


async def test_closing_lets_calls_finish_and_ends_streams(gate):
    async with aiocomm.Pool(2) as pool:
        calls = [pool.call(gate, number) for number in range(4)]
        items = pool.stream(itertools.count)
        closing = asyncio.create_task(pool.close())
        with pytest.raises(aiocomm.EndpointClosedError):
            await collect(items)
        gate.open()
        await closing
        assert await asyncio.gather(*calls) == [0, 1, 2, 3]


async def test_a_map_that_outlives_its_pool_gives_what_it_had_and_then_raises():
    async with aiocomm.Pool(1) as pool:
        results = pool.map(same, range(100))
        await turns()
    assert [await anext(results), await anext(results)] == [0, 1]
    with pytest.raises(aiocomm.EndpointClosedError):
        await anext(results)


async def test_closing_gives_up_on_a_call_after_close_timeout(gate):
    async with aiocomm.Pool(1, close_timeout=0.05) as pool:
        calls = [pool.call(gate), pool.call(gate)]
        [pid] = await gate.reached()
    for call in calls:
        with pytest.raises(aiocomm.EndpointClosedError):
            await call
    assert not is_alive(pid)


async def test_another_thread_may_call_in_multi_mode():
    async with aiocomm.Pool(1, thread_mode="multi") as pool:
        assert await asyncio.to_thread(lambda: pool.call(abs, -3).result(30)) == 3
