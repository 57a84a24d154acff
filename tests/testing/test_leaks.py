import asyncio
import os
import warnings

import pytest

from aiocomm import Worker
from aiocomm.testing import endpoint_pair, no_leaks
from aiocomm.transports import handover
from tests.support import peer_process


async def test_a_tidy_block_passes(transport):
    with no_leaks():
        async with endpoint_pair(transport) as (client, server):
            await client.send(b"x")
            await server.recv()


def test_a_descriptor_is_found():
    with pytest.raises(AssertionError, match="2 x descriptor of pipe"), no_leaks():
        ends = os.pipe()
    for end in ends:
        os.close(end)


def test_a_mapping_is_found():
    with pytest.raises(AssertionError, match="mapping"), no_leaks():
        descriptor = handover.create_memory(4096)
        memory = handover.map_memory(descriptor, 4096)
        os.close(descriptor)
    del memory


async def test_a_task_is_found():
    with pytest.raises(AssertionError, match="task straggler"), no_leaks():
        task = asyncio.create_task(asyncio.sleep(0), name="straggler")
    await task


async def test_an_open_worker_is_found():
    with pytest.raises(AssertionError, match="open worker"), no_leaks():
        worker = Worker()
        await worker.start()
    await worker.close()


async def test_an_unawaited_request_is_found():
    with pytest.raises(AssertionError, match="neither awaited nor released"), no_leaks():
        async with endpoint_pair() as (client, _):
            request = client.send(b"x")
    request.release()


def test_other_warnings_pass_through():
    with pytest.warns(UserWarning, match="mine"), no_leaks():
        warnings.warn("mine", stacklevel=1)


async def test_a_peer_process_is_ended_with_its_block():
    async with peer_process("print(input() + mark); input()", mark="!") as peer:
        peer.tell("hello")
        assert await peer.line() == "hello!"
    assert await peer.wait() == -9
