"""`make bench-torch_backend`: torch.distributed on aiocomm beside Gloo, in two processes.

Both groups live in the same one-thread processes, and alternate. The sums are checked, and so is
that both train the same model. The last column is torch's fake backend, which moves no data.
"""

from __future__ import annotations

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers that backend)

import aiocomm.torch  # noqa: F401  (registers the backend)
from aiocomm.units import format_size

RANKS = 2
Step = Callable[[], object]


def race(steps: list[Step], rounds: int) -> list[float]:
    """Return each one's median seconds, over batches of about 0.2 s. The first only warms up."""
    times: list[list[float]] = [[] for _ in steps]
    counts = [5] * len(steps)
    for number in range(rounds + 1):
        for index in sorted(range(len(steps)), reverse=bool(number % 2)):
            dist.barrier()
            started = time.perf_counter()
            for _ in range(counts[index]):
                steps[index]()
            seconds = torch.tensor((time.perf_counter() - started) / counts[index])
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            times[index].append(seconds.item())
            counts[index] = max(2, round(0.2 / seconds.item()))
    return [statistics.median(seconds[1:]) for seconds in times]


def allreduce(nbytes: int, groups: list[Any], rounds: int) -> list[float]:
    tensor = torch.zeros(nbytes // 4)
    times = race([partial(dist.all_reduce, tensor, group=group) for group in groups], rounds)
    for group in groups[:2]:
        dist.all_reduce(tensor.copy_(torch.arange(len(tensor))), group=group)
        assert torch.equal(tensor, RANKS * torch.arange(float(len(tensor))))
    return times


def ddp(network: Any, batch: Any, groups: list[Any], rounds: int) -> list[float]:
    def step(model: Any, optimizer: Any) -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    wrap = nn.parallel.DistributedDataParallel
    models = [wrap(copy.deepcopy(network), process_group=group) for group in groups]
    models[2].register_comm_hook(None, noop_hook)  # The fake backend's futures hold no result.
    steps: list[Step] = [partial(step, m, torch.optim.SGD(m.parameters(), 1e-3)) for m in models]
    for each in steps * 3:
        each()
    assert all(map(torch.equal, models[0].parameters(), models[1].parameters()))
    return race(steps, rounds)


def be_rank(rank: int, store: str, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("aiocomm", f"file://{store}", rank=rank, world_size=RANKS)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo"), dist.new_group(backend="fake")]
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    perceptron = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
    works = {f"allreduce {format_size(n)}": partial(allreduce, n) for n in (8, 1 << 16, 1 << 24)}
    works["DDP step: transformer, 3.2 M weights, 128 tokens"] = partial(
        ddp, nn.TransformerEncoder(layer, 4), torch.randn(4, 32, 256) + rank
    )
    works["DDP step: perceptron, 4.2 M weights, 32 rows"] = partial(
        ddp, perceptron, torch.randn(32, 1024) + rank
    )
    table = Table(f"torch {torch.__version__}", "aiocomm", "Gloo", "speedup", "no data", box=None)
    for name, work in works.items():
        own, rival, floor = work(groups, rounds)
        times = [f"{seconds * 1e3:.3f} ms" for seconds in (own, rival, floor)]
        table.add_row(name, *times[:2], f"{rival / own:.2f}x", times[2])
    if rank == 0:
        Console(width=110).print(table)
    dist.destroy_process_group()


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Fewer rounds.")
def main(quick: bool) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(be_rank, (f"{folder}/store", 3 if quick else 9), RANKS)


if __name__ == "__main__":
    main()
