"""Every collective gives NumPy's answer."""

import asyncio
import functools
import itertools
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from aiocomm import MismatchError
from aiocomm._kernels.reduce import REDUCTION_OPS, REDUCTION_TYPES
from tests.collectives.virtual.choices import Insisting
from tests.collectives.worlds import (
    PLACEMENTS,
    closing,
    errors,
    every_placement,
    one_loop,
    results,
    world,
)

MIB = 1 << 20


def same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return actual.shape == expected.shape and np.array_equal(actual, expected)


async def check_reductions(comms, inputs, in_place):
    size, root = len(comms), len(comms) - 1
    prefixes = list(itertools.accumulate(inputs))
    total = prefixes[-1]

    async def run(call, out_of=lambda comm, x: x):
        arrays = [x.copy() for x in inputs] if in_place else inputs
        outs = [out_of(comm, arrays[comm.rank]) if in_place else None for comm in comms]
        found = await results(map(call, comms, arrays, outs))
        for result, out in zip(found, outs, strict=True):
            assert result is None or out is None or result is out
        return found

    found = await run(lambda comm, x, out: comm.allreduce(x, out=out))
    assert all(same(result, total) for result in found)
    *others, result = await run(lambda comm, x, out: comm.reduce(x, root, out=out))
    assert same(result, total) and others == [None] * root
    found = await run(lambda comm, x, out: comm.scan(x, out=out))
    assert all(map(same, found, prefixes))
    found = await run(
        lambda comm, x, out: comm.reduce_scatter(x, out=out),
        lambda comm, x: np.array_split(x, size)[comm.rank],
    )
    assert all(map(same, found, np.array_split(total, size)))


async def check_movements(comms, inputs):
    size, root = len(comms), len(comms) // 2
    pieces = [np.array_split(x, size) for x in inputs]
    own = [pieces[rank][rank] for rank in range(size)]
    found = await results(comm.broadcast(inputs[comm.rank], root) for comm in comms)
    assert all(same(result, inputs[root]) for result in found)
    for result in await results(comm.allgather(own[comm.rank]) for comm in comms):
        assert len(result) == size and all(map(same, result, own))
    found = await results(comm.gather(own[comm.rank], root) for comm in comms)
    assert all(map(same, found.pop(root), own)) and found == [None] * (size - 1)
    found = await results(comm.scatter(pieces[comm.rank], root) for comm in comms)
    assert all(map(same, found, pieces[root]))
    found = await results(comm.alltoall(pieces[comm.rank]) for comm in comms)
    for rank, result in enumerate(found):
        assert len(result) == size and all(map(same, result, [each[rank] for each in pieces]))


async def check_movements_in_place(comms, inputs):
    size, root = len(comms), len(comms) // 2

    def own(array, rank):
        return np.array_split(array, size)[rank]

    async def run(call):
        arrays = [x.copy() for x in inputs]
        await results(map(call, comms, arrays))
        return arrays

    joined = np.concatenate([own(x, rank) for rank, x in enumerate(inputs)])
    found = await run(lambda comm, x: comm.broadcast(root=root, out=x))
    assert all(same(x, inputs[root]) for x in found)
    found = await run(lambda comm, x: comm.allgather(own(x, comm.rank), out=x))
    assert all(same(x, joined) for x in found)
    found = await run(lambda comm, x: comm.gather(own(x, comm.rank), root, out=x))
    assert same(found[root], joined)
    found = await run(
        lambda comm, x: comm.scatter(np.array_split(x, size), root, out=own(x, comm.rank))
    )
    assert all(same(own(x, rank), own(inputs[root], rank)) for rank, x in enumerate(found))

    def table(x):
        return x[: len(x) // size * size].reshape(size, len(x) // size)

    found = await run(lambda comm, x: comm.alltoall(table(x), out=table(x)))
    for rank, x in enumerate(found):
        assert same(table(x), [table(theirs)[rank] for theirs in inputs])


async def check_everything(comms, count):
    base = np.arange(count, dtype=np.int32)
    inputs = [base * (2 * comm.rank + 1) + comm.rank for comm in comms]
    await check_reductions(comms, inputs, in_place=False)
    await check_reductions(comms, inputs, in_place=True)
    await check_movements(comms, inputs)
    await check_movements_in_place(comms, inputs)
    assert await results(comm.barrier() for comm in comms) == [None] * len(comms)


@one_loop
@every_placement
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8])
@pytest.mark.sampled("1-", "2-", "3-", "4-shm", "5-mixed")
async def test_every_collective_agrees_with_numpy(size, placement):
    async with world(size, placement) as comms:
        for count in (0, 1, 7, 1021, 9001, MIB // 4, 9 * MIB // 4 + 3):
            await check_everything(comms, count)


ALGORITHMS = {
    False: [
        *("exchange", "direct", "tree", "doubling", "halving", "ring", "chain", "gathered"),
        *("wide tree", "binomial tree", "double tree", "tree allreduce", "halving allreduce"),
    ],
    True: ["exchange", "direct", "tree", "gathered", "star", "transposed", "direct allreduce"],
}


@one_loop
@pytest.mark.parametrize("reproducible", ALGORITHMS)
@pytest.mark.parametrize(("size", "placement"), [(9, "three hosts"), (8, "apart"), (5, "mixed")])
@pytest.mark.sampled("three hosts-False", "mixed-True")
async def test_every_algorithm_agrees_with_numpy_whether_or_not_it_would_be_chosen(
    size, placement, reproducible
):
    async with world(size, placement, reproducible=reproducible) as parents:
        for wanted in ALGORITHMS[reproducible]:
            planner = functools.partial(Insisting, wanted)
            with mock.patch("aiocomm.collectives.supervisor.Planner", planner):
                async with closing(await results(comm.split(0) for comm in parents)) as comms:
                    for count in (7, 9001, MIB // 3):
                        await check_everything(comms, count)


@every_placement
async def test_every_collective_works_on_both_loops_with_little_credit(placement):
    async with world(3, placement, max_unread_bytes="4KiB", segment_size=1024, spin=0) as comms:
        for count in (5, 5000, 70_001):
            await check_everything(comms, count)


UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
}


def is_refused(dtype, op):
    if dtype.kind in "biu":
        return op == "avg"
    return op in ("band", "bor", "bxor") or (dtype.kind == "c" and op in ("min", "max"))


@one_loop
@every_placement
async def test_every_op_works_on_every_dtype(placement):
    random = np.random.default_rng(1)
    async with world(4, placement) as comms:
        for name, op, count in itertools.product(REDUCTION_TYPES, REDUCTION_OPS, (9, 33_001)):
            dtype = np.dtype(name)
            # Small enough for floats to be exact, and large enough for integers to wrap.
            limit = {"b": 1, "i": 120, "u": 120}.get(dtype.kind, 3)
            inputs = random.integers(-limit, limit + 1, (4, count)).astype(dtype)
            if is_refused(dtype, op):
                with pytest.raises(TypeError, match=op):
                    comms[0].allreduce(inputs[0], op)
                continue
            expected = functools.reduce(UFUNCS[op], inputs)
            expected = (expected / 4 if op == "avg" else expected).astype(dtype)
            for result in await results(comm.allreduce(inputs[comm.rank], op) for comm in comms):
                assert result.dtype == dtype and same(result, expected), (name, op, count)


@every_placement
async def test_avg_divides_by_the_ranks_that_were_added(placement):
    async with world(4, placement) as comms:
        for count, dtype in itertools.product((4, 40_000), (np.float64, np.float16)):
            inputs = [np.full(count, 6 * rank, dtype) for rank in range(4)]
            found = await results(comm.scan(inputs[comm.rank], "avg") for comm in comms)
            assert [set(result) for result in found] == [{0}, {3}, {6}, {9}]
            found = await results(comm.reduce_scatter(inputs[comm.rank], "avg") for comm in comms)
            assert set(np.concatenate(found)) == {9}
            found = await results(comm.reduce(inputs[comm.rank], 2, "avg") for comm in comms)
            assert set(found[2]) == {9}


async def test_a_scalar_gives_a_scalar_of_its_kind(transport):
    async with world(3, transport) as comms:
        for value in (2, 0.5, 1j, np.float32(2), np.int8(100), np.array(2.0)):
            with np.errstate(over="ignore"):
                expected = value + value + value
            for result in await results(comm.allreduce(value) for comm in comms):
                assert result == expected and type(result) is type(value)
        assert await results(comm.allreduce(comm.rank == 1, "lor") for comm in comms) == [True] * 3
        assert await results(comm.scan(comm.rank + 1) for comm in comms) == [1, 3, 6]
        assert await results(comm.reduce(1.5, 1) for comm in comms) == [None, 4.5, None]


def sendable(rank):
    return [
        None,
        "é" * rank * 30_000,
        bytes([rank]) * (rank * 400_001),
        np.float16(rank),
        np.arange(rank * 6, dtype=">i2").reshape(rank, 2, 3).T,
        np.full(rank + 1, rank, ml_dtypes.bfloat16),
        np.array([(rank, b"ab")] * 20_000, [("n", "i4"), ("s", "S3")]),
        {"w": np.arange(rank * 100_000.0)[::2], 3: (rank, [True, b"x" * 20_000]), "b": np.ones(3)},
    ]


def canonical(data):
    if isinstance(data, np.ndarray | np.generic):
        return type(data), data.dtype, data.shape, data.tobytes()
    if isinstance(data, dict):
        return {key: canonical(value) for key, value in data.items()}
    return type(data)(map(canonical, data)) if isinstance(data, list | tuple) else data


@one_loop
@every_placement
async def test_any_sendable_data_of_uneven_size_arrives_intact(placement):
    kinds = [sendable(rank) for rank in range(4)]
    async with world(4, placement) as comms:
        for shift in range(len(kinds[0])):
            items = [kinds[rank][(shift + rank // 3) % len(kinds[0])] for rank in range(4)]
            expected = canonical(items)
            found = await results(comm.broadcast(items[comm.rank], 2) for comm in comms)
            assert canonical(found) == [expected[2]] * 4
            found = await results(comm.allgather(items[comm.rank]) for comm in comms)
            assert canonical(found) == [expected] * 4
            found = await results(comm.gather(items[comm.rank], 1) for comm in comms)
            assert canonical(found) == [None, expected, None, None]
            assert canonical(await results(comm.scatter(items, 3) for comm in comms)) == expected
            found = await results(comm.alltoall(items) for comm in comms)
            assert canonical(found) == [[item] * 4 for item in expected]


def unaligned(values):
    array = np.empty(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def read_only(values):
    array = values.copy()
    array.flags.writeable = False
    return array


LAYOUTS = [
    lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    lambda values: values[::-1].copy()[::-1],
    lambda values: values.T.copy().T,
    lambda values: values.astype(values.dtype.newbyteorder()),
    lambda values: values.astype(values.dtype.newbyteorder()).T.copy().T,
    unaligned,
]


@one_loop
@every_placement
@pytest.mark.parametrize("columns", [3, 26_001])
@pytest.mark.sampled("3-", "shm")
async def test_arrays_of_any_layout_work_as_input_and_out(placement, columns):
    base = np.arange(3 * columns).reshape(3, columns) * (1 + 2j)
    values = [base + rank for rank in range(3)]
    total = sum(values)
    rows = np.stack([values[rank][rank] for rank in range(3)])
    cases = [
        (lambda comm, x, out: comm.allreduce(x, out=out), [total] * 3),
        (lambda comm, x, out: comm.scan(x, out=out), list(itertools.accumulate(values))),
        (lambda comm, x, out: comm.reduce_scatter(x, out=out[comm.rank]), total),
        (lambda comm, x, out: comm.broadcast(x, 1, out=out), [values[1]] * 3),
        (lambda comm, x, out: comm.allgather(x[comm.rank], out=out), [rows] * 3),
        (lambda comm, x, out: comm.scatter(x, 2, out=out[comm.rank]), values[2]),
        (lambda comm, x, out: comm.alltoall(x, out=out), np.stack(values, axis=1)),
    ]
    async with world(3, placement) as comms:
        for (call, expected), shift in itertools.product(cases, range(len(LAYOUTS))):
            layouts = [LAYOUTS[(shift + rank) % len(LAYOUTS)] for rank in range(4)]
            inputs = [layouts[rank](values[rank]) for rank in range(3)]
            outs = [layouts[rank + 1](np.zeros_like(base)) for rank in range(3)]
            apart = [read_only(values[0]), *inputs[1:]]
            assert all(map(same, await results(map(call, comms, apart, outs)), expected))
            assert all(map(same, await results(map(call, comms, inputs, inputs)), expected))


async def test_bad_arguments_raise_at_the_call_and_spoil_nothing():
    x = np.arange(8.0)
    async with world(2) as comms:
        comm = comms[0]
        for kind, phrase, call in [
            (ValueError, "read-only", lambda: comm.allreduce(x, out=read_only(x))),
            (ValueError, "read-only", lambda: comm.allgather(x, out=read_only(x))),
            (ValueError, "overlaps", lambda: comm.allreduce(x[1:], out=x[:-1])),
            (ValueError, "overlaps", lambda: comm.reduce_scatter(x, out=x[4:])),
            (ValueError, "7 elements", lambda: comm.scan(x, out=np.empty(7))),
            (TypeError, "float32", lambda: comm.allreduce(x, out=np.empty(8, "f4"))),
            (TypeError, "array", lambda: comm.allreduce(x, out=[0] * 8)),
            (TypeError, "array", lambda: comm.broadcast(x, out=[0] * 8)),
            (ValueError, "median", lambda: comm.allreduce(x, "median")),
            (TypeError, "Cannot reduce", lambda: comm.allreduce("text")),
            (ValueError, "scalar", lambda: comm.reduce_scatter(1.0)),
            (TypeError, "cannot send", lambda: comm.allgather(object())),
            (ValueError, "each of the 2 ranks", lambda: comm.alltoall([1, 2, 3])),
            (TypeError, "items", lambda: comm.scatter({0: 1, 1: 2})),
            (TypeError, "rank", lambda: comm.broadcast(x, root="0")),
            (TypeError, "integer", lambda: comm.split("red")),
        ]:
            with pytest.raises(kind, match=phrase):
                call()
        assert await results(comm.allreduce(1) for comm in comms) == [2, 2]


@pytest.mark.parametrize(
    ("out", "phrase"), [(np.empty(5), "out has 40 bytes"), (np.empty(6, "i8"), "out holds int64")]
)
async def test_an_out_that_does_not_fit_the_data_is_a_mismatch(transport, out, phrase):
    async with world(2, transport) as comms:
        requests = [comm.allgather(np.ones(3), out=out.copy()) for comm in comms]
        await errors(requests, MismatchError, phrase)


@every_placement
async def test_many_collectives_in_flight_each_get_their_own_result(placement):
    def start(comm, number):
        x = np.full(50_000 if number % 25 == 0 else 3, number + comm.rank)
        return (comm.allreduce, comm.broadcast, comm.allgather)[number % 3](x)

    async with world(3, placement) as comms:
        requests = [[start(comm, number) for number in range(300)] for comm in comms]
        for number in reversed(range(300)):
            expected = ({3 * number + 3}, {number}, {number, number + 1, number + 2})[number % 3]
            for own in requests:
                assert set(np.unique(await own[number])) == expected


async def test_collectives_make_progress_without_being_awaited(transport):
    async with world(2, transport) as (first, second):
        x = np.ones(MIB)
        first.allreduce(x, out=x).release()
        assert same(await second.allreduce(np.ones(MIB)), np.full(MIB, 2))
        await results([first.barrier(), second.barrier()])
        assert same(x, np.full(MIB, 2))


async def test_a_large_collective_lets_other_tasks_run(transport):
    async with world(2, transport) as comms:
        requests = [comm.allreduce(np.ones(4 * MIB)) for comm in comms]
        turns = 0
        while not all(request.done() for request in requests):
            turns += 1
            await asyncio.sleep(0)
        await results(requests)
        assert turns > 4


def rough(size, count, dtype):
    """Values whose sum depends on the order of adding. A longer row starts like a shorter one."""
    values = np.random.default_rng(2).standard_normal((count, size)).T * 10
    return np.ascontiguousarray(values).astype(dtype)


@one_loop
@every_placement
async def test_all_ranks_get_the_same_bits_run_after_run(placement):
    seen = {count: set() for count in (50, 5000, 300_000)}
    for _ in range(2):
        async with world(5, placement) as comms:
            for count, bits in seen.items():
                inputs = rough(5, count, np.float32)
                found = await results(comm.allreduce(inputs[comm.rank]) for comm in comms)
                bits.update(result.tobytes() for result in found)
    assert [len(bits) for bits in seen.values()] == [1, 1, 1]


@one_loop
@every_placement
async def test_reproducible_adds_in_rank_order_at_every_size(placement):
    async with world(5, placement, reproducible=True) as comms:
        for count, dtype in itertools.product((5, 1000, 5000, 700_001), ("f4", "c16")):
            inputs = rough(5, count, dtype)
            prefixes = list(itertools.accumulate(inputs))
            found = await results(comm.allreduce(inputs[comm.rank]) for comm in comms)
            assert all(same(result, prefixes[-1]) for result in found)
            found = await results(comm.reduce(inputs[comm.rank], 3) for comm in comms)
            assert same(found[3], prefixes[-1])
            found = await results(comm.reduce_scatter(inputs[comm.rank]) for comm in comms)
            assert same(np.concatenate(found), prefixes[-1])
            found = await results(comm.scan(inputs[comm.rank]) for comm in comms)
            assert all(map(same, found, prefixes))


@one_loop
async def test_reproducible_bits_depend_on_neither_size_nor_placement():
    seen = set()
    for placement in PLACEMENTS:
        async with world(3, placement, reproducible=True) as comms:
            for count, op, name in itertools.product(
                (7, 3000, 90_001), ("sum", "prod", "avg"), ("allreduce", "scan")
            ):
                inputs = rough(3, count, "c8") * np.complex64(0.3 + 0.7j)
                found = await results(getattr(c, name)(inputs[c.rank], op) for c in comms)
                seen.add((op, found[-1][:7].tobytes()))
    assert len(seen) == 3


@every_placement
async def test_nan_reaches_every_ranks_min_and_max(placement):
    async with world(3, placement) as comms:
        for count, op in itertools.product((4, 50_000), ("min", "max")):
            inputs = np.ones((3, count), np.float32)
            inputs[range(3), range(3)] = np.nan
            for result in await results(comm.allreduce(inputs[comm.rank], op) for comm in comms):
                assert np.flatnonzero(np.isnan(result)).tolist() == [0, 1, 2]


@one_loop
@every_placement
async def test_half_types_accumulate_in_float32_and_round_once(placement):
    async with world(5, placement) as comms:
        for count, dtype in itertools.product((5, 9000, 600_000), (np.float16, ml_dtypes.bfloat16)):
            inputs = rough(5, count, dtype)
            prefixes = [each.astype(dtype) for each in itertools.accumulate(inputs.astype("f4"))]
            found = await results(comm.allreduce(inputs[comm.rank]) for comm in comms)
            assert all(result.tobytes() == prefixes[-1].tobytes() for result in found)
            found = await results(comm.reduce_scatter(inputs[comm.rank]) for comm in comms)
            assert np.concatenate(found).tobytes() == prefixes[-1].tobytes()
            found = await results(comm.scan(inputs[comm.rank]) for comm in comms)
            assert np.stack(found).tobytes() == np.stack(prefixes).tobytes()


@one_loop
@pytest.mark.exhaustive
async def test_collectives_above_2_and_4_gib_are_intact():
    # The inputs repeat one row, of a length that no power of two divides, and take no memory.
    row = np.random.default_rng(3).integers(0, 256, 1_000_003, np.uint8)
    out = np.zeros((4300, len(row)), np.uint8)
    x = np.broadcast_to(row, out.shape)
    async with world(2) as (first, second):
        await results([first.reduce(x, out=out), second.reduce(x)])
        assert all(map(np.array_equal, out, itertools.repeat(row + row)))
        await results([first.broadcast(root=1, out=out[:2150]), second.broadcast(x[:2150], 1)])
        assert all(map(np.array_equal, out[:2150], x))
