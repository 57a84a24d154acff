"""A client of released servers, as during the upgrade that replaces them one by one."""

import itertools

import pytest

import aiocomm
from tests.released.peers import needs_released_tree, released_process

pytestmark = [needs_released_tree, pytest.mark.asyncio(loop_factories=["uvloop"])]

SERVER = """
    port = 0
    for life in range(20):
        async with aiocomm.Worker(shared_memory=SHM) as worker:
            runs, is_due = [], asyncio.Event()

            def mark(key):
                runs.append(key)
                if len(runs) == 50:
                    is_due.set()
                return key

            worker.register("mark", mark)
            worker.register("life", lambda: life)
            port = (address := await worker.listen(port=port)).port
            print(address)
            await is_due.wait()
    await asyncio.Future()
"""


async def test_a_released_server_that_closes_in_order_fails_no_call(transport):
    server = released_process(SERVER, SHM=transport == "shm")
    async with server as peer, aiocomm.Client(await peer.line()) as client:
        for key in itertools.count():
            assert await client.call("mark", key) == key
            if await client.call("life") >= 10:
                break
