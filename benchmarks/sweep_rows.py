"""The rows of the sweep: every operation, in every band of sizes, in every setup."""

from __future__ import annotations

import random
from collections.abc import Collection
from typing import NamedTuple

from aiocomm.bench import rows
from aiocomm.bench.rows import Row, Setup

SETUPS = {
    "shm2": Setup(2, "shm"),
    "shm4": Setup(4, "shm"),
    "tcp2": Setup(2, "tcp"),
    "tcp4": Setup(4, "tcp"),
}
OPERATIONS = {
    "pingpong": rows.LATENCY,
    "sendrecv": rows.SENDRECV,
    "allreduce": rows.ALLREDUCE,
    "reduce": rows.REDUCE,
    "reduce_scatter": rows.REDUCE_SCATTER,
    "broadcast": rows.ROTATING_BROADCAST,
    "allgather": rows.ALLGATHER,
    "gather": rows.GATHER,
    "scatter": rows.SCATTER,
    "alltoall": rows.ALLTOALL,
    "scan": rows.SCAN,
    "barrier": rows.BARRIER,
    "dict_allgather": rows.DICT_ALLGATHER,
}
BANDS = {
    "50B": (20, 100),
    "1KB": (700, 1_400),
    "5KB": (3_500, 7_000),
    "50KB": (35_000, 70_000),
    "500KB": (350_000, 700_000),
    "3MB": (2_200_000, 4_000_000),
    "12MB": (9_500_000, 15_000_000),
}
# A multiple of this many bytes gives each of four ranks a whole number of float32.
_GRAIN = 16
_SIZELESS_BYTES = 8


class Cell(NamedTuple):
    """A row's place in the sweep. An operation that has no size is in the first band."""

    setup: str
    operation: str
    band: str


def draw_size(seed: int, operation: str, band: str) -> int:
    """Return a size that is no power of two, and is the same whichever other rows are run."""
    low, high = BANDS[band]
    generator = random.Random(f"{seed} {operation} {band}")
    while True:
        nbytes = generator.randint(low, high)
        if nbytes % _GRAIN == 0 and nbytes.bit_count() > 1:
            return nbytes


def select_cells(seed: int, names: Collection[str] = ()) -> dict[Cell, Row]:
    """Return the rows of the named setups, operations and bands. Naming none of a kind is all."""
    setups, operations, bands = (
        [name for name in kind if name in names] or list(kind)
        for kind in (SETUPS, OPERATIONS, BANDS)
    )
    cells = {}
    for cell in (
        Cell(each, name, band) for each in setups for name in operations for band in bands
    ):
        work, setup = OPERATIONS[cell.operation], SETUPS[cell.setup]
        if work is rows.LATENCY and setup.ranks > 2:
            continue
        if work.has_size:
            cells[cell] = Row(work, draw_size(seed, cell.operation, cell.band), setup)
        elif cell.band == next(iter(BANDS)):
            cells[cell] = Row(work, _SIZELESS_BYTES, setup)
    return cells
