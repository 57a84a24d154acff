"""`make bench-paramserver_memory`: a server's peak memory with one large table.

Trainers update random rows throughout two saves. The server then restarts, and the table is
resharded. It needs the table's memory, and disk space for three checkpoints.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import uvloop

from aiocomm.paramserver import SGD, Normal, ParameterClient
from aiocomm.units import format_seconds, format_size, parse_size

WIDTH, BATCH, TRAINERS = 64, 1000, 4
COMMAND = [sys.executable, "-m", "aiocomm"]


def report_peak(what: str, process: subprocess.Popen[str], table_bytes: int) -> None:
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{what} failed")
    peak = usage.ru_maxrss << 10
    click.echo(f"{what}: at most {format_size(peak)}, or {peak / table_bytes:.2f} times the table")


@contextlib.contextmanager
def server(what: str, directory: Path, table_bytes: int) -> Iterator[str]:
    command = [*COMMAND, "paramserver", f"--checkpoint-dir={directory}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().removeprefix("listening on ")
        finally:
            process.terminate()
        report_peak(what, process, table_bytes)


async def train(address: str, length: int, seed: int, pause: float, ends: list[float]) -> None:
    random, gradient = np.random.default_rng(seed), np.ones((BATCH, WIDTH), np.float32)
    async with ParameterClient([address]) as ps:
        while True:
            await ps.send_grad("table", gradient, random.integers(length, size=BATCH))
            ends.append(time.perf_counter())
            await asyncio.sleep(pause)


async def train_through_saves(address: str, length: int) -> None:
    async with ParameterClient([address]) as ps:
        await ps.init_param("table", Normal((length, WIDTH)), SGD())
        await ps.finish_init()
        for pace, pause in (("at full speed", 0.0), ("each with pauses of 10 ms", 0.01)):
            ends = [time.perf_counter()]
            trainers = [
                asyncio.create_task(train(address, length, seed, pause, ends))
                for seed in range(TRAINERS)
            ]
            await ps.save()
            ends.append(time.perf_counter())
            for trainer in trainers:
                trainer.cancel()
            await asyncio.wait(trainers)
            longest = max(later - earlier for earlier, later in itertools.pairwise(ends))
            click.echo(
                f"{TRAINERS} trainers {pace}: {len(ends) - 2:,} steps during a save of "
                f"{format_seconds(ends[-1] - ends[0])}, and none for {format_seconds(longest)}"
            )


@click.command(help=__doc__)
@click.option("--size", default="4GiB", show_default=True, help="The size of the table.")
def main(size: str) -> None:
    nbytes = parse_size(size)
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "old")
        with server("training and saving", directory, nbytes) as address:
            uvloop.run(train_through_saves(address, nbytes // (4 * WIDTH)))
        with server("restarting", directory, nbytes):
            pass
        targets = [f"--to={scratch}/new{number}" for number in range(3)]
        command = [*COMMAND, "reshard", f"--from={directory}", *targets]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, text=True) as process:
            report_peak("resharding for three servers", process, nbytes)


if __name__ == "__main__":
    main()
