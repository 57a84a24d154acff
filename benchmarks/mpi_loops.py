"""Blocking mpi4py's loop for each kind of work, twins of those in `aiocomm.bench.loops`.

They are coroutines only to share the timing code. Nothing in them suspends.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator

import numpy as np
from mpi4py import MPI

from aiocomm.bench.rows import IDLE_SECONDS, TASK_COUNT, small_dict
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


async def recv(comm: MPI.Intracomm, trial: Trial) -> None:
    """The receiver knows the size, which spares it a probe."""
    source, count = trial.source, trial.source.size
    async for batch in trial.batches():
        if trial.rank == 0:
            for _ in batch:
                comm.Send(source, 1)
                comm.Recv(received := np.empty(count, np.float32), 1, 0)
        else:
            for _ in batch:
                comm.Recv(received := np.empty(count, np.float32), 0, 0)
                comm.Send(source, 0)
    trial.target[:] = received


async def dicts(comm: MPI.Intracomm, trial: Trial) -> None:
    data = small_dict(trial.source)
    async for batch in trial.batches():
        if trial.rank == 0:
            for _ in batch:
                comm.send(data, 1)
                received = comm.recv(None, 1, 0)
        else:
            for _ in batch:
                received = comm.recv(None, 0, 0)
                comm.send(data, 0)
    trial.target[:] = received["values"]


async def tasks(comm: MPI.Intracomm, trial: Trial) -> None:
    """MPI has no tasks, so it takes the conversations in step, which is the cheapest order."""
    source, count, tags = trial.source, trial.source.size, range(TASK_COUNT)
    async for batch in trial.batches():
        for _ in batch:
            for tag in tags if trial.rank == 0 else ():
                comm.Send(source, 1, tag)
            for tag in tags:
                comm.Recv(received := np.empty(count, np.float32), 1 - trial.rank, tag)
                if trial.rank:
                    comm.Send(source, 0, tag)
    trial.target[:] = received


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


async def sendrecv(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target = trial.source, trial.target
    right, left = (trial.rank + 1) % comm.size, (trial.rank - 1) % comm.size
    async for batch in trial.batches():
        for _ in batch:
            comm.Sendrecv(source, right, 0, target, left, 0)


async def scan(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target = trial.source, trial.target
    async for batch in trial.batches():
        for _ in batch:
            comm.Scan(source, target)


async def reduce(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target, ranks = trial.source, trial.target, comm.size
    async for batch in trial.batches():
        for step in batch:
            comm.Reduce(source, target, root=step % ranks)


async def rotating_broadcast(comm: MPI.Intracomm, trial: Trial) -> None:
    ranks = comm.size
    buffers = [trial.source if root == trial.rank else trial.target for root in range(ranks)]
    async for batch in trial.batches():
        for step in batch:
            root = step % ranks
            comm.Bcast(buffers[root], root)


async def gather(comm: MPI.Intracomm, trial: Trial) -> None:
    source, target, ranks = trial.source, trial.target, comm.size
    async for batch in trial.batches():
        for step in batch:
            comm.Gather(source, target, step % ranks)


async def scatter(comm: MPI.Intracomm, trial: Trial) -> None:
    ranks = comm.size
    source, target = trial.source.reshape(ranks, -1), trial.target
    async for batch in trial.batches():
        for step in batch:
            comm.Scatter(source, target, step % ranks)


async def barrier(comm: MPI.Intracomm, trial: Trial) -> None:
    async for batch in trial.batches():
        for _ in batch:
            comm.Barrier()


async def dict_allgather(comm: MPI.Intracomm, trial: Trial) -> None:
    data = small_dict(trial.source)
    async for batch in trial.batches():
        for _ in batch:
            gathered = comm.allgather(data)
    trial.target[:] = np.concatenate([each["values"] for each in gathered])


async def handover(comm: MPI.Intracomm, trial: Trial) -> None:
    """MPI cannot send by reference, so it copies into memory that is already allocated."""
    async for batch in trial.batches():
        for _ in batch:
            if trial.rank == 0:
                comm.Send(trial.source, 1)
                comm.Recv(bytearray(), 1, 0)
            else:
                comm.Recv(trial.target, 0, 0)
                comm.Send(b"", 0)


@contextlib.contextmanager
def open_window(comm: MPI.Intracomm, nbytes: int) -> Iterator[MPI.Win]:
    """Use memory that MPI allocates, so that it too can reach the peer's directly."""
    window = MPI.Win.Allocate(nbytes, comm=comm)
    np.frombuffer(window, np.uint8).fill(0)
    comm.Barrier()
    window.Lock_all()
    yield window
    window.Unlock_all()
    window.Free()


async def put(comm: MPI.Intracomm, trial: Trial) -> None:
    source = trial.source
    with open_window(comm, source.nbytes) as window:
        trial.target = np.frombuffer(window, np.float32, trial.target.size)
        async for batch in trial.batches():
            comm.Barrier()
            for _ in batch if trial.rank == 0 else ():
                window.Put(source, 1)
                window.Flush(1)
        trial.target = trial.target.copy()


async def fetch_add(comm: MPI.Intracomm, trial: Trial) -> None:
    one, old = np.ones(1, np.int64), np.empty(1, np.int64)
    with open_window(comm, one.nbytes) as window:
        async for batch in trial.batches():
            for _ in batch if trial.rank == 0 else ():
                window.Fetch_and_op(one, old, 1)
                window.Flush(1)
        trial.settle_by_count(int(np.frombuffer(window, np.int64)[0]))


LOOPS = {
    "latency": latency,
    "recv": recv,
    "dict": dicts,
    "100tasks": tasks,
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
    "shared_allreduce": allreduce,
    "handover": handover,
    "put": put,
    "fetch_add": fetch_add,
}


async def slowest(seconds: float) -> float:
    return float(MPI.COMM_WORLD.allreduce(seconds, MPI.MAX))


if __name__ == "__main__":
    asyncio.run(serve(MPI.COMM_WORLD, MPI.COMM_WORLD.rank, slowest, LOOPS))
