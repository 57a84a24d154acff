import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import aiocomm
from aiocomm.federated import FederatedCommunicator, FederatedServer
from tests.support import PeerProcess, until

ROOT = Path(aiocomm.__file__).parent.parent


@contextlib.asynccontextmanager
async def federation(size=3, transport="tcp", **settings):
    """A server and all its parties, on this loop."""
    async with FederatedServer(size, **settings) as server, contextlib.AsyncExitStack() as stack:
        parties = [
            party(server, rank, size, transport, **_shared(settings)) for rank in range(size)
        ]
        yield server, [await stack.enter_async_context(each) for each in parties]


def _shared(settings):
    return {name: settings[name] for name in settings.keys() & {"secure_aggregation"}}


def party(server, rank, size=3, transport="tcp", **options):
    return FederatedCommunicator(
        rank, size, server.address, shared_memory=transport == "shm", **options
    )


async def each(parties, call):
    """What `call` gives or raises on every party."""
    return await asyncio.gather(*map(call, parties), return_exceptions=True)


async def arrived(server, *ranks):
    rounds = server._sessions._coordinator.rounds
    await until(lambda: set(rounds.inputs) == set(ranks))


def pass_deadline(server):
    """In place of a short `round_timeout`, which a busy machine would pass too soon."""
    server._sessions._coordinator._close_round()


@contextlib.contextmanager
def python(*arguments, stderr=None):
    with subprocess.Popen(
        [sys.executable, "-u", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        bufsize=0,
        cwd=ROOT,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "no_grpc_proxy": "127.0.0.1"},
    ) as process:
        try:
            yield PeerProcess(process)
        finally:
            process.kill()


def tls_flags(tls):
    return ["--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-ca", tls.ca]


@contextlib.contextmanager
def reserved_port():
    """A port that no other test is given, even while its server is down."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


class Site:
    """Where one server after another listens at the same port."""

    def __init__(self, size, **settings):
        self.server = None
        self._make = lambda: FederatedServer(size, **settings)

    async def restart(self):
        if self.server:
            await self.server.close()
        self.server = await self._make().__aenter__()


@contextlib.asynccontextmanager
async def restartable(directory, size=3, transport="tcp", **settings):
    """Like `federation`, with a `Site` whose servers share a checkpoint directory."""
    async with contextlib.AsyncExitStack() as stack:
        port = stack.enter_context(reserved_port())
        site = Site(size, port=port, checkpoint_dir=directory, **settings)
        await site.restart()
        stack.push_async_callback(lambda: site.server.close())
        parties = [
            party(site.server, rank, size, transport, **_shared(settings)) for rank in range(size)
        ]
        yield site, [await stack.enter_async_context(each) for each in parties]
