"""A released peer has no streams or topics. Asking it for one says so, and costs nothing else."""

import asyncio

import pytest

import aiocomm
from tests.released.peers import needs_released_tree, released_process
from tests.streams.helpers import Source, collect

pytestmark = [needs_released_tree, pytest.mark.asyncio(loop_factories=["uvloop"])]

SERVER = """
    async with aiocomm.Worker(shared_memory=SHM) as worker:
        worker.register("echo", lambda x: x)
        worker.register("busy", lambda *_: asyncio.Future(), concurrency=1)
        print(await worker.listen())
        await asyncio.Future()
"""


@pytest.mark.parametrize("before_handshake", [False, True])
async def test_a_released_peer_refuses_streams_and_goes_on(transport, before_handshake):
    async def subscribe():
        async with endpoint.subscribe("t"):
            pass

    async def stream():
        await collect(endpoint.stream("busy"))

    async def upload():
        await endpoint.call("busy", source())

    async with released_process(SERVER, SHM=transport == "shm") as peer, aiocomm.Worker() as worker:
        endpoint, source = worker.endpoint(await peer.line()), Source()
        busy = endpoint.call("busy")
        if not before_handshake:
            await endpoint.ready()
        for error in await asyncio.gather(subscribe(), stream(), upload(), return_exceptions=True):
            assert isinstance(error, aiocomm.NotSupportedError) and "upgrade" in str(error)
        assert await endpoint.call("echo", 1) == 1 and source.started == 0
        assert busy.cancel()
