"""The calls that a server answers. docs/internals/services.md describes how they fit together."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable
from functools import partial
from typing import Any

from aiocomm._fast import CallAllowance, Handler
from aiocomm.checkpoints.directory import CheckpointDirectory
from aiocomm.core.caller import caller
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import MismatchError, StateError
from aiocomm.paramserver.access import Access
from aiocomm.paramserver.distributions import build_distribution
from aiocomm.paramserver.errors import UninitializedError
from aiocomm.paramserver.filling import drawn_part, given_part
from aiocomm.paramserver.optimizers import build_optimizer
from aiocomm.paramserver.saving import Saver
from aiocomm.paramserver.serial import SerialExecutor
from aiocomm.paramserver.shard import Array, Part, Selection, Shard, ShardId, Update
from aiocomm.paramserver.stalls import StallWatch

log = logging.getLogger("aiocomm.paramserver")

# Every call's name starts with this. The number is the protocol's version.
PREFIX = "paramserver.1."
SAME_LIST = "every client must list the same servers, in the same order"
# What the arguments of the calls to one handler may take, beside those of one that is larger.
ALLOWANCE_BYTES = 16 << 20


class Service:
    """A server's shard and its checkpoints, with one method for each call."""

    def __init__(self, worker: Worker, directory: CheckpointDirectory | None) -> None:
        self._worker = worker
        self._compute = SerialExecutor()
        self._saver = None if directory is None else Saver(directory, self._compute)
        self._stalls = StallWatch(worker, self._is_short_of_memory)
        self._allowances: list[CallAllowance] = []
        self._shard: Shard | None = None
        self._access: Access | None = None  # It exists once the job is committed.
        self._initializer: Endpoint | None = None
        self._is_sealed = False
        # A sealed shard whose job may have been committed, kept until its successor is first used.
        self._displaced: Shard | None = None
        self._sealing: asyncio.Task[None] | None = None
        # This is set for good once the job is committed, or the server is stopping.
        self._wake = asyncio.Event()

    async def open(self) -> None:
        if self._saver is not None:
            self._shard = await self._saver.open()
        if self._shard is not None:
            self._is_sealed = True
            if self._shard.committed:
                self._begin_training(self._shard)

    def register_handlers(self) -> None:
        self._worker._check_capable("messages")
        for name in ("join", "wait", "claim", "add", "draw", "seal", "push", "pull", "save"):
            allowance = CallAllowance(ALLOWANCE_BYTES, self._stalls.alert)
            self._allowances.append(allowance)
            handler = Handler(PREFIX + name, getattr(self, name), None, allowance=allowance)
            self._worker._engine.dispatcher.register(handler)

    def dismiss_waiters(self) -> None:
        """End the calls that wait for initialization. Their clients retry after the restart."""
        self._wake.set()

    async def close(self) -> None:
        self._stalls.close()
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._compute.close)
            if self._saver is not None:
                cleanup.push_async_callback(self._saver.close)
                await self._saver.wait()
            await self._compute.submit(lambda: None)
            await self.save_changes()

    def _is_short_of_memory(self) -> bool:
        held_back = [allowance.rearm() for allowance in self._allowances]
        return any(held_back) or (self._access is not None and self._access.loans.waiters > 0)

    # Initializing.

    def join(self, shard_id: tuple[int, int], job: str | None) -> dict[str, Any] | None:
        """Check a client's list of servers, and describe the parameters if the job is committed.

        A client passes `job` if it knows that job to be committed, which commits it here too.
        """
        if self._displaced is not None and self._displaced.job == job:
            self._shard, self._displaced = self._displaced, None
            self._initializer, self._is_sealed = None, True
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
        return {"job": shard.job, "parts": parts, "clock": shard.applied.clock}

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
                if self._is_sealed:
                    self._displaced = self._shard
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
        self._claimed_shard()
        part = given_part(self._compute, shape, first_row, build_optimizer(optimizer), values)
        await self._add_part(name, part)

    async def draw(
        self, name: str, start: int, stop: int, optimizer: dict[str, Any], values: dict[str, Any]
    ) -> None:
        self._claimed_shard()
        distribution = build_distribution(values)
        part = drawn_part(self._compute, distribution, start, stop, build_optimizer(optimizer))
        await self._add_part(name, part)

    async def seal(self) -> None:
        """Make the initial values durable. On the first server, that commits the job."""
        shard = self._claimed_shard()
        is_first = shard.id.position == 0

        async def seal() -> None:
            if self._saver is not None:
                await self._saver.write(shard, commits=is_first)
            self._is_sealed = True
            if is_first:
                self._begin_training(shard)

        if self._saver is None:
            return await seal()
        self._sealing = self._saver.detach(seal())
        await asyncio.shield(self._sealing)

    async def _add_part(self, name: str, making: Awaitable[Part]) -> None:
        part = await making
        await self._compute.complete(self._claimed_shard().parts.__setitem__, name, part)

    def _commit(self, shard: Shard) -> None:
        if not shard.committed:
            shard.changes += 1
            self._begin_training(shard)

    def _begin_training(self, shard: Shard) -> None:
        shard.committed = True
        self._access = Access(shard, self._compute, self._stalls.alert)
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
        self._displaced = None
        return self._shard

    # Training.

    def push(
        self,
        client: int,
        number: int,
        updates: list[Update],
        is_retry: bool,
        sent_after: int | None = None,
    ) -> object:
        shard, access = self._committed()
        apply = partial(shard.apply, client, number, updates, is_retry, sent_after)
        return access.update(updates, apply)

    def pull(self, selections: list[Selection]) -> object:
        return self._committed()[1].read(selections)

    def _committed(self) -> tuple[Shard, Access]:
        if self._shard is None or self._access is None:
            raise UninitializedError("no trainer has called finish_init")
        return self._shard, self._access

    # Saving.

    async def save(self) -> None:
        if self._saver is None:
            raise StateError("it has no checkpoint directory; start it with one to save")
        shard, _ = self._committed()
        await self._saver.save(shard)

    async def save_changes(self) -> None:
        shard = self._shard
        if self._saver and shard and shard.committed and not self._saver.has_saved(shard):
            await self.save()


async def _first_of(*waits: Awaitable[object]) -> None:
    tasks = list(map(asyncio.ensure_future, waits))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
