"""`make bench-healing`: what `grow` costs, and how fast a job replaces a killed rank.

Four ranks run under `aiocomm run --max-restarts`, and the last one is killed over and over.
"""

from __future__ import annotations

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import click
import uvloop

import aiocomm

RANKS = 4
WARM_ROUNDS = 10


async def per_call(comm: aiocomm.Communicator) -> list[float]:
    """The median microseconds of a barrier, and of a `grow` for which nobody waits."""

    async def batch(call: Callable[[], Awaitable[object]]) -> float:
        started = time.perf_counter()
        for _ in range(5000):
            await call()
        return (time.perf_counter() - started) / 5000 * 1e6

    times = [[await batch(comm.barrier), await batch(comm.grow)] for _ in range(15)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def holdings(pid: int) -> str:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    mebibytes = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    return f"{len(os.listdir(f'/proc/{pid}/fd'))} descriptors and {mebibytes:.1f} MiB"


async def be_rank(rounds: int) -> None:
    repairs: list[float] = []
    killed_at = 0.0
    comm = await aiocomm.init().__aenter__()
    while True:
        try:
            if comm.world_size == RANKS:
                pids = await comm.allgather(os.getpid())
                if killed_at:
                    repairs.append(time.perf_counter() - killed_at)
                    if len(repairs) in (WARM_ROUNDS, rounds):
                        print(f"after {len(repairs)} rounds, rank 0 has {holdings(os.getpid())}")
                        print(f"and the launcher {holdings(os.getppid())}")
                if await comm.broadcast(len(repairs) == rounds):
                    break
                await comm.barrier()
                if comm.rank == 0:
                    killed_at = time.perf_counter()
                    os.kill(pids[-1], signal.SIGKILL)
                while True:
                    await comm.barrier()
            healed = await comm.grow(RANKS - comm.world_size)
        except (aiocomm.PeerFailedError, aiocomm.AbortedError):
            healed = await comm.shrink()
        await comm.close()
        comm = healed
    await comm.close()
    if repairs:
        median, worst = statistics.median(repairs), max(repairs)
        print(f"from SIGKILL to a finished step: {median:.3f} s, and at most {worst:.3f} s")


def python_start() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, __file__, "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="20 rounds in place of 200.")
def main(quick: bool) -> None:
    rounds = 20 if quick else 200
    if "AIOCOMM_RANK" in os.environ:
        return uvloop.run(be_rank(rounds))
    for transport in ("shm", "tcp"):
        measuring = aiocomm.spawn(per_call, 2, shared_memory=transport == "shm")
        barrier, grow = uvloop.run(measuring)[0]
        print(f"{transport}: barrier {barrier:.2f} us, grow() {grow:.2f} us, {grow / barrier:.2f}x")
    start = statistics.median(python_start() for _ in range(5))
    print(f"starting Python and this script: {start:.3f} s")
    launcher = [sys.executable, "-m", "aiocomm", "run", f"-n{RANKS}", f"--max-restarts={rounds}"]
    subprocess.run([*launcher, __file__, *sys.argv[1:]], check=True, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
