"""Learning this process's place in a job from whatever launched it."""

from __future__ import annotations

import os
from typing import Any

from aiocomm.collectives.communicator import Communicator
from aiocomm.errors import ConfigError

# Launchers nest, so the innermost comes first. The last item must be set too: a Slurm batch
# script has a rank and a size without being a rank.
_LAUNCHERS = (
    ("AIOCOMM_RANK", "AIOCOMM_WORLD_SIZE", None),
    ("RANK", "WORLD_SIZE", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", None),
    ("PMI_RANK", "PMI_SIZE", None),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_ID"),
)


def init(**options: Any) -> Communicator:
    """The communicator of the job that launched this process, or else a world of one.

    Use it with `async with`. The ranks meet at `AIOCOMM_ADDRESS`.
    """
    for rank_name, size_name, required in _LAUNCHERS:
        if not (_read(rank_name) or _read(size_name)) or (required and not _read(required)):
            continue
        rank, world_size = _number(rank_name, size_name), _number(size_name, rank_name)
        address = _read("AIOCOMM_ADDRESS")
        if world_size > 1 and not address:
            raise ConfigError(
                f"{size_name} is {world_size}, but AIOCOMM_ADDRESS is not set; set it on every "
                "rank to a host:port of rank 0's, or start the job with `aiocomm run`"
            )
        return Communicator(rank, world_size, address or None, **options)
    return Communicator(0, 1, None, **options)


def _read(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, companion: str) -> int:
    text = _read(name)
    if not text:
        raise ConfigError(f"{companion} is set and {name} is not; set both or neither")
    if not text.isdecimal():
        raise ConfigError(f"{name} must be a whole number, not {text!r}")
    return int(text)
