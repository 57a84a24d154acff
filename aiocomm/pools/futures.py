"""The calls of an `Executor`, whose outcomes go to a `concurrent.futures.Future`."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, Protocol

from aiocomm._system.cpython.light_future import LightFuture
from aiocomm.errors import AiocommError, PeerFailedError
from aiocomm.pools.calls import PendingCall
from aiocomm.pools.values.forms import CallParts, Packed
from aiocomm.pools.values.results import unpack


class Owner(Protocol):
    def note_cancelled(self, call: FutureCall) -> None: ...
    def deliver_soon(self, call: FutureCall) -> None: ...


class CallFuture(LightFuture):
    """It can be cancelled until the very moment when a process starts its call."""

    call: FutureCall | None = None

    def running(self) -> bool:
        return (call := self.call) is not None and call.has_started() and not self.done()

    def cancel(self) -> bool:
        call = self.call
        if call is not None and not call.cancel():
            return False
        if not super().cancel():
            return False
        if call is not None and vars(self).pop("call", None) is not None:
            self.set_running_or_notify_cancel()  # Only now does `wait` count it as done.
            call.owner.note_cancelled(call)
        return True


class FutureCall(PendingCall):
    __slots__ = ("_outcome", "future", "owner")

    def __init__(self, parts: CallParts, owner: Owner) -> None:
        super().__init__(parts)
        self.owner = owner
        self.future = CallFuture()
        self.future.call = self

    def on_result(self, packed: Packed) -> None:
        self._outcome: Packed | BaseException = packed
        self.owner.deliver_soon(self)

    def on_error(self, error: BaseException) -> None:
        self._outcome = error
        self.owner.deliver_soon(self)

    def on_loss(self, error: BaseException) -> None:
        self.on_error(as_broken(error) if isinstance(error, ConnectionError) else error)

    def deliver(self) -> None:
        """Unpickle the result and run the future's callbacks, outside any critical section."""
        future, outcome = self.future, self._outcome
        self.packed = self._outcome = b"", ()
        settle: Callable[[Any], None] = future.set_exception
        if not isinstance(outcome, BaseException):
            try:
                outcome, settle = unpack(outcome), future.set_result
            except BaseException as error:
                outcome = error
        try:
            settle(outcome)
        except concurrent.futures.InvalidStateError:
            return  # It failed before it had started, and has been cancelled since.
        future.call = None


def as_broken(error: BaseException) -> AiocommError:
    """Restate a loss, so that programs written for the standard executor catch it."""
    broken = _broken_class()(str(error))
    broken.__cause__ = error.__cause__
    return broken


@functools.cache
def _broken_class() -> type[PeerFailedError]:
    # This is imported late, since it loads most of `multiprocessing`.
    from concurrent.futures.process import BrokenProcessPool

    class ProcessFailedError(PeerFailedError, BrokenProcessPool):
        """A process of an executor died or could not start."""

        __qualname__ = "ProcessFailedError"

        def __reduce__(self) -> tuple[Any, ...]:
            return as_broken, (PeerFailedError(str(self)),)

    return ProcessFailedError
