"""The virtual clock, the links between machines, and the syncs of a host's segment."""

from __future__ import annotations

import collections
import functools
import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiocomm._fast import SEGMENT_FAN, STAGE_BYTES
from tests.collectives.virtual.memory import Memory, Piece, PlanError

LINK_LATENCY, LINK_BYTES_PER_SECOND = 20e-6, 25e9 / 8
LOCAL_LATENCY, MEMORY_BYTES_PER_SECOND = 2e-6, 10e9
SECONDS_PER_MESSAGE = 3e-6
"""What a send or a receive costs the rank that makes it."""
SECONDS_PER_SYNC_LEVEL = 0.5e-6


class News(NamedTuple):
    """What has led up to a moment in a rank's run."""

    heard: int
    """A bit for each rank that it has heard from, directly or not."""
    rounds: int = 0
    """The longest chain of messages and syncs."""
    hops: int = 0
    """The most times that such a chain has crossed the network."""
    most: int = 0
    """The most of any of those ranks' payloads that does not ride."""

    def merged(self, other: News) -> News:
        return News(self.heard | other.heard, *map(max, self[1:], other[1:]))


NO_NEWS = News(0)


@dataclass(eq=False, slots=True)
class Event:
    time: float | None = None
    waiters: list[Callable[[], None]] = field(default_factory=list)

    def set(self, time: float) -> None:
        self.time = time
        while self.waiters:
            self.waiters.pop()()


@dataclass(eq=False, slots=True)
class Message:
    """A send and the receive that matches it. Whichever comes first makes this."""

    source: int
    dest: int
    sent: Event = field(default_factory=Event)
    arrived: Event = field(default_factory=Event)
    ready_at: float = 0
    nbytes: int = 0
    contents: list[Any] = field(default_factory=list)
    has_records: bool = False
    news: News = NO_NEWS
    taken_as: int = 0
    """Its number, from 1, among the messages that its receiver has waited for."""
    sender_had_taken: int = 0


class Network:
    """Each machine has one link, which carries one message at a time in each direction.

    Without `has_credit`, a message leaves only once its receive is posted.
    """

    def __init__(self, machines: Sequence[Sequence[int]], has_credit: bool) -> None:
        self._machine_of = {rank: index for index, ranks in enumerate(machines) for rank in ranks}
        self._has_credit = has_credit
        self._events: list[tuple[float, int, Callable[[float, Message], None], Message]] = []
        self._order = itertools.count()
        self._unmatched: dict[tuple[int, int, int, bool], collections.deque[Message]] = {}
        self._out_free, self._in_free = [0.0] * len(machines), [0.0] * len(machines)
        self.bytes_out, self.bytes_in = [0] * len(machines), [0] * len(machines)

    def crosses(self, source: int, dest: int) -> bool:
        return self._machine_of[source] != self._machine_of[dest]

    def post(self, time: float, source: int, dest: int, channel: int, is_send: bool) -> Message:
        """Start one end of a message. Those of one channel match in the order of their posting."""
        others = self._unmatched.get(key := (source, dest, channel, not is_send))
        if others:
            message = others.popleft()
            if not others:
                del self._unmatched[key]
        else:
            message = Message(source, dest)
            own = source, dest, channel, is_send
            self._unmatched.setdefault(own, collections.deque()).append(message)
        message.ready_at = max(message.ready_at, time)
        if self._has_credit and is_send:
            self._at(time, self._leave, message)
        elif not self._has_credit and others is not None:
            self._at(message.ready_at, self._leave, message)
        return message

    def step(self) -> bool:
        """Move the clock to the next event. Returns false if there is none."""
        if not self._events:
            return False
        time, _, action, message = heapq.heappop(self._events)
        action(time, message)
        return True

    def check_drained(self) -> None:
        for source, dest, channel, _ in self._unmatched:
            raise PlanError(f"a message from {source} to {dest} on channel {channel} is left over")

    def _at(self, time: float, action: Callable[[float, Message], None], message: Message) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, message))

    def _leave(self, time: float, message: Message) -> None:
        if not self.crosses(message.source, message.dest):
            message.sent.set(time)
            message.arrived.set(time + LOCAL_LATENCY)
            return
        link = self._machine_of[message.source]
        start = max(time, self._out_free[link])
        self._out_free[link] = start + message.nbytes / LINK_BYTES_PER_SECOND
        self.bytes_out[link] += message.nbytes
        self._at(start + LINK_LATENCY, self._enter, message)
        message.sent.set(self._out_free[link])

    def _enter(self, time: float, message: Message) -> None:
        link = self._machine_of[message.dest]
        start = max(time, self._in_free[link])
        self._in_free[link] = start + message.nbytes / LINK_BYTES_PER_SECOND
        self.bytes_in[link] += message.nbytes
        message.arrived.set(self._in_free[link])


class SegmentStep:
    """One step of a host's segment.

    The engine has two stages for each rank, and step s + 2 overwrites those of step s. Here every
    step has new ones, so that a stage which is read too late has nothing in it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.stages = [Memory("a stage", STAGE_BYTES) for _ in range(size)]
        self.passed = Event()
        self.is_unreadable = False
        self.news = NO_NEWS
        self.peer_reads: list[tuple[Memory, int, list[Piece]]] = []
        """What ranks have read of each other's own memory since the step before."""
        self._published: list[tuple[float, News]] = []

    def publish(self, time: float, news: News) -> None:
        self._published.append((time, news))
        if len(self._published) < self.size:
            return
        for memory, address, pieces in self.peer_reads:
            if memory.peek(address, sum(piece[0] for piece in pieces)) != pieces:
                raise PlanError(f"{memory.name} is written while another rank may be reading it")
        self.peer_reads.clear()
        times, all_news = zip(*self._published, strict=True)
        levels = next(n for n in itertools.count(1) if SEGMENT_FAN**n >= self.size)
        news = functools.reduce(News.merged, all_news)
        self.news = news._replace(rounds=news.rounds + levels)
        self.passed.set(max(times) + levels * SECONDS_PER_SYNC_LEVEL)
