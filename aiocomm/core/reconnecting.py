"""A client's connection to one server, which is made again when it is lost."""

from __future__ import annotations

import asyncio
import copy
import logging
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeAlias, TypeVar

from aiocomm.address import Address
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import AuthenticationError, EndpointClosedError, PeerFailedError, ProtocolError

_T = TypeVar("_T")
Exchange: TypeAlias = Callable[[Endpoint], Awaitable[_T]]
"""One request to the server and its answer, such as `lambda endpoint: endpoint.call("add", 1)`."""

_FIRST_DELAY_SECONDS = 0.01
_LONGEST_DELAY_SECONDS = 0.25
# A connection that is lost sooner than this counts as one more failed attempt.
_STABLE_SECONDS = 1.0

# It is private so that reconnecting does not disturb a sequence that the program has seeded.
_jitter = random.SystemRandom()


def back_off() -> Iterator[float]:
    """Yield the seconds to wait before each attempt: none at first, and then more and more.

    They are partly random, so that the clients of one server do not all come back at once.
    """
    yield 0.0
    delay = _FIRST_DELAY_SECONDS
    while True:
        yield delay * _jitter.uniform(0.5, 1)
        delay = min(2 * delay, _LONGEST_DELAY_SECONDS)


class ReconnectingConnection:
    """Gives its callers a working endpoint to one server, and dials again when that is lost.

    It dials only while a caller is waiting, or always after `keep_up`. One task dials for all the
    callers, so cancelling one of them does not affect the others. Callers may be inline tasks.

    The owner finishes by calling `end`, closing the worker, and awaiting `wait_ended`.

    Args:
        worker: The worker that dials. Its options give the deadlines.
        address: Where the server listens, also after a restart.
        name: What errors and log lines call the server.
        log: The logger that is told about each reconnection.
        greet: An exchange that opens each new endpoint, before any caller gets it. It raises to
            say that the server has refused this client.
        holds_session: Whether the server keeps state for this client that cannot be rebuilt. If
            so, the connection ends for good when the server closes it in order, refuses it, or
            stays out of reach for `peer_timeout`. Callers wait for that instead of `timeout`.

    Attributes:
        calls_under_way: How many calls of `run` have not finished, which tells how busy it is.
    """

    def __init__(
        self,
        worker: Worker,
        address: Address,
        name: str,
        log: logging.Logger,
        *,
        greet: Exchange[object] | None = None,
        holds_session: bool = False,
    ) -> None:
        self.name = name
        self.calls_under_way = 0
        self._worker = worker
        self._address = Address(address.host, address.port)  # A restart changes the rest.
        self._log = log
        self._greet = greet
        self._holds_session = holds_session
        self._last_endpoint: Endpoint | None = None
        self._was_dropped = False
        self._is_loss_handled = True
        self._connected_at = 0.0
        self._delays = back_off()
        self._final_error: Exception | None = None
        self._waiters = 0
        self._is_kept_up = False
        self._dialling: asyncio.Task[Exception | None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def endpoint(self) -> Endpoint | None:
        """The endpoint if the connection is up, and otherwise None."""
        endpoint = self._last_endpoint
        if endpoint is None or endpoint.closed or self._final_error is not None:
            return None
        return endpoint

    @property
    def is_up(self) -> bool:
        """Whether a call would go out at once."""
        return self.endpoint is not None

    async def run(self, exchange: Exchange[_T], repeat: Exchange[_T] | None = None) -> _T:
        """Wait until the connection is up, and return the result of `exchange` on its endpoint.

        Args:
            exchange: What to do. It raises `PeerFailedError` or `EndpointClosedError` if the server
                was lost. Its other errors pass through.
            repeat: What to do after such a loss, as often as it takes. The server may have acted
                already, so pass this only if the service makes a repeat harmless.

        Raises:
            PeerFailedError: The server was lost during `exchange`, and there is no `repeat`.
            Exception: Whatever `wait_until_up` raises.

        Cancellation:
            While the connection is down, nothing is sent. Later, the exchange is cancelled.
        """
        delays = None
        self.calls_under_way += 1
        try:
            while True:
                endpoint = self.endpoint or await self.wait_until_up()
                try:
                    return await exchange(endpoint)
                except (PeerFailedError, EndpointClosedError) as error:
                    if repeat is None:
                        raise PeerFailedError(f"lost {self.name}: {error}") from None
                exchange = repeat
                if self.endpoint is endpoint:
                    # A server that is stopping turns calls away before it closes the connection.
                    delays = delays or back_off()
                    await asyncio.sleep(next(delays))
        finally:
            self.calls_under_way -= 1

    async def wait_until_up(self) -> Endpoint:
        """Return the endpoint, after dialling if the connection is down.

        Raises:
            TimeoutError: The server was out of reach for the worker's `timeout`.
            Exception: The server refused this client, or the connection has ended for good.

        Cancellation:
            The dialling goes on if another caller waits for it, or after `keep_up`.
        """
        timeout = None if self._holds_session else self._worker.get_option("timeout")
        started = time.monotonic()
        self._waiters += 1
        try:
            while (endpoint := self.endpoint) is None:
                if self._final_error is not None:
                    raise copy.copy(self._final_error)
                dialling = self._start_dialling()
                left = None if timeout is None else started + timeout - time.monotonic()
                # `asyncio.timeout` would bind to another task if the caller is an inline task.
                await asyncio.wait([dialling], timeout=left)
                if not dialling.done():
                    raise TimeoutError(
                        f"could not reach {self.name} within {timeout:g} s; "
                        "start it, or raise `timeout`"
                    )
                if self._final_error is None and (refusal := dialling.result()) is not None:
                    raise copy.copy(refusal)
            return endpoint
        finally:
            self._waiters -= 1
            if self._dialling is not None and not (self._waiters or self._is_kept_up):
                if self._dialling.cancel():
                    # Otherwise the delay could outgrow a short timeout, and nobody would dial.
                    self._delays = back_off()
                self._dialling = None

    async def connect_once(self, timeout: float | None) -> None:
        """Wait up to `timeout` for something to listen, and greet it. Any failure is raised.

        An owner may call this before anything else, to learn at once of a wrong address.
        """
        endpoint = await self._worker.connect(self._address, timeout)
        try:
            if self._greet is not None:
                await self._greet(endpoint)
        except BaseException:
            endpoint.abort()
            raise
        self._last_endpoint, self._connected_at = endpoint, time.monotonic()
        self._was_dropped = self._is_loss_handled = False

    def keep_up(self, on_dialled: Callable[[Exception | None], None] = lambda _: None) -> None:
        """From now on, dial whenever the connection is down, even if no caller is waiting.

        `on_dialled` gets None each time that it has come up, and each refusal.
        """
        if not self._is_kept_up:
            self._is_kept_up = True
            self._start_task(lambda: self._dial_after_each_loss(on_dialled))

    def drop(self, endpoint: Endpoint | None = None) -> None:
        """Abort `endpoint`, by default the current one, so that the next call gets a new one."""
        endpoint = endpoint or self._last_endpoint
        if endpoint is not None and not endpoint.closed:
            self._was_dropped = True
            endpoint.abort()

    def end(self, error: Exception) -> None:
        """Stop dialling for good. Callers that wait, now or later, get `error`.

        The endpoint stays open, so that closing the worker can deliver what was sent last.
        """
        if self._final_error is None:
            self._final_error = error
        for task in self._tasks_on_this_loop():
            task.cancel()

    async def wait_ended(self) -> None:
        """After `end`, wait until the connection's tasks have finished."""
        if tasks := self._tasks_on_this_loop():
            await asyncio.wait(tasks)

    def _tasks_on_this_loop(self) -> list[asyncio.Task[Any]]:
        # The owner may be closed from another loop once its own has ended.
        return [task for task in self._tasks if task.get_loop() is asyncio.get_running_loop()]

    def _start_task(self, function: Callable[[], Coroutine[Any, Any, _T]]) -> asyncio.Task[_T]:
        task = asyncio.get_running_loop().create_task(function(), name=f"dialling {self.name}")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _start_dialling(self) -> asyncio.Task[Exception | None]:
        if self._dialling is None or self._dialling.done():
            self._dialling = self._start_task(self._dial)
        return self._dialling

    async def _dial_after_each_loss(self, on_dialled: Callable[[Exception | None], None]) -> None:
        while self._final_error is None:
            if (endpoint := self.endpoint) is not None:
                await endpoint.wait_closed()
            else:
                on_dialled(await self._start_dialling())

    async def _dial(self) -> Exception | None:
        """Bring the connection up, or return the error that trying again would not cure."""
        patience = self._worker.get_option("peer_timeout") if self._holds_session else None
        deadline = asyncio.timeout(patience)
        try:
            self._handle_loss()
            async with deadline:
                await self._connect_with_back_off()
        except Exception as error:
            refusal = error.with_traceback(None)
            if deadline.expired():
                refusal = PeerFailedError(
                    f"lost {self.name}, and could not reconnect within peer_timeout"
                )
            if self._holds_session and self._final_error is None:
                self._final_error = refusal
            return refusal
        return None

    def _handle_loss(self) -> None:
        """Once for each lost endpoint, decide whether to dial again, and how soon."""
        if self._last_endpoint is None or self._is_loss_handled:
            return
        self._is_loss_handled = True
        if self._was_dropped or time.monotonic() - self._connected_at >= _STABLE_SECONDS:
            self._delays = back_off()
        if self._was_dropped:
            return
        cause = self._last_endpoint._receive_error
        if self._holds_session and isinstance(cause, EndpointClosedError):
            raise EndpointClosedError(f"{self.name} has closed the connection")
        level = logging.WARNING if self._holds_session else logging.INFO
        self._log.log(level, "reconnecting to %s: %s", self.name, cause)

    async def _connect_with_back_off(self) -> None:
        while True:
            await asyncio.sleep(next(self._delays))
            try:
                return await self.connect_once(None)
            except ConnectionError as error:
                if not self._is_transient(error):
                    raise

    def _is_transient(self, error: ConnectionError) -> bool:
        if isinstance(error, ProtocolError):
            # A server that is killed during the handshake looks like some other program. That is
            # the likelier cause only if the server has answered at this address before.
            return self._last_endpoint is not None
        if isinstance(error, EndpointClosedError):
            return not self._holds_session
        return not isinstance(error, AuthenticationError)
