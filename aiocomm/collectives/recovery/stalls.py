"""Finding out that a collective has stalled because the ranks differ in their calls.

Messages carry their collective's signature in their tag, so ranks that differ never take each
other's data, and none of them finishes. Each rank that has waited for a while sends its signature
to the next rank. If any two ranks differ, then so do two that are next to each other.
"""

from __future__ import annotations

from collections.abc import Callable

from aiocomm._fast import Group, PlanExecutor
from aiocomm.collectives.recovery.control import ControlMessages
from aiocomm.collectives.recovery.revocation import Revocation
from aiocomm.collectives.signature import RankSignature, mismatch


class Stalls:
    """A `run` counts the executor's runs, of which one collective may have several."""

    def __init__(
        self,
        group: Group,
        executor: PlanExecutor,
        control: ControlMessages,
        revoke: Callable[[Revocation], None],
    ) -> None:
        self._group = group
        self._executor = executor
        self._control = control
        self._revoke = revoke
        self._heard: tuple[int, RankSignature] | None = None

    def on_stall(self) -> None:
        if running := self._executor.running():
            self._control.send([(self._group.rank + 1) % self._group.size], "stalled", *running)
            self._compare()

    def on_neighbours_stall(self, sender: int, run: int, signature: bytes) -> None:
        # It is kept, since this rank may not have entered that run yet.
        self._heard = run, RankSignature(sender, signature)
        self._compare()

    def _compare(self) -> None:
        running = self._executor.running()
        if running is None or self._heard is None:
            return
        (run, own), (their_run, theirs) = running, self._heard
        if run == their_run and own != theirs.signature:
            number = self._group.current_number
            error = mismatch(number, *sorted([RankSignature(self._group.rank, own), theirs]))
            self._revoke(Revocation(number, "mismatch", str(error)))
