"""`Worker` and `Endpoint`, the two classes with which a program connects to its peers.

Each of them leads to the other, so they share this module. The modules below it know only their
base classes: `ConfiguredWorker`, `WorkerLifecycle` and `Connection`.
"""

from __future__ import annotations

import asyncio
import datetime
import functools
import ipaddress
import logging
import math
import numbers
import operator
import socket
from collections.abc import Awaitable, Callable
from typing import Unpack

from aiocomm._fast import Handler, Topic, critical
from aiocomm.address import Address, AddressLike, split_host_port
from aiocomm.config import Options
from aiocomm.core.connection import Connection
from aiocomm.core.dialer import Dial
from aiocomm.core.listener import Listener
from aiocomm.core.records import Pending, WorkerStatistics
from aiocomm.core.regions import HANDLER_NAME, Region
from aiocomm.core.worker_lifecycle import WorkerLifecycle
from aiocomm.errors import ConfigError, EndpointClosedError, PeerFailedError, StateError
from aiocomm.keywords import Duration, WorkerOptions
from aiocomm.transports import sockets
from aiocomm.units import parse_optional_seconds

log = logging.getLogger("aiocomm.worker")


class Endpoint(Connection):
    """A connection to one peer, which carries messages, calls and remote memory operations.

    Get one from `Worker.connect`, `Worker.endpoint` or `Worker.accept`. Leaving `async with`
    closes it, or aborts it if an exception is passing. `async for` gives the messages with tag 0
    until the peer closes.

    Attributes:
        peer: What the other side said about itself in the handshake.
    """

    _worker: Worker

    def __init__(self, worker: Worker, peer_name: str) -> None:
        super().__init__(worker, peer_name, worker._discards, worker._forget)
        worker._endpoints[self] = None

    @property
    def worker(self) -> Worker:
        """The worker that owns this endpoint."""
        return self._worker


class Worker(WorkerLifecycle[Endpoint]):
    """Listens for peers, connects to them, and receives from any of its endpoints.

    The constructor checks the options and opens nothing. `async with` starts the worker and closes
    it afterwards, or aborts it if an exception is passing. A worker belongs to the event loop on
    which it started.

    ```python
    async with aiocomm.Worker() as worker:
        client = await worker.connect(await worker.listen())
        server = await worker.accept()
        await client.send("hello")
        print(await server.recv())
    ```

    Args:
        **options: The worker's options. One that is not given is taken from the variable
            `AIOCOMM_<NAME>`, or else has its default.

    Raises:
        ConfigError: An option is unknown or has a bad value.
    """

    def __init__(self, **options: Unpack[WorkerOptions]) -> None:
        super().__init__(Options.load(options))
        self._address: Address | None = None

    def __repr__(self) -> str:
        return f"<Worker {self._address or f'{self.uid:016x}'}{', closed' * self._is_closing}>"

    @property
    def address(self) -> Address:
        """The address that `listen` returned.

        Raises:
            StateError: The worker has never listened.
        """
        if self._address is None:
            raise StateError("the worker has no address until `await worker.listen()`")
        return self._address

    def statistics(self) -> WorkerStatistics:
        """Count what the worker holds at this moment.

        Returns:
            A frozen record of its transports, endpoints, requests, unread messages and handlers.
        """
        engine = self._engine
        started = engine.loop is not None
        if started and not engine.is_on_thread():
            return engine.call_on_thread(self.statistics)
        names = [transport.name for transport in self._transports]
        names += ["ofi"] if self._fabric else []
        last_resort = "tls" if self._options.tls else "tcp"
        return WorkerStatistics(
            transports=tuple(names if self._features else [*names, last_resort]),
            endpoints=len(self._endpoints),
            unaccepted_endpoints=len(self._accept_queue),
            handshakes=(self._listener.unauthenticated if self._listener else 0)
            + sum(not endpoint._settled.is_set() for endpoint in self._endpoints),
            discards=len(self._discards),
            open_requests=engine.unnoticed_requests,
            unread_messages=engine.budget.unread_messages if started else 0,
            unread_bytes=engine.budget.unread_bytes if started else 0,
            committed_bytes=engine.budget.committed if started else 0,
            handlers=self._survey.handlers(),
        )

    def pending(self) -> list[Pending]:
        """List what is under way on this worker's endpoints and communicators.

        Returns:
            A frozen record for each unfinished operation, the oldest first. Its `peer` is an
            endpoint, also for a communicator's message.
        """
        if self._engine.loop is not None and not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.pending)
        return self._survey.pending()

    async def listen(self, host: str = "127.0.0.1", port: int = 0) -> Address:
        """Take connections from peers.

        From now on peers can connect, send and call, whether or not they have been accepted.

        Args:
            host: The name or IP address to listen on. One beyond loopback needs the `token`, `tls`
                or `insecure` option.
            port: The port, or 0 for any free one.

        Returns:
            The address that peers should connect to. The `advertise` option changes it.

        Raises:
            ConfigError: The host or port is bad, or the worker would be open to anyone.
            StateError: The worker is listening already, or is closed.
            OSError: The system refused the address, as it does when the port is in use.

        Cancellation:
            The worker does not listen, and `listen` can be called again.
        """
        wanted = Address(host, port)
        self._ensure_running()
        try:
            targets = await sockets.resolve(wanted.host, wanted.port)
        except socket.gaierror as error:
            raise ConfigError(f"cannot listen on {host!r}: {error.strerror}") from None
        self._ensure_running()
        return self._listen_at(targets, wanted.host)

    def _listen_now(self, host: str) -> Address:
        """Like `listen`, for a caller that cannot await. Looking up a name blocks."""
        return self._listen_at(sockets.resolve_blocking(host, 0), host)

    def _listen_at(self, targets: list[sockets.Target], host: str) -> Address:
        if self._listener is not None:
            raise StateError(f"the worker listens at {self._address} already")
        # A name's IPv6 address often comes first even where IPv6 is switched off.
        target = min(targets, key=lambda target: target.family != socket.AF_INET)
        may_go_beyond = self._options.token or self._options.tls or self._options.insecure
        if not (may_go_beyond or sockets.is_loopback(target.address[0])):
            raise ConfigError(
                f"anyone who can reach {host} could talk to this worker; "
                "pass token=... or tls=... on both sides, or insecure=True if you trust the network"
            )
        return self._listen_on(sockets.bind(target), host)

    async def stop_listening(self) -> None:
        """Take no new connections.

        Open endpoints stay open, and those that have not been accepted yet still can be.

        Raises:
            StateError: The worker belongs to another loop or process.

        Cancellation:
            It never suspends, so it either has not begun or has finished.
        """
        self._engine.check_loop()
        self._stop_listening()

    async def accept(self) -> Endpoint:
        """Wait for the next endpoint that a peer has opened.

        Returns:
            The oldest endpoint that has not been accepted. Its handshake is over.

        Raises:
            StateError: The worker is closed, or it is not listening and no endpoint is waiting.

        Cancellation:
            No endpoint is lost. The next `accept` gets it.
        """
        self._ensure_running()
        endpoint = await self._accept_queue.take()
        if endpoint is None:
            raise StateError("the worker is not listening, so there is nothing to accept")
        return endpoint

    async def serve(self, handler: Callable[[Endpoint], Awaitable[object]]) -> None:
        """Run `await handler(endpoint)` in a task for each peer, until the worker stops listening.

        Args:
            handler: An async function. When it returns, its endpoint is closed. If it raises, the
                error is logged and the endpoint is aborted.

        Raises:
            TypeError: `handler` is not callable.
            StateError: The worker has never listened, or is closed.

        Cancellation:
            No new handler starts. Those that are running go on, and the worker keeps listening.
        """
        if not callable(handler):
            raise TypeError(f"the handler must be an async function, not {type(handler).__name__}")
        self._ensure_running()
        if self._address is None:
            raise StateError("call `await worker.listen()` before serve()")
        while (endpoint := await self._accept_queue.take()) is not None:
            task = self._handler_tasks.run(_serve_endpoint(handler, endpoint))
            task.set_name(f"handler of {endpoint!r}")

    async def connect(self, address: AddressLike, timeout: Duration | None = 30) -> Endpoint:
        """Connect to a worker that listens at `address`.

        A refused connection is tried again until the deadline, so either side may start first.

        Args:
            address: An `Address`, its `str` or `bytes`, `"host:port"` or `(host, port)`.
            timeout: How long to try, in seconds or as text such as `"2min"`. None never gives up.

        Returns:
            An endpoint whose handshake is over.

        Raises:
            ConfigError: The address or the timeout is bad.
            TimeoutError: No worker had finished the handshake by the deadline.
            AuthenticationError: One side refused the other's token or certificate.
            ProtocolError: What listens there does not speak this version of the protocol.
            NotSupportedError: No transport with the demanded features reaches the peer.
            StateError: This worker is closed.

        Cancellation:
            The attempt is abandoned, and no endpoint is left behind on this side.
        """
        self._ensure_running()
        endpoint = self.endpoint(address, timeout)
        try:
            await endpoint.ready()
        except BaseException:
            endpoint.abort()
            raise
        return endpoint

    def endpoint(self, address: AddressLike, timeout: Duration | None = 30) -> Endpoint:
        """Start connecting as `connect` does, and return without waiting.

        Args:
            address: An `Address`, its `str` or `bytes`, `"host:port"` or `(host, port)`.
            timeout: How long to try, in seconds or as text such as `"2min"`. None never gives up.

        Returns:
            An endpoint that can be used at once. Its operations queue until the handshake is
            over. If that fails, they raise its error, and so does `Endpoint.ready`.

        Raises:
            ConfigError: The address or the timeout is bad.
            StateError: This worker is closed.
        """
        if self._engine.loop is not None and not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.endpoint, (address, timeout))
        return self._dial(Address.parse(address), timeout)[0]

    def register(
        self, name: str, handler: Callable[..., object], concurrency: int | None = None
    ) -> None:
        """Answer peers' `call` or `stream` with `handler`, whether or not they were accepted.

        Args:
            name: The name that callers use. It can be registered only once.
            handler: Gets the call's arguments, and returns any sendable data. A `def` runs on the
                loop and blocks it meanwhile. An `async def` gets a task. The caller gets an
                exception as `RemoteError`. A generator, async or plain, answers `stream`. An
                argument that was an async iterable at the caller is a `Stream` here.
            concurrency: The most calls to this handler that may be under way, or None for no
                bound. Further calls stay unread, which in the end makes their callers wait.

        Raises:
            TypeError: `name` is not a `str`, or `handler` is not callable.
            ValueError: The name is taken or reserved, or `concurrency` is less than 1.
            NotSupportedError: The worker lacks the capability `"messages"`.
            StateError: The worker is closed.
        """
        if self._engine.loop is not None and not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.register, (name, handler, concurrency))
        if not isinstance(name, str) or not callable(handler):
            raise TypeError("register takes a name, which is a str, and then a function")
        if concurrency is not None and operator.index(concurrency) < 1:
            raise ValueError(f"concurrency must be at least 1, or None; not {concurrency}")
        if name == HANDLER_NAME:
            raise ValueError(f"the name {name!r} is reserved")
        self._check_capable("messages")
        self._engine.dispatcher.register(Handler(str(name), handler, concurrency))

    def topic(self, name: str, retain: bool = False) -> Topic:
        """Open a topic, to which peers can `subscribe` whether or not they were accepted.

        Args:
            name: The name that subscribers use. It is taken until the topic is closed, and has
                nothing to do with the names of handlers.
            retain: Whether a new subscriber first gets the last item that was published.

        Returns:
            The topic. It stays open until it or the worker is closed.

        Raises:
            TypeError: `name` is not a `str`.
            ValueError: A topic with this name is open.
            NotSupportedError: The worker lacks the capability `"messages"`.
            StateError: The worker is closed.
        """
        if self._engine.loop is not None and not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.topic, (name, retain))
        if not isinstance(name, str):
            raise TypeError(f"a topic's name is a str, not a {type(name).__name__}")
        self._check_capable("messages")
        limit = self._options.max_message_bytes
        return self._engine.dispatcher.open_topic(str(name), bool(retain), limit)

    def expose(self, array: object, writable: bool = True) -> Region:
        """Let peers read `array`, and perhaps write to it, with `get`, `put` and `atomic`.

        A peer on this host reaches an array from `aiocomm.empty` or `aiocomm.zeros` by itself.
        In every other case this worker does the operation, which needs its loop to be running.

        Args:
            array: A C-contiguous array or buffer. It stays alive until the region or the worker
                is closed.
            writable: Whether peers may change it.

        Returns:
            The region. Send its `key` to the peers that may use it.

        Raises:
            TypeError: `array` is neither an array nor a buffer.
            ValueError: It is not contiguous, or it is read-only and `writable` is true.
            NotSupportedError: The worker has neither the capability `"rma"` nor `"atomics"`.
            StateError: The worker is closed.
        """
        if self._engine.loop is not None and not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.expose, (array, writable))
        self._check_capable("rma", "atomics")
        return self._regions.expose(array, bool(writable))

    @critical
    def _listen_on(self, sock: socket.socket, host: str) -> Address:
        bound, port = sock.getsockname()[:2]
        if ipaddress.ip_address(bound).is_unspecified:
            host = socket.gethostname()
        if self._options.advertise is not None:
            host, advertised_port = split_host_port(self._options.advertise)
            port = advertised_port or port
        attributes = {
            "segment_size": self._options.segment_size,
            "max_message_bytes": self._engine.budget.max_message_bytes,
        }
        new_endpoint = functools.partial(Endpoint, self)
        self._listener = Listener(self, sock, new_endpoint, self._accept_queue.add)
        self._accept_queue.open()
        self._address = Address(
            host, port, self.uid, {} if self._options.unified_mode else attributes
        )
        self._survey.address = self._address.authority
        return self._address

    @critical
    def _dial(self, address: Address, timeout: Duration | None) -> tuple[Endpoint, Dial]:
        if address.port == 0:
            raise ConfigError("cannot connect to port 0; use the address that listen() returned")
        seconds = _read_timeout(timeout)
        self._ensure_running()
        endpoint = Endpoint(self, address.authority)
        if limit := address.attributes.get("max_message_bytes"):
            endpoint._learn_message_limit(limit)
        dial = Dial(endpoint, address)
        dial.start(seconds)
        return endpoint, dial


def _read_timeout(timeout: object) -> float | None:
    if timeout is None or isinstance(timeout, str | datetime.timedelta):
        return parse_optional_seconds(timeout)
    if not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise ConfigError(f"timeout must be a number of seconds or None, not {timeout!r}")
    return None if timeout == math.inf else float(timeout)


async def _serve_endpoint(
    handler: Callable[[Endpoint], Awaitable[object]], endpoint: Endpoint
) -> None:
    try:
        await handler(endpoint)
    except asyncio.CancelledError:
        if endpoint.worker._is_closing:
            return  # The worker closes the endpoint in order, so its last sends still arrive.
        endpoint.abort()
        raise
    except Exception as error:
        if endpoint.closed and isinstance(error, EndpointClosedError | PeerFailedError):
            log.debug("a handler ended with its connection: %s", error)
        else:
            log.exception("the handler of %r raised", endpoint)
        endpoint.abort()
        return
    try:
        await endpoint.close()
    except TimeoutError as error:
        log.warning("%s", error)
