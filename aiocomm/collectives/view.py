"""A communicator's part in `pending()`, in warnings of delays, and in `aiocomm status`."""

from __future__ import annotations

import concurrent.futures
import hashlib
import logging
import os
import time
from collections.abc import Callable
from typing import Any

from aiocomm._fast import critical
from aiocomm.collectives.job import Job
from aiocomm.collectives.membership import Membership
from aiocomm.collectives.ranks import list_ranks
from aiocomm.core.connection import Connection
from aiocomm.core.insight.survey import age_of
from aiocomm.core.records import Pending
from aiocomm.messages import ANY
from aiocomm.units import format_age

log = logging.getLogger("aiocomm.communicator")

# Asking a rank connects to it. In a larger world, only the ranks after an absent one ask all.
_MOST_THAT_ALL_ASK = 32
_WARNING_SECONDS = 0.5
_REPORT_SECONDS = 0.2
_REPORTED_AFTER_SECONDS = 0.2


class CommunicatorView:
    """It is a `View` of the worker's survey."""

    def __init__(self, job: Job, membership: Membership) -> None:
        self._job = job
        self._membership = membership
        self._peers, self._group = membership.peers, membership.supervisor.group
        self._warned_of = -1

    def collectives(self) -> list[Pending]:
        rows = self._group.survey()
        return [Pending(name, None, number, size, age_of(at)) for name, number, size, at in rows]

    def rank_of(self, endpoint: Connection | None, context: int, is_outgoing: bool) -> Any:
        peers = self._peers
        rank = ANY if endpoint is None else peers.ranks.get(endpoint._job_rank or 0)
        if rank is None or (endpoint is not None and endpoint._job_rank is None):
            return None
        receiver = rank if is_outgoing and isinstance(rank, int) else peers.rank
        return rank if context == peers.first_context(receiver) else None

    def warn_of_delay(self, warn_after: float) -> float | None:
        running = self._running()
        if running is None:
            return None
        if running.age < warn_after:
            return warn_after - running.age
        if running.tag is not None and running.tag != self._warned_of:
            self._warned_of = running.tag
            self._job.worker._engine.run(self._warn(running.tag), "warning").release()
        return warn_after

    def start_report(self) -> Callable[[float], dict[str, Any]]:
        """This and its result run on another thread. The result takes the deadline."""
        peers, records = self._peers, dict(self._job.records)
        here = records[self._job.rank].machine
        known = [records.get(member) for member in peers.members]
        pids = [record.pid if record and record.machine == here else None for record in known]
        remote = [rank for rank in peers.others if pids[rank] is None]
        absent: concurrent.futures.Future[list[int]] = concurrent.futures.Future()
        running = self._running()

        async def ask(number: int) -> None:
            absent.set_result(await self._absent_from(number, remote, _REPORT_SECONDS) or [])

        if asks := bool(remote and running and running.age > _REPORTED_AFTER_SECONDS):
            engine, number = self._job.worker._engine, self._group.current_number
            engine.call_from_finalizer(
                critical(lambda: engine.run(ask(number), "status").release())
            )

        def finish(deadline: float) -> dict[str, Any]:
            concurrent.futures.wait([absent] * asks, max(0, deadline - time.monotonic()))
            running = self._running()
            return {
                "id": self._identity(known[0].address if known[0] else ""),
                "rank": peers.rank,
                "world_size": peers.size,
                "entered": self._group.next_number,
                "running": running and [running.kind, running.tag, running.age],
                "pids": pids,
                "absent_elsewhere": absent.result() if absent.done() else None,
                "failed_ranks": sorted(self._membership.failed),
            }

        return finish

    def _identity(self, first_address: str) -> str:
        """Text that is the same on all of this communicator's ranks."""
        peers = self._peers
        contexts = list(map(peers.first_context, range(peers.size)))
        origin = repr([first_address.rpartition("/")[2], peers.members, contexts])
        return hashlib.sha256(origin.encode()).hexdigest()[:12]

    def _running(self) -> Pending | None:
        """The collective under way, whose age counts from when it could begin."""
        for name, number, size, _ in self._group.survey()[:1]:
            return Pending(name, None, number, size, age_of(self._group.started))
        return None

    async def _absent_from(self, number: int, ranks: list[int], seconds: float) -> list[int] | None:
        """Return None if it is for another rank to ask."""
        timeouts, rank = self._membership.supervisor.timeouts, self._peers.rank
        if len(ranks) > _MOST_THAT_ALL_ASK and rank > 0:
            seconds /= 2
            if not await timeouts.absent_from(number, [rank - 1], seconds):
                return None
        return await timeouts.absent_from(number, ranks, seconds)

    async def _warn(self, number: int) -> None:
        absent = await self._absent_from(number, self._peers.others, _WARNING_SECONDS)
        running = self._running()
        if absent is None or running is None or running.tag != number:
            return
        cause = "and every rank has entered it"
        if absent:
            verbs = (
                "has not entered it, or does" if len(absent) == 1 else "have not entered it, or do"
            )
            cause = f"and {list_ranks(absent)} {verbs} not answer"
        log.warning(
            "%s #%d has waited %s on rank %d, %s; `aiocomm status %d` shows more",
            running.kind,
            number,
            format_age(running.age),
            self._peers.rank,
            cause,
            os.getpid(),
        )
