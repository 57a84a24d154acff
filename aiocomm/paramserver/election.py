"""A trainer's attempt to become the one that initializes a job."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from aiocomm.errors import MismatchError, PeerFailedError
from aiocomm.paramserver.connection import Connection


async def claim_all(servers: Sequence[Connection]) -> bool:
    """Return True with every server's claim. False means a committed job, or else to try again.

    The servers are claimed in order, so that the first decides and trainers cannot deadlock.
    """
    job = secrets.token_hex(16)
    first, *others = servers
    if not await first.call("claim", first.shard_id, job):
        return False
    claimed_on, refusing = first.endpoint, None
    for server in others:
        if not await server.call("claim", server.shard_id, job):
            refusing = server
            break
    # If the first claim was lost meanwhile, another trainer may have done the whole work.
    try:
        await first.call_once("join", first.shard_id, None)
        is_held = claimed_on is not None and first.endpoint is claimed_on
    except PeerFailedError:
        is_held = False
    if not is_held:
        for server in servers:
            server.drop()
    elif refusing is not None:
        raise MismatchError(
            f"{refusing} holds parameters and {first} holds none: that is the wrong server, or "
            "it was restarted without its checkpoints"
        )
    return is_held
