"""The benchmark's progress and results, for people and as JSON."""

from __future__ import annotations

import json
import math
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from aiocomm._kernels.reduce import vector_instructions
from aiocomm._system.linux import hardware
from aiocomm.bench.contender import Contender
from aiocomm.bench.rows import Row
from aiocomm.bench.runner import Effort, Results, Skip, Timing, measure, speedup
from aiocomm.config import Options

_FIGURE_KEYS = {
    "bandwidth": "bytes_per_second",
    "bus bandwidth": "bus_bytes_per_second",
    "rate": "messages_per_second",
    "cpu": "cpu_share",
}


def measure_with_progress(
    contenders: Sequence[Contender], rows: Sequence[Row], effort: Effort, skip: Skip | None = None
) -> Results:
    """Run `measure`, and show its progress on stderr: a bar on a terminal, or else plain lines."""
    console = Console(stderr=True, highlight=False)
    trials = len(rows) * len(contenders)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # A thread that redraws would take CPU from the ranks.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=effort.rounds * trials)

        def on_trial(row: Row, contender: Contender) -> None:
            finished_rounds, trial = divmod(int(progress.tasks[0].completed), trials)
            stage = f"round {finished_rounds + 1} of {effort.rounds}"
            if trial == 0 and not console.is_terminal:
                console.print(f"measuring, {stage}")
            description = f"{stage}: {row.name}, {contender.name}"
            progress.update(task, advance=1, description=description, refresh=True)

        return measure(contenders, rows, effort, on_trial, skip)


def conditions(contenders: Sequence[Contender], effort: Effort) -> dict[str, Any]:
    """Return what a reader needs to know to compare two runs."""
    options = Options.load({}).describe()
    return {
        "cpu": hardware.processor_model() or platform.machine(),
        "cores": hardware.usable_cores(),
        "vector_instructions": vector_instructions(),
        "versions": {
            **{contender.name: contender.version for contender in contenders},
            "Python": platform.python_version(),
            "NumPy": np.__version__,
        },
        "options": {name: value for name, value, source in options if source != "default"},
        **effort._asdict(),
    }


def as_json(results: Results, conditions: dict[str, Any]) -> dict[str, Any]:
    def outcome(row: Row, timing: Timing) -> dict[str, Any]:
        seconds = timing.seconds
        figure = None if seconds is None else row.figure(seconds)
        return {"seconds": seconds, _FIGURE_KEYS[row.work.figure]: figure, **vars(timing)}

    rows = [
        {
            "name": row.name,
            "work": row.work.name,
            "bytes": row.nbytes,
            **row.setup._asdict(),
            "speedup": speedup(timings),
            "results": {name: outcome(row, timing) for name, timing in timings.items()},
        }
        for row, timings in results.items()
    ]
    return {"conditions": conditions, "rows": rows}


def save(run: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=2) + "\n")
    print(f"The JSON is in {path}", file=sys.stderr)


def print_errors(results: Results) -> None:
    for row, timings in results.items():
        for name, timing in timings.items():
            if timing.error:
                print(f"{row.name}: {name} {timing.error}", file=sys.stderr)


def print_table(results: Results, conditions: dict[str, Any]) -> None:
    ours, *rivals = next(iter(results.values()))
    headings = [ours, "throughput", *rivals, *(["speedup", ""] if rivals else [])]
    columns = [Column(heading, justify="right", no_wrap=True) for heading in headings]
    table = Table(Column("row", no_wrap=True), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row, timings in results.items():
        first, *others = (_time_cell(row, timing) for timing in timings.values())
        verdict = _verdict_cells(speedup(timings)) if rivals else []
        table.add_row(row.name, first, _figure_cell(row, timings[ours].seconds), *others, *verdict)
    console = Console(highlight=False)
    # Widen the console, or a narrow terminal or a pipe would cut digits off the figures.
    console.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table)
    for note in _notes(results, conditions):
        console.print(note, markup=False, soft_wrap=True)


def _notes(results: Results, conditions: dict[str, Any]) -> list[str]:
    notes = ["Times are medians, on the slowest rank. Latency is half a round trip."]
    if not all(timing.is_rival for timings in results.values() for timing in timings.values()):
        notes.append("The limit is a bare shared flag, one memcpy or a raw socket, and no rival.")
    if any(row.work.figure == "bus bandwidth" for row in results):
        notes.append("A collective's throughput is NCCL's bus bandwidth.")
    if speedups := [ratio for timings in results.values() if (ratio := speedup(timings))]:
        lost = sum(ratio < 1 for ratio in speedups)
        notes.append(f"Speedup is against the fastest rival: lost {lost} of {len(speedups)} rows.")
    notes.append("{cpu}, {cores} cores, {vector_instructions}".format(**conditions))
    notes.append(", ".join(map(" ".join, conditions["versions"].items())))
    if options := conditions["options"]:
        notes.append(f"Not the defaults: {', '.join(map('='.join, options.items()))}")
    return notes


def _time_cell(row: Row, timing: Timing) -> str:
    if timing.seconds is None:
        return "[red]FAILED[/]" if timing.error else "-"
    if row.work.figure == "cpu":
        return f"{_digits(100 * row.figure(timing.seconds))}% CPU"
    if timing.seconds < 1e-3:
        return f"{_digits(timing.seconds * 1e6)} us"
    return f"{_digits(timing.seconds * 1e3)} ms"


def _figure_cell(row: Row, seconds: float | None) -> str:
    if seconds is None or row.work.figure == "cpu":
        return ""
    figure = row.figure(seconds)
    if row.work.figure == "rate":
        return f"{_digits(figure / 1e6)} M/s"
    return f"{_digits(figure / 1e9)} GB/s" if figure >= 1e9 else f"{_digits(figure / 1e6)} MB/s"


def _verdict_cells(ratio: float | None) -> list[str]:
    if ratio is None:
        return ["-", ""]
    if ratio < 1:
        return [f"[red]{_digits(ratio)}x[/]", "[bold red]LOST[/]"]
    return [f"[green]{_digits(ratio)}x[/]", ""]


def _digits(number: float) -> str:
    """Format `number` with three significant digits, and never with an exponent."""
    decimals = 2 - math.floor(math.log10(number)) if number > 0 else 0
    return f"{number:.{min(max(decimals, 0), 3)}f}"
