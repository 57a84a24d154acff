"""Waiting for a condition in an inline task, which cannot use `asyncio.timeout`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from aiocomm._system.cpython.loop_closing import Event


class Changes:
    """Whoever changes the state calls `notify`. Any number of tasks may wait."""

    def __init__(self) -> None:
        self._changed = Event()

    def notify(self) -> None:
        self._changed.set()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Wait until `condition` holds or the time is up, and return whether it holds."""
        loop = asyncio.get_running_loop()
        is_late = False

        def expire() -> None:
            nonlocal is_late
            is_late = True
            self.notify()

        timer = None if seconds is None else loop.call_later(seconds, expire)
        try:
            while not (holds := bool(condition())) and not is_late:
                self._changed.clear()
                await self._changed.wait()
            return holds
        finally:
            if timer is not None:
                timer.cancel()
