"""Values of Python's and of the libraries' classes arrive as what they were, or are refused."""

import collections
import datetime as dt
import random
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import aiocomm.testing
from aiocomm import LimitError, ProtocolError, RemoteError
from aiocomm.datatypes.kind import Encoded, Kind
from tests.collectives.worlds import one_loop, results, world
from tests.datatypes.samples import HASHABLE, Batch, Point, Prompt, assert_same, every_kind
from tests.support import peer_process

pytestmark = one_loop


async def echoed(pair, data):
    receive = pair.server.recv()
    await pair.client.send(data)
    return await receive


async def test_every_kind_arrives_as_it_was_alone_and_as_a_key(pair):
    for value in every_kind():
        assert_same(await echoed(pair, value), value)
    keyed = {value: {value} for value in HASHABLE}
    assert_same(await echoed(pair, keyed), keyed)


async def test_nested_mixes_of_every_kind_arrive_as_they_were(pair):
    dice, values = random.Random(15), [*every_kind(), None, 1.5, "a", b"b" * 20_000, np.ones(3)]

    def mix(depth):
        if depth == 0 or dice.random() < 0.3:
            return dice.choice(values)
        items = [mix(depth - 1) for _ in range(dice.randrange(4))]
        keyed = dict(zip(dice.sample(HASHABLE, len(items)), items, strict=True))
        return dice.choice([items, tuple(items), keyed, Batch(depth, keyed), Point(items, 1)])

    for _ in range(60):
        assert_same(await echoed(pair, data := mix(4)), data)


async def test_calls_and_collectives_carry_every_kind(transport):
    values = every_kind()
    async with world(2, transport) as comms:
        for found in await results(comm.allgather(values) for comm in comms):
            assert_same(found, [values, values])
        for value in values:
            _, found = await results(comm.broadcast(value) for comm in comms)
            assert_same(found, value)
        comms[1].worker.register("echo", lambda data: data)
        assert_same(await comms[0].endpoint(1).call("echo", data=values), values)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Batch(0, x), lambda batch: batch.owner),
        (np.ma.array, np.ma.getdata),
        (lambda x: pa.table({"x": x}), lambda table: table["x"].to_numpy()),
        (lambda x: pd.DataFrame({"x": x, "y": x + 1}, copy=False), lambda frame: frame["x"]),
        (lambda x: pd.DataFrame(x.reshape(-1, 4), copy=False), pd.DataFrame.to_numpy),
        (lambda x: scipy.sparse.dia_array((x[None], [0]), (len(x),) * 2), lambda m: m.data),
    ],
)
async def test_the_arrays_inside_are_sent_from_where_they_lie(transport, wrap, unwrap):
    async with aiocomm.testing.endpoint_pair(transport, max_unread_bytes="4KiB") as pair:
        x = np.zeros(10_000)
        send = pair.client.send(wrap(x))
        x[:] = 7  # The payload waits for the receive, so this shows only if nothing was copied.
        assert (np.asarray(unwrap(await pair.server.recv())) == 7).all()
        await send


async def test_a_received_frame_can_be_changed(pair):
    sent = pd.DataFrame({"a": [1.0, 2], "b": pd.array([1, None], "Int8"), "c": ["x", "y"]})
    frame = await echoed(pair, sent)
    frame.loc[0] = [5.0, 6, "z"]
    assert frame.loc[0].tolist() == [5, 6, "z"]


async def test_a_matrix_can_still_be_received_into_a_buffer(pair):
    await pair.client.send(np.array([[1.0, 2]]).view(np.matrix))
    await pair.server.recv_into(out := np.empty(2))
    assert out.tolist() == [1, 2]


async def test_the_promised_conversions_stay(pair):
    class Tags(set):
        pass

    Pair = collections.namedtuple("Pair", "shape size")
    sent = [Pair(1, 2), collections.Counter("aa"), Tags([Pair(3, 4)]), np.ones(1, "i1,i1")]
    found = await echoed(pair, [*sent[:3], sent[3].view(np.recarray)])
    assert_same(found[:3], [(1, 2), {"a": 2}, {(3, 4)}])
    assert type(found[3]) is np.ndarray


async def test_another_librarys_fixed_offset_arrives_as_pythons(pair):
    asked = Prompt(Text="", asked="2025-01-01T10:00+02:00").asked
    found = await echoed(pair, asked)
    assert (found, found.tzinfo) == (asked, dt.timezone(dt.timedelta(hours=2)))


class Grid(dict):
    shape = (2, 2)


class Moment(dt.datetime):
    pass


class Frame(pd.DataFrame):
    pass


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        ({"batch": [0, 1, 2, Batch(0, object())]}, 'at data["batch"][3].owner: cannot send a obj'),
        ((0, {(1, 2): range(3)}), "at data[1][(1, 2)]: cannot send a range: register its class"),
        ([np.array([None])], "at data[0]: cannot send or receive an array of object"),
        ({object()}, "as a key or in a set"),
        ([Grid()], "without its shape"),
        (Moment(2025, 1, 1), "cannot send a Moment"),
        (Frame(), "cannot send a Frame"),
        (pd.Series([1, len]), "at data.values[1]: cannot send a builtin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_refusal_says_where_and_spoils_nothing(pair, data, phrase):
    with pytest.raises(TypeError, match=re.escape(phrase)):
        pair.client.send(data)
    assert await echoed(pair, [{1}]) == [{1}]


async def test_a_refusal_in_a_call_names_the_argument_or_the_result(transport):
    async with world(2, transport) as (caller, callee):
        callee.worker.register("f", lambda: {"a": len})
        with pytest.raises(TypeError, match=re.escape("at args[1][0]:")):
            caller.endpoint(1).call("f", 0, [len])
        with pytest.raises(TypeError, match=re.escape('at kwargs["k"]:')):
            caller.endpoint(1).call("f", k=len)
        with pytest.raises(RemoteError, match=re.escape('at result["a"]:')):
            await caller.endpoint(1).call("f")


async def test_instances_count_towards_the_limit_on_nesting(pair):
    batch = Batch(0)
    batch.owner = batch
    with pytest.raises(LimitError, match="contains itself"):
        pair.client.send(batch)


def arrow_stream(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def forged(name, state):
    return Encoded(Kind(name, object, id, id), state)


HUGE = pd.RangeIndex(10**15)
ONE = np.array([0])


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("os.system", "true"),
        ("python.int", 10**9),
        *((name, HUGE) for name in ("python.set", "python.date", "class.Batch", "class.Point")),
        ("python.frozenset", np.empty((10**15, 0))),
        ("numpy.masked", (ONE, None, HUGE, False)),
        ("pandas.Index", {"values": np.empty(10**10, "V0"), "name": None, "freq": None}),
        ("python.ZoneInfo", "../../../etc/passwd"),
        ("numpy.matrix", "1 2; 3 4"),
        ("numpy.strings", ((10**12,), ["a"], {})),
        ("scipy.csr_array", ((1, 1), np.ones(1), ONE + 99, np.array([0, 1]))),
        ("scipy.csr_array", ((2, 1), np.ones(0), ONE[:0], np.array([0, 10**6, 0]))),
        ("scipy.lil_array", ((10**12, 1), np.ones(1), ONE, ONE)),
        ("pyarrow.Table", b"\xff\xff\xff\xff\x08\0\0\0 garbage"),
        ("pyarrow.Table", arrow_stream(pa.table({"a": np.zeros(10**6)}), compression="zstd")),
        ("pandas.DataFrame", {"index": HUGE, "columns": HUGE[:1], "values": [ONE], "attrs": {}}),
        ("pandas.MultiIndex", {"levels": [HUGE], "codes": [ONE], "names": [None]}),
        ("pandas.Index", {"values": ("extension", pa.table({"": pa.nulls(10**8)})), "freq": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_state_that_lies_fails_just_that_receive(pair, name, state):
    with pytest.raises(ProtocolError, match=r"unreadable data|does not know"):
        await echoed(pair, forged(name, state))
    assert await echoed(pair, 1j) == 1j


async def test_a_library_is_imported_only_when_its_data_is_met():
    body = """
    libraries = {"pandas", "pyarrow", "scipy", "torch", "pydantic"}
    async with aiocomm.Worker() as worker:
        server = await worker.connect(ADDRESS)
        for _ in range(2):
            await server.send(await server.recv())
            print(*libraries.intersection(sys.modules))
    """
    async with (
        aiocomm.Worker() as worker,
        peer_process(body, ADDRESS=str(await worker.listen())) as peer,
    ):
        client = await worker.accept()
        for data, imported in ({dt.date.min}, ""), (scipy.sparse.eye_array(2), "scipy"):
            await client.send(data)
            assert_same(await client.recv(), data)
            assert await peer.line() == imported
