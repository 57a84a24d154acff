"""Finding out from the environment which launcher started this process, and as which rank."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from aiocomm.collectives.rendezvous.launchers import mpi, pmi, slurm, torchrun, unsupported
from aiocomm.collectives.rendezvous.launchers.variables import no_address, number, read
from aiocomm.collectives.rendezvous.records import ServerLocator
from aiocomm.config import REPLACEMENT_VARIABLE


def _read_place(rank_name: str, size_name: str) -> tuple[int, int]:
    return number(rank_name, size_name), number(size_name, rank_name)


class _Launcher(NamedTuple):
    """A launcher is recognised if either of its two variables is set and it `applies`.

    `place` takes the names of the variables, and returns the rank and the world size.
    """

    rank_name: str
    size_name: str
    locator: Callable[[int, int], ServerLocator] | None
    applies: Callable[[], object] = lambda: True
    place: Callable[[str, str], tuple[int, int]] = _read_place


def _is_torchs_rank() -> bool:
    """`RANK` alone is too common a name to mean a launcher."""
    return bool(read("WORLD_SIZE") or (read("MASTER_ADDR") and read("RANK") != "0"))


def _is_not_sruns_pmi() -> bool:
    """`srun --mpi=pmi2` sets MPICH's variables too, but under srun the ranks do not need MPI."""
    is_mpiexecs = bool(read("MPI_LOCALNRANKS"))
    return is_mpiexecs or not slurm.is_in_step() or read("SLURM_STEP_NUM_TASKS") == "1"


def _step_has_size() -> bool:
    """Under `srun --preserve-env`, `SLURM_NTASKS` is the allocation's size, or is not set."""
    return slurm.is_in_step() and bool(read("SLURM_STEP_NUM_TASKS"))


# One launcher can run inside another, so they are listed from the innermost to the outermost.
_LAUNCHERS = (
    _Launcher("AIOCOMM_RANK", "AIOCOMM_WORLD_SIZE", None),
    _Launcher("RANK", "WORLD_SIZE", torchrun.locator, _is_torchs_rank),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", mpi.locator),
    _Launcher("PMI_ID", "PMI_PORT", mpi.locator, pmi.has_port, pmi.place),
    _Launcher("PMI_RANK", "PMI_SIZE", mpi.locator, _is_not_sruns_pmi),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", slurm.locator, _step_has_size),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", slurm.locator, slurm.is_in_step),
)


class Launch(NamedTuple):
    """This process's place in its job."""

    rank: int
    world_size: int
    address: str | None = None
    launcher: _Launcher | None = None

    def make_locator(self) -> ServerLocator | None:
        """Return how to locate the rendezvous server, if the ranks need one and have no address."""
        if self.launcher is None or self.world_size == 1 or self.address:
            return None
        if self.launcher.locator is None:
            raise no_address(self.launcher.size_name, "AIOCOMM_ADDRESS is")
        return self.launcher.locator(self.rank, self.world_size)


def find_launch() -> Launch:
    """Read the variables of the innermost launcher. Without one, this process is the only rank."""
    for launcher in _LAUNCHERS:
        if (read(launcher.rank_name) or read(launcher.size_name)) and launcher.applies():
            rank, world_size = launcher.place(launcher.rank_name, launcher.size_name)
            if world_size == 1 and launcher.locator is slurm.locator:
                # The only task of a Slurm step may itself be a launcher of several ranks.
                unsupported.check_alone()
            return Launch(rank, world_size, read("AIOCOMM_ADDRESS") or None, launcher)
    unsupported.check_alone()
    return Launch(0, 1)


def take_replacement_mark() -> bool:
    """Whether this process replaces a failed rank, and has not yet joined the job in its place."""
    return os.environ.pop(REPLACEMENT_VARIABLE, "") == "1"
