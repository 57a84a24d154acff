"""The engine writes and reads msgpack itself. The msgpack package says what is right."""

import contextlib
import enum
import random
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest

import aiocomm
from aiocomm.testing import ScriptedLink, ScriptedTransport, endpoint_pair
from tests.engine.helpers import MiB, assert_same
from tests.engine.test_bad_frames import STRUCTURE, deliver, message

HEADER_SIZE = 24
TUPLE_MARK = msgpack.ExtType(0, b"")
EDGE_INTS = [
    number
    for bits in (0, 5, 7, 8, 15, 16, 31, 32, 63, 64)
    for edge in (2**bits, -(2**bits))
    for number in (edge - 1, edge, edge + 1)
    if -(2**63) <= number < 2**64
]
EDGE_SIZES = [0, 1, 14, 15, 16, 31, 32, 255, 256, 65534, 65535, 65536]


@pytest.fixture
async def wire():
    async with endpoint_pair(ScriptedTransport(), segment_size=MiB) as pair:
        yield pair


async def sent_parts(wire, data):
    """The metadata and the body that carry `data`, which must also arrive intact."""
    frames = ScriptedLink.of(wire.client).frames
    frames.clear()
    await wire.client.send(data)
    [frame] = [frame for frame in frames if frame[0] == 1]
    assert_same(await wire.server.recv(), data)
    end = HEADER_SIZE + struct.unpack_from("<I", frame, 12)[0]
    return frame[HEADER_SIZE:end], frame[end:]


async def read(wire, meta):
    deliver(wire.server, message(STRUCTURE, meta))
    return await wire.server.recv()


def with_tuples_marked(data):
    if isinstance(data, tuple):
        return (TUPLE_MARK, *map(with_tuples_marked, data))
    if isinstance(data, list):
        return list(map(with_tuples_marked, data))
    if isinstance(data, dict):
        return {with_tuples_marked(key): with_tuples_marked(item) for key, item in data.items()}
    return data


def packed(data, **options):
    return msgpack.packb(with_tuples_marked(data), unicode_errors="surrogatepass", **options)


def unpacked(meta):
    def mark(code, fields):
        return TUPLE_MARK if (code, fields) == (0, b"") else msgpack.ExtType(code, fields)

    return msgpack.unpackb(
        meta,
        ext_hook=mark,
        list_hook=lambda items: tuple(items[1:]) if items and items[0] is TUPLE_MARK else items,
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )


def random_scalar(draw):
    size = draw.choice([0, 1, 2, 3, 8, 31, 32, 40])
    return draw.choice(
        [
            draw.choice([None, False, True]),
            draw.choice(EDGE_INTS),
            draw.getrandbits(draw.randrange(1, 64)) * draw.choice([1, -1]),
            struct.unpack("d", draw.randbytes(8))[0],
            "".join(draw.choices("ab", k=size)),
            "".join(draw.choices("a\0é€😀\udc80\ud800", k=size)),
            draw.randbytes(size),
        ]
    )


def random_key(draw):
    if draw.random() < 0.1:
        return tuple(random_key(draw) for _ in range(draw.randrange(3)))
    return random_scalar(draw)


def random_data(draw, depth=3):
    if depth == 0 or draw.random() < 0.3:
        return random_scalar(draw)
    items = [random_data(draw, depth - 1) for _ in range(draw.choice([0, 1, 1, 2, 2, 3, 15, 16]))]
    kind = draw.choice([list, tuple, dict])
    return {random_key(draw): item for item in items} if kind is dict else kind(items)


async def test_random_structures_are_written_as_msgpack_writes_them(wire):
    draw = random.Random(1)
    for _ in range(300):
        data = [random_data(draw)]
        assert await sent_parts(wire, data) == (packed(data), b"")


async def test_each_size_and_number_takes_its_shortest_form(wire):
    for data in EDGE_INTS, *([bytes(size)] for size in (0, 255, 256, 16383)):
        assert await sent_parts(wire, data) == (packed(data), b"")
    for size in EDGE_SIZES:
        for data in "a" * size, [0] * size, (0,) * size, dict.fromkeys(range(size)):
            assert await sent_parts(wire, data) == (packed(data), b"")


async def test_extensions_of_every_size_are_written_as_msgpack_writes_them(wire):
    arrays = [np.zeros((1,) * dimensions, kind) for dimensions in range(20) for kind in "?dD"]
    arrays += [np.zeros(1, [("a" * size, "u1")]) for size in (*range(225, 245), 70_000)]
    for array in arrays:
        name = array.dtype.names and array.dtype.names[0]
        description = ["fields", [[name, "|u1", 0, None]], 1, False] if name else array.dtype.str
        extension = msgpack.ExtType(1, msgpack.packb([description, array.shape, 0]))
        assert await sent_parts(wire, [array]) == (msgpack.packb([extension]), array.tobytes())


async def test_forms_that_only_other_writers_use_are_read(wire):
    for meta in [
        packed([1.5, -0.1, float("inf")], use_single_float=True),
        *(bytes([0xCC + step]) + (1).to_bytes(1 << step) for step in range(4)),
        *(bytes([0xD0 + step]) + (1).to_bytes(1 << step) for step in range(4)),
        *(bytes([0xD0 + step]) + b"\xff" * (1 << step) for step in range(4)),
        *(bytes([0xC4 + step]) + (1).to_bytes(1 << step) + b"a" for step in range(3)),
        *(b"\x81" + bytes([0xD9 + step]) + (1).to_bytes(1 << step) + b"a\0" for step in range(3)),
        b"\xdd\0\0\0\1\xdf\0\0\0\1\1\2",
    ]:
        assert_same(await read(wire, meta), unpacked(meta))


async def test_damaged_metadata_is_read_as_msgpack_reads_it_or_refused(wire):
    draw = random.Random(2)
    for _ in range(3000):
        meta = bytearray(packed(random_data(draw, 2)))
        for _ in range(draw.randrange(3)):
            start = draw.randrange(len(meta) + 1)
            meta[start : start + draw.randrange(2)] = draw.randbytes(draw.randrange(2))
        try:
            expected = unpacked(meta)
        except (ValueError, TypeError):
            is_valid = False
        else:
            is_valid = not any(name in repr(expected) for name in ("ExtType", "Timestamp"))
        with contextlib.nullcontext() if is_valid else pytest.raises(aiocomm.ProtocolError):
            received = await read(wire, bytes(meta))
            assert_same(received, expected)


async def test_metadata_that_ends_early_anywhere_is_refused(wire):
    meta, body = await sent_parts(wire, {"key": (1.5, 2**40, "é" * 20, b"b", np.zeros(0))})
    for size in range(len(meta)):
        deliver(wire.server, message(STRUCTURE, meta[:size], body))
        with pytest.raises(aiocomm.ProtocolError, match="unreadable data"):
            await wire.server.recv()


async def test_claimed_sizes_allocate_no_more_than_a_multiple_of_the_message(wire):
    padding = bytes(100_000)
    claims = [bytes([code]) + b"\xff" * 4 for code in (0xC6, 0xC9, 0xDB, 0xDD, 0xDF)]
    claims.append((b"\xdd" + len(padding).to_bytes(4)) * 250)
    tracemalloc.start()
    try:
        for claim in claims:
            with pytest.raises(aiocomm.ProtocolError, match="cut short"):
                await read(wire, claim + padding)
        assert tracemalloc.get_traced_memory()[1] < 30 * len(padding)
    finally:
        tracemalloc.stop()


async def test_nesting_that_no_sender_allows_is_refused(wire):
    inner = msgpack.packb(msgpack.ExtType(3, msgpack.packb([0, 0])))
    for meta, reason in [
        (b"\x91" * 257 + b"\0", "nested"),
        (b"\x81\0" * 257 + b"\0", "nested"),
        (msgpack.packb(msgpack.ExtType(1, b"\x91" * 5000)), "nested"),
        (msgpack.packb(msgpack.ExtType(3, inner)), "inside another"),
    ]:
        with pytest.raises(aiocomm.ProtocolError, match=reason):
            await read(wire, meta)


async def test_keys_that_are_alike_are_never_confused(wire):
    keys = [f"{first}{number}" for number in range(3000) for first in ("", "k", "é", "Ã©")]
    for _ in range(2):
        data = {key: place for place, key in enumerate(keys)}
        assert await sent_parts(wire, data) == (packed(data), b"")


async def test_keys_that_would_arrive_equal_are_refused(wire):
    class Unique(str):
        __hash__ = object.__hash__

    with pytest.raises(TypeError, match="repeats a key"):
        wire.client.send({"key": 1, Unique("key"): 2})
    await wire.client.send({enum.IntEnum("Number", "ONE").ONE: 1, (Unique("a"), True): 2})
    assert_same(await wire.server.recv(), {1: 1, ("a", True): 2})


async def test_a_container_that_changes_while_it_is_sent_raises_and_sends_nothing(wire):
    class Meddler(dict):
        def items(self):
            self.meddle()
            return []

    for change in list.clear, lambda items: items.append(1), dict.clear:
        meddler = Meddler()
        data = {0: meddler, 1: 1} if change is dict.clear else [meddler, 1]
        meddler.meddle = lambda change=change, data=data: change(data)
        with pytest.raises(RuntimeError, match="changed size"):
            wire.client.send(data)
    assert await sent_parts(wire, [1]) == (packed([1]), b"")


async def test_an_item_may_send_while_it_is_being_sent(wire):
    class Sending(dict):
        def items(self):
            wire.client.send(["inner"]).release()
            return [("key", 1)]

    await wire.client.send(["outer", Sending(), "end"])
    assert await wire.server.recv() == ["inner"]
    assert await wire.server.recv() == ["outer", {"key": 1}, "end"]
