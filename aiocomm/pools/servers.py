"""A client's connections, and the choice between them."""

from __future__ import annotations

import asyncio
import copy
import functools
import logging
import time
from collections.abc import Sequence

from aiocomm.address import Address
from aiocomm.core.reconnecting import ReconnectingConnection
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import EndpointClosedError, PeerFailedError

log = logging.getLogger("aiocomm.client")


class Server(ReconnectingConnection):
    def __init__(self, worker: Worker, address: Address) -> None:
        super().__init__(worker, address, f"the server at {address.authority}", log)
        self.refusal: Exception | None = None
        """Why the last attempt to connect failed, if trying again would not cure it."""
        self._closing: Endpoint | None = None

    @property
    def open_endpoint(self) -> Endpoint | None:
        """The endpoint if it is up, and has not said that it is closing."""
        endpoint = self.endpoint
        return None if endpoint is self._closing else endpoint

    def check_unrun(self, endpoint: Endpoint, error: ConnectionError) -> None:
        """Raise, unless `error` shows that the server is closing and did not run the call."""
        if self._final_error is not None:
            raise copy.copy(self._final_error) from None
        if not (isinstance(error, EndpointClosedError) and error._is_unrun):
            raise PeerFailedError(f"lost {self.name} during the call: {error}") from None
        if endpoint is self.endpoint:
            self._closing = endpoint


class Servers:
    def __init__(self, worker: Worker, addresses: Sequence[Address]) -> None:
        self.all = [Server(worker, address) for address in addresses]
        self._worker = worker
        self._in_turn = dict.fromkeys(self.all)  # The one that was chosen last comes last.
        self._change: asyncio.Future[None] | None = None
        self._final_error: Exception | None = None

    def keep_up(self) -> None:
        for server in self.all:
            server.keep_up(functools.partial(self._on_dialled, server))

    def end(self, error: Exception) -> None:
        self._final_error = error
        for server in self.all:
            server.end(error)
        self._note_change()

    def least_busy(self, among: Server | None = None) -> tuple[Server, Endpoint] | None:
        """Return a server that is up and its endpoint, if there is one. Equals take turns."""
        best = None
        for server in self._in_turn if among is None else (among,):
            if best is None or server.calls_under_way < best[0].calls_under_way:
                endpoint = server.open_endpoint
                best = best if endpoint is None else (server, endpoint)
        if best is not None:
            self._in_turn[best[0]] = self._in_turn.pop(best[0])
        return best

    async def wait_for_one(self, among: Server | None = None) -> tuple[Server, Endpoint]:
        """Like `least_busy`, but wait for up to `timeout`. The caller may be an inline task."""
        candidates = self.all if among is None else [among]
        timeout = self._worker.get_option("timeout")
        deadline = None if timeout is None else time.monotonic() + timeout
        while (found := self.least_busy(among)) is None:
            self.raise_if_hopeless(candidates)
            if not await self.wait_for_change(deadline):
                names = " or ".join(server.name for server in candidates)
                raise TimeoutError(
                    f"could not reach {names} within {timeout:g} s; start it, or raise `timeout`"
                )
        return found

    def raise_if_hopeless(self, candidates: Sequence[Server]) -> None:
        refusals = [server.refusal for server in candidates]
        error = self._final_error or (refusals[0] if all(refusals) else None)
        if error is not None:
            raise copy.copy(error)

    async def wait_for_change(self, deadline: float | None) -> bool:
        """Return whether an attempt to connect has ended before the deadline."""
        change = self._change = self._change or asyncio.get_running_loop().create_future()
        await asyncio.wait([change], timeout=deadline and deadline - time.monotonic())
        return change.done()

    def _on_dialled(self, server: Server, refusal: Exception | None) -> None:
        if refusal is not None and server.refusal is None:
            log.warning("cannot use %s: %s", server.name, refusal)
        server.refusal = refusal
        self._note_change()

    def _note_change(self) -> None:
        change, self._change = self._change, None
        if change is not None and not change.get_loop().is_closed():
            change.set_result(None)
