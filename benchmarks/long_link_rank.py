"""One rank of `long_link.py`. Its arguments are those of `main`."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Awaitable, Callable

import numpy as np
import uvloop

from aiocomm import Communicator
from aiocomm.bench import rows
from aiocomm.bench.rows import Array, Row, Setup

LARGE_BYTES = 64 << 20
_SMALL_BYTES = 8
_SMALL_PASSES = 10


async def seconds_for(
    comm: Communicator,
    row: Row,
    move: Callable[[Array, Array], Awaitable[object]],
    batches: list[int],
) -> float:
    """Return the median time of a pass on the slowest rank, after a pass that warms up."""
    source, expected = row.source(comm.rank), row.work.expected(row, comm.rank)
    target, times = np.empty_like(expected), []
    for count in 1, *batches:
        target.fill(np.nan)
        await comm.barrier()
        started = time.monotonic()
        for _ in range(count):
            await move(source, target)
        times.append(await comm.allreduce(time.monotonic() - started, "max") / count)
        if not np.array_equal(target, expected):
            raise RuntimeError(f"{row.work.name} moved the wrong data")
    return float(statistics.median(times[1:]))


async def measure(comm: Communicator, batches: int) -> dict[str, float]:
    ranks, setup = comm.world_size, Setup(comm.world_size)
    far_end = ranks - 1

    def allreduce(source: Array, target: Array) -> Awaitable[object]:
        return comm.allreduce(source, out=target)

    def alltoall(source: Array, target: Array) -> Awaitable[object]:
        return comm.alltoall(source.reshape(ranks, -1), out=target)

    async def send(source: Array, target: Array) -> None:
        if comm.rank == 0:
            await comm.send(source, far_end)
        elif comm.rank == far_end:
            await comm.recv_into(target, 0)

    def sent(row: Row, rank: int) -> Array:
        return row.source(0) if rank == far_end else np.empty(0, np.float32)

    many, one = [_SMALL_PASSES] * batches, [1] * batches
    trials = {
        "small_allreduce": (Row(rows.ALLREDUCE, _SMALL_BYTES, setup), allreduce, many),
        "small_alltoall": (Row(rows.ALLTOALL, _SMALL_BYTES * ranks, setup), alltoall, many),
        "large_send": (Row(rows.Work("send", sent), LARGE_BYTES, setup), send, one),
        "large_allreduce": (Row(rows.ALLREDUCE, LARGE_BYTES, setup), allreduce, one),
    }
    return {name: await seconds_for(comm, *trial) for name, trial in trials.items()}


async def main(rank: int, ranks: int, batches: int, address: str) -> None:
    async with Communicator(rank, ranks, address) as comm:
        seconds = await measure(comm, batches)
    if rank == 0:
        print(json.dumps(seconds))


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]))
