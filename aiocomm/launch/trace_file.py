"""Writes the ranks' spans as one timeline, in the Trace Event Format that Perfetto opens.

Each rank is a process there. The slices of one thread must nest, so spans that overlap get threads
of their own, which are called lanes here.
"""

from __future__ import annotations

import collections
import heapq
import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from aiocomm._fast import SpanKind
from aiocomm.launch.trace_log import CAPACITY, OUTCOMES, TraceLog

FORMAT = 1

_TRACKS = ("collectives", "calls", "handlers", "sends", "receives")  # by SpanKind
_ARROWS = {SpanKind.SPAN_HANDLER: SpanKind.SPAN_CALL, SpanKind.SPAN_RECEIVE: SpanKind.SPAN_SEND}
"""For the kind of span that an arrow ends at, the kind that it starts at."""

_Event = dict[str, Any]


def write_timeline(logs: Sequence[TraceLog], file: TextIO) -> None:
    about = {"aiocomm_trace_format": FORMAT, "dropped_spans": [log.dropped for log in logs]}
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(about)}, "traceEvents": [\n')
    for index, event in enumerate(_Timeline(logs).events()):
        file.write(",\n" * bool(index) + json.dumps(event, separators=(",", ":")))
    file.write("\n]}\n")


class _Timeline:
    def __init__(self, logs: Sequence[TraceLog]) -> None:
        self._spans = [log.spans() for log in logs]
        self._origin = min(
            (int(spans["start"][0]) for spans in self._spans if len(spans)), default=0
        )
        self._ranks = {
            worker: rank
            for rank, spans in enumerate(self._spans)
            for worker in set(spans["worker"].tolist())
        }
        # Both ends of each arrow, by its kind, sender, receiver and number. Numbers can repeat.
        self._tails: dict[tuple[int, ...], list[_Event]] = collections.defaultdict(list)
        self._heads: dict[tuple[int, ...], list[_Event]] = collections.defaultdict(list)

    def events(self) -> Iterator[_Event]:
        for rank, spans in enumerate(self._spans):
            # Viewers keep the id 0 for the kernel's idle task.
            yield _label("process_name", rank + 1, 0, name=f"rank {rank}")
            yield _label("process_sort_index", rank + 1, 0, sort_index=rank)
            yield from self._slices(rank + 1, spans.tolist())
        pairs = (
            pair
            for key, tails in self._tails.items()
            for pair in zip(tails, self._heads.get(key, ()), strict=False)
        )
        for number, (tail, head) in enumerate(pairs, 1):
            arrow = {"name": "message", "cat": "arrow", "id": number}
            yield {"ph": "s", **arrow, **tail}
            yield {"ph": "f", "bp": "e", **arrow, **head}

    def _slices(self, pid: int, spans: list[Any]) -> Iterator[_Event]:
        lanes: list[list[tuple[int, int]]] = [[] for _ in _TRACKS]  # each with when it is free
        for start, end, worker, peer, number, size, kind, state, name in spans:
            end, taken = max(end, start + 2), lanes[kind]
            is_new = not taken or taken[0][0] >= start
            lane = len(taken) if is_new else heapq.heappop(taken)[1]
            heapq.heappush(taken, (end, lane))
            tid = (pid * len(_TRACKS) + kind) * CAPACITY + lane
            if is_new:
                title = f"{_TRACKS[kind]} {lane + 1}" if lane else _TRACKS[kind]
                yield _label("thread_name", pid, tid, name=title)
            details = {
                "number": number if kind == SpanKind.SPAN_COLLECTIVE else None,
                "bytes": size or None,
                "peer": f"rank {self._ranks[peer]}" if peer in self._ranks else None,
                "outcome": OUTCOMES.get(state),
            }
            place = {"pid": pid, "tid": tid, "ts": (start - self._origin) / 1000}
            yield {
                "ph": "X",
                "name": name.decode(errors="ignore"),
                "cat": _TRACKS[kind],
                **place,
                "dur": (end - start) / 1000,
                "args": {key: value for key, value in details.items() if value is not None},
            }
            if kind in _ARROWS:
                at = end - 1 if kind == SpanKind.SPAN_RECEIVE else start
                head = place | {"ts": (at - self._origin) / 1000}
                self._heads[_ARROWS[kind], peer, worker, number].append(head)
            elif kind != SpanKind.SPAN_COLLECTIVE:
                self._tails[kind, worker, peer, number].append(place)


def _label(what: str, pid: int, tid: int, **value: object) -> _Event:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": value}
