"""What runs in a process whose libfabric is strict.c. Each function asserts for itself."""

import asyncio
import ctypes
import random

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import CONFORMANCE_CHECKS, endpoint_pair
from tests.support import until


def variable(name, kind=ctypes.c_size_t):
    return kind.in_dll(ctypes.CDLL("libfabric.so.1"), f"strict_{name}")


def noise(size):
    return np.frombuffer(random.Random(size).randbytes(size), np.uint8)


async def move_all_sizes(client, server):
    sizes = [0, 1, 24, 25, 216, 217, 16_344, 16_345, 262_143, 262_144, 900_001, 5_000_000]
    sizes = sizes * 3 + list(range(100, 700))
    for side, other in (client, server), (server, client):
        sends = [side.send(noise(size), number % 3) for number, size in enumerate(sizes)]
        for number, size in enumerate(sizes):
            assert np.array_equal(await other.recv(number % 3), noise(size))
        await asyncio.gather(*sends)
    memory = np.zeros(1_000_000, np.uint8)
    with server._worker.expose(memory) as region:
        for size in [1, 5_000, 999_000] * 5:
            await client.put(noise(size), region.key, offset=7)
            assert np.array_equal(memory[7 : 7 + size], noise(size))
            await client.get(read := np.zeros(size, np.uint8), region.key, offset=7)
            assert np.array_equal(read, noise(size))


async def everything_works(has_trouble):
    for check in CONFORMANCE_CHECKS:
        await check("ofi", fabric="auto")
    async with endpoint_pair("ofi", fabric="auto") as (client, server):
        await move_all_sizes(client, server)
        client._link.port.close()
        await move_all_sizes(client, server)
        await until(lambda: client._link.is_reachable and server._link.is_reachable)
        assert client.statistics().fallback_reason is None
    assert variable("troubles" if has_trouble else "transfers").value > 10
    assert variable("registered_bytes").value == 0


async def efa_reports_what_its_device_does():
    async with endpoint_pair(
        "ofi", fabric="efa", use_device_rdma=True, write_in_order_128=True
    ) as pair:
        reports = [pair.client.get_option(f"emulated_{x}") for x in ("read", "write", "atomics")]
        assert reports == [False, True, True]
        assert pair.client.peer.device_version == 0xEFA0
    with pytest.raises(aiocomm.NotSupportedError, match="efa lacks sendrecv_in_order_128"):
        await aiocomm.Worker(fabric="efa", sendrecv_in_order_128=True).start()


async def auto_falls_back(reason, drops_everything=False):
    variable("drops_everything", ctypes.c_bool).value = drops_everything
    async with endpoint_pair("tcp", fabric="auto") as pair:
        assert all(reason in side.statistics().fallback_reason for side in pair)
        await move_all_sizes(*pair)


async def a_fabric_that_goes_dead_is_given_up():
    async with endpoint_pair("ofi", fabric="auto") as (client, server):
        variable("drops_everything", ctypes.c_bool).value = True
        await move_all_sizes(client, server)
        assert "no longer get through" in server.statistics().fallback_reason


async def nothing_stays_registered_after_a_cancellation():
    async with endpoint_pair("ofi", fabric="auto") as (client, server):
        await move_all_sizes(client, server)
        data = noise(200_000_000)
        for turns in range(12):
            send, receive = client.send(data), server.recv_into(np.empty_like(data))
            for _ in range(turns):
                await asyncio.sleep(0)
            assert receive.cancel() and send.cancel()
            assert variable("users_regions").value == 0
