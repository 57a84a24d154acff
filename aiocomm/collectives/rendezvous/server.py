"""The rendezvous server, which collects every rank's address record and sends all of them back."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any, Unpack

from aiocomm._system.cpython.loop_closing import Event
from aiocomm.collectives.ranks import MAX_WORLD_SIZE, list_ranks
from aiocomm.collectives.rendezvous.records import RECORDS_OUTCOME, version_conflict
from aiocomm.collectives.rendezvous.vacancies import Vacancies
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.keywords import WorkerOptions
from aiocomm.tls import TLS


def new_worker(
    token: str | bytes | None, tls: TLS | None, /, **options: Unpack[WorkerOptions]
) -> Worker:
    """Make a worker for either side of a rendezvous, whatever the environment sets for ranks."""
    options["token"], options["tls"], options["fabric"] = token, tls, "off"
    options.update(
        {"shared_memory": False, "spin": 0, "capabilities": "all", "max_message_bytes": "1GiB"}
    )
    worker = Worker(**options)
    worker._is_reported = False
    return worker


async def serve(
    worker: Worker, just_one: bool, linger: float | None, vacancies: Vacancies | None = None
) -> None:
    """Answer the ranks that connect to `worker`, which must be listening.

    With `just_one`, this returns when every rank has had the outcome of the first rendezvous, or
    `linger` seconds after that outcome. Otherwise it holds one rendezvous after another.
    """
    server = _Server(just_one, vacancies)
    serving = asyncio.create_task(worker.serve(server.answer))
    try:
        await asyncio.shield(server.current.outcome if just_one else serving)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(server.all_answered.wait(), linger)
    finally:
        serving.cancel()
        await asyncio.wait([serving])


class _Rendezvous:
    """One gathering of records.

    Its outcome is the message that each rank gets: `[RECORDS_OUTCOME, records]`, or else the kind
    of an error, its text, and for a failed rank that rank's number.
    """

    def __init__(self) -> None:
        self.world_size = 0
        self.records: dict[int, Any] = {}
        self.answered = 0
        self.has_succeeded = False
        self.outcome: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()

    def conclude(self, *outcome: object) -> None:
        """Set the outcome, unless there is one already."""
        if not self.outcome.done():
            self.outcome.set_result(list(outcome))

    def enter(self, rank: int, world_size: int, record: Any) -> None:
        if self.records and world_size != self.world_size:
            self.conclude(
                "config",
                f"the ranks differ on the world size: rank {next(iter(self.records))} says "
                f"{self.world_size}, and rank {rank} says {world_size}",
            )
        elif rank in self.records:
            self.conclude("config", f"two processes claim to be rank {rank}; give each its own")
        else:
            self.world_size = world_size
            self.records[rank] = record
            if len(self.records) < world_size or self.outcome.done():
                return
            if conflict := version_conflict(self.records):
                self.conclude("config", conflict)
            else:
                self.has_succeeded = True
                self.conclude(
                    RECORDS_OUTCOME, [self.records[member] for member in range(world_size)]
                )

    def expire(self, timeout: float) -> None:
        missing = list_ranks(set(range(self.world_size)) - set(self.records))
        self.conclude("timeout", f"{missing} had not joined the rendezvous after {timeout:g} s")


class _Server:
    def __init__(self, just_one: bool, vacancies: Vacancies | None) -> None:
        self._vacancies = vacancies
        self.current = _Rendezvous()
        self.all_answered = Event()
        self._just_one = just_one

    async def answer(self, endpoint: Endpoint) -> None:
        """Take one rank's record, and send it the outcome once there is one."""
        match await endpoint.recv():
            case [
                int(rank),
                int(size),
                float() | None as timeout,
                float() | None as remaining,
                record,
            ] if 0 <= rank < size <= MAX_WORLD_SIZE:
                if self.current.outcome.done() and not self._just_one:
                    self.current = _Rendezvous()
            case ["vacancy", int(place), int(size), str(address), bool(is_stranded)]:
                answer: list[object] = ["found"]
                if self._vacancies is not None:
                    answer = await self._vacancies.answer(place, size, address, is_stranded)
                return await endpoint.send(answer)
            case _:
                return
        joined = self.current
        if joined.has_succeeded:
            await endpoint.send(["config", f"the rendezvous is over, and had another rank {rank}"])
            return
        joined.enter(rank, size, record)
        if joined.has_succeeded and self._vacancies is not None:
            self._vacancies.on_founding(joined.records)
        gone = asyncio.create_task(endpoint.wait_closed())
        waits: list[asyncio.Future[Any]] = [joined.outcome, gone]
        try:
            done, _ = await asyncio.wait(waits, timeout=remaining, return_when="FIRST_COMPLETED")
            if not done:
                joined.expire(timeout or 0)
            # If there is still no outcome, the wait ended because this rank's connection did.
            joined.conclude("failed", f"rank {rank} failed during the rendezvous", rank)
            await endpoint.send(joined.outcome.result())
            await gone
        finally:
            gone.cancel()
            joined.answered += 1
            if joined.answered >= joined.world_size:
                self.all_answered.set()
