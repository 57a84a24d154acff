"""Non-blocking sockets for inline tasks, the coroutines that the engine steps itself.

Do not use `asyncio.timeout` or `current_task` here: they bind to whichever task is polling.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from aiocomm._system.linux import socket_calls
from aiocomm.transports.forking import close_in_forked_child

OUT_OF_RESOURCES = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})


class Target(NamedTuple):
    family: socket.AddressFamily
    address: tuple[Any, ...]


def new_socket(family: socket.AddressFamily) -> socket.socket:
    return close_in_forked_child(socket_calls.nonblocking_stream(family))


def accept(listener: socket.socket) -> socket.socket:
    connection = close_in_forked_child(listener.accept()[0])
    connection.setblocking(False)
    return connection


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _targets(found: list[Any]) -> list[Target]:
    return [Target(family, address) for family, _, _, _, address in found]


def resolve_blocking(host: str, port: int, flags: int = 0) -> list[Target]:
    return _targets(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags))


async def resolve(host: str, port: int) -> list[Target]:
    try:
        # The loop's resolver would start a thread even for this.
        return resolve_blocking(host, port, socket.AI_NUMERICHOST)
    except socket.gaierror:
        loop = asyncio.get_running_loop()
        return _targets(await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))


def _socket_for(target: Target) -> socket.socket:
    sock = new_socket(target.family)
    # Before there is a connection, since one that has begun with BBR stays paced.
    if is_loopback(target.address[0]):
        with contextlib.suppress(OSError):  # A sandbox may have no choice of algorithms.
            socket_calls.send_unpaced(sock)
    return sock


def bind(target: Target) -> socket.socket:
    listener = _socket_for(target)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if target.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.bind(target.address)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        host, port = target.address[:2]
        raise OSError(
            error.errno, f"cannot listen on {host} port {port}: {error.strerror}"
        ) from None
    return listener


async def _wait(
    sock: socket.socket,
    watch: Callable[..., object],
    unwatch: Callable[[int], object],
    timeout: float | None = None,
) -> bool:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = loop.create_future()

    def settle(in_time: bool) -> None:
        if not ready.done():
            ready.set_result(in_time)

    watch(sock.fileno(), settle, True)
    timer = None if timeout is None else loop.call_later(timeout, settle, False)
    try:
        return await ready
    finally:
        # It is closed already in a forked child, which shares the parent's epoll set.
        if sock.fileno() >= 0:
            unwatch(sock.fileno())
        if timer is not None:
            timer.cancel()


async def readable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _wait(sock, loop.add_reader, loop.remove_reader)


async def writable(sock: socket.socket, timeout: float | None = None) -> bool:
    loop = asyncio.get_running_loop()
    return await _wait(sock, loop.add_writer, loop.remove_writer, timeout)


async def send_all(sock: socket.socket, data: bytes) -> None:
    while data:
        try:
            data = data[sock.send(data, socket_calls.NO_SIGPIPE) :]
        except BlockingIOError:
            await writable(sock)


async def receive(sock: socket.socket, size: int, flags: int = 0) -> bytes:
    """Read from 1 to `size` bytes. The end of the connection raises `ConnectionResetError`."""
    while True:
        try:
            data = sock.recv(size, flags)
        except BlockingIOError:
            await readable(sock)
            continue
        if not data:
            raise ConnectionResetError("the connection ended")
        return data


async def connect(target: Target, timeout: float | None = None) -> socket.socket:
    sock = _socket_for(target)
    try:
        code = sock.connect_ex(target.address)
        if code == errno.EINPROGRESS:
            in_time = await writable(sock, timeout)
            code = (
                sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if in_time else errno.ETIMEDOUT
            )
        # Dialling a free local port for long enough ends with the socket connected to itself.
        if code == 0 and sock.getsockname() == sock.getpeername():
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock
