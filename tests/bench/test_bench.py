import asyncio
import json
import os
import subprocess
import sys
import textwrap
import time

import pytest

from aiocomm.bench import report
from aiocomm.bench.contender import AIOCOMM, Contender, Launch
from aiocomm.bench.loops import LOOPS
from aiocomm.bench.rows import (
    ALLGATHER,
    ALLREDUCE,
    BROADCAST,
    GATHER,
    ROWS,
    Row,
    Setup,
    select_rows,
)
from aiocomm.bench.runner import QUICK, Effort, Timing, measure
from aiocomm.bench.trial import Trial


def bench(*arguments):
    command = [sys.executable, "-m", "aiocomm", "bench", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def rival(source):
    """aiocomm, with its loops changed by `source`."""
    program = "from aiocomm.bench.loops import *\n{}\nuvloop.run(main())"
    job = [sys.executable, "-c", program.format(textwrap.dedent(source))]
    script = (
        "import sys, uvloop, aiocomm, aiocomm.launch as launch\n"
        f"uvloop.run(launch.run_job({job!r} + sys.argv[1:], 2, aiocomm.unique_id(), on_line=print))"
    )
    return Contender("rival", "1", lambda setup: Launch([sys.executable, "-u", "-c", script], {}))


def names(*patterns):
    return [row.name for row in select_rows(patterns)]


@pytest.mark.exhaustive
def test_every_kind_of_work_is_measured_and_moves_the_right_data():
    smallest = {row.work: row.name for row in reversed(ROWS) if row.setup == Setup()}
    chosen = [*smallest.values(), "4ranks-allreduce-8B", "tcp-latency-8B", "tls-latency-8B"]
    chosen.append("asyncio-latency-8B")
    done = bench("--quick", "--json", *chosen)
    assert done.returncode == 0, done.stderr
    rows = {row["name"]: row["results"]["aiocomm"] for row in json.loads(done.stdout)["rows"]}
    assert sorted(rows) == sorted(chosen)
    assert all(result["seconds"] > 0 and result["error"] is None for result in rows.values())


def test_every_row_has_its_own_name_and_a_loop():
    assert len(set(names())) == len(ROWS)
    assert {row.work.name for row in ROWS} <= set(LOOPS)


def test_rows_are_chosen_by_name_by_its_start_or_by_glob():
    assert names("latency-8b") == ["latency-8B"]
    assert names("idle", "rate") == ["rate-64B", "idle"]
    assert names("*allreduce-8B") == ["allreduce-8B", "4ranks-allreduce-8B"]


def test_an_unknown_row_is_a_one_line_error():
    done = bench("latency", "nonesuch")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "Error: No row is named 'nonesuch'. --list shows their names.\n"


def test_bus_bandwidth_is_nccls():
    rows = [Row(work, 1000, Setup(ranks=4)) for work in (ALLREDUCE, ALLGATHER, BROADCAST)]
    assert [row.figure(1.0) for row in rows] == [1500, 750, 1000]


def test_a_contender_that_cheats_or_crashes_loses_only_those_rows():
    contender = rival("""
        async def only_warms_up(comm, trial):
            await comm.allreduce(trial.source, out=trial.target)
            async for batch in trial.batches():
                time.sleep(0.01)
        async def crashes(comm, trial):
            raise ZeroDivisionError
        LOOPS.update(allreduce=only_warms_up, latency=crashes)
        del LOOPS["stream"]
    """)
    rows = select_rows(["latency-8B", "rate", "stream", "allreduce-8B"])
    crashed, fine, skipped, cheated = (
        t["rival"] for t in measure([contender], rows, QUICK).values()
    )
    assert crashed.error.startswith("crashed")
    assert fine.seconds > 0
    assert skipped == Timing()
    assert (cheated.error, cheated.seconds) == ("moved the wrong data", None)


def test_the_slowest_rank_sets_the_time():
    contender = rival("""
        async def slow_leaf(comm, trial):
            async for batch in trial.batches():
                for _ in batch:
                    await comm.broadcast(out=trial.target if trial.rank else trial.source)
                time.sleep(0.02 * len(batch) * trial.rank)
        LOOPS.update(broadcast=slow_leaf)
    """)
    [timings] = measure([contender], select_rows(["broadcast-1MiB"]), QUICK).values()
    assert timings["rival"].seconds >= 0.02


def test_a_slow_operation_runs_only_a_few_times():
    async def alone(seconds):
        return seconds

    async def passes():
        count = 0
        async for batch in Trial(ROWS[0], 0, alone, seconds=0.01).batches():
            count += len(batch)
            time.sleep(0.02 * len(batch))
        return count

    assert asyncio.run(passes()) == 3


def test_every_rank_is_the_root_equally_often_in_each_batch():
    async def alone(seconds):
        return seconds

    async def roots():
        trial = Trial(Row(GATHER, 48, Setup(ranks=3)), 0, alone, seconds=0.001)
        return [[step % 3 for step in batch] async for batch in trial.batches()]

    assert all(batch.count(0) == batch.count(2) > 0 for batch in asyncio.run(roots()))


def test_a_skipped_trial_does_not_run(monkeypatch):
    monkeypatch.setattr("aiocomm.bench.contender.Job.measure", lambda *_: [1e-6])

    def skip(results, row, name):
        return name == "b" and results[row][name].samples

    contenders = [Contender(name, "1", None) for name in "ab"]
    [timings] = measure(contenders, ROWS[:1], Effort(3, 1), skip=skip).values()
    assert [len(timing.samples) for timing in timings.values()] == [3, 1]


def test_contenders_alternate_in_going_first(monkeypatch):
    monkeypatch.setattr("aiocomm.bench.contender.Job.measure", lambda *_: [1e-6])
    contenders = [Contender(name, "1", None) for name in "abc"]
    order = []
    measure(contenders, ROWS[:2], Effort(3, 1), lambda _, contender: order.append(contender.name))
    assert "".join(order) == "abcabcbcabcacabcab"


@pytest.mark.parametrize(("ours", "verdict"), [(1e-6, ["2.00x"]), (4e-6, ["0.500x", "LOST"])])
def test_the_table_compares_with_the_fastest_rival_and_marks_a_loss(ours, verdict, capsys):
    timings = {"aiocomm": Timing([ours]), "slow": Timing([9e-6]), "fast": Timing([2e-6])}
    timings["wrong"] = Timing([1e-9], "moved the wrong data")
    report.print_table({ROWS[0]: timings}, report.conditions([AIOCOMM], QUICK))
    [line] = [line for line in capsys.readouterr().out.splitlines() if ROWS[0].name in line]
    assert line.split()[5:] == ["9.00", "us", "2.00", "us", "FAILED", *verdict]


def test_options_that_are_not_the_defaults_are_reported(monkeypatch):
    monkeypatch.setitem(os.environ, "AIOCOMM_SPIN", "0")
    assert report.conditions([AIOCOMM], QUICK)["options"] == {"spin": "0 s"}
