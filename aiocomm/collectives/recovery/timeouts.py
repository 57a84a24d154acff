"""What happens when a collective passes its timeout.

The rank first holds a roll call: it asks all others whether they have entered the collective, so
that the error can name those that have not. Then it revokes the collective.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from aiocomm._fast import Group, critical
from aiocomm.collectives.changes import Changes
from aiocomm.collectives.ranks import list_ranks
from aiocomm.collectives.recovery.control import ControlMessages
from aiocomm.collectives.recovery.revocation import Revocation

_ROLL_CALL_SECONDS = 0.5


@dataclass
class _RollCall:
    number: int
    timeout: float | None
    timer: asyncio.TimerHandle
    answers: dict[int, bool] = field(default_factory=dict)


class Timeouts:
    """The timeouts of one rank's collectives. `others` are the communicator's other ranks."""

    def __init__(
        self,
        group: Group,
        control: ControlMessages,
        others: list[int],
        revoke: Callable[[Revocation], None],
    ) -> None:
        self._group = group
        self._control = control
        self._others = others
        self._revoke = revoke
        self._roll_call: _RollCall | None = None
        self._own_timers: dict[int, asyncio.TimerHandle] = {}
        self._inquiries: dict[Changes, tuple[int, dict[int, bool]]] = {}

    def has_expired(self, number: int) -> bool:
        """Whether this rank is holding a roll call for collective `number`."""
        return self._roll_call is not None and self._roll_call.number == number

    @contextlib.contextmanager
    def own_timeout(self, number: int, seconds: float) -> Iterator[None]:
        """Within the block, give collective `number` `seconds` from now, instead of `timeout`."""
        loop = asyncio.get_running_loop()

        def expire() -> None:
            if self._group.current_number <= number:
                # An earlier collective may be what holds this one up. If that one ends during the
                # roll call, nothing is revoked, so look again afterwards.
                self._own_timers[number] = loop.call_later(2 * _ROLL_CALL_SECONDS, expire)
                self._call_roll(self._group.current_number, seconds)

        self._own_timers[number] = loop.call_later(seconds, expire)
        try:
            yield
        finally:
            self._own_timers.pop(number).cancel()

    def on_deadline(self, number: int, timeout: float | None) -> None:
        """Collective `number` has been running for the communicator's `timeout`."""
        if number not in self._own_timers:
            self._call_roll(number, timeout)

    def on_question(self, sender: int, number: int) -> None:
        self._control.send([sender], "entered", number, self._group.next_number > number)

    async def absent_from(self, number: int, ranks: list[int], seconds: float) -> list[int]:
        """Return those of `ranks` that do not say in time that they have entered `number`."""
        answers: dict[int, bool] = {}
        changes = Changes()
        self._inquiries[changes] = number, answers
        try:
            self._control.send(ranks, "entered?", number)
            await changes.until(lambda: all(rank in answers for rank in ranks), seconds)
        finally:
            del self._inquiries[changes]
        return [rank for rank in ranks if not answers.get(rank)]

    def on_answer(self, sender: int, number: int, has_entered: bool) -> None:
        for changes, (asked_about, answers) in self._inquiries.items():
            if asked_about == number:
                answers[sender] = has_entered
                changes.notify()
        call = self._roll_call
        if call is not None and call.number == number:
            call.answers[sender] = has_entered
            if len(call.answers) == len(self._others):
                self._time_out()

    def end_roll_call(self) -> None:
        call, self._roll_call = self._roll_call, None
        if call is not None:
            call.timer.cancel()

    @critical
    def _call_roll(self, number: int, timeout: float | None) -> None:
        self.end_roll_call()
        timer = asyncio.get_running_loop().call_later(_ROLL_CALL_SECONDS, self._time_out)
        self._roll_call = _RollCall(number, timeout, timer)
        self._control.send(self._others, "entered?", number)

    @critical
    def _time_out(self) -> None:
        call = self._roll_call
        if call is not None and call.number == self._group.current_number:
            absent = [rank for rank in self._others if not call.answers.get(rank)]
            cause = f"{list_ranks(absent)} never entered it, or no longer answered"
            if not absent:
                cause = "every rank had entered it, so it may only need a longer timeout"
            reason = f"collective #{call.number} passed its timeout of {call.timeout:g} s: {cause}"
            self._revoke(Revocation(call.number, "timeout", reason))
        self.end_roll_call()
