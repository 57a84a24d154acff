"""Writes the job's checkpoints off the loop, one at a time, and tells when a change is durable."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from aiocomm.checkpoints.errors import CheckpointError
from aiocomm.federated.checkpoint import Checkpoint, Store
from aiocomm.federated.log import log
from aiocomm.federated.rounds import Rounds


class Saver:
    """Changes that happen during one write all go into the next one.

    A thread cannot be cancelled, so neither is any task here. Callers only wait for them.
    """

    def __init__(
        self, store: Store, rounds: Rounds, take_checkpoint: Callable[[], Awaitable[Checkpoint]]
    ) -> None:
        self._store = store
        self._rounds = rounds
        self._take_checkpoint = take_checkpoint
        self._saved_revision = rounds.revision
        self._opening: asyncio.Future[Checkpoint | None] | None = None
        self._writing: asyncio.Task[str | None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> Checkpoint | None:
        self._opening = asyncio.get_running_loop().run_in_executor(None, self._store.open)
        return await asyncio.shield(self._opening)

    def save_soon(self) -> None:
        if self._saved_revision < self._rounds.revision and self._closing is None:
            self._start_writing()

    async def wait_until_saved(self) -> None:
        """Return once all changes so far are on disk, or raise `CheckpointError`."""
        wanted = self._rounds.revision
        while self._saved_revision < wanted:
            if self._closing is not None:
                raise CheckpointError("the federated server was stopped")
            if failure := await asyncio.shield(self._start_writing()):
                raise CheckpointError(f"the server could not save the job: {failure}; call again")

    async def close(self) -> None:
        """Save what is left, and free the directory. That goes on even if this is cancelled."""
        self._closing = self._closing or asyncio.create_task(self._finish())
        await asyncio.shield(self._closing)

    def _start_writing(self) -> asyncio.Task[str | None]:
        self._writing = self._writing or asyncio.create_task(self._write())
        return self._writing

    async def _write(self) -> str | None:
        """Write one checkpoint. Return why that failed, if it did."""
        revision = self._rounds.revision
        try:
            await asyncio.to_thread(self._store.save, await self._take_checkpoint())
        except (OSError, MemoryError) as error:
            log.error("could not save the job: %s", error)
            return str(error) or type(error).__name__
        finally:
            self._writing = None
        self._saved_revision = revision
        self.save_soon()
        return None

    async def _finish(self) -> None:
        try:
            under_way = [each for each in (self._opening, self._writing) if each is not None]
            await asyncio.gather(*under_way, return_exceptions=True)
            if self._saved_revision < self._rounds.revision:
                await self._write()
        finally:
            self._store.close()
