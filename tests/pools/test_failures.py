"""Processes that die, setups that fail, and parents that end."""

import asyncio
import os
import random
import signal
import time
import traceback

import numpy as np
import pytest

import aiocomm
from aiocomm.pools import slot
from tests.pools.helpers import (
    fail,
    is_alive,
    log_run,
    runs_in,
    same,
    start_script,
    wait_until,
    warm_up,
)
from tests.support import until

on_one_loop = pytest.mark.asyncio(loop_factories=["asyncio"])


async def test_a_death_fails_only_the_call_that_was_running(transport, gate, tmp_path):
    setups, options = tmp_path / "setups", {"shared_memory": transport == "shm"}
    async with aiocomm.Pool(1, log_run, args=(setups, "setup"), **options) as pool:
        await warm_up(pool)
        done, doomed = pool.call(np.ones, 1_000_000), pool.call(gate)
        queued = [pool.call(same, number) for number in range(300)]
        everywhere = pool.broadcast(os.getpid)
        await asyncio.sleep(0)
        gate_pid = (await gate.reached())[0]
        os.kill(gate_pid, signal.SIGKILL)
        with pytest.raises(aiocomm.PeerFailedError, match=f"{gate_pid} was killed by SIGKILL"):
            await doomed
        assert len(pool.pids) == 1 and gate_pid not in pool.pids
        assert (await done).sum() == 1_000_000
        assert await asyncio.gather(*queued) == list(range(300))
        assert len(await everywhere) == 1
    assert runs_in(setups) == ["setup"] * 2


async def test_results_that_were_sent_before_a_death_arrive(transport):
    async with aiocomm.Pool(1, shared_memory=transport == "shm") as pool:
        await warm_up(pool)
        calls = [pool.call(same, number) for number in range(50)]
        doomed = pool.call(os._exit, 3)
        assert await asyncio.gather(*calls) == list(range(50))
        with pytest.raises(aiocomm.PeerFailedError, match="exited with status 3"):
            await doomed


async def test_a_stream_raises_after_its_items_when_its_process_dies():
    def items():
        yield 1
        yield 2
        os._exit(1)

    async with aiocomm.Pool(1) as pool:
        seen = []
        with pytest.raises(aiocomm.PeerFailedError):
            async for item in pool.stream(items):
                seen.append(item)
        assert seen == [1, 2] and await pool.call(same, 3) == 3


async def test_a_finished_stream_that_is_read_late_is_whole_or_raises():
    async with aiocomm.Pool(1) as pool:
        before_death = pool.stream(iter, range(5))
        with pytest.raises(aiocomm.PeerFailedError):
            await pool.call(os._exit, 1)
        assert [item async for item in before_death] == [0, 1, 2, 3, 4]
        before_close = pool.stream(iter, range(5))
        await pool.call(same, 1)
    with pytest.raises(aiocomm.EndpointClosedError):
        await anext(before_close)


@on_one_loop
async def test_calls_survive_the_death_of_every_idle_process():
    async with aiocomm.Pool(4) as pool:
        for pid in (pids := pool.pids):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)))
        assert await pool.call(os.getpid) not in pids


@on_one_loop
async def test_no_call_runs_twice_or_is_lost_among_deaths_and_cancellations(tmp_path):
    draw, runs = random.Random(2), tmp_path / "runs"
    returned, failed, kills = set(), set(), 0
    async with aiocomm.Pool(3) as pool:
        for first in range(0, 6000, 1000):
            calls = {n: pool.call(log_run, str(runs), n) for n in range(first, first + 1000)}
            await asyncio.sleep(draw.random() / 100)
            for number in draw.sample(sorted(calls), 100):
                if calls[number].cancel():
                    del calls[number]
            os.kill(draw.choice(pool.pids), signal.SIGKILL)
            kills += 1
            for number, call in calls.items():
                try:
                    assert await call == number
                    returned.add(str(number))
                except aiocomm.PeerFailedError:
                    failed.add(number)
    ran = runs_in(runs)
    assert len(ran) == len(set(ran)) and returned <= set(ran) and len(failed) <= kills


async def test_a_setup_that_raises_fails_the_start_with_its_traceback(tmp_path):
    def setup():
        log_run(tmp_path / "pids", os.getpid())
        fail(FileNotFoundError("no model"))

    with pytest.raises(FileNotFoundError, match="no model") as caught:
        async with aiocomm.Pool(2, setup):
            pytest.fail("it started")
    assert "in setup" in "".join(traceback.format_exception(caught.value))
    pids = runs_in(tmp_path / "pids")
    assert len(pids) <= 2 and not any(map(is_alive, pids))


@on_one_loop
async def test_a_setup_that_keeps_dying_is_given_up(tmp_path):
    def setup():
        log_run(tmp_path / "runs", "setup")
        if not (tmp_path / "model").exists():
            os._exit(9)

    with pytest.raises(aiocomm.PeerFailedError, match="status 9 during its setup"):
        await aiocomm.Pool(1, setup).start()
    assert len(runs_in(tmp_path / "runs")) == slot.MOST_FAILED_SETUPS

    (tmp_path / "model").touch()
    async with aiocomm.Pool(2, setup) as pool:
        (tmp_path / "model").unlink()
        os.kill(pool.pids[0], signal.SIGKILL)
        await until(lambda: len(pool._supervisor.slots) == 1, timeout=90)
        assert await pool.broadcast(os.getpid) == pool.pids
        for call in pool.call(os._exit, 1), pool.call(same, 1):
            with pytest.raises(aiocomm.PeerFailedError):
                await call
        with pytest.raises(aiocomm.PeerFailedError, match="given up"):
            pool.call(same, 1)


async def test_cancelling_the_start_or_an_exception_kills_the_processes(gate):
    starting = asyncio.create_task(aiocomm.Pool(2, gate).start())
    pids = await gate.reached(2)
    starting.cancel()
    await asyncio.wait([starting])
    assert not any(map(is_alive, pids))

    with pytest.raises(KeyError):
        async with aiocomm.Pool(1) as pool:
            call, pids = pool.call(time.sleep, 1000), pool.pids
            raise KeyError
    assert not any(map(is_alive, pids))
    with pytest.raises(aiocomm.EndpointClosedError):
        await call


WORK = """
import asyncio, os, subprocess, threading, time
import aiocomm

def work():
    print(os.getpid(), flush=True)
    time.sleep(1000)

async def with_pool():
    async with aiocomm.Pool(2) as pool:
        await pool.broadcast(work)

def in_block():
    with aiocomm.Executor(2) as executor:
        [future.result() for future in [executor.submit(work) for _ in range(5)]]

def at_end_of_block():
    with aiocomm.Executor(2) as executor:
        [executor.submit(work) for _ in range(5)]

def without_block():
    executor = aiocomm.Executor(2)
    [future.result() for future in [executor.submit(work) for _ in range(5)]]

def at_exit():
    executor = aiocomm.Executor(2)
    [executor.submit(work) for _ in range(5)]
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize(
    "main",
    ["asyncio.run(with_pool())", "in_block()", "at_end_of_block()", "without_block()", "at_exit()"],
)
def test_the_end_of_the_parent_leaves_no_process(tmp_path, main, number):
    with start_script(tmp_path, WORK + main, "-u") as parent:
        try:
            pids = []
            while len(pids) < 2:  # Two processes' lines may be written into each other.
                pids = children_of(parent.pid) if parent.stdout.readline() else pytest.fail("ended")
            parent.send_signal(number)
            parent.wait(60)
        finally:
            parent.kill()
    wait_until(lambda: not any(map(is_alive, pids)))


def children_of(pid):
    def parent_of(name):
        try:
            with open(f"/proc/{name}/stat") as file:
                return int(file.read().rpartition(")")[2].split()[1])
        except OSError:
            return None

    return [name for name in os.listdir("/proc") if name.isdigit() and parent_of(name) == pid]


@on_one_loop
async def test_what_a_dead_process_had_started_ends_with_it():
    def start_child():
        return os.posix_spawnp("sleep", ["sleep", "1000"], os.environ)

    async with aiocomm.Pool(1) as pool:
        child = await pool.call(start_child)
        os.kill(pool.pids[0], signal.SIGKILL)
        await until(lambda: not is_alive(child))


def test_a_pool_that_is_left_open_ends_with_its_loop():
    async def start():
        await pool.start()
        return pool.pids

    pool = aiocomm.Pool(1)
    with pytest.warns(ResourceWarning, match="aborted"):
        pids = asyncio.run(start())
    wait_until(lambda: not any(map(is_alive, pids)))
    asyncio.run(pool.close())
