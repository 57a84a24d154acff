"""Runs an attempt at secure aggregation between a round's last input and its result.

A round gathers its calls as a clear one does, and stays open while the attempt runs. An attempt
that loses a party which it needs is abandoned, and the round gathers again. Once shares have been
asked for, the round either ends with those contributors or fails: the results for two different
sets would reveal the difference. So the masked sum is saved first, and a restart continues there.
"""

from __future__ import annotations

import asyncio
import copy
import logging
import time
from dataclasses import dataclass

from aiocomm.checkpoints.errors import CheckpointError
from aiocomm.errors import AiocommError, ProtocolError
from aiocomm.federated import wire
from aiocomm.federated.aggregation import Aggregate, Input
from aiocomm.federated.checkpoint import Checkpoint, MaskedSum, Store
from aiocomm.federated.coordinator import Coordinator
from aiocomm.federated.rounds import Outcome, Rounds, name_ranks
from aiocomm.federated.secure.attempt import Attempt, Question, TooFewParties
from aiocomm.federated.secure.layout import Layout


@dataclass(slots=True, eq=False)
class SecureInput(Input):
    layout: Layout | None = None
    refusal: CheckpointError | None = None


class SecureCoordinator(Coordinator):
    def __init__(self, rounds: Rounds, timeout: float | None, store: Store | None = None) -> None:
        super().__init__(rounds, timeout, store=store)
        self.attempt: Attempt | None = None
        self._running: asyncio.Task[None] | None = None
        self._masked_sum: MaskedSum | None = None
        self._first_abandoned: float | None = None
        self._changed = asyncio.Event()
        self._stop_error: Exception | None = None

    def resume(self, checkpoint: Checkpoint) -> None:
        super().resume(checkpoint)
        if (masked := checkpoint.masked_sum) is not None:
            self._masked_sum = masked
            layout = Layout.from_payload(masked.op, masked.outline)
            self._start_attempt(layout, masked.contributors, time.monotonic())

    def join(self, rank: int, session: bytes, resuming: bool = False) -> None:
        super().join(rank, session, resuming)
        if not resuming:
            self.withdraw(rank)

    def depart(self, rank: int, in_order: bool) -> None:
        if in_order:
            self.withdraw(rank)
        super().depart(rank, in_order)

    def withdraw(self, rank: int, error: Exception | None = None) -> None:
        if self.attempt is not None:
            self.attempt.lose(rank)
        super().withdraw(rank, error)

    def stop(self, error: Exception) -> None:
        self._stop_error = error
        self._drop_attempt()
        super().stop(error)

    async def catch_up(self, rank: int, next_call: int) -> Outcome | None:
        self.withdraw(rank)  # Its last call was cancelled, and has taken its secrets with it.
        return await super().catch_up(rank, next_call)

    async def advance(
        self, rank: int, call: int, submitted: Input, is_first: bool
    ) -> Outcome | tuple[Attempt, Question]:
        """Wait for the call's outcome or its next question. After a reply, call this again."""
        while True:
            if isinstance(submitted, SecureInput) and submitted.refusal is not None:
                raise copy.copy(submitted.refusal)
            if (outcome := self.rounds.submit(rank, call, submitted)) is not None:
                break
            if self._stop_error is not None:
                raise copy.copy(self._stop_error)
            changed, is_first = self._changed, False
            if (attempt := self.attempt) is None:
                self._watch_round()
            elif submitted.signature == attempt.layout.signature and rank in attempt.questions:
                return attempt, attempt.questions[rank]
            else:
                if submitted.signature != attempt.layout.signature:
                    attempt.lose(rank)
                attempt.note_waiting()
            await changed.wait()
        if is_first:
            self._log_past(rank, outcome)
        return outcome

    def _wake_parties(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _note_changes(self) -> None:
        if self.rounds.job != self._job:
            self._masked_sum = self._first_abandoned = None
            self._drop_attempt()
        super()._note_changes()

    async def _take_checkpoint(self) -> Checkpoint:
        masked = self._masked_sum  # It must be of the same moment as the job's state.
        return (await super()._take_checkpoint())._replace(masked_sum=masked)

    def _close_round(self) -> None:
        ranks = tuple(sorted(self.rounds.inputs))
        inputs = [self.rounds.inputs[rank] for rank in ranks]
        layout = inputs[0].layout if isinstance(inputs[0], SecureInput) else None
        if layout is None or self.rounds.find_error(ranks, inputs):
            self._first_abandoned = None
            super()._close_round()
            self._wake_parties()
        else:
            assert self._opened is not None
            opened, self._opened = self._opened, None
            self._start_attempt(layout, ranks, opened)

    def _start_attempt(self, layout: Layout, ranks: tuple[int, ...], opened: float) -> None:
        self.attempt = Attempt(layout, self.rounds.world_size, self._timeout, self._wake_parties)
        self._running = asyncio.create_task(self._run(self.attempt, ranks, opened))

    def _drop_attempt(self) -> None:
        if self._running is not None:
            self._running.cancel()
        self.attempt = self._running = None
        self._wake_parties()

    async def _run(self, attempt: Attempt, ranks: tuple[int, ...], opened: float) -> None:
        signature = attempt.layout.signature
        result: Aggregate | Exception | None
        try:
            if self._masked_sum is None:
                needed = self.rounds.parties_needed(signature[0])
                self._masked_sum = await attempt.collect(ranks, needed)
                self.rounds.revision += 1
                if self.saver is not None:
                    await self.saver.wait_until_saved()
            ranks = self._masked_sum.contributors
            result = await attempt.unmask(self._masked_sum)
        except CheckpointError as error:
            result = None  # Nothing has been revealed, so the round stays open.
            self._refuse_calls(error)
        except TooFewParties as shortfall:
            ranks, result = shortfall.remaining, self._error_for(shortfall, signature[0])
        except AiocommError as error:
            result = wire.build_error(type(error).__name__, f"round {self.rounds.number}: {error}")
        except MemoryError:
            result = MemoryError(f"the server had no memory for round {self.rounds.number}")
        except Exception as error:  # Encoding a party's outline again can raise anything.
            result = ProtocolError(f"round {self.rounds.number} failed: {error!r}")
        self.attempt = self._running = self._masked_sum = None
        if result is not None:
            self._first_abandoned = None
            outcome = self.rounds.close_with(signature, ranks, result)
            self._log_outcome(outcome, time.monotonic() - opened)
        self._wake_parties()

    def _refuse_calls(self, error: CheckpointError) -> None:
        for submitted in self.rounds.inputs.values():
            if isinstance(submitted, SecureInput):
                submitted.refusal = copy.copy(error)
        self.rounds.inputs.clear()
        self.rounds.revision += 1  # A later write may have saved the abandoned sum.
        self._first_abandoned = None

    def _error_for(self, shortfall: TooFewParties, kind: str) -> Exception | None:
        """Return the round's error, or None if it may gather its parties again."""
        missing = name_ranks(set(range(self.rounds.world_size)).difference(shortfall.remaining))
        what = f"round {self.rounds.number} ({kind})"
        now = time.monotonic()
        self._first_abandoned = self._first_abandoned or now
        has_time = self._timeout is None or now - self._first_abandoned <= self._timeout
        if self._masked_sum is None and not shortfall.is_overdue and has_time:
            self.log.event(
                logging.INFO, "%s: %s lost %s, and starts again", self._name, what, missing
            )
            return None
        return TimeoutError(
            f"{what} could not finish the {shortfall.step} step of secure aggregation without "
            f"{missing}, as it needs {shortfall.needed} parties; check on those parties, or raise "
            "the server's round timeout"
        )
