"""The record by which a server tells a repeated gradient from a new one."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from aiocomm.errors import StateError

MAX_CLIENTS_REMEMBERED = 16384


class AppliedGradients:
    """The number of each client's last applied gradient, for the clients that were heard last.

    Attributes:
        clock: The sum of the step counts of the server's parts. Each gradient advances it, and a
            checkpoint restores it.
    """

    def __init__(self, pairs: Sequence[Sequence[int]] = (), clock: int = 0) -> None:
        self.clock = clock
        # A checkpoint does not say when each was applied, so take the latest that it can have been.
        self._last = OrderedDict(
            (client, (number, latest))
            for latest, (client, number) in enumerate(pairs, clock - len(pairs) + 1)
        )

    def pairs(self) -> list[tuple[int, int]]:
        """Return each client with its number, the most recent client last."""
        return [(client, number) for client, (number, _) in self._last.items()]

    def includes(self, client: int, number: int, is_retry: bool, sent_after: int | None) -> bool:
        """Return whether a gradient has been applied, or raise if that cannot be known.

        `sent_after` is what the clock had reached before the gradient was first sent, if known.
        """
        if (last := self._last.get(client)) is not None:
            return number <= last[0]
        if is_retry and len(self._last) >= MAX_CLIENTS_REMEMBERED:
            _, remembered_from = next(iter(self._last.values()))
            if sent_after is None or sent_after < remembered_from:
                raise StateError(
                    f"{MAX_CLIENTS_REMEMBERED} other clients have sent gradients since this one's "
                    "last, so it cannot tell whether this gradient was applied; it is dropped"
                )
        return False

    def add(self, client: int, number: int, steps: int) -> None:
        self.clock += steps
        self._last[client] = number, self.clock
        self._last.move_to_end(client)
        if len(self._last) > MAX_CLIENTS_REMEMBERED:
            self._last.popitem(last=False)
