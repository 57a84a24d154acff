import contextlib

import pytest

from aiocomm import Worker


@pytest.fixture
async def new_worker():
    """Makes started workers, and closes them after the test."""

    async def make(*transports, **options):
        worker = Worker(**options)
        for transport in transports:
            worker.add_transport(transport)
        return await stack.enter_async_context(worker)

    async with contextlib.AsyncExitStack() as stack:
        yield make


@pytest.fixture
async def worker(new_worker, transport):
    """A listening worker whose endpoints use `transport`."""
    worker = await new_worker(shared_memory=transport == "shm")
    await worker.listen()
    return worker


@pytest.fixture
async def other(new_worker):
    return await new_worker()
