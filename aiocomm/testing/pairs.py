"""Two connected endpoints, for tests."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple, Unpack

from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import NotSupportedError
from aiocomm.keywords import WorkerOptions
from aiocomm.transports import Transport


class Pair(NamedTuple):
    """Two endpoints that are connected to each other. Each has a worker of its own.

    Attributes:
        client: The endpoint that dialled.
        server: The endpoint that was accepted.
    """

    client: Endpoint
    server: Endpoint


@contextlib.asynccontextmanager
async def endpoint_pair(
    transport: str | Transport = "shm", **options: Unpack[WorkerOptions]
) -> AsyncIterator[Pair]:
    """Connect two new workers on the running loop, for the length of an `async with` block.

    Args:
        transport: `"shm"`, `"ofi"`, `"tcp"`, `"tls"` or a transport of yours. `"ofi"` needs the
            `fabric` option, and `"tls"` the `tls` option, with a certificate for 127.0.0.1.
        **options: The options of both workers.

    Yields:
        The two endpoints. Leaving the block closes their workers.

    Raises:
        NotSupportedError: The workers connected over some other transport.
        ConfigError: An option is unknown or has a bad value.

    Cancellation:
        Both workers are aborted.
    """
    name = transport if isinstance(transport, str) else transport.name
    options.setdefault("shared_memory", name == "shm")
    listening, dialling = Worker(**options), Worker(**options)
    if not isinstance(transport, str):
        listening.add_transport(transport)
        dialling.add_transport(transport)
    async with listening, dialling:
        client = await dialling.connect(await listening.listen())
        if client.transport != name:
            reason = client.statistics().fallback_reason
            raise NotSupportedError(f"the pair uses {client.transport}, not {name}: {reason}")
        yield Pair(client, await listening.accept())
