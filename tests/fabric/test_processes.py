"""What a provider must not do to the process that uses it, or leave behind."""

import asyncio
import contextlib
import signal
from pathlib import Path

import pytest

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.support import peer_process, until
from tests.transports.test_partition import inside, ip, namespaces  # noqa: F401 (a fixture)

pytestmark = pytest.mark.sampled("uvloop")


@pytest.mark.usefixtures("provider")
async def test_the_handlers_of_signals_stay_the_programs():
    body = """
        import signal
        from aiocomm.testing import endpoint_pair
        interrupted = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupted.set)
        async with endpoint_pair("ofi"):
            print()
            await interrupted.wait()
            print("interrupted")
            await asyncio.Event().wait()
    """
    async with peer_process(body) as process:
        await process.line()
        process.kill(signal.SIGINT)
        assert await process.line() == "interrupted"
        process.kill(signal.SIGTERM)
        assert await process.wait() == -signal.SIGTERM


async def test_the_files_of_a_killed_process_are_removed_at_the_next_start():
    body = """
        async with aiocomm.Worker(fabric="shm") as worker:
            print(worker._fabric.opened.address.decode().strip("\\0").partition("://")[2])
            input()
    """
    async with peer_process(body) as killed, peer_process(body) as living:
        stale, live = [Path("/dev/shm", await each.line()) for each in (killed, living)]
        assert stale.exists()
        killed.kill()
        await killed.wait()
        async with aiocomm.Worker(fabric="shm"):
            assert live.exists() and not stale.exists()
        living.tell()
        assert await living.wait() == 0 and not live.exists()


@pytest.mark.usefixtures("provider")
async def test_a_forked_child_disturbs_nothing():
    body = """
        from aiocomm.testing import endpoint_pair
        async with endpoint_pair("ofi") as (client, server):
            region = server._worker.expose(memory := bytearray(8192))
            await client.put(b"1" * 8192, region.key)
            send = client.send(b"2" * (9 << 20))
            await asyncio.sleep(0)
            if (child := os.fork()) == 0:
                import gc
                region.close()
                gc.collect()
                async def own():
                    async with endpoint_pair("ofi") as pair:
                        await asyncio.gather(pair.client.send(bytes(1 << 20)), pair.server.recv())
                asyncio.run(own())
                os._exit(0)
            print(os.waitpid(child, 0)[1], await server.recv() == b"2" * (9 << 20), await send)
            await client.put(b"3" * 8192, region.key)
            print(set(memory), client._link.is_reachable)
    """
    async with peer_process(body) as process:
        assert [await process.line(), await process.line()] == ["0 True None", "{51} True"]


@pytest.mark.usefixtures("provider")
async def test_all_peers_share_one_endpoint_and_former_ones_leave_nothing():
    async with aiocomm.Worker() as server, aiocomm.Worker() as staying:
        address = await server.listen()
        kept = await staying.connect(address), await server.accept()
        for number in range(40):
            async with aiocomm.Worker() as client:
                await (await client.connect(address)).send(number)
                assert await (endpoint := await server.accept()).recv() == number
                assert endpoint._link.port is kept[1]._link.port
            await kept[0].send(bytes(300_000))
            assert await kept[1].recv() == bytes(300_000)
        await until(lambda: len(server._fabric.links) == 1)


@pytest.mark.usefixtures("provider")
async def test_an_idle_link_has_nothing_left_to_see_to():
    async with endpoint_pair("ofi") as pair:
        await asyncio.gather(pair.client.send(bytes(1 << 20)), pair.server.recv())
        await until(lambda: all(side._link.holds_nothing() for side in pair))
        assert not any(side._link.tick() for side in pair)


HOST = """
    import numpy as np
    print("started")
    input()
    worker = aiocomm.Worker(fabric="tcp;ofi_rxm", token="secret", peer_timeout=2)
    await worker.listen("0.0.0.0", 7000)
    async with aiocomm.Worker(fabric="tcp;ofi_rxm", token="secret", shared_memory=False) as near:
        local = await near.connect(("127.0.0.1", 7000)), await worker.accept()
        print(local[0].transport)
        input()
        ep = await (worker.connect((THERE, 7000)) if DIALS else worker.accept())
        for one, other in local, (ep, ep):
            _, data = await asyncio.gather(one.send(np.arange(3_000_000)), other.recv())
            print(one.transport, np.array_equal(data, np.arange(3_000_000)))
        print("moving")
        buffer = np.zeros(40 << 20, np.uint8)
        try:
            while True:
                await asyncio.gather(ep.send(bytes(40 << 20)), ep.recv_into(buffer))
        except aiocomm.PeerFailedError as error:
            buffer[:] = 255
            print(error)
        await asyncio.to_thread(input)
        await asyncio.gather(local[0].send(bytes(1 << 20)), local[1].recv())
        print((buffer == 255).all())
"""


@pytest.mark.usefixtures("namespaces")
async def test_hosts_talk_and_a_partition_amid_a_transfer_is_noticed():
    async with contextlib.AsyncExitStack() as stack:

        async def start(prefix, **constants):
            host = await stack.enter_async_context(peer_process(HOST, prefix=prefix, **constants))
            assert await host.line() == "started"
            return host

        first = await start(["unshare", "-rn"], THERE="10.9.0.2", DIALS=True)
        second = await start([*inside(first), "unshare", "-n"], THERE="10.9.0.1", DIALS=False)
        ip(first, f"link add wire type veth peer name wire netns {second.pid}")
        for number, host in enumerate((first, second), 1):
            for command in f"address add 10.9.0.{number}/24 dev wire", "link set wire up":
                ip(host, command)
            ip(host, "link set lo up")
            host.tell()
            assert await host.line() == "ofi"
        first.tell(), second.tell()
        for host in first, second:
            assert [await host.line() for _ in range(3)] == ["ofi True", "ofi True", "moving"]
        for number, host in enumerate((second, first), 1):
            ip(host, f"neighbour replace 10.9.0.{number} lladdr 02:00:00:00:00:99 dev wire")
        async with asyncio.timeout(20):
            for host in first, second:
                assert "did not answer within peer_timeout" in await host.line()
        for host in first, second:
            ip(host, "neighbour flush dev wire nud all")
        await asyncio.sleep(1)  # Whatever the kernels still hold now gets through.
        for host in first, second:
            host.tell()
            assert await host.line() == "True"
