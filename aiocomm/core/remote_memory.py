"""The initiator's side of remote memory, for whatever cannot be done inside the call."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import copy
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from aiocomm._fast import Atomic, EndpointBase, Link, Operand, RegionView, Request
from aiocomm._system.cpython.loop_closing import Event
from aiocomm._system.linux.descriptors import can_open_in
from aiocomm._text import quote_reason
from aiocomm.core.records import Peer
from aiocomm.core.regions import CHUNK_BYTES, HANDLER_NAME, map_region
from aiocomm.errors import AccessError, NotSupportedError, WouldBlockError
from aiocomm.transports.fabric.leases import Lease
from aiocomm.transports.fabric.port import OfiLink

MAX_UNCONFIRMED_ATOMICS = 1024

_CHUNKS_IN_FLIGHT = 8
_ATOMIC_CHUNK_BYTES = 64 << 10
_ROOM_FOR_ARGUMENTS = 512


def is_emulated(link: Link, report: str) -> bool:
    """Whether every access of the kind that `report` is about needs the worker of the peer."""
    if not isinstance(link, OfiLink):
        return not can_open_in(_peer_process(link))
    opened = link.port.opened
    # A device's atomics would not be atomic with those that the owner does for its other peers.
    return report == "emulated_atomics" or opened is None or report in opened.emulated


def _peer_process(link: Link) -> int:
    return getattr(link, "peer_process", 0)


class _Access(NamedTuple):
    action: str
    capability: str
    key: bytes
    offset: int
    nbytes: int
    writes: bool
    unit: int
    chunk: int
    buffer: Operand


class _Count:
    """Counts the operations that are inside its `with` block."""

    def __init__(self) -> None:
        self._inside = 0
        self._is_zero = Event()

    def __enter__(self) -> None:
        self._inside += 1

    def __exit__(self, *error: object) -> None:
        self._inside -= 1
        if not self._inside:
            self._is_zero.set()

    async def none_left(self) -> None:
        while self._inside:
            self._is_zero.clear()
            await self._is_zero.wait()


class RemoteMemory:
    """One endpoint's operations. Each waits until the one before has been issued, to keep order.

    Args:
        endpoint: The endpoint that carries them.
        capabilities: Those of this side's worker.
        ready: Waits for the handshake, and raises its error.
        known_peer: Returns the peer, or None until the handshake has succeeded.
    """

    def __init__(
        self,
        endpoint: EndpointBase,
        capabilities: frozenset[str],
        ready: Callable[[], Awaitable[None]],
        known_peer: Callable[[], Peer | None],
    ) -> None:
        self._endpoint = endpoint
        self._capabilities = capabilities
        self._ready = ready
        self._known_peer = known_peer
        self._issuing = asyncio.Lock()
        self._mapped: dict[bytes, RegionView] = {}
        self._leases: dict[bytes, Lease | None] = {}
        self._sweep_at = 0
        self._unanswered = _Count()  # These are the accesses that the peer's worker is doing.
        self.under_way = _Count()

    def check(self, capability: str) -> None:
        """Raise `NotSupportedError` if either side is known to lack `capability`."""
        if capability not in self._capabilities:
            raise NotSupportedError(f'this worker was made without the capability "{capability}"')
        peer = self._known_peer()
        if peer is not None and capability not in peer.capabilities:
            raise NotSupportedError(
                f'{self._endpoint._peer_name} lacks the capability "{capability}"'
            )

    def release(self) -> None:
        """Unmap the peer's regions, now that the connection is gone."""
        for key in list(self._mapped):
            self._forget(key)
        self._endpoint._log_uncollected_error()

    async def put(self, source: Operand, key: bytes, offset: int) -> None:
        def arguments(done: int, size: int) -> tuple[Any, ...]:
            chunk = source.part(done, size)
            return (chunk if chunk.is_flat else chunk.tobytes(),)

        await self._access(
            _Access("put", "rma", key, offset, source.nbytes, True, 1, CHUNK_BYTES, source),
            lambda view, done, size: view.store(offset + done, source.part(done, size)),
            arguments,
            lambda done, size, answer: None,
        )

    async def get(self, target: Operand, key: bytes, offset: int) -> None:
        await self._access(
            _Access("get", "rma", key, offset, target.nbytes, False, 1, CHUNK_BYTES, target),
            lambda view, done, size: view.load(offset + done, target.part(done, size)),
            lambda done, size: (size,),
            lambda done, size, answer: target.part(done, size).copy_from(Operand(answer, False)),
        )
        target.check_unmoved()

    async def atomic(self, atomic: Atomic, key: bytes, offset: int) -> Any:
        operand, unit = atomic.operand, atomic.operand.itemsize
        old = np.empty_like(operand)
        target = Operand(old)

        def arguments(done: int, size: int) -> tuple[Any, ...]:
            part = slice(done // unit, (done + size) // unit)
            compare = None if atomic.compare is None else atomic.compare.reshape(-1)[part]
            return atomic.op, operand.reshape(-1)[part], compare

        def keep(done: int, size: int, answer: Any) -> None:
            target.part(done, size).copy_from(Operand(answer, False))

        await self._access(
            _Access(
                "atomic",
                "atomics",
                key,
                offset,
                old.nbytes,
                atomic.writes,
                unit,
                _ATOMIC_CHUNK_BYTES,
                target,
            ),
            lambda view, done, size: keep(
                done, size, view.apply(offset + done, Atomic(*arguments(done, size)))
            ),
            arguments,
            keep,
        )
        return atomic.shaped(old)

    def check_nowait(self, must_confirm: bool) -> None:
        name = self._endpoint._peer_name
        if self._endpoint._send_error is not None:
            raise copy.copy(self._endpoint._send_error)
        if must_confirm and self._known_peer() is None:
            raise WouldBlockError(
                f"the handshake with {name} is not over; await ready() or atomic()"
            )
        if self._endpoint._memory_backlog >= MAX_UNCONFIRMED_ATOMICS:
            raise WouldBlockError(
                f"{MAX_UNCONFIRMED_ATOMICS} operations wait for {name}; await flush()"
            )

    async def _access(
        self,
        access: _Access,
        do_here: Callable[[RegionView, int, int], None],
        arguments: Callable[[int, int], tuple[Any, ...]],
        take_answer: Callable[[int, int, Any], None],
    ) -> None:
        calls: collections.deque[tuple[int, int, Request[Any]]] = collections.deque()

        async def finish_oldest() -> None:
            done, size, call = calls.popleft()
            answer = await call
            if isinstance(answer, str):
                raise AccessError(quote_reason(answer))
            take_answer(done, size, answer)

        def cancel_the_rest() -> None:
            for _, _, call in calls:
                if not call.cancel():
                    with contextlib.suppress(Exception):
                        call.result()  # An error that nobody collects would be logged.

        with self.under_way, contextlib.ExitStack() as at_the_end:
            async with self._issuing:
                await self._ready()
                self.check(access.capability)
                self._check_connected()
                if (view := self._map(access.key)) is not None:
                    return await self._access_directly(access, view, do_here)
                if isinstance(link := self._endpoint._link, OfiLink):
                    await self._unanswered.none_left()
                    if await self._access_through_provider(link, access):
                        return
                at_the_end.enter_context(self._unanswered)
                at_the_end.callback(cancel_the_rest)
                # An atomic's operand and compare travel together.
                room = (self._endpoint._max_message_bytes - _ROOM_FOR_ARGUMENTS) // 2
                for done, size in _chunks(access.nbytes, min(access.chunk, room)):
                    if len(calls) == _CHUNKS_IN_FLIGHT:
                        await finish_oldest()
                    self._check_connected()
                    head = (access.action, access.key, access.offset, access.nbytes, done)
                    call = self._endpoint._call_internal(
                        HANDLER_NAME, (*head, *arguments(done, size))
                    )
                    calls.append((done, size, call))
            while calls:
                await finish_oldest()

    async def _access_directly(
        self, access: _Access, view: RegionView, do_here: Callable[[RegionView, int, int], None]
    ) -> None:
        await self._unanswered.none_left()  # A direct access must not overtake emulated ones.
        view.check(access.offset, access.nbytes, access.writes, access.unit)
        if view.overlaps(access.offset, access.buffer):
            return do_here(view, 0, access.nbytes)  # In chunks, one would overwrite the next.
        for done, size in _chunks(access.nbytes, access.chunk):
            if done:
                await self._endpoint._engine.pause()
            self._check_connected()
            do_here(view, done, size)

    async def _access_through_provider(self, link: OfiLink, access: _Access) -> bool:
        """Return false to leave it to the peer's worker, which also explains what is refused."""
        if access.action == "atomic" or not access.buffer.is_flat:
            return False
        if link.port.opened is None or access.nbytes < link.port.opened.terms.least_access:
            return False
        lease = self._leases.get(access.key)
        if access.key not in self._leases or not (lease is None or link.holds(lease)):
            lease = await self._take_lease(link, access.key)
        if lease is None or access.offset + access.nbytes > lease.nbytes:
            return False
        if access.writes and not lease.writable:
            return False
        step = math.ceil(access.nbytes / math.ceil(access.nbytes / link.longest_transfer))
        for done in range(0, access.nbytes, step):
            part = access.buffer.part(done, step)
            try:
                if not await link.start_access(part, lease, access.offset + done, access.writes):
                    return False
            except asyncio.CancelledError:
                if access.writes and not link.port.is_open:
                    # It may land until the peer has heard of that. This gives a flush a message
                    # to wait for.
                    self._ask_for_lease(b"").release()
                raise
        return True

    async def _take_lease(self, link: OfiLink, key: bytes) -> Lease | None:
        if not link.is_reachable:
            return None
        self._leases = {each: old for each, old in self._leases.items() if old and link.holds(old)}
        match await self._ask_for_lease(key):
            case [int(), int(), int(), bool(), int()] as fields if min(fields) >= 0:
                self._leases[key] = Lease(*fields)
            case None:  # The region is there, and its owner cannot register it.
                self._leases[key] = None
        return self._leases.get(key)

    def _ask_for_lease(self, key: bytes) -> Request[Any]:
        return self._endpoint._call_internal(HANDLER_NAME, ("lease", key, 0, 0, 0))

    def _check_connected(self) -> None:
        if error := self._endpoint._send_error or self._endpoint._receive_error:
            raise copy.copy(error)

    def _map(self, key: bytes) -> RegionView | None:
        """Return a view for direct access, or None if the peer's worker has to do the work."""
        view = self._mapped.get(key)
        if view is not None and not view.is_live():
            self._forget(key)
        process = _peer_process(self._endpoint._link)
        if view is not None or not process:
            return view
        peer = self._known_peer()
        assert peer is not None
        if (view := map_region(process, peer.uid, key)) is None:
            return None
        if len(self._mapped) >= self._sweep_at:
            for revoked in [old for old, known in self._mapped.items() if not known.is_live()]:
                self._forget(revoked)
            self._sweep_at = len(self._mapped) * 9 // 8  # Sweeping every time would be quadratic.
        self._mapped[key] = view
        shared = self._capabilities & peer.capabilities
        if "rma" in shared:
            self._endpoint._copy_regions[key] = view
        if "atomics" in shared:
            self._endpoint._atomic_regions[key] = view
        return view

    def _forget(self, key: bytes) -> None:
        for views in self._mapped, self._endpoint._copy_regions, self._endpoint._atomic_regions:
            views.pop(key, None)


def _chunks(nbytes: int, limit: int) -> Iterator[tuple[int, int]]:
    """Yield offsets and sizes that split no element. An empty access gets one, to be checked."""
    step = max(8, limit // 8 * 8)
    return ((done, min(step, nbytes - done)) for done in range(0, nbytes or 1, step))
