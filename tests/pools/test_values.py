"""Values pass to a pool's process and back as they do through pickle."""

import collections
import dataclasses
import enum
import errno
import fractions
import functools
import os
import threading

import numpy as np
import pytest

import aiocomm
from tests.pools.helpers import same

pytestmark = pytest.mark.asyncio(loop_factories=["uvloop"])

ARRAYS = [
    np.arange(6.0).reshape(2, 3),
    np.zeros((0, 3)),
    np.array(5),
    np.arange(60_000).reshape(200, 300).T,
    np.arange(60_000)[::3],
    np.frombuffer(bytes(range(256)) * 400, np.uint8),
    np.frombuffer(bytes(range(200)) * 400, np.uint8).reshape(200, 400).T,
    np.frombuffer(bytes(16), ">i4"),
    np.arange(10_000).astype("datetime64[s]"),
    np.zeros(10_000, [("a", "i2"), ("b", "f8")]),
    np.zeros(3, np.dtype("f4", metadata={"unit": "m"})),
    np.array([{}, None]),
    np.ma.array([1, 2], mask=[0, 1]),
]


async def test_arrays_keep_their_dtype_order_and_class_and_arrive_writable():
    async with aiocomm.Pool(1) as pool:
        for array in ARRAYS:
            for copy in await pool.call(same, array), (await pool.call(same, [array]))[0]:
                assert type(copy) is type(array) and copy.dtype == array.dtype
                # NumPy 2.0 unpickles a datetime's missing metadata as empty.
                assert (copy.dtype.metadata or None) == array.dtype.metadata
                assert copy.shape == array.shape
                assert copy.tolist() == array.tolist() and copy.flags.writeable
                assert copy.flags.f_contiguous or not array.flags.f_contiguous


async def test_tensors_arrive_as_they_were():
    torch = pytest.importorskip("torch")
    large = torch.arange(60_000.0).reshape(200, 300)
    tensors = [large, large.T, large[5], large.bfloat16(), torch.tensor(True), torch.ones(0, 2)]
    tensors += [torch.ones(2, requires_grad=True), torch.nn.Parameter(large), large.to_sparse()]
    tensors += [torch.tensor([1j]).conj()]
    async with aiocomm.Pool(1) as pool:
        for tensor in tensors:
            copy = await pool.call(same, tensor)
            assert (type(copy), copy.requires_grad) == (type(tensor), tensor.requires_grad)
            torch.testing.assert_close(copy, tensor, rtol=0, atol=0, check_stride=True)
        call = pool.call(torch.sum, large)
        large.resize_(1_000_000).zero_()
        assert await call > 0


async def test_types_shared_references_and_cycles_are_kept():
    @dataclasses.dataclass
    class Node:
        links: list

    class Colour(enum.Enum):
        RED = 1

    Pair = collections.namedtuple("Pair", "left right")
    node, large = Node([]), np.zeros(100_000)
    node.links += node, Pair(large, large)
    values = [Colour.RED, collections.OrderedDict(a=1), bytearray(1), fractions.Fraction(1, 3)]
    values += ["\ud800", 2**200, np.float32(1), range(3), bytes(50_000), b"", Node, type(None)]
    methods = dict(vars(Node))
    async with aiocomm.Pool(1) as pool:
        for value in values:
            copy = await pool.call(same, value)
            assert copy == value and type(copy) is type(value)
        copy = await pool.call(same, node)
        assert type(copy) is Node and copy.links[0] is copy
        assert type(copy.links[1]) is Pair and copy.links[1].left is copy.links[1].right
        assert await pool.call(lambda: dataclasses.fields(Node)[0].default is dataclasses.MISSING)
        assert await pool.call(lambda a, b: a is b, large, large)
        assert await pool.call(lambda a, b: a is b, node, b=node)
        assert (await pool.call(lambda: lambda x: x + 1))(1) == 2
    assert all(vars(Node)[name] is method for name, method in methods.items())


async def test_a_registered_class_is_pickled_like_any_other():
    class Image:
        hidden = 1

    aiocomm.register_type(Image, lambda image: 0, lambda _: Image(), name=f"image{os.urandom(4)}")
    image = Image()
    image.hidden = 2
    async with aiocomm.Pool(1) as pool:
        assert (await pool.call(same, image)).hidden == 2


async def test_a_shared_array_goes_by_reference():
    shared = aiocomm.zeros(1000)
    async with aiocomm.Pool(1) as pool:
        await pool.call(lambda parts: parts["a"].fill(3), {"a": aiocomm.by_reference(shared)})
        assert (await pool.call(lambda: aiocomm.by_reference(aiocomm.zeros(4)))).tolist() == [0] * 4
    assert (shared == 3).all()


async def test_a_closure_has_the_values_of_its_call():
    def scaled(number, *, offset=[0]):  # noqa: B006
        return number * factor + offset[0]

    async with aiocomm.Pool(1) as pool:
        for factor in 2, 3:
            scaled.__kwdefaults__["offset"][0] = factor
            assert await pool.call(scaled, 10) == 11 * factor
            assert await pool.call(functools.partial(scaled, 10)) == 11 * factor
            assert await pool.call(lambda number=factor: number) == factor


async def test_a_program_may_make_classes_without_end(monkeypatch):
    monkeypatch.setattr("aiocomm.pools.member._MOST_KNOWN", 8)
    monkeypatch.setattr("aiocomm.pools.values.catalog._MOST_CACHED", 8)
    kept = collections.namedtuple("Kept", "value")
    async with aiocomm.Pool(1) as pool:
        for number in range(50):
            made = collections.namedtuple("Made", "value")
            copy = await pool.call(same, made(kept(number)))
            assert (type(copy), type(copy.value), copy) == (made, kept, ((number,),))


class NeedsTwo(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Prefixes(Exception):
    def __init__(self, text):
        super().__init__(f"bad {text}")


class HoldsLock(Exception):
    def __init__(self):
        self.lock, self.code = threading.Lock(), 5


class DiskFull(OSError):
    def __init__(self, *, path):
        super().__init__(errno.ENOSPC, f"{path} is full")


@pytest.mark.parametrize(
    "make",
    [
        lambda: NeedsTwo(404, "gone"),
        lambda: Prefixes("input"),
        HoldsLock,
        lambda: DiskFull(path="a"),
        lambda: FileNotFoundError(errno.ENOENT, "missing", "a.txt"),
        lambda: ExceptionGroup("both", [KeyError(1), ValueError(2)]),
    ],
)
async def test_an_exception_arrives_whole_whatever_its_constructor(make):
    def raise_it():
        raise make()

    async with aiocomm.Pool(1) as pool:
        with pytest.raises(type(expected := make())) as caught:
            await pool.call(raise_it)
    assert str(caught.value) == str(expected)
    for name in "code", "errno":
        assert getattr(caught.value, name, None) == getattr(expected, name, None)
