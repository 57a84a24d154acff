"""What is under way on one worker. It only reads, and any thread may use it."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, Protocol

from aiocomm._fast import (
    Engine,
    survey_operations,
    survey_receives_from_anyone,
    survey_unread,
    survey_waiting_calls,
)
from aiocomm.core.connection import Connection
from aiocomm.core.records import HandlerStatistics, Pending
from aiocomm.messages import ANY

MOST_UNREAD_TAGS = 16

_PARTS_OF_CALLS = {1: "arguments", 2: "reply"}  # by their context
_OBSTACLES = {
    "connection": "the connection to be made",
    "device": "the GPU to finish with its data",
    "message credit": "the peer to read earlier messages, as it holds max_unread_messages",
    "byte credit": "the peer to receive it, as it does not fit within max_unread_bytes",
    "match": "a receive to match it",
    "delivery": "the peer's event loop to confirm it",
    "room": "the peer's event loop, or the network, to take its bytes",
}


class View(Protocol):
    """What a communicator adds to its worker's survey."""

    def collectives(self) -> list[Pending]: ...

    def rank_of(self, endpoint: Connection | None, context: int, is_outgoing: bool) -> Any:
        """Return the peer's rank or `ANY`, if that context is this communicator's, or else None."""

    def warn_of_delay(self, warn_after: float) -> float | None:
        """Return in how many seconds to ask again, or None if no collective is under way."""

    def start_report(self) -> Any:
        """Return a function that gives the communicator's part of the status report."""


def age_of(started: int) -> float:
    """The engine's times are those of `time.monotonic_ns`, or 0 for what has not had to wait."""
    return max(0, time.monotonic_ns() - started) / 1e9 if started else 0.0


class Survey:
    def __init__(self, engine: Engine, endpoints: Collection[Connection]) -> None:
        self.engine = engine
        self.views: list[View] = []
        self.address: str | None = None
        self._endpoints = endpoints
        self._waits: dict[str, int] = {}

    @contextlib.contextmanager
    def waiting_in(self, kind: str) -> Iterator[None]:
        """List the block as an operation of that kind."""
        self._waits[kind] = time.monotonic_ns()
        try:
            yield
        finally:
            del self._waits[kind]

    def endpoints(self) -> list[Connection]:
        return list(self._endpoints)

    def pending(self, view: View | None = None) -> list[Pending]:
        """List all that is under way, or only what belongs to `view`."""
        views = list(self.views) if view is None else [view]
        found = [record for each in views for record in each.collectives()]
        for context, record in self.operations():
            if view is None:
                found.append(record)
                continue
            endpoint = None if record.peer is ANY else record.peer
            if (rank := view.rank_of(endpoint, context, record.kind == "send")) is not None:
                found.append(replace(record, peer=rank))
        if view is None:
            found += self.other_waits()
        return sorted(found, key=lambda record: -record.age)

    def other_waits(self) -> list[Pending]:
        waits = list(self._waits.items())
        return [Pending(kind, None, None, None, age_of(started)) for kind, started in waits]

    def operations(self) -> Iterator[tuple[int, Pending]]:
        """Yield each operation other than a collective, with its context."""
        if self.engine.loop is None or self.engine.closed:
            return
        anyones: dict[int, dict[int, None]] = collections.defaultdict(dict)
        for endpoint in self.endpoints():
            tags: dict[int, list[int]] = collections.defaultdict(list)
            for context, tag in survey_unread(endpoint):
                tags[context].append(tag)
                anyones[context][tag] = None
            for row in survey_operations(endpoint):
                yield row[1], _record(endpoint, tags[row[1]][:MOST_UNREAD_TAGS], *row)
        unread = {context: list(tags)[:MOST_UNREAD_TAGS] for context, tags in anyones.items()}
        for row in survey_receives_from_anyone(self.engine):
            yield row[1], _record(ANY, unread.get(row[1], []), *row)

    def blocked_sends(self, endpoint: Connection) -> list[tuple[int, Pending]]:
        """Return the unfinished sends to `endpoint` with their start times, the oldest first."""
        rows = [row for row in survey_operations(endpoint) if row[0] == "send"]
        return [(row[5], _record(endpoint, [], *row)) for row in rows]

    def handlers(self) -> dict[str, HandlerStatistics]:
        handlers = [h for h in list(self.engine.dispatcher.handlers.values()) if not h.is_serial]
        waiting: collections.Counter[str] = collections.Counter()
        for endpoint in self.endpoints() if handlers else ():
            waiting.update(survey_waiting_calls(endpoint))
        return {
            handler.name: HandlerStatistics(
                calls=sum((histogram := handler.histogram()).values()),
                errors=handler.errors,
                running=handler.running,
                waiting=waiting[handler.name],
                seconds=handler.nanoseconds / 1e9,
                histogram=histogram,
            )
            for handler in handlers
        }


def _record(
    peer: object,
    unread_tags: list[int],
    kind: str,
    context: int,
    tag: int | None,
    mask: int | None,
    size: int | None,
    started: int,
    detail: str | None,
) -> Pending:
    age = age_of(started)
    if kind == "send":
        if context in _PARTS_OF_CALLS:
            kind, tag = _PARTS_OF_CALLS[context], None
        return Pending(kind, peer, tag, size, age, waits_for=_OBSTACLES[detail or "room"])
    tags = tuple(unread_tags) if kind == "recv" else ()
    return Pending(kind, peer, tag, size, age, name=detail, mask=mask, unread_tags=tags)
