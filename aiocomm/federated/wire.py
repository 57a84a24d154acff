"""aiocomm's own federated protocol, on top of messages. See docs/internals/federated.md."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from aiocomm import errors
from aiocomm._fast import ExchangePlan, Operand, Request
from aiocomm._kernels.reduce import REDUCTION_TYPES
from aiocomm.arrays import build_dtype
from aiocomm.checkpoints.errors import CheckpointError
from aiocomm.core.worker import Endpoint
from aiocomm.errors import ProtocolError
from aiocomm.federated.aggregation import Payload

VERSION = 1
SECURE_VERSION = 2
"""It has secure aggregation in place of the calls whose data the server could read."""

HEAD, BODY = 0xFED0, 0xFED1  # message tags

# A packer's default buffer is far larger than a head needs. Its size can be set since msgpack 1.1.
_PACKER_OPTIONS = {"buf_size": 8192} if msgpack.version >= (1, 1) else {}

INLINE_BYTES = 32 << 10
MAX_CALL_BYTES = INLINE_BYTES + 4096
_CHUNK_BYTES = 2 << 20
_BYTES_UNDER_WAY = 16 << 20
_MOST_CHUNKS_UNDER_WAY = 64

_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        errors.AbortedError,
        errors.AuthenticationError,
        errors.ConfigError,
        errors.EndpointClosedError,
        errors.LimitError,
        errors.MismatchError,
        errors.NotSupportedError,
        errors.ProtocolError,
        errors.StateError,
        CheckpointError,
        MemoryError,
        TimeoutError,
    )
}


Encoded = tuple[bytes, list[Operand]]
"""A packed head, and the bodies that are too large to go inside it."""


class Destination(NamedTuple):
    """The buffers that payloads are received into, and a function that then decodes them."""

    targets: Sequence[Operand]
    result: Callable[[], Any]


def destination_in(plan: ExchangePlan, envelopes: list[bytes]) -> Destination:
    """Have `plan` allocate a buffer for each payload that the envelopes describe."""
    if len(envelopes) != len(plan.sources):
        raise ProtocolError(f"{len(envelopes)} payloads came in place of {len(plan.sources)}")
    return Destination(plan.allocate_incoming(envelopes), plan.result)


def destination_for_one(envelopes: list[bytes], limit: int, codec: int = 0) -> Destination:
    """Allocate for a single payload, as a rank does that receives a broadcast."""
    return destination_in(ExchangePlan("broadcast", 1, 2, limit, None, 0, None, codec), envelopes)


def describe_error(error: BaseException) -> list[str]:
    """Return an error as it travels: the name of its type, and its message."""
    return [type(error).__name__, str(error)]


def build_error(name: str, text: str) -> Exception:
    """Reverse `describe_error`. An unknown type gives a `ProtocolError`."""
    return _ERRORS.get(name, ProtocolError)(printable(text))


def printable(text: str) -> str:
    """Make a peer's text safe to show in a terminal or a log."""
    return "".join(each if each.isprintable() else "?" for each in text[:1000])


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in REDUCTION_TYPES:
        raise ValueError("an unknown dtype")
    return build_dtype(["ml_dtypes", name, "<"]) if name == "bfloat16" else np.dtype(name)


def pack(head: Sequence[Any]) -> bytes:
    packed: bytes = msgpack.Packer(**_PACKER_OPTIONS).pack(head)
    return packed


def unpack(data: Any) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError):
        raise ProtocolError("a message is not in the federated protocol") from None


def encode(head: Sequence[Any], payloads: Sequence[Payload], limit: int) -> Encoded:
    """Pack `head` with a list of the payloads. Small ones go inside it, and others follow it."""
    listed: list[tuple[bytes, bytes | int]] = []
    following = []
    room = min(INLINE_BYTES, limit // 2)
    for envelope, contents in payloads:
        if contents.nbytes <= room:
            room -= contents.nbytes
            listed.append((envelope, contents.tobytes()))
        else:
            following.append(contents)
            listed.append((envelope, contents.nbytes))
    return pack([*head, listed]), following


async def send_encoded(endpoint: Endpoint, encoded: Encoded) -> None:
    head, following = encoded
    await endpoint.send(head, HEAD)
    if following:
        await _move_in_chunks(
            _chunks_of(following, _chunk_bytes(endpoint)),
            lambda chunk: endpoint.send(chunk if chunk.is_flat else chunk.tobytes(), BODY),
        )


async def send_as_made(endpoint: Endpoint, chunks: Iterable[Operand]) -> None:
    """Send flat chunks that take time to make. The loop runs between them."""
    await _move_in_chunks(chunks, lambda chunk: endpoint.send(chunk, BODY), pauses=True)


def send(
    endpoint: Endpoint, head: Sequence[Any], payloads: Sequence[Payload] = ()
) -> Awaitable[None]:
    return send_encoded(endpoint, encode(head, payloads, endpoint._max_message_bytes))


def size_of(body: bytes | int) -> int:
    return len(body) if isinstance(body, bytes) else body


async def receive(
    endpoint: Endpoint, bodies: Sequence[bytes | int], targets: Sequence[Operand]
) -> None:
    """Fill each target from its body, which is the bytes or the number of bytes that follow."""
    following = []
    for body, target in zip(bodies, targets, strict=True):
        if isinstance(body, bytes) and len(body) == target.nbytes:
            target.copy_from(Operand(body, False))
        elif body == target.nbytes:
            following.append(target)
        else:
            raise ProtocolError(f"{size_of(body)} bytes were announced in place of {target.nbytes}")
    if following:
        await receive_chunks(endpoint, following, _chunk_bytes(endpoint))


async def receive_chunks(endpoint: Endpoint, targets: Sequence[Operand], chunk_bytes: int) -> None:
    await _move_in_chunks(
        _chunks_of(targets, chunk_bytes),
        lambda chunk: endpoint.recv_into(chunk, BODY) if chunk.is_flat else endpoint.recv(BODY),
        _store_chunk,
    )


def _chunk_bytes(endpoint: Endpoint) -> int:
    return min(_CHUNK_BYTES, endpoint._max_message_bytes)


def _chunks_of(operands: Iterable[Operand], chunk_bytes: int) -> Iterator[Operand]:
    for operand in operands:
        for offset in range(0, operand.nbytes, chunk_bytes):
            yield operand.part(offset, chunk_bytes)


def _store_chunk(chunk: Operand, received: Any) -> None:
    if chunk.is_flat and received.nbytes == chunk.nbytes:
        return
    if not isinstance(received, bytes) or len(received) != chunk.nbytes:
        raise ProtocolError("part of a payload has the wrong size")
    chunk.copy_from(Operand(received, False))


async def _move_in_chunks(
    chunks: Iterable[Operand],
    start: Callable[[Operand], Request[Any]],
    finish: Callable[[Operand, Any], None] = lambda chunk, received: None,
    pauses: bool = False,
) -> None:
    """Move chunks, a few at a time. Those that are not flat in memory need a copy each."""
    under_way: collections.deque[tuple[Operand, Request[Any]]] = collections.deque()

    async def finish_oldest() -> None:
        chunk, request = under_way.popleft()
        finish(chunk, await request)

    try:
        for chunk in chunks:
            under_way.append((chunk, start(chunk)))
            if pauses:
                await asyncio.sleep(0)
            most = min(_BYTES_UNDER_WAY // chunk.nbytes, _MOST_CHUNKS_UNDER_WAY)
            if len(under_way) >= (most if chunk.is_flat else 2):
                await finish_oldest()
            while under_way and under_way[0][1].done():
                await finish_oldest()  # Its memory is free for the next chunk, and still cached.
        while under_way:
            await finish_oldest()
    finally:
        for _, request in reversed(under_way):
            request.cancel()
            request.close()
