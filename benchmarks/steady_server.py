"""`make bench-steady_server`: what a server spends on small requests that come at a steady rate.

Rank 0 serves and rank 1 asks. They use their communicator only outside the timed part.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import uvloop
import zmq.asyncio
from core import BUILD

import aiocomm
from aiocomm import Communicator
from aiocomm.bench import report

RATES = (150, 500, 1500, 2500, 4000, 5500, 7000)
REQUEST_BYTES = 64
_WARM_UP_SHARE = 0.2

Send = Callable[[bytes], Awaitable[object]]
Receive = Callable[[], Awaitable[Any]]
Ask = Callable[[bytes], Awaitable[Any]]


class Figures(NamedTuple):
    cpu_share: float
    """The server's share of one core, in all of its threads."""
    median_seconds: float
    p99_seconds: float
    achieved_rate: float


@contextlib.asynccontextmanager
async def echoing(comm: Communicator, send: Send, receive: Receive) -> AsyncIterator[Ask]:
    """Answer in a task on the server, and yield the client's way to ask."""

    async def answer() -> None:
        while True:
            await send(await receive())

    async def ask(request: bytes) -> Any:
        await send(request)
        return await receive()

    async with asyncio.TaskGroup() as group:
        servers = [group.create_task(answer())] if comm.rank == 0 else []
        yield ask
        for server in servers:
            server.cancel()
    await comm.barrier()  # Or the client could close while the server still receives.


@contextlib.asynccontextmanager
async def connected(comm: Communicator) -> AsyncIterator[aiocomm.Endpoint]:
    async with aiocomm.Worker() as worker:
        worker.register("echo", lambda request: request)
        address = await comm.broadcast(None if comm.rank else str(await worker.listen()))
        yield await (worker.connect(address) if comm.rank else worker.accept())


@contextlib.asynccontextmanager
async def with_messages(comm: Communicator) -> AsyncIterator[Ask]:
    async with connected(comm) as peer, echoing(comm, peer.send, peer.recv) as ask:
        yield ask


@contextlib.asynccontextmanager
async def with_calls(comm: Communicator) -> AsyncIterator[Ask]:
    async with connected(comm) as peer:
        yield functools.partial(peer.call, "echo")


@contextlib.asynccontextmanager
async def with_zmq(comm: Communicator) -> AsyncIterator[Ask]:
    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.asyncio.Context() as context,
        context.socket(zmq.PAIR) as socket,
    ):
        address = await comm.broadcast(f"ipc://{folder}/socket")
        (socket.connect if comm.rank else socket.bind)(address)
        async with echoing(comm, socket.send, socket.recv) as ask:
            yield ask


SERVERS = {"recv": with_messages, "call": with_calls, "pyzmq": with_zmq}


def arrival_times(rate: int, seconds: float, is_poisson: bool) -> list[float]:
    """Return when each request is due. They are the same for every server."""
    count, generator = max(2, round(rate * seconds)), random.Random(rate)
    if is_poisson:
        # Given their number, the arrivals of a Poisson process are uniform over the interval.
        return sorted(generator.uniform(0, count / rate) for _ in range(count))
    return [(index + 1) / rate for index in range(count)]


async def ask_on_time(ask: Ask, arrivals: Sequence[float]) -> list[float]:
    """Return the time to each answer. A request that falls due meanwhile goes right after it."""
    waits, started = [], time.perf_counter()
    for index, arrival in enumerate(arrivals):
        request = index.to_bytes(REQUEST_BYTES)
        # The loop's timers count whole milliseconds, and spinning would take a core from pyzmq.
        if (early := started + arrival - time.perf_counter()) > 0:
            time.sleep(early)
        asked = time.perf_counter()
        answer = await ask(request)
        waits.append(time.perf_counter() - asked)
        if answer != request:
            raise RuntimeError(f"request {index} got the wrong answer")
    return waits


async def trial(comm: Communicator, server: str, arrivals: Sequence[float]) -> Figures:
    async with SERVERS[server](comm) as ask:
        warm_up = arrivals[: round(len(arrivals) * _WARM_UP_SHARE)]
        await ask_on_time(ask, warm_up if comm.rank else ())
        await comm.barrier()
        started, cpu_started = time.perf_counter(), time.process_time()
        waits = await ask_on_time(ask, arrivals if comm.rank else ())
        await comm.barrier()
        elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    cpu_share, waits = await comm.broadcast(cpu / elapsed, 0), await comm.broadcast(waits, 1)
    median, p99 = np.percentile(waits, (50, 99)).tolist()
    return Figures(cpu_share, median, p99, len(arrivals) / elapsed)


async def measure(
    comm: Communicator, rates: Sequence[int], rounds: int, seconds: float, is_poisson: bool
) -> list[dict[str, Any]]:
    """Return the medians of the rounds, in each of which another server goes first."""
    records, names = [], list(SERVERS)
    for rate in rates:
        arrivals = arrival_times(rate, seconds, is_poisson)
        trials: dict[str, list[Figures]] = {name: [] for name in names}
        for first in range(rounds):
            for name in (names[(first + step) % len(names)] for step in range(len(names))):
                trials[name].append(await trial(comm, name, arrivals))
        for name, figures in trials.items():
            medians = Figures(*map(statistics.median, zip(*figures, strict=True)))
            records.append({"rate": rate, "server": name, **medians._asdict()})
    return records


def print_table(records: Sequence[dict[str, Any]]) -> None:
    print("requests/s  server  server's CPU   median us      p99 us  achieved/s")
    rivals = {record["rate"]: record for record in records if record["server"] == "pyzmq"}
    for record in records:
        lost = [
            name
            for name, key in (("CPU", "cpu_share"), ("median", "median_seconds"))
            if record[key] > rivals[record["rate"]][key]
        ]
        print(
            f"{record['rate']:10}  {record['server']:6}{record['cpu_share']:14.1%}"
            f"{record['median_seconds'] * 1e6:12.1f}{record['p99_seconds'] * 1e6:12.1f}"
            f"{record['achieved_rate']:12.0f}{'  LOST on ' * bool(lost)}{' and '.join(lost)}"
        )
    print("recv and call are aiocomm. The client has one request under way at a time, so it")
    print("falls behind the rate where the answers are too slow.")


@click.command()
@click.argument("rates", nargs=-1, type=click.IntRange(1), metavar="[RATE]...")
@click.option("--quick", is_flag=True, help="One short round: rough figures.")
@click.option("--poisson", is_flag=True, help="Requests come at random, not evenly.")
@click.option("--save", type=Path, default=BUILD / "steady_server.json", help="The JSON's place.")
def steady_server(rates: tuple[int, ...], quick: bool, poisson: bool, save: Path) -> None:
    """Compare aiocomm with pyzmq at each RATE of requests a second."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    rounds, seconds = (1, 0.4) if quick else (3, 0.8)
    body: Any = measure
    records, _ = uvloop.run(aiocomm.spawn(body, 2, rates or RATES, rounds, seconds, poisson))
    print_table(records)
    conditions = {"rounds": rounds, "seconds": seconds, "poisson": poisson}
    report.save({"conditions": conditions, "rows": records}, save)


if __name__ == "__main__":
    steady_server()
