"""Orders the reads and updates of a committed shard, so that none is torn and memory is bounded.

A whole parameter is sent straight from its values, which all its readers share. An update that
finds them in use moves to a copy, and leaves the readers the old version. Each part has at most
one old version, so a further update may have to wait. Everything else is copied for its reply.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

import numpy as np

from aiocomm._fast import recycled_array
from aiocomm.paramserver.lending import Lane, Loans, Version
from aiocomm.paramserver.room import check_room
from aiocomm.paramserver.serial import MAX_BYTES_ON_LOOP, SerialExecutor
from aiocomm.paramserver.shard import Array, Part, Rows, SaveInTheWayError, Selection, Shard, Update

# Lending a part that is smaller saves nothing, and could make an update wait.
LEAST_LENT_BYTES = 64 << 10
# Small replies have room of their own, so that large ones to slow readers cannot hold them up.
SMALL_REPLY_BYTES = 1 << 20
ROOM_FOR_SMALL_REPLIES = 16 << 20
LEAST_ROOM_FOR_LARGE_REPLIES = 128 << 20
LEAST_ROOM_FOR_OLD_TABLES = 512 << 20
_REPLY_OVERHEAD = 4 << 10
# Plain SGD takes a few milliseconds for this many bytes.
_MOST_EFFORT_ON_LOOP = 4 * MAX_BYTES_ON_LOOP


class Access:
    """Its methods return their result at once if they can, and otherwise a coroutine for it."""

    def __init__(
        self, shard: Shard, compute: SerialExecutor, on_shortage: Callable[[], None]
    ) -> None:
        self.loans = Loans(on_shortage)
        self._shard = shard
        self._compute = compute
        # These are the versions that the parts will have when the work that is queued is done.
        self._current = {name: Version(part.values) for name, part in shard.parts.items()}
        self._old = {name: Version(None) for name in shard.parts}
        self._effort_per_byte = {name: _effort_per_byte(part) for name, part in shard.parts.items()}
        state_bytes = sum(part.nbytes for part in shard.parts.values())
        self._small = Lane(ROOM_FOR_SMALL_REPLIES)
        self._large = Lane(max(LEAST_ROOM_FOR_LARGE_REPLIES, state_bytes // 16))
        self._old_tables = Lane(max(LEAST_ROOM_FOR_OLD_TABLES, state_bytes // 16))
        # An update that waits for a table's readers holds its lock, or new ones would starve it.
        self._turnstiles = {name: asyncio.Lock() for name in shard.parts}

    def update(self, updates: Sequence[Update], apply: Callable[[], int]) -> int | Awaitable[int]:
        """Call `apply`, which changes the parts that `updates` name, when no reader can see it."""
        self.loans.collect()
        effort = 0
        for name, gradient, _ in updates:
            if self._current[name].readers:
                return self._update_later(updates, apply)
            effort += gradient.nbytes * self._effort_per_byte[name]
        if effort <= _MOST_EFFORT_ON_LOOP and self._compute.is_idle:
            with contextlib.suppress(SaveInTheWayError):
                return apply()
        return self._update_later(updates, apply)

    def read(self, selections: Sequence[Selection]) -> list[Array] | Awaitable[list[Array]]:
        if not selections:
            return []
        self.loans.collect()
        nbytes, is_held_up = _REPLY_OVERHEAD, False
        for name, rows in selections:
            part = self._shard.parts[name]
            if _is_lent(part, rows):
                is_held_up |= self._turnstiles[name].locked()
            else:
                nbytes += part.bytes_of(rows)
        lane = self._small if nbytes <= SMALL_REPLY_BYTES else self._large
        if (
            nbytes > MAX_BYTES_ON_LOOP
            or not (self._compute.is_idle and lane.has_room(nbytes))
            or lane.line.locked()
            or is_held_up
        ):
            return self._read_later(selections, lane, nbytes)
        reply, lent = self._start_reply(selections)
        self._fill(selections, reply)
        self.loans.open(reply, lane, nbytes, lent)
        return reply

    async def _update_later(self, updates: Sequence[Update], apply: Callable[[], int]) -> int:
        while True:
            try:
                return await self._update_in_turn(updates, apply)
            except SaveInTheWayError as error:
                finished = error.finished
            await asyncio.wrap_future(finished)

    async def _update_in_turn(self, updates: Sequence[Update], apply: Callable[[], int]) -> int:
        self.loans.collect()
        if not self._may_update(updates):
            async with self._holding(name for name, _, rows in updates if rows is not None):
                await self.loans.wait_until(lambda: self._may_update(updates))
        moves = self._leave_to_readers(updates)

        def move_and_apply() -> int:
            for part, values in moves:
                np.copyto(values, part.values)
                part.values = values
            return apply()

        return await self._compute.complete(move_and_apply)

    @contextlib.asynccontextmanager
    async def _holding(self, names: Iterable[str]) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for name in sorted(set(names)):
                await stack.enter_async_context(self._turnstiles[name])
            yield

    def _may_update(self, updates: Sequence[Update]) -> bool:
        # A dense update may always add a version. One of rows must not double a huge table.
        room = self._old_tables.limit - self._old_tables.held
        for name, _, rows in updates:
            if self._current[name].readers:
                if rows is not None:
                    room -= self._shard.parts[name].values.nbytes
                if self._old[name].readers or (rows is not None and room < 0):
                    return False
        return True

    def _leave_to_readers(self, updates: Sequence[Update]) -> list[tuple[Part, Array]]:
        """Give each part that is being read a new array, which the update must fill first."""
        parts = self._shard.parts
        in_use = {name: rows for name, _, rows in updates if self._current[name].readers}
        arrays = [recycled_array(parts[n].values.shape, parts[n].values.dtype) for n in in_use]
        for (name, rows), values in zip(in_use.items(), arrays, strict=True):
            old = self._old[name] = self._current[name]
            old.values, self._current[name] = None, Version(values)
            if rows is not None:
                old.lane, old.nbytes = self._old_tables, values.nbytes
                self._old_tables.held += values.nbytes
        if in_use:
            self.loans.wake()
        return [(parts[name], values) for name, values in zip(in_use, arrays, strict=True)]

    async def _read_later(
        self, selections: Sequence[Selection], lane: Lane, nbytes: int
    ) -> list[Array]:
        parts = self._shard.parts
        for name, rows in selections:
            if _is_lent(parts[name], rows):
                async with self._turnstiles[name]:
                    pass
        async with lane.line:
            await self.loans.wait_until(lambda: lane.has_room(nbytes))
        if nbytes > lane.limit:
            check_room(nbytes, "the reply", "read fewer rows at a time")
        reply, lent = self._start_reply(selections)
        loan = self.loans.open(reply, lane, nbytes, lent)
        try:
            await self._compute.complete(self._fill, selections, reply)
        except BaseException:
            self.loans.cancel(loan)
            raise
        return reply

    def _start_reply(self, selections: Sequence[Selection]) -> tuple[list[Array], list[Version]]:
        reply, lent = [], []
        for name, rows in selections:
            part = self._shard.parts[name]
            if _is_lent(part, rows):
                version = self._current[name]
                assert version.values is not None
                reply.append(version.values.view())
                lent.append(version)
            else:
                reply.append(recycled_array(part.shape_of(rows), part.values.dtype))
        return reply, lent

    def _fill(self, selections: Sequence[Selection], reply: list[Array]) -> None:
        for (name, rows), out in zip(selections, reply, strict=True):
            part = self._shard.parts[name]
            if not _is_lent(part, rows):
                part.read(rows, out)


def _effort_per_byte(part: Part) -> int:
    """Return how much longer than plain SGD a step takes. Integers are not vectorized."""
    return len(part.arrays()) if part.values.dtype.kind == "f" else 8


def _is_lent(part: Part, rows: Rows | None) -> bool:
    return rows is None and part.values.nbytes >= LEAST_LENT_BYTES
