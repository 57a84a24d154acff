"""The sweep and its heat map, the steady server and the long link."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from aiocomm.bench.loops import LOOPS
from aiocomm.bench.rows import ROWS
from aiocomm.bench.runner import Timing

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CONDITIONS = {"cpu": "a CPU", "cores": 2, "seed": 1, "rounds": 1, "seconds": 1}
needs_mpis = pytest.mark.skipif(
    not Path(sys.prefix, "mpi").exists(), reason="`make tools` installs the two MPIs"
)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def run(script, *arguments, **env):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    assert done.returncode == 0, done.stderr
    return done.stdout


def sweep_of(**speedups):
    results = {"aiocomm": {"seconds": 1, "error": None}, "MPICH": {"seconds": None, "error": None}}
    common = {"setup": "tcp4", "band": "1KB", "bytes": 1200, "has_size": True, "results": results}
    rows = [{**common, "operation": name, "speedup": ratio} for name, ratio in speedups.items()]
    return {"conditions": {**CONDITIONS, "versions": {}, "options": {}}, "rows": rows}


def test_every_loop_has_a_row(load):
    rows = [*ROWS, *load("sweep_rows").select_cells(1).values()]
    assert {row.work.name for row in rows} == set(LOOPS)


@pytest.mark.parametrize("seed", range(5))
def test_sizes_lie_in_their_bands_and_are_no_powers_of_two(load, seed):
    sweep_rows = load("sweep_rows")
    for cell, row in sweep_rows.select_cells(seed).items():
        if row.work.has_size:
            low, high = sweep_rows.BANDS[cell.band]
            assert low <= row.nbytes <= high
            assert row.nbytes.bit_count() > 1


def test_a_subset_has_the_sizes_of_the_whole_and_another_seed_has_others(load):
    select = load("sweep_rows").select_cells
    subset = select(1, ["tcp4", "pingpong", "gather", "barrier", "50B", "3MB"])
    assert [cell[1:] for cell in subset] == [
        ("gather", "50B"),
        ("gather", "3MB"),
        ("barrier", "50B"),
    ]
    assert subset.items() <= select(1).items()
    assert not subset.items() <= select(2).items()


def test_only_an_mpi_that_is_far_behind_in_this_setup_is_left_out(load):
    is_hopeless = load("sweep").is_hopeless
    slow, usual = load("sweep_rows").select_cells(1, ["tcp4", "tcp2", "barrier"]).values()
    results = {
        row: {name: Timing(seconds_spent=seconds) for name, seconds in spent.items()}
        for row, spent in {
            slow: {"aiocomm": 900, "Open MPI": 10, "MPICH": 60},
            usual: {"aiocomm": 1, "Open MPI": 10, "MPICH": 20},
        }.items()
    }
    left_out = [(r, name) for r in results for name in results[r] if is_hopeless(results, r, name)]
    assert left_out == [(slow, "MPICH")]


def test_the_report_gives_the_mean_the_losses_and_the_absent(load):
    lines = load("sweep_report").report_lines(sweep_of(reduce=0.5, gather=8, scan=None), False)
    assert [" ".join(line.split()) for line in lines][:7] == [
        "4 ranks, TCP 1KB",
        "reduce 0.50*",
        "gather 8.00",
        "scan FAILED",
        "Geometric mean 2.00. Lost 1 of 2 rows.",
        "reduce 1,200 B 0.50",
        "MPICH has no time in 3 of the rows: it failed or was far too slow.",
    ]


def test_the_heat_map_shows_the_median_and_never_rounds_a_loss_away(tmp_path):
    pytest.importorskip("matplotlib")
    paths = [tmp_path / f"{index}.json" for index in range(3)]
    for path, ratio in zip(paths, (9.1, 1.2, 3.3), strict=True):
        path.write_text(json.dumps(sweep_of(reduce=ratio, gather=0.999)))
    run("plot_sweep.py", *paths, "--output", tmp_path / "map.svg")
    texts = set(ElementTree.parse(tmp_path / "map.svg").getroot().itertext())
    assert texts & {"9.1", "1.2", "3.3", "0.99"} == {"3.3", "0.99"}


@needs_mpis
@pytest.mark.exhaustive
def test_every_library_moves_the_right_data_in_every_operation_of_the_sweep(load, tmp_path):
    run("sweep.py", "--quick", "shm2", "shm4", "50B", "--save", tmp_path / "run.json")
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert {row["operation"] for row in rows} == set(load("sweep_rows").OPERATIONS)
    assert not [each["error"] for row in rows for each in row["results"].values() if each["error"]]


@pytest.mark.exhaustive
def test_every_steady_server_answers(tmp_path):
    pytest.importorskip("zmq")
    run("steady_server.py", "--quick", "--poisson", "500", "--save", tmp_path / "run.json")
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert [row["server"] for row in rows] == ["recv", "call", "pyzmq"]
    assert all(0 < row["median_seconds"] <= row["p99_seconds"] for row in rows)


@pytest.mark.exhaustive
def test_nothing_crosses_the_long_link_sooner_than_its_delay(tmp_path):
    output = run("long_link.py", "--quick", "1", "--save", tmp_path / "run.json")
    if output.startswith("Skipped"):
        pytest.skip(output)
    [row] = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert min(row["seconds"].values()) > 0.009


def test_the_long_link_is_skipped_where_namespaces_cannot_be_made(tmp_path):
    assert run("long_link.py", PATH=str(tmp_path)).startswith("Skipped")
