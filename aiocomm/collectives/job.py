"""The connections between a job's ranks, which all of its communicators share.

This is where a rank's failure is first noticed: its connection ends, `_on_peer_gone` is called, and
`record_failure` tells each communicator.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import secrets
from collections.abc import Iterable, Mapping
from typing import Protocol

from aiocomm._fast import Context, critical, retire_context
from aiocomm.address import Address
from aiocomm.collectives.entrance.door import Door
from aiocomm.collectives.ranks import is_newcomer, name_member
from aiocomm.collectives.recovery.beacons import Beacons
from aiocomm.collectives.recovery.lifelines import Lifelines
from aiocomm.collectives.rendezvous.records import AddressRecord, machine_key
from aiocomm.core.dialer import SECONDS_FOR_NEWS, Dial, RankCall
from aiocomm.core.listener import RefusalError
from aiocomm.core.records import Peer
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import PeerFailedError, peer_failure
from aiocomm.transports.shm import link_to_self

KEY_BYTES = 16


class Observer(Protocol):
    """What the job needs from each of its open communicators. `member` is a rank of the job."""

    key: bytes
    """The key in its invitations."""

    def includes(self, member: int) -> bool:
        """Whether `member` is one of its ranks."""

    def on_job_failure(self, member: int) -> None:
        """`member` has failed or cannot be reached. `Job.failures` has the reason."""

    def on_job_proof(self, member: int) -> None:
        """There is proof that `member` is out of the job for good."""

    def on_job_call(self, member: int) -> None:
        """`member` is connecting to this rank, and has missed what others were told so far."""

    def read_control_messages(self) -> None:
        """Handle the control messages that have arrived, without waiting for the loop."""


class Job:
    """One rank's connections. Two ranks have one, which is made when either first needs it.

    `size` counts the founders, whose numbers start at 0. Newcomers have large, random numbers.
    """

    def __init__(self, worker: Worker, rank: int, size: int) -> None:
        self.worker = worker
        self.rank = rank
        self.size = size
        self.is_closed = False
        self.records: dict[int, AddressRecord] = {}
        self.endpoints: dict[int, Endpoint] = {}
        self.failures: dict[int, str] = {}
        """Why each rank is believed to have failed. It may be alive, but out of reach."""
        self.gone: set[int] = set()
        """The ranks that are proven to be out of the job for good."""
        self.memberships: list[Observer] = []
        self.door = Door(worker, lambda: {each.key for each in self.memberships})
        self._beacons = Beacons(self._on_gone)
        self._lifelines = Lifelines(worker, rank, self._on_gone)
        self._left_out: set[int] = set()
        self._dialled: set[int] = set()
        self._endings: collections.deque[tuple[int, BaseException]] = collections.deque()

    def open(self, address: Address, first_context: int) -> AddressRecord:
        """Accept other ranks from now on, and return this rank's record.

        The worker must be listening at `address`. Ranks may dial before its rendezvous is over.
        """
        listener, shares_memory = self.worker._listener, self.worker._options.shared_memory
        assert listener is not None
        listener.on_rank_call = self._on_call
        listener.on_lifeline = self._lifelines.on_call
        listener.on_knock = self.door.on_knock
        self._beacons.open(self.worker.uid)
        self.worker._on_release = self.close
        key = secrets.token_bytes(KEY_BYTES) if self.rank == 0 else b""
        return AddressRecord(
            str(address), machine_key(), shares_memory, first_context, key=key, pid=os.getpid()
        )

    def learn_records(self, records: Mapping[int, AddressRecord]) -> None:
        self.records.update(records)
        self._left_out.difference_update(records)
        for rank, record in records.items():
            if rank != self.rank and record.machine == self.records[self.rank].machine:
                self._beacons.look_for(rank, self.address(rank).uid or 0)

    @critical
    def forget_outsiders(self) -> None:
        """Drop what is kept for ranks that no open communicator has, so that healing leaks nothing.

        One that has failed without proof is remembered, since it may be alive and dial again.
        """
        self.door.dismiss_stale()
        if not self.memberships:
            return
        for rank in self.records.keys() | self.failures.keys() | self.gone:
            if any(membership.includes(rank) for membership in self.memberships):
                continue
            endpoint = self.endpoints.get(rank)
            if endpoint is not None and not (endpoint.closed and rank in self.failures):
                continue
            self.endpoints.pop(rank, None)
            self._dialled.discard(rank)
            self.records.pop(rank, None)
            if rank in self.gone:
                self.gone.remove(rank)
                self.failures.pop(rank, None)
                self._left_out.discard(rank)
                self._lifelines.forget(rank)
            if rank not in self.failures:
                self._beacons.forget(rank)

    def dial_lifelines(self, ranks: Iterable[int]) -> list[asyncio.Event]:
        """Dial those of `ranks` that are above this one, and return the events to wait for."""
        return [
            self._lifelines.dial(rank, self.address(rank))
            for rank in ranks
            if rank > self.rank and rank not in self._beacons
        ]

    def leave_out(self, ranks: set[int]) -> None:
        """Note that a shrink goes on without `ranks`, and deny proof to those out of reach.

        Such a rank may never hear of the shrink. If it later had proof that all the others have
        ended, it would go on alone and run the job a second time.
        """
        self._left_out |= ranks
        for rank in ranks.intersection(self.failures):
            self._lifelines.withdraw(rank)

    async def deliver_failures(self) -> None:
        """Give the connections that are being made a moment to carry the news of any failure.

        A peer that saw one of them end without that news would blame this rank.
        """
        if self.failures:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SECONDS_FOR_NEWS):
                    for endpoint in list(self.endpoints.values()):
                        await endpoint._settled.wait()

    def close(self) -> None:
        """Prove to the others that this rank is out for good. The loop may be closed already."""
        self.is_closed = True
        self.door.close()
        self.door.changes.notify()
        self._beacons.close()
        self._lifelines.close()

    def retire(self, context: Context, error: BaseException) -> None:
        retire_context(context, error, self.endpoints.values())

    @critical
    def endpoint(self, rank: int) -> Endpoint:
        """Return the connection to `rank`, and start making it if there is none."""
        endpoint = self.endpoints.get(rank)
        if endpoint is not None:
            return endpoint
        endpoint = self._new_endpoint(rank)
        if rank == self.rank:
            self._connect_to_self(endpoint)
        elif rank in self.failures:
            self._cut_off(rank)
        else:
            self._dialled.add(rank)
            # There is no deadline, because a rank that is busy has not failed.
            Dial(endpoint, self.address(rank), RankCall(self.rank, rank)).start(None)
        return endpoint

    def failed_endpoint(self, rank: int, error: BaseException) -> Endpoint:
        """Return an endpoint that has failed with `error`, without trying to connect."""
        endpoint = Endpoint(self.worker, name_member(rank))
        endpoint._job_rank = rank
        endpoint._link.fail(error)
        return endpoint

    def record_failure(self, rank: int, reason: str) -> None:
        """Treat `rank` as failed from now on, whether this rank noticed it or was told."""
        if rank in self.failures:
            return
        self.failures[rank] = reason
        for membership in list(self.memberships):
            membership.on_job_failure(rank)
        self.door.tell(rank, "failed", reason)
        self.door.dismiss(rank)
        self._beacons.suspect(rank)
        self._lifelines.give_up(rank)
        if rank in self._left_out:
            self._lifelines.withdraw(rank)
        # An established connection is left to end by itself, so that its messages are delivered.
        if rank in self.endpoints and not self.endpoints[rank]._settled.is_set():
            self._cut_off(rank)

    @critical
    def catch_up(self) -> None:
        """Act on all the news that has come, in the order that it was sent.

        A rank that fails because another one did says so before its connection ends. Reading the
        control messages first keeps that rank from getting the blame.
        """
        for membership in list(self.memberships):
            membership.read_control_messages()
        while self._endings and not self.worker._is_closing:
            rank, error = self._endings.popleft()
            reason = error._reason if isinstance(error, PeerFailedError) else None
            self.record_failure(rank, reason or str(error))
            self.forget_outsiders()

    def address(self, rank: int) -> Address:
        return Address.parse(self.records[rank].address)

    @critical
    def _on_gone(self, rank: int) -> None:
        self.gone.add(rank)
        for membership in list(self.memberships):
            membership.on_job_proof(rank)
        asyncio.get_running_loop().call_soon(self.forget_outsiders)

    def _new_endpoint(self, rank: int) -> Endpoint:
        endpoint = self.endpoints[rank] = Endpoint(self.worker, name_member(rank))
        endpoint._job_rank = rank
        endpoint._on_peer_gone = self._on_peer_gone
        return endpoint

    def _connect_to_self(self, endpoint: Endpoint) -> None:
        options = self.worker._options
        endpoint.peer = Peer(
            self.worker.uid, self.worker.host_id, capabilities=options.capabilities
        )
        endpoint._establish(link_to_self(options.segment_size), endpoint._open_window())

    def _cut_off(self, rank: int) -> None:
        error = peer_failure(name_member(rank), self.failures[rank], rank)
        self.endpoints[rank]._link.fail(error)

    def _on_call(self, rank: int) -> Endpoint:
        # During a `grow`, a rank may dial before this one has heard of it.
        may_exist = 0 <= rank < self.size or is_newcomer(rank) or is_newcomer(self.rank)
        if not may_exist or rank == self.rank or rank in self.failures:
            raise RefusalError("not a living rank of this job")
        endpoint = self.endpoints.get(rank)
        if endpoint is None:
            endpoint = self._new_endpoint(rank)
            for membership in self.memberships:
                membership.on_job_call(rank)
            return endpoint
        # When two ranks dial each other at once, the lower one's connection wins.
        if endpoint._settled.is_set() or (rank in self._dialled and self.rank < rank):
            raise RefusalError("crossed")
        endpoint._stop_handshake()
        return endpoint

    def _on_peer_gone(self, endpoint: Endpoint, error: BaseException) -> None:
        rank = endpoint._job_rank
        assert rank is not None
        if rank != self.rank:
            # This runs inside the link's poll, and catching up could poll it again, so defer that.
            self._endings.append((rank, error))
            asyncio.get_running_loop().call_soon(self.catch_up)
