"""The calls that a server answers. docs/internals/services.md describes how they fit together."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from aiocomm.checkpoints.directory import CheckpointDirectory
from aiocomm.core.caller import caller
from aiocomm.core.worker import Endpoint
from aiocomm.errors import MismatchError, StateError
from aiocomm.paramserver import checkpoint
from aiocomm.paramserver.errors import UninitializedError
from aiocomm.paramserver.optimizers import build_optimizer
from aiocomm.paramserver.serial import SerialExecutor
from aiocomm.paramserver.shard import Array, Part, Selection, Shard, ShardId, Update

log = logging.getLogger("aiocomm.paramserver")

# Every call's name starts with this. The number is the protocol's version.
PREFIX = "paramserver.1."
SAME_LIST = "every client must list the same servers, in the same order"


class Service:
    """A server's shard and its checkpoints, with one method for each call."""

    def __init__(self, directory: CheckpointDirectory | None) -> None:
        self._directory = directory
        self._compute = SerialExecutor()
        self._disk = SerialExecutor()
        self._shard: Shard | None = None
        self._initializer: Endpoint | None = None
        self._is_sealed = False
        self._sealing: asyncio.Task[None] | None = None
        # This is set for good once the job is committed, or the server is stopping.
        self._wake = asyncio.Event()
        self._saving = asyncio.Lock()
        self._saves: set[asyncio.Task[None]] = set()
        self._snapshots_begun = 0
        self._last_snapshot_saved = 0
        self._changes_saved = 0

    def handlers(self) -> dict[str, Callable[..., object]]:
        names = ("join", "wait", "claim", "add", "seal", "push", "pull", "save")
        return {PREFIX + name: getattr(self, name) for name in names}

    async def open(self) -> None:
        if self._directory is not None:
            self._shard = await self._disk.submit(self._directory.open, checkpoint.read)
        if self._shard is not None:
            self._is_sealed = True
            if self._shard.committed:
                self._wake.set()

    def dismiss_waiters(self) -> None:
        """End the calls that wait for initialization. Their clients retry after the restart."""
        self._wake.set()

    async def close(self) -> None:
        try:
            if self._saves:
                await asyncio.wait(self._saves)
            await self._compute.submit(lambda: None)
            await self.save_changes()
        finally:
            released = self._disk.submit(self._directory.close) if self._directory else None
            await asyncio.gather(self._compute.close(), self._disk.close())
            if released is not None:
                await released

    # Initializing.

    def join(self, shard_id: tuple[int, int], job: str | None) -> dict[str, Any] | None:
        """Check a client's list of servers, and describe the parameters if the job is committed.

        A client passes `job` if it knows that job to be committed, which commits it here too.
        """
        shard = self._shard
        self._check_shard_id(ShardId(*shard_id))
        if job is not None:
            if shard is None or not self._is_sealed:
                raise MismatchError(
                    "it holds none of this job's parameters: it is the wrong server, or it was "
                    "restarted without its checkpoints"
                )
            if shard.job != job:
                raise MismatchError(f"it holds another job's parameters; {SAME_LIST}")
            self._commit(shard)
        if shard is None or not shard.committed:
            return None
        parts = {
            name: (part.values.dtype.name, part.shape, part.first_row, part.values.shape)
            for name, part in shard.parts.items()
        }
        return {"job": shard.job, "parts": parts}

    async def wait(self) -> None:
        """Return once the job is committed. A cancelled reply says that the server is stopping."""
        await self._wake.wait()
        if not self._is_committed():
            raise asyncio.CancelledError

    async def claim(self, shard_id: tuple[int, int], job: str) -> bool:
        """Let the caller initialize once no other trainer does. Return False if one succeeds."""
        while True:
            self._check_shard_id(ShardId(*shard_id))
            if self._wake.is_set():
                await self.wait()
                return False
            if self._sealing is not None and not self._sealing.done():
                await asyncio.wait([self._sealing])  # Sealing goes on after its caller has died.
            elif self._initializer is not None and not self._initializer.closed:
                await _first_of(self._initializer.wait_closed(), self._wake.wait())
            else:
                self._initializer, self._is_sealed = caller(), False
                self._shard = Shard(job, ShardId(*shard_id))
                return True

    async def add(
        self,
        name: str,
        shape: tuple[int, ...],
        first_row: int,
        optimizer: dict[str, Any],
        values: Array,
    ) -> None:
        shard = self._claimed_shard()

        def add() -> None:
            shard.parts[name] = Part.new(shape, first_row, build_optimizer(optimizer), values)

        await self._compute.submit(add)

    async def seal(self) -> None:
        """Make the initial values durable. On the first server, that commits the job."""
        shard = self._claimed_shard()

        async def seal() -> None:
            is_first = shard.id.position == 0
            if self._directory is not None:
                await self._write(shard, commits=is_first)
            self._is_sealed = True
            if is_first:
                shard.committed = True
                self._wake.set()

        self._sealing = self._detach(seal())
        await asyncio.shield(self._sealing)

    def _commit(self, shard: Shard) -> None:
        if not shard.committed:
            shard.committed = True
            shard.changes += 1
            self._wake.set()

    def _is_committed(self) -> bool:
        return self._shard is not None and self._shard.committed

    def _check_shard_id(self, shard_id: ShardId) -> None:
        is_taken = self._is_sealed or not (self._initializer is None or self._initializer.closed)
        if self._shard is not None and is_taken and self._shard.id != shard_id:
            raise MismatchError(
                f"it is server {self._shard.id}, but this client lists it as {shard_id}; "
                f"{SAME_LIST}"
            )

    def _claimed_shard(self) -> Shard:
        if self._shard is None or self._shard.committed or caller() != self._initializer:
            raise StateError("this client is not the one that is initializing it")
        return self._shard

    # Training.

    def push(self, client: int, number: int, updates: list[Update], is_retry: bool) -> object:
        nbytes = sum(gradient.nbytes for _, gradient, _ in updates)
        apply = self._committed_shard().apply
        return self._compute.run(nbytes, apply, client, number, is_retry, updates)

    def pull(self, selections: list[Selection]) -> object:
        shard = self._committed_shard()
        copies = shard.allocate_copies(selections)
        return self._compute.run(
            sum(copy.nbytes for copy in copies), shard.read, selections, copies
        )

    def _committed_shard(self) -> Shard:
        if self._shard is None or not self._shard.committed:
            raise UninitializedError("no trainer has called finish_init")
        return self._shard

    # Saving.

    async def save(self) -> None:
        if self._directory is None:
            raise StateError("it has no checkpoint directory; start it with one to save")
        await asyncio.shield(self._detach(self._write(self._committed_shard())))

    async def save_changes(self) -> None:
        shard = self._shard
        if self._directory and shard and shard.committed and shard.changes != self._changes_saved:
            await self.save()

    def _detach(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in a task that outlives a cancelled call, since its thread cannot stop."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._saves.discard(task)
            if not task.cancelled() and task.exception() is not None:
                log.error("a checkpoint failed, and the last one is kept: %r", task.exception())

        task = asyncio.create_task(work)
        self._saves.add(task)
        task.add_done_callback(on_done)
        return task

    async def _write(self, shard: Shard, commits: bool = False) -> None:
        assert self._directory is not None
        asked_after = self._snapshots_begun
        async with self._saving:
            if self._last_snapshot_saved > asked_after and shard.committed:
                return  # One snapshot serves all who asked before it was taken.
            self._snapshots_begun += 1
            snapshot = await self._compute.submit(shard.snapshot)
            snapshot.committed |= commits
            await self._disk.submit(self._directory.save, partial(checkpoint.write, snapshot))
            self._last_snapshot_saved, self._changes_saved = self._snapshots_begun, snapshot.changes


async def _first_of(*waits: Awaitable[object]) -> None:
    tasks = list(map(asyncio.ensure_future, waits))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
