"""Draws docs/sweep.svg, a heat map of `make bench-sweep`: `python benchmarks/plot_sweep.py`."""

from __future__ import annotations

import collections
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from sweep_report import title
from sweep_rows import BANDS, OPERATIONS, SETUPS, Cell

ROOT = Path(__file__).resolve().parent.parent
# Colour follows the logarithm, so that half as fast and twice as fast are equally strong.
SCALE = ScalarMappable(Normalize(-2, 2, clip=True), "RdBu")
_DARKEST_UNDER_BLACK_TEXT = 1.3


def median_speedups(runs: Sequence[dict[str, Any]]) -> dict[Cell, float]:
    speedups = collections.defaultdict(list)
    for record in (record for run in runs for record in run["rows"] if record["speedup"]):
        speedups[Cell(*(record[field] for field in Cell._fields))].append(record["speedup"])
    return {cell: statistics.median(ratios) for cell, ratios in speedups.items()}


def cell_text(ratio: float) -> str:
    """A loss has two decimals, and is never rounded up to 1."""
    return f"{min(ratio, 0.99):.2f}" if ratio < 1 else f"{ratio:.1f}"


def draw_panel(axes: Axes, setup: str, speedups: dict[Cell, float]) -> None:
    operations, bands = list(OPERATIONS), list(BANDS)
    for cell, ratio in speedups.items():
        left, top = bands.index(cell.band), operations.index(cell.operation)
        width = 1 if OPERATIONS[cell.operation].has_size else len(bands)
        shade = math.log2(ratio)
        fill = tuple(SCALE.to_rgba(np.array(shade)))
        axes.add_patch(Rectangle((left, top), width, 1, facecolor=fill, edgecolor="white"))
        ink = "white" if abs(shade) > _DARKEST_UNDER_BLACK_TEXT else "black"
        middle = left + width / 2, top + 0.5
        axes.text(*middle, cell_text(ratio), color=ink, ha="center", va="center_baseline")
    axes.set(xlim=(0, len(bands)), ylim=(len(operations), 0), frame_on=False)
    axes.set_xticks([column + 0.5 for column in range(len(bands))], bands)
    axes.set_yticks([line + 0.5 for line in range(len(operations))], operations)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    mean = f"geometric mean {statistics.geometric_mean(speedups.values()):.2f}" if speedups else ""
    axes.set_title(f"{title(setup)}: {mean or 'not measured'}", fontsize=10, fontweight="bold")


def draw(runs: Sequence[dict[str, Any]]) -> Figure:
    speedups = median_speedups(runs)
    # The figure brings its own white ground, so that its text can be read on a dark page too.
    figure = Figure((9.5, 8), layout="constrained", facecolor="white")
    panels = list(figure.subplots(2, 2, sharey=True).flat)
    for axes, setup in zip(panels, SETUPS, strict=True):
        draw_panel(axes, setup, {c: ratio for c, ratio in speedups.items() if c.setup == setup})
    bar = figure.colorbar(SCALE, ax=panels, location="bottom", shrink=0.5, aspect=40, pad=0.02)
    bar.set_ticks(range(-2, 3), labels=["0.25", "0.5", "1", "2", "4"])
    machine = "{cpu}, {cores} cores".format(**runs[0]["conditions"])
    source = f"median of {len(runs)} runs" if len(runs) > 1 else "one run"
    bar.set_label(f"times as fast as the faster MPI ({machine}; {source})")
    return figure


@click.command()
@click.argument("runs", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--output", type=Path, default=ROOT / "docs/sweep.svg", help="An SVG or a PNG.")
def plot(runs: tuple[Path, ...], output: Path) -> None:
    """Draw the median of the sweep's JSON files, or the last sweep if none is given."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiocomm", "font.size": 9})
    paths = runs or [ROOT / "build/bench/sweep.json"]
    draw([json.loads(path.read_text()) for path in paths]).savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    plot()
