import asyncio
import inspect

import pytest
import uvloop

from aiocomm.testing import endpoint_pair, no_leaks

# The first loop opens descriptors that last as long as the process.
uvloop.new_event_loop().close()


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def leaves_nothing_behind(request):
    if inspect.iscoroutinefunction(request.function):
        request.getfixturevalue("leaves_nothing_on_the_loop")
        yield
    else:
        with no_leaks():
            yield


@pytest.fixture
async def leaves_nothing_on_the_loop():
    with no_leaks():
        yield


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
async def pair(transport):
    async with endpoint_pair(transport) as connected:
        yield connected
