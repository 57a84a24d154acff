"""`make bench-fabric`: ping-pong over libfabric, beside `fi_pingpong` and mpi4py on the provider.

Each figure is half of a round trip, and the median of runs in which the three take turns.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

SIZES = (8, 1000, 5000, 50_000, 500_000, 3_000_000, 12_000_000)
PROVIDERS = ("tcp;ofi_rxm", "shm")
MPICH = Path(sys.prefix, "mpi/mpich/bin")


def trips(size: int) -> int:
    return min(50_000, 3_000_000_000 // size)


def pingpong_loop(size: int) -> str:
    """The same loop for both libraries. `A` is `await`, or nothing."""
    return f"""
    source, target = np.full({size}, rank + 1, np.uint8), np.zeros({size}, np.uint8)
    for count in {trips(size) // 10}, {trips(size)}:
        started = time.perf_counter()
        if rank == 0:
            for _ in range(count):
                A send(source, 1)
                A receive(target, 1)
        else:
            for _ in range(count):
                A receive(target, 0)
                A send(source, 0)
    times.append((time.perf_counter() - started) / count / 2 * 1e6)
    assert (target == 2 - rank).all()
"""


def run_ranks(launcher: list[str], program: str, **variables: str) -> list[float]:
    command = [*launcher, "-c", f"import time, numpy as np\ntimes = []\n{program}"]
    environment = os.environ | variables | {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    times: list[float] = json.loads(output)
    return times


def with_aiocomm(provider: str, sizes: tuple[int, ...]) -> list[float]:
    program = f"""
import aiocomm, uvloop
async def main(comm):
    rank, send, receive, times = comm.rank, comm.send, comm.recv_into, []
    {"".join(map(pingpong_loop, sizes)).replace(" A ", " await ")}
    assert comm.endpoint(1 - rank).transport == "ofi"
    return times
print(uvloop.run(aiocomm.spawn(main, 2, fabric={provider!r}, shared_memory=False))[0])
"""
    return run_ranks([sys.executable], program)


def when_idle(provider: str) -> list[float]:
    """The percentage of a core that a waiting rank uses, and a round trip's microseconds then."""
    program = f"""
import asyncio, aiocomm, uvloop
async def main(comm):
    waits = []
    await comm.barrier()
    await asyncio.sleep(1.5)
    used = time.process_time()
    await asyncio.sleep(4)
    used = time.process_time() - used
    for _ in range(11):
        if comm.rank:
            await comm.send(await comm.recv(0), 0)
        else:
            await asyncio.sleep(0.3)
            started = time.perf_counter()
            await comm.sendrecv(None, 1, 1)
            waits.append((time.perf_counter() - started) * 1e6)
    return [used / 4 * 100, *sorted(waits)[5:6]]
print(uvloop.run(aiocomm.spawn(main, 2, fabric={provider!r}, shared_memory=False))[0])
"""
    return run_ranks([sys.executable], program)


def with_mpi(provider: str, sizes: tuple[int, ...]) -> list[float]:
    program = f"""
from mpi4py import MPI
def main(comm):
    rank, send, receive = comm.rank, comm.Send, comm.Recv
    {"".join(map(pingpong_loop, sizes)).replace(" A ", " ")}
    if rank == 0:
        print(times)
main(MPI.COMM_WORLD)
"""
    return run_ranks(
        [str(MPICH / "mpiexec"), "-n", "2", str(MPICH / "python")],
        program,
        PYTHONPATH=os.pathsep.join(sys.path[1:]),
        MPIR_CVAR_CH4_NETMOD="ofi",
        MPIR_CVAR_NOLOCAL="1",
        FI_PROVIDER=provider,
        FI_TCP_IFACE="lo",
    )


def with_fi_pingpong(provider: str, sizes: tuple[int, ...]) -> list[float]:
    def measure(size: int) -> float:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        command = ["fi_pingpong", "-p", provider, "-e", "rdm", f"-S{size}", f"-I{trips(size)}"]
        environment = os.environ | {"FI_TCP_IFACE": "lo"}
        with subprocess.Popen([*command, "-B", port], env=environment, stdout=subprocess.DEVNULL):
            time.sleep(0.5)
            client = [*command, "-P", port, "127.0.0.1"]
            output = subprocess.run(client, env=environment, check=True, capture_output=True).stdout
        return float(output.split()[-2])

    return list(map(measure, sizes))


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="One run in place of five.")
@click.option("--provider", "providers", multiple=True, default=PROVIDERS)
@click.argument("sizes", nargs=-1, type=int)
def main(quick: bool, providers: tuple[str, ...], sizes: tuple[int, ...]) -> None:
    if not shutil.which("fi_pingpong"):
        raise click.ClickException("This needs fi_pingpong, which Debian has in libfabric-bin.")
    sizes, contenders = sizes or SIZES, (with_aiocomm, with_fi_pingpong, with_mpi)
    for provider in providers:
        runs = [[each(provider, sizes) for each in contenders] for _ in range(1 if quick else 5)]
        print(f"{provider:12}    aiocomm  fi_pingpong       mpi4py  (us)")
        for index, size in enumerate(sizes):
            times = [statistics.median(run[who][index] for run in runs) for who in range(3)]
            print(f"{size:10}", *(f"{each:12.2f}" for each in times))
        print("idle: {:.3f}% of a core, and a round trip of {:.0f} us".format(*when_idle(provider)))


if __name__ == "__main__":
    main()
