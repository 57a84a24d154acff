"""The calls of a `Pool`, whose outcomes a task awaits."""

from __future__ import annotations

import asyncio
from typing import Any

from aiocomm._fast import Engine, Promise, Stream
from aiocomm.core.worker import Endpoint
from aiocomm.errors import RemoteError
from aiocomm.pools import protocol
from aiocomm.pools.calls import PendingCall
from aiocomm.pools.values.forms import CallParts, Packed
from aiocomm.pools.values.results import unpack


def awaitable_error(error: BaseException) -> BaseException:
    """Wrap an exception that `await` would take for a result, an end or a cancellation."""
    signals = StopIteration, StopAsyncIteration, GeneratorExit, asyncio.CancelledError
    if not isinstance(error, signals):
        return error
    name = type(error).__name__
    wrapper = RemoteError(f"the call raised {name}", name, str(error.__cause__ or ""))
    wrapper.__cause__ = error
    return wrapper


class PromisedCall(PendingCall):
    __slots__ = ("promise",)

    def __init__(self, parts: CallParts, engine: Engine) -> None:
        super().__init__(parts)
        self.promise = Promise(engine, unpack, self.abandon)

    def on_sent(self, endpoint: Endpoint) -> None:
        self.promise.expect_from(endpoint)

    def on_result(self, packed: Packed) -> None:
        self.promise.set_result(packed)

    def on_error(self, error: BaseException) -> None:
        self.promise.set_error(awaitable_error(error))


class StreamedCall(PendingCall):
    """The source of a `Reader`. Its error comes after the items that had arrived."""

    def __init__(self, parts: CallParts) -> None:
        super().__init__(parts)
        self.mode = protocol.STREAM
        self._items: Stream[Any] | None = None
        self._error: BaseException | None = None
        self._has_begun = asyncio.Event()
        self._has_ended = asyncio.Event()

    def on_streaming(self, endpoint: Endpoint) -> None:
        self._items = endpoint.stream(protocol.ITEMS_HANDLER, self.number)
        self._has_begun.set()

    def on_result(self, packed: Packed) -> None:
        self._end(None)

    def on_error(self, error: BaseException) -> None:
        self._end(awaitable_error(error))

    def abandon(self) -> bool:
        if self._items is not None and self.holder is not None:
            self._items._close()
        return super().abandon()

    async def take(self) -> Any:
        if not self._has_begun.is_set():
            await self._has_begun.wait()
        cut_short = None
        if (items := self._items) is not None:
            try:
                packed = await anext(items)
            except StopAsyncIteration:
                pass
            except (ConnectionError, RemoteError) as error:
                cut_short = error
            else:
                return unpack(packed)
        await self._has_ended.wait()
        if self._items is not items:  # It has been closed, or another reader has had the error.
            cut_short = None
        # The call's own outcome says best why the items have ended.
        failure, self._error, self._items = self._error or cut_short, None, None
        raise failure or StopAsyncIteration

    def close(self) -> None:
        if self._items is not None:
            self._items._close()
        self.abandon()
        self._items = None
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        self._error = error
        self._has_begun.set()
        self._has_ended.set()
