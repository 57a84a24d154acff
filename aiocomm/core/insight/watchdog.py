"""Warns of collectives and sends that have waited for `warn_after`.

Its timer runs only from the start of such an operation until a look finds none, so an idle worker
never wakes for it.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Callable

from aiocomm._fast import Engine, critical
from aiocomm.core.connection import Connection
from aiocomm.core.insight.survey import Survey
from aiocomm.units import format_age, format_size

log = logging.getLogger("aiocomm.worker")

# A loop that was blocked runs its timers before it reads what has arrived meanwhile.
_CATCH_UP_SECONDS = 0.02


class Watchdog:
    def __init__(self, engine: Engine, survey: Survey) -> None:
        self._engine = engine
        self._survey = survey
        self._timer: asyncio.TimerHandle | None = None
        # When the send began that each endpoint last had a warning for.
        self._warned: weakref.WeakKeyDictionary[Connection, int] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        if (warn_after := self._engine.options.warn_after) is not None:
            self._warn_after = warn_after
            self._engine.on_possible_delay = self._on_possible_delay

    def stop(self) -> None:
        self._engine.on_possible_delay = None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _on_possible_delay(self) -> None:
        self._call_later(self._warn_after, self._catch_up)

    def _catch_up(self) -> None:
        self._call_later(_CATCH_UP_SECONDS, self._look)

    def _call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        assert self._engine.loop is not None
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._timer = self._engine.loop.call_later(seconds, callback)

    @critical
    def _look(self) -> None:
        self._timer = None
        if self._engine.forked:
            return
        waits = [view.warn_of_delay(self._warn_after) for view in list(self._survey.views)]
        waits += map(self._warn_of_send, self._survey.endpoints())
        if seconds := [wait for wait in waits if wait is not None]:
            self._call_later(min(seconds), self._catch_up)
        else:
            self._engine.on_possible_delay = self._on_possible_delay

    def _warn_of_send(self, endpoint: Connection) -> float | None:
        """Only the oldest gets a warning, since the others usually wait behind it."""
        sends = self._survey.blocked_sends(endpoint)
        if not sends:
            return None
        started, send = sends[0]
        if send.age < self._warn_after:
            return self._warn_after - send.age
        if self._warned.get(endpoint) != started:
            self._warned[endpoint] = started
            what = "a send" if send.kind == "send" else f"a call's {send.kind}"
            log.warning(
                "%s of %s%s to %s has waited %s for %s%s",
                what,
                format_size(send.size or 0),
                "" if send.tag is None else f" with tag {send.tag}",
                endpoint._peer_name,
                format_age(send.age),
                send.waits_for,
                f"; {len(sends) - 1} later ones wait too" if len(sends) > 1 else "",
            )
        return self._warn_after
