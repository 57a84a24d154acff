"""Serves XGBoost's own gRPC protocol. It needs grpcio, so it is imported only on demand."""

from __future__ import annotations

import asyncio
import functools
import socket
from collections.abc import Sequence
from typing import Any

import grpc

from aiocomm.address import Address
from aiocomm.config import Options
from aiocomm.errors import (
    AuthenticationError,
    ConfigError,
    EndpointClosedError,
    LimitError,
    MismatchError,
    NotSupportedError,
    ProtocolError,
    StateError,
)
from aiocomm.federated import xgboost_wire
from aiocomm.federated.coordinator import Coordinator, check_name
from aiocomm.federated.log import log
from aiocomm.federated.rounds import Outcome, Rounds
from aiocomm.federated.xgboost_wire import Call
from aiocomm.tls import read_pem
from aiocomm.transports import sockets

_STATUS: dict[type[Exception], grpc.StatusCode] = {
    AuthenticationError: grpc.StatusCode.PERMISSION_DENIED,
    ConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    EndpointClosedError: grpc.StatusCode.UNAVAILABLE,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    MemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    MismatchError: grpc.StatusCode.INVALID_ARGUMENT,
    NotSupportedError: grpc.StatusCode.UNIMPLEMENTED,
    ProtocolError: grpc.StatusCode.INVALID_ARGUMENT,
    StateError: grpc.StatusCode.FAILED_PRECONDITION,
    TimeoutError: grpc.StatusCode.DEADLINE_EXCEEDED,
}


class XGBoostPort:
    """XGBoost has no call to join or leave, so a job is known by its sequence numbers.

    Calls numbered 0 gather in a job of their own, which replaces the running one only when every
    rank has come. So a stray worker cannot end a job.
    """

    def __init__(self, world_size: int, timeout: float | None, names: Sequence[str] | None) -> None:
        self.port = 0
        self._world_size = world_size
        self._timeout = timeout
        self._names = names
        self._running = self._new_job(0)
        self._starting = self._new_job(1)
        self._is_stopping = False

    async def start(self, wanted: Address, options: Options) -> None:
        # Choose one address as a worker does, since gRPC would bind all the addresses of a name.
        try:
            targets = await sockets.resolve(wanted.host, wanted.port)
        except socket.gaierror as error:
            raise ConfigError(f"cannot listen on {wanted.host!r}: {error.strerror}") from None
        target = min(targets, key=lambda target: target.family != socket.AF_INET)
        if not (sockets.is_loopback(target.address[0]) or options.tls or options.insecure):
            raise ConfigError(
                f"anyone who can reach {wanted.host} could use the XGBoost port, and XGBoost "
                "cannot present a token; pass tls=..., or insecure=True if you trust the network"
            )
        credentials = _credentials(options)
        most = min(
            options.max_message_bytes + xgboost_wire.MAX_FRAMING_BYTES,
            xgboost_wire.MAX_MESSAGE_BYTES,
        )
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method: grpc.unary_unary_rpc_method_handler(functools.partial(self._serve, method))
            for method in xgboost_wire.METHODS
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(xgboost_wire.SERVICE, methods)],
            # With gRPC's default, two servers could take one port and split a job between them.
            options=[("grpc.max_receive_message_length", most), ("grpc.so_reuseport", 0)],
        )
        where = Address(target.address[0], wanted.port).authority
        try:
            if credentials is None:
                self.port = self._server.add_insecure_port(where)
            else:
                self.port = self._server.add_secure_port(where, credentials)
        except RuntimeError:
            raise ConfigError(
                f"cannot open the XGBoost port at {where}; is something listening there already?"
            ) from None
        starting = asyncio.create_task(self._server.start())
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            # gRPC goes on starting, and can be stopped only when that is done.
            await starting
            await self._server.stop(None)
            raise

    async def stop(self, grace: float | None) -> None:
        self._is_stopping = True
        for job in (self._running, self._starting):
            job.stop(_stopped())
        await self._server.stop(grace)

    def _new_job(self, number: int) -> Coordinator:
        rounds = Rounds(self._world_size, replays=False)
        rounds.job = number
        return Coordinator(rounds, self._timeout, "XGBoost job")

    async def _serve(
        self, method: str, message: bytes, context: grpc.aio.ServicerContext[bytes, bytes]
    ) -> bytes:
        outcome = None
        try:
            call = xgboost_wire.read_call(method, message, self._world_size)
            if self._names is not None:
                check_name(self._names, call.rank, _certificate_names(context))
            job = self._running if call.sequence else self._starting
            outcome = await self._submit(job, call)
            payloads = await job.payloads_of(outcome)
            if not outcome.answers:
                outcome.answers[method] = xgboost_wire.write_reply(payloads)
            reply: bytes = outcome.answers[method]
            return reply
        except tuple(_STATUS) as error:
            if outcome is None and not self._is_stopping:
                log.warning("refused the XGBoost worker at %s: %s", context.peer(), error)
            status = next(code for kind, code in _STATUS.items() if isinstance(error, kind))
            context.set_code(status)
            context.set_details(str(error))
            return b""

    async def _submit(self, job: Coordinator, call: Call) -> Outcome:
        rank, rounds = call.rank, job.rounds
        if self._is_stopping:
            raise _stopped()
        if job is self._starting and rounds.number > 1:  # Its first round timed out.
            job = self._starting = self._new_job(rounds.job)
            rounds = job.rounds
        job.join(rank, b"")
        duplicate = ConfigError(f"rank {rank} is at work already; give each worker its own rank")
        if rank in rounds.inputs and call.sequence + 1 == rounds.number:
            raise duplicate
        closing = job.submit(rank, call.sequence + 1, call.input)
        if job is self._running:
            self._starting.withdraw(rank, duplicate)
        elif closing.done():
            self._running.stop(StateError("every rank has begun another job"))
            self._running, self._starting = job, self._new_job(rounds.job + 1)
        number = rounds.number
        try:
            return await closing
        except asyncio.CancelledError:
            # The worker has gone, and XGBoost never repeats a call.
            if closing.cancelled() and rounds.number == number:
                job.withdraw(rank)
            raise


def _stopped() -> EndpointClosedError:
    return EndpointClosedError("the federated server was stopped")


def _credentials(options: Options) -> grpc.ServerCredentials | None:
    tls = options.tls
    if tls is None:
        return None
    key, cert, ca = read_pem("key", tls.key), read_pem("cert", tls.cert), read_pem("ca", tls.ca)
    if b"ENCRYPTED" in key:
        raise ConfigError(f"gRPC cannot read the encrypted key {tls.key}; give it a plain one")
    return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)


def _certificate_names(context: grpc.aio.ServicerContext[bytes, bytes]) -> list[str]:
    """Return the names in the client's certificate, as `Peer.certificate_names` would."""
    found = context.auth_context()
    names = [*found.get("peer_dns", ()), *found.get("peer_ip", ())]
    return [name.decode(errors="replace") for name in names or found.get("x509_common_name", ())]
