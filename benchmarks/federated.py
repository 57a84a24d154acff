"""`make bench-federated`: a 3-party round over TCP, on aiocomm's server and on XGBoost's.

Each contender is a server and three parties, all processes of their own. A round is a float32 sum
that returns a new array, and the parties go through a batch of rounds without pause. Secure rounds
are then compared with clear ones, and with Flower's SecAgg+ if that could be installed.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib.metadata
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import numpy as np
import uvloop
from numpy.typing import NDArray

from aiocomm.federated import FederatedCommunicator
from aiocomm.units import format_seconds, format_size

PARTIES = 3
# For each size in bytes, this is how many times faster aiocomm should be.
TARGETS = {4 << 10: 10, 16 << 20: 4}
SECURE_BYTES = 16 << 20
MOST_SECURE_COST = 4
FLOWER_PYTHON = Path(sys.prefix, "flower/bin/python")
BATCH_SECONDS = 0.5
SPAWN = multiprocessing.get_context("spawn")

Batch = Callable[[int, int], float]
"""Takes the bytes and the number of rounds, and returns the seconds for one round."""


def numbers(rank: int, nbytes: int) -> NDArray[np.float32]:
    """Return whole numbers, whose sum is exact in any order."""
    return (np.arange(nbytes // 4) % 1021 * (rank + 1)).astype(np.float32)


def check(total: NDArray[Any], nbytes: int) -> None:
    np.testing.assert_array_equal(total, sum(numbers(rank, nbytes) for rank in range(PARTIES)))


def aiocomm_party(
    rank: int, address: str, orders: Connection, is_secure: bool = False, averages: bool = False
) -> None:
    async def work() -> None:
        async with FederatedCommunicator(
            rank, PARTIES, address, secure_aggregation=is_secure, shared_memory=False
        ) as comm:
            call: Callable[[Any], Any] = comm.average if averages else comm.allreduce
            while order := await asyncio.to_thread(orders.recv):
                nbytes, rounds = order
                x = numbers(rank, nbytes)
                total = await call(x)  # This lines the parties up.
                started = time.perf_counter()
                for _ in range(rounds):
                    total = await call(x)
                seconds = time.perf_counter() - started
                await call(x[:1])  # Keep the check from slowing anyone's last round.
                check(total * PARTIES if averages else total, nbytes)
                orders.send(seconds / rounds)

    uvloop.run(work())


def xgboost_party(rank: int, address: str, orders: Connection) -> None:
    from xgboost import collective

    with collective.CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=address,
        federated_world_size=PARTIES,
        federated_rank=rank,
    ):
        while order := orders.recv():
            nbytes, rounds = order
            x = numbers(rank, nbytes)
            total = collective.allreduce(x, collective.Op.SUM)
            started = time.perf_counter()
            for _ in range(rounds):
                total = collective.allreduce(x, collective.Op.SUM)
            seconds = time.perf_counter() - started
            collective.allreduce(x[:1], collective.Op.SUM)
            check(total, nbytes)
            orders.send(seconds / rounds)


@contextlib.contextmanager
def running(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def aiocomm_server(*flags: str) -> Iterator[str]:
    """Run the server as users do, so that it logs every round."""
    with running("-m", "aiocomm", "federated", f"--world-size={PARTIES}", *flags) as process:
        assert process.stdout is not None
        yield process.stdout.readline().split()[-1]


@contextlib.contextmanager
def xgboost_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    program = f"import xgboost.federated as f; f.run_federated_server({PARTIES}, {port})"
    with running("-c", program) as process:
        while process.poll() is None:
            with (
                contextlib.suppress(ConnectionError),
                socket.create_connection(("127.0.0.1", port)),
            ):
                break
            time.sleep(0.05)
        else:
            raise click.ClickException("XGBoost's server did not start; is xgboost installed?")
        yield f"127.0.0.1:{port}"


@contextlib.contextmanager
def parties(party: Callable[[int, str, Connection], None], address: str) -> Iterator[Batch]:
    pipes, processes = [], []
    for rank in range(PARTIES):
        ours, theirs = SPAWN.Pipe()
        processes.append(SPAWN.Process(target=party, args=(rank, address, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)

    def batch(nbytes: int, rounds: int) -> float:
        for pipe in pipes:
            pipe.send((nbytes, rounds))
        return max(float(pipe.recv()) for pipe in pipes)

    try:
        yield batch
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def aiocomm_rounds(is_secure: bool, averages: bool) -> Iterator[Batch]:
    party = functools.partial(aiocomm_party, is_secure=is_secure, averages=averages)
    flags = ["--secure-aggregation"] if is_secure else []
    with aiocomm_server(*flags) as address, parties(party, address) as batch:
        yield batch


def flower_version(python: Path) -> str | None:
    program = "import importlib.metadata as m; print(m.version('flwr'))"
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = [str(python), "-c", program]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()
    return None


@contextlib.contextmanager
def flower_rounds(python: Path) -> Iterator[Batch]:
    with subprocess.Popen(
        [python, Path(__file__).with_name("federated_flower.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "FLWR_TELEMETRY_ENABLED": "0"},
    ) as process:

        def batch(nbytes: int, rounds: int) -> float:
            assert process.stdout is not None
            print(nbytes, rounds, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield batch


def measure(contenders: list[Batch], nbytes: int, batches: int, seconds: float) -> list[float]:
    """Return each contender's median. They warm up, and then alternate."""
    rounds = []
    for batch in contenders:
        guess = max(2, int(seconds / batch(nbytes, 3)))
        rounds.append(max(3, int(seconds / batch(nbytes, guess))))
    times = [
        [batch(nbytes, count) for batch, count in zip(contenders, rounds, strict=True)]
        for _ in range(batches)
    ]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def short(seconds: float) -> str:
    return format_seconds(float(f"{seconds:.3g}"))


def compare_with_xgboost(batches: int, seconds: float) -> None:
    with (
        aiocomm_server() as ours,
        xgboost_server() as theirs,
        parties(aiocomm_party, ours) as our_batch,
        parties(xgboost_party, theirs) as their_batch,
    ):
        click.echo(
            f"A round of {PARTIES} parties over TCP, against XGBoost "
            f"{importlib.metadata.version('xgboost')}; median of {batches} batches"
        )
        row = "{:>8}{:>12}{:>12}{:>9}{:>8}  {}".format
        click.echo(row("size", "aiocomm", "XGBoost", "faster", "target", ""))
        for nbytes, target in TARGETS.items():
            times = measure([our_batch, their_batch], nbytes, batches, seconds)
            ratio = times[1] / times[0]
            verdict = "met" if ratio >= target else "MISSED"
            cells = *map(short, times), f"{ratio:.1f}x", f"{target}x", verdict
            click.echo(row(format_size(nbytes), *cells))


def compare_secure_rounds(flower_python: Path, batches: int, seconds: float) -> None:
    version = flower_version(flower_python)
    rival = f"Flower {version}" if version else "no Flower"
    click.echo(f"\nA secure round of {format_size(SECURE_BYTES)}, against a clear one and {rival}")
    row = "{:>8}{:>12}{:>12}{:>9}{:>8}  {:8}{:>10}{:>9}".format
    click.echo(row("call", "clear", "secure", "costs", "target", "", "Flower", "faster"))
    for averages in False, True:
        with contextlib.ExitStack() as stack:
            contenders = [aiocomm_rounds(False, averages), aiocomm_rounds(True, averages)]
            if averages and version:
                contenders.append(flower_rounds(flower_python))
            running = list(map(stack.enter_context, contenders))
            clear, secure, *flower = measure(running, SECURE_BYTES, batches, seconds)
        verdict = "met" if secure <= MOST_SECURE_COST * clear else "MISSED"
        cells = short(clear), short(secure), f"{secure / clear:.1f}x", f"{MOST_SECURE_COST}x"
        theirs = (short(flower[0]), f"{flower[0] / secure:.1f}x") if flower else ("", "")
        click.echo(row("average" if averages else "sum", *cells, verdict, *theirs))


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Fewer and shorter batches.")
@click.option(
    "--flower-python",
    type=click.Path(path_type=Path),
    default=FLOWER_PYTHON,
    help="The Python of an environment that has flwr.",
)
def main(quick: bool, flower_python: Path) -> None:
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112 (gRPC reads it in lower case)
    batches, seconds = (3, BATCH_SECONDS / 5) if quick else (7, BATCH_SECONDS)
    compare_with_xgboost(batches, seconds)
    compare_secure_rounds(flower_python, batches, seconds)


if __name__ == "__main__":
    main()
