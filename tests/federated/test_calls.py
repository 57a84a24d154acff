import asyncio
import concurrent.futures
import socket
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocomm
from aiocomm.federated import FederatedCommunicator, FederatedServer
from tests.federated.helpers import ROOT, each, federation, party

LARGE = 1_300_001  # elements: several chunks, and an odd end


@pytest.mark.parametrize(("rank", "size"), [(0, 0), (-1, 3), (3, 3)])
def test_an_impossible_place_is_refused_by_the_constructor(rank, size):
    with pytest.raises(ValueError, match="must be from"):
        FederatedCommunicator(rank, size, "127.0.0.1:9091")


def test_the_place_reads_back_with_no_server():
    comm = FederatedCommunicator(3, 6, "127.0.0.1:9091")
    assert (comm.rank, comm.world_size, comm.is_distributed) == (3, 6, True)
    assert (comm.round, comm.contributors) == (0, ())
    assert not FederatedCommunicator(0, 1, "127.0.0.1:9091").is_distributed
    with pytest.raises(aiocomm.StateError, match="async with"):
        comm.barrier()


@pytest.mark.parametrize(
    "settings",
    [
        {"quorum": 0},
        {"quorum": 4},
        {"quorum": 2, "round_timeout": None},
        {"round_timeout": 0},
        {"round_timeout": "soon"},
        {"names": "abc"},
        {"names": ["a", "b"]},
        {"names": ["a", "b", "c"]},
        {"qorum": 2},
    ],
)
def test_bad_settings_are_refused_by_the_servers_constructor(settings):
    with pytest.raises(aiocomm.ConfigError, match=next(iter(settings))):
        FederatedServer(3, **settings)


def test_grpc_is_not_imported_without_the_xgboost_port():
    program = "import sys, aiocomm.cli, aiocomm.federated; assert 'grpc' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


async def test_three_parties_allreduce_broadcast_gather_and_meet(transport):
    async with federation(3, transport) as (_, parties):
        for total in await each(parties, lambda c: c.allreduce(np.arange(1, 6, dtype=np.int32))):
            assert_array_equal(total, np.array([3, 6, 9, 12, 15], np.int32), strict=True)
        said = await each(parties, lambda c: c.broadcast("hello" if c.rank == 0 else None))
        assert said == ["hello"] * 3
        gathered = await each(parties, lambda c: c.allgather({c.rank: b"x" * c.rank}))
        assert gathered == [[{0: b""}, {1: b"x"}, {2: b"xx"}]] * 3
        assert await each(parties, lambda c: c.barrier()) == [None] * 3
        assert await each(parties, lambda c: c.allreduce(c.rank + 0.5, "avg")) == [1.5] * 3
        assert {(c.round, c.contributors) for c in parties} == {(5, (0, 1, 2))}


async def test_reductions_agree_with_numpy():
    cases = [
        ("max", np.maximum, ml_dtypes.bfloat16),
        ("min", np.minimum, np.float16),
        ("prod", np.multiply, np.int8),
        ("bxor", np.bitwise_xor, np.uint64),
        ("lor", np.logical_or, bool),
        ("sum", np.add, np.complex64),
    ]
    async with federation() as (_, parties):
        for op, ufunc, dtype in cases:
            for size in (0, 1, 5000):
                x = np.random.default_rng(size).integers(0, 50, (3, size)).astype(dtype)
                for result in await each(parties, lambda c, x=x, op=op: c.allreduce(x[c.rank], op)):
                    assert_array_equal(result, ufunc(ufunc(x[0], x[1]), x[2]), strict=True)


async def test_sums_are_in_rank_order_whatever_the_order_of_arrival(transport):
    x = np.random.default_rng(0).standard_normal((3, LARGE), np.float32)
    async with federation(3, transport) as (_, parties):
        for total in await each(parties[::-1], lambda c: c.allreduce(x[c.rank])):
            assert_array_equal(total, x[0] + x[1] + x[2])


@pytest.mark.parametrize("size", [6, LARGE])
async def test_awkward_arrays_work_as_input_and_as_out(size):
    values = np.arange(size, dtype=np.float32)
    arrays = [values.astype(">f4"), np.repeat(values, 2)[::2], values.copy()]
    async with federation() as (_, parties):
        results = await each(parties, lambda c: c.allreduce(arrays[c.rank], out=arrays[c.rank]))
        for result, array in zip(results, arrays, strict=True):
            assert result is array
            assert_array_equal(array, 3 * values)
        outs = [np.zeros((3, size), np.float32) for _ in parties]
        await each(parties, lambda c: c.allgather(arrays[c.rank], out=outs[c.rank]))
        assert_array_equal(outs, np.broadcast_to(3 * values, (3, 3, size)))
        await each(parties, lambda c: c.broadcast(values, root=1, out=arrays[c.rank]))
        assert_array_equal(arrays, [values] * 3)


async def test_large_structures_are_broadcast_and_the_root_keeps_its_own():
    data = {"a": np.arange(LARGE).reshape(1, -1).T, "b": [b"x" * 100_000, ("text", None)]}
    async with federation() as (_, parties):
        first, _, root = await each(parties, lambda c: c.broadcast(data, root=2))
    assert root is data
    assert_array_equal(first["a"], data["a"], strict=True)
    assert first["b"] == data["b"]


async def test_an_out_of_the_wrong_size_fails_only_that_call():
    async with federation(2) as (_, parties):
        outs = [np.empty(1), None]
        wrong, right = await each(parties, lambda c: c.allgather(np.ones(9000), out=outs[c.rank]))
        assert isinstance(wrong, aiocomm.MismatchError)
        assert len(right) == 2
        assert await each(parties, lambda c: c.allreduce(1)) == [2, 2]


async def test_calls_start_at_the_call_and_keep_their_order(transport):
    async with federation(2, transport) as (_, (first, second)):
        requests = [first.allreduce(number) for number in range(30)]
        assert isinstance(requests[0], aiocomm.Request)
        assert [await second.allreduce(100) for _ in requests] == list(range(100, 130))
        assert [await request for request in reversed(requests)] == list(range(129, 99, -1))


async def test_average_weighs_each_array_and_keeps_its_dtype():
    weights = [1, 20, 300.5]

    def model(rank):
        random = np.random.default_rng(rank)
        arrays = {
            "large": random.standard_normal((2, 100_001)).astype(np.float32).T,
            "half": np.full(3, 60_000 - 32 * rank, np.float16),
            "brain": random.standard_normal(3).astype(ml_dtypes.bfloat16),
            "complex": random.standard_normal(3) * 1j + rank,
            "empty": np.empty((0, 2)),
            "steps": np.array([100 * rank, -7, 3 * rank], ">i2"),
        }
        return dict(reversed(arrays.items())) if rank else arrays

    async with federation() as (_, parties):
        results = await each(parties, lambda c: c.average(model(c.rank), weight=weights[c.rank]))
    for rank, result in enumerate(results):
        assert list(result) == list(model(rank))
        for name, array in result.items():
            wide = complex if name == "complex" else float
            mean = sum(w * model(r)[name].astype(wide) for r, w in enumerate(weights)) / 321.5
            expected = (np.rint(mean) if name == "steps" else mean).astype(model(0)[name].dtype)
            assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(array.astype(wide), expected.astype(wide), rtol=1e-14)


async def test_average_keeps_structure_and_ignores_a_weight_of_zero():
    async with federation() as (_, parties):
        models = [[(np.nan, 0), {}], [(1.0, 2), {}], [(4.0, 7), {}]]
        results = await each(
            parties, lambda c: c.average(models[c.rank], weight=c.rank * 2.0**1022)
        )
        assert results == [[(3.0, 5), {}]] * 3
        [most, *_] = await each(parties, lambda c: c.average(np.array([2**63 - 1])))
        assert most[0] > 2**63 - 2000
        for error in await each(parties, lambda c: c.average(np.ones(1), weight=0)):
            assert isinstance(error, aiocomm.MismatchError)
            assert "every weight is 0" in str(error)


async def test_bad_arguments_raise_at_the_call_and_take_no_round():
    async with federation(1, max_message_bytes="1MiB") as (_, [comm]):
        for error, call in [
            (ValueError, lambda: comm.allreduce(1, "mean")),
            (TypeError, lambda: comm.allreduce(1, "avg")),
            (ValueError, lambda: comm.broadcast(1, root=999)),
            (TypeError, lambda: comm.allgather(object())),
            (TypeError, lambda: comm.average({"name": "text"})),
            (TypeError, lambda: comm.average(np.array(["text"]))),
            (TypeError, lambda: comm.average(1.0, weight="3")),
            (ValueError, lambda: comm.average(1.0, weight=-1)),
            (ValueError, lambda: comm.average(1.0, weight=np.nan)),
            (aiocomm.LimitError, lambda: comm.allreduce(np.empty(1 << 18))),
        ]:
            with pytest.raises(error):
                call()
        await comm.allreduce(np.zeros(1 << 17))
        assert comm.round == 1
    with pytest.raises(aiocomm.StateError, match="closed"):
        comm.barrier()


async def test_a_mismatch_is_named_to_every_party_and_the_job_goes_on():
    x = np.ones(4, np.float32)
    cases = [
        (lambda c: c.allreduce(x), lambda c: c.barrier(), "rank 2 called barrier"),
        (lambda c: c.allreduce(x), lambda c: c.allreduce(x[:3]), "rank 2 passed float32[3]"),
        (lambda c: c.allreduce(x), lambda c: c.allreduce(x.view("i4")), "int32[4]"),
        (lambda c: c.allreduce(x), lambda c: c.allreduce(x, "max"), "op=max"),
        (lambda c: c.broadcast(x), lambda c: c.broadcast(x, 1), "root=1"),
        (lambda c: c.average({"w": x}), lambda c: c.average({"v": x}), "at {'v'}"),
        (lambda c: c.average({"k" * 999: x}), lambda c: c.average({"k" * 998: x}), "kkk..."),
        (lambda c: c.average([x]), lambda c: c.average([x.reshape(2, 2)]), "[2, 2] at [0]"),
    ]
    async with federation() as (_, (first, second, third)):
        for usual, odd, words in cases:
            for error in await each([usual(first), usual(second), odd(third)], lambda call: call):
                assert isinstance(error, aiocomm.MismatchError)
                assert words in str(error)
        assert await each([first, second, third], lambda c: c.allreduce(1)) == [3] * 3


async def test_parties_on_threads_start_before_the_server_and_only_dial_out():
    async def work(rank):
        async with FederatedCommunicator(rank, 3, ("127.0.0.1", port)) as comm:
            assert comm._worker._listener is None
            assert comm._worker.statistics().endpoints == 1
            return await comm.allreduce(rank)

    loop = asyncio.get_running_loop()
    with concurrent.futures.ThreadPoolExecutor(3) as threads, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        sums = [loop.run_in_executor(threads, asyncio.run, work(rank)) for rank in range(3)]
        assert not (await asyncio.wait(sums, timeout=0.05))[0]
        async with FederatedServer(3, port=port):
            assert await asyncio.gather(*sums) == [3] * 3


async def test_other_threads_may_call_in_multi_mode():
    async with FederatedServer(1) as server, party(server, 0, 1, thread_mode="multi") as comm:
        assert await asyncio.to_thread(lambda: comm.allreduce(7).result(30)) == 7
