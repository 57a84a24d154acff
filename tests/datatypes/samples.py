"""A value of every kind, and a comparison that misses no difference between two."""

import collections
import dataclasses
import datetime as dt
import enum
import pathlib
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import scipy.sparse

import aiocomm


@aiocomm.register_type
@dataclasses.dataclass
class Batch:
    step: int
    owner: object = None


@aiocomm.register_type
@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str
    shard: int = 0


@aiocomm.register_type
class Colour(enum.Enum):
    RED = object()
    GREEN = 2


@aiocomm.register_type
class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


Point = aiocomm.register_type(collections.namedtuple("Point", "x y"))


@aiocomm.register_type
class Prompt(pydantic.BaseModel, extra="allow"):
    text: str = pydantic.Field(alias="Text")
    asked: dt.datetime | None = None
    _attempts: int = 0


aiocomm.register_type(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))

BERLIN = ZoneInfo("Europe/Berlin")
HASHABLE = [
    *(2**64, -(2**63) - 1, -(7**500), 1 - 2j, frozenset({1, (2, "a"), frozenset()})),
    *(dt.date.min, dt.timedelta(-3, 5, 7), dt.datetime.max, dt.time(1, 2, 3, 4, dt.UTC, fold=1)),
    dt.datetime(2025, 10, 26, 2, 30, tzinfo=BERLIN, fold=1),
    dt.datetime(2025, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3.5), "NST")),
    *(Decimal("-0.10"), Decimal("1." + "3" * 60), Decimal("-Infinity"), uuid.UUID(int=7**40)),
    *(pathlib.Path("/a/b\udc80"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("C:/a")),
    *(Key("a", 2), Colour.RED, Access.READ | Access.WRITE, Point(1, (2,)), Fraction(1, 3)),
    *(pd.Timestamp("2025-10-26 00:30:00.000000001", tz="UTC").tz_convert(BERLIN), pd.Timedelta(1)),
]


def arrays():
    grid = np.arange(12).reshape(3, 4)
    texts = np.array([["a", "żółw" * 20], ["", None]], np.dtypes.StringDType(na_object=None))
    return [
        *(grid.view(np.matrix), grid.astype("M8[s]").view(np.matrix).T),
        *(texts, texts.T[:0], np.array("a", "T")),
        np.ma.array(grid.astype("i1"), mask=grid % 2),
        np.ma.array(["a"], mask=[True]),
        np.ma.array(grid.T, fill_value=-1, hard_mask=True),
        np.ma.array(np.ones(2, "i2,f4"), mask=[(True, False), (False, False)]),
    ]


def sparse():
    dense = np.eye(4, 6, 1, "f4")
    layouts = ("csr", "csc", "bsr", "coo", "dia", "lil", "dok")
    classes = [f"{layout}_{flavour}" for layout in layouts for flavour in ("matrix", "array")]
    return [getattr(scipy.sparse, name)(dense) for name in classes] + [
        scipy.sparse.coo_array(dense[0]),
        scipy.sparse.csr_array((0, 3)),
    ]


def tables():
    nested = pa.array([[{"a": 1}], None, []])
    table = pa.table({"n": [1, None, 3], "l": nested, "d": pa.array("aba").dictionary_encode()})
    table = table.replace_schema_metadata({"made by": "a test"})
    return [table, pa.concat_tables([table, table])[2:], table[:0], table.to_batches()[0]]


def frames():
    days = pd.date_range("2025-03-29", periods=3, tz=BERLIN, name="day")
    columns = {
        "f": [0.5, np.nan, 2],
        7: np.arange(3, dtype="u1"),
        "text": ["a", None, "c"],
        "python text": pd.array(["a", None, "c"], "string[python]"),
        "mixed": np.array([Decimal(1), [2], pd.NaT], object),
        "objects": pd.Series(["a", "b", "c"], dtype=object).array,
        "nullable": pd.array([1, None, 3], "Int16"),
        "category": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
        "bins": pd.cut([1, 5, 9], 2),
        "zoned": days,
        "period": pd.period_range("2025", periods=3, freq="M"),
        "arrow": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    }
    frame = pd.DataFrame(columns, index=days).astype({"objects": object})
    frame.attrs["unit"] = "m"
    levels = pd.MultiIndex.from_product([range(2), ["x", "y"]], names=["n", None])
    square = np.arange(16.0).reshape(4, 4)
    return [
        *(frame, frame[:0], frame[[]], frame["nullable"], frame.reset_index()[::-2]),
        pd.DataFrame(square, levels, ["a", "a", "b", "b"], copy=False),
        pd.DataFrame(square.T, pd.period_range("2025", periods=4, freq="Q"), levels, copy=False),
        pd.Series([1, 2], pd.interval_range(0, 2), name=("a", 1)),
        pd.DataFrame(),
    ]


def every_kind():
    prompt = Prompt(Text="hello", more=[1])
    prompt._attempts = 3
    others = [set(), {1, "a", Key("b")}, Batch(1, Batch(2, {Colour.GREEN: np.ones(3)})), prompt]
    return [*HASHABLE, *others, *arrays(), *sparse(), *tables(), *frames()]


def assert_same(found, sent):
    assert type(found) is type(sent)
    if isinstance(sent, pd.DataFrame | pd.Series):
        is_frame = isinstance(sent, pd.DataFrame)
        check = pd.testing.assert_frame_equal if is_frame else pd.testing.assert_series_equal
        check(found, sent, check_exact=True)
        assert (found.attrs, type(found.index)) == (sent.attrs, type(sent.index))
    elif isinstance(sent, pa.Table | pa.RecordBatch):
        assert found.equals(sent, check_metadata=True)
    elif scipy.sparse.issparse(sent):
        assert_same(found.toarray(), sent.toarray())
    elif isinstance(sent, np.ndarray):
        assert (found.dtype, found.shape, repr(found)) == (sent.dtype, sent.shape, repr(sent))
        assert getattr(found, "hardmask", None) == getattr(sent, "hardmask", None)
    elif isinstance(sent, dict):
        assert_same(list(found.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(found, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, Batch):
        assert_same(vars(found), vars(sent))
    else:
        assert found == sent
        assert isinstance(sent, set | frozenset) or repr(found) == repr(sent)
