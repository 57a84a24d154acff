"""A client's streams, which move to another server if theirs closes before they have begun."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any, Self, TypeVar

from aiocomm._fast import Engine, Stream, Subscription
from aiocomm.core.worker import Endpoint
from aiocomm.errors import EndpointClosedError, PeerFailedError, RemoteError
from aiocomm.pools.readers import Reader
from aiocomm.pools.servers import Server, Servers

_T_co = TypeVar("_T_co", covariant=True)


class ServerStream:
    """The source of a `Reader`. It adds `weight` to its server's calls while it is open."""

    def __init__(
        self, servers: Servers, open_on: Callable[[Endpoint], Stream[Any]], weight: int
    ) -> None:
        self.items: Stream[Any] | None = None
        self._servers = servers
        self._open_on = open_on
        self._weight = weight
        self._place: tuple[Server, Endpoint] | None = None
        self._is_counted = self._is_closed = False
        if (place := servers.least_busy()) is not None:
            self._open(place)

    async def take(self) -> Any:
        return await self.attempt(anext)

    async def attempt(self, step: Callable[[Stream[Any]], Any]) -> Any:
        """Await `step(items)`, on as many servers as it takes."""
        while True:
            if self.items is None and not self._is_closed:
                place = await self._servers.wait_for_one()
                if self.items is None and not self._is_closed:
                    self._open(place)
            if (items := self.items) is None or self._place is None:
                raise StopAsyncIteration
            server, endpoint = self._place
            try:
                return await step(items)
            except (PeerFailedError, EndpointClosedError) as error:
                if items is self.items:  # or else another reader has moved it already
                    self._uncount()
                    server.check_unrun(endpoint, error)
                    self.items = None
            except (StopAsyncIteration, RemoteError):
                self._uncount()
                raise

    def close(self) -> None:
        self._is_closed = True
        self._uncount()
        if self.items is not None:
            self.items._close()

    def _open(self, place: tuple[Server, Endpoint]) -> None:
        self.items, self._place = self._open_on(place[1]), place
        self._is_counted = True
        place[0].calls_under_way += self._weight

    def _uncount(self) -> None:
        if self._is_counted and self._place is not None:
            self._is_counted = False
            self._place[0].calls_under_way -= self._weight


class SubscriptionReader(Reader[_T_co]):
    """A `Reader` that is like a `Subscription`: entering it waits until the server knows of it."""

    def __init__(self, engine: Engine, source: ServerStream) -> None:
        super().__init__(engine, source)
        self._stream = source

    @property
    def skipped(self) -> int:
        """How many items have been dropped for it."""
        items = self._stream.items
        return items.skipped if isinstance(items, Subscription) else 0

    async def __aenter__(self) -> Self:
        try:
            await self._stream.attempt(lambda items: items.__aenter__())
        except BaseException:
            await self.aclose()
            raise
        return self


class Resendable:
    """An async iterable argument. A server that refuses the call leaves it as it was."""

    def __init__(self, items: AsyncIterable[Any]) -> None:
        self._items = items
        self._iterator: AsyncIterator[Any] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._iterator is None:
            self._iterator = aiter(self._items)
        return await anext(self._iterator)

    async def aclose(self) -> None:
        if self._iterator is not None and hasattr(self._iterator, "aclose"):
            await self._iterator.aclose()
