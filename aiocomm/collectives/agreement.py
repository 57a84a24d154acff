"""How the living ranks agree on who they are, though any of them may die meanwhile.

It is single-decree Paxos in which the ranks take turns as the proposer, lowest first. A rank
follows one proposer at a time and never goes back to a lower one. A proposer needs a majority of
the ranks that are not proven dead, and repeats any value that one of them has accepted.

A communicator has one agreement, ever: the votes of two could make two majorities.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from aiocomm.collectives.meeting import list_ranks
from aiocomm.errors import AbortedError

if TYPE_CHECKING:
    from aiocomm.collectives.membership import Membership

Roster = dict[int, int]
"""The first context of each rank of the new communicator, by its rank in the old."""

CLOSED_WHILE_SHRINKING = "the communicator was closed while it was shrinking"

_PHASES_OF_PROPOSER = 4  # each of which may take it a whole timeout
_PROBE_PAUSES = (0.0, 0.05, 0.5)  # a dying process may close its listener last


class Agreement:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._is_taking_part = False
        self._on_resignation: Callable[[int], None] | None = None
        self._present: Roster = {}
        self._promises: dict[int, tuple[int, Roster]] = {}
        self._proposals: dict[int, Roster] = {}
        self._votes: set[int] = set()
        self._resigned: set[int] = set()
        self._accepted: tuple[int, Roster] = (-1, {})
        self._decision: Roster | None = None
        self._changed = asyncio.Event()

    async def run(self, first_context: int) -> Roster:
        own, others = self._membership.rank, self._membership.others
        self._is_taking_part = True
        try:
            if self._decision is None:
                self._present[own] = first_context
                self._tell(others, "here", first_context)
                await self._until_heard(others, self._present)
            for proposer in sorted(self._present):
                if self._decision is None:
                    await (self._propose() if proposer == own else self._follow(proposer))
        except BaseException:
            self.resign()
            raise
        self._is_taking_part = False
        assert self._decision is not None
        if own not in self._decision:
            raise AbortedError(
                "the other ranks shrank the communicator without this one, as absent"
            )
        return self._decision

    def resign(self) -> None:
        """Give up, so that nobody waits for this rank."""
        if self._is_taking_part:
            self._is_taking_part = False
            self._tell(self._membership.others, "resign")

    def watch_resignations(self, callback: Callable[[int], None]) -> None:
        """Call it for each rank that has given up, or will. The roster may have counted it in."""
        self._on_resignation = callback
        for rank in list(self._resigned):
            callback(rank)

    def on_notice(self, sender: int, notice: list[Any]) -> None:
        match notice:
            case ["here", int(first_context)]:
                self._present[sender] = first_context
            case ["promise", int(first_context), int(ballot), dict(roster)]:
                self._present[sender] = first_context
                self._promises[sender] = (ballot, roster)
            case ["propose", dict(roster)]:
                self._proposals[sender] = roster
            case ["vote"]:
                self._votes.add(sender)
            case ["resign"]:
                self._resigned.add(sender)
                if self._on_resignation is not None:
                    self._on_resignation(sender)
            case ["decide", dict(roster)]:
                self._decide(roster)
        self.reconsider()

    def reconsider(self) -> None:
        self._changed.set()

    async def _follow(self, proposer: int) -> None:
        if self._is_out(proposer):
            return
        self._tell([proposer], "promise", self._present[self._membership.rank], *self._accepted)
        await self._until_heard([proposer], self._proposals, _PHASES_OF_PROPOSER)
        if proposer in self._proposals and self._decision is None:
            self._accepted = (proposer, self._proposals[proposer])
            self._tell([proposer], "vote")
            await self._until_heard([proposer], (), _PHASES_OF_PROPOSER)

    async def _propose(self) -> None:
        own = self._membership.rank
        self._promises[own] = self._accepted
        await self._until_heard([rank for rank in self._present if rank > own], self._promises)
        voters = [rank for rank in self._promises if not self._is_out(rank)]
        await self._require_majority(voters)
        if self._decision is not None:
            return
        _, earlier = max(self._promises.values(), key=lambda promise: promise[0])
        roster = earlier or {rank: self._present[rank] for rank in sorted(voters)}
        self._votes.add(own)
        self._tell([rank for rank in voters if rank != own], "propose", roster)
        await self._until_heard(voters, self._votes)
        await self._require_majority(self._votes)
        self._decide(roster)

    def _decide(self, roster: Roster) -> None:
        if self._decision is None:
            self._decision = roster
            # Everyone repeats it, so it reaches all even if the proposer dies while telling them.
            # Even "failed" ranks are told, or they could take our leaving for their majority.
            self._tell(self._membership.others, "decide", roster)

    async def _require_majority(self, voters: Collection[int]) -> None:
        membership = self._membership
        dead: set[int] = set()

        def doubtful() -> set[int]:
            return set(membership.others) - membership.left - dead - set(voters)

        for pause in _PROBE_PAUSES:
            if len(voters) > len(doubtful()) or self._decision is not None:
                break
            await asyncio.sleep(pause)
            suspects = {membership.members[rank]: rank for rank in doubtful() & membership.failed}
            dead.update(suspects[member] for member in await membership.job.proven_dead(suspects))
        self._check_open()
        if len(voters) <= len(doubtful()) and self._decision is None:
            raise AbortedError(
                f"cannot shrink: only {list_ranks(voters)} took part, which is no majority while "
                f"{list_ranks(doubtful())} may still be alive"
            )

    def _check_open(self) -> None:
        if self._membership.group.closed:
            raise AbortedError(CLOSED_WHILE_SHRINKING)

    def _is_out(self, rank: int) -> bool:
        membership = self._membership
        return rank in membership.failed or rank in membership.left or rank in self._resigned

    async def _until_heard(
        self, ranks: Collection[int], heard: Collection[int], timeouts: int = 1
    ) -> None:
        """Wait for word from each of `ranks` that is still in, for a decision, or for the time."""
        await self._until(
            lambda: all(rank in heard or self._is_out(rank) for rank in ranks), timeouts
        )

    async def _until(self, condition: Callable[[], bool], timeouts: int) -> None:
        timeout = self._membership.job.worker._options.timeout
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            self.reconsider()

        loop = asyncio.get_running_loop()
        timer = None if timeout is None else loop.call_later(timeout * timeouts, expire)
        try:
            while True:
                self._check_open()
                if expired or self._decision is not None or condition():
                    return
                self._changed.clear()
                await self._changed.wait()
        finally:
            if timer is not None:
                timer.cancel()

    def _tell(self, ranks: Collection[int], *notice: object) -> None:
        self._membership.notices.send(ranks, "shrink", *notice)
