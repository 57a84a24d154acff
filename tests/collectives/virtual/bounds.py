"""The calls that show how an algorithm scales, and what theory says that they must cost."""

from __future__ import annotations

from tests.collectives.virtual.calls import ITEM_BYTES, MOVES, REDUCTIONS, ROOTED, Call, World

NAMES = (*REDUCTIONS, *MOVES)
_ROOT = 3


def small_call(name: str, size: int) -> Call:
    nbytes = {"barrier": 0, "reduce_scatter": ITEM_BYTES * size}.get(name, 8)
    return Call(name, nbytes, _ROOT % size * (name in ROOTED))


def large_call(name: str, size: int, nbytes: int) -> Call:
    """`nbytes` is the size of the larger of a rank's two buffers."""
    is_whole = name in REDUCTIONS or name == "broadcast"
    return Call(name, nbytes if is_whole else nbytes // size, _ROOT % size * (name in ROOTED))


def byte_bound(world: World, name: str, nbytes: int) -> float:
    """Return what the busiest rank of the best known algorithm sends or receives."""
    others = (world.size - 1) / world.size
    # On one host, a reduce shares the adding among all ranks, as Rabenseifner's does.
    if name == "allreduce" or (name == "reduce" and len(world.counts) == 1):
        return 2 * others * nbytes
    return nbytes if name in ("broadcast", "reduce", "scan") else others * nbytes
