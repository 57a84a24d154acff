"""The thread that runs an executor's supervisor, and the way in for other threads' calls."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable

from aiocomm._fast import critical
from aiocomm._system.cpython.running_loop import running_loop_or_none
from aiocomm.core.background import BackgroundLoop
from aiocomm.pools.futures import FutureCall
from aiocomm.pools.supervisor import Supervisor, gave_up

log = logging.getLogger("aiocomm.pool")

# Past this many bytes of copied arguments, `submit` lets the processes catch up.
MOST_HELD_BYTES = 256 << 20
_PATIENCE_SECONDS = 1.0


class ExecutorThread:
    """It ends once it has been told to finish and every call has ended."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.pid = os.getpid()
        self.unfinished: dict[FutureCall, None] = {}
        self._arrivals: collections.deque[FutureCall] = collections.deque()
        self._is_woken = False
        self._to_deliver: list[FutureCall] = []
        self._held_bytes = 0
        self._has_shrunk = threading.Condition()
        self._finishing = asyncio.Event()
        self._background = BackgroundLoop(self._main, "aiocomm executor")
        self._loop = self._background.loop
        self.outcome = self._background.outcome

    # Any thread may call these.

    def start(self) -> None:
        self._background.start()

    def submit(self, call: FutureCall) -> None:
        if call.held_bytes:
            with self._has_shrunk:
                self._held_bytes += call.held_bytes
        try:
            self.unfinished[call] = None
            self._arrivals.append(call)
            if not self._is_woken:
                self._is_woken = True
                self._loop.call_soon_threadsafe(self._take_arrivals)
        except BaseException:  # Ctrl-C may have come before the loop was woken.
            self._post(self._take_arrivals)
            raise

    def wait_for_room(self) -> None:
        """Wait while too much is held, but only while calls keep ending, and never on a loop."""
        if self._held_bytes > MOST_HELD_BYTES and running_loop_or_none() is None:
            with self._has_shrunk:
                while self._held_bytes > MOST_HELD_BYTES:
                    if not self._has_shrunk.wait(_PATIENCE_SECONDS):
                        return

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
        self.unfinished.pop(call, None)
        if call.held_bytes:
            with self._has_shrunk:
                self._held_bytes -= call.held_bytes
                call.held_bytes = 0
                self._has_shrunk.notify_all()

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
