"""A rank's side of the rendezvous: it sends its own address record and receives everyone's."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from aiocomm._text import quote_reason
from aiocomm.address import Address, split_host_port
from aiocomm.collectives.rendezvous.hosting import serving_as_rank
from aiocomm.collectives.rendezvous.records import (
    RECORDS_OUTCOME,
    AddressRecord,
    ServerInfo,
    read_record,
    version_conflict,
)
from aiocomm.collectives.rendezvous.security import (
    is_wildcard,
    may_leave_loopback,
    tls_for,
    wildcard_for,
)
from aiocomm.collectives.rendezvous.server import new_worker
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.errors import ConfigError, PeerFailedError, ProtocolError

_ANSWER_SECONDS = 2.0


async def exchange_records(
    worker: Worker,
    server: ServerInfo,
    rank: int,
    world_size: int,
    make_record: Callable[[Address], AddressRecord],
) -> list[AddressRecord]:
    """Make `worker` listen where the other ranks can reach it, and return every rank's record.

    If this is the server's `host_rank`, it also runs the server meanwhile.
    """
    options = worker._options
    join = functools.partial(_join, worker, server, rank, world_size, make_record)
    if rank != server.host_rank:
        return await join(options.timeout)
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(serving_as_rank(server.address, server.secret, options))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                # If another rank 0 has the port, joining makes its server tell every rank so.
                with contextlib.suppress(OSError):
                    await join(_ANSWER_SECONDS)
            raise
        return await join(options.timeout)
    raise AssertionError("unreachable")


async def _join(
    worker: Worker,
    server: ServerInfo,
    rank: int,
    world_size: int,
    make_record: Callable[[Address], AddressRecord],
    timeout: float | None,
) -> list[AddressRecord]:
    loop = asyncio.get_running_loop()
    started = loop.time()
    async with calling(worker, server, timeout, rank) as (endpoint, own):
        remaining = None if timeout is None else max(0.0, timeout - (loop.time() - started))
        await endpoint.send([rank, world_size, timeout, remaining, list(make_record(own))])
        try:
            # The server reports a timeout itself, since it can name the ranks that are missing.
            async with asyncio.timeout(None if remaining is None else remaining + _ANSWER_SECONDS):
                outcome = await endpoint.recv()
        except TimeoutError:
            raise TimeoutError(
                f"{_name_of(server, rank)} gave no answer within {timeout:g} s"
            ) from None
    return [
        record._replace(
            address=str(resolve_wildcard(Address.parse(record.address), server.address))
        )
        for record in _read_outcome(outcome, world_size)
    ]


@contextlib.asynccontextmanager
async def calling(
    worker: Worker, server: ServerInfo, timeout: float | None, rank: int = 0
) -> AsyncIterator[tuple[Endpoint, Address]]:
    """Give a connection to `server`, and the address at which `worker` now listens."""
    token = server.secret.encode() if server.secret else worker._options.token
    tls = await tls_for(server, worker._options.tls)
    async with new_worker(token, tls, peer_timeout=worker._options.peer_timeout) as client:
        endpoint, dial = client._dial(server.address, timeout)
        endpoint._peer_name = f"{_name_of(server, rank)} at {server.address.authority}"
        await endpoint.ready()
        yield endpoint, await listen_facing(worker, server.address, dial.local_host)


def _name_of(server: ServerInfo, rank: int) -> str:
    owner = "rank 0's" if server.host_rank == 0 and rank != 0 else "the"
    return f"{owner} rendezvous server"


async def listen_facing(worker: Worker, server: Address, source: str) -> Address:
    """Listen at `source`, which faces `server`, and return the address for this rank's record.

    A wildcard in the record stands for the server's machine.
    """
    options, host = worker._options, server.host
    advertised = options.advertise
    port = (advertised and split_host_port(advertised)[1]) or 0
    wildcard = wildcard_for(host, source) if may_leave_loopback(options) else None
    if is_wildcard(host):
        wildcard = host
    own = worker.address if worker._listener else await worker.listen(wildcard or source, port)
    return replace(own, host=wildcard) if wildcard and not advertised else own


def resolve_wildcard(address: Address, server: Address) -> Address:
    return replace(address, host=server.host) if is_wildcard(address.host) else address


def _read_outcome(outcome: Any, world_size: int) -> list[AddressRecord]:
    match outcome:
        case [str(kind), list(records)] if kind == RECORDS_OUTCOME and len(records) == world_size:
            if conflict := version_conflict(dict(enumerate(records))):  # An older server does not.
                raise ConfigError(conflict)
            return [read_record(record) for record in records]
        case ["config", str(text)]:
            raise ConfigError(quote_reason(text))
        case ["timeout", str(text)]:
            raise TimeoutError(quote_reason(text))
        case ["failed", str(text), int(rank)]:
            raise PeerFailedError(quote_reason(text), rank)
    raise ProtocolError("the worker at that address is not a rendezvous server; check the address")
