"""Trainers learn an embedding table that outlives a killed server, and moves to more servers.

Run with `python examples/embeddings.py`. It starts the servers and the trainers itself. The model
predicts a pair's score as the dot product of the two items' vectors.
"""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from numpy.typing import NDArray

import aiocomm
from aiocomm.paramserver import Adagrad, Normal, ParameterClient

TRAINERS, STEPS, BATCH = 3, 150, 1024
ITEMS, WIDTH = 10_000, 32  # over 1 MiB, so each server holds some of the rows
HIDDEN = np.random.default_rng(0).uniform(0, 1, (ITEMS, 2)).astype(np.float32)
AIOCOMM = [sys.executable, "-m", "aiocomm"]


def errors(pairs: NDArray[Any], vectors: NDArray[Any]) -> Any:
    truth = HIDDEN[pairs]
    return (vectors[:, 0] * vectors[:, 1]).sum(1) - (truth[:, 0] * truth[:, 1]).sum(1)


async def train(comm: aiocomm.Communicator, servers: list[aiocomm.Address]) -> None:
    random = np.random.default_rng([len(servers), comm.rank])
    async with ParameterClient(servers) as ps:
        if await ps.begin_init():
            table = Normal((ITEMS, WIDTH), mean=0.1, std=0.01)  # Each server draws its own rows.
            await ps.init_param("items", table, Adagrad(lr=0.05))
            await ps.finish_init()
            print(f"trainer {comm.rank} initialized the table")
        for _ in range(STEPS):
            pairs = random.integers(ITEMS, size=(BATCH, 2))
            vectors = await ps.get_param("items", rows=pairs)
            gradient = errors(pairs, vectors)[:, None, None] * vectors[:, ::-1]
            await ps.send_grad("items", gradient, rows=pairs)


@contextlib.asynccontextmanager
async def server(directory: Path, port: int = 0) -> AsyncIterator[tuple[Process, aiocomm.Address]]:
    command = [*AIOCOMM, "paramserver", f"--port={port}", f"--checkpoint-dir={directory}"]
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE)
    try:
        assert process.stdout is not None
        line = await process.stdout.readline()
        yield process, aiocomm.Address.parse(line.removeprefix(b"listening on "))
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


async def held_out_error(ps: ParameterClient) -> float:
    pairs = np.random.default_rng(99).integers(ITEMS, size=(10_000, 2))
    return float(np.sqrt(np.mean(errors(pairs, await ps.get_param("items", rows=pairs)) ** 2)))


async def train_on_two_servers(scratch: Path) -> None:
    async with (
        server(scratch / "a") as (_, first),
        server(scratch / "b") as (victim, second),
        ParameterClient([first, second]) as ps,
    ):
        training = asyncio.create_task(aiocomm.spawn(train, TRAINERS, [first, second]))
        print(f"error at first: {await held_out_error(ps):.3f}")
        while (error := await held_out_error(ps)) > 0.15 and not training.done():
            await asyncio.sleep(0.01)
        await ps.save()
        victim.kill()
        await victim.wait()
        print(f"killed the second server at an error of {error:.3f}; starting it again")
        async with server(scratch / "b", second.port):
            await training
            print(f"error on two servers: {await held_out_error(ps):.3f}")


async def train_on_three_servers(scratch: Path) -> None:
    async with contextlib.AsyncExitStack() as stack:
        servers = [(await stack.enter_async_context(server(scratch / name)))[1] for name in "xyz"]
        ps = await stack.enter_async_context(ParameterClient(servers))
        print(f"error on three servers: {await held_out_error(ps):.3f}")
        await aiocomm.spawn(train, TRAINERS, servers)
        print(f"error at the end: {await held_out_error(ps):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(train_on_two_servers(Path(scratch)))
        folders = ["--from=a", "--from=b", "--to=x", "--to=y", "--to=z"]
        subprocess.run([*AIOCOMM, "reshard", *folders], cwd=scratch, check=True)
        uvloop.run(train_on_three_servers(Path(scratch)))
