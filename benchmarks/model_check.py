"""`make bench-model_check`: every candidate algorithm's measured time, beside the model's."""

from __future__ import annotations

import asyncio
import statistics
from typing import Any, NamedTuple

import click
from sweep_rows import OPERATIONS

import aiocomm
from aiocomm.bench.loops import LOOPS
from aiocomm.bench.rows import Row, Setup
from aiocomm.bench.trial import Trial
from aiocomm.collectives.algorithms.candidates import Candidate
from aiocomm.collectives.algorithms.placement import Placement
from aiocomm.collectives.algorithms.selection import Planner

REDUCTIONS = ("allreduce", "reduce", "reduce_scatter", "scan")
# Smaller payloads of the collectives that only move data ride with their envelopes.
SIZES = dict.fromkeys(REDUCTIONS, (1 << 10, 8 << 10, 64 << 10, 512 << 10, 4 << 20)) | dict.fromkeys(
    ("broadcast", "allgather"), (256 << 10, 1 << 20, 4 << 20)
)
_TRIAL_SECONDS = 0.02
_CLOSE_ENOUGH = 1.2


class Timed(NamedTuple):
    name: str
    expected: float
    measured: float


class Insisting(Planner):
    """Chooses the candidate called `wanted`, wherever there is one."""

    wanted = ""

    def choose(self, candidates: list[Candidate]) -> Candidate:
        return super().choose([c for c in candidates if c.name == self.wanted] or candidates)


async def time_candidates(
    comm: aiocomm.Communicator, name: str, nbytes: int, rounds: int
) -> list[Timed]:
    """Time them in turn. The one that the model chooses is first."""

    async def slowest(seconds: float) -> float:
        return float(max(await comm.allgather(float(seconds))))

    size = comm.world_size
    planner = Insisting(comm.rank, Placement.of([0] * size), reproducible=False)
    each = nbytes // size if name in ("reduce_scatter", "allgather") else nbytes
    expected = {
        candidate.name: planner.site.medium.seconds(candidate.cost)
        for candidate in planner.candidates(name, 0, each, is_half=False)
    }
    row = Row(OPERATIONS[name], nbytes, Setup(size, "tcp"))
    samples: dict[str, list[float]] = {
        key: [] for key in sorted(expected, key=expected.__getitem__)
    }
    for planner.wanted in list(samples) * rounds:
        comm._executor.settle_in(planner, None, None)
        trial = Trial(row, comm.rank, slowest, _TRIAL_SECONDS)
        await LOOPS[row.work.name](comm, trial)
        if not trial.is_right():
            raise RuntimeError(f"{planner.wanted} gave a wrong {name}")
        samples[planner.wanted] += trial.samples
    return [Timed(key, expected[key], statistics.median(samples[key])) for key in samples]


async def rank_main(comm: aiocomm.Communicator, names: list[str], rounds: int) -> list[list[Any]]:
    return [
        [name, nbytes, [list(timed) for timed in await time_candidates(comm, name, nbytes, rounds)]]
        for name in names
        for nbytes in SIZES[name]
    ]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SIZES)))
@click.option("--ranks", multiple=True, default=[2, 4, 8], type=click.Choice([2, 4, 8]))
@click.option("--quick", is_flag=True, help="One round: rough figures.")
def model_check(names: tuple[str, ...], ranks: tuple[int, ...], quick: bool) -> None:
    """Time each candidate over loopback TCP, and say how much the model's choice loses."""
    losses, errors = [], []
    for size in ranks:
        arguments = list(names or SIZES), 1 if quick else 3
        job = aiocomm.spawn(rank_main, size, *arguments, shared_memory=False)
        click.echo(f"{size} ranks: measured (expected) microseconds, the chosen one first")
        for name, nbytes, found in asyncio.run(job)[0]:
            timings = [Timed(*each) for each in found]
            losses.append(timings[0].measured / min(timed.measured for timed in timings))
            errors += [timed.measured / timed.expected for timed in timings]
            cells = (f"{t.name} {t.measured * 1e6:.0f} ({t.expected * 1e6:.0f})" for t in timings)
            click.echo(f"  {name:15}{nbytes >> 10:5} KiB  {losses[-1]:.2f}  {', '.join(cells)}")
    low, *_, high = statistics.quantiles(errors, n=10)
    click.echo(
        f"The choice takes {statistics.geometric_mean(losses):.2f} times as long as the best, and "
        f"at worst {max(losses):.2f}. It is within {_CLOSE_ENOUGH} in "
        f"{sum(loss <= _CLOSE_ENOUGH for loss in losses)} of {len(losses)} rows.\n"
        f"Four in five measured times are {low:.2f} to {high:.2f} times the expected one."
    )


if __name__ == "__main__":
    model_check()
