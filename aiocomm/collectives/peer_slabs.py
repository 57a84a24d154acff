"""How ranks on one host read each other's shared arrays during a reduction."""

from __future__ import annotations

import logging
import os

from aiocomm._fast import MemoryMap
from aiocomm.transports import UnavailableError, handover
from aiocomm.transports.heap import heap
from aiocomm.transports.slabs import opened_in

log = logging.getLogger("aiocomm.communicator")


def slab_at(address: int, nbytes: int) -> tuple[MemoryMap, int, int] | None:
    """Return the memory, descriptor and inode of the shared slab that holds these bytes."""
    block = heap.find(address, address + nbytes)
    if block is None:
        return None
    locator = block.slab.locator
    return block.slab.memory, locator.descriptor, locator.inode


def map_slab(process: int, descriptor: int, inode: int) -> MemoryMap | None:
    """Map another rank's slab, or return None if this process may not open it."""
    try:
        with opened_in(process, descriptor, inode) as opened:
            return handover.map_memory(opened, os.fstat(opened).st_size)
    except (OSError, UnavailableError) as error:
        log.debug("a rank's shared arrays will be staged like any others: %s", error)
        return None
