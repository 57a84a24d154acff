"""A program for type checkers to read. It is never run.

A line that ends in `# flagged` must draw an error, and no other line may.
"""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import aiocomm
from aiocomm.federated import FederatedCommunicator, FederatedServer
from aiocomm.paramserver import ParameterClient, ParameterServer


async def rank_of(comm: aiocomm.Communicator, offset: int) -> int:
    return comm.rank + offset


async def documented_forms() -> None:
    aiocomm.Worker(timeout="2min", peer_timeout=3, device_p2p="preferred")
    aiocomm.Worker(timeout=1.5, shared_memory=False, token="secret")
    aiocomm.Worker(spin="50us", max_message_bytes="1GiB")
    aiocomm.init(timeout="2min")
    aiocomm.Communicator(0, 2, "host:1234", timeout="2min")
    FederatedServer(2, round_timeout="2min", timeout="2min")
    FederatedCommunicator(0, 2, "host:1234", timeout="2min")
    ParameterServer(checkpoint_interval="2min", timeout="2min")
    ParameterClient(["host:1234"], timeout="2min")
    assert_type(await aiocomm.spawn(rank_of, 2, 10, timeout="2min"), list[int])


async def mistakes(comm: aiocomm.Communicator, endpoint: aiocomm.Endpoint) -> None:
    aiocomm.Worker(peer_timout=3)  # flagged
    aiocomm.Worker(device_p2p="prefered")  # flagged
    aiocomm.Worker(timeout=[2])  # flagged
    aiocomm.init(peer_timout=3)  # flagged
    aiocomm.Communicator(0, 2, "host:1234", peer_timout=3)  # flagged
    FederatedServer(2, peer_timout=3)  # flagged
    FederatedCommunicator(0, 2, "host:1234", peer_timout=3)  # flagged
    ParameterServer(peer_timout=3)  # flagged
    ParameterClient(["host:1234"], peer_timout=3)  # flagged
    await aiocomm.spawn(rank_of, 2, 10, peer_timout=3)  # flagged
    await aiocomm.spawn(rank_of, 2, "10")  # flagged
    await comm.allreduce(np.ones(2), op="mean")  # flagged
    await comm.reduce(np.ones(2), op="mean")  # flagged
    await endpoint.send(b"", complete="remotely")  # flagged


async def streams(endpoint: aiocomm.Endpoint) -> None:
    tokens: aiocomm.Stream[str] = endpoint.stream("generate", "prompt")
    async with tokens:
        async for token in tokens:
            assert_type(token, str)
    async with endpoint.subscribe("weights", when_slow="skip") as updates:
        assert_type(updates.skipped, int)
    await endpoint.worker.topic("weights", retain=True).publish(1)
    await endpoint.stream("generate")  # flagged


async def results(comm: aiocomm.Communicator, x: NDArray[np.float32], out: bytearray) -> None:
    assert_type(await comm.allreduce(x), NDArray[np.float32])
    assert_type(await comm.allreduce(x, "avg", out=x), NDArray[np.float32])
    assert_type(await comm.allreduce(1.5), float)
    assert_type(await comm.allgather(x), list[NDArray[np.float32]])
    assert_type(await comm.gather(x), list[NDArray[np.float32]] | None)
    assert_type(await comm.reduce_scatter(x), NDArray[np.float32])
    assert_type(await comm.broadcast(out=x), NDArray[np.float32])
    assert_type(await comm.recv_into(out, 0), aiocomm.Status)
    assert_type(await comm.recv(0), Any)
