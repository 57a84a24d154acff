"""A released peer fails the one receive of a kind that it does not know, and takes tensors."""

import numpy as np
import pytest
import torch

import aiocomm
from tests.datatypes.samples import every_kind
from tests.released.peers import needs_released_tree, released_process

pytestmark = [needs_released_tree, pytest.mark.asyncio(loop_factories=["uvloop"])]

ECHO = """
    async with aiocomm.Worker(shared_memory=SHM) as worker:
        server = await worker.connect(ADDRESS)
        while True:
            try:
                await server.send(await server.recv())
            except aiocomm.ProtocolError:
                await server.send("refused")
"""


async def test_a_released_peer_refuses_each_new_kind_and_goes_on(transport):
    async with aiocomm.Worker(pickle=True) as worker:
        address = str(await worker.listen())
        async with released_process(ECHO, SHM=transport == "shm", ADDRESS=address):
            client = await worker.accept()
            for data in *every_kind(), range(3):
                await client.send(data)
                assert await client.recv() == "refused"
            for tensor in torch.ones(3), torch.ones(2, 50_000):
                await client.send(tensor)
                await client.send([tensor])
                assert np.array_equal(await client.recv(), tensor.numpy())
                assert np.array_equal(await client.recv(), [tensor.numpy()])
