"""pyzmq's asyncio sockets: a PAIR over a Unix socket, or over TCP."""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
from collections.abc import AsyncIterator

import uvloop
import zmq.asyncio
from asyncio_rivals import Move, message_loops

from aiocomm import Communicator
from aiocomm.bench.loops import main


@contextlib.asynccontextmanager
async def connect(comm: Communicator) -> AsyncIterator[tuple[Move, Move]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.asyncio.Context() as context,
        context.socket(zmq.PAIR) as socket,
    ):
        if comm.rank == 0:
            socket.bind("tcp://127.0.0.1:*" if sys.argv[2] == "tcp" else f"ipc://{folder}/socket")
            await comm.broadcast(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        else:
            socket.connect(await comm.broadcast())
        yield functools.partial(socket.send, copy=False), socket.recv_into


if __name__ == "__main__":
    uvloop.run(main(message_loops(connect)))
