"""An event loop on a thread of its own, whose engine a calling thread can borrow.

Handing a small collective to another thread and back takes ten times as long as running it. So
whoever holds the *turn* runs the engine: the caller during a call, and the loop's thread otherwise.
"""

from __future__ import annotations

import asyncio
import selectors
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aiocomm._fast import Engine

_T = TypeVar("_T")
_NAP_SECONDS = 0.002
_Events = list[tuple[selectors.SelectorKey, int]]


class _Selector(selectors.DefaultSelector):
    """Lets its owner decide what happens where the loop would wait."""

    def __init__(self, wait: Callable[[float | None], _Events]) -> None:
        super().__init__()
        self._wait = wait
        self.poll = super().select

    def select(self, timeout: float | None = None) -> _Events:
        return self._wait(timeout)


class SharedLoop:
    """`with shared:` takes the turn.

    While callers keep coming, the loop runs once after each nap, so as not to compete with them.
    `on_turn` is called each time, before the loop's callbacks.
    """

    def __init__(self, engine: Engine, on_turn: Callable[[], object]) -> None:
        self._selector = _Selector(self._wait)
        self.loop = asyncio.SelectorEventLoop(self._selector)
        self._engine = engine
        self._on_turn = on_turn
        self._turn = threading.Lock()
        self._hurried = threading.Event()
        self._last_visit = 0.0
        self._is_asleep = False
        self._callers_loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="aiocomm torch", daemon=True)
        self._thread.start()

    def __enter__(self) -> None:
        self._engine.check_usable()  # before the lock, which a forked child may find taken for good
        self._last_visit = time.monotonic()
        self._turn.acquire()
        self._engine.move_to_this_thread()
        self._callers_loop = asyncio._get_running_loop()
        asyncio._set_running_loop(self.loop)

    def __exit__(self, *exception: object) -> None:
        asyncio._set_running_loop(self._callers_loop)
        self._last_visit = time.monotonic()
        must_wake, self._is_asleep = self._is_asleep, False
        self._turn.release()
        if must_wake:  # it does not know of the callbacks and timers that were added
            self.loop.call_soon_threadsafe(int)

    def hurry(self) -> None:
        """Have the loop run without napping, because someone is waiting for it."""
        self._last_visit = 0.0
        self._hurried.set()

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        self.hurry()
        try:
            return future.result()
        finally:
            future.cancel()

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.hurry()
        self._thread.join()

    def _wait(self, timeout: float | None) -> _Events:
        self._is_asleep = timeout != 0
        self._turn.release()
        if timeout != 0:
            self._selector.poll(timeout)  # a caller may outdate the answer, so ask again below
        self._is_asleep = False
        self._hurried.clear()
        if time.monotonic() - self._last_visit < _NAP_SECONDS:
            self._hurried.wait(_NAP_SECONDS)
        self._turn.acquire()
        if self._engine.loop is not None:
            self._engine.move_to_this_thread()
        self._on_turn()
        return self._selector.poll(0)

    def _serve(self) -> None:
        with self._turn, asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.get_loop().run_forever()
