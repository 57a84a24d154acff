"""Whose hands a buffer is in, when the provider moves its bytes."""

import asyncio
import contextlib
import gc
import random
import signal
import weakref

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.support import peer_process, turns, until

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.sampled("uvloop")]

LARGE = 48 << 20


@contextlib.asynccontextmanager
async def connected(body):
    """The process runs `body` with `worker`, `ep` and `np`."""
    async with aiocomm.Worker() as worker:
        lines = ["import numpy as np", "async with aiocomm.Worker() as worker:"]
        lines += ["    ep = await worker.connect(ADDRESS)", *body.splitlines()]
        constants = {"ADDRESS": str(await worker.listen()), "LARGE": LARGE}
        async with peer_process(
            "\n".join(lines).replace("\n        ", "\n    "), **constants
        ) as peer:
            endpoint = await worker.accept()
            assert endpoint.transport == "ofi"
            yield peer, endpoint


async def test_large_payloads_are_not_copied():
    data, memory = np.arange(LARGE // 8), np.zeros(LARGE // 8, np.int64)
    async with endpoint_pair("ofi") as (client, server):
        await asyncio.gather(client.send(data), server.recv_into(memory))
        assert np.array_equal(memory, data) and client.statistics().staging_copies < 3
        with server._worker.expose(memory) as region:
            await client.put(-data, region.key)
            await client.get(data, region.key)
        assert data[-1] == memory[-1] == 1 - len(data)
        assert server.statistics().messages_received == 2  # The other asked for the region's key.


async def test_many_large_sends_at_once_all_go_without_a_copy():
    async with endpoint_pair("ofi") as (client, server):
        sends = [client.send(np.full(1 << 20, tag, np.uint8), tag) for tag in range(20)]
        assert sends[7].cancel()
        for tag in {*range(20)} - {7}:
            assert (await server.recv(tag) == tag).all()
            await sends[tag]
        assert client.statistics().staging_copies < 40


async def test_a_cancelled_receive_has_let_go_of_its_buffer_and_loses_nothing():
    sender = """
        for number in range(20):
            await ep.send(np.full(LARGE // 4, number + 1, np.uint8))
        await ep.recv()
    """
    dice, spent = random.Random(1), []
    async with connected(sender) as (_, endpoint):
        for number in range(20):
            receive = endpoint.recv_into(buffer := np.zeros(LARGE // 4, np.uint8))
            await turns(dice.randrange(30))
            if number % 2:
                assert receive.cancel()
            del receive
            buffer[:] = 255
            spent.append(buffer)
            assert (await endpoint.recv() == number + 1).all()
        assert all((buffer == 255).all() for buffer in spent)


@pytest.mark.parametrize("how", ["blocked", "stopped"])
async def test_a_receive_is_cancelled_though_the_sender_does_not_run(provider, how):
    if (provider, how) == ("shm", "stopped"):
        pytest.skip("a peer that is stopped inside a lock of shm's hangs the others")
    sender = """
        send = ep.send(np.full(2 * LARGE, 7, np.uint8))  # It is too large to go before its receive.
        await ep.recv()
        input()
        await send
        await ep.send(await ep.recv())
    """
    async with connected(sender) as (peer, endpoint):
        await until(endpoint.probe)
        receive = endpoint.recv_into(buffer := np.zeros(2 * LARGE, np.uint8))
        await until(lambda: buffer[0])
        if how == "stopped":
            peer.kill(signal.SIGSTOP)
        await endpoint.send(None)
        await asyncio.sleep(0.05)
        assert receive.cancel()
        buffer[:] = 255
        peer.kill(signal.SIGCONT)
        peer.tell()
        assert (await endpoint.recv() == 7).all() and (buffer == 255).all()
        await until(lambda: endpoint._link.is_reachable)
        await endpoint.send("still there")
        assert await endpoint.recv() == "still there"


async def test_a_send_is_cancelled_though_the_receiver_does_not_run():
    receiver = """
        await ep.send(None)
        input()
        for _ in range(2):
            print(np.unique(await ep.recv()))
    """
    async with connected(receiver) as (peer, endpoint):
        await endpoint.recv()
        await endpoint.send(np.full(100, 1))
        send = endpoint.send(data := np.full(1 << 20, 2, np.uint8))
        await turns()
        assert send.cancel()
        data[:] = 3
        peer.tell()
        await endpoint.send(np.full(1 << 20, 4, np.uint8))
        assert [await peer.line(), await peer.line()] == ["[1]", "[4]"]


async def test_taking_a_buffer_back_from_one_peer_loses_nothing_of_another():
    async with connected("        input()") as (_, stuck), aiocomm.Worker() as other:
        ours = await stuck._worker.connect(await other.listen())
        theirs = await other.accept()
        sizes = [10, 20_000, 3_000_000] * 20
        sends = [side.send(np.full(n, i)) for side in (ours, theirs) for i, n in enumerate(sizes)]
        address = ours._link.port.opened.address
        send = stuck.send(bytes(1 << 20))
        await turns()
        assert send.cancel()
        for side in ours, theirs:
            for number, size in enumerate(sizes):
                assert np.array_equal(await side.recv(), np.full(size, number))
        await asyncio.gather(*sends)
        assert ours._link.port.opened.address != address
        stuck.abort()


async def test_a_cancelled_get_has_let_go_of_its_buffer():
    owner = """
        await ep.send(worker.expose(np.full(LARGE, 7, np.uint8)).key)
        await ep.recv()
        print()
        input()
        await ep.recv()
    """
    async with connected(owner) as (peer, endpoint):
        key, buffer = await endpoint.recv(), np.zeros(LARGE, np.uint8)
        await endpoint.get(buffer[:8192], key)
        await endpoint.send(None)
        await peer.line()
        get = endpoint.get(buffer, key)
        await turns(2)
        assert get.cancel()
        buffer[:] = 255
        peer.tell()
        await endpoint.get(other := np.zeros(LARGE, np.uint8), key)
        assert (other == 7).all() and (buffer == 255).all()
        await endpoint.send(None)


async def test_the_port_can_be_closed_at_any_point_of_a_transfer():
    dice, data = random.Random(2), np.arange(3_000_000)
    async with endpoint_pair("ofi") as pair:
        for _ in range(8):
            await until(lambda: all(side._link.is_reachable for side in pair))
            moving = asyncio.gather(*(each for x in pair for each in (x.send(data), x.recv())))
            await turns(dice.randrange(8))
            dice.choice(pair)._link.port.close()
            assert all(np.array_equal(received, data) for received in (await moving)[1::2])


async def test_no_more_of_a_cancelled_put_lands_after_a_flush():
    owner = """
        await ep.send(worker.expose(memory := np.zeros(LARGE, np.uint8)).key)
        await ep.recv()
        print()
        input()
        await ep.recv()
        memory[:] = 0
        await ep.send(None)
        await asyncio.sleep(0.3)
        print(memory.any())
    """
    async with connected(owner) as (peer, endpoint):
        key, data = await endpoint.recv(), np.ones(LARGE, np.uint8)
        await endpoint.put(data[:8192], key)
        await endpoint.send(None)
        await peer.line()
        put = endpoint.put(data, key)
        await turns(2)
        assert put.cancel()
        peer.tell()
        await endpoint.flush()
        await endpoint.send(None)
        await endpoint.recv()
        assert await peer.line() == "False"


async def test_a_closed_region_is_refused_and_its_memory_is_let_go():
    async with endpoint_pair("ofi") as (client, server):
        kept, closed = np.zeros(8192, np.uint8), np.zeros(8192, np.uint8)
        regions = [server._worker.expose(memory) for memory in (kept, closed)]
        for region in regions:
            await client.put(np.ones(8192, np.uint8), region.key)
        regions[1].close()
        with pytest.raises(aiocomm.AccessError, match="no region with this key"):
            await client.put(np.full(8192, 2, np.uint8), regions[1].key)
        await client.put(np.full(8192, 2, np.uint8), regions[0].key)
        assert (closed == 1).all() and (kept == 2).all()
        reference = weakref.ref(closed)
        del closed
        gc.collect()
        assert reference() is None


async def test_a_region_that_is_closed_while_its_user_is_blocked_takes_no_later_put():
    user = """
        key = await ep.recv()
        await ep.put(np.ones(8192, np.uint8), key)
        print()
        input()
        try:
            await ep.put(np.full(8192, 2, np.uint8), key)
        except aiocomm.AccessError:
            print("refused")
    """
    async with connected(user) as (peer, endpoint):
        with endpoint._worker.expose(memory := np.zeros(8192, np.uint8)) as region:
            await endpoint.send(region.key)
            await peer.line()
        peer.tell()
        assert await peer.line() == "refused" and (memory == 1).all()


async def test_a_read_only_region_and_its_bounds_hold():
    async with endpoint_pair("ofi") as (client, server):
        region = server._worker.expose(memory := np.ones(8192, np.uint8), writable=False)
        await client.get(buffer := np.zeros(8192, np.uint8), region.key)
        with pytest.raises(aiocomm.AccessError, match="read-only"):
            await client.put(2 * buffer, region.key)
        with pytest.raises(aiocomm.AccessError, match="outside the region"):
            await client.get(buffer, region.key, offset=1)
        assert (memory == 1).all() and (buffer == 1).all()
