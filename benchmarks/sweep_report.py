"""The tables of a sweep, made from its JSON."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from sweep_rows import SETUPS

Record = dict[str, Any]
"""One of the JSON's rows."""


def title(setup: str) -> str:
    ranks, link, _ = SETUPS[setup]
    return f"{ranks} ranks, {'shared memory' if link == 'shm' else 'TCP'}"


def report_lines(run: dict[str, Any], with_times: bool) -> Iterator[str]:
    for setup in dict.fromkeys(record["setup"] for record in run["rows"]):
        records = [record for record in run["rows"] if record["setup"] == setup]
        yield from _speedup_lines(setup, records)
        yield from _summary_lines(records)
        yield from _absence_lines(records)
        if with_times:
            yield from _time_lines(records)
        yield ""
    yield "Each figure is how many times as fast aiocomm is as the faster MPI, and * marks a loss."
    yield "A size is that of the larger of a rank's two buffers. Ping-pong is half a round trip."
    conditions = run["conditions"]
    yield "{cpu}, {cores} cores, seed {seed}, {rounds} x {seconds} s a row".format(**conditions)
    yield ", ".join(map(" ".join, conditions["versions"].items()))
    if options := conditions["options"]:
        yield f"Not the defaults: {', '.join(map('='.join, options.items()))}"


def _speedup_lines(setup: str, records: Sequence[Record]) -> Iterator[str]:
    bands = dict.fromkeys(record["band"] for record in records)
    yield f"{title(setup):24}" + "".join(f"{band:>7} " for band in bands).rstrip()
    for operation in dict.fromkeys(record["operation"] for record in records):
        cells = (_speedup_cell(record) for record in records if record["operation"] == operation)
        yield f"  {operation:22}{''.join(cells)}".rstrip()


def _speedup_cell(record: Record) -> str:
    if record["speedup"] is None:
        return f"{'FAILED':>7} "
    return f"{record['speedup']:7.2f}{'*' if record['speedup'] < 1 else ' '}"


def _summary_lines(records: Sequence[Record]) -> Iterator[str]:
    if not (compared := [record for record in records if record["speedup"]]):
        return
    mean = statistics.geometric_mean(record["speedup"] for record in compared)
    lost = sorted((r for r in compared if r["speedup"] < 1), key=lambda record: record["speedup"])
    yield f"Geometric mean {mean:.2f}. Lost {len(lost)} of {len(compared)} rows."
    labels = [f"{_label(record)} {record['speedup']:.2f}" for record in lost]
    for start in range(0, len(labels), 3):
        yield "  " + "".join(f"{label:34}" for label in labels[start : start + 3]).rstrip()


def _absence_lines(records: Sequence[Record]) -> Iterator[str]:
    for name in records[0]["results"]:
        if missed := sum(record["results"][name]["seconds"] is None for record in records):
            yield f"{name} has no time in {missed} of the rows: it failed or was far too slow."


def _time_lines(records: Sequence[Record]) -> Iterator[str]:
    yield f"{'Microseconds':32}" + "".join(f"{name:>12}" for name in records[0]["results"])
    for record in records:
        times = "".join(f"{_time_cell(result):>12}" for result in record["results"].values())
        yield f"  {_label(record):30}{times}"


def _time_cell(result: dict[str, Any]) -> str:
    if result["seconds"] is None:
        return "FAILED" if result["error"] else "-"
    return f"{result['seconds'] * 1e6:.2f}"


def _label(record: Record) -> str:
    size = f" {record['bytes']:,} B" if record["has_size"] else ""
    return f"{record['operation']}{size}"
