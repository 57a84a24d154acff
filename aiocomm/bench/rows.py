"""What is measured. Every contender gets its buffers, and the right answer, from here."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocomm.errors import ConfigError
from aiocomm.units import format_size

Array = NDArray[np.float32]

IDLE_SECONDS = 0.25  # This is the length of one wait in the `idle` work.
TASK_COUNT = 100
# The data repeats with a prime period, so that a misplaced chunk shows. It is small enough that
# sums are exact.
_PERIOD = 8191
_KIB, _MIB = 1 << 10, 1 << 20


class Setup(NamedTuple):
    """How a contender's job is started."""

    ranks: int = 2
    link: Literal["shm", "tcp", "tls"] = "shm"
    loop: Literal["uvloop", "asyncio"] = "uvloop"


_USUAL = Setup()


def _once(ranks: int) -> float:
    return 1


@dataclass(frozen=True)
class Work:
    """A kind of row. A contender does it with its loop of the same name.

    It is pickled on its way to the ranks, so it holds no lambda.
    """

    name: str
    expected: Callable[[Row, int], Array]
    """What a rank's target holds afterwards."""
    figure: Literal["bandwidth", "bus bandwidth", "rate", "cpu"] = "bandwidth"
    bus_factor: Callable[[int], float] = _once
    steps: int = 1
    """A pass of the loop counts as this many operations."""
    source_is_a_share: bool = False
    has_size: bool = True
    rotates_root: bool = False
    """The root of a pass is its number modulo the ranks, and a batch has whole turns only."""
    clock: Callable[[], float] = time.perf_counter


@dataclass(frozen=True)
class Row:
    work: Work
    nbytes: int
    """The size of the larger of a rank's two buffers, as NCCL's tests count it."""
    setup: Setup = _USUAL

    @property
    def name(self) -> str:
        ranks, link, loop = self.setup
        words = [f"{ranks}ranks" if ranks != _USUAL.ranks else ""]
        words += [word for word in (link, loop) if word not in _USUAL] + [self.work.name]
        words.append(format_size(self.nbytes).replace(" ", "") * self.work.has_size)
        return "-".join(filter(None, words))

    def source(self, rank: int) -> Array:
        """Return the data that `rank` starts with."""
        count = self.nbytes // 4 // (self.setup.ranks if self.work.source_is_a_share else 1)
        return np.resize(np.arange(_PERIOD, dtype=np.float32) + rank * _PERIOD, count)

    def figure(self, seconds: float) -> float:
        """Convert an operation's time to bytes or messages a second, or to a share of one core."""
        if self.work.figure == "cpu":
            return seconds / IDLE_SECONDS
        if self.work.figure == "rate":
            return 1 / seconds
        return self.nbytes * self.work.bus_factor(self.setup.ranks) / seconds


def small_dict(source: Array) -> dict[str, object]:
    """Return the message of the `dict` work."""
    return {"step": 1000, "name": "loss", "done": False, "values": source.tolist()}


def _nothing(row: Row, rank: int) -> Array:
    return np.empty(0, np.float32)


def _from_the_peer(row: Row, rank: int) -> Array:
    return row.source(1 - rank)


def _from_the_left(row: Row, rank: int) -> Array:
    return row.source((rank - 1) % row.setup.ranks)


def _from_the_last_other_root(row: Row, rank: int) -> Array:
    last = row.setup.ranks - 1
    return row.source(last - 1 if rank == last else last)


def _share_of_the_last_root(row: Row, rank: int) -> Array:
    return np.split(row.source(row.setup.ranks - 1), row.setup.ranks)[rank]


def _from_rank_0(row: Row, rank: int) -> Array:
    return row.source(0) if rank else np.empty(0, np.float32)


def _echoed(row: Row, rank: int) -> Array:
    return np.empty(0, np.float32) if rank else row.source(0)


def _summed_up_to(row: Row, rank: int) -> Array:
    total = row.source(0)
    for other in range(1, rank + 1):
        total += row.source(other)
    return total


def _summed(row: Row, rank: int) -> Array:
    return _summed_up_to(row, row.setup.ranks - 1)


def _summed_share(row: Row, rank: int) -> Array:
    return np.split(_summed(row, rank), row.setup.ranks)[rank]


def _gathered(row: Row, rank: int) -> Array:
    return np.concatenate([row.source(other) for other in range(row.setup.ranks)])


def _exchanged(row: Row, rank: int) -> Array:
    ranks = row.setup.ranks
    return np.concatenate([np.split(row.source(other), ranks)[rank] for other in range(ranks)])


def _others_share(ranks: int) -> float:
    return (ranks - 1) / ranks


def _others_share_twice(ranks: int) -> float:
    return 2 * _others_share(ranks)


LATENCY = Work("latency", _from_the_peer, steps=2)
RECV = replace(LATENCY, name="recv")
DICT = Work("dict", _from_the_peer, "rate", steps=2, has_size=False)
TASKS = Work("100tasks", _from_the_peer, "rate", steps=2 * TASK_COUNT)
WAKEUP = Work("100tasks-wakeup", _from_the_peer, "rate", steps=TASK_COUNT, has_size=False)
RATE = Work("rate", _from_rank_0, "rate")
STREAM = Work("stream", _from_rank_0)
IDLE = Work("idle", _from_rank_0, "cpu", has_size=False, clock=time.process_time)
ALLREDUCE = Work("allreduce", _summed, "bus bandwidth", _others_share_twice)
SHARED_ALLREDUCE = replace(ALLREDUCE, name="shared_allreduce")
ALLGATHER = Work("allgather", _gathered, "bus bandwidth", _others_share, source_is_a_share=True)
REDUCE_SCATTER = Work("reduce_scatter", _summed_share, "bus bandwidth", _others_share)
BROADCAST = Work("broadcast", _from_rank_0, "bus bandwidth")
ALLTOALL = Work("alltoall", _exchanged, "bus bandwidth", _others_share)
HANDOVER = Work("handover", _from_rank_0, "rate")
PUT = Work("put", _from_rank_0, "rate")
FETCH_ADD = Work("fetch_add", _from_rank_0, "rate")
CALL = Work("call", _echoed, "rate")
SENDRECV = Work("sendrecv", _from_the_left)
SCAN = Work("scan", _summed_up_to, "bus bandwidth")
REDUCE = Work("reduce", _summed, "bus bandwidth", rotates_root=True)
ROTATING_BROADCAST = Work(
    "rotating_broadcast", _from_the_last_other_root, "bus bandwidth", rotates_root=True
)
GATHER = replace(ALLGATHER, name="gather", rotates_root=True)
SCATTER = Work(
    "scatter", _share_of_the_last_root, "bus bandwidth", _others_share, rotates_root=True
)
BARRIER = Work("barrier", _nothing, "rate", has_size=False)
DICT_ALLGATHER = Work("dict_allgather", _gathered, "rate", has_size=False)

ROWS = (
    *(Row(LATENCY, nbytes) for nbytes in (8, 64 * _KIB, _MIB, 64 * _MIB)),
    Row(RATE, 64),
    Row(STREAM, _MIB),
    *(Row(ALLREDUCE, nbytes) for nbytes in (8, 64 * _KIB, _MIB, 64 * _MIB)),
    *(
        Row(work, nbytes)
        for work in (ALLGATHER, REDUCE_SCATTER, BROADCAST, ALLTOALL)
        for nbytes in (_MIB, 16 * _MIB)
    ),
    Row(SHARED_ALLREDUCE, _MIB),
    *(Row(HANDOVER, nbytes) for nbytes in (8 * _MIB, 1024 * _MIB)),
    *(Row(work, 8) for work in (PUT, FETCH_ADD, CALL)),
    Row(IDLE, 8),
    *(Row(ALLREDUCE, nbytes, Setup(ranks=4)) for nbytes in (8, _MIB, 64 * _MIB)),
    *(Row(LATENCY, nbytes, Setup(link="tcp")) for nbytes in (8, _MIB)),
    Row(ALLREDUCE, 64 * _MIB, Setup(link="tcp")),
    *(Row(RECV, nbytes) for nbytes in (8, _MIB)),
    Row(DICT, 8),
    Row(TASKS, 8),
    Row(WAKEUP, 8),
    Row(LATENCY, 8, Setup(loop="asyncio")),
    *(Row(LATENCY, nbytes, Setup(link="tls")) for nbytes in (8, _MIB)),
)


def select_rows(patterns: Sequence[str]) -> list[Row]:
    """Return the rows that match a name, its first words or a glob. No patterns means all."""

    def picks(pattern: str, row: Row) -> bool:
        return any(fnmatch(row.name.lower(), pattern.lower() + rest) for rest in ("", "-*"))

    for pattern in patterns:
        if not any(picks(pattern, row) for row in ROWS):
            raise ConfigError(f"No row is named {pattern!r}. --list shows their names.")
    return [row for row in ROWS if any(picks(pattern, row) for pattern in patterns or ["*"])]
