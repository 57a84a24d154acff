"""Blocking mpi4py's loop for each kind of work, twins of those in `aiocomm.bench.loops`.

They are coroutines only to share the timing code. Nothing in them suspends.
"""

from __future__ import annotations

import asyncio
import time

from mpi4py import MPI

from aiocomm.bench.rows import IDLE_SECONDS
from aiocomm.bench.trial import Trial, serve


async def latency(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        if trial.rank == 0:
            for _ in batch:
                comm.Send(source, 1)
                comm.Recv(target, 1, 0)
        else:
            for _ in batch:
                comm.Recv(target, 0, 0)
                comm.Send(source, 0)


async def stream(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        if trial.rank == 0:
            for _ in batch:
                comm.Send(source, 1)
        else:
            for _ in batch:
                comm.Recv(target, 0, 0)


async def idle(comm: MPI.Intracomm, trial: Trial) -> None:
    async for batch in trial.batches():
        for _ in batch:
            if trial.rank == 0:
                time.sleep(IDLE_SECONDS)
                comm.Send(trial.source, 1)
            else:
                comm.Recv(trial.target, 0, 0)


async def allreduce(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            comm.Allreduce(source, target)


async def allgather(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            comm.Allgather(source, target)


async def reduce_scatter(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            comm.Reduce_scatter_block(source, target)


async def broadcast(comm: MPI.Intracomm, trial: Trial) -> None:
    buffer = trial.target if trial.rank else trial.source
    async for batch in trial.batches():
        for _ in batch:
            comm.Bcast(buffer)


async def alltoall(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            comm.Alltoall(source, target)


LOOPS = {
    "latency": latency,
    "rate": stream,
    "stream": stream,
    "idle": idle,
    "allreduce": allreduce,
    "allgather": allgather,
    "reduce_scatter": reduce_scatter,
    "broadcast": broadcast,
    "alltoall": alltoall,
}


async def slowest(seconds: float) -> float:
    return float(MPI.COMM_WORLD.allreduce(seconds, MPI.MAX))


if __name__ == "__main__":
    asyncio.run(serve(MPI.COMM_WORLD, MPI.COMM_WORLD.rank, slowest, LOOPS))
