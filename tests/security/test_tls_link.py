import asyncio
import contextlib
import os
import socket

import numpy as np
import pytest

from aiocomm import EndpointClosedError, PeerFailedError, ProtocolError
from aiocomm.testing import CONFORMANCE_CHECKS, FaultProxy, endpoint_pair
from tests.support import peer_process, turns, until

DIAL = """
    worker = aiocomm.Worker(tls=aiocomm.TLS(*files), shared_memory=False)
    ep = await worker.connect(address)
"""


@pytest.fixture
async def pair(tls):
    async with endpoint_pair("tls", tls=tls) as connected:
        yield connected


@pytest.fixture
async def worker(new_worker, tls):
    worker = await new_worker(tls=tls, shared_memory=False)
    await worker.listen()
    return worker


@pytest.fixture
def dialling_process(worker, tls):
    files = (tls.cert, tls.key, tls.ca)
    return lambda body: peer_process(DIAL + body, files=files, address=str(worker.address))


@pytest.fixture
async def proxy(worker):
    async with FaultProxy(worker.address) as proxy:
        yield proxy


@pytest.mark.parametrize("check", CONFORMANCE_CHECKS, ids=lambda check: check.__name__)
async def test_the_link_conforms(check, tls):
    await check("tls", tls=tls)


async def test_nothing_can_be_read_on_the_wire(worker, proxy):
    wire = proxy.record()
    client = await worker.connect(proxy.address)
    for repeats in (1, 20_000):
        await client.send(b"confidential" * repeats)
        await worker.recv()
    assert len(wire) > 240_000
    assert b"confidential" not in wire and b"aiocomm" not in wire


async def test_a_large_array_is_encrypted_from_its_own_memory(pair):
    data = np.arange(400_000)
    out = np.empty_like(data)
    await asyncio.gather(pair.server.recv_into(out), pair.client.send(data))
    assert (out == data).all()
    assert pair.client.statistics().staging_copies == 0


async def test_messages_that_share_a_read_are_all_delivered_while_the_socket_is_quiet(tls):
    async with endpoint_pair("tls", tls=tls, spin=0) as (client, server):
        for size in (100_000, *[3000] * 10):  # after a large one, the link reads in small steps
            client.send_nowait(bytes(size))
        for size in (100_000, *[3000] * 10):
            assert len(await server.recv()) == size
            await turns()


async def test_a_large_transfer_leaves_turns_for_other_tasks_and_tags(pair):
    data = np.ones(32 << 20, np.uint8)
    receive, send = pair.server.recv_into(np.empty_like(data)), pair.client.send(data)
    await turns(3)
    await pair.client.send("small", 1)
    assert await pair.server.recv(1) == "small"
    assert not receive.done()
    await asyncio.gather(receive, send)


async def test_a_send_cancelled_midway_gives_its_buffer_back(worker, proxy):
    client, server = await worker.connect(proxy.address), await worker.accept()
    data = np.ones(32 << 20, np.uint8)
    receive, send = server.recv(), client.send(data)
    await until(lambda: proxy.forwarded > 100_000)
    proxy.stall()
    await turns(100)
    assert send.cancel()
    del data, send
    proxy.resume()
    await client.send("next")
    assert await receive == "next"


@pytest.mark.parametrize("after", [3, 40, 20_000, 500_000])
async def test_a_truncated_stream_is_a_failure_and_delivers_no_part(worker, proxy, after):
    client, server = await worker.connect(proxy.address), await worker.accept()
    proxy.cut_after(after)
    for request in [server.recv(), client.send(bytes(1 << 20), complete="delivered")]:
        with pytest.raises(PeerFailedError):
            await request


async def test_a_cut_anywhere_in_the_handshake_is_an_error(worker, proxy):
    await worker.connect(proxy.address)
    for after in range(5, proxy.forwarded - 50, 199):
        proxy.cut_after(after)
        with pytest.raises(ProtocolError, match="during the handshake"):
            await worker.connect(proxy.address)


async def test_an_end_of_stream_that_is_not_a_close_is_a_failure(pair):
    await pair.client.send("whole")
    pair.client._link.socket.shutdown(socket.SHUT_WR)
    assert await pair.server.recv() == "whole"
    with pytest.raises(PeerFailedError):
        await pair.server.recv()


async def test_forged_bytes_fail_the_link_after_what_came_before_them(pair):
    await pair.client.send("genuine")
    pair.client._link.socket.send(b"\x17\x03\x03\x00\x40" + bytes(0x40))
    assert await pair.server.recv() == "genuine"
    for request in [pair.server.send("answer", complete="delivered"), pair.server.recv()]:
        with pytest.raises(PeerFailedError, match="damaged"):
            await request


async def test_a_finished_send_needs_nothing_more_from_its_process(worker, dialling_process):
    body = """
    for size in (10, 3 << 20):
        await ep.send(bytes(size))
    input()
    """
    async with dialling_process(body):
        assert [len(await worker.recv()) for _ in range(2)] == [10, 3 << 20]


async def test_a_blocked_reader_gets_everything_from_a_peer_that_left(worker, dialling_process):
    body = """
    await ep.recv()
    for number in range(500):
        await ep.send(number)
    await worker.close()
    """
    async with dialling_process(body) as process:
        endpoint = await worker.accept()
        await endpoint.send("go")
        assert process.block_until_exit() == 0
        with contextlib.suppress(EndpointClosedError):
            await endpoint.send("a write that fails must not stop the reading")
        assert [number async for number in endpoint] == list(range(500))


async def test_a_forked_child_neither_disturbs_nor_outlives_the_link(worker, dialling_process):
    body = """
    if (child := os.fork()) == 0:
        sys.stdin.read()
        os._exit(0)
    await ep.send(child)
    await ep.recv()
    """
    async with dialling_process(body) as parent:
        endpoint = await worker.accept()
        child = await endpoint.recv()
        parent.kill()
        with pytest.raises(PeerFailedError):
            await endpoint.recv()
        os.kill(child, 0)
