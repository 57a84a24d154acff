"""A client's line to one server, which outlasts that server's restarts."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiocomm
from aiocomm.errors import (
    AuthenticationError,
    MismatchError,
    PeerFailedError,
    ProtocolError,
    RemoteError,
    StateError,
)
from aiocomm.paramserver.errors import CheckpointError, UninitializedError
from aiocomm.paramserver.service import PREFIX
from aiocomm.paramserver.shard import Seat

log = logging.getLogger("aiocomm.paramserver")

_RETRY_SECONDS = 0.05
_REFUSALS = {
    kind.__name__: kind for kind in (CheckpointError, MismatchError, StateError, UninitializedError)
}


class Connection:
    def __init__(self, worker: aiocomm.Worker, address: aiocomm.Address, seat: Seat) -> None:
        self.seat = seat
        self.job: str | None = None  # once the client knows that one is committed
        self.endpoint: aiocomm.Endpoint | None = None
        self._worker = worker
        self._address = aiocomm.Address(address.host, address.port)  # a restart changes the uid
        self._connecting = asyncio.Lock()

    def __str__(self) -> str:
        return f"the parameter server at {self._address.authority}"

    def start(self, name: str, args: Sequence[object]) -> aiocomm.Request[Any] | None:
        """None if there is no connection."""
        if self.endpoint is None or self.endpoint.closed:
            return None
        return self.endpoint.call(PREFIX + name, *args)

    async def call_once(self, name: str, *args: object) -> Any:
        """For calls whose effect ends with the connection. Raises `PeerFailedError`."""
        return await self.finish(self.start(name, args))

    async def finish(self, request: aiocomm.Request[Any] | None) -> Any:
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
            if error.type_name == "LookupError":
                raise ProtocolError(
                    f"{self._address.authority} is not a parameter server of this release"
                ) from None
            if error.type_name not in _REFUSALS:
                raise
            reason = str(error).partition(f" raised {error.type_name}: ")[2]
            raise _REFUSALS[error.type_name](f"{self} refused: {reason}") from None

    async def call(self, name: str, *args: object) -> Any:
        """Call until there is an answer, connecting again as often as it takes."""
        while True:
            await self.connect()
            try:
                return await self.call_once(name, *args)
            except PeerFailedError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def connect(self) -> None:
        """Make sure of a connection, within the worker's `timeout`."""
        if self.endpoint is not None and not self.endpoint.closed:
            return
        timeout = self._worker.get_option("timeout")
        try:
            async with asyncio.timeout(timeout), self._connecting:
                if self.endpoint is not None and self.endpoint.closed:
                    log.info("reconnecting to %s", self)
                while self.endpoint is None or self.endpoint.closed:
                    await self._try_to_connect()
        except TimeoutError:
            raise TimeoutError(
                f"could not reach {self} within {timeout:g} s; start it, or raise `timeout`"
            ) from None

    def drop(self) -> None:
        if self.endpoint is not None:
            self.endpoint.abort()

    async def _try_to_connect(self) -> None:
        try:
            endpoint = await self._worker.connect(self._address, timeout=None)
            try:
                await self.finish(endpoint.call(PREFIX + "join", self.seat, self.job))
            except BaseException:
                endpoint.abort()
                raise
            self.endpoint = endpoint
        except ConnectionError as error:
            # A server that is killed during the handshake looks like some other program.
            is_stranger = isinstance(error, ProtocolError) and self.endpoint is None
            if is_stranger or isinstance(error, AuthenticationError):
                raise
            await asyncio.sleep(_RETRY_SECONDS)


class Call(NamedTuple):
    connection: Connection
    args: tuple[object, ...]
    retry_args: tuple[object, ...] | None  # None: do not retry


async def call_together(name: str, calls: Sequence[Call]) -> list[Any]:
    """Start all the calls, then collect their results."""
    requests, results = [], []
    try:
        for call in calls:
            requests.append(call.connection.start(name, call.args))
        for call, request in zip(calls, requests, strict=True):
            try:
                results.append(await call.connection.finish(request))
            except PeerFailedError:
                if call.retry_args is None:
                    raise
                results.append(await call.connection.call(name, *call.retry_args))
    except BaseException:
        for request in filter(None, requests):
            request.cancel()
            request.release()
        raise
    return results
