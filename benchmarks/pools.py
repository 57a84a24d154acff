"""`make bench-pools`: `Executor` and `Pool` beside the standard pools, loky and Ray.

Every pool has two processes, and runs in an interpreter of its own, so that none is slowed by
another's threads. They alternate for three rounds. Words on the command line choose rows.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import aiocomm
from aiocomm._system.linux.memory_use import resident_bytes

SIZE, ROUNDS, SAMPLES = 2, 3, 3
FRAMES, TINY_TASKS, AWAITED_CALLS = 200, 5000, 1000
STANDARD = "ProcessPoolExecutor"

Submit = Callable[..., Any]
Wait = Callable[[list[Any]], Iterator[Any]]


def increment(number: int) -> int:
    return number + 1


def mark(frame: Any) -> Any:
    """Ray's arguments are read-only, so every pool makes a new frame."""
    return frame + np.uint8(1)


def slow_pid() -> int:
    time.sleep(0.01)
    return os.getpid()


def results_of(futures: list[Any]) -> Iterator[Any]:
    futures.reverse()
    while futures:
        yield futures.pop().result()


@contextlib.contextmanager
def blocking_pool(name: str) -> Iterator[tuple[Submit, Wait]]:
    if name == "multiprocessing.Pool":
        with multiprocessing.Pool(SIZE) as pool:

            def get_all(results: list[Any]) -> Iterator[Any]:
                results.reverse()
                while results:
                    yield results.pop().get()

            yield lambda function, *args: pool.apply_async(function, args), get_all
    elif name == "Ray":
        import ray

        def get_in_batches(references: list[Any]) -> Iterator[Any]:
            while references:
                yield from ray.get(references[:50])
                del references[:50]

        with started_ray() as remote:
            yield remote, get_in_batches
    else:
        with executor_named(name) as executor:
            yield executor.submit, results_of


@contextlib.contextmanager
def started_ray() -> Iterator[Submit]:
    import ray

    ray.init(num_cpus=SIZE, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    remote = {function: ray.remote(function) for function in (increment, mark, slow_pid)}
    try:
        yield lambda function, *args: remote[function].remote(*args)
    finally:
        ray.shutdown()


def executor_named(name: str) -> concurrent.futures.Executor:
    if name == "loky":
        from joblib.externals.loky import ProcessPoolExecutor

        loky: concurrent.futures.Executor = ProcessPoolExecutor(SIZE)
        return loky
    if name == "aiocomm.Executor":
        return aiocomm.Executor(SIZE)
    context = multiprocessing.get_context("spawn") if name.endswith("spawn") else None
    return concurrent.futures.ProcessPoolExecutor(SIZE, context)


def median_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(1 + SAMPLES):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def make_frames() -> list[Any]:
    """They all differ, since aiocomm copies an unchanged array only once."""
    first = np.random.default_rng(0).integers(0, 200, (720, 1280, 3), np.uint8)
    return [first + np.uint8(number % 50) for number in range(FRAMES)]


def check_frame(frame: Any, result: Any) -> None:
    assert result.shape == frame.shape and (result[::97, ::89] == frame[::97, ::89] + 1).all()


@contextlib.contextmanager
def awaited_pool() -> Iterator[tuple[aiocomm.Pool, Callable[[Any], Any]]]:
    with asyncio.Runner() as runner:
        pool = aiocomm.Pool(SIZE)
        runner.run(pool.start())
        try:
            yield pool, runner.run
        finally:
            runner.run(pool.close())


def frames(name: str) -> float:
    inputs = make_frames()
    if name == "aiocomm.Pool":

        async def map_all() -> None:
            originals = iter(inputs)
            async for result in pool.map(mark, inputs):
                check_frame(next(originals), result)

        with awaited_pool() as (pool, run):
            return median_time(lambda: run(map_all())) / FRAMES

    def submit_all() -> None:
        results = wait([submit(mark, frame) for frame in inputs])
        for frame, result in zip(inputs, results, strict=True):
            check_frame(frame, result)

    with blocking_pool(name) as (submit, wait):
        return median_time(submit_all) / FRAMES


def tiny(name: str) -> float:
    expected = list(range(1, TINY_TASKS + 1))
    if name == "aiocomm.Pool":

        async def call_all() -> None:
            calls = [pool.call(increment, number) for number in range(TINY_TASKS)]
            assert [await call for call in calls] == expected

        with awaited_pool() as (pool, run):
            return median_time(lambda: run(call_all())) / TINY_TASKS

    def submit_all() -> None:
        assert list(wait([submit(increment, number) for number in range(TINY_TASKS)])) == expected

    with blocking_pool(name) as (submit, wait):
        return median_time(submit_all) / TINY_TASKS


def awaited(name: str) -> float:
    async def call_in_turn(call: Callable[[int], Any]) -> None:
        for number in range(AWAITED_CALLS):
            assert await call(number) == number + 1

    def measure(call: Callable[[int], Any], run: Callable[[Any], Any] = asyncio.run) -> float:
        return median_time(lambda: run(call_in_turn(call))) / AWAITED_CALLS

    if name == "aiocomm.Pool":
        with awaited_pool() as (pool, run):
            return measure(lambda number: pool.call(increment, number), run)
    if name == "Ray":
        with started_ray() as remote:
            return measure(lambda number: remote(increment, number))
    if name == "multiprocessing.Pool":
        with multiprocessing.Pool(SIZE) as processes:

            def apply(number: int) -> Any:
                future: concurrent.futures.Future[int] = concurrent.futures.Future()
                processes.apply_async(increment, (number,), callback=future.set_result)
                return asyncio.wrap_future(future)

            return measure(apply)
    with executor_named(name) as executor:
        return measure(
            lambda number: asyncio.get_running_loop().run_in_executor(executor, increment, number)
        )


def start(name: str) -> float:
    """Until both processes have answered. With `spawn`, each imports this script."""
    started = time.perf_counter()
    if name == "aiocomm.Pool":

        async def ask_both() -> None:
            assert len(set(await pool.broadcast(slow_pid))) == SIZE

        with awaited_pool() as (pool, run):
            run(ask_both())
            return time.perf_counter() - started
    with blocking_pool(name) as (submit, wait):
        pids: set[int] = set()
        while len(pids) < SIZE:
            pids.update(wait([submit(slow_pid) for _ in range(SIZE)]))
        return time.perf_counter() - started


def memory() -> None:
    """Print the resident memory of all three processes, after 100,000 calls and after a million."""

    def report(label: str, results: Iterator[int], in_processes: Callable[[], list[int]]) -> None:
        sizes = []
        for count in 100_000, 900_000:
            assert sum(1 for _ in itertools.islice(results, count)) == count
            sizes.append((resident_bytes() + sum(in_processes())) / 2**20)
        print(f"{label:<38}{sizes[0]:8.1f} MiB, then {sizes[1]:.1f} MiB")

    def resident_slowly() -> int:
        time.sleep(0.2)
        return resident_bytes()

    def in_executor() -> list[int]:
        return list(results_of([executor.submit(resident_slowly) for _ in range(SIZE)]))

    async def in_pool() -> list[int]:
        return await pool.broadcast(resident_bytes)

    async def call_some() -> list[int]:
        return [await pool.call(increment, number) for number in range(1000)]

    async def take_some() -> list[int]:
        if not mapped:
            mapped.append(pool.map(increment, itertools.count()))
        return [await anext(mapped[0]) for _ in range(1000)]

    mapped: list[Any] = []
    with aiocomm.Executor(SIZE) as executor:
        endless = executor.map(increment, itertools.count(), buffersize=1000)
        report("Executor.map of an endless iterable", endless, in_executor)
    for label, some in ("Pool.call", call_some), ("Pool.map of an endless iterable", take_some):
        with awaited_pool() as (pool, run):
            batches = (run(some()) for _ in itertools.count())
            report(label, itertools.chain.from_iterable(batches), lambda: run(in_pool()))


POOLS = ["aiocomm.Executor", "aiocomm.Pool", STANDARD, "multiprocessing.Pool", "loky", "Ray"]
ROWS = {row.__name__: row for row in (frames, tiny, awaited, start)}


def measure_apart(row: str, name: str) -> float:
    command = [sys.executable, __file__, "--one", row, name]
    return float(json.loads(subprocess.check_output(command).splitlines()[-1]))


def main(words: list[str]) -> None:
    names = [name for name in POOLS if name in words or name == STANDARD]
    names = POOLS if len(names) == 1 else names
    rows = [row for row in (*ROWS, "memory") if row in words] or [*ROWS, "memory"]
    for row in rows:
        if row == "memory":
            memory()
            continue
        base = f"{STANDARD}, spawn" if row == "start" else STANDARD
        times: dict[str, list[float]] = {base if name == STANDARD else name: [] for name in names}
        for _, name in itertools.product(range(ROUNDS), times):
            times[name].append(measure_apart(row, name))
        for name, samples in times.items():
            median, speedup = statistics.median(samples), statistics.median(times[base])
            print(
                f"{row:<9}{name:<29}{median * 1e6:12,.1f} µs {speedup / median:7.2f}x", flush=True
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(ROWS[sys.argv[2]](sys.argv[3]))
    else:
        main(sys.argv[1:])
