"""Writes a server's checkpoints, one at a time, while its shard goes on changing."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any

from aiocomm.checkpoints.directory import CheckpointDirectory
from aiocomm.paramserver import checkpoint
from aiocomm.paramserver.serial import SerialExecutor
from aiocomm.paramserver.shard import Shard
from aiocomm.paramserver.snapshot import Snapshot

log = logging.getLogger("aiocomm.paramserver")


class Saver:
    """`compute` is the executor that runs the shard's updates."""

    def __init__(self, directory: CheckpointDirectory, compute: SerialExecutor) -> None:
        self._directory = directory
        self._compute = compute
        self._disk = SerialExecutor()
        self._saving = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_save: asyncio.Task[None] | None = None
        self._changes_saved = 0

    async def open(self) -> Shard | None:
        return await self._disk.submit(self._directory.open, checkpoint.read)

    async def close(self) -> None:
        self._disk.start(self._directory.close)
        await self._disk.close()

    def has_saved(self, shard: Shard) -> bool:
        return shard.changes == self._changes_saved

    async def wait(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    def detach(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in a task that outlives a cancelled call, since its thread cannot stop."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception() is not None:
                log.error("a checkpoint failed, and the last one is kept: %r", task.exception())

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_done)
        return task

    async def save(self, shard: Shard) -> None:
        """Wait for a checkpoint of a moment that is still to come. All who ask by then share it."""
        if self._next_save is None or self._next_save.done():
            self._next_save = self.detach(self.write(shard))
        await asyncio.shield(self._next_save)

    async def write(self, shard: Shard, commits: bool = False) -> None:
        async with self._saving:
            if self._next_save is asyncio.current_task():
                self._next_save = None
            # Both jobs are queued at once, so that no cancellation can leave a snapshot open.
            taken = self._compute.start(Snapshot, shard)
            self._changes_saved = await self._disk.complete(self._save, taken, commits)

    def _save(self, taken: Future[Snapshot], commits: bool) -> int:
        snapshot = taken.result()
        try:
            snapshot.shard.committed |= commits
            self._directory.save(partial(checkpoint.write, snapshot))
        finally:
            snapshot.close()
        return snapshot.shard.changes
