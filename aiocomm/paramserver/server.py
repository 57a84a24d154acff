"""A parameter server's life: starting, checkpointing periodically and stopping."""

from __future__ import annotations

import asyncio
import contextlib
import os
from typing import Self, Unpack

from aiocomm._text import clean_path
from aiocomm.address import Address
from aiocomm.checkpoints.directory import CheckpointDirectory
from aiocomm.core.worker import Worker
from aiocomm.errors import ConfigError, StateError
from aiocomm.keywords import Duration, WorkerOptions
from aiocomm.paramserver.service import Service, log
from aiocomm.units import parse_optional_seconds


class ParameterServer:
    """A server that holds one shard of a job's parameters, and their optimizer state.

    The constructor checks its arguments, and the server runs inside `async with`. Every client that
    passes the handshake may read and update every parameter. It logs to `aiocomm.paramserver`.

    Args:
        host: The address to listen at. Beyond loopback it needs `token`, `tls` or `insecure`.
        port: The port to listen at. 0 picks a free one. Clients look for a restarted server at the
            same address, so fix the port if the server is to be restarted.
        checkpoint_dir: The directory in which it saves, and from which it resumes. It is made if
            need be. Each server needs its own, and a new job needs an empty one.
        checkpoint_interval: The pause between periodic checkpoints, which are written only if
            something has changed. None turns them off.
        **options: The options of the server's `Worker`.

    Raises:
        ConfigError: An argument or an option has a bad value.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_interval: Duration | None = 60,
        **options: Unpack[WorkerOptions],
    ) -> None:
        self._wanted = Address(host, port)
        self._interval = parse_optional_seconds(checkpoint_interval)
        if self._interval == 0:
            raise ConfigError("the checkpoint interval must be above 0")
        if checkpoint_dir is not None:
            checkpoint_dir = clean_path(checkpoint_dir)
        if checkpoint_dir == "":
            raise ConfigError("the checkpoint directory's name is empty")
        self._worker = Worker(**options)
        directory = None if checkpoint_dir is None else CheckpointDirectory(checkpoint_dir, log)
        self._service = Service(self._worker, directory)
        self._cleanup: contextlib.AsyncExitStack | None = None
        self._stopped = asyncio.Event()

    @property
    def address(self) -> Address:
        """The address to list in each `ParameterClient`.

        Raises:
            StateError: The server has not started.
        """
        self._check_started()
        return self._worker.address

    async def serve_forever(self) -> None:
        """Wait until the server has stopped. It serves whether or not this is awaited.

        Raises:
            StateError: The server has not started.

        Cancellation:
            Cancelling ends only the wait. If it then leaves the server's `async with`, the server
            saves and stops in order.
        """
        self._check_started()
        await self._stopped.wait()

    async def __aenter__(self) -> Self:
        """Load the newest whole checkpoint, if there is one, and start listening.

        Returns:
            This server.

        Raises:
            CheckpointError: The directory is in use, cannot be used, or has only checkpoints that
                are damaged or of a newer format.
            ConfigError: `host` is unknown, or is beyond loopback and unprotected.
            OSError: `port` is in use.
            StateError: The server was started before.

        Cancellation:
            Cancelling releases the directory, and the server cannot be started again.
        """
        if self._cleanup is not None or self._stopped.is_set():
            raise StateError("this server has been started already; make a new one")
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(self._stopped.set)
            cleanup.push_async_callback(self._service.close)
            await self._service.open()
            cleanup.push_async_callback(self._close_worker)
            self._service.register_handlers()
            await self._worker.listen(self._wanted.host, self._wanted.port)
            if self._interval is not None:
                saving = asyncio.create_task(self._save_periodically(self._interval))
                cleanup.push_async_callback(asyncio.wait, [saving])
                cleanup.callback(saving.cancel)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """Finish the calls under way, stop listening, and save what has changed.

        Raises:
            CheckpointError: The last checkpoint could not be written.

        Cancellation:
            Cancelling may lose the changes since the last checkpoint, but damages no checkpoint.
        """
        assert self._cleanup is not None
        if self._worker._abort_if_loop_has_ended():
            await self._service.close()
        else:
            await self._cleanup.aclose()

    def _check_started(self) -> None:
        if self._cleanup is None:
            raise StateError("the server has not started; enter it with `async with` first")

    async def _close_worker(self) -> None:
        self._service.dismiss_waiters()
        with contextlib.suppress(TimeoutError):  # A client that misses its reply asks again.
            await self._worker.close()

    async def _save_periodically(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            # A failure has been logged, and the next checkpoint tries again.
            with contextlib.suppress(OSError, MemoryError):
                await self._service.save_changes()
