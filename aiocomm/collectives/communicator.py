"""The communicator: how a group of ranks connects, makes new groups, and closes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import operator
from collections.abc import Iterator
from types import TracebackType
from typing import Self, Unpack

from aiocomm._fast import Request, critical
from aiocomm.address import Address, AddressLike
from aiocomm.collectives.contexts import Contexts
from aiocomm.collectives.job import Job
from aiocomm.collectives.membership import Membership
from aiocomm.collectives.parts import plan_exchange, share
from aiocomm.collectives.ranks import check_place
from aiocomm.collectives.recovery.agreement import CLOSED_WHILE_SHRINKING
from aiocomm.collectives.recovery.lifelines import lifeline_peers
from aiocomm.collectives.rendezvous.client import exchange_records
from aiocomm.collectives.rendezvous.records import (
    AddressRecord,
    ServerInfo,
    ServerLocator,
    machine_key,
)
from aiocomm.collectives.shared_segments import set_up_segments
from aiocomm.collectives.signature import sign
from aiocomm.collectives.slow_paths import SlowPaths, when_usable
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import AbortedError, ConfigError, NotSupportedError, PeerFailedError, StateError
from aiocomm.keywords import WorkerOptions


class Communicator(SlowPaths):
    """One rank's handle on a group of processes, for collectives and messages among them.

    The constructor only checks its arguments. `async with` connects to the other ranks, which may
    start in any order within `timeout`. Under a launcher, `aiocomm.init()` makes the communicator.

    Every rank must call the same collectives in the same order. A collective starts at the call
    and returns a `Request`. Collectives run one at a time in call order, awaited or not.

    Example:
        ```python
        async with aiocomm.Communicator(rank, 4, address) as comm:
            total = await comm.allreduce(np.ones(8))
        ```

    Args:
        rank: This process's number, from 0 to `world_size - 1`.
        world_size: The number of ranks.
        address: Where the ranks find each other. It is the result of `unique_id()`, or a
            `"host:port"` at which rank 0 will run the rendezvous server. A single rank needs none.
        **options: The options of the communicator's `Worker`.

    Raises:
        ConfigError: The rank or the world size is out of range, or the address or an option is bad.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        address: AddressLike | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        rank, world_size = check_place(rank, world_size)
        self._server = None if address is None else ServerInfo.parse(address)
        # This is set from outside when a launcher has to help locate the rendezvous server.
        self._locate_server: ServerLocator | None = None
        self._prepare(Job(Worker(**options), rank, world_size), rank, world_size, None)
        self._adopt_secret()

    def _adopt_secret(self) -> None:
        if self._server and self._server.secret and self.worker.get_option("token") is None:
            self.worker.set_option("token", self._server.secret)

    def _prepare(
        self, job: Job, rank: int, world_size: int, parent_ranks: list[int] | None
    ) -> None:
        self._job = job
        self._engine = job.worker._engine
        self._rank = rank
        self._world_size = world_size
        self._parent_ranks = parent_ranks
        self._entered = False
        self._has_shrunk = False
        # Results of `split` or `shrink` that are still connecting, so the user cannot close them.
        self._pending_children: list[Communicator] = []

    def __repr__(self) -> str:
        return f"<Communicator, rank {self._rank} of {self._world_size}>"

    @property
    def rank(self) -> int:
        """This process's number in the communicator, from 0 to `world_size - 1`."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of ranks, including any that have failed."""
        return self._world_size

    @property
    def is_distributed(self) -> bool:
        """Whether there is more than one rank."""
        return self._world_size > 1

    @property
    def worker(self) -> Worker:
        """The worker that carries this communicator's traffic.

        Communicators from `split` and `shrink` share it, and it closes with the last of them. Do
        not close it yourself.
        """
        return self._job.worker

    @property
    def parent_ranks(self) -> list[int] | None:
        """After `split` or `shrink`, each rank's number in the parent. Otherwise it is None."""
        return None if self._parent_ranks is None else list(self._parent_ranks)

    @property
    def local_rank(self) -> int:
        """This rank's index among the communicator's ranks on this machine.

        Raises:
            StateError: The communicator has not connected yet.
        """
        if self._group is None:
            raise StateError("local_rank is known once the communicator is connected")
        machines = [record.machine for record in self._records()]
        return machines[: self._rank].count(machines[self._rank])

    @property
    def failed_ranks(self) -> frozenset[int]:
        """The ranks that this one knows to have failed, but not those that closed in order."""
        return frozenset() if self._group is None else frozenset(self._membership.failed)

    @when_usable
    def endpoint(self, rank: int) -> Endpoint:
        """Return the connection to a rank, for example for calls or remote memory.

        Its messages never match the communicator's own receives. Do not close it, because that
        counts as the rank's failure.

        Args:
            rank: Any rank of this communicator, which may be this one.

        Returns:
            The endpoint. If it is still connecting, operations on it queue until it is ready.

        Raises:
            ValueError: There is no such rank.
            StateError: The communicator is not connected, or is closed.
        """
        return self._membership.peers.endpoint(self._group.check_rank(rank, "rank"))

    # New communicators.

    @when_usable
    def split(self, color: int | None, key: int = 0) -> Request[Communicator | None]:
        """Divide the ranks into new communicators, one for each `color`.

        This is a collective, so every rank must call it. A new communicator is already connected,
        outlives this one, and must be closed too.

        Args:
            color: Ranks that pass the same integer end up together. A rank that passes None
                joins no communicator.
            key: The new ranks are numbered in order of their `key`, and then of their old rank.

        Returns:
            A request that gives this rank's new communicator, or None if `color` is None.

        Raises:
            TypeError: `color` or `key` is not an integer.
            StateError: The communicator is not connected, or is closed.
            MismatchError: At the await, if another rank called a different collective.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank.
        """
        color, key = None if color is None else operator.index(color), operator.index(key)
        # Planning raises for numbers that cannot be sent, and that must happen at the call.
        plan_exchange(self, "allgather", [color, key])
        return self._group.start(self._split(color, key), "split")

    @when_usable
    def shrink(self) -> Request[Communicator]:
        """Agree with the other living ranks on a new communicator without the failed ones.

        Every living rank must call it, and all get the same members, renumbered in order. A rank
        that has not called it within `timeout` is left out. Two groups of ranks never both go on,
        even if the network between them is cut.

        It aborts this communicator's collectives. Both communicators must be closed.

        Example:
            ```python
            old, comm = comm, await comm.shrink()
            await old.close()
            ```

        Returns:
            A request that gives the new communicator, which is already connected.

        Raises:
            StateError: `shrink` was called on this communicator before, or the communicator is
                not connected, or is closed.
            AbortedError: At the await, if the others went on without this rank, if it cannot rule
                out that they will (as in a minority that is cut off), or if the communicator was
                closed meanwhile.

        Cancellation:
            Cancelling takes this rank out for good, as a failed `shrink` does. The others go on
            without it.
        """
        if self._has_shrunk:
            raise StateError("shrink() was called already; shrink the communicator that it gave")
        self._has_shrunk = True
        self._membership.supervisor.abort("is shrinking the communicator")
        return self._engine.run(self._shrink(), "shrink")

    async def _split(self, color: int | None, key: int) -> Communicator | None:
        with Contexts.open(self._job, self._members) as contexts:
            signature = sign("split", self._engine.options.reproducible)
            choices = await share(self, signature, [color, key, contexts.first])
            if color is None:
                return None
            alike = [rank for rank, choice in enumerate(choices) if choice[0] == color]
            alike.sort(key=lambda rank: choices[rank][1])
            child = self._child(contexts, {rank: choices[rank][2] for rank in alike})
        with self._owning(child):
            await child._connect()
        return child

    async def _shrink(self) -> Communicator:
        agreement = self._membership.agreement
        with Contexts.open(self._job, self._members) as contexts:
            roster = await agreement.run(contexts.first)
            child = self._child(contexts, roster)
        self._job.leave_out(set(self._members) - set(child._members))
        parent_ranks = list(roster)

        def on_resignation(rank: int) -> None:
            if rank in roster:
                child._membership.on_no_show(parent_ranks.index(rank))

        with self._owning(child):
            agreement.watch_resignations(on_resignation)
            with contextlib.suppress(PeerFailedError, AbortedError, TimeoutError):
                await child._connect()
                return child
            if child._group.closed:
                raise AbortedError(CLOSED_WHILE_SHRINKING)
            # A rank was lost after the agreement. The others shrink the child too: here, or when
            # their next collective fails.
            grandchild = await child.shrink()
        child._leave(in_order=True)
        grandchild._parent_ranks = [parent_ranks[rank] for rank in grandchild._parent_ranks or ()]
        return grandchild

    @contextlib.contextmanager
    def _owning(self, child: Communicator) -> Iterator[None]:
        """Close `child` if the block raises, or if this communicator closes during the block."""
        self._pending_children.append(child)
        try:
            yield
        except BaseException:
            child._leave(in_order=True)
            raise
        finally:
            self._pending_children.remove(child)

    def _child(self, contexts: Contexts, first_contexts: dict[int, int]) -> Communicator:
        parent_ranks = list(first_contexts)
        child = Communicator.__new__(Communicator)
        child._prepare(self._job, parent_ranks.index(self._rank), len(parent_ranks), parent_ranks)
        child._entered = True
        members = [self._members[rank] for rank in parent_ranks]
        child._join(contexts, members, list(first_contexts.values()))
        return child

    # Opening and closing.

    async def __aenter__(self) -> Self:
        """Find the other ranks and connect to them, unless that has been done already.

        Returns:
            This communicator.

        Raises:
            ConfigError: Several ranks have no address, two claim the same number, or they differ
                on the world size.
            TimeoutError: Not every rank came within `timeout`.
            AuthenticationError: The rendezvous server or a rank has another token or certificate.
            PeerFailedError: A rank failed meanwhile.
            MismatchError: The ranks differ on the option `reproducible`.
            StateError: The communicator is closed, or another task is connecting it.

        Cancellation:
            Cancelling closes the communicator. Ranks that knew of this one see it fail.
        """
        if self._entered:
            if self._group is None or self._group.closed:
                raise StateError("this communicator was used already; make a new one")
            return self
        self._entered = True
        try:
            async with contextlib.AsyncExitStack() as stack:
                if self._locate_server is not None:
                    locating = self._locate_server(self.worker._options)
                    self._server = await stack.enter_async_context(locating)
                    self._adopt_secret()
                await self._rendezvous()
            await self._connect()
        except BaseException:
            await self._shut_down(in_order=False)
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        """Close the communicator. After an exception it does so at once, without waiting."""
        if not self._engine.forked:
            await self._shut_down(in_order=kind is None)

    async def close(self) -> None:
        """Let this rank's collectives and sends finish, end its receives, and leave.

        It is not a barrier: the other ranks need not close at the same time. Their later
        collectives raise `PeerFailedError`. Closing again does nothing.

        Raises:
            TimeoutError: Collectives or sends were still under way after `close_timeout`. They
                are aborted, and the communicator is closed all the same.

        Cancellation:
            Cancelling aborts whatever is still under way, and the communicator is closed.
        """
        await self._shut_down(in_order=True)

    @when_usable
    def abort(self) -> None:
        """Make the collective under way and all later ones raise `AbortedError`, on every rank.

        Messages still work, and `shrink` gives a communicator whose collectives work again.

        Raises:
            StateError: The communicator is not connected, or is closed.
        """
        self._membership.supervisor.abort("called abort()")

    async def _rendezvous(self) -> None:
        job, worker = self._job, self._job.worker
        if "messages" not in worker.get_option("capabilities"):
            raise NotSupportedError('a communicator needs the capability "messages"')
        if job.size > 1 and self._server is None:
            raise ConfigError("several ranks need a rendezvous address; see aiocomm.unique_id()")
        await worker.start()
        everyone = list(range(job.size))
        with Contexts.open(job, everyone) as contexts:

            def make_record(address: Address) -> AddressRecord:
                job.accept_ranks()
                return AddressRecord(
                    str(address), machine_key(), worker.get_option("shared_memory"), contexts.first
                )

            if self._server is None or (job.size == 1 and self._server.secret is None):
                job.records = [AddressRecord("", "", False, contexts.first)]
            else:
                job.learn_records(
                    await exchange_records(worker, self._server, job.rank, job.size, make_record)
                )
            self._join(contexts, everyone, [record.first_context for record in job.records])

    @critical
    def _join(self, contexts: Contexts, members: list[int], first_contexts: list[int]) -> None:
        membership = self._membership = Membership(self._job, contexts, members, first_contexts)
        self._members = members
        self._group = membership.supervisor.group
        self._renumber = membership.peers.renumber
        self._executor = membership.supervisor.executor
        membership.start()
        self.worker._at_loop_end[self] = functools.partial(self._leave, in_order=False)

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
        if self.worker._abort_if_loop_has_ended():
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
                await self.worker._shut_down(in_order=finished)

    async def _finish_work(self) -> None:
        timeout = self.worker.get_option("close_timeout")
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
        self.worker._at_loop_end.pop(self, None)
        self._group.closed = True
        for child in list(self._pending_children):
            child._leave(in_order=True)
        self._membership.leave(in_order)
        if self._device_collectives is not None:
            self._device_collectives.close(in_order)
