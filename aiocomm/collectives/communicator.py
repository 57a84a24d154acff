"""The communicator: how a group of ranks connects, makes new groups, and closes."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import operator
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from types import TracebackType
from typing import Any, Self, Unpack

from aiocomm._fast import Request
from aiocomm.address import Address, AddressLike
from aiocomm.collectives.contexts import Contexts
from aiocomm.collectives.growth.admission import Admission
from aiocomm.collectives.growth.invitation import Invitation, spread
from aiocomm.collectives.job import KEY_BYTES, Job
from aiocomm.collectives.lifecycle import CommunicatorLifecycle
from aiocomm.collectives.parts import plan_exchange, share
from aiocomm.collectives.ranks import MAX_WORLD_SIZE, check_place, is_newcomer, newcomer_number
from aiocomm.collectives.recovery.agreement import CLOSED_WHILE_SHRINKING
from aiocomm.collectives.rendezvous.client import exchange_records
from aiocomm.collectives.rendezvous.records import AddressRecord, ServerInfo, ServerLocator
from aiocomm.collectives.signature import sign
from aiocomm.collectives.slow_paths import when_usable
from aiocomm.core.records import Pending
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import AbortedError, ConfigError, NotSupportedError, PeerFailedError, StateError
from aiocomm.keywords import WorkerOptions


class Communicator(CommunicatorLifecycle):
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

    _server: ServerInfo | None = None
    # These two are set from outside. The first has a launcher help locate the rendezvous server.
    _locate_server: ServerLocator | None = None
    # This one joins a running job, and returns False if the ranks must found one after all.
    _join_job: Callable[[], Awaitable[bool]] | None = None

    def __init__(
        self,
        rank: int,
        world_size: int,
        address: AddressLike | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        rank, world_size = check_place(rank, world_size)
        self._server = None if address is None else ServerInfo.parse(address)
        self._prepare(Job(Worker(**options), rank, world_size), rank, world_size, None)
        self._adopt_secret()

    def _adopt_secret(self) -> None:
        if self._server and self._server.secret and self.worker.get_option("token") is None:
            self.worker.set_option("token", self._server.secret)

    def __repr__(self) -> str:
        if not self._world_size:
            return "<Communicator, not admitted yet>"
        return f"<Communicator, rank {self._rank} of {self._world_size}>"

    @property
    def rank(self) -> int:
        """This process's number in the communicator, from 0 to `world_size - 1`."""
        self._check_has_place()
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of ranks, including any that have failed."""
        self._check_has_place()
        return self._world_size

    @property
    def is_distributed(self) -> bool:
        """Whether there is more than one rank."""
        return self._world_size != 1

    def _check_has_place(self) -> None:
        if not self._world_size:
            raise StateError("a newcomer has no rank until it is admitted; use `async with`")

    @property
    def joined(self) -> bool:
        """Whether this process has joined a running job, and is not one of its founders."""
        return is_newcomer(self._job.rank)

    @property
    def invitation(self) -> str:
        """The text with which another process can `join`, once the ranks call `grow`.

        It holds the job's token, so pass it on as you would a password. It names up to 16 ranks,
        and works through `shrink` and `grow` for as long as any of them is in the job.

        Raises:
            StateError: The communicator is not connected, or is closed.
        """
        return self._invite()

    @when_usable
    def _invite(self) -> str:
        job = self._job
        if not job.records[job.rank].address:
            self._listen_alone()
        living = [member for member in self._members if member not in job.failures]
        addresses = [job.address(living[index]) for index in spread(len(living))]
        return Invitation(self.worker._options.token, self._membership.key, addresses).encode()

    def _listen_alone(self) -> None:
        """The only rank of a job listens only once somebody may want to reach it."""
        host = self._server.address.host if self._server else "127.0.0.1"
        address = self.worker.address if self.worker._listener else self.worker._listen_now(host)
        self._job.learn_records({self._job.rank: self._job.open(address, 0)})

    @property
    def worker(self) -> Worker:
        """The worker that carries this communicator's traffic.

        Communicators from `split`, `shrink` and `grow` share it, and it closes with the last of
        them. Do not close it yourself.
        """
        return self._job.worker

    @property
    def parent_ranks(self) -> list[Any] | None:
        """Each rank's number in the parent, after `split`, `shrink` or `grow`, and otherwise None.

        A newcomer's entry is None.
        """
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

    def pending(self) -> list[Pending]:
        """List this communicator's collectives, sends and receives that are under way.

        Returns:
            A frozen record for each, the oldest first. Its `peer` is a rank.
        """
        if self._group is None or self._group.closed:
            return []
        if not self._engine.is_on_thread():
            return self._engine.call_on_thread(self.pending)
        return self.worker._survey.pending(self._view)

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

    # `grow` is compiled, and calls these three.

    def _may_have_newcomers(self) -> bool:
        return self._job.door.may_have_visitors(self._membership.key)

    def _admit(self, count: int | None) -> Coroutine[Any, Any, Communicator | None]:
        return Admission(self, count).run()

    def _grow_by(self, count: int) -> Request[Communicator | None]:
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise TypeError(f"count must be a number of newcomers or None, not {count!r}")
        most = MAX_WORLD_SIZE - self._world_size
        if not 1 <= operator.index(count) <= most:
            raise ValueError(f"count must be from 1 to {most}, or None; not {count}")
        return self._group.start(self._admit(operator.index(count)), "grow")

    async def _split(self, color: int | None, key: int) -> Communicator | None:
        with Contexts.open(self._job, self._members) as contexts:
            signature = sign("split", self._engine.options.reproducible)
            choices = await share(self, signature, [color, key, contexts.first])
            if color is None:
                return None
            alike = [rank for rank, choice in enumerate(choices) if choice[0] == color]
            alike.sort(key=lambda rank: choices[rank][1])
            # A key of its own keeps the child from admitting its parent's newcomers.
            origin = self._membership.key + f"{self._group.current_number} {color}".encode()
            child_key = hashlib.sha256(origin).digest()[:KEY_BYTES]
            child = self._child(contexts, {rank: choices[rank][2] for rank in alike}, child_key)
        with self._owning(child):
            await child._connect()
        return child

    async def _shrink(self) -> Communicator:
        agreement = self._membership.agreement
        with Contexts.open(self._job, self._members) as contexts:
            roster = await agreement.run(contexts.first)
            child = self._child(contexts, roster, self._membership.key)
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
        grandchild._parent_ranks = [parent_ranks[rank] for rank in grandchild.parent_ranks or ()]
        return grandchild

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
            if "messages" not in self.worker.get_option("capabilities"):
                raise NotSupportedError('a communicator needs the capability "messages"')
            with self.worker._survey.waiting_in("join"):
                if self._join_job is not None and await self._wait_for_admission(self._join_job):
                    return self
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(self.worker._survey.waiting_in("rendezvous"))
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
        if job.size > 1 and self._server is None:
            raise ConfigError("several ranks need a rendezvous address; see aiocomm.unique_id()")
        await worker.start()
        everyone = list(range(job.size))
        with Contexts.open(job, everyone) as contexts:

            def make_record(address: Address) -> AddressRecord:
                return job.open(address, contexts.first)

            if self._server is None or (job.size == 1 and self._server.secret is None):
                key = secrets.token_bytes(KEY_BYTES)
                records = [AddressRecord("", "", False, contexts.first, key=key)]
            else:
                records = await exchange_records(
                    worker, self._server, job.rank, job.size, make_record
                )
            job.learn_records(dict(enumerate(records)))
            firsts = [record.first_context for record in records]
            self._join(contexts, everyone, firsts, records[0].key)

    async def _wait_for_admission(self, join_job: Callable[[], Awaitable[bool]]) -> bool:
        worker, self._join_job = self.worker, None
        as_founder = self._job, self._rank, self._world_size, None
        await worker.start()
        self._job = Job(worker, newcomer_number(worker.uid), 0)
        worker._on_release = self._job.close
        timeout = worker._options.timeout
        try:
            async with asyncio.timeout(timeout) as deadline:
                if await join_job():
                    return True
        except TimeoutError:
            if not deadline.expired():
                raise
            raise TimeoutError(
                f"the job has not admitted this process within {timeout:g} s; its ranks must all "
                "call `await comm.grow()`"
            ) from None
        self._job.close()
        self._prepare(*as_founder)
        self._entered = True
        return False
