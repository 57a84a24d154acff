"""One side of a connection: how it becomes ready, and the ways it ends."""

from __future__ import annotations

import copy
import errno
import logging
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, Self

from aiocomm._fast import EndpointBase, Link, Request, critical, is_in_interrupting_finalizer
from aiocomm._system.cpython.loop_closing import Event
from aiocomm.config import REPORTS
from aiocomm.core.configured_worker import ConfiguredWorker
from aiocomm.core.discard import Discard, Discards
from aiocomm.core.records import EndpointStatistics, Peer
from aiocomm.core.remote_memory import RemoteMemory, is_emulated
from aiocomm.errors import (
    AiocommError,
    DiscardedError,
    EndpointClosedError,
    NotSupportedError,
    peer_failure,
)
from aiocomm.transports.sockets import OUT_OF_RESOURCES
from aiocomm.transports.wireup import WireupLink

log = logging.getLogger("aiocomm.endpoint")

_SILENT_HOST_ERRORS = frozenset(
    {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN}
)


class Connection(EndpointBase):
    """All of an `Endpoint` that does not depend on the `Worker` class.

    Args:
        worker: The worker whose engine and options it uses.
        peer_name: What errors and logs call the peer.
        discards: Where its links go when they end.
        forget: Called with the connection once its link is gone and its messages are read.
    """

    peer: Peer
    """What the other side said about itself in the handshake."""

    _forget: Callable[[Self], None]
    _on_peer_gone: Callable[[Self, BaseException], None] | None

    def __init__(
        self,
        worker: ConfiguredWorker,
        peer_name: str,
        discards: Discards,
        forget: Callable[[Self], None],
    ) -> None:
        self._wireup = WireupLink(worker._options.segment_size)
        super().__init__(worker._engine, self._wireup, peer_name)
        self.peer = Peer()
        self._worker = worker
        self._discards = discards
        self._forget = forget
        self._unsupported = worker._unsupported
        self._remote_memory: RemoteMemory | None = None
        self._fallback_reason: str | None = None
        self._handshake: Request[None] | None = None
        self._established = False
        self._settled = Event()  # The handshake has succeeded, or never will.
        self._discard: Discard | None = None
        self._is_discarded = False
        self._destroyed = Event()
        self._close_error: TimeoutError | None = None
        self._on_peer_gone = None

    def __repr__(self) -> str:
        state = "closed" if self.closed else self.transport
        return f"<Endpoint to {self._peer_name}, {state}>"

    @property
    def transport(self) -> str:
        """The transport's name: `"shm"`, `"ofi"`, `"tcp"`, `"tls"` or one of yours.

        It is `"wireup"` until the endpoint is ready.
        """
        return self._link.transport

    @property
    def closed(self) -> bool:
        """Whether either side has ended the connection. Earlier messages may still be unread."""
        return self._receive_error is not None or self._is_refusing

    def get_option(self, name: str) -> Any:
        """Read an option or a report, as it applies to this endpoint.

        Args:
            name: The name of an option, or of a report such as `"emulated_read"`.

        Returns:
            For `segment_size` and `max_message_bytes`, the value agreed with the peer. For a
            report, false if this endpoint reaches the peer's shared arrays directly, or uses a
            fabric's own operation. For anything else, the worker's value.

        Raises:
            ConfigError: There is no such option.
        """
        if name == "segment_size":
            return self._link.segment_size
        if name == "max_message_bytes":
            return self._max_message_bytes
        if name in REPORTS:
            return self.closed or is_emulated(self._link, name)
        return self._worker.get_option(name)

    def statistics(self) -> EndpointStatistics:
        """Read the endpoint's counters.

        Returns:
            A frozen record of its transport, its traffic so far, and what is queued or unread.
        """
        if not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.statistics)
        return EndpointStatistics(
            transport=self.transport, fallback_reason=self._fallback_reason, **self._counters()
        )

    async def ready(self) -> None:
        """Wait until the handshake is over. Only an endpoint from `Worker.endpoint` needs this.

        Raises:
            TimeoutError: No worker had finished the handshake by the deadline.
            AuthenticationError: One side refused the other's token or certificate.
            ProtocolError: What listens there does not speak this version of the protocol.
            NotSupportedError: No transport with the demanded features reaches the peer.
            EndpointClosedError: The endpoint was ended here first.

        Cancellation:
            Only the wait ends. The handshake goes on.
        """
        self._engine.check_loop()
        await self._settled.wait()
        if not self._established:
            assert self._receive_error is not None
            raise copy.copy(self._receive_error)

    async def wait_closed(self) -> None:
        """Wait until either side has ended the connection and it is gone.

        It returns normally however the connection ended. Messages may still be unread then.

        Raises:
            StateError: The worker belongs to another loop or process.

        Cancellation:
            Only the wait ends. The endpoint is not affected.
        """
        self._engine.check_loop()
        await self._destroyed.wait()

    async def close(self) -> None:
        """Let every send finish, and then end the connection.

        This side's receives fail, and its unread messages are dropped. The peer reads everything
        that was sent, and then gets `EndpointClosedError`. It is no error if the peer has gone
        already, or to close twice.

        Raises:
            TimeoutError: Sends remained after `close_timeout`, so the endpoint was aborted.
            StateError: The worker belongs to another loop or process.

        Cancellation:
            Only the wait ends. The closing goes on.
        """
        self._engine.check_loop()
        self._start_closing(self._worker._options.close_timeout)
        await self._finish_closing()

    def discard(self, on_purge: Callable[[Request[None]], object] | None = None) -> Request[None]:
        """Close without the sends whose payload has not started to leave.

        Those sends fail at once with `DiscardedError`. The peer reads the rest, and then gets
        `EndpointClosedError`. This side's receives fail, and its unread messages are dropped.

        Args:
            on_purge: Called with the request of each dropped send, before `discard` returns. An
                exception from it is logged.

        Returns:
            A request that is done when the connection is gone.

        Raises:
            TypeError: `on_purge` is not callable.

        Cancellation:
            Only the wait ends. The discard goes on.
        """
        if not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.discard, (on_purge,))
        if on_purge is not None and not callable(on_purge):
            raise TypeError(f"on_purge must be callable, not {type(on_purge).__name__}")
        purged = self._start_discarding()
        if on_purge is not None:
            for request in purged:
                try:
                    on_purge(request)
                except Exception:
                    log.exception("on_purge raised")
        return self._engine.run(self.wait_closed(), "discard")

    def abort(self) -> None:
        """End the connection at once.

        Every operation on it fails, and its unread messages are dropped. The peer reads what had
        arrived whole, and then gets `PeerFailedError`. It is safe to call this from a finalizer.
        """
        # The garbage collector gets here when it collects a task that is inside `async with`.
        if is_in_interrupting_finalizer():
            self._engine.call_from_finalizer(self.abort)
        elif self._engine.is_on_thread():
            self._abort()
        else:
            self._engine.call_on_thread(self.abort)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            await self.close()
        elif not self._engine.forked:
            self.abort()

    # Becoming ready.

    def _run_handshake(
        self,
        steps: Coroutine[Any, Any, None],
        timeout: float | None,
        on_timeout: Callable[[], BaseException],
    ) -> None:
        async def guarded() -> None:
            try:
                await steps
            except Exception as error:
                self._link.fail(error.with_traceback(None))

        self._handshake = self._engine.run(guarded(), "handshake", timeout, on_timeout)
        self._handshake.release()

    def _stop_handshake(self) -> Link | None:
        """Cancel the handshake, and return the link that it had chosen, if any."""
        handshake, self._handshake = self._handshake, None
        if handshake is not None:
            handshake.cancel()
        chosen, auxiliary = self._wireup.unwrap()
        if auxiliary is not None:
            self._discards.add(auxiliary).start()
        return chosen

    def _first_credit(self) -> tuple[int, int, int]:
        """Grant the peer its first credit, or none if this side connects only to finish sending."""
        return (0, 0, 0) if self._closed_here else self._open_window()

    def _establish(self, link: Link, credit: tuple[int, int, int]) -> None:
        self._handshake = self._wireup.chosen = None
        self._stop_handshake()
        if "messages" not in self.peer.capabilities:
            self._unsupported = f'{self._peer_name} lacks the capability "messages"'
            self._purge(NotSupportedError(self._unsupported))
        self._established = True
        self._settled.set()
        self._accept_credit(*credit)
        self._take_over_from_wireup(link)
        log.debug("connected to %s over %s", self._peer_name, link.transport)

    def _take_over_from_wireup(self, link: Link) -> None:
        self._attach(link)
        self._wireup.destroy()

    # Ending.

    def _closed_error(self, how: str = "closed") -> EndpointClosedError:
        return EndpointClosedError(f"the endpoint to {self._peer_name} was {how} here")

    @critical
    def _abort(self) -> None:
        self._stop_receiving(self._closed_error("aborted"), tell_peer=False)
        self._tear_down(flush=False)

    @critical
    def _start_discarding(self) -> list[Request[None]]:
        self._is_discarded = True
        purged = self._purge(
            DiscardedError(f"the endpoint to {self._peer_name} was discarded before this was sent")
        )
        self._stop_receiving(self._closed_error(), tell_peer=True)
        self._tear_down(flush=True)
        return purged

    def _start_closing(self, timeout: float | None) -> None:
        if self._destroyed.is_set():
            self._stop_receiving(self._closed_error(), tell_peer=False)
        else:
            self._engine.run(self._close_in_order(timeout), "close", timeout).release()

    async def _close_in_order(self, timeout: float | None) -> None:
        try:
            try:
                if self._remote_memory is not None:
                    self._refuse_operations(self._closed_error())
                    await self._remote_memory.under_way.none_left()
            finally:
                self._stop_receiving(self._closed_error(), tell_peer=True)
            await self._sends_left()
            self._tear_down(flush=True)
            await self._destroyed.wait()
        except TimeoutError:
            remaining, link = self._queued_sends + self._memory_backlog, self._link
            if remaining or not (link.broken or link.holds_nothing()):
                what = f"{remaining} sends" if remaining else "what was sent last"
                self._close_error = TimeoutError(
                    f"{self._peer_name} had not taken {what} after {timeout:g} s, so the "
                    "endpoint was aborted; raise close_timeout, or use discard() to drop them"
                )
            self._tear_down(flush=False)

    async def _finish_closing(self) -> None:
        await self._destroyed.wait()
        error, self._close_error = self._close_error, None
        if error is not None:
            raise error

    def _tear_down(self, flush: bool) -> None:
        """Hand the link to a discard. Without `flush`, also cut short one that has begun."""
        if self._discard is None:
            chosen = self._stop_handshake()
            if chosen is not None:
                self._take_over_from_wireup(chosen)
            self._settled.set()
            self._discard = self._discards.add(
                self._link, self._fail_operations, self._on_destroyed
            )
            if flush and self._link is not self._wireup:
                self._say_goodbye()
                self._discard.start()
                return
            flush = False
        if not flush:
            self._fail_operations()
            self._discard.stop_waiting()

    def _fail_operations(self) -> None:
        self._fail_everything(self._receive_error or self._closed_error())

    def _on_destroyed(self) -> None:
        if self._remote_memory is not None:
            self._remote_memory.release()
        self._destroyed.set()
        self._on_finished()

    # The engine calls the methods below by name.

    def _reach(self, capability: str) -> RemoteMemory:
        """Return what runs the remote memory operations that cannot finish inside their call."""
        if self._remote_memory is None:
            self._remote_memory = RemoteMemory(
                self,
                self._worker._options.capabilities,
                self.ready,
                lambda: self.peer if self._established else None,
            )
        self._remote_memory.check(capability)
        return self._remote_memory

    def _explain(self, cause: BaseException) -> BaseException:
        """Return the error that operations get when the link fails with `cause`."""
        name, rank = self._peer_name, self._job_rank
        if isinstance(cause, MemoryError):
            return MemoryError(f"no memory for a message from {name}, so its endpoint was aborted")
        if isinstance(cause, AiocommError) or not isinstance(cause, OSError):
            return cause
        if cause.errno in OUT_OF_RESOURCES:
            return OSError(cause.errno, f"cannot talk to {name}: {cause.strerror} in this process")
        if isinstance(cause, TimeoutError) and cause.errno is None:
            return cause
        reason = cause.strerror or str(cause)
        if cause.errno in _SILENT_HOST_ERRORS:
            reason = f"its host did not answer within peer_timeout ({reason})"
        return peer_failure(name, reason, rank)

    def _on_end(self: Self, error: BaseException) -> None:
        """Tear down a connection whose peer has closed or died, or whose link has failed."""
        expected = isinstance(error, EndpointClosedError) or self._closed_here
        log.log(logging.DEBUG if expected else logging.INFO, "%s", error)
        self._tear_down(flush=False)
        if self._on_peer_gone is not None and not self._closed_here:
            self._on_peer_gone(self, error)

    def _on_finished(self: Self) -> None:
        """Leave the worker, if the link is gone and no message is left to read."""
        if self._destroyed.is_set() and self._unread_messages == 0:
            self._forget(self)
