import contextlib

import numpy as np

from aiocomm.paramserver import ParameterClient, ParameterServer

LARGE = (4099, 64)  # of float32, enough to be split


@contextlib.asynccontextmanager
async def servers(count, **options):
    async with contextlib.AsyncExitStack() as stack:
        started = [
            await stack.enter_async_context(ParameterServer(**options)) for _ in range(count)
        ]
        yield [server.address for server in started]


@contextlib.asynccontextmanager
async def job(optimizer, parameters, count=2, **options):
    async with servers(count) as addresses, ParameterClient(addresses, **options) as ps:
        await initialize(ps, optimizer, parameters)
        yield ps


async def initialize(ps, optimizer, parameters):
    for name, values in parameters.items():
        await ps.init_param(name, values, optimizer)
    await ps.finish_init()


def noise(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
