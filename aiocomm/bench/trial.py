"""A rank's side of the benchmark: the timing and checking that all contenders share."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from multiprocessing.connection import Client
from typing import TypeVar

import numpy as np

from aiocomm.bench.rows import Row

_Comm = TypeVar("_Comm")
Slowest = Callable[[float], Awaitable[float]]
"""Waits for all ranks, and gives the largest of their numbers."""

_BATCHES = 5
_MOST_GROWTH = 8


class Trial:
    """One row, measured once. A loop moves `source` into `target` for each item of each batch.

    Before its first batch, a loop may replace the buffers with copies in memory of its own.
    """

    def __init__(self, row: Row, rank: int, slowest: Slowest, seconds: float) -> None:
        self.rank = rank
        self.source = row.source(rank)
        self._expected = row.work.expected(row, rank)
        self.target = np.full_like(self._expected, np.nan)
        self.samples: list[float] = []
        self._passes = 0
        self._work = row.work
        self._turn = row.setup.ranks if row.work.rotates_root else 1
        self._slowest = slowest
        self._seconds = seconds

    async def batches(self) -> AsyncIterator[range]:
        """Warm up with growing batches, then time some. Every rank gets the same sizes."""
        share = self._seconds / (_BATCHES + 2)
        turns, spent, is_warm = 1, 0.0, False
        while not self.samples or (len(self.samples) < _BATCHES and spent < self._seconds):
            count = turns * self._turn
            await self._slowest(0)
            started, clock_started = time.perf_counter(), self._work.clock()
            yield range(count)
            measured, elapsed = self._work.clock() - clock_started, time.perf_counter() - started
            measured, elapsed = await self._slowest(measured), await self._slowest(elapsed)
            spent += elapsed
            self._passes += count
            if is_warm:
                self.samples.append(measured / count / self._work.steps)
            # One slow pass may be page faults or a connection being made, so it is not enough.
            elif elapsed > share / 2 and spent > elapsed:
                is_warm, spent = True, 0.0
                self.target.fill(np.nan)
            turns = max(1, min(round(turns * share / elapsed), turns * _MOST_GROWTH))

    def settle_by_count(self, counted: int) -> None:
        """Accept a loop that counts its passes instead of filling the target, if it counted all."""
        if counted == self._passes:
            self.target[:] = self._expected

    def is_right(self) -> bool:
        return np.array_equal(self.target, self._expected)


async def serve(
    comm: _Comm,
    rank: int,
    slowest: Slowest,
    loops: Mapping[str, Callable[[_Comm, Trial], Awaitable[None]]],
) -> None:
    """Measure the rows that the runner asks for, until it closes its socket.

    In between, a rank sleeps on the runner's socket and takes no CPU from other contenders.
    """
    with Client(sys.argv[-1]) as runner:
        runner.send(list(loops))
        while True:
            try:
                row, seconds = runner.recv()
            except (EOFError, ConnectionError):
                return
            trial = Trial(row, rank, slowest, seconds)
            await loops[row.work.name](comm, trial)
            outcome = trial.samples, trial.is_right()
            del trial
            with contextlib.suppress(ConnectionError):
                runner.send(outcome)
