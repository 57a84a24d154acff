"""aiocomm's loop for each kind of work. Each rank of its job runs this module."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np
import uvloop

import aiocomm
from aiocomm import Communicator
from aiocomm.bench.rows import IDLE_SECONDS, TASK_COUNT, Array, small_dict
from aiocomm.bench.trial import Trial, serve

Loop = Callable[[Communicator, Trial], Awaitable[None]]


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


async def _echo(comm: Communicator, rank: int, data: Any, batch: range, tag: int = 0) -> Any:
    """Make round trips with `recv`, which allocates its result, and return the last result."""
    received = None
    if rank == 0:
        for _ in batch:
            await comm.send(data, 1, tag)
            received = await comm.recv(1, tag)
    else:
        for _ in batch:
            received = await comm.recv(0, tag)
            await comm.send(data, 0, tag)
    return received


async def recv(comm: Communicator, trial: Trial) -> None:
    async for batch in trial.batches():
        received = await _echo(comm, trial.rank, trial.source, batch)
    trial.target[:] = received


async def dicts(comm: Communicator, trial: Trial) -> None:
    async for batch in trial.batches():
        received = await _echo(comm, trial.rank, small_dict(trial.source), batch)
    trial.target[:] = received["values"]


async def tasks(comm: Communicator, trial: Trial) -> None:
    async for batch in trial.batches():
        talks = (_echo(comm, trial.rank, trial.source, batch, tag) for tag in range(TASK_COUNT))
        received = await asyncio.gather(*talks)
    trial.target[:] = np.mean(received, 0)


async def wakeups(comm: Communicator, trial: Trial) -> None:
    """What asyncio alone charges for `tasks`: one callback wakes every task, with no messages."""
    loop = asyncio.get_running_loop()
    waiting: list[asyncio.Future[None]] = []
    woken = 0

    def wake_all() -> None:
        nonlocal woken
        woken += len(waiting)
        for future in waiting:
            future.set_result(None)
        waiting.clear()

    async def wait_repeatedly(batch: range) -> None:
        for _ in batch:
            if not waiting:
                loop.call_soon(wake_all)
            waiting.append(future := loop.create_future())
            await future

    async for batch in trial.batches():
        await asyncio.gather(*(wait_repeatedly(batch) for _ in range(TASK_COUNT)))
    trial.settle_by_count(woken // TASK_COUNT)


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


async def sendrecv(comm: Communicator, trial: Trial) -> None:
    source, target = trial.source, trial.target
    right, left = (trial.rank + 1) % comm.world_size, (trial.rank - 1) % comm.world_size
    async for batch in trial.batches():
        for _ in batch:
            await comm.sendrecv(source, right, left, out=target)


async def scan(comm: Communicator, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            await comm.scan(source, out=target)


async def reduce(comm: Communicator, trial: Trial) -> None:
    source, target, ranks = trial.source, trial.target, comm.world_size
    async for batch in trial.batches():
        for step in batch:
            await comm.reduce(source, step % ranks, out=target)


async def rotating_broadcast(comm: Communicator, trial: Trial) -> None:
    ranks = comm.world_size
    buffers = [trial.source if root == trial.rank else trial.target for root in range(ranks)]
    async for batch in trial.batches():
        for step in batch:
            root = step % ranks
            await comm.broadcast(None, root, out=buffers[root])


async def gather(comm: Communicator, trial: Trial) -> None:
    source, target, ranks = trial.source, trial.target, comm.world_size
    async for batch in trial.batches():
        for step in batch:
            await comm.gather(source, step % ranks, out=target)


async def scatter(comm: Communicator, trial: Trial) -> None:
    ranks = comm.world_size
    source, target = trial.source.reshape(ranks, -1), trial.target
    async for batch in trial.batches():
        for step in batch:
            await comm.scatter(source, step % ranks, out=target)


async def barrier(comm: Communicator, trial: Trial) -> None:
    async for batch in trial.batches():
        for _ in batch:
            await comm.barrier()


async def dict_allgather(comm: Communicator, trial: Trial) -> None:
    data = small_dict(trial.source)
    async for batch in trial.batches():
        for _ in batch:
            gathered = await comm.allgather(data)
    trial.target[:] = np.concatenate([each["values"] for each in gathered])


def _shared(array: Array) -> Array:
    duplicate = aiocomm.empty(array.shape, array.dtype)
    duplicate[:] = array
    return duplicate


async def shared_allreduce(comm: Communicator, trial: Trial) -> None:
    trial.source, trial.target = _shared(trial.source), _shared(trial.target)
    await allreduce(comm, trial)


async def handover(comm: Communicator, trial: Trial) -> None:
    """Rank 0 sends a shared array by reference, and rank 1 acknowledges it."""
    if trial.rank == 0:
        trial.source = _shared(trial.source)
    async for batch in trial.batches():
        for _ in batch:
            if trial.rank == 0:
                await comm.send(aiocomm.by_reference(trial.source), 1)
                await comm.recv(1)
            else:
                received = None  # Release it, so that each pass has to take it anew.
                received = await comm.recv(0)
                await comm.send(None, 0)
    if trial.rank:
        trial.target[:] = received


async def put(comm: Communicator, trial: Trial) -> None:
    source, trial.target = trial.source, _shared(trial.target)
    with comm.worker.expose(trial.target) as region:
        peer, key = comm.endpoint(1), await comm.broadcast(region.key, 1)
        async for batch in trial.batches():
            await comm.barrier()  # The target is wiped between two batches.
            for _ in batch if trial.rank == 0 else ():
                await peer.put(source, key)
                await peer.flush()


async def fetch_add(comm: Communicator, trial: Trial) -> None:
    counter, one = aiocomm.zeros(1, np.int64), np.ones(1, np.int64)
    with comm.worker.expose(counter) as region:
        peer, key = comm.endpoint(1), await comm.broadcast(region.key, 1)
        async for batch in trial.batches():
            for _ in batch if trial.rank == 0 else ():
                await peer.atomic(key, "sum", one)
    trial.settle_by_count(int(counter[0]))


async def call(comm: Communicator, trial: Trial) -> None:
    peer, request, reply = comm.endpoint(1), trial.source.tobytes(), b""
    async for batch in trial.batches():
        for _ in batch if trial.rank == 0 else ():
            reply = await peer.call("echo", request)
    trial.target[:] = np.frombuffer(reply, np.float32)


LOOPS = {
    "latency": latency,
    "recv": recv,
    "dict": dicts,
    "100tasks": tasks,
    "100tasks-wakeup": wakeups,
    "rate": stream,
    "stream": stream,
    "idle": idle,
    "allreduce": allreduce,
    "allgather": allgather,
    "reduce_scatter": reduce_scatter,
    "broadcast": broadcast,
    "alltoall": alltoall,
    "sendrecv": sendrecv,
    "scan": scan,
    "reduce": reduce,
    "rotating_broadcast": rotating_broadcast,
    "gather": gather,
    "scatter": scatter,
    "barrier": barrier,
    "dict_allgather": dict_allgather,
    "shared_allreduce": shared_allreduce,
    "handover": handover,
    "put": put,
    "fetch_add": fetch_add,
    "call": call,
}


async def main(loops: Mapping[str, Loop] = LOOPS) -> None:
    """Other libraries' loops use `comm` only to find each other, outside the timed part."""
    async with aiocomm.init() as comm:
        comm.worker.register("echo", lambda data: data)

        async def slowest(seconds: float) -> float:
            return float(await comm.allreduce(float(seconds), "max"))

        await serve(comm, comm.rank, slowest, loops)


if __name__ == "__main__":
    (asyncio.run if sys.argv[1] == "asyncio" else uvloop.run)(main())
