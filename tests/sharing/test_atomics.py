import asyncio
import contextlib
import operator

import numpy as np
import pytest

import aiocomm
from aiocomm import AccessError, WouldBlockError
from aiocomm.testing import endpoint_pair
from tests.support import peer_process, until

DTYPES = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
BITWISE = {
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "mswap": lambda target, operand, mask: operand & mask | target & ~mask,
}


def swap_if(holds):
    return lambda target, operand, compare: np.where(holds(compare, target), operand, target)


MODELS = BITWISE | {
    "sum": np.add,
    "diff": np.subtract,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "land": np.logical_and,
    "lor": np.logical_or,
    "lxor": np.logical_xor,
    "read": lambda target, operand: target,
    "write": lambda target, operand: operand,
    "cswap": swap_if(operator.eq),
    **{f"cswap_{name}": swap_if(getattr(operator, name)) for name in "ne lt le gt ge".split()},  # noqa: SIM905
}


def awkward_values(dtype):
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return np.array([0, 1, 2, 77, limits.min, limits.max, limits.max - 1], dtype)
    limits = np.finfo(dtype)
    return np.array(
        [0, -0.0, 0.1, -3, np.inf, np.nan, limits.max, limits.smallest_subnormal], dtype
    )


async def test_every_op_and_dtype_agrees_with_numpy(ends, zeros):
    ep, owner = ends
    for dtype in map(np.dtype, DTYPES):
        target, operand, compare = np.meshgrid(*[awkward_values(dtype)] * 3)
        memory = zeros(target.shape, dtype)
        key = owner.expose(memory).key
        for op, model in MODELS.items():
            if dtype.kind == "f" and op in BITWISE:
                continue
            extra = [compare] if "swap" in op else []
            memory[...] = target
            old = await ep.atomic(key, op, operand, 0, *extra)
            with np.errstate(all="ignore"):
                expected = model(target, operand, *extra).astype(dtype)
            assert np.array_equal(memory, expected, equal_nan=True), (op, dtype)
            assert (old.dtype, old.shape, old.tobytes()) == (dtype, target.shape, target.tobytes())


async def test_float16_rounds_as_numpy_does(ends, zeros):
    ep, owner = ends
    every = np.arange(1 << 16, dtype="u2").view("f2")
    memory = zeros(every.size, "f2")
    key = owner.expose(memory).key
    for seed, op in enumerate(["sum", "diff", "prod"] * 2):
        memory[:], operand = every, np.random.default_rng(seed).permutation(every)
        await ep.atomic(key, op, operand)
        with np.errstate(all="ignore"):
            assert np.array_equal(memory, MODELS[op](every, operand), equal_nan=True)


async def test_the_old_value_has_the_form_of_the_operand(ends, zeros):
    ep, owner = ends
    memory = zeros(2, "i8")
    key = owner.expose(memory).key
    for operand in 0, 0.0, np.int16(0), np.array(0), np.zeros((2, 0), "f4"):
        old = await ep.atomic(key, "sum", operand)
        assert (type(old), np.shape(old)) == (type(operand), np.shape(operand))
    await ep.atomic(key, "cswap", np.array([1, 9, 2], ">i8")[::2], compare=0)
    assert memory.tolist() == [1, 2]


async def test_bad_arguments_raise_at_the_call(pair):
    for error, op, operand, compare in [
        (ValueError, "add", 1, None),
        (ValueError, "cswap", 1, None),
        (ValueError, "sum", 1, 1),
        (ValueError, "cswap", np.ones(2), np.ones(3)),
        (TypeError, "cswap", np.int32(1), np.int64(1)),
        (TypeError, "cswap", 1, 1.5),
        (TypeError, "band", 1.0, None),
        (TypeError, "sum", 1j, None),
        (TypeError, "sum", 1 << 64, None),
    ]:
        with pytest.raises(error):
            pair.client.atomic(b"key", op, operand, compare=compare)


async def test_both_routes_are_atomic_with_each_other():
    body = """
        import numpy as np
        async with aiocomm.Worker(shared_memory=DIRECT) as worker:
            ep = await worker.connect(ADDRESS)
            assert ep.get_option("emulated_atomics") != DIRECT
            await ep.send("ready")
            await ep.recv()
            count = 0
            while count < 200 or (DIRECT and not await ep.atomic(KEY, "read", 0, 16)):
                await ep.atomic(KEY, "sum", 1)
                ep.atomic_nowait(KEY, "sum", 1.0, 8)
                count += 1
            await ep.flush()
            await ep.send(count)
    """
    async with aiocomm.Worker() as owner, contextlib.AsyncExitStack() as stack:
        words = aiocomm.zeros(3, "i8")
        known = {"ADDRESS": str(await owner.listen()), "KEY": owner.expose(words).key}
        for direct in True, True, False:
            await stack.enter_async_context(peer_process(body, DIRECT=direct, **known))
        peers = [(await owner.recv_message()).source for _ in range(3)]
        await asyncio.gather(*(peer.send("go") for peer in peers))
        total = await owner.recv()  # the emulated one: the others go on until they are told
        words[2] = 1
        total += await owner.recv() + await owner.recv()
        assert words[0] == words.view("f8")[1] == total


async def test_before_the_handshake_only_a_delivered_nowait_would_block(route, zeros):
    async with aiocomm.Worker() as owner, aiocomm.Worker(shared_memory=route != "tcp") as worker:
        key = owner.expose(zeros(1, "i8")).key
        ep, operand = worker.endpoint(await owner.listen()), np.array([10])
        with pytest.raises(WouldBlockError, match="handshake"):
            ep.atomic_nowait(key, "sum", 100, complete="delivered")
        with contextlib.closing(ep.flush()) as flush:
            assert flush.done(), "it left an operation behind"
        ep.atomic_nowait(key, "sum", operand)
        operand[0] = 0
        assert await ep.atomic(key, "sum", 1) == 10


async def test_nowait_would_block_rather_than_queue_without_bound(pair):
    key = pair.server.worker.expose(memory := np.zeros(1, "i8")).key
    for _ in range(1024):
        pair.client.atomic_nowait(key, "sum", 1)
    with pytest.raises(WouldBlockError, match="flush"):
        pair.client.atomic_nowait(key, "sum", 1)
    await pair.client.close()
    assert memory[0] == 1024


async def test_the_next_flush_raises_the_error_of_a_nowait(ends, zeros, caplog):
    ep, owner = ends
    ep.atomic_nowait(owner.expose(zeros(1)).key, "sum", 1, 8)
    with pytest.raises(AccessError, match="outside"):
        await ep.flush()
    await ep.flush()
    await ep.close()
    assert not caplog.records


@pytest.mark.parametrize("ending", ["close", "discard"])
async def test_a_nowait_error_that_no_flush_collects_is_logged_once(transport, ending, caplog):
    async with endpoint_pair(transport) as (client, _):
        for _ in range(3):
            client.atomic_nowait(b"wrong", "sum", 1)
        await getattr(client, ending)()
        await until(lambda: caplog.records)
    [record] = caplog.records
    assert "atomic_nowait" in record.getMessage()
