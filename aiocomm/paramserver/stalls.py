"""Disconnects clients that hold the server's memory without moving, while others wait for it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from aiocomm._fast import survey_call_transfers
from aiocomm.core.worker import Endpoint, Worker

log = logging.getLogger("aiocomm.paramserver")

STALL_SECONDS = 3.0
_LOOKS = 12


class StallWatch:
    """Looks at the transfers only from an `alert` until `is_short` turns false.

    Such a client loses nothing. When it runs again, it reconnects and repeats its calls.
    """

    def __init__(self, worker: Worker, is_short: Callable[[], bool]) -> None:
        self._worker = worker
        self._is_short = is_short
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._seen: dict[Endpoint, tuple[dict[int, int], int]] = {}
        # Clients often stop together, as when their host is suspended, and each is seen to have
        # stopped only at its turn. So once one has, those that were there get little time to start.
        self._suspects: set[Endpoint] = set()

    def alert(self) -> None:
        if self._timer is None and not self._is_closed:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(STALL_SECONDS / _LOOKS, self._look)

    def close(self) -> None:
        self._is_closed = True
        self._seen, self._suspects = {}, set()
        if self._timer is not None:
            self._timer.cancel()

    def _look(self) -> None:
        self._timer = None
        earlier, self._seen = self._seen, {}
        if not self._is_short():
            self._suspects.clear()
            return
        for endpoint in list(self._worker._endpoints):
            if moved := survey_call_transfers(endpoint):
                before, looks = earlier.get(endpoint, ({}, 0))
                # New calls are no sign of life, since a client can make them without reading.
                is_still = before and before.items() <= moved.items()
                self._seen[endpoint] = moved, looks + 1 if is_still else 0
        for endpoint, (moved, looks) in self._seen.items():
            if looks >= _LOOKS:
                self._suspects = set(self._worker._endpoints)
            has_not_started = looks > 0 and not any(moved.values())
            if looks >= _LOOKS or (has_not_started and endpoint in self._suspects):
                log.warning(
                    "disconnecting %r: its transfer stands still, and others are waiting for the "
                    "memory that it holds",
                    endpoint,
                )
                endpoint.abort()
        self.alert()
