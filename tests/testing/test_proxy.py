import asyncio
import contextlib
import os
import socket
import struct
import time

import pytest

from aiocomm.address import Address
from aiocomm.errors import ConfigError, StateError
from aiocomm.testing.proxy import FaultProxy


class Rig:
    """A listener, and plain sockets on both sides of a proxy to it."""

    def __init__(self, stack):
        self.stack = stack
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.listener.setblocking(False)
        self.target = self.listener.getsockname()

    async def dial(self, proxy):
        client = self.stack.enter_context(socket.socket())
        client.setblocking(False)
        await asyncio.get_running_loop().sock_connect(client, ("127.0.0.1", proxy.address.port))
        return client

    async def pair(self, proxy):
        client = await self.dial(proxy)
        server, _ = await asyncio.get_running_loop().sock_accept(self.listener)
        return client, self.stack.enter_context(server)


@pytest.fixture
def rig():
    with contextlib.ExitStack() as stack:
        yield Rig(stack)


async def send(sock, data):
    await asyncio.get_running_loop().sock_sendall(sock, data)


async def recv(sock):
    return await asyncio.get_running_loop().sock_recv(sock, 1 << 16)


async def recv_exactly(sock, nbytes):
    data = bytearray()
    while len(data) < nbytes:
        data += (piece := await recv(sock))
        assert piece
    return data


async def test_connections_are_forwarded_both_ways_at_once(rig):
    async def transfer(source, sink):
        data = os.urandom(3 << 20)
        _, received = await asyncio.gather(send(source, data), recv_exactly(sink, len(data)))
        assert received == data

    async with FaultProxy(rig.target) as proxy:
        pairs = [await rig.pair(proxy) for _ in range(3)]
        await asyncio.gather(*(transfer(*ends) for pair in pairs for ends in (pair, pair[::-1])))
        assert proxy.forwarded == 6 * (3 << 20)


async def test_the_address_still_names_the_targets_worker(rig):
    proxy = FaultProxy(Address("localhost", rig.target[1], uid=7))
    with pytest.raises(StateError):
        _ = proxy.address
    async with proxy:
        assert (proxy.address.host, proxy.address.uid) == ("127.0.0.1", 7)
        await rig.pair(proxy)


async def test_a_half_close_leaves_the_other_direction_open(rig):
    async with FaultProxy(rig.target) as proxy:
        client, server = await rig.pair(proxy)
        client.shutdown(socket.SHUT_WR)
        assert await recv(server) == b""
        await send(server, b"reply")
        server.close()
        assert await recv_exactly(client, 5) == b"reply"
        assert await recv(client) == b""


async def test_a_reset_is_passed_on(rig):
    async with FaultProxy(rig.target) as proxy:
        client, server = await rig.pair(proxy)
        await send(client, b"!")
        await recv(server)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        server.close()
        with pytest.raises(ConnectionResetError):
            await recv(client)


async def test_a_target_that_refuses_resets_the_client(rig):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        async with FaultProxy(not_listening.getsockname()) as proxy:
            with pytest.raises(ConnectionResetError):
                await recv(await rig.dial(proxy))


async def test_delay_holds_data_back(rig):
    async with FaultProxy(rig.target) as proxy:
        client, server = await rig.pair(proxy)
        proxy.delay(0.1)
        start = time.monotonic()
        await send(client, b"!")
        assert await recv(server) == b"!"
        assert time.monotonic() - start >= 0.1


async def test_split_forwards_small_pieces(rig):
    async with FaultProxy(rig.target) as proxy:
        client, server = await rig.pair(proxy)
        proxy.split(3)
        await send(client, bytes(range(100)))
        while proxy.forwarded < 100:
            before = proxy.forwarded
            await asyncio.sleep(0)
            assert proxy.forwarded - before <= 3
        assert await recv_exactly(server, 100) == bytes(range(100))


async def test_a_stall_blocks_the_sender_and_loses_nothing(rig):
    data = os.urandom(32 << 20)
    async with FaultProxy(rig.target) as proxy:
        client, server = await rig.pair(proxy)
        proxy.stall()
        sending = asyncio.create_task(send(client, data))
        await asyncio.wait([sending], timeout=0.5)
        assert (sending.done(), proxy.forwarded) == (False, 0)
        proxy.resume()
        assert await recv_exactly(server, len(data)) == data
        await sending


async def test_cut_resets_every_connection_but_not_later_ones(rig):
    async with FaultProxy(rig.target) as proxy:
        sockets = [*await rig.pair(proxy), *await rig.pair(proxy)]
        proxy.stall()
        proxy.cut()
        for sock in sockets:
            with pytest.raises(ConnectionResetError):
                await recv(sock)
        proxy.resume()
        client, server = await rig.pair(proxy)
        await send(client, b"!")
        assert await recv(server) == b"!"


async def test_cut_after_counts_from_now_and_falls_on_the_byte(rig):
    async with FaultProxy(rig.target) as proxy:
        client, server = await rig.pair(proxy)
        await send(server, b"hello")
        await recv_exactly(client, 5)
        proxy.cut_after(1000)
        await send(client, bytes(5000))
        await recv_exactly(server, 1000)
        with pytest.raises(ConnectionResetError):
            await recv(server)
        assert proxy.forwarded == 1005


@pytest.mark.parametrize(("fault", "value"), [("delay", -1), ("split", 0), ("cut_after", -1)])
def test_impossible_faults_are_refused(rig, fault, value):
    with pytest.raises(ConfigError):
        getattr(FaultProxy(rig.target), fault)(value)


@pytest.mark.parametrize("turns", range(12))
async def test_leaving_at_any_moment_leaves_no_task_or_descriptor(rig, turns):
    def held():
        return asyncio.all_tasks(), os.listdir("/proc/self/fd")

    async with FaultProxy(rig.target):
        pass  # the loop may open descriptors of its own at first use
    before = held()
    with socket.socket() as client:
        async with FaultProxy(rig.target) as proxy:
            proxy.stall()
            client.connect(("127.0.0.1", proxy.address.port))
            client.send(b"in flight")
            for _ in range(turns):
                await asyncio.sleep(0)
    assert held() == before


@pytest.mark.parametrize("turns", range(8))
async def test_a_reset_may_come_while_data_is_on_its_way_there(rig, turns):
    async with FaultProxy(rig.target) as proxy:
        client, server = await rig.pair(proxy)
        (connection,) = proxy._connections
        proxy.split(1)
        await send(client, bytes(1000))
        await recv(server)
        for _ in range(turns):
            await asyncio.sleep(0)
        server.close()  # with unread data, or before more comes, so it is reset
        with contextlib.suppress(asyncio.CancelledError):
            await connection.task
