"""Which of this machine's addresses others can reach, by the kernel's tables. Nothing is sent."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from aiocomm.errors import ConfigError
from aiocomm.transports import sockets

_SIOCGIFADDR = 0x8915
_ANY_PORT = 9
_GLOBAL_SCOPE = "00"


def reachable_host(peer_host: str) -> str:
    """This machine's address on the route to `peer_host`. It blocks while a name is resolved.

    Many systems resolve their own name to loopback, though other machines know the name too. For
    such a name this gives the first of `own_addresses()`, if there is one. Only `localhost` and
    loopback addresses are taken to mean that nobody else is coming.
    """
    source = source_address(peer_host)
    if sockets.is_loopback(source) and not means_this_machine(peer_host):
        return next(iter(own_addresses()), source)
    return source


def source_address(peer_host: str) -> str:
    """The address that a connection to `peer_host` would come from, IPv4 if there is a choice."""
    try:
        *others, last = sorted(
            sockets.resolve_blocking(peer_host, _ANY_PORT),
            key=lambda target: target.family != socket.AF_INET,
        )
        for target in others:
            with contextlib.suppress(OSError):
                return _source_for(target)
        return _source_for(last)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"this machine has no route to {peer_host!r}: {reason}") from None


def means_this_machine(host: str) -> bool:
    """Whether `host` is loopback wherever it is read, without asking a resolver."""
    try:
        return sockets.is_loopback(host)
    except ValueError:
        return host.lower().partition(".")[0] in ("localhost", "localhost6", "ip6-localhost")


def own_addresses() -> list[str]:
    """This machine's addresses beyond loopback: the default route's first, and IPv6 last."""
    routes = sorted(_table("route")[1:], key=lambda row: (int(row[7], 16) != 0, int(row[6])))
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for interface, *_ in routes:
            with contextlib.suppress(OSError):  # it has no address
                answer = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
                found.append(socket.inet_ntoa(answer[20:24]))
    for digits, _, _, scope, *_ in _table("if_inet6"):
        if scope == _GLOBAL_SCOPE:
            found.append(str(ipaddress.IPv6Address(int(digits, 16))))
    return [address for address in dict.fromkeys(found) if not sockets.is_loopback(address)]


def _source_for(target: sockets.Target) -> str:
    with socket.socket(target.family, socket.SOCK_DGRAM) as sock:
        sock.connect(target.address)  # for a datagram socket, this only picks the route
        return str(sock.getsockname()[0])


def _table(name: str) -> list[list[str]]:
    try:
        return [line.split() for line in Path("/proc/net", name).read_text().splitlines()]
    except FileNotFoundError:  # a kernel without IPv6
        return []
