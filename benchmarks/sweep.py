"""`make bench-sweep`: every operation at every size, beside blocking mpi4py on two MPIs."""

from __future__ import annotations

import sys
from pathlib import Path

import click
from core import BUILD, mpis
from sweep_report import report_lines
from sweep_rows import BANDS, OPERATIONS, SETUPS, select_cells

from aiocomm.bench import report
from aiocomm.bench.contender import AIOCOMM
from aiocomm.bench.rows import Row
from aiocomm.bench.runner import Effort, Results

FULL = Effort(rounds=3, seconds=0.06)
QUICK = Effort(rounds=1, seconds=0.03)
NAMES = [*SETUPS, *OPERATIONS, *BANDS]
_MOST_TIME_RATIO = 2
_SPARE_SECONDS = 15


def is_hopeless(results: Results, row: Row, name: str) -> bool:
    """Rest an MPI while it has taken far more of the sweep's time in this setup than the other."""
    in_setup = [timings for other, timings in results.items() if other.setup == row.setup]
    spent = {
        rival: sum(timings[rival].seconds_spent for timings in in_setup)
        for rival in results[row]
        if rival != AIOCOMM.name
    }
    return spent.get(name, 0) > _MOST_TIME_RATIO * min(spent.values()) + _SPARE_SECONDS


@click.command(epilog="\n\n".join(" ".join(kind) for kind in (SETUPS, OPERATIONS, BANDS)))
@click.argument("names", nargs=-1, type=click.Choice(NAMES), metavar="[NAME]...")
@click.option("--quick", is_flag=True, help="One short round: rough figures.")
@click.option("--seed", default=1, show_default=True, help="Draws each size within its band.")
@click.option("--rounds", type=click.IntRange(1), help="How many sets of processes to measure.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="A row's time in a round.")
@click.option("--times", "with_times", is_flag=True, help="Print every library's times too.")
@click.option("--save", type=Path, default=BUILD / "sweep.json", help="Where the JSON goes.")
def sweep(
    names: tuple[str, ...],
    quick: bool,
    seed: int,
    rounds: int | None,
    seconds: float | None,
    with_times: bool,
    save: Path,
) -> None:
    """Compare aiocomm with the faster of Open MPI and MPICH.

    Each NAME is one of the setups, operations and bands of sizes below. Where none of a kind is
    named, all of that kind are run.
    """
    if not (cells := select_cells(seed, names)):
        raise click.UsageError("No row fits. Ping-pong needs 2 ranks, and sizeless work is in 50B.")
    usual = QUICK if quick else FULL
    effort = usual._replace(rounds=rounds or usual.rounds, seconds=seconds or usual.seconds)
    contenders = [AIOCOMM, *mpis()]
    conditions = {**report.conditions(contenders, effort), "seed": seed}
    results = report.measure_with_progress(contenders, list(cells.values()), effort, is_hopeless)

    run = report.as_json(results, conditions)
    for (cell, row), record in zip(cells.items(), run["rows"], strict=True):
        record.update(cell._asdict(), has_size=row.work.has_size)
    click.echo("\n".join(report_lines(run, with_times)))
    report.save(run, save)
    report.print_errors(results)
    sys.exit(any(record["speedup"] is None for record in run["rows"]))


if __name__ == "__main__":
    sweep()
