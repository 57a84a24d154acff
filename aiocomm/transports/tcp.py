"""The TCP link, and how it tells a silent host from a busy one.

Heartbeats would stop whenever the peer's loop blocks, and the kernel suspends keepalive on a
socket with data waiting. So a second, always idle connection carries the keepalive probes, which
the peer's kernel answers whatever its program is doing.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import struct
from collections.abc import Callable

from aiocomm._fast import SocketLink, TlsSocketLink, critical
from aiocomm._system.linux.socket_calls import (
    MAX_KEEPALIVE_PROBES,
    MAX_KEEPALIVE_SECONDS,
    keep_alive,
    send_unpaced,
)
from aiocomm.transports.sockets import is_loopback
from aiocomm.transports.wireup import HandshakeLink

_KEEP_OPEN_SECONDS = 60  # A NAT takes much longer than this to forget an idle connection.
_LINGER = struct.Struct("ii")


def configure(sock: socket.socket, peer_timeout: float | None) -> None:
    """Send small writes at once, and let keepalive fail within `peer_timeout` seconds."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if peer_timeout is None:
        return
    # The kernel's timers run up to an eighth late.
    seconds = max(2, int(peer_timeout * 7 / 8))
    idle = min(max(1, seconds // 3), MAX_KEEPALIVE_SECONDS)
    interval = min(max(1, seconds // 10), MAX_KEEPALIVE_SECONDS)
    keep_alive(sock, idle, interval, min((seconds - idle) // interval, MAX_KEEPALIVE_PROBES))


def keep_open(sock: socket.socket) -> None:
    """Keep an idle connection known along its path, and let it outlast two hours of silence."""
    keep_alive(sock, _KEEP_OPEN_SECONDS, _KEEP_OPEN_SECONDS, MAX_KEEPALIVE_PROBES)


def reset_on_close(sock: socket.socket, resets: bool) -> None:
    """Choose whether closing `sock`, or this process's death, sends a reset in place of a FIN."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER.pack(resets, 0))


class Watch:
    """The second, idle connection, whose failure shows that the peer's host has gone silent.

    Its socket may arrive before or after the link that it watches.
    """

    def __init__(self, on_close: Callable[[], object] = lambda: None) -> None:
        self.on_silence: Callable[[OSError], None] | None = None
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._socket: socket.socket | None = None

    def adopt(self, sock: socket.socket) -> None:
        self._socket = sock
        self._loop.add_reader(sock.fileno(), self._on_readable, sock)

    @critical
    def _on_readable(self, sock: socket.socket) -> None:
        try:
            sock.recv(1)
        except BlockingIOError:
            return
        except (ConnectionResetError, BrokenPipeError):
            pass  # The data connection is reset too, and reports that after its last bytes.
        except OSError as error:
            # This includes "connection refused", with which silence ends if a firewall sent ICMP.
            if self.on_silence is not None:
                self.on_silence(error)
        self.close()

    def close(self) -> None:
        self._on_close()
        self.on_silence = None
        sock, self._socket = self._socket, None
        if sock is not None and sock.fileno() >= 0:
            self._loop.remove_reader(sock.fileno())
            sock.close()


class TcpLink(SocketLink):
    """A socket link that fails when its watch connection finds the peer's host silent."""

    def __init__(
        self, name: str, sock: socket.socket, segment_size: int, watch: Watch, in_process: bool
    ) -> None:
        super().__init__(name, sock, segment_size, in_process)
        self._watch = watch
        watch.on_silence = functools.partial(self._on_silence, sock)

    def _on_silence(self, sock: socket.socket, error: OSError) -> None:
        # The kernel has reset the watch. A firewall that lets that through, and holds back a FIN,
        # would leave the peer with neither its watch nor any news.
        if sock.fileno() >= 0:
            reset_on_close(sock, True)
        self.end_after_reading(error)

    def destroy(self) -> None:
        self._watch.close()
        super().destroy()


class TlsLink(TcpLink, TlsSocketLink):
    """A `TcpLink` whose bytes pass through a TLS session."""


def take_over(link: HandshakeLink, segment_size: int, watch: Watch, in_process: bool) -> TcpLink:
    """Make the link that carries frames on the handshake's connection, in TLS if that uses it."""
    with contextlib.suppress(OSError):  # The link will report a connection that has ended.
        if is_loopback(link.socket.getpeername()[0]):
            send_unpaced(link.socket)
    if link.session is None:
        return TcpLink("tcp", link.take_socket(), segment_size, watch, in_process)
    secured = TlsLink("tls", link.take_socket(), segment_size, watch, in_process)
    secured.use_session(link.session.cipher, link.session.incoming, link.session.outgoing)
    return secured
