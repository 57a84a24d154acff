"""Where a worker listens, as an object, as text and as bytes."""

from __future__ import annotations

import ipaddress
import numbers
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TypeAlias

import msgpack

from aiocomm._text import clean
from aiocomm.errors import ConfigError

INVITATION_PREFIX = "aiocomm-invitation-"

_SCHEME = "aiocomm"
_LONGEST_INPUT = 4096
_LONGEST_HOST = 253
_MOST_ATTRIBUTES = 32
_LONGEST_ATTRIBUTE_NAME = 64

# No UTF-8 text holds this byte, so the two forms cannot be confused.
_MAGIC = 0xC1
_VERSION = 1
# The header has the magic, version, uid and port. The host and any attributes follow in msgpack.
_HEADER = struct.Struct("!BBQH")

_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?")
_PORT = re.compile(r"[0-9]{1,9}")
_UID = re.compile(r"[0-9a-fA-F]{16}")


@dataclass(frozen=True, repr=False)
class Address:
    """Where a worker listens.

    An address is hashable and can be pickled, and it holds no secret. Both `str(address)` and
    `bytes(address)` can be read back by `parse`, and by every call that takes an address.

    Args:
        host: A host name or an IP address.
        port: The TCP port.
        uid: The `uid` of the worker that listens there, or 0 for whichever does.
        attributes: Facts about that worker's transports. They travel only in the bytes form, and
            take no part in equality.

    Raises:
        ConfigError: One of the values is malformed or out of range.
    """

    host: str
    port: int
    uid: int = 0
    attributes: Mapping[str, int] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.host, str):
            object.__setattr__(self, "host", clean(self.host))
        _check_host(self.host)
        object.__setattr__(self, "port", _unsigned("port", self.port, 16))
        object.__setattr__(self, "uid", _unsigned("uid", self.uid, 64))
        object.__setattr__(self, "attributes", _frozen_attributes(self.attributes))

    @classmethod
    def parse(cls, value: object) -> Address:
        """Read an address in any of its forms.

        Args:
            value: An `Address`, its `str` or `bytes`, `"host:port"` or `(host, port)`.

        Returns:
            The address. No name is resolved, and no connection is made.

        Raises:
            ConfigError: `value` is anything else.
        """
        if isinstance(value, Address):
            return value
        if isinstance(value, str):
            return _from_text(value)
        if isinstance(value, bytes | bytearray | memoryview):
            _check_length(memoryview(value).nbytes)
            return _from_bytes(bytes(value))
        if isinstance(value, tuple | list):
            if len(value) != 2:
                raise ConfigError(f"An address pair is (host, port), not {len(value)} items.")
            return cls(*value)
        raise ConfigError(
            f"Cannot read an address from {type(value).__name__}. "
            "Pass an Address, its str or bytes, 'host:port' or (host, port)."
        )

    @property
    def authority(self) -> str:
        """The text `host:port`, with an IPv6 host in brackets."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{_SCHEME}://{self.authority}" + (f"/{self.uid:016x}" if self.uid else "")

    def __repr__(self) -> str:
        return f"<Address {self}>"

    def __bytes__(self) -> bytes:
        items = [self.host, dict(self.attributes)] if self.attributes else [self.host]
        body: bytes = msgpack.packb(items)
        return _HEADER.pack(_MAGIC, _VERSION, self.uid, self.port) + body

    def __reduce__(self) -> tuple[type[Address], tuple[object, ...]]:
        # A mapping proxy cannot be pickled.
        return type(self), (self.host, self.port, self.uid, dict(self.attributes))


AddressLike: TypeAlias = Address | str | bytes | tuple[str, int]


def split_host_port(text: str) -> tuple[str, int | None]:
    """Split and check `host`, `host:port`, `[ipv6]`, `[ipv6]:port` or a bare IPv6 address."""
    _check_quotable(text)
    text = clean(text)
    port: str | None
    if "/" in text:
        raise ConfigError(f"{text!r} is not host[:port]. Leave out any scheme or path.")
    if bracketed := _BRACKETED.fullmatch(text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    _check_host(host)
    if port is None:
        return host, None
    if not _PORT.fullmatch(port):
        raise ConfigError(f"The port in {text!r} must be a number from 0 to 65535.")
    return host, _unsigned("port", int(port), 16)


def _from_text(text: str) -> Address:
    _check_quotable(text)
    text = clean(text)
    scheme, separator, rest = text.rpartition("://")
    if separator and scheme.lower() != _SCHEME:
        raise ConfigError(f"{text!r} has the scheme {scheme!r}. Write {_SCHEME}://host:port.")
    authority, _, uid = rest.partition("/")
    host, port = split_host_port(authority)
    if port is None:
        raise ConfigError(f"{text!r} has no port. Write host:port, or [host]:port for IPv6.")
    if uid and not _UID.fullmatch(uid):
        raise ConfigError(f"The uid after the '/' in {text!r} must be 16 hexadecimal digits.")
    return Address(host, port, int(uid or "0", 16))


def _from_bytes(data: bytes) -> Address:
    damaged = ConfigError("These bytes are not an address, or not all of one. Pass bytes(address).")
    if not data or data[0] != _MAGIC:
        text = clean(data.decode(errors="replace"))
        if text.isascii() and text.isprintable():
            return _from_text(text)
        raise damaged
    if len(data) > 1 and data[1] != _VERSION:
        raise ConfigError(
            f"This address has format version {data[1]}, and this aiocomm reads {_VERSION}. "
            "Run the same release on both sides, or pass str(address)."
        )
    try:
        _, _, uid, port = _HEADER.unpack_from(data)
        body = msgpack.unpackb(data[_HEADER.size :])
    except (struct.error, ValueError, msgpack.UnpackException):
        raise damaged from None
    if not isinstance(body, list) or len(body) not in (1, 2):
        raise damaged
    return Address(body[0], port, uid, *body[1:])


def _check_length(length: int) -> None:
    if length > _LONGEST_INPUT:
        raise ConfigError(f"An input of length {length} is too long to be an address.")


def _check_quotable(text: str) -> None:
    """Refuse what an error must not quote: huge text, and secrets."""
    if INVITATION_PREFIX in text[:_LONGEST_INPUT].lower():
        raise ConfigError("This is an invitation and not an address. Pass it to aiocomm.join.")
    _check_length(len(text))
    if "@" in text:
        raise ConfigError(
            "This has an '@', so it looks like a unique_id and not a worker's address. "
            "Pass it to Communicator."
        )


def _check_host(host: object) -> None:
    if not isinstance(host, str):
        raise ConfigError(f"The host must be a str, not {type(host).__name__}.")
    _check_quotable(host)
    if not host:
        raise ConfigError("The host is empty. Give a name or an IP address, such as 127.0.0.1.")
    if len(host) > _LONGEST_HOST:
        raise ConfigError(f"The host is longer than {_LONGEST_HOST} characters.")
    if ":" not in host:
        if not _HOST_NAME.fullmatch(host):
            raise ConfigError(f"{host!r} is not a host name or an IP address.")
        return
    try:
        zone = ipaddress.IPv6Address(host).scope_id
    except ValueError:
        zone = ""
    if zone is not None and not _HOST_NAME.fullmatch(zone):
        raise ConfigError(
            f"{host!r} is not a host name or an IPv6 address. "
            "Brackets go round an IPv6 host only when a port follows in the same text: [::1]:5000."
        )


def _unsigned(what: str, value: object, bits: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"The {what} must be an int, not {type(value).__name__}.")
    if not 0 <= int(value) < 1 << bits:
        raise ConfigError(f"The {what} must be from 0 to {(1 << bits) - 1}.")
    return int(value)


def _frozen_attributes(attributes: object) -> Mapping[str, int]:
    if (
        not isinstance(attributes, Mapping)
        or len(attributes) > _MOST_ATTRIBUTES
        or not all(
            isinstance(name, str) and name.isascii() and len(name) <= _LONGEST_ATTRIBUTE_NAME
            for name in attributes
        )
    ):
        raise ConfigError(
            f"An address's attributes must map at most {_MOST_ATTRIBUTES} short names to integers."
        )
    return MappingProxyType(
        {name: _unsigned(f"attribute {name!r}", value, 64) for name, value in attributes.items()}
    )
