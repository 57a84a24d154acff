"""`aiocomm run --trace` writes a timeline in the Trace Event Format."""

import collections
import itertools
import json
import signal

import pytest

from aiocomm.launch.trace_log import CAPACITY
from tests.cli.test_run import finish, launch, read_pids  # noqa: F401  (`launch` is a fixture)

JOB = """
import asyncio, aiocomm, numpy as np

async def main():
    async with aiocomm.init() as comm:
        {}

asyncio.run(main())
"""


class Timeline:
    """It checks what the format demands while it reads the file."""

    def __init__(self, path):
        whole = json.loads(path.read_text())
        self.dropped = whole["otherData"]["dropped_spans"]
        by_phase = collections.defaultdict(list)
        for event in whole["traceEvents"]:
            assert isinstance(event["name"], str)
            assert all(0 <= event[key] < 2**31 for key in ("pid", "tid"))
            by_phase[event["ph"]].append(event)
        assert set(by_phase) <= {"M", "X", "s", "f"}
        names = {(e["name"], e["pid"], e["tid"]): e["args"].get("name") for e in by_phase["M"]}
        self.ranks = [name for (what, *_), name in names.items() if what == "process_name"]
        self.spans, self._threads = by_phase["X"], collections.defaultdict(list)
        for span in self.spans:
            assert span["ts"] >= 0 and span["dur"] > 0
            assert names["thread_name", span["pid"], span["tid"]].startswith(span["cat"])
            span["rank"] = self.ranks.index(names["process_name", span["pid"], 0])
            self._threads[span["pid"], span["tid"]].append(span)
        for spans in self._threads.values():
            assert all(a["ts"] + a["dur"] < b["ts"] + 1e-4 for a, b in itertools.pairwise(spans))
        heads = {event["id"]: event for event in by_phase["f"]}
        assert sorted(event["id"] for event in by_phase["s"]) == sorted(heads)
        assert all(tail["ts"] <= heads[tail["id"]]["ts"] for tail in by_phase["s"])
        self.arrows = [(self._around(s), self._around(heads[s["id"]])) for s in by_phase["s"]]

    def _around(self, point):
        spans = self._threads[point["pid"], point["tid"]]
        [span] = [each for each in spans if 0 <= point["ts"] - each["ts"] < each["dur"]]
        return span

    def of(self, rank, track):
        return [each for each in self.spans if (each["rank"], each["cat"]) == (rank, track)]


@pytest.fixture
def start(launch):  # noqa: F811
    def start(lines, *flags):
        source = JOB.format("\n        ".join(lines))
        return launch(source, "-n3", "--trace", "trace.json", *flags, "job.py")

    return start


@pytest.mark.parametrize("shared_memory", ["on", "off"])
def test_each_rank_has_its_spans_and_arrows_join_them(start, tmp_path, monkeypatch, shared_memory):
    monkeypatch.setenv("AIOCOMM_SHARED_MEMORY", shared_memory)
    lines = [
        "comm.worker.register('nap', asyncio.sleep)",
        "await comm.allreduce(np.ones(1 << 18))",
        "after, before = (rank + 1) % 3, (rank - 1) % 3",
        "for size in SIZES: await comm.sendrecv(bytes(size), after, before)",
        "await asyncio.gather(*(comm.endpoint(after).call('nap', 0.05) for _ in range(4)))",
        "await comm.barrier()",
    ]
    sizes = [65_537, 100_000, 1 << 20, 1 << 25]
    lines = [line.replace("SIZES", str([8, *sizes])) for line in lines]
    assert finish(start(lines)) == (0, [], [])

    timeline = Timeline(tmp_path / "trace.json")

    assert timeline.ranks == ["rank 0", "rank 1", "rank 2"] and timeline.dropped == [0, 0, 0]
    for rank in range(3):
        reduction, barrier = timeline.of(rank, "collectives")[-2:]
        assert (reduction["name"], reduction["args"]["bytes"]) == ("allreduce", 1 << 21)
        assert barrier["args"] == {"number": reduction["args"]["number"] + 1}
        for track, peer in ("sends", rank + 1), ("receives", rank - 1):
            expected = [{"bytes": size, "peer": f"rank {peer % 3}"} for size in sizes]
            assert [span["args"] for span in timeline.of(rank, track)] == expected
        for track in "calls", "handlers":
            assert [span["dur"] > 45_000 for span in timeline.of(rank, track)] == [True] * 4
    assert collections.Counter((a["name"], b["cat"]) for a, b in timeline.arrows) == {
        ("send", "receives"): 12,
        ("nap", "handlers"): 12,
    }
    for tail, head in timeline.arrows:
        assert head["rank"] == (tail["rank"] + 1) % 3
        assert head["args"].get("bytes") == tail["args"].get("bytes")


def test_it_holds_what_a_killed_rank_had_recorded(start, tmp_path):
    lines = [
        "await comm.allgather(1)",
        "barrier = comm.barrier() if rank == 1 else await comm.recv(1)",
        "os.kill(os.getpid(), 9)",
    ]
    assert finish(start(lines))[0] == 128 + signal.SIGKILL
    gathering, barrier = Timeline(tmp_path / "trace.json").of(1, "collectives")[-2:]
    assert gathering["name"] == "allgather" and "outcome" not in gathering["args"]
    assert barrier["name"] == "barrier" and "unfinished" in barrier["args"]["outcome"]


def test_it_is_written_when_a_hung_job_is_interrupted(start, tmp_path):
    launcher = start(["wait = rank and comm.barrier()", "print(0)", "await asyncio.sleep(600)"])
    read_pids(launcher, 3)
    launcher.send_signal(signal.SIGINT)
    assert finish(launcher)[0] == 130
    timeline = Timeline(tmp_path / "trace.json")
    assert all("outcome" in timeline.of(rank, "collectives")[-1]["args"] for rank in (1, 2))


def test_only_the_latest_spans_are_kept(start, tmp_path):
    lines = [
        "alone = await comm.split(rank)",
        f"for _ in range({CAPACITY + 100} * (rank == 0)): await alone.barrier()",
        "await alone.close()",
        "await comm.allgather(1)",
    ]
    assert finish(start(lines)) == (0, [], [])
    timeline = Timeline(tmp_path / "trace.json")
    spans = timeline.of(0, "collectives")
    assert len(spans) == CAPACITY and spans[-1]["name"] == "allgather"
    assert timeline.dropped[0] > 100 and timeline.dropped[1:] == [0, 0]


def test_the_processes_of_a_ranks_pool_do_not_write_into_its_log(start, tmp_path):
    lines = [
        "if rank: return",
        "async with aiocomm.Pool(1) as pool: await pool.call(np.ones, 10**6)",
    ]
    assert finish(start(lines)) == (0, [], [])
    timeline = Timeline(tmp_path / "trace.json")
    assert timeline.of(0, "receives") and not timeline.of(0, "sends")


@pytest.mark.parametrize("path", ["missing/trace.json", "job.py", "."])
def test_a_bad_path_is_refused_before_the_job_runs(launch, tmp_path, path):  # noqa: F811
    status, out, err = finish(launch("print(1)", "-n1", "--trace", path, "job.py"))
    assert status and not out and path in err[-1]
    assert (tmp_path / "job.py").read_text().endswith("print(1)")
