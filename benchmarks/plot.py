"""Draws docs/performance.svg from the last `make bench-core`: `python benchmarks/plot.py`."""

from __future__ import annotations

import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
MPIS = ("Open MPI", "MPICH")
OFF_THE_SCALE = ("idle", "handover")


def main() -> None:
    run = json.loads((ROOT / "build/bench/results.json").read_text())
    speedups = {}
    for row in run["rows"]:
        seconds = {name: result["seconds"] for name, result in row["results"].items()}
        if all(map(seconds.get, MPIS)) and row["work"] not in OFF_THE_SCALE:
            speedups[row["name"]] = min(seconds[name] for name in MPIS) / seconds["aiocomm"]

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiocomm"})
    figure = Figure((7, 0.22 * len(speedups) + 1), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in speedups.values()]
    bars = axes.barh(list(speedups), list(speedups.values()), color=colors)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    machine = "{cpu}, {cores} cores".format(**run["conditions"])
    axes.set_xlabel(f"times as fast as the faster MPI ({machine})")
    figure.savefig(ROOT / "docs/performance.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
