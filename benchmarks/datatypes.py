"""`make bench-datatypes`: a registered dataclass beside a dict, and a frame beside pickle."""

from __future__ import annotations

import asyncio
import dataclasses
import multiprocessing
import pickle
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pandas as pd

import aiocomm

ROUNDS, SMALL_TRIPS = 9, 5000
FRAME_SHAPE = (100 << 20) // 8 // 16, 16


@aiocomm.register_type
@dataclasses.dataclass
class Report:
    step: int
    name: str
    done: bool
    values: list[float]


def make_frames() -> dict[str, Any]:
    values = np.random.default_rng(0).random(FRAME_SHAPE)
    return {
        "100 MiB frame, by columns": pd.DataFrame(np.asfortranarray(values), copy=False),
        "100 MiB frame, by rows": pd.DataFrame(values, copy=False),
    }


def answer_through_pipe(pipe: Connection) -> None:
    while sizes := pipe.recv():
        buffers = [bytearray(size) for size in sizes]
        for buffer in buffers:
            pipe.recv_bytes_into(buffer)
        pipe.send(float(pickle.loads(buffers[0], buffers=buffers[1:]).iat[-1, -1]))


def ask_through_pipe(pipe: Connection, frame: Any) -> Any:
    buffers: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(frame, 5, buffer_callback=buffers.append))]
    parts += [buffer.raw() for buffer in buffers]
    pipe.send([part.nbytes for part in parts])
    for part in parts:
        pipe.send_bytes(part)
    return pipe.recv()


async def echo(comm: aiocomm.Communicator) -> None:
    while (data := await comm.recv(0)) is not None:
        await comm.send(float(data.iat[-1, -1]) if isinstance(data, pd.DataFrame) else data, 0)


async def measure(comm: aiocomm.Communicator) -> dict[str, float]:
    """Return the median seconds of each row. The rows take turns, and the first round warms up."""
    report, frames = Report(1000, "loss", False, [0.5, 1.5]), make_frames()
    context = multiprocessing.get_context("fork")
    pipe, far_end = context.Pipe()
    rival = context.Process(target=answer_through_pipe, args=[far_end])
    rival.start()
    samples: dict[str, list[float]] = {}
    for _ in range(1 + ROUNDS):
        for name, data in ("dict", dataclasses.asdict(report)), ("dataclass", report):
            started = time.perf_counter()
            for _ in range(SMALL_TRIPS):
                await comm.send(data, 1)
                found = await comm.recv(1)
            samples.setdefault(name, []).append((time.perf_counter() - started) / SMALL_TRIPS / 2)
            assert found == data
        for name, frame in frames.items():
            started = time.perf_counter()
            await comm.send(frame, 1)
            assert await comm.recv(1) == frame.iat[-1, -1]
            samples.setdefault(name, []).append((between := time.perf_counter()) - started)
            assert ask_through_pipe(pipe, frame) == frame.iat[-1, -1]
            samples.setdefault(f"{name}, pickled", []).append(time.perf_counter() - between)
    pipe.send(None)
    rival.join()
    await comm.send(None, 1)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}


async def rank_main(comm: aiocomm.Communicator) -> dict[str, float] | None:
    return await (echo(comm) if comm.rank else measure(comm))


def main() -> None:
    times = asyncio.run(aiocomm.spawn(rank_main, 2))[0]
    assert times is not None
    plain, registered = times.pop("dict"), times.pop("dataclass")
    print(
        f"dataclass {registered * 1e6:.2f} us, dict {plain * 1e6:.2f} us: "
        f"{registered / plain:.2f} times as long"
    )
    for name in (name for name in times if not name.endswith("pickled")):
        ours, theirs = times[name], times[f"{name}, pickled"]
        print(
            f"{name} {ours * 1e3:.1f} ms, pickle 5 over a pipe {theirs * 1e3:.1f} ms: "
            f"{theirs / ours:.1f} times as fast"
        )


if __name__ == "__main__":
    main()
