"""Learning this process's place in a job from whatever launched it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from aiocomm.collectives.communicator import Communicator
from aiocomm.collectives.launchers import mpi, slurm, torchrun
from aiocomm.collectives.launchers.variables import no_address, number, read
from aiocomm.collectives.meeting import Arranger


class _Launcher(NamedTuple):
    rank_name: str
    size_name: str
    arranger: Callable[[int, int], Arranger] | None
    applies: Callable[[], object] = lambda: True


def _is_not_sruns_pmi() -> bool:
    """`srun --mpi=pmi2` sets MPICH's variables too, and needs no MPI. Only mpiexec sets this."""
    return bool(read("MPI_LOCALNRANKS")) or not slurm.is_in_step()


# Launchers nest, so the innermost comes first.
_LAUNCHERS = (
    _Launcher("AIOCOMM_RANK", "AIOCOMM_WORLD_SIZE", None),
    _Launcher("RANK", "WORLD_SIZE", torchrun.arranger, lambda: read("WORLD_SIZE")),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", mpi.arranger),
    _Launcher("PMI_RANK", "PMI_SIZE", mpi.arranger, _is_not_sruns_pmi),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", slurm.arranger, slurm.is_in_step),
)


def init(**options: Any) -> Communicator:
    """The communicator of the job that launched this process, or else a world of one.

    Use it with `async with`. It knows `aiocomm run`, torchrun, mpiexec and srun, and meets at
    `AIOCOMM_ADDRESS` if that is set. Every rank must call it equally often.
    """
    for rank_name, size_name, arranger, applies in _LAUNCHERS:
        if not ((read(rank_name) or read(size_name)) and applies()):
            continue
        rank, world_size = number(rank_name, size_name), number(size_name, rank_name)
        address = read("AIOCOMM_ADDRESS")
        comm = Communicator(rank, world_size, address or None, **options)
        if world_size > 1 and not address:
            if arranger is None:
                raise no_address(size_name, "AIOCOMM_ADDRESS is")
            comm._arrange = arranger(rank, world_size)
        return comm
    return Communicator(0, 1, None, **options)
