"""Alternates between the contenders on each row, so that the machine's noise hits all alike."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aiocomm.bench.contender import Contender, ContenderError, Job
from aiocomm.bench.rows import Row

# A row is not repeated if one operation takes longer than this.
_TOO_SLOW_SECONDS = 1.0


class Effort(NamedTuple):
    rounds: int
    seconds: float
    """The time for one contender on one row in one round."""


FULL = Effort(rounds=3, seconds=0.5)
QUICK = Effort(rounds=1, seconds=0.05)


@dataclass
class Timing:
    """How one contender did on one row."""

    samples: list[float] = field(default_factory=list)
    error: str | None = None
    is_rival: bool = True
    seconds_spent: float = field(default=0.0, compare=False)
    """How long its trials kept the runner waiting, with starting, warming up and checking."""

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples and not self.error else None


Results = dict[Row, dict[str, Timing]]
Skip = Callable[[Results, Row, str], bool]
"""Says from the results so far whether to leave out the named contender's next trial of a row."""


def measure(
    contenders: Sequence[Contender],
    rows: Sequence[Row],
    effort: Effort,
    on_trial: Callable[[Row, Contender], object] = lambda row, contender: None,
    skip: Skip | None = None,
) -> Results:
    """Time every row. Each round has new processes, and another contender goes first."""
    results = {
        row: {each.name: Timing(is_rival=each.is_rival) for each in contenders} for row in rows
    }
    for round_number in range(effort.rounds):
        first = round_number % len(contenders)
        order = [*contenders[first:], *contenders[:first]]
        for setup in dict.fromkeys(row.setup for row in rows):
            with contextlib.ExitStack() as stack:
                jobs = [Job(contender, setup) for contender in order]
                for job in jobs:
                    stack.callback(job.close)
                for row, job in [(row, job) for row in rows if row.setup == setup for job in jobs]:
                    on_trial(row, job.contender)
                    if not (skip and skip(results, row, job.contender.name)):
                        _run_trial(job, row, effort.seconds, results[row][job.contender.name])
    return results


def _run_trial(job: Job, row: Row, seconds: float, timing: Timing) -> None:
    if timing.error or (timing.seconds or 0) > _TOO_SLOW_SECONDS:
        return
    started = time.perf_counter()
    try:
        timing.samples += job.measure(row, seconds)
    except ContenderError as error:
        timing.error = str(error)
    timing.seconds_spent += time.perf_counter() - started


def speedup(timings: dict[str, Timing]) -> float | None:
    """Return how many times faster the first contender is than the fastest of its rivals."""
    ours, *others = (timing.seconds for timing in timings.values() if timing.is_rival)
    best = min((seconds for seconds in others if seconds is not None), default=None)
    return best / ours if best is not None and ours else None
