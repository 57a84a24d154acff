"""`make bench-streams`: a stream beside grpc.aio, and a topic beside pyzmq's asyncio PUB/SUB.

Rank 0 sends, and the other ranks read and check every item. A sample is the time from a barrier to
the next, which a reader enters once it has the last item. Words on the command line choose rows.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import grpc
import numpy as np
import uvloop
import zmq.asyncio
from numpy.typing import NDArray

import aiocomm

ROUNDS, SECONDS_PER_SAMPLE = 5, 0.4
KIB, MIB = 1 << 10, 1 << 20
NO_GRPC_LIMITS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]

Move = Callable[[int], Awaitable[None]]
"""Takes this rank's part in moving that many items."""


class Row(NamedTuple):
    kind: str
    size: int
    link: str

    def __str__(self) -> str:
        unit, name = (MIB, "MiB") if self.size >= MIB else (KIB, "KiB")
        size = f"{self.size // unit}{name}" if self.size >= KIB else f"{self.size}B"
        return f"{self.kind} {size} {self.link}"

    def item(self) -> bytes | NDArray[np.uint8]:
        """A large item of a topic is an array of weights. gRPC can send only bytes."""
        values = np.random.default_rng(0).integers(0, 256, self.size, np.uint8)
        return values if self.kind == "topic" and self.size >= MIB else values.tobytes()


ROWS = [
    Row(kind, size, link)
    for link in ("shm", "tcp")
    for kind in ("stream", "topic")
    for size in (64, 4 * KIB, MIB, 100 * MIB)
]


def check(count: int, found: int, last: Any, item: Any) -> None:
    """Comparing the whole of a large item would take as long as moving it."""
    step = 1 + len(item) // 4099
    assert found == count and memoryview(last)[::step] == memoryview(item)[::step]


@contextlib.asynccontextmanager
async def connected(comm: aiocomm.Communicator, row: Row) -> AsyncIterator[Any]:
    """Yield rank 0's worker there, and an endpoint to it on the other ranks."""
    async with aiocomm.Worker(shared_memory=row.link == "shm") as worker:
        address = await comm.broadcast(None if comm.rank else str(await worker.listen()))
        yield await worker.connect(address) if comm.rank else worker


@contextlib.asynccontextmanager
async def aiocomm_stream(comm: aiocomm.Communicator, row: Row) -> AsyncIterator[Move]:
    item = row.item()

    async def items(count: int) -> AsyncIterator[Any]:
        for _ in range(count):
            yield item

    async def move(count: int) -> None:
        if comm.rank:
            found = 0
            async for last in side.stream("items", count):  # noqa: B007
                found += 1
            check(count, found, last, item)

    async with connected(comm, row) as side:
        if comm.rank == 0:
            side.register("items", items)
        yield move


@contextlib.asynccontextmanager
async def grpc_stream(comm: aiocomm.Communicator, row: Row) -> AsyncIterator[Move]:
    item = row.item()

    async def items(request: bytes, context: object) -> AsyncIterator[Any]:
        for _ in range(int(request)):
            yield item

    async def move(count: int) -> None:
        if comm.rank:
            found = 0
            async for last in method(b"%d" % count):  # noqa: B007
                found += 1
            check(count, found, last, item)

    if comm.rank:
        async with grpc.aio.insecure_channel(await comm.broadcast(), NO_GRPC_LIMITS) as channel:
            method: Any = channel.unary_stream("/bench/Items")
            yield move
        return
    server = grpc.aio.server(options=NO_GRPC_LIMITS)
    methods: dict[str, Any] = {"Items": grpc.unary_stream_rpc_method_handler(items)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", methods)])
    with tempfile.TemporaryDirectory() as folder:
        if row.link == "shm":
            server.add_insecure_port(address := f"unix:{folder}/socket")
        else:
            address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        await comm.broadcast(address)
        yield move
        await server.stop(None)


@contextlib.asynccontextmanager
async def aiocomm_topic(comm: aiocomm.Communicator, row: Row) -> AsyncIterator[Move]:
    item = row.item()

    async def publish(count: int) -> None:
        for _ in range(count):
            await topic.publish(item)

    async def read(count: int) -> None:
        for _ in range(count):
            last = await anext(updates)
        check(count, count - updates.skipped, last, item)

    async with connected(comm, row) as side:
        topic: Any = None if comm.rank else side.topic("items")
        await comm.barrier()
        if comm.rank == 0:
            yield publish
            return
        async with side.subscribe("items") as updates:
            yield read


@contextlib.asynccontextmanager
async def zmq_topic(comm: aiocomm.Communicator, row: Row) -> AsyncIterator[Move]:
    """With no high-water marks, so that it loses nothing. It copies only where that is faster."""
    item, copy = row.item(), row.size < 64 * KIB

    async def publish(count: int) -> None:
        for _ in range(count):
            await socket.send(item, copy=copy)

    async def read(count: int) -> None:
        for _ in range(count):
            last = await socket.recv(copy=copy)
        check(count, count, last, item)

    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.asyncio.Context() as context,
        context.socket(zmq.SUB if comm.rank else zmq.XPUB) as socket,
    ):
        socket.set_hwm(0)
        if comm.rank:
            socket.connect(await comm.broadcast())
            socket.subscribe(b"")
            yield read
            return
        socket.setsockopt(zmq.XPUB_VERBOSE, 1)  # XPUB is a PUB that shows its subscriptions.
        socket.bind("tcp://127.0.0.1:*" if row.link == "tcp" else f"ipc://{folder}/socket")
        await comm.broadcast(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        for _ in range(comm.world_size - 1):
            await socket.recv()
        yield publish


async def seconds_per_item(comm: aiocomm.Communicator, move: Move, count: int) -> float:
    await comm.barrier()
    started = time.perf_counter()
    await move(count)
    await comm.barrier()
    seconds: float = await comm.broadcast((time.perf_counter() - started) / count)
    return seconds


async def measure(comm: aiocomm.Communicator, row: Row) -> list[float]:
    """Return the median seconds per item of aiocomm and of its rival, which take turns."""
    ours, theirs = (aiocomm_stream, grpc_stream)
    if row.kind == "topic":
        ours, theirs = aiocomm_topic, zmq_topic
    async with ours(comm, row) as first, theirs(comm, row) as second:
        counts = []
        for move in first, second:  # This warms up, too.
            count = 3
            while await seconds_per_item(comm, move, count) * count < SECONDS_PER_SAMPLE / 2:
                count *= 2
            counts.append(count)
        samples = [
            [await seconds_per_item(comm, *each) for each in zip((first, second), counts)]  # noqa: B905
            for _ in range(ROUNDS)
        ]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


async def main() -> None:
    print(f"{'items a second':20}{'aiocomm':>12}{'rival':>12}{'ratio':>8}")
    for row in ROWS:
        if set(sys.argv[1:]) <= set(str(row).split()):
            ranks = 4 if row.kind == "topic" else 2
            ours, theirs = (await aiocomm.spawn(measure, ranks, row))[0]
            print(f"{row!s:20}{1 / ours:12,.0f}{1 / theirs:12,.0f}{theirs / ours:8.1f}", flush=True)


if __name__ == "__main__":
    uvloop.run(main())
