"""`make bench-paramserver`: the parameter server beside the same one on torch.distributed.rpc.

A step pushes a gradient, waits until SGD has applied it, and pulls the new values. Each contender
has one server process and this process as its trainer, with its library's default settings.
"""

from __future__ import annotations

import asyncio
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import click
import numpy as np
import uvloop
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

from aiocomm.paramserver import SGD, ParameterClient
from aiocomm.units import format_seconds

Array: TypeAlias = NDArray[Any]
Step: TypeAlias = Callable[[str, Array, Array | None], Awaitable[Array]]

LR = 0.5  # With small whole gradients the arithmetic is exact, so results must be equal.
RIVAL = "torch.distributed.rpc"


@dataclass
class Work:
    name: str
    shape: tuple[int, ...]
    rows: int | None
    steps: int


WORKS = [
    Work("dense, 200 kB", (50_000,), None, 200),
    Work("dense, 4 MiB", (1 << 20,), None, 50),
    Work("dense, 60 MB", (5000, 3000), None, 4),
    Work("1,000 rows of 1,000,000 x 64", (1_000_000, 64), 1000, 200),
    Work("20,000 rows of 1,000,000 x 16", (1_000_000, 16), 20_000, 20),
]

tables: dict[str, Any] = {}  # These live in the rival's server.


def rival_init(name: str, shape: tuple[int, ...]) -> None:
    import torch

    tables[name] = torch.zeros(shape)


def rival_push(name: str, gradient: Any, rows: Any) -> None:
    if rows is None:
        tables[name].add_(gradient, alpha=-LR)
    else:
        tables[name].index_add_(0, rows, gradient, alpha=-LR)


def rival_pull(name: str, rows: Any) -> Any:
    # With one trainer no update can overlap the reply, so it is spared a lock and a copy.
    return tables[name] if rows is None else tables[name].index_select(0, rows)


def join_rival(name: str, rank: int, rendezvous: str) -> Any:
    from torch.distributed import rpc

    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{rendezvous}")
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)
    return rpc


def serve_rival(rendezvous: str) -> None:
    join_rival("server", 0, rendezvous).shutdown()


async def measure(work: Work, contenders: dict[str, Step], rounds: int) -> list[float]:
    """Return each contender's median seconds for a step. The first round only warms up."""
    random = np.random.default_rng(0)
    shape = work.shape if work.rows is None else (work.rows, *work.shape[1:])
    gradients = [random.integers(-4, 5, shape).astype(np.float32) for _ in range(2)]
    expected = np.zeros(work.shape, np.float32)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        batch = [
            (
                gradient,
                None if work.rows is None else random.integers(len(expected), size=work.rows),
            )
            for gradient in itertools.islice(itertools.cycle(gradients), work.steps)
        ]
        for gradient, rows in batch:
            if rows is None:
                expected -= LR * gradient
            else:
                np.subtract.at(expected, rows, LR * gradient)
        for name in sorted(contenders, reverse=bool(number % 2)):
            started = time.perf_counter()
            for gradient, rows in batch:
                values = await contenders[name](work.name, gradient, rows)
            times[name].append((time.perf_counter() - started) / work.steps)
            if not np.array_equal(values, expected if rows is None else expected[rows]):
                raise click.ClickException(f"{name} gave wrong values for {work.name}")
            await asyncio.sleep(0.05)  # Let its threads stop spinning.
    return [statistics.median(seconds[1:]) for seconds in times.values()]


async def compare(address: str, rpc: Any, rounds: int) -> Table:
    import torch

    async def ours(name: str, gradient: Array, rows: Array | None) -> Any:
        await ps.send_grad(name, gradient, rows)
        return await ps.get_param(name, rows)

    async def theirs(name: str, gradient: Array, rows: Array | None) -> Any:
        index = None if rows is None else torch.from_numpy(rows)
        rpc.rpc_sync("server", rival_push, (name, torch.from_numpy(gradient), index))
        return rpc.rpc_sync("server", rival_pull, (name, index)).numpy()

    table = Table("push and pull", "aiocomm", f"{RIVAL} {torch.__version__}", "speedup", box=None)
    async with ParameterClient([address]) as ps:
        for work in WORKS:
            await ps.init_param(work.name, np.zeros(work.shape, np.float32), SGD(lr=LR))
            rpc.rpc_sync("server", rival_init, (work.name, work.shape))
        await ps.finish_init()
        for work in WORKS:
            own, rival = await measure(work, {"aiocomm": ours, RIVAL: theirs}, rounds)
            table.add_row(work.name, *map(format_seconds, (own, rival)), f"{rival / own:.1f}x")
    return table


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=9, show_default=True)
def main(rounds: int) -> None:
    command = [sys.executable, "-m", "aiocomm", "paramserver"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            assert server.stdout is not None
            address = server.stdout.readline().removeprefix("listening on ")
            rendezvous = f"{scratch}/rendezvous"
            processes = multiprocessing.get_context("spawn")
            processes.Process(target=serve_rival, args=(rendezvous,), daemon=True).start()
            rpc = join_rival("trainer", 1, rendezvous)
            try:
                Console(width=100).print(uvloop.run(compare(address, rpc, rounds)))
            finally:
                rpc.shutdown()
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
