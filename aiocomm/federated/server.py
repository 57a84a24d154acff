"""The federated server: its settings, its two ports, and how it starts and stops."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import operator
import os
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Self, Unpack

from aiocomm._text import clean, clean_path
from aiocomm.address import Address
from aiocomm.collectives.ranks import check_place
from aiocomm.core.worker import Worker
from aiocomm.errors import AbortedError, ConfigError, NotSupportedError, StateError
from aiocomm.federated.checkpoint import Store
from aiocomm.federated.coordinator import Coordinator
from aiocomm.federated.rounds import Rounds
from aiocomm.federated.secure import rules
from aiocomm.federated.sessions import Sessions
from aiocomm.keywords import Duration, WorkerOptions
from aiocomm.units import parse_optional_seconds

if TYPE_CHECKING:
    from aiocomm.federated.xgboost_port import XGBoostPort


class FederatedServer:
    """A server that runs rounds for `world_size` parties, job after job.

    The constructor checks its arguments, and `async with` starts the server. It logs to
    `aiocomm.federated`.

    Args:
        world_size: The number of parties.
        host: The address to listen at. Beyond loopback it needs `token`, `tls` or `insecure`.
        port: The port to listen at. 0 picks a free one.
        round_timeout: How long a round waits after its first input. None sets no deadline.
        quorum: How many parties an `average` needs at the deadline. The default is all of them.
        names: The name that each rank's certificate must have. It needs `tls`. Without it, anyone
            who passes the handshake may take any free rank.
        xgboost_port: A second port, for unmodified XGBoost workers. 0 picks a free one.
        checkpoint_dir: The directory in which it saves the job before it answers any party, and
            from which it resumes. It is made if need be. Fix `port` too, so that the parties find
            the server again. XGBoost's jobs are not saved.
        secure_aggregation: Whether the parties mask their inputs, so that the server learns only
            their sum or weighted average. Every party must say the same. It needs at least three
            parties, and a `quorum` of at least three that is a majority.
        **options: The options of the server's `Worker`.

    Raises:
        ValueError: `world_size` is below 1.
        ConfigError: Another argument or an option has a bad value.
        NotSupportedError: `xgboost_port` is given, and grpcio is not installed.
    """

    def __init__(
        self,
        world_size: int,
        host: str = "127.0.0.1",
        port: int = 0,
        round_timeout: Duration | None = 300,
        quorum: int | None = None,
        names: Sequence[str] | None = None,
        *,
        xgboost_port: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        secure_aggregation: bool = False,
        **options: Unpack[WorkerOptions],
    ) -> None:
        _, self._world_size = check_place(0, world_size)
        self._wanted = Address(host, port)
        self._xgboost_wanted = None if xgboost_port is None else Address(host, xgboost_port)
        self._round_timeout = _check_timeout(round_timeout)
        self._quorum = None if quorum is None else operator.index(quorum)
        if self._quorum is not None and not 1 <= self._quorum <= self._world_size:
            raise ConfigError(f"quorum must be from 1 to {self._world_size}, not {quorum}")
        if quorum is not None and self._round_timeout is None:
            raise ConfigError("a quorum takes effect at the deadline, so it needs a round_timeout")
        self._is_secure = rules.check_switch(secure_aggregation)
        if self._is_secure:
            rules.check_sizes(self._world_size, self._quorum)
            if xgboost_port is not None:
                raise ConfigError(
                    "XGBoost's workers send their data in the clear, so secure_aggregation rules "
                    "out xgboost_port; run a second server for them"
                )
        directory = None if checkpoint_dir is None else clean_path(checkpoint_dir)
        if directory == "":
            raise ConfigError("checkpoint_dir is an empty name")
        self._store = (
            None if directory is None else Store(directory, self._world_size, self._is_secure)
        )
        self._worker = Worker(**options)
        self._names = None if names is None else self._check_names(names)
        if xgboost_port is not None and importlib.util.find_spec("grpc") is None:
            raise NotSupportedError(
                "the XGBoost port needs grpcio; install aiocomm with its `xgboost` extra"
            )
        self._entered = False
        self._coordinator: Coordinator | None = None
        self._sessions: Sessions | None = None
        self._serving: asyncio.Task[None] | None = None
        self._xgboost: XGBoostPort | None = None
        self._closed = asyncio.Event()

    def __repr__(self) -> str:
        where = f" at {self.address.authority}" if self._serving else ""
        return f"<FederatedServer for {self._world_size} ranks{where}>"

    @property
    def address(self) -> Address:
        """The address to give each `FederatedCommunicator`.

        Raises:
            StateError: The server has not started.
        """
        self._check_started()
        return self._worker.address

    @property
    def xgboost_address(self) -> str | None:
        """The `host:port` to give XGBoost as `federated_server_address`.

        It is None if the server has no `xgboost_port`.

        Raises:
            StateError: The server has not started.
        """
        self._check_started()
        if self._xgboost is None:
            return None
        return Address(self.address.host, self._xgboost.port).authority

    async def serve_forever(self) -> None:
        """Wait until the server is closed. It serves whether or not this is awaited.

        Raises:
            StateError: The server has not started.

        Cancellation:
            Cancelling ends only the wait. If it then leaves the server's `async with`, the server
            closes in order.
        """
        self._check_started()
        await self._closed.wait()

    async def close(self) -> None:
        """Send the results of closed rounds, fail the open one, and disconnect every party.

        The parties' calls then raise `EndpointClosedError`. With `checkpoint_dir`, the open round
        does not fail, and the parties wait for the server to come back. Closing again does nothing.

        Raises:
            TimeoutError: A party had not taken its result after `close_timeout`.

        Cancellation:
            Cancelling aborts the connections that are left.
        """
        await self._shut_down(None)

    async def __aenter__(self) -> Self:
        """Start listening.

        Returns:
            This server.

        Raises:
            StateError: The server was started or closed before.
            ConfigError: `host` is unknown, or is beyond loopback and unprotected; or the XGBoost
                port cannot be opened.
            OSError: `port` is in use; or `checkpoint_dir` is in use, cannot be read, or holds a
                checkpoint that is damaged or is of another kind of job.

        Cancellation:
            Cancelling closes the server.
        """
        if self._entered:
            raise StateError("a server starts only once; make a new one")
        self._entered = True
        self._coordinator, self._sessions = coordinator, sessions = self._build_service()
        try:
            if coordinator.saver is not None and (checkpoint := await coordinator.saver.open()):
                coordinator.resume(checkpoint)
            if self._xgboost_wanted is not None:
                from aiocomm.federated.xgboost_port import XGBoostPort

                port = XGBoostPort(self._world_size, self._round_timeout, self._names)
                await port.start(self._xgboost_wanted, self._worker._options)
                self._xgboost = port
            await self._worker.listen(self._wanted.host, self._wanted.port)
        except BaseException as error:
            await self._shut_down(type(error))
            raise
        self._serving = asyncio.create_task(self._worker.serve(sessions.handle))
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        """Close the server as `close` does, or abort it if the block raised an error.

        Cancellation:
            Cancelling aborts the connections that are left.
        """
        # `serve_forever` usually ends by being cancelled, so that counts as an orderly stop. After
        # an abort, the parties would see a broken link and try to reconnect.
        await self._shut_down(None if kind is asyncio.CancelledError else kind)

    def _build_service(self) -> tuple[Coordinator, Sessions]:
        rounds = Rounds(self._world_size, self._quorum, is_durable=self._store is not None)
        if not self._is_secure:
            coordinator = Coordinator(rounds, self._round_timeout, store=self._store)
            return coordinator, Sessions(coordinator, self._names)
        from aiocomm.federated.secure.coordinator import SecureCoordinator
        from aiocomm.federated.secure.sessions import SecureSessions

        coordinator = SecureCoordinator(rounds, self._round_timeout, self._store)
        return coordinator, SecureSessions(coordinator, self._names)

    async def _shut_down(self, failure: type[BaseException] | None) -> None:
        self._entered = True
        if self._worker._abort_if_loop_has_ended():
            if self._store is not None:
                self._store.close()
            return
        grace = 0 if failure else self._worker.get_option("close_timeout")
        # The stack runs every step, from the last to the first, even if one is cancelled.
        async with contextlib.AsyncExitStack() as steps:
            steps.callback(self._closed.set)
            if self._coordinator is not None and self._coordinator.saver is not None:
                steps.push_async_callback(self._coordinator.saver.close)
            if self._serving is not None:
                steps.push_async_callback(asyncio.wait, [self._serving])
            if self._xgboost is not None:
                steps.push_async_callback(self._xgboost.stop, grace)
            # An orderly close would tell the parties of a saved job not to come back.
            ending = failure if self._store is None else AbortedError
            steps.push_async_callback(self._worker.__aexit__, ending, None, None)
            if self._serving is not None:
                steps.callback(self._serving.cancel)
            if self._sessions is not None:
                self._sessions.stop()
                if self._store is not None and failure is None:
                    await self._sessions.wait_stopped(grace)

    def _check_started(self) -> None:
        if self._serving is None:
            raise StateError("the server has not started; use `async with`")

    def _check_names(self, names: Sequence[str]) -> tuple[str, ...]:
        if (
            isinstance(names, str)
            or not isinstance(names, Sequence)
            or len(names) != self._world_size
            or not all(isinstance(name, str) and clean(name) for name in names)
        ):
            raise ConfigError(
                f"names must list a certificate name for each of the {self._world_size} ranks"
            )
        if self._worker.get_option("tls") is None:
            raise ConfigError("names are checked against certificates, so they need tls")
        return tuple(map(clean, names))


def _check_timeout(timeout: Duration | None) -> float | None:
    try:
        seconds = parse_optional_seconds(timeout)
    except ValueError as error:
        raise ConfigError(f"Bad value for round_timeout: {error}") from None
    if seconds == 0:
        raise ConfigError("round_timeout must be more than 0, or None for no deadline")
    return seconds
