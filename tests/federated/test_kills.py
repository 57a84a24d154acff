"""A server with a checkpoint directory is killed at random points, and its parties never notice."""

import asyncio
import contextlib
import itertools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import aiocomm
from aiocomm.federated import FederatedCommunicator
from tests.federated.helpers import python, reserved_port

SIZE = 3
MANY = pytest.param(100, marks=[pytest.mark.exhaustive, pytest.mark.timeout(900)])


def inputs(number):
    """Every third round is large enough to keep its own file."""
    return np.random.default_rng(number).random((SIZE, 5 if number % 3 else 70_000), np.float32)


async def join(stack, *arguments, **settings):
    while True:
        # To a party that has never met it, a server that dies in the handshake is a stranger.
        with contextlib.suppress(aiocomm.ProtocolError):
            return await stack.enter_async_context(FederatedCommunicator(*arguments, **settings))


@pytest.mark.asyncio(loop_factories=["uvloop"])
@pytest.mark.parametrize("kills", [5, MANY])
@pytest.mark.parametrize("is_secure", [False, True], ids=["clear", "secure"])
async def test_no_kill_loses_a_result_or_stops_a_party(kills, is_secure, tmp_path):
    parties, last_round = [], None

    async def work(stack, rank, address):
        settings = {"secure_aggregation": is_secure, "timeout": None, "peer_timeout": 600}
        comm = await join(stack, rank, SIZE, address, shared_memory=rank == 0, **settings)
        parties.append(comm)
        for number in itertools.count(1):
            x = inputs(number)
            if number % 2:
                expected = np.average(x, 0, [1, 2, 3])
                result = (await comm.average({"w": x[rank]}, 1 + rank))["w"]
            else:
                expected, result = x.sum(0), await comm.allreduce(x[rank], out=x[rank])
            assert_allclose(result, expected, 0, 1e-6)
            assert (comm.round, comm.contributors) == (number, (0, 1, 2))
            if number == last_round:
                return

    program = Path(__file__).with_name("killed_server.py")
    with (
        reserved_port() as port,
        python(program, tmp_path, port, SIZE, kills, +is_secure) as server,
    ):
        async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as group:
            for rank in range(SIZE):
                group.create_task(work(stack, rank, ("127.0.0.1", port)))
            for kill in range(1, kills + 1):
                open_round = int(await server.line())
                assert all(comm.round < open_round for comm in parties)
                if kill == kills:
                    last_round = open_round + 2
                server.tell()
    assert last_round > kills // 10
