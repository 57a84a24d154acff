"""Whether the communicator that a `grow` has connected counts, though ranks may die meanwhile.

It counts if every member has connected it. A member that has not vetoes it. The others find out
with an `Agreement`, whose roster is whole or not, so all that live get the same answer. Newcomers
have no vote, since they must not outnumber the job. They only hear the result.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from aiocomm.collectives.changes import Changes
from aiocomm.collectives.peers import Peers
from aiocomm.collectives.recovery.agreement import Agreement
from aiocomm.collectives.recovery.control import ControlMessages
from aiocomm.errors import AbortedError


class Verdict:
    """One rank's part. The first `size` ranks of the new communicator are the members.

    It is the `Electorate` of its agreement. `changes` is notified of the outcome.
    """

    def __init__(
        self,
        peers: Peers,
        control: ControlMessages,
        size: int,
        timeout: float | None,
        changes: Changes,
    ) -> None:
        self.rank, self.size, self.timeout = peers.rank, size, timeout
        self.others = [rank for rank in range(size) if rank != self.rank]
        self.is_member = self.rank < size
        self.is_closed = False
        self.outcome: bool | None = None
        self.is_in_doubt = False
        """Whether this member has voted, and cannot reach enough others to learn the outcome."""
        self._peers = peers
        self._control = control
        self._changes = changes
        self._has_voted = False
        self._agreement = Agreement(self)

    async def vote(self) -> None:
        """Say that this member has connected, and take part until the outcome is known."""
        self._has_voted = True
        try:
            await self._agreement.run(0)
        except AbortedError:
            self.is_in_doubt = self.outcome is None
            self._changes.notify()

    def close(self) -> None:
        self.is_closed = True
        if self.is_member and not self._has_voted and self.outcome is None:
            self.tell(self.others, "decide", {})
        self._agreement.resign()
        self._agreement.reconsider()

    def tell(self, ranks: Iterable[int], *message: Any) -> None:
        if message[0] == "decide":
            self.learn(len(message[1]) == self.size)
            # A refusal is not worth a connection: the newcomer goes on waiting either way.
            reached = self._peers.others if self.outcome else self._peers.connected()
            ranks = [*ranks, *(rank for rank in reached if rank >= self.size)]
        self._control.send(ranks, "grow", *message)

    def on_message(self, sender: int, message: list[Any]) -> None:
        if self.is_member:
            self._agreement.on_message(sender, message)
            return
        match message:
            case ["decide", dict(roster)]:
                self.learn(len(roster) == self.size)

    def learn(self, outcome: bool) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._changes.notify()

    def on_unreachable(self, rank: int) -> None:
        if rank < self.size:
            self._agreement.on_unreachable(rank)

    def on_gone(self, ranks: Iterable[int]) -> None:
        self._agreement.on_gone(rank for rank in ranks if rank < self.size)
