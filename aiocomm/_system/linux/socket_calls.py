"""The socket flags, options and addresses that other kernels lack or spell differently."""

from __future__ import annotations

import array
import socket
import struct

NO_SIGPIPE = socket.MSG_NOSIGNAL
"""A flag for `send`, so that a closed peer causes an error and not a signal."""

MAX_KEEPALIVE_SECONDS = 32767
MAX_KEEPALIVE_PROBES = 127
MAX_DESCRIPTORS_PER_MESSAGE = 253

_CREDENTIALS = struct.Struct("iII")


def nonblocking_stream(family: socket.AddressFamily) -> socket.socket:
    """Make a stream socket that never blocks."""
    return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def keep_alive(sock: socket.socket, idle: int, interval: int, probes: int) -> None:
    """Probe after `idle` seconds and then every `interval`, and fail after `probes` in vain."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def send_unpaced(sock: socket.socket) -> None:
    """Use a congestion control that never holds data back for a timer, as BBR does."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def local_address(name: str) -> str:
    """Return an address for a Unix socket that leaves no file behind, even after SIGKILL."""
    return f"\0{name}"


def peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """Return the process id and the user id at the other end of a Unix socket.

    The process id is 0 if that process is in a PID namespace which this one cannot see.
    """
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process, user, _ = _CREDENTIALS.unpack(packed)
    return process, user


def send_with_descriptor(connection: socket.socket, parts: list[bytes], descriptor: int) -> None:
    """Send `parts` and a copy of `descriptor` as one message on a Unix socket."""
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
    connection.sendmsg(parts, [rights], NO_SIGPIPE)


def receive_with_descriptors(
    connection: socket.socket, nbytes: int, most: int
) -> tuple[bytes, list[int]]:
    """Receive up to `nbytes` and `most` descriptors, which are closed on exec.

    The kernel drops the descriptors that this process has no room for.
    """
    # socket.recv_fds ignores its flags.
    received = array.array("i")
    data, controls, _, _ = connection.recvmsg(
        nbytes, socket.CMSG_LEN(most * received.itemsize), socket.MSG_CMSG_CLOEXEC
    )
    for level, kind, packed in controls:
        if level == socket.SOL_SOCKET and kind == socket.SCM_RIGHTS:
            received.frombytes(packed)
    return data, received.tolist()
