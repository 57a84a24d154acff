"""The thread that runs an executor's supervisor, and the way in for other threads' calls."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import logging
import os
from collections.abc import Callable

from aiocomm._fast import critical
from aiocomm._system.cpython.running_loop import running_loop_or_none
from aiocomm.core.background import BackgroundLoop
from aiocomm.pools.futures import FutureCall
from aiocomm.pools.held_copies import HeldCopies
from aiocomm.pools.supervisor import Supervisor, gave_up
from aiocomm.pools.values.forms import SMALL_BYTES

log = logging.getLogger("aiocomm.pool")


class ExecutorThread:
    """It ends once it has been told to finish and every call has ended."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.pid = os.getpid()
        self.unfinished: dict[FutureCall, None] = {}
        self._arrivals: collections.deque[FutureCall] = collections.deque()
        self._is_woken = False
        self._to_deliver: list[FutureCall] = []
        self.copies = HeldCopies()
        self._finishing = asyncio.Event()
        self._background = BackgroundLoop(self._main, "aiocomm executor")
        self._loop = self._background.loop
        self.outcome = self._background.outcome

    # Any thread may call these.

    def start(self) -> None:
        self._background.start()

    def submit(self, call: FutureCall) -> None:
        if call.nbytes >= SMALL_BYTES:
            self.copies.add(call.packed)
        try:
            self.unfinished[call] = None
            self._arrivals.append(call)
            if not self._is_woken:
                self._is_woken = True
                self._loop.call_soon_threadsafe(self._take_arrivals)
        except BaseException:  # Ctrl-C may have come before the loop was woken.
            self._post(self._take_arrivals)
            raise

    def cancel_after(self, count: int) -> None:
        """Cancel the calls that have not started, apart from the oldest `count` of all."""
        calls = [call for call in list(self.unfinished) if call.is_wanted][count:]
        # All are withdrawn before any callback runs, which would give the next one time to start.
        for call in [call for call in reversed(calls) if call.cancel()]:
            call.future.cancel()

    def note_cancelled(self, call: FutureCall) -> None:
        self._release(call)
        self._post(self._forget, call)

    def finish(self) -> None:
        self._post(self._finishing.set)

    def kill(self) -> None:
        if self.pid == os.getpid():
            self.supervisor.kill()
            self._background.cancel()

    def join(self) -> None:
        """Wait for the thread, unless this is it. An interruption kills the processes."""
        if self.pid == os.getpid() and running_loop_or_none() is not self._loop:
            try:
                self._background.join()
            except BaseException:
                self.kill()
                self._background.join()
                raise

    def _post(self, callback: Callable[..., object], *arguments: object) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # The loop is closed, so nothing is left to do.
                self._loop.call_soon_threadsafe(callback, *arguments)

    def _release(self, call: FutureCall) -> None:
        if self.unfinished.pop(call, False) is None and call.nbytes >= SMALL_BYTES:
            self.copies.remove(call.packed)

    # The rest runs on the thread itself.

    async def _main(self) -> None:
        supervisor = self.supervisor
        try:
            try:
                await supervisor.start()
            except BaseException as error:
                if isinstance(error, asyncio.CancelledError) and self._background.was_cancelled:
                    raise
                supervisor.stop(functools.partial(gave_up, error))
                await supervisor.abort()
            await self._finishing.wait()
            self._take_arrivals()
            await supervisor.drain(None)
            await supervisor.close()
        finally:
            await supervisor.abort()
            self._take_arrivals()
            self._deliver()

    def _take_arrivals(self) -> None:
        self._is_woken = False
        calls = [self._arrivals.popleft() for _ in range(len(self._arrivals))]
        if (make_refusal := self.supervisor.make_refusal) is None:
            self.supervisor.balancer.submit_many(calls)
        else:
            for call in calls:
                call.fail(make_refusal())

    @critical
    def _forget(self, call: FutureCall) -> None:
        call.abandon()
        self.supervisor.balancer.note_end()

    def deliver_soon(self, call: FutureCall) -> None:
        if not self._to_deliver:
            self._loop.call_soon(self._deliver)
        self._to_deliver.append(call)

    def _deliver(self) -> None:
        calls, self._to_deliver = self._to_deliver, []
        for call in calls:
            self._release(call)
            try:
                call.deliver()
            except BaseException:  # A future lets `SystemExit` through, which would end the loop.
                log.exception("a callback of a future raised")
