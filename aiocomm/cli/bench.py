"""`aiocomm bench`: how fast aiocomm is on this machine."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from aiocomm.bench.contender import AIOCOMM, Contender
from aiocomm.bench.rows import select_rows
from aiocomm.bench.runner import FULL, QUICK
from aiocomm.errors import ConfigError


def bench_command(
    rivals: Callable[[], Sequence[Contender]] = list, save_to: Path | None = None
) -> click.Command:
    """Make the command. It runs `rivals` beside aiocomm, and saves its JSON to `save_to`."""

    @click.command()
    @click.argument("patterns", nargs=-1, metavar="[ROW]...")
    @click.option("--quick", is_flag=True, help="One short round: rough figures.")
    @click.option("--json", "wants_json", is_flag=True, help="Print JSON, not a table.")
    @click.option("--list", "only_list", is_flag=True, help="Print the rows' names and stop.")
    def bench(patterns: tuple[str, ...], quick: bool, wants_json: bool, only_list: bool) -> None:
        """Measure messages and collectives on this machine.

        A ROW is a name (latency-8B), its start (allreduce, tcp) or a glob ('*-1MiB').
        """
        # This is imported late because rich is slow to load, and `aiocomm run` does not need it.
        from aiocomm.bench import report

        effort = QUICK if quick else FULL
        try:
            rows = select_rows(patterns)
            if only_list:
                click.echo("\n".join(row.name for row in rows))
                return
            contenders = [AIOCOMM, *rivals()]
            conditions = report.conditions(contenders, effort)
        except ConfigError as error:
            raise click.ClickException(str(error)) from error

        results = report.measure_with_progress(contenders, rows, effort)
        run = report.as_json(results, conditions)
        if wants_json:
            click.echo(json.dumps(run, indent=2))
        else:
            report.print_table(results, conditions)
        if save_to:
            report.save(run, save_to)
        report.print_errors(results)
        sys.exit(any(timings[AIOCOMM.name].error for timings in results.values()))

    return bench
