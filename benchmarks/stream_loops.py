"""asyncio's streams on uvloop, with mutual TLS. They are told each message's size."""

from __future__ import annotations

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator

import uvloop
from asyncio_rivals import Move, message_loops

from aiocomm import Communicator
from aiocomm.bench.loops import main
from aiocomm.bench.rows import Array


@contextlib.asynccontextmanager
async def connect(comm: Communicator) -> AsyncIterator[tuple[Move, Move]]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if comm.rank else ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(os.environ["AIOCOMM_TLS_CERT"], os.environ["AIOCOMM_TLS_KEY"])
    context.load_verify_locations(os.environ["AIOCOMM_TLS_CA"])
    context.verify_mode = ssl.CERT_REQUIRED
    limit = 1 << 24
    if comm.rank:
        port = await comm.broadcast()
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context, limit=limit)
    else:
        ends: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
        server = await asyncio.start_server(
            lambda reader, writer: ends.put_nowait((reader, writer)),
            "127.0.0.1",
            ssl=context,
            limit=limit,
        )
        await comm.broadcast(server.sockets[0].getsockname()[1])
        reader, writer = await ends.get()
        server.close()

    async def send(array: Array) -> None:
        writer.write(array.data.cast("B"))
        await writer.drain()

    async def receive(array: Array) -> None:
        array.data.cast("B")[:] = await reader.readexactly(array.nbytes)

    with contextlib.closing(writer):
        yield send, receive


if __name__ == "__main__":
    uvloop.run(main(message_loops(connect)))
