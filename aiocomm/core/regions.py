"""The owner's side of remote memory: exposed regions, and the accesses that it does for peers."""

from __future__ import annotations

import functools
import hmac
import os
import secrets
import struct
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aiocomm._fast import UNKNOWN_KEY, Atomic, Engine, Operand, RegionView, as_array, current_caller
from aiocomm.core import shared_arrays
from aiocomm.errors import AccessError
from aiocomm.transports.contract import UnavailableError
from aiocomm.transports.fabric.port import OfiLink, Port
from aiocomm.transports.heap import block_size_for, heap
from aiocomm.transports.slabs import opened_in

HANDLER_NAME = "aiocomm.memory"
CHUNK_BYTES = 512 << 10

_SECRET_BYTES = 16
# After its secret, a shared region's key has the descriptor, inode and block of a record. That
# record is in shared memory too, and says whether the region is live and where its data is.
_SHARED_KEY = struct.Struct(f"<{_SECRET_BYTES}sIQI")
_RECORD = struct.Struct(f"<??{_SECRET_BYTES}sQIQQIQQ")
_RECORD_BLOCK_SIZE = block_size_for(_RECORD.size)


class _Record(NamedTuple):
    is_live: bool
    writable: bool
    secret: bytes
    worker: int
    descriptor: int
    inode: int
    block_size: int
    block: int
    offset: int
    nbytes: int

    def admits(self, secret: bytes, worker: int) -> bool:
        return self.is_live and self.worker == worker and hmac.compare_digest(self.secret, secret)


class Region:
    """Memory that any peer with the key can read, and perhaps write.

    Get one from `Worker.expose`. It stays exposed until `close`, the end of a `with` block, or the
    closing of its worker.
    """

    def __init__(
        self, regions: Regions, key: bytes, view: RegionView, record: NDArray[Any]
    ) -> None:
        self._regions = regions
        self._key = key
        self._view: RegionView | None = view
        self._record: NDArray[Any] | None = record

    def __repr__(self) -> str:
        if self._view is None:
            return "<Region, closed>"
        return (
            f"<Region of {self._view.nbytes} bytes{'' if self._view.writable else ', read-only'}>"
        )

    @property
    def key(self) -> bytes:
        """What peers pass to `put`, `get` and `atomic`. It holds 128 random bits."""
        return self._key

    def close(self) -> None:
        """Revoke the key, and let go of the array.

        Operations that start later get `AccessError`. One that a peer on this host has begun may
        still land just after this returns. Closing twice is harmless.
        """
        record, self._record, self._view = self._record, None, None
        # A forked child shares the record, and must not revoke its parent's region.
        if record is not None and not self._regions.engine.forked:
            record[0] = False
            self._regions.forget(self._key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()


class Regions:
    """A worker's exposed regions."""

    def __init__(self, worker_uid: int, engine: Engine, fabric: Callable[[], Port | None]) -> None:
        self.engine = engine
        self._fabric = fabric
        self._worker_uid = worker_uid
        self._open: dict[bytes, Region] = {}

    def expose(self, memory: object, writable: bool) -> Region:
        key = secrets.token_bytes(_SECRET_BYTES)
        array = as_array(memory)
        block = None if array is None else shared_arrays.block_behind(array)
        record: NDArray[Any] = np.ones(1, np.uint8)
        if array is not None and block is not None:
            record = shared_arrays.empty(_RECORD.size, np.uint8)
            offset = array.ctypes.data - block.address
            fields = _Record(
                True,
                writable,
                key,
                self._worker_uid,
                *block.slab.locator,
                block.index,
                offset,
                array.nbytes,
            )
            record[:] = np.frombuffer(_RECORD.pack(*fields), np.uint8)
            home: Any = record.base
            key = _SHARED_KEY.pack(key, home.slab.descriptor, home.slab.inode, home.index)
        region = self._open[key] = Region(self, key, RegionView(memory, writable, record), record)
        return region

    def forget(self, key: bytes) -> None:
        self._open.pop(key, None)
        if (fabric := self._fabric()) is None:
            return
        if self.engine.is_on_thread():
            fabric.leases.revoke(key)
        else:
            self.engine.call_from_finalizer(functools.partial(fabric.leases.revoke, key))

    def close(self) -> None:
        for region in list(self._open.values()):
            region.close()

    def serve(self, action: str, key: bytes, start: int, total: int, done: int, *rest: Any) -> Any:
        """Do one chunk of a peer's access, `done` bytes into it. A `str` result is a refusal."""
        region = self._open.get(key)
        view = None if region is None else region._view
        try:
            if view is None:
                raise AccessError(UNKNOWN_KEY)
            if action == "lease":
                view.check(0, 0, False)
                link = current_caller.get()._link
                return isinstance(link, OfiLink) and link.port.leases.grant(link, key, view)
            # Each chunk checks the whole access, so that a bad one changes nothing.
            if action == "put":
                view.check(start, total, True)
                return view.store(start + done, Operand(rest[0], False))
            if action == "get":
                view.check(start, total, False)
                chunk = np.empty(min(rest[0], CHUNK_BYTES), np.uint8)
                view.load(start + done, Operand(chunk))
                return chunk
            atomic = Atomic(*rest)
            view.check(start, total, atomic.writes, atomic.operand.itemsize)
            return view.apply(start + done, atomic)
        except AccessError as error:
            return str(error)


def map_region(process: int, worker_uid: int, key: bytes) -> RegionView | None:
    """Reach a shared region of a worker on this host, with no help from that worker.

    For any other key this returns None. The worker then serves the access, or refuses it.
    """
    try:
        secret, number, inode, index = _SHARED_KEY.unpack(key)
        with opened_in(process, number, inode) as descriptor:
            # Read it before mapping, since a wrong key could name a slab with another block size.
            packed = os.pread(descriptor, _RECORD.size, index * _RECORD_BLOCK_SIZE)
            record = _Record(*_RECORD.unpack(packed))
            if not record.admits(secret, worker_uid):
                return None
            [live] = heap.adopt(descriptor, _RECORD_BLOCK_SIZE, [index])
        with opened_in(process, record.descriptor, record.inode) as descriptor:
            [block] = heap.adopt(descriptor, record.block_size, [record.block])
    except (OSError, UnavailableError, struct.error):
        return None
    # If the record is unchanged now that both blocks are held, neither was reused in between.
    if memoryview(live)[: _RECORD.size] != packed:
        return None
    data = memoryview(block)[record.offset : record.offset + record.nbytes]
    return RegionView(data, record.writable, live)
