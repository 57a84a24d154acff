"""`make bench-core`: aiocomm beside blocking mpi4py on Open MPI and on MPICH, and grpc.aio."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from collections.abc import Callable
from pathlib import Path

import aiocomm
from aiocomm.bench.contender import Contender, Launch
from aiocomm.bench.rows import Setup
from aiocomm.cli.bench import bench_command

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build" / "bench"


def is_oversubscribed(setup: Setup) -> bool:
    return setup.ranks > len(os.sched_getaffinity(0))


def physical_cores() -> int:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})


def open_mpi_settings(setup: Setup) -> dict[str, str]:
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    # Only when Open MPI would refuse the job, as this also stops it binding ranks to cores.
    if setup.ranks > physical_cores():
        env["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    if is_oversubscribed(setup):
        env["OMPI_MCA_mpi_yield_when_idle"] = "1"
    if setup.tcp_only:
        env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}
        env["OMPI_MCA_btl_tcp_if_include"] = "lo"
    return env


def mpich_settings(setup: Setup) -> dict[str, str]:
    env = {"HYDRA_IFACE": "lo"}
    if is_oversubscribed(setup):
        # Not ENABLE_HEAVY_YIELD, which sleeps, and makes a small allreduce ten times slower.
        env |= {"MPIR_CVAR_POLLS_BEFORE_YIELD": "1", "MPIR_CVAR_POSIX_POLL_FREQUENCY": "1"}
    if setup.tcp_only:
        # libfabric, because the wheel's UCX cannot connect over loopback alone.
        env |= {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"}
        env |= {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return env


def mpi(name: str, package: str, settings: Callable[[Setup], dict[str, str]]) -> Contender:
    venv = Path(sys.prefix, "mpi", package)  # the Makefile makes it
    site = [str(path) for path in venv.glob("lib/python*/site-packages")]
    versions = {found.name: found.version for found in importlib.metadata.distributions(path=site)}
    # The ranks borrow this environment's NumPy and timing code.
    path = os.pathsep.join([*site, str(Path(aiocomm.__file__).parent.parent), *sys.path])

    def launch(setup: Setup) -> Launch:
        command = [venv / "bin/mpiexec", "-n", setup.ranks, venv / "bin/python", "-m", "mpi4py"]
        command.append(HERE / "mpi_loops.py")
        return Launch(list(map(str, command)), {"PYTHONPATH": path, **settings(setup)})

    return Contender(name, f"{versions[package]} (mpi4py {versions['mpi4py']})", launch)


def grpc_aio() -> Contender:
    def launch(setup: Setup) -> Launch:
        run = [sys.executable, "-m", "aiocomm", "run", "-n", str(setup.ranks)]
        return Launch([*run, str(HERE / "grpc_loops.py")], {})

    return Contender("grpc.aio", importlib.metadata.version("grpcio"), launch)


def rivals() -> list[Contender]:
    return [
        mpi("Open MPI", "openmpi", open_mpi_settings),
        mpi("MPICH", "mpich", mpich_settings),
        grpc_aio(),
    ]


if __name__ == "__main__":
    bench_command(rivals, save_to=BUILD / "results.json")()
