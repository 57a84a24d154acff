"""Shared blocks that go with a message, as descriptors on the link's doorbell socket.

A ticket is one slab's descriptor, locked on the blocks that it stands for. All of a message's
tickets are in the socket before its first frame is in the ring.
"""

from __future__ import annotations

import array
import errno
import os
import socket
import struct
from collections.abc import Sequence

from aiocomm.errors import ProtocolError
from aiocomm.transports.contract import UnavailableError
from aiocomm.transports.heap import SharedBlock, heap
from aiocomm.transports.slabs import Slab

_RING = b"!"
_HEAD = struct.Struct("<cIQ")  # b"T", the message's number, the block size
_ENTRY = struct.Struct("<II")  # a position among the message's blocks, an index in the slab
_ENTRIES_PER_TICKET = 512  # few enough for the kernel to take a ticket whole or not at all
_READ_BYTES = 16384

Attachments = dict[int, SharedBlock | OSError]


class TicketWriter:
    def __init__(self, doorbell: socket.socket) -> None:
        self._socket = doorbell
        self._number = 0
        self._sent = 0

    def write(self, number: int, blocks: Sequence[SharedBlock]) -> None:
        """After an `OSError` that passes, call it again and it goes on where it stopped."""
        if number != self._number:
            self._number, self._sent = number, 0
        by_slab: dict[Slab, list[tuple[int, int]]] = {}
        for position, block in enumerate(blocks):
            by_slab.setdefault(block.slab, []).append((position, block.index))
        tickets = [
            (slab, entries[start : start + _ENTRIES_PER_TICKET])
            for slab, entries in by_slab.items()
            for start in range(0, len(entries), _ENTRIES_PER_TICKET)
        ]
        for slab, entries in tickets[self._sent :]:
            record = [
                _HEAD.pack(b"T", number, slab.block_size),
                *(_ENTRY.pack(*e) for e in entries),
            ]
            descriptor = slab.ticket(index for _, index in entries)
            try:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
                self._socket.sendmsg(record, [rights], socket.MSG_NOSIGNAL)
            finally:
                os.close(descriptor)
            self._sent += 1


class TicketReader:
    """Turns tickets into holds as soon as they come, so that unread messages cost no descriptor."""

    def __init__(self, doorbell: socket.socket) -> None:
        self._socket = doorbell
        self._waiting: dict[int, Attachments] = {}

    def read(self) -> bool:
        """Read once. Returns false at the socket's end; raises `BlockingIOError` if it is empty."""
        descriptors = array.array("i")
        data, controls, _, _ = self._socket.recvmsg(
            _READ_BYTES, socket.CMSG_LEN(descriptors.itemsize), socket.MSG_CMSG_CLOEXEC
        )
        for _, _, packed in controls:
            descriptors.frombytes(packed)
        try:
            if record := data.lstrip(_RING):
                self._redeem(record, descriptors[0] if descriptors else None)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return bool(data)

    def is_past(self, number: int) -> bool:
        """Whether a later message's tickets have come, so that none of this one's is missing."""
        return number in self._waiting and next(reversed(self._waiting)) != number

    def take(self, number: int) -> Attachments:
        """The blocks of message `number`. Those of earlier messages belong to cancelled sends."""
        while number in self._waiting and (oldest := next(iter(self._waiting))) != number:
            del self._waiting[oldest]
        return self._waiting.pop(number, {})

    def _redeem(self, record: bytes, descriptor: int | None) -> None:
        try:
            _, number, block_size = _HEAD.unpack_from(record)
            positions, indexes = zip(*_ENTRY.iter_unpack(record[_HEAD.size :]), strict=True)
            blocks: Sequence[SharedBlock | OSError]
            try:
                if descriptor is None:  # the kernel drops what it has no room for
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                blocks = heap.adopt(descriptor, block_size, indexes)
            except OSError as error:
                text = f"cannot map an array that came by reference: {error.strerror}"
                blocks = [OSError(error.errno, text)] * len(indexes)
        except (struct.error, ValueError, UnavailableError) as error:
            raise ProtocolError(
                f"a peer passed shared memory that cannot be used: {error}"
            ) from None
        self._waiting.setdefault(number, {}).update(zip(positions, blocks, strict=True))
