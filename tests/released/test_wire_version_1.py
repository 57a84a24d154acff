"""Peers of the released commit keep talking to new ones. `make test-released` builds it."""

import asyncio
from pathlib import Path

import pytest

from tests.released.conversations import ANYWHERE, IN_SHARED_MEMORY, converse
from tests.released.peers import needs_released_tree, released_process
from tests.support import certificates

RELEASED_PEER = """
    import runpy
    await runpy.run_path(FILE)["converse"](*ARGUMENTS)
"""

pytestmark = [
    needs_released_tree,
    pytest.mark.asyncio(loop_factories=["uvloop"]),
    pytest.mark.parametrize(
        ("name", "transport"),
        [(each.__name__, transport) for each in ANYWHERE for transport in ("shm", "tcp", "tls")]
        + [(each.__name__, "shm") for each in IN_SHARED_MEMORY],
    ),
]


@pytest.fixture
def terms(name, transport, tmp_path):
    tls = certificates(tmp_path)()
    return name, transport, [str(path) for path in (tls.cert, tls.key, tls.ca)]


def released_peer(*arguments):
    return released_process(
        RELEASED_PEER,
        FILE=str(Path(__file__).with_name("conversations.py")),
        ARGUMENTS=arguments,
    )


async def test_a_new_peer_talks_to_a_released_listener(terms):
    async with released_peer(*terms) as peer:
        await converse(*terms, await peer.line())
        assert await peer.wait() == 0


async def test_a_released_peer_talks_to_a_new_listener(terms):
    address = asyncio.get_running_loop().create_future()

    async def dial():
        async with released_peer(*terms, await address) as peer:
            assert await peer.wait() == 0

    async with asyncio.TaskGroup() as group:
        group.create_task(dial())
        await converse(*terms, announce=address.set_result)
