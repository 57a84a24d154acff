"""Meeting inside a Slurm step: on its first node, at a port that follows from its number."""

from __future__ import annotations

import functools
import re

from aiocomm.address import Address
from aiocomm.collectives.launchers import known_place
from aiocomm.collectives.launchers.variables import no_address, number, read
from aiocomm.collectives.meeting import Arranger
from aiocomm.errors import ConfigError

_LAST_ORDINARY_STEP = 0xFFFFFFF0  # batch scripts and salloc's shell have higher numbers
# Below torch's default port, Kubernetes' node ports and the kernel's ephemeral ones.
_PORTS = range(20000, 29000)
_PORTS_PER_JOB = 61
_HOST = re.compile(r"(?:[\w.-]|\[\d+(?:[-,]\d+)*\])+")
_RANGES = re.compile(r"\[(\d+)[^\]]*\]")


def is_in_step() -> bool:
    return bool(read("SLURM_STEP_ID")) and (
        number("SLURM_STEP_ID", "SLURM_PROCID") <= _LAST_ORDINARY_STEP
    )


def arranger(rank: int, world_size: int) -> Arranger:
    nodes = read("SLURM_STEP_NODELIST")
    if not nodes:
        raise no_address("SLURM_NTASKS", "SLURM_STEP_NODELIST is")
    job, step = number("SLURM_JOB_ID", "SLURM_STEP_ID"), number("SLURM_STEP_ID", "SLURM_JOB_ID")
    port = _PORTS[(job * _PORTS_PER_JOB + step) % len(_PORTS)]
    host = first_host(nodes)
    spans_machines = host != re.sub(r"[][]", "", nodes)
    address = Address(host if spans_machines else "127.0.0.1", port)
    return functools.partial(known_place.arrange, address, f"slurm {job}.{step}")


def first_host(nodes: str) -> str:
    """`rack1-n03` from `rack[1-2]-n[03,05-08],login`."""
    first = _HOST.match(nodes)
    if first is None or nodes[first.end() : first.end() + 1] not in ("", ","):
        raise ConfigError(f"SLURM_STEP_NODELIST is not a list of nodes: {nodes!r}")
    return _RANGES.sub(r"\1", first[0])
