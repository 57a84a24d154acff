"""`make bench-core`: aiocomm beside blocking mpi4py, other libraries and the machine's limits."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from collections.abc import Callable
from pathlib import Path

import aiocomm
from aiocomm._system.linux import hardware
from aiocomm.bench.contender import Contender, Launch, launch_ranks
from aiocomm.bench.rows import Setup
from aiocomm.cli.bench import bench_command

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build" / "bench"


def is_oversubscribed(setup: Setup) -> bool:
    return setup.ranks > hardware.usable_cores()


def open_mpi_settings(setup: Setup) -> dict[str, str]:
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    # Set this only if Open MPI would refuse the job, as it also stops it binding ranks to cores.
    if setup.ranks > hardware.physical_cores():
        env["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    if is_oversubscribed(setup):
        env["OMPI_MCA_mpi_yield_when_idle"] = "1"
    if setup.link == "tcp":
        env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}
        env["OMPI_MCA_btl_tcp_if_include"] = "lo"
    return env


def mpich_settings(setup: Setup) -> dict[str, str]:
    env = {"HYDRA_IFACE": "lo"}
    if is_oversubscribed(setup):
        # Avoid ENABLE_HEAVY_YIELD, which sleeps and makes a small allreduce ten times slower.
        env |= {"MPIR_CVAR_POLLS_BEFORE_YIELD": "1", "MPIR_CVAR_POSIX_POLL_FREQUENCY": "1"}
    if setup.link == "tcp":
        # Use libfabric, because the wheel's UCX cannot connect over loopback alone.
        env |= {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"}
        env |= {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return env


def environment(folder: str) -> tuple[Path, dict[str, str], str]:
    """Return a virtual environment from the Makefile, its versions, and a path that adds ours."""
    venv = Path(sys.prefix, folder)
    site = [str(path) for path in venv.glob("lib/python*/site-packages")]
    versions = {found.name: found.version for found in importlib.metadata.distributions(path=site)}
    path = os.pathsep.join([*site, str(Path(aiocomm.__file__).parent.parent), *sys.path])
    return venv, versions, path


def mpi(name: str, package: str, settings: Callable[[Setup], dict[str, str]]) -> Contender:
    venv, versions, path = environment(f"mpi/{package}")

    def launch(setup: Setup) -> Launch | None:
        command = [venv / "bin/mpiexec", "-n", setup.ranks, venv / "bin/python", "-m", "mpi4py"]
        command.append(HERE / "mpi_loops.py")
        env = {"PYTHONPATH": path, **settings(setup)}
        return None if setup.link == "tls" else Launch(list(map(str, command)), env)

    return Contender(name, f"{versions[package]} (mpi4py {versions['mpi4py']})", launch)


def mpis() -> list[Contender]:
    return [mpi("Open MPI", "openmpi", open_mpi_settings), mpi("MPICH", "mpich", mpich_settings)]


def script(name: str, setups: list[Setup], **env: str) -> Callable[[Setup], Launch | None]:
    def launch(setup: Setup) -> Launch | None:
        command, usual = launch_ranks(setup, str(HERE / name))
        return Launch(command, {**usual, **env}) if setup in setups else None

    return launch


def ucxx() -> list[Contender]:
    _, versions, path = environment("ucxx")
    if "ucxx-cu12" not in versions:
        return []
    settings = {"UCXPY_PROGRESS_MODE": "polling", "UCX_NET_DEVICES": "lo"}
    launch = script("ucxx_loops.py", [Setup()], PYTHONPATH=path, **settings)
    return [Contender("UCXX", versions["ucxx-cu12"], launch)]


def rivals() -> list[Contender]:
    version, usual, tcp = importlib.metadata.version, Setup(), Setup(link="tcp")
    gloo = script("gloo_loops.py", [usual, tcp, Setup(ranks=4)], GLOO_SOCKET_IFNAME="lo")
    return [
        *mpis(),
        Contender("Gloo", version("torch"), gloo),
        *ucxx(),
        Contender("pyzmq", version("pyzmq"), script("zmq_loops.py", [usual, tcp])),
        Contender("grpc.aio", version("grpcio"), script("grpc_loops.py", [usual])),
        Contender("streams", version("uvloop"), script("stream_loops.py", [Setup(link="tls")])),
        Contender("limit", "in C", script("limit_loops.py", [usual, tcp]), is_rival=False),
    ]


if __name__ == "__main__":
    bench_command(rivals, save_to=BUILD / "results.json")()
