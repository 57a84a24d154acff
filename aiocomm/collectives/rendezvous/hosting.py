"""The places where a rendezvous server runs: on a background loop, or on the caller's own."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import socket
from collections.abc import AsyncIterator

from aiocomm.address import Address
from aiocomm.collectives.rendezvous.security import (
    is_wildcard,
    may_leave_loopback,
    new_secret,
    wildcard_for,
)
from aiocomm.collectives.rendezvous.server import new_worker, serve
from aiocomm.collectives.rendezvous.vacancies import Vacancies
from aiocomm.config import Options
from aiocomm.core.background import BackgroundLoop
from aiocomm.errors import ConfigError, PeerFailedError
from aiocomm.tls import TLS
from aiocomm.transports import routes, sockets

log = logging.getLogger("aiocomm.communicator")

# After a rendezvous has failed, the server stays up to tell the ranks that come later why.
_LINGER_SECONDS = 300.0
_RANK_LINGER_SECONDS = 1.0


def unique_id(host: str = "127.0.0.1", *, tls: TLS | None = None) -> str:
    """Start a rendezvous server for one job, and return the `address` for its ranks.

    The server listens by the time this returns. It runs on a background thread, so the caller
    needs no event loop and need not be a rank. It stops once the ranks have found each other.

    Args:
        host: A name or address of this machine at which all ranks can reach it. The port is
            picked automatically.
        tls: The server's certificate, which defaults to the one in the environment. Beyond
            loopback, ranks that use TLS refuse a server that does not.

    Returns:
        Text to pass to every rank's `Communicator`. It contains a secret, and whoever has it can
        join the job.

    Raises:
        ConfigError: `host` cannot be resolved, or an `AIOCOMM_` variable is bad.
        OSError: This machine cannot listen at `host`.
    """
    return start_server(host, just_one=True, tls=tls or Options.load({}).tls)


def start_server(
    host: str = "127.0.0.1",
    just_one: bool = False,
    tls: TLS | None = None,
    vacancies: Vacancies | None = None,
) -> str:
    """Serve in the background, and return the text that ranks pass as their `address`.

    Unless `just_one` is true, the server holds one rendezvous after another and never stops.
    """
    host = Address(host, 0).host
    try:
        targets = sockets.resolve_blocking(host, 0)
    except socket.gaierror as error:
        raise ConfigError(f"cannot listen on {host!r}: {error.strerror}") from None
    secret = new_secret(tls)
    worker = new_worker(secret, tls, advertise=None)
    target = min(targets, key=lambda target: target.family != socket.AF_INET)
    name = socket.gethostname() if is_wildcard(target.address[0]) else host
    if wildcard := wildcard_for(host, target.address[0]):
        [target] = sockets.resolve_blocking(wildcard, 0)
    listener = sockets.bind(target)
    address = Address(name, listener.getsockname()[1])

    async def listen_and_serve() -> None:
        async with worker:
            worker._listen_on(listener, host)
            background.set_ready()
            await serve(worker, just_one, _LINGER_SECONDS, vacancies)

    background = BackgroundLoop(listen_and_serve, "aiocomm rendezvous")
    background.start()
    background.wait_until_ready()
    background.outcome.add_done_callback(_log_failure)
    return f"{secret}@{address.authority}"


def _log_failure(outcome: concurrent.futures.Future[None]) -> None:
    if error := outcome.exception():
        log.error("the rendezvous server has failed", exc_info=error)


@contextlib.asynccontextmanager
async def serving_locally() -> AsyncIterator[str]:
    """Like `unique_id()`, but on the running loop, and only for the length of the block."""
    secret = new_secret(tls=None)
    async with new_worker(secret, None, advertise=None) as worker:
        address = await worker.listen()
        serving = asyncio.create_task(serve(worker, just_one=True, linger=math.inf))
        try:
            yield f"{secret}@{address.authority}"
        finally:
            serving.cancel()
            await asyncio.wait([serving])


@contextlib.asynccontextmanager
async def serving_as_rank(
    address: Address, secret: str | None, options: Options
) -> AsyncIterator[int]:
    """Run the server on a rank's own loop during the block, and yield the port that it has."""
    host = address.host
    if (secret or may_leave_loopback(options)) and not routes.means_this_machine(host):
        host = wildcard_for(host, await asyncio.to_thread(routes.source_address, host)) or host
    token = secret or options.token
    worker = new_worker(token, options.tls, insecure=options.insecure, advertise=None)
    try:
        bound = await worker.listen(host, address.port)
        serving = asyncio.create_task(serve(worker, True, options.timeout))
        try:
            yield bound.port
        except (ConfigError, TimeoutError, PeerFailedError):
            # Give the other ranks time to hear why the rendezvous failed.
            await asyncio.wait([serving], timeout=_RANK_LINGER_SECONDS)
            raise
        else:
            await serving
        finally:
            serving.cancel()
            await asyncio.wait([serving])
    finally:
        await worker._shut_down(in_order=False)
