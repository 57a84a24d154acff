"""Runs the operations on a shard one at a time, and the long ones off the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")

# Adam takes a few milliseconds for this much. For less, a trip to the thread is not worth its cost.
MAX_BYTES_ON_LOOP = 4 << 20


class SerialExecutor:
    """Runs functions on a thread in the order of their submission. None can be withdrawn."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "aiocomm-paramserver")
        self._last: Future[Any] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether all its work is done, so that the loop may do the next itself."""
        return self._last is None or self._last.done()

    def start(self, work: Callable[..., _T], *args: object) -> Future[_T]:
        result = self._thread.submit(work, *args)
        # Remember an empty job, because remembering `result` would keep its memory alive.
        self._last = self._thread.submit(lambda: None)
        return result

    def submit(self, work: Callable[..., _T], *args: object) -> asyncio.Future[_T]:
        """Like `start`, for the loop. The work is done even if the future is cancelled."""
        return asyncio.shield(asyncio.wrap_future(self.start(work, *args)))

    async def complete(self, work: Callable[..., _T], *args: object) -> _T:
        """Do `work`. A cancellation waits for it, so that its memory stays the caller's charge."""
        job = asyncio.wrap_future(self.start(work, *args))
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            await asyncio.wait([job])
            job.exception()  # Nobody is left to hear of it.
            raise

    async def close(self) -> None:
        try:
            await self.submit(lambda: None)
        finally:
            self._thread.shutdown(wait=False)
