"""Which of a communicator's ranks have failed or departed, and how that news spreads.

Each rank keeps connections to a few others, at distances that are powers of two, and passes on
whatever is news to it. So the news of a failure reaches every rank without depending on any one.

Here a `rank` is a rank of the communicator, and a `member` is a rank of the job.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from aiocomm._fast import Traffic
from aiocomm.collectives.contexts import Contexts
from aiocomm.collectives.job import Job
from aiocomm.collectives.peers import Peers
from aiocomm.collectives.ranks import name_member
from aiocomm.collectives.recovery.agreement import Agreement
from aiocomm.collectives.recovery.revocation import Revocation
from aiocomm.collectives.signature import SIGNATURE_BYTES
from aiocomm.collectives.supervisor import Supervisor
from aiocomm.collectives.verdict import Verdict
from aiocomm.errors import peer_failure

log = logging.getLogger("aiocomm.communicator")


class Membership:
    """Takes news from the job and from control messages to the supervisor and the agreement.

    It is an `Observer` of the job, and the `Electorate` of the agreement. In a communicator that
    `grow` is making, `voters` says how many of the ranks come from the parent.
    """

    def __init__(
        self,
        job: Job,
        contexts: Contexts,
        members: list[int],
        first_contexts: list[int],
        key: bytes,
        voters: int = 0,
    ) -> None:
        contexts.take(members)
        self.key = key
        self.peers = peers = Peers(job, members, first_contexts)
        self.rank, self.size, self.others = peers.rank, peers.size, peers.others
        self.supervisor = Supervisor(job, peers, contexts, self._on_message)
        self.failed: set[int] = set()
        self._job = job
        self._contexts = contexts
        self._group = self.supervisor.group
        self._control = self.supervisor.control
        self.agreement = Agreement(self)
        self.verdict: Verdict | None = None
        self._ballots: list[Agreement | Verdict] = [self.agreement]
        if voters:
            self.verdict = Verdict(peers, self._control, voters, self.timeout, job.door.changes)
            self._ballots.append(self.verdict)
        self.woken_from = (-1, -1)
        """The latest wait for newcomers that a rank has ended, as its collective and its round."""
        self._has_grown = False

    def start(self) -> None:
        self._job.memberships.append(self)
        self._control.start()
        for member in list(self._job.failures):
            self.on_job_failure(member)
        for member in self._job.gone:
            self.on_job_proof(member)

    def stop_receiving(self) -> None:
        self._contexts.close(Traffic.MESSAGES)

    def leave(self, in_order: bool) -> None:
        """Fail whatever still waits here, and tell the others.

        If the job's last communicator ends badly, it sends nothing, so the others see a failure.
        """
        self.supervisor.abort("closed the communicator", announce=False)
        self.agreement.resign()
        if self.verdict is not None:
            self.verdict.close()
        reachable = [
            rank for rank in self.peers.connected() if self.peers.endpoint(rank)._established
        ]
        if in_order or self._job.memberships != [self]:
            how = "went on" if self._lives_on() else "left"
            self._control.send(reachable, how, self.rank, self._group.revoked_from, reachable)
        self._control.stop(reachable)
        self.supervisor.close()
        self._contexts.close(*Traffic)
        self._job.memberships.remove(self)
        self.agreement.reconsider()
        self._job.forget_outsiders()

    def _lives_on(self) -> bool:
        """Whether this rank goes on with the job elsewhere, so that nobody may count it as gone."""
        is_in_parent = self.verdict is not None and self.verdict.is_member and self._is_on_trial
        return self.agreement.has_gone_on or self._has_grown or is_in_parent

    @property
    def _is_on_trial(self) -> bool:
        return self.verdict is not None and not self.verdict.outcome

    @property
    def is_broken(self) -> bool:
        return self.supervisor.is_revoked

    def note_growth(self) -> None:
        self._has_grown = True

    def wake_neighbours(self, number: int, round_number: int) -> None:
        """End their wait for newcomers in that round of collective `number`. They pass it on."""
        self._control.send(self.peers.neighbours, "wake", number, round_number)

    def own_timeout(self, number: int, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Within the block, give collective `number` `seconds` from now, instead of `timeout`."""
        return self.supervisor.timeouts.own_timeout(number, seconds)

    def on_no_show(self, rank: int) -> None:
        """`rank` was counted in by the shrink that made this communicator, and then gave up."""
        if not self._group.closed:
            self._record_departure(rank, 0, has_gone_on=False)

    # What the job calls.

    def includes(self, member: int) -> bool:
        return member in self.peers.ranks

    def read_control_messages(self) -> None:
        self._control.read()

    def on_job_failure(self, member: int) -> None:
        rank = self.peers.ranks.get(member)
        if rank is None or rank in self.failed or rank in self.peers.departed:
            return
        self.failed.add(rank)
        reason = self._job.failures[member]
        self._control.send(self.peers.connected(), "failed", rank, reason)
        text = f"{self.peers.name(rank)} failed: {reason}"
        log.info("%s", text)
        self.supervisor.revoke(
            Revocation(self._group.current_number, "failure", text, rank), announce=False
        )
        self._contexts.by_traffic[Traffic.MESSAGES].fail_any_source(
            peer_failure(name_member(member), reason, member)
        )
        self._on_unreachable(rank)

    def on_job_call(self, member: int) -> None:
        if member in self.peers.ranks:
            for rank in self.failed:
                reason = self._job.failures[self.peers.members[rank]]
                self._control.send([self.peers.ranks[member]], "failed", rank, reason)

    def on_job_proof(self, member: int) -> None:
        if member in self.peers.ranks:
            self._on_gone(self.peers.ranks[member])

    # What the agreement calls.

    @property
    def timeout(self) -> float | None:
        return self._job.worker._options.timeout

    @property
    def is_closed(self) -> bool:
        return self._group.closed

    def tell(self, ranks: Iterable[int], *message: object) -> None:
        self._control.send(ranks, "shrink", *message)

    # Control messages.

    def _on_message(self, sender: int, message: Any) -> None:
        match message:
            case ["failed", int(rank), str(reason)] if self._is_hearsay(sender, rank):
                self.supervisor.abort(f"was told that a newcomer cannot reach rank {rank}")
            case ["failed", int(rank), str(reason)] if rank == self.rank:
                text = f"rank {sender} takes this rank for failed: {reason}"
                self.supervisor.revoke(
                    Revocation(self._group.current_number, "abort", text), announce=False
                )
            case ["failed", int(rank), str(reason)] if 0 <= rank < self.size:
                self._job.record_failure(self.peers.members[rank], reason)
            case ["doom", int(number), "abort" | "mismatch" | "timeout" as kind, str(reason)]:
                # "doom" is the wire format's name for a revocation.
                self.supervisor.revoke(Revocation(number, kind, reason))
            case ["left" | "went on" as how, int(rank), int(number), list(connected)]:
                if rank in self.others:
                    self._on_departure(sender, how, rank, number, connected)
            case ["entered?", int(number)]:
                self.supervisor.timeouts.on_question(sender, number)
            case ["entered", int(number), bool(has_entered)]:
                self.supervisor.timeouts.on_answer(sender, number, has_entered)
            case ["stalled", int(run), bytes(signature)] if len(signature) == SIGNATURE_BYTES:
                self.supervisor.stalls.on_neighbours_stall(sender, run, signature)
            case ["shrink", *rest]:
                self.agreement.on_message(sender, rest)
            case ["grow", *rest] if self.verdict is not None:
                self.verdict.on_message(sender, rest)
            case ["wake", int(number), int(round_number)]:
                self.woken_from = max(self.woken_from, (number, round_number))
                self._job.door.changes.notify()
            case _:
                log.warning("ignored a control message from rank %d that cannot be read", sender)

    def _on_departure(
        self, sender: int, how: str, rank: int, number: int, connected: list[int]
    ) -> None:
        # The rank's own announcement follows all of its messages. If it had no connection to this
        # rank, it sent none.
        if sender == rank or self.rank not in connected:
            self._group.end_messages_with(rank, self.peers.departure_error(rank))
        if rank not in self.peers.departed:
            onward = set(self.peers.neighbours).intersection(self.peers.connected())
            onward -= self.peers.departed | {sender, rank}
            self._control.send(onward.difference(connected), how, rank, number, connected)
            self._record_departure(rank, number, has_gone_on=how == "went on")

    def _record_departure(self, rank: int, number: int, has_gone_on: bool) -> None:
        """`has_gone_on` says that the rank lives on, in the result of a shrink."""
        self.peers.mark_departed(rank)
        revocation = Revocation(number, "departure", str(self.peers.departure_error(rank)), rank)
        self.supervisor.revoke(revocation, announce=False)
        self._on_unreachable(rank)
        if not has_gone_on:
            self._on_gone(rank)

    def _on_unreachable(self, rank: int) -> None:
        for ballot in self._ballots:
            ballot.on_unreachable(rank)
        self._job.door.changes.notify()

    def _on_gone(self, rank: int) -> None:
        for ballot in self._ballots:
            ballot.on_gone([rank])

    def _is_hearsay(self, sender: int, rank: int) -> bool:
        """A newcomer that cannot reach a member must not get that member thrown out of the job."""
        return self.verdict is not None and self._is_on_trial and rank < self.verdict.size <= sender
