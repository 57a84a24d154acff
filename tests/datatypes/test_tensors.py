"""With `tensors="torch"`, what was a tensor at the sender is one at the receiver."""

import numpy as np
import pytest
import torch

from aiocomm.federated import FederatedCommunicator, FederatedServer
from aiocomm.paramserver import SGD, ParameterClient, ParameterServer
from aiocomm.testing import endpoint_pair
from tests.collectives.worlds import one_loop, results, world

pytestmark = one_loop


def is_same_tensor(found, sent):
    return type(found) is torch.Tensor and found.dtype == sent.dtype and torch.equal(found, sent)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
async def test_a_tensor_arrives_as_one_and_an_array_as_an_array(transport, dtype):
    grid = torch.arange(60_000).reshape(3, -1).to(dtype)
    async with endpoint_pair(transport, tensors="torch") as pair:
        for sent in grid, grid.T, grid[0], grid[0, :5], grid[0, 1], grid[:0]:
            await results([pair.client.send(sent), pair.client.send({"t": sent, "a": np.ones(1)})])
            assert is_same_tensor(await pair.server.recv(), sent)
            nested = await pair.server.recv()
            assert is_same_tensor(nested["t"], sent)
            assert type(nested["a"]) is np.ndarray


async def test_calls_and_collectives_give_tensors(transport):
    x = torch.ones(4, dtype=torch.bfloat16)
    async with world(2, transport, tensors="torch") as comms:
        comms[1].worker.register("double", lambda tensor: tensor.mul(2))
        assert is_same_tensor(await comms[0].endpoint(1).call("double", x), 2 * x)
        for call, expected in [
            (lambda comm: comm.allreduce(x), 2 * x),
            (lambda comm: comm.reduce_scatter(x), 2 * x[:2]),
            (lambda comm: comm.broadcast(x), x),
            (lambda comm: comm.scatter(x.reshape(2, 2)), x[:2]),
        ]:
            assert all(is_same_tensor(each, expected) for each in await results(map(call, comms)))
        for found in await results(comm.allgather(x) for comm in comms):
            assert all(is_same_tensor(each, x) for each in found)
        for found in await results(comm.allreduce({"t": x, "a": np.ones(1)}) for comm in comms):
            assert is_same_tensor(found["t"], 2 * x)
            assert type(found["a"]) is np.ndarray


async def test_the_federated_server_gives_tensors():
    x = torch.ones(3)
    async with (
        FederatedServer(1) as server,
        FederatedCommunicator(0, 1, server.address, tensors="torch") as comm,
    ):
        assert is_same_tensor(await comm.allreduce(x), x)
        assert is_same_tensor((await comm.allgather(x))[0], x)
        assert is_same_tensor((await comm.average({"w": x}))["w"], x)


async def test_the_parameter_server_gives_tensors():
    x = torch.ones(3)
    async with (
        ParameterServer() as server,
        ParameterClient([server.address], tensors="torch") as client,
    ):
        assert await client.begin_init()
        await client.init_param("w", x, SGD(0.1))
        await client.finish_init()
        assert is_same_tensor(await client.get_param("w"), x)
        assert is_same_tensor((await client.get_params(["w"]))["w"], x)
