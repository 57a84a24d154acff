"""A secure round gives what a clear one does, or a clear error."""

import asyncio
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiocomm
from aiocomm.federated import FederatedCommunicator, FederatedServer
from tests.federated.helpers import ROOT, each, federation, party
from tests.federated.secure.gates import SECURE
from tests.support import certificates

LARGE = 70_001  # elements: narrow numbers, several chunks, and an odd end


def model(rank, size):
    random = np.random.default_rng(rank)
    shared = random.standard_normal(3).astype(np.float32)
    arrays = {
        "large": random.standard_normal((2, size)).astype(np.float32).T,
        "double": random.standard_normal(size // 2),
        "half": np.full(3, 60_000 - 32 * rank, np.float16),
        "brain": random.standard_normal(3).astype(ml_dtypes.bfloat16),
        "complex": (random.standard_normal(3) * 1j + rank).astype(">c8"),
        "empty": np.empty((0, 2), np.complex64),
        "steps": np.array([100 * rank, -7, 3 * rank], ">i2"),
        "count": np.array(100_000 + 7 * rank),
        "flags": np.array([True, rank > 0, False]),
        "tied": shared,
        (1, "tied too"): shared,
    }
    return dict(reversed(arrays.items())) if rank else arrays


@pytest.mark.parametrize("size", [4, LARGE])
async def test_an_average_is_that_of_a_clear_round_for_any_weights(size, transport):
    cases = [(1, 20, 300.5), (0.004, 0.005, 0.007), (1e-9, 3e-9, 7e-10), (1e12, 3e9, 1)]
    async with (
        federation(3, transport) as (_, clear),
        federation(3, transport, **SECURE) as (_, secure),
    ):
        for weights in cases:

            def call(comm, weights=weights):
                return comm.average(model(comm.rank, size), weights[comm.rank])

            for result, expected in zip(
                await each(secure, call), await each(clear, call), strict=True
            ):
                assert list(result) == list(expected)
                for name, array in expected.items():
                    assert (result[name].dtype, result[name].shape) == (array.dtype, array.shape)
                    assert_allclose(result[name].astype(complex), array.astype(complex), 0, 1e-6)
        assert (secure[0].round, secure[0].contributors) == (len(cases), (0, 1, 2))
        np.testing.assert_equal(await secure[2].latest(), result)


async def test_a_round_works_over_tls(tmp_path):
    async def work(rank):
        async with party(server, rank, tls=tls, **SECURE) as comm:
            return await comm.allreduce(np.full(LARGE, rank))

    tls = certificates(tmp_path)()
    async with FederatedServer(3, tls=tls, **SECURE) as server:
        assert_array_equal(await asyncio.gather(*map(work, range(3))), 3)


async def test_structure_scalars_and_empty_models_come_back():
    async with federation(4, **SECURE) as (_, parties):
        results = await each(parties, lambda c: c.average([(c.rank + 0.5, 2), {}, {"a": []}]))
        assert results == [[(2.0, 2), {}, {"a": []}]] * 4
        assert await each(parties, lambda c: c.average({})) == [{}] * 4
        assert await each(parties, lambda c: c.barrier()) == [None] * 4
        assert await each(parties, lambda c: c.allreduce(c.rank + 0.5, "avg")) == [2.0] * 4


async def test_torch_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    async with FederatedServer(3, **SECURE) as server:

        async def work(rank):
            async with party(server, rank, tensors="torch", **SECURE) as comm:
                state = {"w": torch.full((2, 3), rank, dtype=torch.bfloat16), "n": torch.tensor(5)}
                return await comm.average(state), await comm.allreduce(state["w"])

        for state, total in await asyncio.gather(*map(work, range(3))):
            torch.testing.assert_close(state["w"], torch.ones(2, 3, dtype=torch.bfloat16))
            torch.testing.assert_close(state["n"], torch.tensor(5))
            torch.testing.assert_close(total, 3 * state["w"])


@pytest.mark.parametrize("size", [0, 5, LARGE])
async def test_sums_of_integers_are_exact_and_those_of_floats_close(size):
    random = np.random.default_rng(size)
    async with federation(**SECURE) as (_, parties):
        for dtype in "i1", "u2", "i4", "i8", "u8":
            limits = np.iinfo(dtype)
            x = random.integers(limits.min // 3 + 1, limits.max // 3, (3, size), dtype)
            for total in await each(parties, lambda c, x=x: c.allreduce(x[c.rank])):
                assert_array_equal(total, x.sum(0, dtype), strict=True)
        x = random.random((3, size)) < 0.3
        assert_array_equal((await each(parties, lambda c: c.allreduce(x[c.rank])))[0], x.any(0))
        for dtype, scale in (">f4", 1), ("f4", 1e12), ("f8", 1), ("c16", 1e-3):
            x = (random.standard_normal((3, size)) * scale).astype(dtype)
            expected = x.astype(complex).sum(0)
            await each(parties, lambda c, x=x: c.allreduce(x[c.rank], out=x[c.rank]))
            assert_allclose(x, [expected] * 3, 0, 1e-6 * scale)
        assert_array_equal(await parties[0].latest(), x[0], strict=True)


@pytest.mark.parametrize(
    ("dtype", "value"), [("i1", -50), ("u4", 2**31), ("i8", 2**62), ("u8", 2**63)]
)
async def test_a_sum_that_its_dtype_cannot_hold_is_an_error(dtype, value):
    async with federation(**SECURE) as (_, parties):
        for error in await each(parties, lambda c: c.allreduce(np.full(5000, value, dtype))):
            assert isinstance(error, aiocomm.LimitError)
            assert "does not fit" in str(error)
        assert await each(parties, lambda c: c.allreduce(1)) == [3] * 3


@pytest.mark.parametrize("edge", [2.0**30 / 3, 2.0**62 / 3])
async def test_values_at_the_edge_of_a_range_do_not_wrap(edge):
    async with federation(**SECURE) as (_, parties):
        for sign in 1, -1:
            x = np.full(5000, sign * np.nextafter(np.float32(edge), 0))
            for total in await each(parties, lambda c, x=x: c.allreduce(x)):
                assert_allclose(total, 3 * x, 1e-6)


async def test_what_cannot_be_protected_or_held_is_refused_at_the_call():
    x = np.ones(LARGE, np.float32)
    async with federation(max_message_bytes="540KiB", **SECURE) as (_, parties):
        comm = parties[0]
        for error, words, call in [
            (aiocomm.NotSupportedError, "op='max'", lambda: comm.allreduce(x, "max")),
            (aiocomm.NotSupportedError, "broadcast", lambda: comm.broadcast(x)),
            (aiocomm.NotSupportedError, "allgather", lambda: comm.allgather(x)),
            (ValueError, "more than 0", lambda: comm.average(x, 0)),
            (aiocomm.LimitError, "weight", lambda: comm.average(x, 1e-30)),
            (aiocomm.LimitError, "weight", lambda: comm.average(x * 0, 1e30)),
            (aiocomm.LimitError, "at {'w'}", lambda: comm.average({"w": x * 1e15}, 1e6)),
            (aiocomm.LimitError, "finite", lambda: comm.average(np.append(x, np.float32("nan")))),
            (aiocomm.LimitError, "finite", lambda: comm.allreduce(np.float16("-inf"))),
            (aiocomm.LimitError, "finite", lambda: comm.allreduce(complex(0, 1e19))),
            (aiocomm.LimitError, "max_message_bytes", lambda: comm.average([x, x])),
            (aiocomm.LimitError, "max_message_bytes", lambda: comm.allreduce(x.astype(float))),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert await each(parties, lambda c: c.allreduce(1)) == [3] * 3
        assert comm.round == 1


async def test_a_value_that_leaves_the_range_after_the_call_is_an_error():
    x = np.ones(5000, np.float32)
    async with federation(**SECURE) as (_, (careless, *others)):
        request, waiting = (
            careless.allreduce(x),
            each(others, lambda c: c.allreduce(np.ones_like(x))),
        )
        waiting = asyncio.ensure_future(waiting)
        x[-1] = 1e12
        with pytest.raises(aiocomm.LimitError, match="after the call"):
            await request
        assert (await careless.allreduce(x))[-1] == (await waiting)[0][-1] == np.float32(1e12)


async def test_a_queued_call_does_not_take_the_round_of_one_that_left_the_range():
    x, ones = np.ones((2, 5000), np.float32)
    async with federation(**SECURE) as (_, (careless, *others)):
        requests = [careless.allreduce(x), careless.allreduce(100 * ones)]
        waiting = [comm.allreduce(ones) for comm in others]
        x[-1] = 1e12
        for request in requests:
            with pytest.raises(aiocomm.LimitError, match="after the call"):
                await request
        assert_array_equal(await asyncio.gather(careless.allreduce(ones), *waiting), 3)


async def test_a_masked_vector_may_be_larger_than_max_message_bytes():
    async with federation(max_message_bytes=4100, **SECURE) as (_, parties):
        for total in await each(parties, lambda c: c.allreduce(np.ones(4100, np.uint8))):
            assert (total == 3).all()


async def test_a_mismatch_is_named_and_the_job_goes_on():
    x = np.ones(4, np.float32)
    async with federation(**SECURE) as (_, parties):
        for call, words in [
            (lambda c: c.average({"wwv"[c.rank]: x}), "at {'v'}"),
            (lambda c: c.allreduce(x[c.rank // 2 :]), "float32[3]"),
            (lambda c: c.allreduce(x) if c.rank else c.barrier(), "called barrier"),
        ]:
            for error in await each(parties, call):
                assert isinstance(error, aiocomm.MismatchError)
                assert words in str(error)
        assert await each(parties, lambda c: c.allreduce(1)) == [3] * 3


async def test_queued_calls_and_many_parties_keep_their_order():
    async with federation(12, **SECURE) as (_, parties):
        sums = await each(parties, lambda c: asyncio.gather(*map(c.allreduce, range(3))))
        assert sums == [[0, 12, 24]] * 12


@pytest.mark.parametrize("has_it", ["server", "party"])
async def test_a_party_and_a_server_that_disagree_never_meet(has_it):
    async with FederatedServer(3, secure_aggregation=has_it == "server") as server:
        with pytest.raises(aiocomm.ConfigError, match=f"only the {has_it} has secure_aggregation"):
            await party(server, 0, secure_aggregation=has_it == "party").__aenter__()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: FederatedServer(2, **SECURE), "at least 3"),
        (lambda: FederatedCommunicator(0, 2, "127.0.0.1:1", **SECURE), "at least 3"),
        (lambda: FederatedServer(3, quorum=2, **SECURE), "quorum must be at least 3"),
        (lambda: FederatedServer(6, quorum=3, **SECURE), "quorum must be at least 4"),
        (lambda: FederatedServer(3, xgboost_port=0, **SECURE), "in the clear"),
        (lambda: FederatedServer(3, secure_aggregation="no"), "True or False"),
    ],
)
def test_settings_that_would_protect_nothing_are_refused(make, words):
    with pytest.raises(aiocomm.ConfigError, match=words):
        make()


def test_cryptography_is_imported_only_for_secure_aggregation():
    program = "import sys, aiocomm.cli, aiocomm.federated; assert 'cryptography' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
