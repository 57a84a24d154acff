"""What `Executor` does beyond the standard executor's own tests."""

import asyncio
import concurrent.futures
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import threading
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import aiocomm
from aiocomm.pools import held_copies
from tests.pools.helpers import fail, is_alive, log_run, run_script, runs_in, same


@pytest.fixture
def executor():
    with aiocomm.Executor(2) as executor:
        yield executor


def warm_up(executor):
    assert sum(executor.map(same, range(2000))) == 1999000


async def test_it_serves_run_in_executor():
    with aiocomm.Executor(1) as executor:
        loop = asyncio.get_running_loop()
        calls = [loop.run_in_executor(executor, lambda n=n: n * n) for n in range(5)]
        assert await asyncio.gather(*calls) == [0, 1, 4, 9, 16]


def test_one_dead_process_does_not_break_it(executor, gate):
    survivor = executor.submit(gate, "alive")
    gate.wait_until_reached()
    doomed = executor.submit(lambda: os.kill(os.getpid(), signal.SIGKILL))
    later = [executor.submit(same, number) for number in range(10)]
    error = doomed.exception()
    assert isinstance(error, aiocomm.PeerFailedError) and isinstance(error, BrokenProcessPool)
    assert type(pickle.loads(pickle.dumps(error))) is type(error)
    assert [future.result() for future in later] == list(range(10))
    gate.open()
    assert survivor.result() == "alive"


def test_cancel_succeeds_exactly_for_the_calls_that_never_run(executor, tmp_path):
    draw, runs = random.Random(3), tmp_path / "runs"
    warm_up(executor)
    futures = {}
    for number in range(5000):
        futures[number] = executor.submit(log_run, str(runs), number)
        futures[draw.randint(max(0, number - 300), number)].cancel()
    assert not concurrent.futures.wait(futures.values(), 60).not_done
    executor.shutdown()
    expected = [number for number, future in futures.items() if not future.cancelled()]
    assert sorted(map(int, runs_in(runs))) == expected and 0 < len(expected) < 5000


def test_a_future_says_whether_it_runs_and_shutdown_cancels_the_rest(executor, gate, tmp_path):
    warm_up(executor)
    running = [executor.submit(gate) for _ in range(2)]
    gate.wait_until_reached(2)  # Or a later call could start while both wait at one process.
    waiting = [executor.submit(log_run, tmp_path / "runs", "ran") for _ in range(500)]
    assert all(future.running() and not future.cancel() for future in running)
    assert not any(future.running() for future in waiting)
    executor.shutdown(wait=False, cancel_futures=True)
    assert len(list(concurrent.futures.as_completed(waiting, 30))) == 500
    gate.open()
    executor.shutdown()
    assert all(future.cancelled() for future in waiting) and runs_in(tmp_path / "runs") == []
    assert [(future.result(), future.running()) for future in running] == [(None, False)] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(1_000_000),
        lambda: np.zeros((1000, 1000)).T,
        lambda: np.zeros(2_000_000)[::2],
        lambda: np.zeros(100),
    ],
    ids=["plain", "transposed", "strided", "small"],
)
def test_an_array_arrives_as_it_was_at_submit(executor, make):
    array, futures = make(), []
    for number in range(30):
        array[...] = number // 2
        futures.append(executor.submit(lambda a: (a.min(), a.max(), a.fill(-1)), array))
    assert [future.result() for future in futures] == [(n // 2, n // 2, None) for n in range(30)]


def test_calls_share_one_copy_of_an_unchanged_array(executor, gate, monkeypatch):
    monkeypatch.setattr(held_copies, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(held_copies, "PATIENCE_SECONDS", 1000)
    held = [executor.submit(gate) for _ in range(2)]
    array = np.ones(100_000)
    futures = [executor.submit(np.sum, array) for _ in range(50)]
    assert len({id(future.call.packed[1][0]) for future in futures}) == 1
    gate.open()
    assert {future.result() for future in [*held, *futures]} == {None, 100_000}


def test_submit_lets_the_processes_catch_up_but_never_hangs(executor, gate, monkeypatch):
    monkeypatch.setattr(held_copies, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(held_copies, "PATIENCE_SECONDS", 30)
    for number in range(50):
        executor.submit(len, np.full(100_000, number))
        assert len(executor._thread.unfinished) <= 2
    monkeypatch.setattr(held_copies, "PATIENCE_SECONDS", 0.01)
    futures = [executor.submit(gate, np.full(100_000, number)) for number in range(6)]
    gate.open()
    assert [future.result()[0] for future in futures] == list(range(6))


def test_map_with_a_buffer_takes_an_endless_iterable(executor):
    for chunksize in 1, 7:
        results = executor.map(
            pow, itertools.count(), itertools.repeat(2), buffersize=8, chunksize=chunksize
        )
        assert list(itertools.islice(results, 100)) == [number**2 for number in range(100)]
        results.close()


def test_many_threads_and_callbacks_may_submit(executor):
    def chain(future):
        if future.result() < 50:
            executor.submit(lambda number: number + 1, future.result()).add_done_callback(chain)
        else:
            finished.set()

    finished = threading.Event()
    executor.submit(same, 0).add_done_callback(chain)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda n: sum(executor.map(len, [[0] * n] * 300)), range(8))
        assert list(sums) == [300 * number for number in range(8)]
    assert finished.wait(60)


def test_processes_outlive_the_thread_that_started_them(executor):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        pid = thread.submit(lambda: executor.submit(os.getpid).result()).result()
    warm_up(executor)
    assert is_alive(pid)


def test_a_call_that_cannot_be_pickled_or_loaded_fails_alone(executor):
    class Unloadable:
        def __reduce__(self):
            return fail, (pickle.UnpicklingError("bad"),)

    assert isinstance(executor.submit(same, threading.Lock()).exception(), TypeError)
    assert isinstance(executor.submit("name").exception(), TypeError)
    assert isinstance(executor.submit(same, Unloadable()).exception(), pickle.UnpicklingError)
    assert isinstance(executor.submit(Unloadable).exception(), pickle.UnpicklingError)
    assert executor.submit(same, 1).result() == 1


def test_an_initializer_that_raises_breaks_it_and_says_why(capfd):
    with aiocomm.Executor(1, initializer=fail, initargs=[ValueError("no model")]) as executor:
        error = executor.submit(same, 1).exception()
        assert isinstance(error, BrokenProcessPool) and isinstance(error.__cause__, ValueError)
        with pytest.raises(BrokenProcessPool, match="no model"):
            executor.submit(same, 1)
    assert "Exception in initializer" in capfd.readouterr().err


def test_a_dropped_executor_finishes_its_calls_and_ends():
    executor = aiocomm.Executor(1)
    results = executor.map(lambda _: os.getpid(), range(3))
    thread = executor._thread
    del executor
    gc.collect()
    thread.join()
    [pid] = set(results)
    assert not is_alive(pid)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_use_or_disturb_it(executor):
    def in_child():
        with pytest.raises(aiocomm.StateError, match="parent process"):
            executor.submit(same, 1)
        executor.shutdown()
        with aiocomm.Executor(1) as own:
            assert own.submit(same, 2).result() == 2

    pid = executor.submit(os.getpid).result()
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0 and is_alive(pid) and executor.submit(same, 1).result() == 1
    child.close()


def test_the_tools_of_multiprocessing_reach_its_processes(tmp_path):
    script = """
        import multiprocessing, multiprocessing.shared_memory as shared
        import aiocomm

        def keep(*given):
            global queue, counter
            queue, counter = given

        def work(name, pipe, names):
            with counter.get_lock():
                counter.value += 1
            queue.put("queue")
            pipe.send("pipe")
            names.append("manager")
            block = shared.SharedMemory(name)
            block.buf[0] = 7
            block.close()

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            given = context.Queue(), context.Value("i")
            block, (ours, theirs) = shared.SharedMemory(create=True, size=1), context.Pipe()
            with aiocomm.Executor(1, initializer=keep, initargs=given) as executor:
                with context.Manager() as manager:
                    names = manager.list()
                    executor.submit(work, block.name, theirs, names).result()
                    print(given[0].get(), given[1].value, ours.recv(), names[0], block.buf[0])
            block.close()
            block.unlink()
    """
    assert run_script(tmp_path, script) == "queue 1 pipe manager 7\n"
