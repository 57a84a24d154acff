"""How a worker starts, and the ways it ends: in order, by an abort, or together with its loop."""

from __future__ import annotations

import asyncio
import warnings
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from aiocomm._fast import Handler, Request, critical, retire_context
from aiocomm._system.cpython.loop_closing import Event
from aiocomm.config import Options
from aiocomm.core.accept_queue import AcceptQueue
from aiocomm.core.configured_worker import ConfiguredWorker
from aiocomm.core.connection import Connection
from aiocomm.core.discard import Discards
from aiocomm.core.handler_tasks import HandlerTasks
from aiocomm.core.insight import reporting, tracing
from aiocomm.core.insight.survey import Survey
from aiocomm.core.insight.watchdog import Watchdog
from aiocomm.core.listener import Listener
from aiocomm.core.loop_end import end_with_loop
from aiocomm.core.regions import HANDLER_NAME, Regions
from aiocomm.errors import EndpointClosedError, StateError
from aiocomm.transports.forking import in_forked_child
from aiocomm.transports.heap import heap

_EndpointT = TypeVar("_EndpointT", bound=Connection)

_HANDLERS_SHARE_OF_CLOSE = 0.8
_SHARE_BEFORE_ENDPOINTS = 0.9
_ABORT_GRACE_SECONDS = 1.0
_MOST_LEAK_WARNINGS = 100

running_workers: weakref.WeakSet[WorkerLifecycle[Any]] = weakref.WeakSet()


class WorkerLifecycle(ConfiguredWorker, Generic[_EndpointT]):
    """Owns everything that a running `Worker` holds, and releases it however the worker ends."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # An endpoint stays here until its link is destroyed and its messages have been read.
        self._endpoints: dict[_EndpointT, None] = {}
        self._discards = Discards(self._engine)
        self._accept_queue: AcceptQueue[_EndpointT] = AcceptQueue()
        self._handler_tasks = HandlerTasks()
        self._subscription_tasks = HandlerTasks()
        self._upload_tasks = HandlerTasks()
        self._regions = Regions(self._uid, self._engine, lambda: self._fabric)
        self._engine.dispatcher.run_async = self._handler_tasks.run
        self._engine.dispatcher.run_subscription = self._subscription_tasks.run
        self._engine.dispatcher.run_upload = self._upload_tasks.run
        self._listener: Listener[_EndpointT] | None = None
        self._survey = Survey(self._engine, self._endpoints)
        self._watchdog = Watchdog(self._engine, self._survey)
        self._is_reported = True  # to `aiocomm status`
        self._is_closing = False
        self._closed = Event()
        # What is built on this worker, such as a communicator, registers its clean-up here.
        self._at_loop_end: dict[object, Callable[[], None]] = {}
        self._on_release: Callable[[], None] = lambda: None

    async def start(self) -> None:
        """Bind the worker to the running event loop.

        Listening, connecting and `async with` do this too. A second call does nothing.

        Raises:
            NotSupportedError: The options demand a feature that none of the transports has, or name
                a fabric that this machine lacks.
            StateError: The worker is closed, or belongs to another loop or process.

        Cancellation:
            It never suspends, so it either has not begun or has finished.
        """
        self._ensure_running()

    def flush(self) -> Request[None]:
        """Wait until every peer's worker has all that was sent to it so far.

        This flushes each open endpoint, and also waits for those that are closing or being
        discarded. It does not wait for the peers to receive the messages.

        Returns:
            A request, which has started already. If several endpoints fail, it raises the first
            error once all of them have finished.

        Raises:
            StateError: The worker is closed.
            EndpointClosedError: A peer closed its endpoint without one of the messages.
            PeerFailedError: A peer failed before it had all of its messages.

        Cancellation:
            Only the wait ends. The sends go on.
        """
        if not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.flush)
        if self._engine.closed:
            raise StateError("the worker is closed")
        flushes = [endpoint.flush() for endpoint in self._endpoints if not endpoint.closed]
        endings = [endpoint._destroyed for endpoint in self._endpoints if endpoint.closed]
        return self._engine.run(_wait_for_all(flushes, endings + self._discards.endings()), "flush")

    async def close(self) -> None:
        """Stop listening, let handlers finish and close every endpoint, within `close_timeout`.

        Handlers get 80% of that time and are then cancelled. Topics are closed after that, and
        their subscribers have until 90% to take the last items. Discards that are still open are
        ended. A request that was neither awaited nor released causes a `ResourceWarning`. If the
        worker's own loop no longer runs, the worker is aborted. Closing twice is harmless.

        Raises:
            TimeoutError: Sends were left over at the deadline. The worker is closed all the same.
            StateError: The worker's loop is running on another thread, or in the parent process.

        Cancellation:
            The worker is aborted, and its peers get `PeerFailedError`.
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

    @critical
    def _ensure_running(self) -> None:
        if self._is_closing:
            raise StateError("the worker is closed; make a new one")
        if self._engine.loop is None:
            self._open_fabric()
            if not self._transports and self._fabric is None:
                self._check_tcp_will_do("no other transport fits the options")
            if "messages" not in self._options.capabilities:
                self._unsupported = 'this worker was made without the capability "messages"'
            if self._options.capabilities - {"messages"}:
                self._engine.dispatcher.register(
                    Handler(HANDLER_NAME, self._regions.serve, None, True)
                )
            self._engine.start(self._options)
            self._engine.uid = self._uid
            self._watchdog.start()
            if self._is_reported:
                tracing.attach()
                reporting.add(self._survey)
            running_workers.add(self)
            end_with_loop(self)
            in_forked_child(self, lambda worker: worker._engine.disown())
        self._engine.check_loop()

    @critical
    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()
        self._accept_queue.close()

    def _forget(self, endpoint: _EndpointT) -> None:
        self._endpoints.pop(endpoint, None)
        self._accept_queue.forget(endpoint)

    async def _shut_down(self, in_order: bool) -> None:
        if self._engine.loop is None:
            self._is_closing = True
            return
        if self._abort_if_loop_has_ended():
            return
        self._engine.check_loop()
        if self._is_closing:
            # The first caller waits for the handlers, so a handler must not wait for it.
            if not self._handler_tasks.includes_current_task():
                await self._closed.wait()
            return
        self._is_closing = True
        self._stop_listening()
        try:
            if in_order:
                self._engine.dispatcher.refuse_new_calls()
                await self._close_in_order()
        finally:
            await self._abort()
        if in_order and not self._options.ignore_request_leak:
            self._warn_of_leaks()

    async def _close_in_order(self) -> None:
        loop, timeout = asyncio.get_running_loop(), self._options.close_timeout
        started = loop.time()
        if self._accept_queue.is_handing_over:
            await asyncio.sleep(0)  # `serve` is about to start more handlers.

        def left_until(share: float) -> float | None:
            return None if timeout is None else max(0, started + timeout * share - loop.time())

        await self._handler_tasks.wait(left_until(_HANDLERS_SHARE_OF_CLOSE))
        self._handler_tasks.cancel()
        await self._handler_tasks.wait(left_until(_SHARE_BEFORE_ENDPOINTS))
        self._engine.dispatcher.close_topics()  # Only now, since handlers may publish.
        await self._subscription_tasks.wait(left_until(_SHARE_BEFORE_ENDPOINTS))
        left = left_until(1)
        closing = [endpoint for endpoint in self._endpoints if not endpoint._is_discarded]
        for endpoint in closing:
            endpoint._start_closing(left and round(left, 2))
        errors = []
        for endpoint in closing:
            try:
                await endpoint._finish_closing()
            except TimeoutError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    async def _abort(self) -> None:
        """End everything that is left. Once begun, this finishes even if it is cancelled."""
        handlers = self._start_aborting()
        await self._closed.wait()
        if handlers:
            await asyncio.wait(handlers, timeout=_ABORT_GRACE_SECONDS)

    @critical
    def _start_aborting(self) -> set[asyncio.Task[Any]]:
        self._abort_endpoints("the worker was closed")
        # Closing their streams has cancelled the other two kinds.
        handlers = self._handler_tasks.cancel() | self._subscription_tasks.others()
        handlers |= self._upload_tasks.others()
        self._engine.run(self._stop_engine(), "close").release()
        return handlers

    def _abort_endpoints(self, why: str) -> None:
        retire_context(self._context, EndpointClosedError(why), self._endpoints)
        for endpoint in list(self._endpoints):
            endpoint.abort()
        self._engine.dispatcher.close_topics()
        self._discards.stop_waiting()

    async def _stop_engine(self) -> None:
        await _wait_for_all([], self._discards.endings())
        self._release()
        # The tasks whose requests have just failed must run before `close` returns.
        asyncio.get_running_loop().call_soon(self._closed.set)

    def _abort_if_loop_has_ended(self) -> bool:
        """Abort if the worker's own loop no longer runs, and return whether that was so."""
        if self._engine.loop is None or self._engine.loop.is_running():
            return False
        self._engine.check_usable()
        self._end_without_loop()
        return True

    @critical
    def _end_without_loop(self) -> None:
        """Abort at once, on this thread, since the worker's own loop will not do it."""
        if self._engine.closed:
            return
        self._engine.leave_loop()
        self._is_closing = True
        try:
            self._stop_listening()
            self._abort_endpoints("the worker's event loop has ended")
            for end in list(self._at_loop_end.values()):
                end()
            self._discards.destroy_all()
            self._engine.finish_tasks()
        finally:
            self._discards.destroy_all()  # A handshake that ended just now has added a discard.
            self._release()
            self._closed.set()

    def _release(self) -> None:
        self._endpoints.clear()
        self._accept_queue.clear()
        self._watchdog.stop()
        reporting.discard(self._survey)
        self._close_fabric()
        self._engine.stop()
        self._regions.close()
        self._engine.dispatcher.clear()
        self._at_loop_end.clear()
        self._on_release()
        running_workers.discard(self)
        if not running_workers:
            heap.release_spares()

    def _warn_of_leaks(self) -> None:
        count = self._engine.unnoticed_requests
        for number in range(1, min(count, _MOST_LEAK_WARNINGS) + 1):
            warnings.warn(
                f"{self!r}: request {number} of {count} was neither awaited nor released",
                ResourceWarning,
                stacklevel=4,
            )


async def _wait_for_all(requests: list[Request[None]], events: list[asyncio.Event]) -> None:
    """Wait for every request and event, and only then raise the first error."""
    errors = []
    try:
        for request in requests:
            try:
                await request
            except Exception as error:
                errors.append(error)
        for event in events:
            await event.wait()
    finally:
        for request in requests:
            request.cancel()
    if errors:
        raise errors[0]
