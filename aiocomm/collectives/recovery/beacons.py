"""Proof from this machine's own kernel that a rank on it is out of the job.

A rank holds a *beacon*, a name among the abstract Unix sockets, for as long as it is in the job.
Looking a name up sends no packet, so no firewall can interfere, and the holder's loop need not be
running.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

from aiocomm._fast import critical
from aiocomm._system.linux.socket_calls import local_address
from aiocomm.transports.forking import close_in_forked_child

_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 1.0


class Beacons:
    """This rank's name, and the names of other ranks that it has seen."""

    def __init__(self, on_gone: Callable[[int], None]) -> None:
        self._on_gone = on_gone
        self._sockets = contextlib.ExitStack()
        self._prober: socket.socket | None = None
        self._seen: dict[int, str] = {}
        self._suspects: set[int] = set()
        self._next_look: asyncio.TimerHandle | None = None

    def __contains__(self, rank: int) -> bool:
        return rank in self._seen

    def open(self, uid: int) -> None:
        """Take this rank's name. If that fails, this rank uses lifelines with all other ranks."""
        with contextlib.suppress(OSError):
            prober, own = self._new_socket(), self._new_socket()
            own.bind(_name(uid))
            self._prober = prober

    def look_for(self, rank: int, uid: int) -> None:
        """Note `rank`'s name if it exists here. A cloned machine can look like this one."""
        if self._prober is not None and self._prober.connect_ex(_name(uid)) == 0:
            self._seen[rank] = _name(uid)

    def suspect(self, rank: int) -> None:
        """Keep looking for `rank`. A dying process closes its sockets one after another."""
        if rank in self._seen:
            self._suspects.add(rank)
            self._look(_FIRST_PAUSE_SECONDS)

    def forget(self, rank: int) -> None:
        self._seen.pop(rank, None)
        self._suspects.discard(rank)

    def close(self) -> None:
        self._prober = None
        self._stop_looking()
        self._sockets.close()

    def _new_socket(self) -> socket.socket:
        # Connecting to a datagram socket leaves nothing for its holder to accept.
        sock = close_in_forked_child(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        return self._sockets.enter_context(sock)

    @critical
    def _look(self, pause: float) -> None:
        self._stop_looking()
        if self._prober is None:
            return
        probe = self._prober.connect_ex
        gone = [rank for rank in self._suspects if probe(self._seen[rank]) == errno.ECONNREFUSED]
        self._suspects.difference_update(gone)
        if self._suspects:
            self._next_look = asyncio.get_running_loop().call_later(
                pause, self._look, min(2 * pause, _LONGEST_PAUSE_SECONDS)
            )
        for rank in gone:
            self._on_gone(rank)

    def _stop_looking(self) -> None:
        if self._next_look is not None:
            self._next_look.cancel()
            self._next_look = None


def _name(uid: int) -> str:
    return local_address(f"aiocomm-rank-{uid:016x}")
