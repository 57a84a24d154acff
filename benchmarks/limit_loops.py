"""The machine's own limits on latency: a bare shared flag, one memcpy, a raw socket that spins."""

from __future__ import annotations

import ctypes
import functools
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import uvloop

import aiocomm
from aiocomm.bench.loops import main
from aiocomm.bench.trial import Trial


@functools.cache
def compiled() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/limit.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


async def flag(comm: aiocomm.Communicator, trial: Trial) -> None:
    if trial.rank == 0:
        await comm.send(aiocomm.by_reference(flags := aiocomm.zeros(4096, np.uint8)), 1)
    else:
        flags = await comm.recv(0)
    buffers, through_flags = (trial.source.ctypes, trial.target.ctypes), compiled().through_flags
    async for batch in trial.batches():
        through_flags(flags.ctypes, trial.rank, *buffers, ctypes.c_long(len(batch)))


async def memcpy(comm: aiocomm.Communicator, trial: Trial) -> None:
    source = await comm.sendrecv(trial.source, 1 - trial.rank, 1 - trial.rank)
    async for batch in trial.batches():
        for _ in range(2 * len(batch) if trial.rank == 0 else 0):
            trial.target[:] = source
    if trial.rank:
        trial.target[:] = source


async def raw_socket(comm: aiocomm.Communicator, trial: Trial) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = await comm.broadcast(listener.getsockname())
        connection = socket.create_connection(address) if trial.rank else listener.accept()[0]
    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        buffers = trial.source.ctypes, trial.target.ctypes, ctypes.c_long(trial.source.nbytes)
        through_socket = compiled().through_socket
        async for batch in trial.batches():
            through_socket(connection.fileno(), trial.rank, *buffers, ctypes.c_long(len(batch)))


async def latency(comm: aiocomm.Communicator, trial: Trial) -> None:
    on_this_host = flag if trial.source.nbytes == 8 else memcpy
    await (raw_socket if sys.argv[2] == "tcp" else on_this_host)(comm, trial)


if __name__ == "__main__":
    uvloop.run(main({"latency": latency}))
