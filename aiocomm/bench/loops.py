"""aiocomm's loop for each kind of work. Each rank of its job runs this module."""

from __future__ import annotations

import time

import uvloop

import aiocomm
from aiocomm import Communicator
from aiocomm.bench.rows import IDLE_SECONDS
from aiocomm.bench.trial import Trial, serve


async def latency(comm: Communicator, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        if trial.rank == 0:
            for _ in batch:
                await comm.send(source, 1)
                await comm.recv_into(target, 1)
        else:
            for _ in batch:
                await comm.recv_into(target, 0)
                await comm.send(source, 0)


async def stream(comm: Communicator, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        if trial.rank == 0:
            for _ in batch:
                await comm.send(source, 1)
        else:
            for _ in batch:
                await comm.recv_into(target, 0)


async def idle(comm: Communicator, trial: Trial) -> None:
    async for batch in trial.batches():
        for _ in batch:
            if trial.rank == 0:
                time.sleep(IDLE_SECONDS)
                await comm.send(trial.source, 1)
            else:
                await comm.recv_into(trial.target, 0)


async def allreduce(comm: Communicator, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            await comm.allreduce(source, out=target)


async def allgather(comm: Communicator, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            await comm.allgather(source, out=target)


async def reduce_scatter(comm: Communicator, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            await comm.reduce_scatter(source, out=target)


async def broadcast(comm: Communicator, trial: Trial) -> None:
    buffer = trial.target if trial.rank else trial.source
    async for batch in trial.batches():
        for _ in batch:
            await comm.broadcast(out=buffer)


async def alltoall(comm: Communicator, trial: Trial) -> None:
    source, target = trial.source.reshape(comm.world_size, -1), trial.target
    async for batch in trial.batches():
        for _ in batch:
            await comm.alltoall(source, out=target)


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


async def main() -> None:
    async with aiocomm.init() as comm:

        async def slowest(seconds: float) -> float:
            return float(await comm.allreduce(float(seconds), "max"))

        await serve(comm, comm.rank, slowest, LOOPS)


if __name__ == "__main__":
    uvloop.run(main())
