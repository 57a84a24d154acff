"""How a communicator is attached to its job, makes children, and leaves."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Self

from aiocomm._fast import Request, critical
from aiocomm.collectives.contexts import Contexts
from aiocomm.collectives.job import Job
from aiocomm.collectives.membership import Membership
from aiocomm.collectives.recovery.lifelines import lifeline_peers
from aiocomm.collectives.rendezvous.records import AddressRecord
from aiocomm.collectives.shared_segments import set_up_segments
from aiocomm.collectives.slow_paths import SlowPaths
from aiocomm.collectives.view import CommunicatorView


class CommunicatorLifecycle(SlowPaths):
    """The part of `Communicator` that `split`, `shrink`, `grow` and `join` work with."""

    def _prepare(
        self, job: Job, rank: int, world_size: int, parent_ranks: Sequence[int | None] | None
    ) -> None:
        self._job = job
        self._engine = job.worker._engine
        self._rank = rank
        self._world_size = world_size
        self._parent_ranks = parent_ranks
        self._entered = False
        self._has_shrunk = False
        # Children that are still connecting, so the user cannot close them.
        self._pending_children: list[CommunicatorLifecycle] = []

    @contextlib.contextmanager
    def _owning(self, child: CommunicatorLifecycle) -> Iterator[None]:
        """Close `child` if the block raises, or if this communicator closes during the block."""
        self._pending_children.append(child)
        try:
            yield
        except BaseException:
            child._leave(in_order=True)
            raise
        finally:
            self._pending_children.remove(child)

    def _child(self, contexts: Contexts, first_contexts: dict[int, int], key: bytes) -> Self:
        """Make a communicator of those of this one's ranks that `first_contexts` has."""
        parent_ranks = list(first_contexts)
        child = self._blank(parent_ranks.index(self._rank), parent_ranks)
        members = [self._members[rank] for rank in parent_ranks]
        child._join(contexts, members, list(first_contexts.values()), key)
        return child

    def _grown(self, contexts: Contexts, members: list[int], first_contexts: list[int]) -> Self:
        """Make a communicator of `members`, which start with this one's."""
        child = self._blank(self._rank, _ranks_in_parent(self._world_size, len(members)))
        child._join(contexts, members, first_contexts, self._membership.key, self._world_size)
        return child

    def _blank(self, rank: int, parent_ranks: Sequence[int | None]) -> Self:
        child = type(self).__new__(type(self))
        child._prepare(self._job, rank, len(parent_ranks), parent_ranks)
        child._entered = True
        return child

    def _join_as_newcomer(
        self, contexts: Contexts, members: list[int], firsts: list[int], key: bytes, voters: int
    ) -> None:
        self._rank, self._world_size = members.index(self._job.rank), len(members)
        self._parent_ranks = _ranks_in_parent(voters, len(members))
        self._join(contexts, members, firsts, key, voters)

    def _go_back_to_waiting(self) -> None:
        self._leave(in_order=True)
        self._group = None  # type: ignore[assignment]

    @critical
    def _join(
        self, contexts: Contexts, members: list[int], firsts: list[int], key: bytes, voters: int = 0
    ) -> None:
        membership = self._membership = Membership(
            self._job, contexts, members, firsts, key, voters
        )
        self._members = members
        self._group = membership.supervisor.group
        self._renumber = membership.peers.renumber
        self._executor = membership.supervisor.executor
        membership.start()
        self._view = CommunicatorView(self._job, membership)
        self._job.worker._survey.views.append(self._view)
        self._job.worker._at_loop_end[self] = functools.partial(self._leave, in_order=False)

    def _records(self) -> list[AddressRecord]:
        return [self._job.records[member] for member in self._members]

    def _connect(self) -> Request[None]:
        async def connect() -> None:
            peers = self._membership.peers
            endpoints = [peers.endpoint(rank) for rank in peers.neighbours]
            lifelines = self._job.dial_lifelines(
                peers.members[rank] for rank in lifeline_peers(self._rank, self._world_size)
            )
            for endpoint in endpoints:
                await endpoint.ready()
            # No rank gets past the next step before all have their lifelines.
            for lifeline in lifelines:
                await lifeline.wait()
            self._membership.supervisor.settle_in(*await set_up_segments(self, self._records()))

        return self._group.start(connect(), "connect")

    async def _shut_down(self, in_order: bool) -> None:
        self._entered = True
        if self._job.worker._abort_if_loop_has_ended():
            return
        if self._group is not None:
            self._engine.check_loop()
            if self._group.closed:
                return
            self._group.closed = True
        finished = False
        try:
            if in_order and self._group is not None:
                await self._finish_work()
            if self._group is not None and self._job.memberships == [self._membership]:
                await self._job.deliver_failures()
            finished = in_order
        finally:
            if self._group is not None:
                self._leave(in_order=finished)
            if not self._job.memberships:
                self._job.close()
                await self._job.worker._shut_down(in_order=finished)

    async def _finish_work(self) -> None:
        timeout = self._job.worker.get_option("close_timeout")
        try:
            async with asyncio.timeout(timeout):
                await self._group.idle()
                # Stop receiving first, or two ranks with unread sends to each other would deadlock.
                self._membership.stop_receiving()
                for endpoint in self._group.busy_endpoints():
                    await endpoint._sends_left()
        except TimeoutError:
            raise TimeoutError(
                f"rank {self._rank} still had collectives or sends under way after {timeout:g} s, "
                "so they were aborted; await them before closing, or raise close_timeout"
            ) from None

    @critical
    def _leave(self, in_order: bool) -> None:
        if self._membership not in self._job.memberships:
            return
        self._job.worker._at_loop_end.pop(self, None)
        self._job.worker._survey.views.remove(self._view)
        self._group.closed = True
        for child in list(self._pending_children):
            child._leave(in_order=True)
        self._membership.leave(in_order)
        if self._device_collectives is not None:
            self._device_collectives.close(in_order)


def _ranks_in_parent(members: int, size: int) -> list[int | None]:
    return [*range(members), *[None] * (size - members)]
