import asyncio

import pytest
import uvloop

from aiocomm.testing import endpoint_pair


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
async def pair(transport):
    async with endpoint_pair(transport) as connected:
        yield connected
