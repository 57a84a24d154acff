"""Decides which process runs each call.

A call waits here until a process has room for it. Calls are sent ahead only to a process whose
calls have been quick. They are taken back if another process falls idle, or if theirs turns out to
be in a long call after all.
"""

from __future__ import annotations

import asyncio
import collections
import itertools
from collections.abc import Callable, Iterable, Iterator

from aiocomm._fast import critical
from aiocomm.pools.calls import PendingCall
from aiocomm.pools.member import SECONDS_AHEAD, Member
from aiocomm.pools.values.forms import SMALL_BYTES

_LARGEST_AHEAD = 16 << 20


class CallQueue(collections.OrderedDict[PendingCall, None]):
    """Calls that wait, oldest first."""

    def __init__(self, on_shorter: Callable[[], None]) -> None:
        super().__init__()
        self._on_shorter = on_shorter

    def add(self, call: PendingCall) -> None:
        self[call] = None
        call.holder = self

    def give_up(self, call: PendingCall) -> None:
        del self[call]
        call.holder = None
        self._on_shorter()


class Balancer:
    """Used on the pool's loop only.

    Attributes:
        on_end: Called, if it is set, whenever a call has ended or been given up.
    """

    def __init__(self, size: int, concurrency: int) -> None:
        self.concurrency = concurrency
        self.capacity = size * concurrency
        self.members: dict[int, Member] = {}  # by slot
        self.on_end: Callable[[], None] | None = None
        self._backlog = CallQueue(self.note_end)
        self._pinned = [CallQueue(self.note_end) for _ in range(size)]
        self._idle: dict[Member, None] = {}  # The last has worked most recently, and may be awake.
        self._may_have_queued = False  # whether any process may hold a call that it cannot start
        self._timer: asyncio.TimerHandle | None = None
        self._next_at_last_look: dict[Member, int | None] = {}

    @property
    def is_idle(self) -> bool:
        return not self._backlog and len(self._idle) == len(self.members)

    def waiting(self) -> Iterator[PendingCall]:
        """Yield the calls that have not been sent."""
        for queue in self._backlog, *self._pinned:
            yield from queue

    def appetite(self) -> int:
        """How many calls it takes to keep the processes busy."""
        return sum(self.concurrency + member.ahead for member in self.members.values())

    @critical
    def submit(self, call: PendingCall) -> None:
        if call.slot is not None:
            self._pinned[call.slot].add(call)
            if call.slot in self.members:
                self._feed_pinned(self.members[call.slot])
        elif self._backlog:
            self._backlog.add(call)
        elif self._idle:
            self._send(self._idle.popitem()[0], (call,))
        else:
            self._backlog.add(call)
            self._spread()

    @critical
    def submit_many(self, calls: Iterable[PendingCall]) -> None:
        for call in calls:
            self._backlog.add(call)
        self._spread()

    @critical
    def add(self, member: Member) -> None:
        self.members[member.slot] = member
        member.ahead, member.has_worked, member.on_room = 0, False, self._on_room
        self._on_room(member)

    @critical
    def remove(self, member: Member) -> list[PendingCall]:
        """Give the calls that it has not started to the others, and return them."""
        del self.members[member.slot]
        self._idle.pop(member, None)
        member.on_room = lambda member: None
        unstarted = member.take_back(0)
        self._put_back(unstarted)
        self._spread()
        return unstarted

    def pinned_to(self, slot: int) -> list[PendingCall]:
        return list(self._pinned[slot])

    def stop(self) -> None:
        """Send nothing more. Every call must have been ended."""
        if self._timer is not None:
            self._timer.cancel()

    def _on_room(self, member: Member) -> None:
        if self._pinned[member.slot]:
            self._feed_pinned(member)
        load = len(member.calls)
        if not load:
            self._idle[member] = None
        if self._backlog:
            if load < self.concurrency + (member.ahead + 1) // 2:
                self._spread()
        elif not load and self._may_have_queued:
            self._share_out()
        if self.on_end is not None:
            self.on_end()

    def note_end(self) -> None:
        if self.on_end is not None:
            self.on_end()

    def _send(self, member: Member, calls: Iterable[PendingCall]) -> None:
        member.send(calls)
        if not member.calls:  # They had been cancelled from another thread.
            self._idle[member] = None
            return
        self._idle.pop(member, None)
        if len(member.calls) > 1:
            self._may_have_queued = True
            if self._timer is None and len(member.calls) > self.concurrency:
                self._start_timer()

    def _feed_pinned(self, member: Member) -> None:
        queue = self._pinned[member.slot]
        while queue and len(member.calls) < self.concurrency:
            self._send(member, (queue.popitem(last=False)[0],))

    def _spread(self) -> None:
        """Send as much of the backlog as there is room for."""
        backlog = self._backlog
        while backlog and self.members:
            member = next(reversed(self._idle), None) or min(self.members.values(), key=_load)
            if len(member.calls) >= self.concurrency:
                break
            self._send(member, (backlog.popitem(last=False)[0],))
        fair_share = len(backlog) // (len(self.members) or 1) + 1
        for member in self.members.values():
            if not backlog:
                return
            room = self.concurrency + member.ahead - len(member.calls)
            if room > member.ahead // 2 and not self._pinned[member.slot]:
                self._send_ahead(member, min(room, fair_share))

    def _send_ahead(self, member: Member, most: int) -> None:
        batch: list[PendingCall] = []
        for call in itertools.islice(self._backlog, most):
            if call.nbytes >= SMALL_BYTES:
                # One can come in while the last one's result goes out. More would gain nothing.
                is_next = not batch and len(member.calls) <= self.concurrency
                batch += [call] * (is_next and call.nbytes <= _LARGEST_AHEAD)
                break
            batch.append(call)
        for call in batch:
            del self._backlog[call]
        self._send(member, batch)

    def _share_out(self) -> None:
        """A process is idle, so nothing should wait behind another's call."""
        self._may_have_queued = False
        for member in self.members.values():
            if len(member.calls) > 1:
                self._put_back(member.take_back(1))
                self._feed_pinned(member)
        self._spread()

    def _put_back(self, calls: list[PendingCall]) -> None:
        for call in reversed(calls):
            queue = self._backlog if call.slot is None else self._pinned[call.slot]
            queue.add(call)
            queue.move_to_end(call, last=False)

    def _start_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(2 * SECONDS_AHEAD, self._free_stuck)

    @critical
    def _free_stuck(self) -> None:
        """Take back what was sent ahead to a process that has started nothing since last time."""
        self._timer = None
        crowded = [each for each in self.members.values() if len(each.calls) > self.concurrency]
        before = self._next_at_last_look
        self._next_at_last_look = {member: member.next_to_start() for member in crowded}
        for member, number in self._next_at_last_look.items():
            if number is not None and number == before.get(member):
                self._put_back(member.take_back(self.concurrency))
        if crowded:
            self._start_timer()
            self._spread()


def _load(member: Member) -> int:
    return len(member.calls)
