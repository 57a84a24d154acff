"""Accepting TCP connections, no faster than their handshakes can finish."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Iterator

from aiocomm._fast import Request, critical
from aiocomm.address import Address
from aiocomm.core import throttle
from aiocomm.core.configured_worker import ConfiguredWorker
from aiocomm.transports import sockets, tcp
from aiocomm.transports.wireup import HandshakeLink

log = logging.getLogger("aiocomm.listener")

MAX_UNAUTHENTICATED = 4096
"""The most connections that may be waiting to authenticate. Further ones wait in the backlog."""

_ACCEPTS_PER_TURN = 16
_DESCRIPTORS_TO_FINISH = 4  # A connection, the local socket, a doorbell and its memory.
_PAUSE_SECONDS = 0.01
_LONG_PAUSE_SECONDS = 0.1


class Acceptor:
    """Watches a listening socket, and passes each new connection to `authenticate`.

    `authenticate` starts the handshake and returns its request. If silent clients use up the room
    for new connections, the requests of the oldest ones are cancelled.
    """

    def __init__(
        self,
        worker: ConfiguredWorker,
        sock: socket.socket,
        authenticate: Callable[[HandshakeLink], Request[None]],
    ) -> None:
        self._worker = worker
        self._socket = sock
        self._authenticate = authenticate
        self._loop = asyncio.get_running_loop()
        self._resumption: asyncio.TimerHandle | None = None
        self._is_out_of_resources = False
        self._unauthenticated: dict[HandshakeLink, Request[None] | None] = {}
        self._negotiations = 0
        self._accepted = 0
        self._is_paused = False
        self._evict_at: float | None = None
        self._resume()

    @property
    def unauthenticated(self) -> int:
        """How many connections have not finished authenticating."""
        return len(self._unauthenticated)

    def accept_waiting(self) -> int:
        """Take what waits now, and not in the loop's next turn. Return how many ever came."""
        if not self._is_paused:
            self._accept()
        return self._accepted

    def forget(self, link: HandshakeLink) -> None:
        """Stop counting a connection whose authentication has ended, in success or failure."""
        self._unauthenticated.pop(link, None)

    def note_progress(self) -> None:
        """Put off evictions, because a handshake has just got further."""
        self._evict_at = None

    @contextlib.contextmanager
    def negotiating(self) -> Iterator[None]:
        """Keep descriptors free for a handshake that is choosing its transport."""
        self._negotiations += 1
        try:
            yield
        finally:
            self._negotiations -= 1

    def close(self) -> None:
        if self._resumption is not None:
            self._resumption.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        while self._unauthenticated:
            self._evict_oldest()

    def _resume(self) -> None:
        self._is_paused = False
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _pause(self, seconds: float) -> None:
        self._is_paused = True
        self._loop.remove_reader(self._socket.fileno())
        self._resumption = self._loop.call_later(seconds, self._resume)

    @critical
    def _accept(self) -> None:
        for attempt in range(0 if self._worker._engine.forked else _ACCEPTS_PER_TURN):
            if not self._has_room():
                if attempt > 0:  # Only the first attempt knows that somebody is waiting.
                    return
                if not self._make_room():
                    return self._pause(_PAUSE_SECONDS)
            try:
                sock = sockets.accept(self._socket)
            except OSError as error:
                if error.errno in sockets.OUT_OF_RESOURCES:
                    self._on_out_of_resources(error)
                return
            self._is_out_of_resources = False
            self._accepted += 1
            self._start_handshake(sock)

    def _start_handshake(self, sock: socket.socket) -> None:
        try:
            name = Address(*sock.getpeername()[:2]).authority
            tcp.configure(sock, self._worker._options.peer_timeout)
        except OSError:  # The peer has reset the connection already.
            sock.close()
            return
        link = HandshakeLink(sock, name)
        self._unauthenticated[link] = None
        request = self._authenticate(link)
        request.release()
        if link in self._unauthenticated:  # The handshake may have ended without suspending.
            self._unauthenticated[link] = request

    def _has_room(self) -> bool:
        """The handshakes under way need a few descriptors to finish, and come before new ones."""
        if not self._unauthenticated and not self._negotiations:
            self._evict_at = None
            return True
        return self.unauthenticated < MAX_UNAUTHENTICATED and throttle.has_spare_descriptors()

    def _make_room(self) -> bool:
        """Evict the oldest connections, once no handshake has got any further for a while.

        Silent clients must not keep others out, but a burst of real ones is also silent at first.
        """
        now = self._loop.time()
        if self._evict_at is None:
            self._evict_at = now + throttle.STALL_SECONDS
        if now < self._evict_at:
            return False
        if self.unauthenticated >= MAX_UNAUTHENTICATED:
            self._evict_oldest()
            return True
        if throttle.has_spare_descriptors(_DESCRIPTORS_TO_FINISH):
            return True
        for _ in range(self.unauthenticated // 2):
            self._evict_oldest()
        self._evict_at = now + _LONG_PAUSE_SECONDS  # Those accepted next need time to speak.
        return True

    def _evict_oldest(self) -> None:
        request = self._unauthenticated.pop(next(iter(self._unauthenticated)))
        if request is not None:
            request.cancel()

    def _on_out_of_resources(self, error: OSError) -> None:
        if not self._is_out_of_resources:
            log.error("cannot accept connections for now: %s; see `ulimit -n`", error.strerror)
        self._is_out_of_resources = True
        self._make_room()
        self._pause(_LONG_PAUSE_SECONDS)
