"""A party's side of aiocomm's own protocol: joining, and making calls one at a time."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiocomm.address import Address
from aiocomm.checkpoints.errors import CheckpointError
from aiocomm.core.reconnecting import ReconnectingConnection, back_off
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import AbortedError, AiocommError, LimitError, PeerFailedError, ProtocolError
from aiocomm.federated import wire
from aiocomm.federated.aggregation import Payload
from aiocomm.federated.log import log
from aiocomm.federated.wire import Destination

Allocator = Callable[[list[str], list[bytes]], Destination]
"""Chooses where a result goes, given the kind of its round and its payloads' envelopes."""

Replier = Callable[[Endpoint, list[Any]], Awaitable[None]]
"""Replies to a prompt that the server sends in the course of a secure round."""

_WELCOME_SECONDS = 30.0


class Client:
    """Holds a party's session with the server, across reconnections.

    Attributes:
        round: The number of the last round that the server reported.
        contributors: The ranks whose inputs went into that round.
        max_message_bytes: The limit that was agreed with the server.
    """

    def __init__(
        self, worker: Worker, address: Address, rank: int, world_size: int, version: int
    ) -> None:
        self.round = 0
        self.contributors: tuple[int, ...] = ()
        self.max_message_bytes = 0
        self.connection = ReconnectingConnection(
            worker,
            address,
            f"the federated server at {address.authority}",
            log,
            greet=self._join,
            holds_session=True,
        )
        self._authority = address.authority
        self._version = version
        self._identity = [version, rank, world_size, secrets.token_bytes(16)]
        self._has_called = False  # Once it has, the party cannot go on in another job.
        self._next_call = 1
        self._one_at_a_time = asyncio.Lock()  # It is fair, so calls keep their order.
        self._positions = itertools.count()
        self._cancelled_positions: set[int] = set()
        self._failed_queue: tuple[int, Exception] | None = None  # where it ends, and why

    async def connect(self, timeout: float | None) -> None:
        """Join the job, and try again until `timeout` if the server is lost meanwhile."""
        started, left, has_answered = time.monotonic(), timeout, False
        for delay in back_off():
            await asyncio.sleep(delay)
            try:
                await self.connection.connect_once(left)
                break
            except (PeerFailedError, ProtocolError) as error:
                # A server that dies in the handshake looks like some other program.
                has_answered = has_answered or isinstance(error, PeerFailedError)
                left = None if timeout is None else started + timeout - time.monotonic()
                if not has_answered or (left is not None and left <= 0):
                    raise
        # The server must see the party return even while it computes and makes no call.
        self.connection.keep_up()

    async def call(
        self,
        kind: str,
        terms: list[Any],
        payloads: list[Payload],
        allocate: Allocator,
        reply: Replier | None = None,
    ) -> Any:
        """Make one call after all earlier ones, and return its result.

        It runs as an inline task, so it must not use `asyncio.timeout`.
        """
        position = next(self._positions)
        try:
            async with self._one_at_a_time:
                cancelled = self._cancelled_positions
                if kind != "latest" and cancelled and min(cancelled) < position:
                    raise AbortedError(
                        "an earlier call was cancelled, so this party may be out of step; "
                        "call latest() to catch up"
                    )
                if self._failed_queue and position < self._failed_queue[0] and kind != "latest":
                    raise copy.copy(self._failed_queue[1])
                number = self._next_call
                exchange = functools.partial(
                    self._exchange, number, kind, terms, payloads, allocate, reply
                )
                try:
                    # Repeating is safe, because the server knows a repeated call by its number.
                    answer = await self.connection.run(exchange, repeat=exchange)
                    if isinstance(answer, Exception):
                        raise answer
                except (CheckpointError, LimitError) as error:
                    if self._next_call == number:
                        # The call is to be made again, and a queued one would take its round.
                        self._failed_queue = next(self._positions), copy.copy(error)
                    raise
                result = self._decode(answer)
                if kind == "latest":
                    self._cancelled_positions = {later for later in cancelled if later > position}
                return result
        except asyncio.CancelledError:
            self._cancelled_positions.add(position)
            raise

    async def finish_calls(self, timeout: float | None) -> None:
        """Wait for the calls that are under way, but no longer than `timeout`."""
        if self._one_at_a_time.locked():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout), self._one_at_a_time:
                    pass

    async def _exchange(
        self,
        call: int,
        kind: str,
        terms: list[Any],
        payloads: list[Payload],
        allocate: Allocator,
        reply: Replier | None,
        endpoint: Endpoint,
    ) -> Destination | Exception:
        """Send a call and receive its answer.

        The server's errors are returned, so that they are not taken for a lost connection.
        """
        self._has_called = True
        self._next_call = call  # An answer that broke off has moved it on.
        try:
            # If `out` is the input, an answer that broke off has spoilt it. That is harmless: the
            # round has closed, so the server ignores the input that is sent again.
            await wire.send(endpoint, [kind, call, terms], payloads)
            head = wire.unpack(await endpoint.recv(wire.HEAD))
            while reply is not None and isinstance(head, list) and head[:1] == ["prompt"]:
                await reply(endpoint, head)
                head = wire.unpack(await endpoint.recv(wire.HEAD))
            answer = self._read_answer(head, call + (kind != "latest"))
            if isinstance(answer, Exception):
                return answer
            what, listed = answer
            destination = allocate(what, [envelope for envelope, _ in listed])
            await wire.receive(endpoint, [body for _, body in listed], destination.targets)
        except BaseException:
            self.connection.drop(endpoint)  # It may hold half a call, or half an answer.
            raise
        return destination

    def _read_answer(self, head: Any, next_call: int) -> tuple[list[str], list[Any]] | Exception:
        """Note the round that `head` reports. Return its kind and payloads, or its error."""
        answer: tuple[list[str], list[Any]] | Exception
        match head:
            case ["result", int() as number, list() as ranks, list() as what, list() as listed]:
                answer = what, listed
            case ["failed", int(number), list(ranks), str(name), str(text), *_]:
                answer = wire.build_error(name, text)
            case ["refused" | "expelled", str(name), str(text), *_]:
                return wire.build_error(name, text)
            case _:
                raise ProtocolError("the server's answer is not in the federated protocol")
        self.round, self.contributors, self._next_call = number, tuple(ranks), next_call
        return answer

    def _decode(self, destination: Destination) -> Any:
        try:
            return destination.result()
        except (AiocommError, MemoryError):
            raise
        except Exception as error:  # Decoding another party's bytes can raise anything.
            raise ProtocolError(
                f"round {self.round} has unreadable data: {wire.printable(str(error))}"
            ) from None

    async def _join(self, endpoint: Endpoint) -> None:
        try:
            async with asyncio.timeout(_WELCOME_SECONDS):
                await wire.send(endpoint, ["join", *self._identity, self._has_called])
                answer = wire.unpack(await endpoint.recv(wire.HEAD))
        except TimeoutError:
            answer = None
        match answer:
            case ["welcome", self._version, *_]:
                self.max_message_bytes = endpoint.get_option("max_message_bytes")
            case ["expelled", str(name), str(text), *_]:
                raise wire.build_error(name, f"{self.connection.name} refused this party: {text}")
            case _:
                raise ProtocolError(
                    f"{self._authority} did not answer as a federated server does; "
                    "check the address"
                )
