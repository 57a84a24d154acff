import array
import collections
import ctypes
import enum
import itertools
import math
import mmap
import types

import ml_dtypes
import numpy as np
import pytest

import aiocomm
from aiocomm.testing import endpoint_pair
from tests.engine.helpers import KiB, assert_same, pattern

PLAIN = [*"?bBhHiIlLqQefdgFDG", "S5", "U3", "V7", "M8[25s]", "m8[ns]"]
RECORDS = [
    np.dtype("u1,>i4,<f8"),
    np.dtype("u1,i8", align=True),
    np.dtype([(("a title", "a"), "i2", (2, 3)), ("né\udc80", [("b", "S2"), ("c", "?")])]),
    np.dtype({"names": ["x"], "formats": ["i4"], "offsets": [3], "itemsize": 11}),
]
ML_DTYPES = [
    np.dtype(kind)
    for kind in vars(ml_dtypes).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
]
SWAPPED = [np.dtype(kind).newbyteorder() for kind in [*PLAIN, ml_dtypes.bfloat16]]
DTYPES = [*map(np.dtype, PLAIN), *SWAPPED, *RECORDS, *ML_DTYPES]


class Tensor:
    """Speaks DLPack and nothing else."""

    def __init__(self, values, device=1):
        self.values, self.device = values, device

    def __dlpack__(self, **keywords):
        return self.values.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.device, 0


async def echo(pair, data):
    receive = pair.server.recv()
    await pair.client.send(data)
    return await receive


def sample(dtype, shape):
    values = np.arange(math.prod(shape)).reshape(shape)
    if dtype.kind == "V" and dtype.type is np.void and not dtype.names:
        return pattern(values.size * dtype.itemsize).view(dtype).reshape(shape)
    return values.astype(dtype)


def unaligned(values):
    copy = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), 1)
    copy[...] = values
    return copy


def layouts(values):
    read_only = values.copy()
    read_only.flags.writeable = False
    return [
        values,
        values.T,
        values[::-1, 1:, ::2],
        values[1, :, 2],
        values[1, 2, 3, ...],
        values[:, :0],
        values.ravel()[:0],
        np.broadcast_to(values[0, 0], (3, 4)),
        unaligned(values),
        read_only,
    ]


async def test_arrays_of_every_dtype_and_layout_arrive_intact_writable_and_aligned(pair):
    for dtype in DTYPES:
        arrays = layouts(sample(dtype, (2, 3, 4)))
        alone = [await echo(pair, sent) for sent in arrays]
        for received in alone, await echo(pair, arrays):
            assert_same(received, arrays)
            assert all(part.flags.writeable and part.flags.aligned for part in received)


async def test_recv_into_takes_every_dtype_into_every_layout(pair):
    for dtype in DTYPES:
        for buffer in layouts(np.zeros((2, 3, 4), dtype)):
            if buffer.flags.writeable:
                sent = sample(dtype, buffer.shape)
                await pair.client.send(sent)
                assert (await pair.server.recv_into(buffer)).nbytes == sent.nbytes
                assert_same(buffer, sent)


async def test_recv_into_converts_byte_order(pair):
    for swapped in SWAPPED:
        native = swapped.newbyteorder()
        for source, target in itertools.permutations([native, swapped]):
            for count in 6, 4:
                sent, buffer = sample(source, (count,)), np.zeros((2, 3), target).T
                await pair.client.send(sent)
                await pair.server.recv_into(buffer)
                assert np.array_equal(buffer.flat[:count].astype(native), sent.astype(native))


async def test_dtypes_of_one_size_are_told_apart(pair):
    kinds = [*ML_DTYPES, np.dtype("V1"), np.dtype("V2"), np.dtype("i1"), np.dtype("f2")]
    for sent in kinds:
        await pair.client.send(np.zeros(1, sent))
        for other in kinds:
            if other is not sent:
                with pytest.raises(aiocomm.MismatchError):
                    await pair.server.recv_into(np.zeros(4, other))
        await pair.server.recv_into(np.zeros(1, sent))


async def test_numpy_scalars_arrive_as_scalars(pair):
    scalars = [sample(dtype, (3,))[2] for dtype in DTYPES] + [
        np.str_(""),
        np.datetime64("NaT", "s"),
    ]
    for received in [await echo(pair, sent) for sent in scalars], await echo(pair, scalars):
        assert repr(received) == repr(scalars)
        assert [scalar.dtype for scalar in received] == [scalar.dtype for scalar in scalars]


async def test_arrays_with_no_bytes_or_many_dimensions_keep_their_shape(pair):
    for sent in np.zeros((3, 2), "V0"), np.zeros(3, []), np.ones((1,) * 63 + (2,)):
        for received in await echo(pair, sent), (await echo(pair, [sent]))[0]:
            assert (received.shape, received.dtype) == (sent.shape, sent.dtype)


async def test_bytes_likes_arrive_as_bytes(pair):
    for size in 0, 8, 40 * KiB, 400 * KiB:
        data = pattern(size).tobytes()
        for sent, expected in [
            (data, data),
            (bytearray(data), data),
            (memoryview(data)[::-2], data[::-2]),
            (memoryview(np.frombuffer(data, "f4")), data),
            (array.array("H", data), data),
            ((ctypes.c_char * size).from_buffer_copy(data), data),
        ]:
            assert_same(await echo(pair, sent), expected)
            assert_same(await echo(pair, [sent, 1, sent]), [expected, 1, expected])


async def test_recv_into_fills_any_writable_bytes_like(pair):
    with mmap.mmap(-1, 8) as mapping:
        strided = memoryview(bytearray(16))[::2]
        for buffer in bytearray(8), array.array("d", [0]), (ctypes.c_int * 2)(), strided, mapping:
            await pair.client.send(b"12345678")
            await pair.server.recv_into(buffer)
            assert bytes(buffer) == b"12345678"


async def test_plain_values_and_structures_arrive_as_they_were(pair):
    values = [None, True, 0, -(2**63), 2**64 - 1, -0.0, math.nan, math.inf, "", "é\udcff😀", b""]
    structures = [
        [],
        (),
        {},
        ((), [()], ([],)),
        {None: 1, 2: 2, 2.5: 3, b"k": 4, (1, ("a", None)): 5, np.int16(7): 6, bytes(20_000): 7},
        {"weights": [np.eye(3), (np.zeros(0), np.float32(2))], "blob": bytes(100_000), "": ""},
        [pattern(size, size) for size in range(300)],
        ["long text " * 300_000, pattern(300_000)[::-1], np.zeros(0)],
    ]
    for sent in *values, *structures, values, structures:
        assert_same(await echo(pair, sent), sent)


async def test_subclasses_and_mappings_arrive_as_their_plain_kind(pair, tmp_path):
    mapped = np.memmap(tmp_path / "file", "f4", "w+", shape=3)
    for sent, expected in [
        (collections.OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        (types.MappingProxyType({1: 2}), {1: 2}),
        (collections.namedtuple("Point", "x y")(1, 2), (1, 2)),
        (enum.IntEnum("Number", "ONE").ONE, 1),
        (enum.StrEnum("Word", "YES").YES, "yes"),
        (mapped, np.zeros(3, "f4")),
    ]:
        assert_same(await echo(pair, sent), expected)


async def test_what_cannot_arrive_intact_raises_type_error_at_the_send(pair):
    class Holder(ctypes.Structure):
        _fields_ = (("count", ctypes.c_int), ("thing", ctypes.py_object))

    class Repeating(collections.UserDict):
        def items(self):
            return [("key", 1), ("key", 2)]

    for data in [
        object(),
        range(3),
        np.array([None]),
        np.zeros(2, "i4,O"),
        memoryview(np.array([None])),
        memoryview(np.zeros(2, "i8,O")),
        Holder(),
        {range(1): 1},
        {(1, frozenset([range(1)])): 1},
        Repeating(),
    ]:
        for wrapped in data, {"nested": [data]}:
            with pytest.raises(TypeError):
                pair.client.send(wrapped)
    assert await echo(pair, memoryview(np.zeros(1, [("Offset", "u1")]))) == b"\0"


async def test_nesting_past_the_limit_is_refused_by_name(pair):
    deep, cyclic, dtype = 0, [], np.dtype("u1")
    for level in range(256):
        deep = ([deep], (deep,), {level: deep})[level % 3]
    cyclic.append(cyclic)
    for _ in range(33):
        dtype = np.dtype([("inner", dtype)])
    for data, limit in ([deep], 256), (cyclic, 256), (np.zeros(1, dtype), 32):
        with pytest.raises(aiocomm.LimitError, match=f"more than {limit} deep"):
            pair.client.send(data)
    assert await echo(pair, deep) == deep


async def test_dlpack_tensors_are_sent_and_filled_in_place(pair):
    torch = pytest.importorskip("torch")
    values = np.arange(12.0).reshape(3, 4).T
    assert_same(await echo(pair, Tensor(values)), values)
    assert_same(await echo(pair, {"tensor": Tensor(values)}), {"tensor": values})
    buffer = np.zeros((4, 3))
    await pair.client.send(values)
    # NumPy 2.0 exports only the older DLPack, which cannot say that a tensor may be written.
    await pair.server.recv_into(Tensor(torch.from_numpy(buffer)))
    assert_same(buffer, values)
    with pytest.raises(aiocomm.NotSupportedError, match="device memory"):
        pair.client.send(Tensor(values, device=2))


async def test_a_message_whose_dtype_is_not_installed_stays_queued(pair, monkeypatch):
    sent = np.ones(3, ml_dtypes.bfloat16)
    await pair.client.send(sent)
    with monkeypatch.context() as patch:
        patch.delattr(ml_dtypes, "bfloat16")
        with pytest.raises(aiocomm.NotSupportedError, match="ml_dtypes"):
            await pair.server.recv()
    assert_same(await pair.server.recv(), sent)


async def test_results_that_are_still_held_never_share_recycled_memory(pair):
    held = []
    for seed in range(20):
        received = await echo(pair, pattern(300_000, seed))
        if seed % 2:
            held.append((seed, received[::1]))
    for seed, view in held:
        assert_same(view, pattern(300_000, seed))


def random_view(random, shape, dtype):
    """A view of that shape, with random steps, margins and order of axes, and what it views."""
    order = random.permutation(len(shape))
    steps = random.choice([1, 1, 1, -1, 2, -3], len(shape))
    sides = [
        shape[axis] * abs(step) + random.integers(2)
        for axis, step in zip(order, steps, strict=True)
    ]
    base = np.zeros(sides, dtype)
    if random.integers(2):
        base = unaligned(base)
    view = base[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*(slice(shape[axis]) for axis in order), ...)]
    return view.transpose(np.argsort(order)), base


async def test_any_strided_array_fills_any_strided_buffer_in_c_order(transport):
    random = np.random.default_rng(7)
    async with endpoint_pair(transport, segment_size=1031) as pair:
        for case in range(300):
            dtype = np.dtype(random.choice(["u1", "i2", "V3", "u4", "i8", "V16", "V40"]))
            shape = random.integers(1, 10, random.integers(5))
            source, _ = random_view(random, shape, dtype)
            source[...] = pattern(source.nbytes, case).view(dtype).reshape(shape)
            buffer, base = random_view(random, random.permutation(shape) + case % 2, dtype)
            # The receive comes first, or last, or is given back after the bytes have landed.
            early = pair.server.recv_into(buffer) if case % 3 else None
            await pair.client.send(source, complete="delivered")
            if case % 3 == 2:
                early.cancel()
                base[...] = np.zeros((), dtype)
            await (early if case % 3 == 1 else pair.server.recv_into(buffer))
            assert buffer.tobytes() == source.tobytes().ljust(buffer.nbytes, b"\0")
            assert np.count_nonzero(np.frombuffer(base.tobytes(), "u1")) == source.nbytes
