"""Runs the operations on a shard one at a time, and the long ones off the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")

# A few milliseconds of Adam. Below this, the trip to a thread is a large part of the time.
MAX_BYTES_ON_LOOP = 4 << 20


class Turns:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "aiocomm-paramserver")
        self._last: Future[Any] | None = None

    def take(self, nbytes: int, work: Callable[..., _T], *args: object) -> _T | asyncio.Future[_T]:
        """Do `work` now if it is short and no other is under way, or else `queue` it."""
        if nbytes <= MAX_BYTES_ON_LOOP and (self._last is None or self._last.done()):
            return work(*args)
        return self.queue(work, *args)

    def queue(self, work: Callable[..., _T], *args: object) -> asyncio.Future[_T]:
        """Do `work` after all earlier work, even if the future is cancelled."""
        result = self._thread.submit(work, *args)
        self._last = self._thread.submit(lambda: None)  # `result` would keep its memory alive
        return asyncio.shield(asyncio.wrap_future(result))

    async def close(self) -> None:
        try:
            await self.queue(lambda: None)
        finally:
            self._thread.shutdown(wait=False)
