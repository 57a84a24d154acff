"""Joining as the replacement that `aiocomm run --max-restarts` has started for a failed rank."""

from __future__ import annotations

import contextlib

from aiocomm.address import Address
from aiocomm.collectives.growth.joining import Joining, NoDoorError
from aiocomm.collectives.lifecycle import CommunicatorLifecycle
from aiocomm.collectives.rendezvous.client import calling
from aiocomm.collectives.rendezvous.records import ServerInfo
from aiocomm.errors import AuthenticationError, PeerFailedError, ProtocolError


async def replace(comm: CommunicatorLifecycle, server: ServerInfo, place: int, size: int) -> bool:
    """Join the running job. Return False if there is none, and the ranks must found it."""
    worker, is_stranded = comm._job.worker, False
    while True:
        async with calling(worker, server, worker._options.timeout) as (endpoint, own):
            await endpoint.send(["vacancy", place, size, str(own), is_stranded])
            answer = await endpoint.recv()
        match answer:
            case ["found"]:
                return False
            case ["over"]:
                raise PeerFailedError(f"the job ended before it had admitted the new rank {place}")
            case ["join", bytes(key), list(addresses)]:
                # A dead rank's port may have passed to a stranger, who has another token.
                with contextlib.suppress(NoDoorError, AuthenticationError):
                    await Joining(comm, key, list(map(Address.parse, addresses))).run()
                    return True
            case _:
                raise ProtocolError("the launcher sent an answer that cannot be read")
        is_stranded = True
