"""The server's side of aiocomm's own protocol: admitting parties, and answering their calls."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiocomm._fast import Operand, recycled_array
from aiocomm._kernels.reduce import Reduction, find_reduction
from aiocomm.checkpoints.errors import CheckpointError
from aiocomm.core.worker import Endpoint
from aiocomm.errors import (
    AiocommError,
    ConfigError,
    EndpointClosedError,
    LimitError,
    MismatchError,
    NotSupportedError,
    PeerFailedError,
    ProtocolError,
    StateError,
    TruncatedError,
)
from aiocomm.federated import models, wire
from aiocomm.federated.aggregation import Input, Payload, to_reduce
from aiocomm.federated.coordinator import Coordinator, check_name
from aiocomm.federated.rounds import Outcome

_JOIN_SECONDS = 30.0
_PREDECESSOR_SECONDS = 1.0
_BYTE = np.dtype(np.uint8)


@dataclass(eq=False)
class Session:
    """One party's connection. A party that reconnects presents the same `id` again."""

    endpoint: Endpoint
    rank: int = -1
    id: bytes = b""
    is_resuming: bool = False
    is_owed_answer: bool = False
    closing: Awaitable[Outcome] | None = None
    """What its call waits on. Another session that sends the answer for it clears this."""
    inbox: bytearray = field(default_factory=lambda: bytearray(wire.MAX_CALL_BYTES))
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class Sessions:
    """Runs a session for each connection. `names` has each rank's certificate name, if any."""

    _version = wire.VERSION

    def __init__(self, coordinator: Coordinator, names: Sequence[str] | None) -> None:
        self._coordinator = coordinator
        self._world_size = coordinator.rounds.world_size
        self._saver = coordinator.saver
        self._names = names
        self._log = coordinator.log.event
        self._by_rank: dict[int, Session] = {}
        self._handlers: dict[Session, asyncio.Task[Any]] = {}
        self._is_stopping = False

    def stop(self) -> None:
        """End every handler, but let the results of closed rounds go out first."""
        self._is_stopping = True
        self._coordinator.stop(EndpointClosedError("the federated server was stopped"))
        for session, handler in self._handlers.items():
            if not session.is_owed_answer:
                handler.cancel()

    async def wait_stopped(self, timeout: float | None) -> None:
        if self._handlers:
            await asyncio.wait(self._handlers.values(), timeout=timeout)

    async def handle(self, endpoint: Endpoint) -> None:
        """Admit a party and answer its calls, until it leaves or is refused."""
        handler, session = asyncio.current_task(), Session(endpoint)
        assert handler is not None
        self._handlers[session] = handler
        try:
            if not self._is_stopping:
                await self._admit(session)
                await self._serve(session)
        except (EndpointClosedError, PeerFailedError):
            pass
        except (AiocommError, MemoryError, TimeoutError) as error:
            self._log(
                logging.WARNING,
                "refused %s: %s",
                endpoint._peer_name,
                wire.printable(str(error)),
            )
            with contextlib.suppress(ConnectionError, LimitError):
                await wire.send(endpoint, ["expelled", *wire.describe_error(error)])
        finally:
            del self._handlers[session]
            if self._is_pausing:
                endpoint.abort()  # After an orderly close, the party would not come back.

    @property
    def _is_pausing(self) -> bool:
        """Whether the server is stopping, and its job is to be resumed."""
        return self._is_stopping and self._saver is not None

    # Joining and leaving.

    async def _admit(self, session: Session) -> None:
        try:
            request = await asyncio.wait_for(self._read(session), _JOIN_SECONDS)
        except TimeoutError:
            raise TimeoutError(f"it did not join within {_JOIN_SECONDS:g} s") from None
        match request:
            case ["join", self._version, int(rank), int(size), bytes(key), bool(resuming), *_]:
                session.rank, session.id, session.is_resuming = rank, key, resuming
            case ["join", wire.VERSION | wire.SECURE_VERSION as spoken, *_] if (
                spoken != self._version
            ):
                has_it = "party" if spoken == wire.SECURE_VERSION else "server"
                raise ConfigError(
                    f"only the {has_it} has secure_aggregation=True; set it on the server and on "
                    "every party, or on none"
                )
            case ["join", int(version), *_] if version != self._version:
                raise ProtocolError(
                    f"the party speaks version {version} of the federated protocol and the server "
                    f"{self._version}; install the same aiocomm on both"
                )
            case _:
                raise ProtocolError("this is a federated server; use a FederatedCommunicator")
        if self._names is not None:
            check_name(self._names, rank, session.endpoint.peer.certificate_names)
        if size != self._world_size:
            raise ConfigError(
                f"rank {rank} has a world_size of {size}, and the server {self._world_size}"
            )
        holder = self._by_rank.get(rank)
        if holder is not None and holder.id != session.id:
            # If the party has just restarted, the end of its old connection may not be seen yet.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(holder.gone.wait(), _PREDECESSOR_SECONDS)
        self._coordinator.join(rank, session.id, resuming)
        if replaced := self._by_rank.get(rank):
            replaced.endpoint.abort()
        self._by_rank[rank] = session
        how = "reconnected" if resuming else "joined"
        self._log(logging.INFO, "rank %d %s from %s", rank, how, session.endpoint._peer_name)

    async def _serve(self, session: Session) -> None:
        endpoint, in_order = session.endpoint, False
        # An inline task answers sooner than a Task would. This Task watches for the session's end.
        answering = asyncio.ensure_future(
            endpoint._engine.run(self._answer_calls(session), "party")
        )
        # A receive could watch too. But while one is posted, the engine reads on past a call's
        # head, and must then copy the start of its payload.
        ending = asyncio.ensure_future(endpoint.wait_closed())
        try:
            await asyncio.wait([answering, ending], return_when=asyncio.FIRST_COMPLETED)
            if endpoint.closed:
                in_order = _was_closed_by_party(endpoint)
            else:
                answering.result()
        finally:
            answering.cancel()
            ending.cancel()
            try:
                await asyncio.gather(answering, ending, return_exceptions=True)
                if self._is_pausing:
                    # This delivers the last answer, and shows whether the party has just left.
                    with contextlib.suppress(ConnectionError, StateError):
                        await endpoint.flush()
            finally:
                self._remove(session, in_order)

    def _remove(self, session: Session, in_order: bool) -> None:
        if self._by_rank.get(session.rank) is session:
            del self._by_rank[session.rank]
            if not self._is_stopping:
                self._log(
                    logging.INFO,
                    "rank %d %s",
                    session.rank,
                    "left" if in_order else "lost its connection",
                )
                self._coordinator.depart(session.rank, in_order)
            elif self._is_pausing and _was_closed_by_party(session.endpoint):
                # Without this, a job that finished just before the stop would be resumed.
                self._coordinator.depart(session.rank, in_order=True)
        session.gone.set()

    # Calls.

    # Patterns here and in the client say `int() as n`: on Python 3.11, `int(n)` takes eight
    # times as long, which shows in a small round.

    async def _answer_calls(self, session: Session) -> None:
        if self._saver is not None and not session.is_resuming:
            await self._saver.wait_until_saved()
        await wire.send(session.endpoint, ["welcome", self._version])
        while not self._is_stopping:
            match await self._read(session):
                case ["latest", int() as call, *_]:
                    await self._answer(
                        session, await self._coordinator.catch_up(session.rank, call)
                    )
                case [str() as kind, int() as call, list() as terms, list() as listed]:
                    await self._answer_round(session, kind, call, terms, listed)
                case _:
                    raise ProtocolError(f"rank {session.rank} sent something that is not a call")
            session.is_owed_answer = False

    async def _read(self, session: Session) -> Any:
        try:
            status = await session.endpoint.recv_into(session.inbox, wire.HEAD)
        except (TruncatedError, MismatchError):
            raise ProtocolError("a message is not in the federated protocol") from None
        return wire.unpack(memoryview(session.inbox)[: status.nbytes])

    async def _answer_round(
        self, session: Session, kind: str, call: int, terms: list[Any], listed: list[Any]
    ) -> None:
        payload, destination = await self._receive(session, listed, is_raw=kind == "allreduce")
        session.is_owed_answer = True
        try:
            submitted = self._to_input(session, kind, terms, payload, destination)
            session.closing = self._submit(session, call, submitted)
            del submitted, payload, destination  # Only the round may keep their memory alive.
            outcome = await session.closing
        except (StateError, NotSupportedError, EndpointClosedError, CheckpointError) as error:
            if not self._is_stopping:
                self._log(logging.WARNING, "refused a call: %s", wire.printable(str(error)))
            elif self._is_pausing:
                return  # The party repeats its call when the server is back.
            await wire.send(session.endpoint, ["refused", *wire.describe_error(error)])
        else:
            if session.closing is not None:
                session.closing = None
                has_result = kind == "broadcast" and terms == [session.rank, False]
                await self._answer(session, outcome, has_result)

    def _submit(self, session: Session, call: int, submitted: Input) -> Awaitable[Outcome]:
        return self._coordinator.submit(session.rank, call, submitted)

    async def _receive(
        self, session: Session, listed: list[Any], is_raw: bool
    ) -> tuple[Payload | None, wire.Destination | None]:
        match listed:
            case []:
                return None, None
            case [[bytes() as envelope, bytes() | int() as body]] if len(envelope) <= 1024:
                size, limit = wire.size_of(body), session.endpoint._max_message_bytes
            case _:
                raise ProtocolError(f"rank {session.rank} sent a malformed payload")
        if not 0 <= size <= limit:
            raise LimitError(f"rank {session.rank}'s {size} bytes pass max_message_bytes ({limit})")
        if is_raw and isinstance(body, bytes):
            return Payload(envelope, Operand(bytearray(body))), None
        destination = None if is_raw else wire.destination_for_one([envelope], size)
        contents = (
            Operand(recycled_array((size,), _BYTE))
            if destination is None
            else destination.targets[0]
        )
        await wire.receive(session.endpoint, [body], [contents])
        return Payload(envelope, contents), destination

    def _to_input(
        self,
        session: Session,
        kind: str,
        terms: list[Any],
        payload: Payload | None,
        destination: wire.Destination | None,
    ) -> Input:
        rank = session.rank
        try:
            submitted = self._read_input(session, kind, terms, payload, destination)
        except NotSupportedError as error:
            raise NotSupportedError(f"on the server, {error}") from None
        except Exception as error:  # Decoding a party's bytes can raise anything.
            raise ProtocolError(f"rank {rank} sent a bad {kind[:20]}: {error}") from None
        if submitted is None:
            raise ProtocolError(f"rank {rank} sent a malformed or unknown call, {kind[:20]!r}")
        return submitted

    def _read_input(
        self,
        session: Session,
        kind: str,
        terms: list[Any],
        payload: Payload | None,
        destination: wire.Destination | None,
    ) -> Input | None:
        match kind, terms:
            case "allreduce", [str() as dtype, str() as op] if payload:
                return to_reduce(payload, _reduction(dtype, op))
            case "average", [float() as weight] if (
                payload and destination and 0 <= weight < math.inf
            ):
                return _to_average(payload, destination.result(), weight)
            case "broadcast", [int() as root, bool()] if 0 <= root < self._world_size:
                if (payload is not None) == (session.rank == root):
                    return Input((kind, f"root={root}"), payload)
            case "allgather", [] if payload:
                return Input((kind,), payload)
            case "barrier", [] if not payload:
                return Input((kind,))
        return None

    async def _answer(
        self, session: Session, outcome: Outcome | None, has_result: bool = False
    ) -> None:
        if self._saver is not None:
            try:
                await self._saver.wait_until_saved()
            except CheckpointError as error:
                # A refused call keeps its number, so the party gets the result by calling again.
                return await wire.send(session.endpoint, ["refused", *wire.describe_error(error)])
        if outcome is None:
            return await wire.send(session.endpoint, ["result", 0, [], ["barrier"]])
        limit = session.endpoint._max_message_bytes
        encoded = outcome.answers.get((limit, has_result))
        if encoded is None:
            encoded = await self._encode_answer(outcome, limit, has_result)
            outcome.answers = {(limit, has_result): encoded}
            if not encoded[1] and outcome.kind != "broadcast":
                self._answer_others(outcome, limit, encoded[0])
        await wire.send_encoded(session.endpoint, encoded)

    def _answer_others(self, outcome: Outcome, limit: int, head: bytes) -> None:
        """Send a small answer for the sessions that would wake only in the loop's next turn."""
        for other in self._by_rank.values():
            closing, endpoint = other.closing, other.endpoint
            if (
                isinstance(closing, asyncio.Future)
                and closing.done()
                and not (closing.cancelled() or closing.exception())
                and closing.result() is outcome
                and endpoint._max_message_bytes == limit
            ):
                try:
                    endpoint.send_nowait(head, wire.HEAD)
                except (AiocommError, OSError):
                    continue  # Its own session tries again, and deals with the error.
                other.closing = None

    async def _encode_answer(self, outcome: Outcome, limit: int, has_result: bool) -> wire.Encoded:
        place = [outcome.number, outcome.contributors]
        try:
            payloads = await self._coordinator.payloads_of(outcome)
        except (AiocommError, TimeoutError, MemoryError) as error:
            return wire.encode(["failed", *place, *wire.describe_error(error)], (), limit)
        what = outcome.signature[: 2 if outcome.kind == "allreduce" else 1]
        return wire.encode(["result", *place, what], () if has_result else payloads, limit)


def _was_closed_by_party(endpoint: Endpoint) -> bool:
    is_closed = isinstance(endpoint._receive_error, EndpointClosedError)
    return is_closed and not endpoint.worker._is_closing


@functools.lru_cache(maxsize=256)
def _reduction(dtype: str, op: str) -> Reduction:
    return find_reduction(wire.dtype_named(dtype), op)


def _to_average(payload: Payload, model: Any, weight: float) -> Input:
    found = list(models.leaves(model))
    arrays = [array.reshape(-1) for _, array in found if array is not None]
    if sum(array.nbytes for array in arrays) > payload.contents.nbytes:
        raise ValueError("its arrays overlap")
    signature = ("average", *(description for description, _ in found))
    return Input(signature, payload, arrays=arrays, weight=weight)
