"""A pool's connection to one of its processes, and the calls that it has sent there."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aiocomm._fast import Request, critical
from aiocomm._kernels.claims import ClaimTable
from aiocomm.core.worker import Endpoint
from aiocomm.pools import protocol
from aiocomm.pools.calls import PendingCall
from aiocomm.pools.protocol import RAISED, STREAMING
from aiocomm.pools.values.forms import Key
from aiocomm.pools.values.results import unpack_error

# A process of quick calls is sent this much work ahead, so that it does not wait for each.
SECONDS_AHEAD = 0.01
MOST_AHEAD = 256
_MOST_KNOWN = 4096


class Member:
    """One process, once it has connected.

    Attributes:
        calls: What it has been sent and has not answered, by number and in order.
        ahead: How many calls it may be sent beyond those that it can run at once.
        on_room: Called whenever one of `calls` has gone.
        has_worked: Whether it has started any call.
    """

    def __init__(self, slot: int, endpoint: Endpoint, claims: ClaimTable) -> None:
        self.slot = slot
        self.endpoint = endpoint
        self.calls: dict[int, PendingCall] = {}
        self.ahead = 0
        self.on_room: Callable[[Member], None] = lambda member: None
        self.has_worked = False
        self._claims = claims
        endpoint._learn_that_cores_are_busy()
        self._known: dict[Key, int] = {}  # the versions of the definitions that it has
        self._last_revisions: object = None

    def send(self, calls: Iterable[PendingCall]) -> None:
        """Send calls in as few messages as can be. Those that were cancelled are left out."""
        batch: list[PendingCall] = []
        for call in calls:
            if not call.offer(self._claims):
                call.holder = None
                continue
            self.calls[call.number] = call
            call.holder = self
            call.on_sent(self.endpoint)
            if call.revisions is not self._last_revisions:
                self._last_revisions = call.revisions
                if any(self._known.get(each.key) != each.version for each in call.revisions):
                    self._send_batch(batch)
                    self._send_revisions(call)
                    batch = []
            batch.append(call)
        self._send_batch(batch)

    def _send_batch(self, batch: list[PendingCall]) -> None:
        if batch:
            message = [
                (call.number, call.mode, call.target, *call.packed, call.upload_place)
                for call in batch
            ]
            self._post(message, 0, batch)

    def _send_revisions(self, call: PendingCall) -> None:
        if forgets := len(self._known) > _MOST_KNOWN:
            self._known = {
                key: version for key, version in self._known.items() if type(key) is tuple
            }
        news = [each for each in call.revisions if self._known.get(each.key) != each.version]
        self._known.update((each.key, each.version) for each in news)
        self._post({"forget": forgets, "revisions": news}, 0, (call,))

    def _post(self, message: object, tag: int, calls: Sequence[PendingCall]) -> None:
        """If the message cannot be sent, `calls` fail."""
        try:
            request = self.endpoint.send(message, tag)
            if request.done():
                request.result()
            else:
                self.endpoint._engine.run(self._watch(request, message, calls), "send").release()
        except Exception as error:
            self._on_unsent(message, calls, error)

    async def _watch(
        self, request: Request[None], message: object, calls: Sequence[PendingCall]
    ) -> None:
        try:
            await request
        except Exception as error:
            self._on_unsent(message, calls, error)

    def _on_unsent(self, message: object, calls: Sequence[PendingCall], error: Exception) -> None:
        if isinstance(error, ConnectionError):
            return  # `_read_replies` learns of it too.
        if type(message) is dict:  # Later calls would run without their definitions.
            self.endpoint.abort()
        for call in calls:
            # Later, since the balancer may be in the middle of sending.
            asyncio.get_running_loop().call_soon(critical(call.fail), error)

    def start_reading(self) -> Request[None]:
        """Return a request that is done when the connection has ended."""
        return self.endpoint._engine.run(self._read_replies(), "pool")

    async def _read_replies(self) -> None:
        try:
            while True:
                self._on_reply(*await self.endpoint.recv())
        except (OSError, MemoryError, ValueError):
            self.hang_up()

    def hang_up(self) -> None:
        """End the connection. If it has ended already, the items that had arrived stay readable."""
        if not self.endpoint.closed:
            self.endpoint.abort()

    def _on_reply(
        self, number: int, status: int, data: bytes, buffers: Any, seconds: float
    ) -> None:
        call = self.calls[number]
        call.has_started()
        if status == STREAMING:
            call.packed = b"", ()
            if call.is_wanted:
                call.on_streaming(self.endpoint)
            return
        del self.calls[number]
        call.holder = None
        self.has_worked = True
        if self.ahead < MOST_AHEAD or seconds * MOST_AHEAD > SECONDS_AHEAD:
            self.ahead = min(2 * self.ahead + 1, MOST_AHEAD, int(SECONDS_AHEAD / (seconds + 1e-9)))
        if call.is_wanted:
            call.is_wanted = False
            if status == RAISED:
                call.on_error(unpack_error((data, buffers)))
            else:
                call.on_result((data, buffers))
        self.on_room(self)

    def give_up(self, call: PendingCall) -> None:
        if call.has_started():
            self._post(call.number, protocol.CANCEL_TAG, ())
        else:
            del self.calls[call.number]
            call.holder = None
            self.on_room(self)

    def take_back(self, keep: int) -> list[PendingCall]:
        """Withdraw the calls that have not started, apart from the first `keep` of all."""
        # The newest goes first, so that the process cannot start it before an older one.
        taken = [call for call in reversed([*self.calls.values()][keep:]) if call.withdraw()]
        for call in taken:
            del self.calls[call.number]
            call.holder = None
        self.ahead = 0
        return taken[::-1]

    def next_to_start(self) -> int | None:
        """The number of the oldest call that has not started."""
        return next((number for number, call in self.calls.items() if not call.has_started()), None)
