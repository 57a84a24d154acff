"""What the two sides say before they are connected. See docs/internals/protocol.md."""

from __future__ import annotations

import hmac
import os
import secrets
from dataclasses import dataclass
from typing import Any, TypeVar

from aiocomm._fast import WIRE_VERSION
from aiocomm.core.configured_worker import ConfiguredWorker
from aiocomm.core.connection import Connection
from aiocomm.core.records import Peer
from aiocomm.errors import AuthenticationError, ProtocolError
from aiocomm.transports.wireup import HandshakeLink

HANDSHAKE_SECONDS = 30.0

_T = TypeVar("_T")
_NONCE_BYTES = 16
_SMALLEST_SEGMENT = 1024
_INTERPRETER_MARK = secrets.token_bytes(8)


@dataclass(frozen=True)
class Fields:
    """A handshake message. Unknown fields are ignored, and known ones checked."""

    values: dict[Any, Any]
    sender: str

    def optional(self, name: str, kind: type[_T]) -> _T | None:
        value = self.values.get(name)
        if value is None or (type(value) is kind and not (isinstance(value, int) and value < 0)):
            return value
        raise self.malformed(name)

    def required(self, name: str, kind: type[_T]) -> _T:
        value = self.optional(name, kind)
        if value is None:
            raise self.malformed(name)
        return value

    def malformed(self, name: str) -> ProtocolError:
        return ProtocolError(f"{self.sender} sent a handshake with a bad or missing {name!r}")


async def receive(link: HandshakeLink) -> Fields:
    return Fields(await link.receive(), link.peer_name)


def tls_mismatch(peer_name: str, has_tls: bool) -> AuthenticationError:
    who = "asks for TLS, and this side has none"
    if has_tls:
        who = "does not speak TLS, and this side asks for it"
    return AuthenticationError(f"{peer_name} {who}; give tls to both sides")


class Challenge:
    """Each side proves that it holds the token, with an HMAC over both sides' nonces."""

    def __init__(self, token: bytes | None, dialling: bool) -> None:
        self._token = token
        self._dialling = dialling
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._their_nonce = b""

    def hello(self) -> dict[str, object]:
        return {"version": WIRE_VERSION, "nonce": self._nonce, "token": self._token is not None}

    def read_hello(self, hello: Fields) -> None:
        version = hello.required("version", int)
        if version != WIRE_VERSION:
            raise ProtocolError(
                f"{hello.sender} speaks version {version} of the protocol and this side "
                f"{WIRE_VERSION}; run the same release of aiocomm on both"
            )
        self._their_nonce = hello.required("nonce", bytes)
        if len(self._their_nonce) != _NONCE_BYTES:
            raise hello.malformed("nonce")
        if hello.required("token", bool) != (self._token is not None):
            who = "asks for a token, and this side has none"
            if self._token is not None:
                who = "has no token, and this side asks for one"
            raise AuthenticationError(f"{hello.sender} {who}; give both the same token")

    def proof(self) -> bytes:
        return self._sign(self._dialling, self._nonce + self._their_nonce)

    def proof_of(self, key: bytes) -> bytes:
        """The proof that the dialling side holds `key`, as either side works it out."""
        nonces = self._nonce, self._their_nonce
        return hmac.digest(key, b"".join(nonces if self._dialling else nonces[::-1]), "sha256")

    def check(self, introduction: Fields) -> None:
        expected = self._sign(not self._dialling, self._their_nonce + self._nonce)
        if not hmac.compare_digest(introduction.optional("proof", bytes) or b"", expected):
            raise AuthenticationError(
                f"{introduction.sender} holds another token; give both sides the same one"
            )

    def _sign(self, by_dialler: bool, nonces: bytes) -> bytes:
        if self._token is None:
            return b""
        return hmac.digest(self._token, bytes([by_dialler]) + nonces, "sha256")


def _process_mark() -> bytes:
    # Neither part is enough: a forked child inherits the mark, and process ids repeat across hosts.
    return _INTERPRETER_MARK + os.getpid().to_bytes(4)


def introduce(worker: ConfiguredWorker) -> dict[str, object]:
    """Return the fields with which a worker describes itself to its peer."""
    opened = worker._fabric and worker._fabric.opened
    versions = [each.device_version for each in (*worker._transports, opened) if each]
    fields: dict[str, object] = {
        "uid": worker.uid,
        "connection_id": secrets.randbits(32),
        "device_version": max(versions, default=0),
        "capabilities": sorted(worker._options.capabilities),
        "segment_size": worker._options.segment_size,
        "max_message_bytes": worker._engine.budget.max_message_bytes,
        "process": _process_mark(),
        "pickup": True,
        "streams": True,
    }
    if worker._fabric is not None:
        fields["fabric"] = worker._fabric.provider
    if worker.host_id:
        fields["host_id"] = worker.host_id
    return fields


@dataclass(frozen=True)
class Agreement:
    """What both sides work out alike from their two introductions."""

    segment_size: int
    in_process: bool


def read_introduction(endpoint: Connection, link: HandshakeLink, introduction: Fields) -> Agreement:
    """Record on `endpoint` what the peer has said about itself."""
    capabilities = introduction.required("capabilities", list)
    endpoint.peer = Peer(
        uid=introduction.required("uid", int),
        host_id=introduction.optional("host_id", int) or 0,
        connection_id=introduction.optional("connection_id", int),
        device_version=introduction.optional("device_version", int) or 0,
        capabilities=frozenset(name for name in capabilities if isinstance(name, str)),
        certificate_names=link.session.certificate_names() if link.session else (),
    )
    segment_size = introduction.required("segment_size", int)
    if segment_size < _SMALLEST_SEGMENT:
        raise introduction.malformed("segment_size")
    endpoint._learn_message_limit(introduction.required("max_message_bytes", int))
    if introduction.optional("pickup", bool):
        endpoint._learn_that_peer_picks_up()
    endpoint._learn_whether_peer_streams(bool(introduction.optional("streams", bool)))
    return Agreement(
        min(segment_size, endpoint._worker._options.segment_size),
        introduction.optional("process", bytes) == _process_mark(),
    )


def read_credit(fields: Fields) -> tuple[int, int, int]:
    """Return the first credit that the peer grants, after checking its range."""
    match fields.required("credit", list):
        case [int(size), int(messages), int(standing)] if (
            0 <= size < 1 << 62 and 0 <= messages < 1 << 32 and 0 <= standing < 1 << 62
        ):
            return size, messages, standing
    raise fields.malformed("credit")
