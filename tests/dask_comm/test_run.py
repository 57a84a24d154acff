"""`aiocomm.dask.run`, with the scheduler and the workers on the test's own loop."""

import asyncio
import subprocess
import sys
import threading

import numpy as np
import pytest

import aiocomm
from aiocomm.dask import rank, run
from tests.dask_comm.helpers import cluster_on_this_loop, security_from
from tests.support import certificates, until


def running_ranks():
    return sum(thread.name.startswith("aiocomm rank") for thread in threading.enumerate())


async def wait_for_ever(comm):
    await asyncio.Event().wait()


@pytest.mark.parametrize("protocol", ["aiocomm", "tcp"])
async def test_each_worker_is_a_rank(protocol):
    async def work(comm, scale, dask_worker):
        return dask_worker.address, await comm.allreduce(comm.rank * scale)

    async with cluster_on_this_loop(3, protocol) as (client, workers):
        a, b, c = (worker.address for worker in workers)
        assert await asyncio.gather(
            run(client, work, 10),
            run(client, work, 1, workers=[c, a]),
            run(client, work, 1, workers=b),
        ) == [[(a, 30), (b, 30), (c, 30)], [(c, 1), (a, 1)], [(b, 0)]]


async def test_ranks_reach_the_data_that_their_workers_hold():
    async def total(comm, keys, dask_worker):
        return await comm.allreduce(dask_worker.data[keys[comm.rank]].sum())

    async with cluster_on_this_loop(2) as (client, workers):
        parts = [await client.scatter(np.full(5, 2), [w.address], hash=False) for w in workers]
        assert await run(client, total, [part.key for part in parts]) == [20, 20]


async def test_ranks_use_the_clusters_certificates(tmp_path):
    async def work(comm):
        await comm.barrier()
        endpoint = comm.endpoint(1 - comm.rank)
        return endpoint.transport, endpoint.peer.certificate_names

    security = security_from(certificates(tmp_path)("cluster.example"))
    async with cluster_on_this_loop(2, "tls", security) as (client, _):
        assert await run(client, work, shared_memory=False) == [("tls", ("cluster.example",))] * 2


async def test_the_first_cause_is_raised_and_the_other_ranks_end():
    async def work(comm):
        if comm.rank == 2:
            raise KeyError("missing")
        await (comm.barrier() if comm.rank else wait_for_ever(comm))

    async with cluster_on_this_loop(3) as (client, _):
        with pytest.raises(aiocomm.RemoteError, match="rank 2 raised KeyError") as raised:
            await run(client, work)
        assert "in work" in raised.value.traceback
        await until(lambda: not running_ranks())


async def test_keep_going_puts_errors_in_the_list():
    async def work(comm):
        await comm.barrier()
        return threading.Lock() if comm.rank else "fine"

    async def fail(comm):
        raise SystemExit(3)

    async with cluster_on_this_loop(2) as (client, _):
        result, error = await run(client, work, keep_going=True)
        assert (result, error.rank, error.type_name) == ("fine", 1, "TypeError")
        with pytest.raises(aiocomm.RemoteError, match="SystemExit"):
            await run(client, fail, keep_going=True)


async def test_a_rank_that_blocks_does_not_stop_its_worker(monkeypatch):
    monkeypatch.setattr(rank, "POLL_SECONDS", 0.01)

    async def work(comm, dask_worker):
        return dask_worker.gate.wait(60)

    async with cluster_on_this_loop(1) as (client, [worker]):
        worker.gate = threading.Event()
        running = asyncio.create_task(run(client, work))
        await until(running_ranks)
        assert await client.submit(abs, -1) == 1
        assert not (await asyncio.wait([running], timeout=0.05))[0]
        worker.gate.set()
        assert await running == [True]


@pytest.mark.parametrize("started_ranks", [0, 2])
async def test_cancelling_ends_the_ranks(started_ranks):
    async with cluster_on_this_loop(2) as (client, _):
        running = asyncio.create_task(run(client, wait_for_ever))
        await until(lambda: rank._parts and running_ranks() >= started_ranks)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await until(lambda: not rank._parts and not running_ranks())


@pytest.mark.exhaustive
async def test_a_worker_that_closes_is_a_lost_rank():
    async with cluster_on_this_loop(2) as (client, workers):
        running = asyncio.create_task(run(client, wait_for_ever))
        await until(lambda: running_ranks() == 2)
        await workers[1].close()
        with pytest.raises(aiocomm.PeerFailedError) as raised:
            await running
        assert raised.value.rank == 1
        await until(lambda: not running_ranks())


async def test_ranks_end_when_nobody_asks_about_them(monkeypatch):
    monkeypatch.setattr(rank, "ABANDONED_SECONDS", 0.3)  # within one poll, as if no other came
    async with cluster_on_this_loop(1) as (client, _):
        with pytest.raises(aiocomm.PeerFailedError, match="stopped"):
            await run(client, wait_for_ever)
        await until(lambda: not running_ranks())


async def test_mistakes_are_refused_before_any_rank_starts():
    async with cluster_on_this_loop(1) as (client, [worker]):
        for arguments, keywords, error, text in [
            ([None], {}, TypeError, "async function"),
            ([wait_for_ever, threading.Lock()], {}, TypeError, "cannot pickle"),
            ([wait_for_ever], {"keep_going": "no"}, TypeError, "True or False"),
            ([wait_for_ever], {"timout": 1}, aiocomm.ConfigError, "timeout"),
            ([wait_for_ever], {"workers": 2}, TypeError, "addresses"),
            ([wait_for_ever], {"workers": [0]}, TypeError, "addresses"),
            ([wait_for_ever], {"workers": []}, aiocomm.ConfigError, "one worker or more"),
            ([wait_for_ever], {"workers": [worker.address] * 2}, aiocomm.ConfigError, "each once"),
            ([wait_for_ever], {"workers": "alice"}, aiocomm.ConfigError, "no worker at alice"),
        ]:
            with pytest.raises(error, match=text):
                await run(client, *arguments, **keywords)
        with pytest.raises(TypeError, match="Client"):
            run(wait_for_ever, client)
        assert not rank._parts
    with pytest.raises(aiocomm.StateError, match="closed"):
        run(client, wait_for_ever)
    async with cluster_on_this_loop(0) as (client, _):
        with pytest.raises(aiocomm.StateError, match="no workers"):
            await run(client, wait_for_ever)


REGISTERING_SCRIPT = """
import dataclasses, distributed, aiocomm, aiocomm.dask

@aiocomm.register_type
@dataclasses.dataclass
class Share:
    size: int

async def work(comm):
    return await comm.allgather(Share(comm.rank))

with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
    assert aiocomm.dask.run(client, work) == [[Share(0), Share(1)]] * 2
"""


def test_what_a_script_registers_holds_on_the_workers():
    assert subprocess.run([sys.executable, "-c", REGISTERING_SCRIPT], timeout=100).returncode == 0
