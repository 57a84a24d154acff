"""A `concurrent.futures.Future` that takes a third of the time to make, complete and read.

The standard one spends it on a `threading.Condition`, which is written in Python and is made of
eight objects. This one's is a subclass of the compiled lock.
"""

from __future__ import annotations

import _thread
import collections
import concurrent.futures
import threading
from typing import Any

_PENDING = concurrent.futures.Future()._state


class _Condition(_thread.RLock):  # type: ignore[misc]
    _waiters: Any = None

    notify: Any = threading.Condition.notify

    def wait(self, timeout: float | None = None) -> bool:
        if self._waiters is None:
            self._waiters = collections.deque()
        return threading.Condition.wait(self, timeout)  # type: ignore[arg-type]

    def notify_all(self) -> None:
        if self._waiters:
            self.notify(len(self._waiters))


class LightFuture(concurrent.futures.Future[Any]):
    def __init__(self) -> None:
        self._condition = _Condition()  # type: ignore[assignment]
        self._state = _PENDING
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[Any] = []
