"""A client's calls to one server, over a connection that outlasts the server's restarts."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from aiocomm._fast import Request
from aiocomm.address import Address
from aiocomm.core.reconnecting import ReconnectingConnection
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import (
    MismatchError,
    NotSupportedError,
    PeerFailedError,
    ProtocolError,
    RemoteError,
    StateError,
)
from aiocomm.paramserver.errors import CheckpointError, UninitializedError
from aiocomm.paramserver.service import PREFIX
from aiocomm.paramserver.shard import ShardId

log = logging.getLogger("aiocomm.paramserver")

# A server refuses a call by raising one of these, and the client raises the same type.
_REFUSALS = {
    kind.__name__: kind
    for kind in (CheckpointError, MemoryError, MismatchError, StateError, UninitializedError)
}


class Connection(ReconnectingConnection):
    """Opens each endpoint with `join`, which checks that the server holds the right shard.

    Attributes:
        job: The id of the job, once the client knows that one is committed.
        clock: A time of the server's `AppliedGradients` from before it can have applied this
            client's next gradient. It is None if unknown, as it is with an older server.
    """

    def __init__(self, worker: Worker, address: Address, shard_id: ShardId) -> None:
        name = f"the parameter server at {address.authority}"
        super().__init__(worker, address, name, log, greet=self._join)
        self.shard_id = shard_id
        self.job: str | None = None
        self.clock: int | None = None
        self._authority = address.authority

    def __str__(self) -> str:
        return self.name

    async def call(self, name: str, *args: object) -> Any:
        """Make a call that is safe to repeat, reconnecting as often as it takes."""

        async def exchange(endpoint: Endpoint) -> Any:
            return await self.finish(endpoint.call(PREFIX + name, *args))

        return await self.run(exchange, repeat=exchange)

    async def call_once(self, name: str, *args: object) -> Any:
        """Make a call that is valid only on the current endpoint, or raise `PeerFailedError`."""
        return await self.finish(self.start(name, args))

    async def read_clock(self) -> None:
        self.clock = (await self.call("join", self.shard_id, self.job)).get("clock")

    async def push_again(self, args: Sequence[object], was_sent: bool) -> Any:
        """Send a gradient once the server is back. It is marked if it may be a repeat."""

        async def send(endpoint: Endpoint) -> Any:
            return await self.finish(endpoint.call(PREFIX + "push", *args, False))

        async def repeat(endpoint: Endpoint) -> Any:
            sent_after = () if self.clock is None else (self.clock,)
            return await self.finish(endpoint.call(PREFIX + "push", *args, True, *sent_after))

        return await self.run(repeat if was_sent else send, repeat)

    def start(self, name: str, args: Sequence[object]) -> Request[Any] | None:
        """Start a call on the current endpoint, or return None if the connection is down."""
        endpoint = self.endpoint
        return None if endpoint is None else endpoint.call(PREFIX + name, *args)

    async def finish(self, request: Request[Any] | None) -> Any:
        """Return a call's result. A server that is lost or stopping raises `PeerFailedError`."""
        if request is None:
            raise PeerFailedError(f"lost {self}")
        try:
            return await request
        except ProtocolError:
            raise
        except ConnectionError as error:
            raise PeerFailedError(f"lost {self}: {error}") from None
        except RemoteError as error:
            if error.type_name == "CancelledError":
                raise PeerFailedError(f"{self} is stopping") from None
            if error.type_name == "LookupError":  # The peer has no handler of this name.
                if self.is_up:
                    raise NotSupportedError(
                        f"{self} is of an older release, which lacks this call; upgrade it"
                    ) from None
                raise ProtocolError(
                    f"{self._authority} is not a parameter server of this release"
                ) from None
            if error.type_name not in _REFUSALS:
                raise
            raise _REFUSALS[error.type_name](f"{self} refused: {error._text}") from None

    async def _join(self, endpoint: Endpoint) -> None:
        held = await self.finish(endpoint.call(PREFIX + "join", self.shard_id, self.job))
        # A crash turns the clock back.
        clock = (held or {}).get("clock")
        self.clock = None if self.clock is None or clock is None else min(self.clock, clock)


class Call(NamedTuple):
    """One server's part in `call_together`."""

    connection: Connection
    args: tuple[object, ...]
    retry: Callable[[bool], Awaitable[Any]] | None = None
    """What to do if the server is lost, which is told whether the call had been started."""

    @classmethod
    def repeatable(cls, connection: Connection, name: str, *args: object) -> Call:
        return cls(connection, args, lambda _: connection.call(name, *args))


async def call_together(name: str, calls: Sequence[Call]) -> list[Any]:
    """Start all the calls, and then collect their results."""
    requests: deque[Request[Any] | None] = deque()  # These have not been awaited.
    results = []
    try:
        for call in calls:
            requests.append(call.connection.start(name, call.args))
        for call in calls:
            request = requests.popleft()
            try:
                results.append(await call.connection.finish(request))
            except PeerFailedError:
                if call.retry is None:
                    raise
                results.append(await call.retry(request is not None))
    except BaseException:
        for request in filter(None, requests):
            request.cancel()
            request.release()
        raise
    return results
