"""What the ranks must agree on before any of them calls NCCL. Each step is part of a collective."""

from __future__ import annotations

import asyncio
import random

from aiocomm._fast import CommunicatorBase
from aiocomm._threads import in_thread
from aiocomm.collectives.parts import share
from aiocomm.cuda import nccl
from aiocomm.cuda.reservations import Reservation

_FIRST_DELAY_SECONDS = 0.0002
_LONGEST_DELAY_SECONDS = 0.02
_LOOK_SECONDS = 0.05

# It is private so that waiting does not disturb a sequence that the program has seeded.
_jitter = random.SystemRandom()


async def reserve(comm: CommunicatorBase, signature: bytes, reservation: Reservation) -> str | None:
    """Hold every rank's GPU, or return why that cannot be done.

    No rank waits while it holds one, so two communicators cannot wait for each other.
    """
    delay = _FIRST_DELAY_SECONDS
    while True:
        own = [reservation.try_to_hold(), reservation.is_hopeless(), _jitter.random()]
        held, hopeless, jitters = zip(*await share(comm, signature, own), strict=True)
        if all(held):
            return None
        reservation.release()
        if any(hopeless):
            return f"on rank {hopeless.index(True)}, an earlier call of NCCL has not returned"
        await asyncio.sleep(delay * jitters[0])  # All ranks come back at the same moment.
        delay = min(2 * delay, _LONGEST_DELAY_SECONDS)


async def connect(comm: CommunicatorBase, signature: bytes, own: nccl.Nccl) -> str | None:
    """Start NCCL on every rank, or return why that has failed."""
    nccl_id, failure = b"", ""
    if comm._group.rank == 0:
        try:
            nccl_id = await asyncio.wrap_future(in_thread(own.make_id))
        except RuntimeError as error:
            failure = repr(error)
    nccl_id, failure = (await share(comm, signature, [nccl_id, failure[:1000]]))[0]
    if failure:
        return str(failure)
    connecting = asyncio.wrap_future(own.connect(nccl_id))
    try:
        # NCCL's start waits for all ranks, so one that has failed must tell the others meanwhile.
        while True:
            await asyncio.wait([connecting], timeout=_LOOK_SECONDS)
            error_here = connecting.done() and connecting.exception()
            state = [connecting.done(), repr(error_here)[:1000] if error_here else ""]
            are_done, failures = zip(*await share(comm, signature, state), strict=True)
            if any(failures) or all(are_done):
                return max(failures) or None
    finally:
        connecting.cancel()
