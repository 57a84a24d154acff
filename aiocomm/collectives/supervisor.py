"""What happens when one of a communicator's collectives goes wrong.

Whatever the cause, that collective and all later ones are revoked, and the other ranks are told.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiocomm._fast import Group, PeerMemory, PlanExecutor, SharedSegment, Traffic, critical
from aiocomm.collectives import signature
from aiocomm.collectives.algorithms.placement import Placement
from aiocomm.collectives.algorithms.selection import Planner
from aiocomm.collectives.contexts import Contexts
from aiocomm.collectives.job import Job
from aiocomm.collectives.peer_slabs import map_slab, slab_at
from aiocomm.collectives.peers import Peers
from aiocomm.collectives.recovery.control import ControlMessages
from aiocomm.collectives.recovery.revocation import Revocation
from aiocomm.collectives.recovery.stalls import Stalls
from aiocomm.collectives.recovery.timeouts import Timeouts
from aiocomm.core.worker import Endpoint
from aiocomm.errors import AbortedError, MismatchError

_LONGEST_REASON = 1000


class AgreedError(Exception):
    """Ends a collective with the error that it holds. All ranks raise it, so nothing is revoked."""


class Supervisor:
    """Owns the engine's `Group` and `PlanExecutor`, and decides which of their collectives fail."""

    def __init__(
        self,
        job: Job,
        peers: Peers,
        contexts: Contexts,
        on_control_message: Callable[[int, Any], None],
    ) -> None:
        self._job = job
        self._peers = peers
        self._contexts = contexts
        self._revocation: Revocation | None = None
        engine = job.worker._engine
        self.group = Group(engine, self, peers.rank, peers.size, contexts.by_traffic)
        self.control = ControlMessages(engine, self.group, on_control_message)
        self.timeouts = Timeouts(self.group, self.control, peers.others, self.revoke)
        self._host = [peers.rank]
        apart = Placement.of(job.records[member].machine for member in peers.members)
        self.executor = PlanExecutor(self.group, self._planner(apart))
        self.stalls = Stalls(self.group, self.executor, self.control, self.revoke)

    def settle_in(self, placement: Placement, segment: SharedSegment | None) -> None:
        """From now on, use the segments that the hosts of `placement` have set up."""
        self._host = next(host for host in placement.hosts if self._peers.rank in host)
        peer_memory = segment and PeerMemory(segment, slab_at, map_slab)
        self.executor.settle_in(self._planner(placement), segment, peer_memory)

    def _planner(self, placement: Placement) -> Planner:
        return Planner(self._peers.rank, placement, self._job.worker._options.reproducible)

    @property
    def is_revoked(self) -> bool:
        return self._revocation is not None

    def abort(self, what: str, announce: bool = True) -> None:
        """Fail the collective under way and all later ones, because this rank did `what`."""
        reason = f"rank {self._peers.rank} {what}"
        self.revoke(Revocation(self.group.current_number, "abort", reason), announce)

    @critical
    def revoke(self, revocation: Revocation, announce: bool = True) -> None:
        """Fail the collectives from `revocation.number` on, unless they are revoked already."""
        number = revocation.number
        if number >= self.group.revoked_from:
            return
        self._revocation = revocation
        self.group.revoked_from = number
        if announce:
            # "doom" is the wire format's name for a revocation.
            reason = revocation.reason[:_LONGEST_REASON]
            self.control.send(self._peers.connected(), "doom", number, revocation.kind, reason)
        self.group.fail_revoked()
        self._retire_if_idle()

    def close(self) -> None:
        """Every collective must have ended."""
        self.executor.close()
        self.group.stop_timer()
        self.timeouts.end_roll_call()

    def _retire_if_idle(self) -> None:
        """Drop the messages of collectives that will never run."""
        revocation = self._revocation
        # Keep them after a departure: the refusals could reach a rank before the news of it does.
        if revocation is None or revocation.kind == "departure":
            return
        if self.group.current_number >= revocation.number:
            error = AbortedError("the collectives were aborted")
            self._contexts.retire(Traffic.COLLECTIVE, error)

    # What the engine's group calls, by name.

    def route(self, rank: int) -> tuple[Endpoint, int]:
        return self._peers.route(rank)

    def mismatch_on_host(self, signatures: list[bytes]) -> MismatchError:
        first, *others = map(signature.RankSignature, self._host, signatures)
        other = next(other for other in others if other.signature != first.signature)
        return signature.mismatch(self.group.current_number, first, other)

    def on_stall(self) -> None:
        self.stalls.on_stall()

    def error_for(self, number: int) -> BaseException:
        assert self._revocation is not None
        return self._revocation.error_for(number, self.timeouts.has_expired(number))

    def on_failure(self, number: int, error: BaseException) -> BaseException:
        """Collective `number` has failed with `error`. Return the error that its caller gets."""
        if isinstance(error, AgreedError):
            agreed: BaseException = error.args[0]
            return agreed
        lost_connection = isinstance(error, ConnectionError)
        if lost_connection:
            self._job.catch_up()
        if number >= self.group.revoked_from:
            self._retire_if_idle()
            return self.error_for(number) if lost_connection else error
        if isinstance(error, MismatchError):
            self.revoke(Revocation(number, "mismatch", str(error)))
        else:
            reason = f"collective #{number} raised {error!r} on rank {self._peers.rank}"
            self.revoke(Revocation(number, "abort", reason))
        return self._peers.renumber(error)

    def on_cancel(self, number: int) -> None:
        reason = f"rank {self._peers.rank} cancelled collective #{number}"
        self.revoke(Revocation(number, "abort", reason))

    def on_deadline(self, number: int) -> None:
        self.timeouts.on_deadline(number, self._job.worker._options.timeout)
