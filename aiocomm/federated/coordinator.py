"""Runs the round state machine on an event loop: deadlines, waiting parties and the log."""

from __future__ import annotations

import asyncio
import copy
import logging
import time
from collections.abc import Collection, Sequence

from aiocomm.errors import AuthenticationError
from aiocomm.federated.aggregation import Input, Payload
from aiocomm.federated.checkpoint import Checkpoint, Store
from aiocomm.federated.log import JobLog
from aiocomm.federated.rounds import Outcome, Rounds
from aiocomm.federated.saver import Saver

_WAIT_FOR_JOB_END_SECONDS = 2.0


class Coordinator:
    """Drives `rounds` for one port. `timeout` is a round's, and `label` names a job in the log.

    With a `store`, whoever answers a party must first await `saver.wait_until_saved()`.
    """

    def __init__(
        self, rounds: Rounds, timeout: float | None, label: str = "job", store: Store | None = None
    ) -> None:
        self.rounds = rounds
        self.saver = None if store is None else Saver(store, rounds, self._take_checkpoint)
        self.log = JobLog(rounds.world_size)
        self._timeout = timeout
        self._label = label
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[int, asyncio.Future[Outcome]] = {}
        self._opened: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._job = rounds.job
        self._job_ended = asyncio.Event()
        self._arithmetic = asyncio.Lock()

    def resume(self, checkpoint: Checkpoint) -> None:
        self.rounds.resume(checkpoint.job)
        self._job = self.rounds.job
        self.log.event(logging.INFO, "%s resumes at round %d", self._name, self.rounds.number)

    def join(self, rank: int, session: bytes, resuming: bool = False) -> None:
        self.rounds.join(rank, session, resuming)
        self._note_changes()

    def depart(self, rank: int, in_order: bool) -> None:
        self._waiters.pop(rank, None)
        self.rounds.depart(rank, in_order)
        self._note_changes()

    def withdraw(self, rank: int, error: Exception | None = None) -> None:
        """Take back the party's input. If it still waits, it gets `error`."""
        waiter = self._waiters.pop(rank, None)
        if waiter is not None and error is not None and not waiter.done():
            waiter.set_exception(copy.copy(error))
        self.rounds.withdraw(rank)
        self._note_changes()

    def stop(self, error: Exception) -> None:
        self.log.flush()
        for rank in list(self.rounds.inputs):
            self.withdraw(rank, error)
        if self._timer is not None:
            self._timer.cancel()

    async def catch_up(self, rank: int, next_call: int) -> Outcome | None:
        if self.rounds.may_be_early(rank):
            # Wait, or the first party of the next job would start from this job's model.
            ended = asyncio.ensure_future(self._job_ended.wait())
            try:
                await asyncio.wait([ended], timeout=_WAIT_FOR_JOB_END_SECONDS)
            finally:
                ended.cancel()
        return self.rounds.catch_up(rank, next_call)

    def submit(self, rank: int, call: int, submitted: Input) -> asyncio.Future[Outcome]:
        """Submit a party's input, and return a future that is done when its round has closed."""
        waiter: asyncio.Future[Outcome] = self._loop.create_future()
        past = self.rounds.submit(rank, call, submitted)
        if past is not None:
            self._log_past(rank, past)
            waiter.set_result(past)
            return waiter
        self._waiters[rank] = waiter
        self._watch_round()
        return waiter

    def _watch_round(self) -> None:
        """After an input, start the open round's clock, or close the round if it is complete."""
        if self._opened is None:
            self._opened = time.monotonic()
            if self._timer is None and self._timeout is not None:
                self._timer = self._loop.call_later(self._timeout, self._on_timer)
        if self.rounds.is_complete:
            self._close_round()

    async def payloads_of(self, outcome: Outcome) -> list[Payload]:
        """Return the round's result, or raise its error."""
        await self._compute(outcome)
        if isinstance(outcome.result, Exception):
            raise copy.copy(outcome.result)
        return outcome.result.payloads

    async def _compute(self, outcome: Outcome) -> None:
        """Finish the round's arithmetic, one step in each turn of the loop."""
        result = outcome.result
        if isinstance(result, Exception) or result.steps is None:
            return
        # Any caller continues the computation, so it does not depend on one party's connection.
        async with self._arithmetic:
            try:
                for _ in result.steps:
                    await asyncio.sleep(0)
            except MemoryError:
                outcome.result = MemoryError(f"the server had no memory for round {outcome.number}")

    async def _take_checkpoint(self) -> Checkpoint:
        state = self.rounds.state()
        for outcome in filter(None, (*state.closed, state.latest)):
            await self._compute(outcome)
        return Checkpoint(state)

    @property
    def _name(self) -> str:
        return f"{self._label} {self._job}"

    def _note_changes(self) -> None:
        if not self.rounds.inputs:
            self._opened = None
        if self.rounds.job != self._job:
            self.log.event(logging.INFO, "%s has ended", self._name)
            self._job = self.rounds.job
            self._job_ended.set()
            self._job_ended = asyncio.Event()
        if self.saver is not None:
            self.saver.save_soon()

    def _on_timer(self) -> None:
        # One timer serves many quick rounds, which is cheaper than a timer for each.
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
        self._log_outcome(outcome, seconds)

    def _log_past(self, rank: int, past: Outcome) -> None:
        how = "repeated its call" if rank in past.contributors else "came late"
        self.log.event(
            logging.INFO, "%s: rank %d %s, and gets round %d", self._name, rank, how, past.number
        )

    def _log_outcome(self, outcome: Outcome, seconds: float) -> None:
        if isinstance(outcome.result, Exception):
            self.log.event(logging.WARNING, "%s: %s", self._name, outcome.result)
        else:
            self.log.round(self._name, outcome, outcome.result.nbytes, seconds)


def check_name(names: Sequence[str] | None, rank: int, certified: Collection[str]) -> None:
    """Raise unless a party with these names in its certificate may speak as `rank`."""
    if names is None or not 0 <= rank < len(names):
        return
    if names[rank].lower() not in map(str.lower, certified):
        # The error does not name the rank's owner, since parties need not know of each other.
        raise AuthenticationError(
            f"a certificate for {sorted(certified)} may not speak as rank {rank}; use the rank "
            "that the server's names give it"
        )
