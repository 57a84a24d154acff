import numpy as np
import pytest

import aiocomm
from aiocomm.testing import endpoint_pair


@pytest.fixture(params=["direct", "emulated", "tcp"])
def route(request):
    return request.param


@pytest.fixture
def zeros(route):
    """Makes arrays that peers reach by `route`."""
    return np.zeros if route == "emulated" else aiocomm.zeros


@pytest.fixture
async def ends(route):
    """An endpoint, and the worker at its other end."""
    async with endpoint_pair("tcp" if route == "tcp" else "shm") as (client, server):
        yield client, server.worker
