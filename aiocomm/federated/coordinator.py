"""The state machine on an event loop: its deadline, the parties who wait, and the log."""

from __future__ import annotations

import asyncio
import copy
import logging
import time
from collections.abc import Collection, Sequence

from aiocomm.errors import AuthenticationError
from aiocomm.federated.contributions import Contribution, Piece
from aiocomm.federated.journal import Journal
from aiocomm.federated.rounds import Outcome, Rounds

_WAIT_FOR_JOB_END_SECONDS = 2.0


class Coordinator:
    def __init__(self, rounds: Rounds, timeout: float | None, label: str = "job") -> None:
        self.rounds = rounds
        self.journal = Journal(rounds.world_size)
        self._timeout = timeout
        self._label = label
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[int, asyncio.Future[Outcome]] = {}
        self._opened: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._job = rounds.job
        self._job_ended = asyncio.Event()
        self._arithmetic = asyncio.Lock()

    def join(self, rank: int, session: bytes, resuming: bool = False) -> None:
        self.rounds.join(rank, session, resuming)
        self._follow()

    def depart(self, rank: int, in_order: bool) -> None:
        self._waiters.pop(rank, None)
        self.rounds.depart(rank, in_order)
        self._follow()

    def withdraw(self, rank: int, error: Exception | None = None) -> None:
        """Take back the party's contribution. If it still waits, it gets `error`."""
        waiter = self._waiters.pop(rank, None)
        if waiter is not None and error is not None and not waiter.done():
            waiter.set_exception(copy.copy(error))
        self.rounds.withdraw(rank)
        self._follow()

    def stop(self, error: Exception) -> None:
        self.journal.flush()
        for rank in list(self.rounds.arrivals):
            self.withdraw(rank, error)
        if self._timer is not None:
            self._timer.cancel()

    async def catch_up(self, rank: int, next_call: int) -> Outcome | None:
        if self.rounds.may_be_early(rank):
            # Or the first party of the next job would start from this job's model.
            ended = asyncio.ensure_future(self._job_ended.wait())
            try:
                await asyncio.wait([ended], timeout=_WAIT_FOR_JOB_END_SECONDS)
            finally:
                ended.cancel()
        return self.rounds.catch_up(rank, next_call)

    def contribute(self, rank: int, call: int, brought: Contribution) -> asyncio.Future[Outcome]:
        """The future is done when the call's round has closed."""
        waiter: asyncio.Future[Outcome] = self._loop.create_future()
        past = self.rounds.arrive(rank, call, brought)
        if past is not None:
            how = "repeated its call" if rank in past.contributors else "came late"
            self.journal.event(
                logging.INFO,
                "%s: rank %d %s, and gets round %d",
                self._name,
                rank,
                how,
                past.number,
            )
            waiter.set_result(past)
            return waiter
        self._waiters[rank] = waiter
        if self._opened is None:
            self._opened = time.monotonic()
            if self._timer is None and self._timeout is not None:
                self._timer = self._loop.call_later(self._timeout, self._on_timer)
        if self.rounds.is_complete:
            self._close_round()
        return waiter

    async def pieces_of(self, outcome: Outcome) -> list[Piece]:
        """The round's result, worked out between turns of the loop; or its error, raised."""
        result = outcome.verdict
        if isinstance(result, Exception):
            raise copy.copy(result)
        # Whoever needs the result does the work, so it survives any party's going.
        async with self._arithmetic:
            try:
                for _ in result.steps:
                    await asyncio.sleep(0)
            except MemoryError:
                outcome.verdict = MemoryError(
                    f"the server had no memory for round {outcome.number}"
                )
        if isinstance(outcome.verdict, Exception):
            raise copy.copy(outcome.verdict)
        return result.pieces

    @property
    def _name(self) -> str:
        return f"{self._label} {self._job}"

    def _follow(self) -> None:
        if not self.rounds.arrivals:
            self._opened = None
        if self.rounds.job != self._job:
            self.journal.event(logging.INFO, "%s has ended", self._name)
            self._job = self.rounds.job
            self._job_ended.set()
            self._job_ended = asyncio.Event()

    def _on_timer(self) -> None:
        # One timer outlasts many quick rounds, which is cheaper than one for each.
        self._timer = None
        if self._opened is not None and self._timeout is not None:
            left = self._opened + self._timeout - time.monotonic()
            if left > 0:
                self._timer = self._loop.call_later(left, self._on_timer)
            else:
                self._close_round()

    def _close_round(self) -> None:
        assert self._opened is not None
        seconds, self._opened = time.monotonic() - self._opened, None
        outcome = self.rounds.close()
        for waiter in self._waiters.values():
            if not waiter.done():
                waiter.set_result(outcome)
        self._waiters.clear()
        if isinstance(outcome.verdict, Exception):
            self.journal.event(logging.WARNING, "%s: %s", self._name, outcome.verdict)
        else:
            self.journal.round(self._name, outcome, outcome.verdict.nbytes, seconds)


def check_name(names: Sequence[str] | None, rank: int, certified: Collection[str]) -> None:
    """Raise unless a party with these names in its certificate may speak as `rank`."""
    if names is None or not 0 <= rank < len(names):
        return
    if names[rank].lower() not in map(str.lower, certified):
        # Whose rank it is stays unsaid: parties need not know of each other.
        raise AuthenticationError(
            f"a certificate for {sorted(certified)} may not speak as rank {rank}; use the rank "
            "that the server's names give it"
        )
