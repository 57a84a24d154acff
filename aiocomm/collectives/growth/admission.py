"""The members' side of `grow`, once a newcomer may be waiting or one must be waited for.

It goes in rounds. The members tell each other who waits at their doors. The lowest member that has
a newcomer becomes its *sponsor*, makes sure that it is ready, and sends it the list of all ranks.
Everyone connects the new communicator, and the members agree on the verdict. A newcomer that fails
on the way costs only another round.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from aiocomm.collectives.contexts import Contexts
from aiocomm.collectives.entrance.door import ANSWER_SECONDS
from aiocomm.collectives.lifecycle import CommunicatorLifecycle
from aiocomm.collectives.parts import share
from aiocomm.collectives.rendezvous.records import read_record
from aiocomm.collectives.signature import sign
from aiocomm.collectives.supervisor import AgreedError
from aiocomm.errors import AbortedError, AiocommError

_C = TypeVar("_C", bound=CommunicatorLifecycle)

_CONNECT_SECONDS = 30.0
_ROUNDS_WITHOUT_COUNT = 3


class Admission(Generic[_C]):
    """One member's part in one `grow`. `run` is the coroutine of that collective."""

    def __init__(self, parent: _C, count: int | None) -> None:
        self._parent = parent
        self._count = count
        self._job, self._door = parent._job, parent._job.door
        self._membership = parent._membership
        self._options = parent._engine.options
        self._signature = sign("grow", self._options.reproducible, count or 0)

    async def run(self) -> _C | None:
        loop, timeout = asyncio.get_running_loop(), self._options.timeout
        deadline = None if timeout is None else loop.time() + timeout
        self._number = self._parent._group.current_number
        with contextlib.ExitStack() as stack:
            for round_number in itertools.count():
                await self._door.let_knocks_end()
                here = self._waiting_here()
                reports = await self._share(
                    [here, deadline is not None and loop.time() >= deadline]
                )
                if round_number == 0 and timeout is not None:
                    # Every member has entered, so the usual timeout would only cut the wait short.
                    longest = 3 * (timeout + ANSWER_SECONDS)
                    stack.enter_context(self._membership.own_timeout(self._number, longest))
                sponsors = _choose_sponsors([waiting for waiting, _ in reports], self._count)
                are_enough = len(sponsors) >= (self._count or 1)
                if are_enough and (child := await self._attempt(sponsors)) is not None:
                    return child
                if self._count is None:
                    if not are_enough or round_number + 1 == _ROUNDS_WITHOUT_COUNT:
                        break
                elif any(is_late for _, is_late in reports):
                    raise AgreedError(self._too_few(0 if are_enough else len(sponsors)))
                elif not are_enough:
                    await self._sleep(round_number, here, deadline and deadline - loop.time())
        return None

    async def _share(self, value: object) -> list[Any]:
        return await share(self._parent, self._signature, value)

    def _waiting_here(self) -> list[int]:
        waiting = self._door.waiting(self._membership.key)
        return [member for member in waiting if member not in self._membership.peers.ranks]

    def _too_few(self, ready: int) -> TimeoutError:
        return TimeoutError(
            f"grow({self._count}) admitted nobody, because too few newcomers ({ready}) were "
            f"ready after {self._options.timeout:g} s; the communicator still works"
        )

    async def _sleep(self, round_number: int, reported: list[int], seconds: float | None) -> None:
        """Wait until any member has a new visitor or has passed its deadline."""
        membership, mark = self._membership, (self._number, round_number)
        await self._door.changes.until(
            lambda: membership.woken_from >= mark or set(self._waiting_here()).difference(reported),
            seconds,
        )
        membership.wake_neighbours(*mark)

    async def _attempt(self, sponsors: Mapping[int, int]) -> _C | None:
        own = [member for member, sponsor in sponsors.items() if sponsor == self._parent._rank]
        with self._door.reserving(own) as free:
            return await self._admit(sponsors, free)

    async def _admit(self, sponsors: Mapping[int, int], own: list[int]) -> _C | None:
        parent, door = self._parent, self._door
        candidates = [*parent._members, *sponsors]
        with Contexts.open(self._job, candidates) as contexts:
            ready = await door.ask(own, candidates)
            answers = await self._share([contexts.first, {k: list(v) for k, v in ready.items()}])
            found = {member: record for _, each in answers for member, record in each.items()}
            records = {member: read_record(found[member]) for member in sponsors if member in found}
            if len(records) < (self._count or 1):
                return None
            self._job.learn_records(records)
            members = [*parent._members, *records]
            firsts = [first for first, _ in answers] + [r.first_context for r in records.values()]
            child = parent._grown(contexts, members, firsts)
        plan = [members, firsts, child._records(), parent._world_size]
        for member in ready:
            door.tell(member, "plan", *plan)
        is_admitted = False
        try:
            with parent._owning(child):
                is_admitted = await self._connect(child, list(ready)) and await self._agree(child)
        finally:
            for member in ready:
                door.tell(member, "verdict", is_admitted)
        if not is_admitted:
            child._leave(in_order=True)
            self._check_parent()
            return None
        self._membership.note_growth()
        for member in records:
            door.dismiss(member)
        return child

    async def _connect(self, child: _C, sponsored: list[int]) -> bool:
        """Every member is here, so a long wait means that a newcomer has stopped or has left."""
        engine, supervisor = child._engine, child._membership.supervisor

        async def watch() -> None:
            timeout = self._options.timeout
            await self._door.changes.until(
                lambda: not all(map(self._door.is_here, sponsored)),
                min(_CONNECT_SECONDS, timeout or _CONNECT_SECONDS),
            )
            if not connecting.done():
                supervisor.abort("has lost a newcomer")

        connecting = child._connect()
        watching = engine.run(watch(), "grow")
        watching.release()
        try:
            await connecting
        except (AiocommError, OSError):
            return False
        finally:
            watching.cancel()
        return True

    async def _agree(self, child: _C) -> bool:
        verdict = child._membership.verdict
        assert verdict is not None
        child._engine.run(verdict.vote(), "grow").release()
        while verdict.outcome is None and not verdict.is_in_doubt:
            # Others may have decided by now, so a failure of the parent must not end the wait.
            try:
                await self._door.changes.until(
                    lambda: verdict.outcome is not None or verdict.is_in_doubt
                )
            except (AiocommError, OSError):
                if verdict.is_closed:
                    raise
        if verdict.outcome is None:
            self._check_parent()
            raise AbortedError("too few members could be reached to agree on the newcomers")
        return verdict.outcome

    def _check_parent(self) -> None:
        if self._number >= self._parent._group.revoked_from:
            raise self._membership.supervisor.error_for(self._number)


def _choose_sponsors(waiting_by_rank: list[list[int]], count: int | None) -> dict[int, int]:
    """Return the sponsor's rank for each of at most `count` newcomers."""
    sponsors: dict[int, int] = {}
    for rank, waiting in enumerate(waiting_by_rank):
        for member in waiting:
            sponsors.setdefault(member, rank)
    return dict(itertools.islice(sponsors.items(), count))
