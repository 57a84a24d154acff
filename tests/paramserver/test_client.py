import asyncio

import numpy as np
import pytest

import aiocomm
from aiocomm import MismatchError
from aiocomm.paramserver import (
    SGD,
    AlreadyInitializedError,
    ParameterClient,
    ParameterServer,
    UninitializedError,
)
from aiocomm.paramserver.layout import Layout
from tests.paramserver.helpers import LARGE, assert_same, initialize, job, noise, servers
from tests.support import peer_process, turns


async def test_parameters_keep_their_dtype_and_shape(transport):
    first = {
        f"{dtype}{shape}": np.full(shape, 7, dtype)
        for dtype in ("i4", "u4", "i8", "u8", "f4", "f8")
        for shape in [(), (0, 3), (5,), (2, 3, 4), LARGE]
    }
    async with job(SGD(lr=1), first, 3, shared_memory=transport == "shm") as ps:
        for value in (7, 6):
            for name, values in (await ps.get_params(first)).items():
                assert_same(values, np.full_like(first[name], value))
            await ps.send_grads({name: np.ones_like(values) for name, values in first.items()})


def test_placement_is_stable_and_a_large_parameter_uses_every_server():
    assert [Layout.plan(name, np.zeros(3), 3).pieces[0].server for name in "abcd"] == [1, 1, 2, 2]
    assert {piece.server for piece in Layout.plan("w", noise(LARGE), 3).pieces} == {0, 1, 2}


@pytest.mark.parametrize("rows", [None, [], 7, [4098, 0, 4098], [[1, 4000], [2000, 1]]])
async def test_rows_are_read_as_numpy_indexes_them_also_into_any_out(rows):
    table = noise(LARGE)
    expected = table if rows is None else table[rows]
    async with job(SGD(lr=1), {"w": np.asfortranarray(table, ">f4")}, 3) as ps:
        assert_same(await ps.get_param("w", rows), expected)
        out = np.zeros(expected.shape, ">f4", order="F")
        assert await ps.get_param("w", rows, out) is out
        assert np.array_equal(out, expected)
        await ps.send_grad("w", np.zeros_like(out), rows)


async def test_finishing_twice_or_adding_later_raises_and_no_parameters_will_do():
    async with job(SGD(), {}) as ps:
        assert not await ps.begin_init()
        with pytest.raises(AlreadyInitializedError):
            await ps.finish_init()
        with pytest.raises(AlreadyInitializedError):
            await ps.init_param("w", np.zeros(1), SGD())
        with pytest.raises(aiocomm.StateError, match="no checkpoint directory"):
            await ps.save()


async def test_before_finish_init_gradients_raise_while_reads_and_saves_wait(tmp_path):
    async with servers(1, checkpoint_dir=tmp_path) as listed, ParameterClient(listed) as ps:
        waiting = asyncio.gather(ps.get_param("w"), ps.save())
        await ps.init_param("w", np.ones(2), SGD())
        for name in ("w", "unknown"):
            with pytest.raises(UninitializedError):
                await ps.send_grad(name, np.ones(2))
        assert not waiting.done()
        await ps.finish_init()
        assert_same((await waiting)[0], np.ones(2))


async def test_exactly_one_trainer_is_elected_and_the_others_wait_for_it():
    async def trainer(listed):
        async with ParameterClient(listed) as ps:
            if elected := await ps.begin_init():
                await initialize(ps, SGD(), {"w": np.ones(2)})
            await ps.send_grad("w", np.ones(2))
            return elected

    async with servers(3) as listed:
        assert sum(await asyncio.gather(*(trainer(listed) for _ in range(5)))) == 1


@pytest.mark.parametrize("midway_through_finishing", [False, True])
async def test_when_the_elected_trainer_dies_the_next_starts_clean(midway_through_finishing):
    body = """
        import numpy as np
        from aiocomm.paramserver import SGD, ParameterClient
        async with ParameterClient(LISTED) as ps:
            await ps.init_param("stale", np.ones((1000, 1000)), SGD())
            if SEAL:
                await ps._servers[1].call_once("seal")
            print("elected")
            input()
    """
    async with (
        servers(2) as listed,
        peer_process(body, LISTED=list(map(str, listed)), SEAL=midway_through_finishing) as doomed,
        ParameterClient(listed) as ps,
    ):
        assert await doomed.line() == "elected"
        election = asyncio.create_task(ps.begin_init())
        await turns(200)
        assert not election.done()
        doomed.kill()
        assert await election
        await ps.finish_init()
        with pytest.raises(KeyError):
            await ps.get_param("stale")


async def test_losing_a_server_while_initializing_never_leaves_a_partial_model():
    server = await ParameterServer().__aenter__()
    async with ParameterClient([server.address]) as ps:
        await ps.init_param("a", np.ones(2), SGD())
        await server.__aexit__(None, None, None)
        async with ParameterServer(port=server.address.port):
            with pytest.raises(aiocomm.PeerFailedError):
                await ps.init_param("b", np.ones(2), SGD())
            with pytest.raises(aiocomm.StateError, match="begin_init"):
                await ps.finish_init()
            assert await ps.begin_init()
            await initialize(ps, SGD(), {"a": np.ones(2)})


@pytest.mark.parametrize("winner_dies_at_the_commit", [False, True])
async def test_a_trainer_that_lost_its_first_claim_unawares_spoils_no_other_trainers_job(
    monkeypatch, winner_dies_at_the_commit
):
    has_first_claim, may_go_on = asyncio.Event(), asyncio.Event()

    async def call_later(*args):
        has_first_claim.set()
        await may_go_on.wait()
        return await call(*args)

    async with servers(2) as listed, ParameterClient(listed) as stale:
        call = stale._servers[1].call
        monkeypatch.setattr(stale._servers[1], "call", call_later)
        election = asyncio.create_task(stale.begin_init())
        await has_first_claim.wait()
        stale._servers[0].drop()
        async with ParameterClient(listed) as winner:
            await winner.init_param("w", noise(LARGE), SGD())
            if winner_dies_at_the_commit:
                for server in reversed(winner._servers):
                    await server.call_once("seal")
            else:
                await winner.finish_init()
        may_go_on.set()
        assert not await election
        assert_same(await stale.get_param("w"), noise(LARGE))


async def test_a_client_with_the_wrong_list_of_servers_is_told():
    async with servers(6) as (a, b, c, d, empty, spare):
        for listed in ([a, b], [c, d]):
            async with ParameterClient(listed) as ps:
                await ps.finish_init()
        for wrong in ([a], [b, a], [a, b, empty], [a, d], [a, empty], [empty, b], [spare, spare]):
            with pytest.raises(MismatchError, match="parameter server at"):
                await ParameterClient(wrong).__aenter__()
    with pytest.raises(TimeoutError, match="could not reach"):
        await ParameterClient([a], timeout=0.05).__aenter__()
    async with aiocomm.Worker() as stranger:
        with pytest.raises(aiocomm.ProtocolError, match="not a parameter server"):
            await ParameterClient([await stranger.listen()]).__aenter__()


async def test_bad_input_gives_a_clear_error_and_changes_no_server():
    first = {"w": noise(LARGE), "b": noise(3)}
    two, nan, inf = noise((2, 64)), noise(LARGE), noise((2, 64))
    nan[-1, -1], inf[1, 0] = np.nan, -np.inf
    async with job(SGD(lr=1), first) as ps:
        for kind, text, call in [
            (KeyError, "named 'ww'.*nearest is 'w'", ps.get_param("ww")),
            (KeyError, "named 'x'", ps.send_grads({"b": noise(3), "x": two})),
            (MismatchError, r"shape \(4099, 64\)", ps.send_grad("w", two)),
            (MismatchError, r"shape \(3, 64\)", ps.send_grad("w", two, [1, 2, 3])),
            (MismatchError, "float32, not float64", ps.send_grad("b", np.ones(3))),
            (MismatchError, "out must be", ps.get_param("b", out=np.ones(3))),
            (MismatchError, "float16", ps.init_param("h", np.ones(3, "f2"), SGD())),
            (IndexError, "row 4099", ps.send_grad("w", two, [0, 4099])),
            (IndexError, "row -1", ps.get_param("w", [-1])),
            (TypeError, "integers", ps.send_grad("w", two, [0.0, 1.0])),
            (ValueError, "NaN", ps.send_grads({"b": noise(3), "w": nan})),
            (ValueError, "infinity", ps.send_grad("w", inf, [0, 4098])),
            (ValueError, "add up", ps.send_grad("w", np.full_like(two, 3e38), [5, 5])),
        ]:
            with pytest.raises(kind, match=text):
                await call
        for name, values in (await ps.get_params(first)).items():
            assert_same(values, first[name])


@pytest.mark.parametrize("size", [1 << 19, 3 << 20], ids=["on the loop", "off the loop"])
async def test_a_reader_never_sees_half_an_update(size):
    ones = np.ones(size, "f4")

    async def write(listed):
        async with ParameterClient(listed) as writer:
            for _ in range(8):
                await writer.send_grad("w", ones)

    async with servers(1) as listed, ParameterClient(listed) as ps:
        await initialize(ps, SGD(lr=1), {"w": ones * 16})
        writing = asyncio.gather(write(listed), write(listed))
        while not writing.done():
            assert np.ptp(await ps.get_param("w")) == 0
            assert np.ptp(await ps.get_param("w", [0, size - 1])) == 0
        await writing
        assert not (await ps.get_param("w")).any()
