"""An event loop on a background thread, for callers that have no loop or must not block theirs."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import uvloop

from aiocomm.errors import StateError

_T = TypeVar("_T")
_R = TypeVar("_R")


class BackgroundLoop(Generic[_T]):
    """Runs `main()` on a thread of its own, as `asyncio.run` would.

    When `main` ends, the remaining tasks are cancelled, the loop is closed and the thread ends.
    The thread is a daemon, so it never delays the interpreter's exit, and `atexit` handlers can
    still use it. A forked child has no such thread: there, waiting for it raises `StateError`, and
    stopping it does nothing.

    Args:
        main: The coroutine function to run.
        name: The thread's name.
        loop: The loop to run it on, which this object will close. The default is a new uvloop.

    Attributes:
        outcome: What `main` returned or raised. It is set, and its callbacks run, on the
            background thread after the loop has been closed.
    """

    def __init__(
        self,
        main: Callable[[], Coroutine[Any, Any, _T]],
        name: str,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.loop: asyncio.AbstractEventLoop = loop or uvloop.new_event_loop()
        self.outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
        self.outcome.set_running_or_notify_cancel()  # so that only this thread can complete it
        self.was_cancelled = False
        self._main = main
        self._task: asyncio.Task[Any] | None = None
        self._ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run_thread, name=name, daemon=True)

    def start(self) -> None:
        """Start the thread, and return without waiting for `main`."""
        try:
            self._thread.start()
        except RuntimeError:  # the system refused another thread
            self.loop.close()
            raise
        except BaseException:  # Ctrl-C, while the thread was starting
            self.cancel()
            raise

    def set_ready(self) -> None:
        """Let `wait_until_ready` return. `main` calls this once, when it has set itself up."""
        self._ready.set_result(None)

    def wait_until_ready(self) -> None:
        """Block until `main` calls `set_ready` or ends, and raise its error if it failed first.

        If this is interrupted, `main` is cancelled. Once it has returned, the thread is past its
        start-up imports and their locks, so the caller may fork.
        """
        self._check_process()
        try:
            self._wait_for(self._ready)
        except BaseException:
            self.cancel()
            raise
        if not self._ready.done():
            self._thread.join()
            self.outcome.result()

    def run(self, coroutine: Coroutine[Any, Any, _R]) -> _R:
        """Run `coroutine` beside `main`, and block until its result. Ctrl-C cancels it.

        Raises:
            StateError: The loop has ended, or this is a forked child.
        """
        try:
            self._check_process()
            future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        except RuntimeError as error:
            coroutine.close()
            raise StateError(f"the thread {self._thread.name!r} is not running: {error}") from None
        try:
            self.hurry()
            self._wait_for(future)
            if not future.done():
                coroutine.close()
                raise StateError(f"the thread {self._thread.name!r} ended during the call")
            return future.result()
        finally:
            future.cancel()

    def cancel(self) -> None:
        """Cancel `main` without waiting for it. A second call does not disturb its clean-up."""
        if self._pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # the loop is closed, so main has ended
                self.loop.call_soon_threadsafe(self._cancel_main)
            self.hurry()

    def stop(self) -> None:
        """Cancel `main`, and block until the thread has ended."""
        self.cancel()
        self.join()

    def join(self) -> None:
        """Block until the thread has ended."""
        if self._pid == os.getpid():
            self._thread.join()

    def hurry(self) -> None:
        """Called when another thread waits for the loop. A subclass that delays it must stop."""

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise StateError("this loop belongs to the parent process; make a new one after fork")

    def _wait_for(self, future: concurrent.futures.Future[Any]) -> None:
        """Block until `future` is done or the loop has ended, when nothing could complete it."""
        concurrent.futures.wait([future, self.outcome], return_when="FIRST_COMPLETED")

    # The rest runs on the background thread.

    def _run_thread(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                result = runner.run(self._run_main())
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(result)

    async def _run_main(self) -> _T:
        if self.was_cancelled:
            raise asyncio.CancelledError
        self._task = asyncio.current_task()
        return await self._main()

    def _cancel_main(self) -> None:
        if self._task is not None and not self.was_cancelled:
            self._task.cancel()
        self.was_cancelled = True
