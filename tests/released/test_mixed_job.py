"""The ranks of a job must run one release. `make test-released` builds the released commit."""

import pytest

import aiocomm
from tests.collectives.worlds import reserved_address
from tests.released.peers import needs_released_tree, released_process

pytestmark = [needs_released_tree, pytest.mark.asyncio(loop_factories=["uvloop"])]

RELEASED_RANK = """
    try:
        async with aiocomm.Communicator(RANK, 2, ADDRESS):
            print("connected")
    except aiocomm.AiocommError as error:
        print(error)
"""


@pytest.mark.parametrize("released_rank", [0, 1])
async def test_a_job_of_two_releases_fails_at_the_rendezvous_and_says_why(released_rank):
    with reserved_address() as address:
        async with released_process(RELEASED_RANK, RANK=released_rank, ADDRESS=address) as peer:
            with pytest.raises(aiocomm.ConfigError, match=f"rank {released_rank} is older"):
                async with aiocomm.Communicator(1 - released_rank, 2, address):
                    pass
            # A released rank can say why only if a new one runs the server.
            assert ("is older" if released_rank else "cannot be read") in await peer.line()
