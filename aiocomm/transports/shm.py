"""The shared-memory transport. Whether two workers can use it is decided by trying."""

from __future__ import annotations

import os
from typing import Any

from aiocomm._fast import Link, RingLink, Segment, ring_memory_size
from aiocomm.transports import handover
from aiocomm.transports.contract import Offer, Transport


class SharedMemory(Transport):
    name = "shm"

    def offer(self) -> Offer:
        return _Offer()

    def join(self, terms: Any, segment_size: int) -> Link:
        size = ring_memory_size(segment_size)
        descriptor = handover.create_memory(size)
        try:
            memory = Segment(descriptor, size)
            doorbell = handover.deliver(terms, [descriptor])
        finally:
            os.close(descriptor)
        return RingLink(
            memory, segment_size, 0, doorbell, handover.peer_process(doorbell) == os.getpid()
        )


class _Offer(Offer):
    def __init__(self) -> None:
        self._hatch = handover.Hatch()
        self.terms = self._hatch.terms

    def complete(self, segment_size: int) -> Link:
        doorbell, [descriptor] = self._hatch.collect(1)
        try:
            in_process = handover.peer_process(doorbell) == os.getpid()
            memory = handover.map_memory(descriptor, ring_memory_size(segment_size))
        except BaseException:
            doorbell.close()
            raise
        finally:
            os.close(descriptor)
        return RingLink(memory, segment_size, 1, doorbell, in_process)

    def close(self) -> None:
        self._hatch.close()


def link_to_self(segment_size: int) -> Link:
    """A link whose frames come straight back, through private memory."""
    return RingLink(Segment(-1, ring_memory_size(segment_size)), segment_size, 0, None, True)
