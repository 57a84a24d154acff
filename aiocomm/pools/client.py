"""`Client`: calls to whichever of several servers is least busy."""

from __future__ import annotations

import time
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, Self, Unpack

from aiocomm._fast import Engine, Request, critical, place_of_upload
from aiocomm.address import Address, AddressLike
from aiocomm.core.worker import Worker
from aiocomm.errors import ConfigError, EndpointClosedError, PeerFailedError, StateError
from aiocomm.keywords import WorkerOptions
from aiocomm.pools.gathering import gather_in_order
from aiocomm.pools.readers import Reader
from aiocomm.pools.server_streams import Resendable, ServerStream, SubscriptionReader
from aiocomm.pools.servers import Server, Servers

_START_SECONDS = 1.0


class Client:
    """Calls the handlers of workers that run elsewhere, and reconnects to any that it loses.

    Each call goes to the server that is up and has the fewest of this client's calls and streams.
    A call that a closing server did not run goes to another. One that may have run is never
    repeated.

    ```py
    async with aiocomm.Client(["10.0.0.1:7000", "10.0.0.2:7000"], token=token) as client:
        label = await client.call("classify", image)
    ```

    Args:
        addresses: The servers' addresses, each in a form that `Worker.connect` takes. Or one
            address, or text that lists them with commas.
        **options: The options of its `Worker`, such as `token`, `tls` and `timeout`.

    Raises:
        ConfigError: An address or an option is bad, or there is no address.
    """

    def __init__(
        self, addresses: Iterable[AddressLike] | AddressLike, **options: Unpack[WorkerOptions]
    ) -> None:
        self._worker = Worker(**options)
        self._engine: Engine = self._worker._engine
        self._servers = Servers(self._worker, _read_addresses(addresses))
        self._is_running = self._is_closed = False

    def __repr__(self) -> str:
        up = sum(server.is_up for server in self._servers.all)
        state = "closed" if self._is_closed else f"{up} up"
        return f"<Client of {len(self._servers.all)} servers, {state}>"

    async def start(self) -> None:
        """Connect to the servers. `async with` does this too. A second call does nothing.

        It waits for at most a second. Servers that are not up by then are used once they are.

        Raises:
            AuthenticationError: Every server has refused this client's token or certificate. Any
                other error of `Worker.connect` that all of them give is raised too.
            StateError: The client is closed.

        Cancellation:
            The client is closed.
        """
        if self._is_closed:
            raise StateError("the client is closed; make a new one")
        if self._is_running:
            return
        servers, deadline = self._servers, time.monotonic() + _START_SECONDS
        try:
            await self._worker.start()
            self._is_running = True
            servers.keep_up()
            while not all(server.is_up or server.refusal for server in servers.all):
                if not await servers.wait_for_change(deadline):
                    break
            servers.raise_if_hopeless(servers.all)
        except BaseException:
            await self._shut_down(in_order=False)
            raise

    async def close(self) -> None:
        """Close the connections. Calls and streams under way raise `EndpointClosedError`.

        Raises:
            TimeoutError: Arguments were still being sent after `close_timeout`.
            StateError: The client's loop is running on another thread, or in the parent process.

        Cancellation:
            The connections are aborted.
        """
        await self._shut_down(in_order=True)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if not self._engine.forked:
            await self._shut_down(in_order=kind is None)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Request[Any]:
        """Call a handler on the least busy server, as `Endpoint.call` does.

        Args:
            name: The handler's name.
            *args: Any sendable data. Leave it alone until the call is done. One argument may be an
                async iterable.
            **kwargs: The same.

        Returns:
            A request, which has started already, and gives the handler's result.

        Raises:
            RemoteError: At the await, if the handler raised or the server has none of that name.
            PeerFailedError: At the await, if the server was lost and the handler may have run.
            TimeoutError: At the await, if no server was up for `timeout`. Nothing has run.
            TypeError: At the await, if an argument cannot be sent.
            StateError: The client is not running.

        Cancellation:
            The handler is cancelled, or never starts.
        """
        self._check_running()
        if not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.call, (name, *args), kwargs)
        return self._engine.run(self._call(None, name, *_resendable(args, kwargs)), "call")

    def broadcast(self, name: str, /, *args: Any, **kwargs: Any) -> Request[list[Any]]:
        """Call a handler once on every server. One that is down is waited for, up to `timeout`.

        Args:
            name: The handler's name.
            *args: Any sendable data. Leave it alone until the broadcast is done.
            **kwargs: The same.

        Returns:
            A request, which has started already, and gives the results in the order of the
            addresses.

        Raises:
            Exception: At the await, the first error of those that `call` lists, once all the
                servers' calls have ended.
            StateError: The client is not running.

        Cancellation:
            Each server's call is cancelled.
        """
        self._check_running()
        if not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.broadcast, (name, *args), kwargs)
        if place_of_upload(args, kwargs) is not None:
            raise TypeError("an async iterable can be read only once, so it cannot be broadcast")
        return self._call_all(name, args, kwargs)

    def stream(self, name: str, /, *args: Any, **kwargs: Any) -> Reader[Any]:
        """Read the items of a generator on the least busy server, as `Endpoint.stream` does.

        Args:
            name: The handler's name.
            *args: Any sendable data. One argument may be an async iterable.
            **kwargs: The same.

        Returns:
            An async iterator and context manager. After the items it raises what `call` would.
            While no server is up, it is the first `anext` that waits for one.

        Raises:
            StateError: The client is not running, or belongs to another loop.

        Cancellation:
            A cancelled `anext` loses no item. Closing or dropping this closes the generator.
        """
        self._check_running()
        self._engine.check_loop()
        args, kwargs = _resendable(args, kwargs)
        source = ServerStream(self._servers, lambda ep: ep.stream(name, *args, **kwargs), 1)
        return Reader(self._engine, source)

    def subscribe(
        self, name: str, when_slow: Literal["wait", "skip"] = "wait"
    ) -> SubscriptionReader[Any]:
        """Subscribe to a topic on the least busy server, as `Endpoint.subscribe` does.

        Args:
            name: The topic's name.
            when_slow: Whether the publisher waits for this subscriber, or it skips items.

        Returns:
            An async iterator and context manager, with the count `skipped`. It ends when the topic
            is closed, and raises `PeerFailedError` when its server is lost.

        Raises:
            StateError: The client is not running, or belongs to another loop.

        Cancellation:
            A cancelled `anext` loses no item. Closing or dropping the iterator unsubscribes.
        """
        self._check_running()
        self._engine.check_loop()
        source = ServerStream(self._servers, lambda ep: ep.subscribe(name, when_slow), 0)
        return SubscriptionReader(self._engine, source)

    def _check_running(self) -> None:
        if self._is_closed:
            raise StateError("the client is closed; make a new one")
        if not self._is_running:
            raise StateError("the client has not started; use `async with` or `await start()`")

    async def _call(
        self, only: Server | None, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        while True:
            server, endpoint = self._servers.least_busy(only) or await self._servers.wait_for_one(
                only
            )
            server.calls_under_way += 1
            try:
                return await endpoint.call(name, *args, **kwargs)
            except (PeerFailedError, EndpointClosedError) as error:
                server.check_unrun(endpoint, error)
            finally:
                server.calls_under_way -= 1

    @critical
    def _call_all(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Request[list[Any]]:
        calls = [self._call(server, name, args, kwargs) for server in self._servers.all]
        return gather_in_order(self._engine, [self._engine.run(call, "call") for call in calls])

    async def _shut_down(self, in_order: bool) -> None:
        self._is_closed = True
        self._servers.end(EndpointClosedError("the client was closed"))
        try:
            await self._worker._shut_down(in_order)
        finally:
            for server in self._servers.all:
                await server.wait_ended()


def _read_addresses(given: Any) -> list[Address]:
    if isinstance(given, str):
        given = [part for part in given.split(",") if part.strip()]
    elif isinstance(given, Address | bytes) or (
        isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], int)
    ):
        given = [given]
    addresses = [Address.parse(address) for address in given]
    if not addresses:
        raise ConfigError("a client needs the address of at least one server")
    for position, address in enumerate(addresses):
        if address.port == 0:
            raise ConfigError("cannot connect to port 0; use the address that listen() returned")
        if any(address.authority == other.authority for other in addresses[:position]):
            raise ConfigError(f"{address.authority} is listed twice")
    return addresses


def _resendable(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(place := place_of_upload(args, kwargs), int):
        args = *args[:place], Resendable(args[place]), *args[place + 1 :]
    elif place is not None:
        kwargs[place] = Resendable(kwargs[place])
    return args, kwargs
