"""Works out from the processes' answers who waits for whom, and says so in a line each."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import aiocomm
from aiocomm.collectives.ranks import list_ranks
from aiocomm.status.asking import Answer
from aiocomm.units import format_age, format_size

_Record = dict[str, Any]

_LEAST_SECONDS = 0.2
_MOST_EXPLAINED = 3
_MOST_LINES = 10
_LIBRARY = re.compile(
    rf"^<frozen |/(site|dist)-packages/|/lib(64)?/python3\.\d+/|^{re.escape(aiocomm.__path__[0])}/"
)
_STATES = {
    "stopped": "is stopped",
    "silent": "does not answer",
    "no worker": "has no open worker",
    "ended": "has ended",
}


def findings(answers: Sequence[Answer]) -> list[str]:
    """Return the lines of the verdict, the most telling first."""
    job = _Job(answers)
    lines = [*job.collectives(), *job.rendezvous(), *job.operations()]
    lines += job.standstills()
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    return lines or [f"nothing has waited for as long as {format_age(_LEAST_SECONDS)}"]


def title(answer: Answer, answers: Sequence[Answer]) -> str:
    """A rank's number is that in its largest communicator, as it or a peer has reported."""
    places = [
        (communicator["world_size"], communicator["pids"].index(answer.pid))
        for each in answers
        for worker in each.workers
        for communicator in worker["communicators"]
        if communicator["pids"].count(answer.pid) == 1
    ]
    rank = max(places, key=lambda place: place[0])[1] if places else answer.launched_as
    return f"process {answer.pid}" if rank is None else f"rank {rank}"


def doing(answer: Answer, worker: _Record | None = None) -> str:
    """Say where a process is, in words that can follow its name."""
    if answer.state in _STATES:
        return _STATES[answer.state]
    workers = answer.workers if worker is None else [worker]
    blocked = [each["loop_stack"] for each in workers if each["is_loop_blocked"]]
    # The task that is deepest in the program's own code is taken to be doing its work.
    tasks = [_own(task) for each in workers for task in each["tasks"]]
    places = (blocked[0] if blocked else max(tasks, key=len, default=[])) or answer.stack
    if not places:
        return "is outside Python"
    function, file, line = (_own(places) or places)[0]
    where = f"is in {function} ({os.path.basename(file)}:{line})"
    return f"{where}, and holds the GIL" if answer.state == "holds the GIL" else where


def describe(record: _Record) -> str:
    """Name an operation, such as `recv with tag 5`."""
    if record["peer"] is None and record["tag"] is not None:
        return f"{record['kind']} #{record['tag']}"
    words = [record["kind"]]
    if record["name"] is not None:
        words.append(repr(record["name"]))
    if record["size"] and record["kind"] != "recv":
        words.append(f"of {format_size(record['size'])}")
    if record["tag"] is not None:
        words.append(f"with tag {record['tag']}")
    if record["mask"] is not None:
        words.append(f"and mask {record['mask']:#x}")
    return " ".join(words)


def unread_beside(record: _Record) -> str:
    tags = ", ".join(map(str, record["unread_tags"]))
    return f"; unread tags from {record['peer']}: {tags}" if tags else ""


def _own(places: Iterable[Sequence[Any]]) -> list[Sequence[Any]]:
    return [place for place in places if not _LIBRARY.search(place[1])]


class _Job:
    def __init__(self, answers: Sequence[Answer]) -> None:
        self._answers = answers
        self._by_pid = {answer.pid: answer for answer in answers}
        self._explained: set[int] = set()
        # For each communicator, what each rank has reported, and its worker.
        self._reports: dict[str, dict[int, tuple[_Record, _Record]]] = {}
        for answer in answers:
            for worker in answer.workers:
                for report in worker["communicators"]:
                    self._reports.setdefault(report["id"], {})[report["rank"]] = report, worker

    def collectives(self) -> Iterator[str]:
        for reports in self._reports.values():
            waiting = [report for report, _ in reports.values() if report["running"]]
            if not waiting:
                continue
            first = min(waiting, key=lambda report: (report["running"][1], -report["running"][2]))
            name, number, age = first["running"]
            if age < _LEAST_SECONDS:
                continue
            absent = [rank for rank in range(first["world_size"]) if self._is_absent(rank, first)]
            start = f"{name} #{number} has waited {format_age(age)}"
            if absent:
                yield f"{start} for {self._explain_ranks(absent, first)}"
            elif name == "grow":
                yield f"{start} for newcomers"
            else:
                yield f"{start}, and every rank that could be asked has entered it"

    def rendezvous(self) -> Iterator[str]:
        ages = {
            (record["kind"], answer.pid): record["age"]
            for answer, _, record in self._pending()
            if record["kind"] in ("rendezvous", "join")
        }
        for (kind, pid), age in ages.items():
            if kind == "join":
                name = title(self._by_pid[pid], self._answers)
                yield f"{name} has waited {format_age(age)} to join, for the job to call grow()"
        if waits := [age for (kind, _), age in ages.items() if kind == "rendezvous"]:
            late = {
                answer.launched_as: answer
                for answer in self._answers
                if answer.launched_as is not None and ("rendezvous", answer.pid) not in ages
            }
            parts = [self._explain(f"rank {rank}", late[rank]) for rank in sorted(late)]
            whom = ", and ".join(parts[:_MOST_EXPLAINED]) or "other ranks"
            yield f"the rendezvous has waited {format_age(max(waits))} for {whom}"

    def operations(self) -> Iterator[str]:
        def urgency(found: tuple[Answer, _Record, _Record]) -> tuple[object, ...]:
            # A receive that waits for no rank in particular may be a server's, with nothing to do.
            record = found[2]
            is_idle = record["kind"] in ("recv", "stream") and "rank" not in record
            return not record["unread_tags"], is_idle, -record["age"]

        for answer, worker, record in sorted(self._pending(), key=urgency):
            if record["peer"] is None:
                continue
            start = f"{describe(record)} on {title(answer, self._answers)}"
            age, whom = format_age(record["age"]), record["peer"]
            if "rank" in record:
                whom = self._explain_ranks(
                    [record["rank"]], worker["communicators"][record["communicator"]]
                )
            if record["kind"] == "handler":
                yield f"{start} has run {age} for {whom}"
            elif record["waits_for"]:
                yield f"{start} has waited {age} for {whom}; it needs {record['waits_for']}"
            else:
                yield f"{start} has waited {age} for {whom}{unread_beside(record)}"

    def standstills(self) -> Iterator[str]:
        """Name the processes whose loops do not run, unless an earlier line has."""
        for answer in self._answers:
            name = title(answer, self._answers)
            if answer.pid in self._explained:
                continue
            if any(worker["is_loop_blocked"] for worker in answer.workers):
                yield f"{name} {doing(answer)}, and its event loop does not run"
            elif answer.state in ("holds the GIL", "stopped", "silent"):
                yield f"{name} {doing(answer)}"

    def _pending(self) -> Iterator[tuple[Answer, _Record, _Record]]:
        for answer in self._answers:
            for worker in answer.workers:
                for record in worker["pending"]:
                    if record["age"] >= _LEAST_SECONDS:
                        yield answer, worker, record

    def _is_absent(self, rank: int, waiting: _Record) -> bool:
        reports, number = self._reports[waiting["id"]], waiting["running"][1]
        if rank in reports:
            report, worker = reports[rank]
            is_inside = bool(report["running"]) and report["running"][1] == number
            return bool(report["entered"] <= number or (is_inside and worker["is_loop_blocked"]))
        if waiting["pids"][rank] is not None:
            return True
        return any(rank in (report["absent_elsewhere"] or ()) for report, _ in reports.values())

    def _explain_ranks(self, ranks: list[int], report: _Record) -> str:
        reports = self._reports[report["id"]]
        parts = [
            self._explain(
                f"rank {rank}",
                self._by_pid.get(report["pids"][rank]),
                reports[rank][1] if rank in reports else None,
            )
            for rank in ranks[:_MOST_EXPLAINED]
        ]
        if rest := ranks[_MOST_EXPLAINED:]:
            parts.append(list_ranks(rest))
        return ", and ".join(parts)

    def _explain(self, name: str, answer: Answer | None, worker: _Record | None = None) -> str:
        if answer is None:
            return f"{name}, which is on another machine"
        self._explained.add(answer.pid)
        return f"{name}, which {doing(answer, worker)}"
