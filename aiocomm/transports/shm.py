"""The shared-memory transport. Whether two workers can use it is decided by trying."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
from typing import Any

from aiocomm._fast import Link, MemoryMap, RingLink, critical, ring_memory_size
from aiocomm.errors import ProtocolError
from aiocomm.transports import handover
from aiocomm.transports.contract import Offer, Transport
from aiocomm.transports.descriptor_passing import Attachments, DescriptorReader, DescriptorWriter
from aiocomm.transports.heap import SharedBlock, heap

_TOO_MANY_IN_FLIGHT_RETRY_SECONDS = 0.01


class SharedMemory(Transport):
    """The dialling side makes the rings' memory, and hands it over through a Unix socket."""

    name = "shm"

    def __init__(self) -> None:
        self._listener = handover.LocalListener()

    def offer(self) -> Offer:
        return _Offer(self._listener)

    def join(self, terms: Any, segment_size: int) -> Link:
        size = ring_memory_size(segment_size)
        descriptor = handover.create_memory(size)
        try:
            memory = MemoryMap(descriptor, size)
            doorbell = handover.deliver(terms, [descriptor])
        finally:
            os.close(descriptor)
        return SharedMemoryLink(memory, segment_size, 0, doorbell)


class _Offer(Offer):
    def __init__(self, listener: handover.LocalListener) -> None:
        self._inbox = handover.Inbox(listener)
        self.terms = self._inbox.terms

    def complete(self, segment_size: int) -> Link:
        doorbell, [descriptor] = self._inbox.collect(1)
        try:
            handover.peer_process(doorbell)
            memory = handover.map_memory(descriptor, ring_memory_size(segment_size))
        except BaseException:
            doorbell.close()
            raise
        finally:
            os.close(descriptor)
        return SharedMemoryLink(memory, segment_size, 1, doorbell)

    def close(self) -> None:
        self._inbox.close()


class SharedMemoryLink(RingLink):
    """A pair of rings, with descriptor passing on the doorbell for arrays that go by reference."""

    def __init__(
        self, memory: MemoryMap, segment_size: int, side: int, doorbell: socket.socket
    ) -> None:
        self.peer_process = handover.peer_process(doorbell)
        """The peer's process id, or 0 if it is in a PID namespace that this process cannot see."""
        super().__init__(memory, segment_size, side, doorbell, self.peer_process)
        self._doorbell = doorbell
        self._writer = DescriptorWriter(doorbell)
        self._reader = DescriptorReader(doorbell)
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None

    def attach(self, number: int, blocks: list[SharedBlock]) -> bool:
        """Send a message's blocks, or return false and resume when it is worth another try."""
        try:
            self._writer.write(number, blocks)
        except ConnectionError:
            pass  # The next read reports that the peer has gone.
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                raise
            self._stop_waiting()
            self.awaits_socket = True
            if error.errno == errno.EAGAIN:
                self._loop.add_writer(self._doorbell.fileno(), self._on_room)
            else:
                # This user has too many descriptors in flight. No event says when that changes.
                self._retry = self._loop.call_later(
                    _TOO_MANY_IN_FLIGHT_RETRY_SECONDS, self._on_room
                )
            return False
        return True

    def take_attachments(self, number: int) -> Attachments:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while not self._reader.is_past(number) and self._reader.read():
                pass
        return self._reader.take(number)

    def read_doorbell(self) -> bool:
        """Drain the socket, and return whether the peer is still there."""
        try:
            # Read to the end, because uvloop signals a socket that has been reset only once.
            while self._reader.read():
                pass
        except BlockingIOError:
            return True
        except ProtocolError as error:
            self.fail(error)
        except OSError:
            pass
        return False

    def destroy(self) -> None:
        self._stop_waiting()
        self._reader = DescriptorReader(self._doorbell)
        super().destroy()
        heap.forget_unused()

    @critical
    def _on_room(self) -> None:
        if self._doorbell.fileno() >= 0:
            self._stop_waiting()
            self.resume()

    def _stop_waiting(self) -> None:
        if self.awaits_socket:
            self.awaits_socket = False
            self._loop.remove_writer(self._doorbell.fileno())
        if self._retry is not None:
            self._retry.cancel()


class _SelfLink(RingLink):
    def __init__(self, segment_size: int) -> None:
        self.peer_process = os.getpid()
        memory = MemoryMap(-1, ring_memory_size(segment_size))
        super().__init__(memory, segment_size, 0, None, self.peer_process)
        self._attached: dict[int, Attachments] = {}

    def attach(self, number: int, blocks: list[SharedBlock]) -> bool:
        self._attached[number] = dict(enumerate(blocks))
        return True

    def take_attachments(self, number: int) -> Attachments:
        return self._attached.pop(number, {})


def link_to_self(segment_size: int) -> Link:
    """Make a link whose frames come straight back, through private memory."""
    return _SelfLink(segment_size)
