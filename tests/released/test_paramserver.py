"""What the parameter server has gained, beside a server or a checkpoint of the released commit."""

import numpy as np
import pytest

import aiocomm
from aiocomm.paramserver import SGD, Adadelta, Adagrad, Adam, Normal, ParameterClient
from aiocomm.paramserver.resharding import reshard
from tests.paramserver.helpers import LARGE, assert_same, noise, servers
from tests.released.peers import needs_released_tree, released_process

pytestmark = [needs_released_tree, pytest.mark.asyncio(loop_factories=["uvloop"])]

SERVER = """
    from aiocomm.paramserver import ParameterServer
    async with ParameterServer(checkpoint_dir=DIRECTORY) as server:
        print(server.address)
        await asyncio.to_thread(input)
"""
OPTIMIZERS = {
    f"{optimizer} {dtype}": (optimizer, dtype)
    for optimizer in (SGD(0.1, 0.9, weight_decay=0.1), Adagrad(), Adadelta(), Adam(amsgrad=True))
    for dtype in ("f4", "f8")
}


async def step(ps):
    for name, (_, dtype) in OPTIMIZERS.items():
        await ps.send_grad(name, noise(LARGE, 1, dtype))
        await ps.send_grad(name, noise((4, 64), 2, dtype), [9, 4000, 9, 9])
    return await ps.get_params(OPTIMIZERS)


async def test_a_released_server_cannot_draw_and_lets_no_nan_in():
    async with (
        released_process(SERVER, DIRECTORY=None) as peer,
        ParameterClient([await peer.line()]) as ps,
    ):
        with pytest.raises(aiocomm.NotSupportedError, match="upgrade"):
            await ps.init_param("w", Normal(3), SGD())
        assert await ps.begin_init()
        await ps.init_param("w", np.ones(3), SGD())
        await ps.finish_init()
        with pytest.raises(ValueError, match="of 'w' holds NaN"):
            await ps.send_grad("w", np.array([1, 1, np.nan]))
        assert_same(await ps.get_param("w"), np.ones(3))


async def test_checkpoints_and_steps_have_the_same_bits_in_both_releases(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    async with released_process(SERVER, DIRECTORY=str(old)) as peer:
        async with ParameterClient([await peer.line()]) as ps:
            for name, (optimizer, dtype) in OPTIMIZERS.items():
                await ps.init_param(name, noise(LARGE, 0, dtype), optimizer)
            await ps.finish_init()
            await step(ps)
        peer.tell()
        assert await peer.wait() == 0
    reshard([old], [new])
    async with (
        released_process(SERVER, DIRECTORY=str(new)) as peer,
        ParameterClient([await peer.line()]) as at_released,
        servers(1, checkpoint_dir=old) as listed,
        ParameterClient(listed) as at_new,
    ):
        expected = await step(at_released)
        for name, values in (await step(at_new)).items():
            assert_same(values, expected[name])
