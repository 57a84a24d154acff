"""The tasks that a worker starts: for handlers, subscriptions, and iterables that it reads."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

_T = TypeVar("_T")


class HandlerTasks:
    """Keeps track of one kind of task, so that closing the worker can wait for them."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def run(self, work: Awaitable[_T], context: Context | None = None) -> asyncio.Task[_T]:
        """Start a task for `work`."""
        coroutine = work if isinstance(work, Coroutine) else _awaited(work)
        task = asyncio.create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def wait(self, timeout: float | None) -> None:
        """Wait until the tasks have ended, or for `timeout` seconds."""
        if others := self.others():
            await asyncio.wait(others, timeout=timeout)

    def cancel(self) -> set[asyncio.Task[Any]]:
        """Cancel every handler but the calling one, and return the tasks that were cancelled."""
        return {task for task in self.others() if task.cancel()}

    def includes_current_task(self) -> bool:
        return asyncio.current_task() in self._tasks

    def others(self) -> set[asyncio.Task[Any]]:
        # A handler may be the one that closes the worker, and must not wait for itself.
        return {task for task in self._tasks if task is not asyncio.current_task()}


async def _awaited(work: Awaitable[_T]) -> _T:
    return await work
