"""The four steps of a secure round, as they travel: the server prompts, and a party replies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from aiocomm._fast import Operand
from aiocomm.core.worker import Endpoint
from aiocomm.errors import ProtocolError
from aiocomm.federated import wire
from aiocomm.federated.aggregation import Payload
from aiocomm.federated.secure.primitives import PUBLIC_KEY_BYTES, SEAL_BYTES
from aiocomm.federated.secure.shamir import SHARE_BYTES

ADVERTISE, SHARE, MASK, UNMASK = "advertise", "share", "mask", "unmask"

KEYS_BYTES = 2 * PUBLIC_KEY_BYTES
"""The public key for sealing shares, and then the one for pairwise masks."""
SEALED_BYTES = 2 * SHARE_BYTES + 1 + SEAL_BYTES
"""A share of the self mask's seed, one of the mask key, and whether all numbers must be wide."""

_BLOCK_BYTES = 512 << 10


class Prompt(NamedTuple):
    step: str
    attempt: bytes
    ranks: tuple[int, ...]
    """The parties that finished the step before."""
    data: bytes = b""


def block_bytes(endpoint: Endpoint) -> int:
    """The size of a masked vector's chunks. One stays in the cache from encoding to sending."""
    return min(_BLOCK_BYTES, endpoint._max_message_bytes // 16 * 16)


def records_in(data: bytes, size: int, ranks: Sequence[int]) -> dict[int, bytes]:
    if len(data) != size * len(ranks):
        raise ProtocolError("a message of secure aggregation has the wrong size")
    return {rank: data[index * size : (index + 1) * size] for index, rank in enumerate(ranks)}


def without(ranks: Sequence[int], rank: int) -> list[int]:
    return [other for other in ranks if other != rank]


async def send_bytes(endpoint: Endpoint, head: Sequence[Any], data: bytes) -> None:
    await wire.send(endpoint, head, [Payload(b"", Operand(data, False))])


async def receive_bytes(endpoint: Endpoint, listed: Any, most: int) -> bytes:
    match listed:
        case [[_, bytes() | int() as body]] if 0 <= wire.size_of(body) <= most:
            data = bytearray(wire.size_of(body))
            await wire.receive(endpoint, [body], [Operand(data)])
            return bytes(data)
    raise ProtocolError("a message of secure aggregation is malformed")
