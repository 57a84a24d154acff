"""Checkpoints and secure aggregation, where the other side is of the released commit."""

import pytest

import aiocomm
from aiocomm.federated import FederatedCommunicator, FederatedServer
from tests.federated.helpers import arrived, party, restartable
from tests.released.peers import needs_released_tree, released_process

pytestmark = [needs_released_tree, pytest.mark.asyncio(loop_factories=["uvloop"])]


async def test_a_released_party_carries_on_after_the_server_restarts(tmp_path):
    program = """
        from aiocomm.federated import FederatedCommunicator
        async with FederatedCommunicator(1, 2, address, peer_timeout=100) as comm:
            print(await comm.average(3.0), await comm.allreduce(10), comm.round)
    """
    async with restartable(tmp_path, 2) as (site, (ours, replaced)):
        await replaced.close()
        async with released_process(program, address=str(site.server.address)) as theirs:
            await arrived(site.server, 1)
            await site.restart()
            assert await ours.average(1.0) == 2.0
            await site.restart()
            assert await ours.allreduce(1) == 11
            assert await theirs.line() == "2.0 11 2"


async def test_a_secure_server_refuses_a_released_party_before_it_sends_data():
    program = """
        from aiocomm.federated import FederatedCommunicator
        try:
            await FederatedCommunicator(0, 3, address).__aenter__()
        except aiocomm.ConfigError as error:
            print(error)
    """
    async with (
        FederatedServer(3, secure_aggregation=True) as server,
        released_process(program, address=str(server.address)) as theirs,
    ):
        assert "only the server has secure_aggregation" in await theirs.line()
        async with party(server, 0, secure_aggregation=True) as comm:
            assert await comm.latest() is None


async def test_a_secure_party_does_not_join_a_released_server():
    program = """
        from aiocomm.federated import FederatedServer
        async with FederatedServer(3) as server:
            print(server.address)
            await server.serve_forever()
    """
    async with released_process(program) as theirs:
        comm = FederatedCommunicator(0, 3, await theirs.line(), secure_aggregation=True)
        with pytest.raises(aiocomm.ProtocolError, match="install the same aiocomm"):
            await comm.__aenter__()
