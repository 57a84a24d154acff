"""`Pool.map`: results in order, from an iterable that is read only a little ahead."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any

from aiocomm._fast import critical
from aiocomm.core.handler_tasks import HandlerTasks
from aiocomm.errors import EndpointClosedError
from aiocomm.pools.awaited import awaitable_error
from aiocomm.pools.balancer import Balancer
from aiocomm.pools.calls import PendingCall
from aiocomm.pools.values.forms import CallParts, Packed, size_of
from aiocomm.pools.values.results import unpack

# These count items for each call that the pool can run at once.
_ALWAYS_AHEAD = 2
_MOST_AHEAD = 32  # while the reader is waiting for a slow one
_MOST_BYTES_AHEAD = 64 << 20


class _Item(PendingCall):
    __slots__ = ("_owner", "outcome")

    def __init__(self, parts: CallParts, owner: OrderedMap) -> None:
        super().__init__(parts)
        self._owner = owner
        self.outcome: Packed | BaseException | None = None

    def on_result(self, packed: Packed) -> None:
        self._owner.on_outcome(self, packed, size_of(packed))

    def on_error(self, error: BaseException) -> None:
        self._owner.on_outcome(self, awaitable_error(error), 0)


class OrderedMap:
    """The source of a `Reader`. A task draws the items, so a slow iterable delays no result."""

    def __init__(
        self,
        balancer: Balancer,
        pack: Callable[[Any], CallParts],
        submit: Callable[[PendingCall], None],
        iterable: Iterable[Any] | AsyncIterable[Any],
        tasks: HandlerTasks,
    ) -> None:
        self._balancer = balancer
        self._pack = pack
        self._submit = submit
        self._items: collections.deque[_Item] = collections.deque()
        self._unfinished = self._nbytes = self._readers = 0
        self._is_drawing = True
        self._error: BaseException | None = None
        self._has_news = asyncio.Event()
        self._may_have_room = asyncio.Event()
        iterator = aiter(iterable) if isinstance(iterable, AsyncIterable) else iter(iterable)
        self._task = tasks.run(self._draw(iterator))
        self._task.add_done_callback(self._on_drawn)

    async def take(self) -> Any:
        while self._items[0].outcome is None if self._items else self._is_drawing:
            self._readers += 1
            self._has_news.clear()
            self._may_have_room.set()
            try:
                await self._has_news.wait()
            finally:
                self._readers -= 1
        if not self._items:
            error, self._error = self._error, None
            raise error or StopAsyncIteration
        item = self._items.popleft()
        self._nbytes -= item.nbytes
        self._may_have_room.set()
        try:
            if isinstance(item.outcome, BaseException):
                raise item.outcome
            return unpack(item.outcome or ())
        except BaseException:
            critical(self.close)()
            raise

    def close(self) -> None:
        self._task.cancel()
        while self._items:
            self._items.pop().abandon()  # The newest is first, so none is sent in another's place.
        self._is_drawing, self._error = False, None
        self._has_news.set()

    def on_outcome(self, item: _Item, outcome: Packed | BaseException, nbytes: int) -> None:
        self._unfinished -= 1
        self._nbytes += nbytes - item.nbytes
        item.outcome, item.nbytes, item.packed = outcome, nbytes, (b"", ())
        self._may_have_room.set()
        if item is self._items[0]:
            self._has_news.set()

    def _has_room(self) -> bool:
        capacity = self._balancer.capacity
        if len(self._items) < _ALWAYS_AHEAD * capacity:
            return True
        return (
            self._readers > 0
            and len(self._items) < _MOST_AHEAD * capacity
            and self._nbytes < _MOST_BYTES_AHEAD
            and self._unfinished < self._balancer.appetite()
        )

    async def _draw(self, iterator: Any) -> None:
        is_async = isinstance(iterator, AsyncIterator)
        try:
            while self._is_drawing:
                while not self._has_room():
                    self._may_have_room.clear()
                    await self._may_have_room.wait()
                try:
                    value = await anext(iterator) if is_async else next(iterator)
                except (StopIteration, StopAsyncIteration):
                    return
                if self._is_drawing:
                    self._add(value)
        except Exception as error:
            self._error = error if self._is_drawing else None

    def _on_drawn(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() and self._is_drawing:  # The reader must not take this for the end.
            self._error = EndpointClosedError("the pool was closed before the map had finished")
        self._is_drawing = False
        self._has_news.set()

    def _add(self, value: Any) -> None:
        item = _Item(self._pack(value), self)
        self._items.append(item)
        self._unfinished += 1
        self._nbytes += item.nbytes
        self._submit(item)
