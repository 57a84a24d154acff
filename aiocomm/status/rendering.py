"""Writes the verdict and the answers down, for people or as JSON."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from aiocomm.status.asking import Answer
from aiocomm.status.verdict import describe, doing, findings, title, unread_beside
from aiocomm.units import format_age, format_size

FORMAT = 1


def as_json(answers: Sequence[Answer]) -> str:
    lines = findings(answers)
    processes = [
        {"title": title(each, answers), "doing": doing(each), **dataclasses.asdict(each)}
        for each in _in_order(answers)
    ]
    whole = {"format": FORMAT, "verdict": lines[0], "findings": lines, "processes": processes}
    return json.dumps(whole, indent=2)


def as_text(answers: Sequence[Answer]) -> str:
    lines = findings(answers)
    for answer in _in_order(answers):
        name = title(answer, answers)
        pid = "" if name == f"process {answer.pid}" else f" (process {answer.pid})"
        lines += ["", f"{name}{pid} {doing(answer)}"]
        lines += [f"  {line}" for worker in answer.workers for line in _worker(worker)]
    return "\n".join(map(_escape, lines))


def _in_order(answers: Sequence[Answer]) -> list[Answer]:
    """Ranks come first, by their numbers."""
    names = {answer.pid: title(answer, answers).split() for answer in answers}
    return sorted(answers, key=lambda a: (names[a.pid][0] != "rank", int(names[a.pid][1])))


def _worker(worker: dict[str, Any]) -> Iterator[str]:
    address = f" at {worker['address']}" if worker["address"] else ""
    blocked = ", whose loop does not run" if worker["is_loop_blocked"] else ""
    yield f"worker {worker['uid']}{address}{blocked}"
    transports: dict[str, list[str]] = {}
    for endpoint in worker["endpoints"]:
        transport = "closed" if endpoint["closed"] else endpoint["transport"]
        transports.setdefault(transport, []).append(endpoint["peer"])
    sections = {
        "pending": list(map(_operation, worker["pending"])),
        "unread": [
            f"{each['messages']} with tag {each['tag']} from {each['peer']}, "
            f"{format_size(each['bytes'])}"
            for each in worker["unread"]
        ],
        "endpoints": [f"{name}: {', '.join(peers)}" for name, peers in transports.items()],
        "handlers": [
            f"{name!r}: {', '.join(f'{count} {what}' for what, count in counts.items())}"
            for name, counts in worker["handlers"].items()
        ],
    }
    for heading, entries in sections.items():
        if more := worker["not_listed"].get(heading):
            entries.append(f"and {more} more")
        for index, entry in enumerate(entries):
            yield f"  {'' if index else heading:<10} {entry}"


def _operation(record: dict[str, Any]) -> str:
    is_incoming = record["kind"] in ("recv", "stream", "handler")
    peer = "" if record["peer"] is None else f" {'from' if is_incoming else 'to'} {record['peer']}"
    cause = f"; it needs {record['waits_for']}" if record["waits_for"] else unread_beside(record)
    return f"{describe(record)}{peer}, {format_age(record['age'])}{cause}"


def _escape(line: str) -> str:
    """Names come from other processes and their peers, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
