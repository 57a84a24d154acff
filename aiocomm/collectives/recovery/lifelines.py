"""Proof that a rank on another machine is out of the job.

A firewall can refuse or reset a connection, but does not end one in order. So two ranks keep a
*lifeline*: a connection that neither closes while it is in the job. Its orderly end, a FIN, comes
from the peer's kernel. It carries no data, because a process that dies with unread data sends a
reset instead. Whenever a living rank drops a lifeline, it must reset it.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import socket
from collections.abc import Callable

from aiocomm._fast import Request, critical
from aiocomm._system.cpython.loop_closing import Event
from aiocomm.address import Address
from aiocomm.core.dialer import dial_lifeline
from aiocomm.core.listener import RefusalError
from aiocomm.core.worker import Worker
from aiocomm.transports import tcp

log = logging.getLogger("aiocomm.communicator")

MAX_LIFELINES = 64
"""The most lifelines that one rank keeps for one communicator."""

_AWAITED_ATTEMPTS = 3
_FIRST_RETRY_SECONDS = 0.01
_LONGEST_RETRY_SECONDS = 30.0


def lifeline_peers(rank: int, size: int) -> set[int]:
    """Return the ranks that have a lifeline to `rank`: all if they are few, else a spread."""
    # An odd stride also reaches the other machines when ranks are placed round-robin.
    stride = -(-(size - 1) // MAX_LIFELINES) | 1
    distances = range(stride, size // 2 + 1, stride)
    return {(rank + sign * distance) % size for distance in distances for sign in (1, -1)}


class Lifelines:
    """One rank's lifelines. The side that dialled one replaces it if it is reset."""

    def __init__(self, worker: Worker, rank: int, on_gone: Callable[[int], None]) -> None:
        self._worker = worker
        self._rank = rank
        self._on_gone = on_gone
        self._held: dict[int, socket.socket] = {}
        self._addresses: dict[int, Address] = {}
        self._dialling: dict[int, Request[None]] = {}
        self._tried: dict[int, asyncio.Event] = {}
        self._withdrawn: set[int] = set()
        self._is_closed = False

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        assert self._worker._engine.loop is not None
        return self._worker._engine.loop

    def dial(self, rank: int, address: Address) -> asyncio.Event:
        """Return an event that is set once `rank` has a lifeline, or the first attempts failed."""
        if rank not in self._tried:
            self._tried[rank] = Event()
            self._addresses[rank] = address
            self._start_dialling(rank)
        return self._tried[rank]

    def on_call(self, rank: int) -> Callable[[socket.socket], None]:
        if rank in self._withdrawn:
            raise RefusalError("not a living rank of this job")
        return functools.partial(self._adopt, rank)

    def give_up(self, rank: int) -> None:
        """Dial `rank` no more. A lifeline that exists is kept, for the proof that it may bring."""
        self._addresses.pop(rank, None)
        self._tried.setdefault(rank, Event()).set()
        self._stop_dialling(rank)

    def withdraw(self, rank: int) -> None:
        """Make sure that `rank` never gets proof from this one."""
        self.give_up(rank)
        self._withdrawn.add(rank)
        if rank in self._held:
            self._reset(rank)

    def forget(self, rank: int) -> None:
        """Drop all that is kept for `rank`, which is out for good."""
        self.withdraw(rank)
        self._withdrawn.remove(rank)
        del self._tried[rank]

    def close(self) -> None:
        """Prove to every peer that this rank is out for good. The loop may be closed already."""
        self._is_closed = True
        for rank in list(self._dialling):
            self._stop_dialling(rank)
        for rank in list(self._held):
            self._release(rank).close()

    def _start_dialling(self, rank: int) -> None:
        if rank in self._addresses and not self._is_closed:
            steps = self._keep_dialling(rank, self._addresses[rank])
            self._dialling[rank] = self._worker._engine.run(steps, "lifeline")
            self._dialling[rank].release()

    def _stop_dialling(self, rank: int) -> None:
        dialling = self._dialling.pop(rank, None)
        if dialling is not None and not self._loop.is_closed():
            dialling.cancel()

    async def _keep_dialling(self, rank: int, address: Address) -> None:
        attempts, delay = 0, _FIRST_RETRY_SECONDS
        while True:
            try:
                self._adopt(rank, await dial_lifeline(self._worker._options, address, self._rank))
                self._tried[rank].set()
                return
            except OSError as error:
                attempts += 1
                if attempts == _AWAITED_ATTEMPTS:
                    log.info("no lifeline to rank %d for now: %s", rank, str(error))
                    self._tried[rank].set()
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    def _adopt(self, rank: int, sock: socket.socket) -> None:
        """Keep `sock` as the lifeline to `rank`. Until then, closing it resets the connection."""
        if self._is_closed or rank in self._withdrawn:
            sock.close()
            return
        if rank in self._held:
            self._reset(rank)
        self._held[rank] = sock
        tcp.reset_on_close(sock, False)
        tcp.keep_open(sock)
        self._loop.add_reader(sock.fileno(), self._on_readable, rank, sock)

    @critical
    def _on_readable(self, rank: int, sock: socket.socket) -> None:
        if sock.fileno() < 0:  # A forked child has closed it.
            return
        try:
            # Only the first read counts. After it has reported a reset, the next gives b"" too.
            ended_in_order = not sock.recv(1)
        except BlockingIOError:
            return
        except OSError:
            ended_in_order = False
        self._reset(rank)
        if ended_in_order:
            self._on_gone(rank)
        else:
            self._start_dialling(rank)

    def _reset(self, rank: int) -> None:
        with self._release(rank) as sock:
            tcp.reset_on_close(sock, True)

    def _release(self, rank: int) -> socket.socket:
        sock = self._held.pop(rank)
        if sock.fileno() >= 0 and not self._loop.is_closed():
            self._loop.remove_reader(sock.fileno())
        return sock
