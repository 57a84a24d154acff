"""Starts a pool's processes, all alike, and meets each when it connects."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import os
import pickle
import secrets
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aiocomm._kernels.claims import TABLE_BYTES, ClaimTable
from aiocomm._system.cpython.processes import MultiprocessingState
from aiocomm._system.linux import abi
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.keywords import WorkerOptions
from aiocomm.launch.tied_process import TiedProcess
from aiocomm.pools import child
from aiocomm.pools.member import Member


def own_options(options: WorkerOptions) -> WorkerOptions:
    """Both sides unpickle, so they get a secret of their own. The environment's is for others."""
    token = options.get("token") or secrets.token_hex(16)
    local: WorkerOptions = {"tls": None, "advertise": None, "fabric": "off"}
    return {**local, "capabilities": ["messages"], **options, "token": token}


class Starter:
    """It notes this process's state once, so that a replacement is like the first process."""

    def __init__(
        self,
        options: WorkerOptions,
        concurrency: int,
        variables: Mapping[str, str],
        descriptors: Sequence[int],
    ) -> None:
        child.refuse_while_importing()
        self._env = {**os.environ, **variables}
        self._path = [entry for entry in sys.path if isinstance(entry, str)]
        folder = None
        with contextlib.suppress(FileNotFoundError):
            folder = os.getcwd()
        state = MultiprocessingState.of_this_process()
        self._descriptors = [*descriptors, *filter(None, [state.tracker])]
        self._terms = child.Terms(
            os.getpid(), "", b"", options, concurrency, list(sys.argv), folder, state
        )
        self._expected: dict[bytes, asyncio.Future[Endpoint]] = {}

    async def listen(self, worker: Worker) -> None:
        self._terms = self._terms._replace(address=str(await worker.listen()))

    async def accept_all(self, worker: Worker) -> None:
        while True:
            worker._engine.run(self._meet(await worker.accept()), "pool").release()

    async def _meet(self, endpoint: Endpoint) -> None:
        with contextlib.suppress(ConnectionError):
            secret = await endpoint.recv()
            if type(secret) is bytes and secret in self._expected:
                self._expected.pop(secret).set_result(endpoint)
            else:
                endpoint.abort()

    def start(self, slot: int) -> Newcomer:
        terms = self._terms._replace(secret=secrets.token_bytes(16))
        with open(abi.memfd_create("aiocomm-pool"), "r+b") as file:
            file.seek(TABLE_BYTES)
            pickle.dump(terms, file)
            file.flush()
            claims = ClaimTable(mmap.mmap(file.fileno(), TABLE_BYTES))
            command = child.command(self._path, file.fileno())
            process = TiedProcess(command, self._env, [file.fileno(), *self._descriptors])
        connected = self._expected[terms.secret] = asyncio.get_running_loop().create_future()
        process.returncode.add_done_callback(lambda _: self._expected.pop(terms.secret, None))
        return Newcomer(slot, process, claims, connected)


class Newcomer(NamedTuple):
    slot: int
    process: TiedProcess
    claims: ClaimTable
    connected: asyncio.Future[Endpoint]

    async def member(self) -> Member | None:
        """Wait until it has connected, or return None if it ends first."""
        either: list[asyncio.Future[Any]] = [self.connected, self.process.returncode]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self.connected.done():
            return None
        return Member(self.slot, self.connected.result(), self.claims)
