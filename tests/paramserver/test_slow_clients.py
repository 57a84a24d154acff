"""What the server holds for clients that are slow, stuck or cancelled."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

from aiocomm._fast import survey_call_transfers
from aiocomm.paramserver import (
    SGD,
    ParameterClient,
    ParameterServer,
    Zeros,
    access,
    room,
    service,
    stalls,
)
from aiocomm.testing import FaultProxy
from tests.paramserver.helpers import initialize
from tests.support import turns, until

SHAPE = (3 << 10, 1 << 10)  # 12 MiB, which is more than a client's first credit
ONES = np.ones(SHAPE, "f4")


class Job:
    def __init__(self, stack, server, ps):
        self.stack, self.server, self.ps = stack, server, ps

    def transfers(self):
        return sum(len(survey_call_transfers(each)) for each in self.server._worker._endpoints)

    def handler(self, name):
        return self.server._worker.statistics().handlers[service.PREFIX + name]

    async def client(self):
        proxy = await self.stack.enter_async_context(FaultProxy(self.server.address))
        client = ParameterClient([proxy.address], shared_memory=False)
        await self.stack.enter_async_context(client)
        self.stack.callback(proxy.resume)
        await client.send_grad("b", np.zeros(1, "f4"))
        return proxy, client

    async def started(self, name, call):
        def heard():
            return self.handler(name).running + self.handler(name).waiting

        before, task = heard(), asyncio.create_task(call)
        while heard() == before and not task.done():
            await asyncio.sleep(0)
        return task

    async def still_waiting(self, name, call):
        task = await self.started(name, call)
        assert not (await asyncio.wait([task], timeout=0.1))[0]
        return task

    async def stuck(self, name, call):
        """Start a call, and stall its client once the server has heard of it."""
        proxy, client = await self.client()
        proxy.delay(0.05)
        proxy.split("16KiB")
        task = await self.started(name, call(client))
        proxy.stall()
        proxy.delay(0)
        proxy.split(None)
        return proxy, task

    def stuck_reader(self, rows=None):
        return self.stuck("pull", lambda client: client.get_param("w", rows))

    def stuck_writer(self):
        return self.stuck("push", lambda client: client.send_grad("w", ONES))


@contextlib.asynccontextmanager
async def counting_job(**options):
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(ParameterServer())
        ps = await stack.enter_async_context(ParameterClient([server.address], **options))
        first = {"w": Zeros(SHAPE), "b": Zeros(1), "other": Zeros(1 << 16)}
        await initialize(ps, SGD(lr=1, maximize=True), first)
        yield Job(stack, server, ps)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(service, "ALLOWANCE_BYTES", 1 << 20)
    monkeypatch.setattr(stalls, "STALL_SECONDS", 1000)


def level(values):
    assert values.min() == values.max()
    return values.max()


async def test_readers_share_a_version_and_only_one_old_version_is_kept():
    async with counting_job() as job:
        early = [await job.stuck_reader() for _ in range(3)]
        for count in (1, 2):
            await job.ps.send_grad("w", ONES)
            assert level(await job.ps.get_param("w")) == count
        proxy, late = await job.stuck_reader()
        third = await job.still_waiting("push", job.ps.send_grad("w", ONES))
        assert level(await job.ps.get_param("w")) == 2
        for each, reading in early:
            each.resume()
            assert level(await reading) == 0
        await third
        proxy.resume()
        assert level(await late) == 2
        assert level(await job.ps.get_param("w")) == 3


@pytest.mark.parametrize("has_room", [True, False])
async def test_an_update_of_rows_copies_a_table_only_if_there_is_room(monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr(access, "LEAST_ROOM_FOR_OLD_TABLES", 1 << 20)
    async with counting_job() as job:
        proxy, reading = await job.stuck_reader()
        update = job.ps.send_grad("w", ONES[:1], [SHAPE[0] - 1])
        if has_room:
            await update
        else:
            update = await job.still_waiting("push", update)
        whole = asyncio.create_task(job.ps.get_param("w"))
        assert level(await job.ps.get_param("w", [0])) == 0
        assert level(await job.ps.get_param("other")) == 0
        proxy.resume()
        assert level(await reading) == 0
        assert level((await whole)[-1]) == 1, "a later reader must not overtake the update"
        if not has_room:
            await update


async def test_large_copies_wait_for_room_and_small_ones_pass(monkeypatch):
    monkeypatch.setattr(access, "LEAST_ROOM_FOR_LARGE_REPLIES", 1 << 20)
    every_row = np.arange(SHAPE[0])
    async with counting_job() as job:
        proxy, reading = await job.stuck_reader(every_row)
        second = await job.still_waiting("pull", job.ps.get_param("w", every_row))
        await job.ps.send_grad("w", ONES)
        assert level(await job.ps.get_param("w", [7])) == 1
        proxy.resume()
        assert (level(await reading), level(await second)) == (0, 1)


async def test_repeated_rows_are_fetched_once_and_a_reply_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(access, "LEAST_ROOM_FOR_LARGE_REPLIES", 1 << 20)
    monkeypatch.setattr(room, "free_memory", lambda: 16 << 20)
    rows = np.arange(6000).reshape(2, -1) % 3
    async with counting_job() as job:
        await job.ps.send_grad("w", ONES[:1], [1])
        assert np.array_equal((await job.ps.get_param("w", rows)).mean(-1), rows == 1)
        with pytest.raises(MemoryError, match="fewer rows"):
            await job.ps._servers[0].call("pull", [("w", rows.ravel())])


async def test_one_large_gradient_is_read_at_a_time_and_small_ones_pass():
    async with counting_job() as job:
        writers = [await job.stuck_writer() for _ in range(3)]
        for proxy, _ in writers[1:]:
            proxy.resume()
        withdrawn = await job.still_waiting("push", job.ps.send_grad("w", ONES))
        assert (job.transfers(), job.handler("push").waiting) == (1, 3)
        assert job.server._worker.statistics().unread_bytes < 1 << 20
        withdrawn.cancel()
        await job.ps.send_grad("b", np.ones(1, "f4"))
        writers[0][0].resume()
        await asyncio.gather(*(task for _, task in writers))
        assert level(await job.ps.get_param("w")) == 3


@pytest.mark.parametrize("kind", ["readers", "writers"])
async def test_a_stuck_client_is_dropped_only_when_another_waits_and_loses_nothing(
    monkeypatch, caplog, kind
):
    async with counting_job() as job:
        if kind == "readers":
            stuck = [await job.stuck_reader()]
            await job.ps.send_grad("w", ONES)
            stuck.append(await job.stuck_reader())
        else:
            stuck = [await job.stuck_writer()]
        monkeypatch.setattr(stalls, "STALL_SECONDS", 0.3)
        await asyncio.sleep(0.4)
        assert "disconnecting" not in caplog.text
        if kind == "writers":
            stuck += [await job.stuck_writer() for _ in range(2)]
        await job.ps.send_grad("w", ONES)
        assert "disconnecting" in caplog.text
        for proxy, _ in stuck:
            proxy.resume()
        for _, task in stuck:
            values = await task
            assert values is None or level(values) >= 1
        assert level(await job.ps.get_param("w")) == (2 if kind == "readers" else 4)


async def test_cancellations_at_any_point_tear_nothing_and_leave_nothing_held(transport):
    async def churn(seed):
        chance = random.Random(seed)
        async with ParameterClient([job.server.address], shared_memory=transport == "shm") as ps:
            for _ in range(25):
                rows = chance.choice([None, np.arange(SHAPE[0])])
                calls = [lambda r: ps.get_param("w", r), lambda r: ps.send_grad("w", ONES, r)]
                task = asyncio.create_task(chance.choice(calls)(rows))
                await asyncio.wait([task], timeout=chance.choice([0, 0.001, 0.004, 0.02, 5]))
                task.cancel()
                await asyncio.wait([task])
                if not task.cancelled() and task.result() is not None:
                    level(task.result())
            await turns()
            level(await ps.get_param("w"))

    async with counting_job() as job:
        await asyncio.gather(*map(churn, range(4)))
        await until(lambda: not (job.handler("push").running or job.handler("pull").running))
        held = job.server._service._access
        await until(lambda: held.loans.collect() or held._small.held + held._large.held == 0)
        before = level(await job.ps.get_param("w"))
        await job.ps.send_grad("w", ONES)
        assert level(await job.ps.get_param("w")) == before + 1
