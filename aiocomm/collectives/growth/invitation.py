"""The text with which a process can join a running job."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from aiocomm._text import clean
from aiocomm.address import INVITATION_PREFIX, Address
from aiocomm.errors import ConfigError

MOST_NAMED = 16
"""A newcomer dials every rank that its invitation names."""

_FORMAT = 1
_LONGEST_TEXT = 1 << 18
_CHECK_BYTES = 4


@dataclass(frozen=True, repr=False)
class Invitation:
    """It has no `repr`, and no error quotes it, because the token and the key are secret."""

    token: bytes | None
    key: bytes
    """Tells apart the communicators that share a token. `shrink` and `grow` pass it on."""
    addresses: Sequence[Address]

    def encode(self) -> str:
        places = [[address.host, address.port, address.uid] for address in self.addresses]
        body = msgpack.packb([_FORMAT, self.token, self.key, places])
        # Base32 survives shells, URLs and changes of letter case.
        digits = base64.b32encode(body + _checksum(body)).decode()
        return INVITATION_PREFIX + digits.rstrip("=").lower()

    @classmethod
    def parse(cls, text: object) -> Invitation:
        if isinstance(text, bytes):
            text = text.decode(errors="replace")
        if not isinstance(text, str):
            raise ConfigError(
                f"an invitation is the text of `comm.invitation`, not a {type(text).__name__}"
            )
        text = "".join(clean(text[:_LONGEST_TEXT]).split()).lower()
        if not text.startswith(INVITATION_PREFIX):
            raise ConfigError(
                f"that is not an invitation, which starts with {INVITATION_PREFIX!r}; "
                "pass the text of `comm.invitation` from a rank of the running job"
            )
        match _unpack(text.removeprefix(INVITATION_PREFIX)):
            case [int(version), *_] if version != _FORMAT:
                raise ConfigError("the invitation comes from another release of aiocomm")
            case [_, bytes() | None as token, bytes(key), [_, *_] as places] if all(
                isinstance(place, list) and len(place) == 3 for place in places
            ):
                return cls(token, key, [Address(*place) for place in places])
        raise ConfigError("the invitation is damaged or cut short; copy all of it again")


def spread(count: int) -> Sequence[int]:
    """Which of `count` ranks to name. They lie far apart, so that one machine has few of them."""
    named = min(count, MOST_NAMED)
    return [index * count // named for index in range(named)]


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECK_BYTES)


def _unpack(digits: str) -> Any:
    try:
        data = base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)
        body = data[:-_CHECK_BYTES]
        return msgpack.unpackb(body) if data[-_CHECK_BYTES:] == _checksum(body) else None
    except (ValueError, msgpack.UnpackException):
        return None
