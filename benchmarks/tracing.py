"""`make bench-tracing`: what recording for `aiocomm run --trace` adds to an operation.

Two ranks turn the recording on and off between batches, since separate runs differ by more.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Awaitable, Callable

import click
import numpy as np
import uvloop

import aiocomm
from aiocomm._fast import trace_into
from aiocomm.launch.trace_log import TraceLog


async def measure(comm: aiocomm.Communicator, batches: int) -> list[str]:
    log, peer = TraceLog(), 1 - comm.rank
    small, large, into = np.ones(1), np.ones(10_000), np.ones(10_000)
    comm.worker.register("nothing", lambda: None)
    await comm.barrier()
    endpoint = comm.endpoint(peer)
    operations: dict[str, Callable[[], Awaitable[object]]] = {
        "barrier": comm.barrier,
        "allreduce of 8 B": lambda: comm.allreduce(small, out=small, op="max"),
        "a call each way": lambda: endpoint.call("nothing"),
        "sendrecv of 80 kB": lambda: comm.sendrecv(large, peer, peer, out=into),
    }

    async def batch(operation: Callable[[], Awaitable[object]], is_traced: bool) -> float:
        trace_into(log.memory if is_traced else None)
        await comm.barrier()
        started = time.perf_counter()
        for _ in range(1000):
            await operation()
        return (time.perf_counter() - started) / 1000 * 1e6

    lines = []
    for name, operation in operations.items():
        pairs = [
            (await batch(operation, False), await batch(operation, True)) for _ in range(batches)
        ]
        plain = statistics.median(off for off, _ in pairs)
        added = statistics.median(on - off for off, on in pairs)
        lines.append(f"{name}: {plain:.2f} us, and {added:+.2f} us while tracing")
    await comm.barrier()
    return lines


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="10 pairs of batches in place of 100.")
def main(quick: bool) -> None:
    print(*uvloop.run(aiocomm.spawn(measure, 2, 10 if quick else 100))[0], sep="\n")


if __name__ == "__main__":
    main()
