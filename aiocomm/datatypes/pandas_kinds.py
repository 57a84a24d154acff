"""pandas's frames, series and indexes, and the scalars that they hold."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import pandas as pd

from aiocomm.datatypes.checks import checked_array, checked_dict, listed
from aiocomm.datatypes.kind import Kind
from aiocomm.datatypes.pandas_columns import decode_values, encode_values, spelt_out, stored
from aiocomm.datatypes.python_kinds import sendable_zone

_WITH_FREQUENCY = (pd.DatetimeIndex, pd.TimedeltaIndex)
_FLAT_INDEXES = (pd.Index, pd.CategoricalIndex, pd.IntervalIndex, pd.PeriodIndex, *_WITH_FREQUENCY)


def _encode_frame(frame: Any) -> dict[str, Any]:
    state = {"index": frame.index, "columns": frame.columns, "attrs": frame.attrs}
    if not _is_one_array(frame):
        return state | {"values": [encode_values(column) for _, column in frame.items()]}
    values = frame.to_numpy()
    is_transposed = values.strides[0] < values.strides[1]
    return state | {"values": values.T if is_transposed else values, "transposed": is_transposed}


def _is_one_array(frame: Any) -> bool:
    """Such a frame is far quicker to send whole, if it is wide or lies row by row."""
    dtype, *others = set(frame.dtypes) or [None]
    if others or not isinstance(dtype, np.dtype) or dtype.hasobject or frame.empty:
        return False
    first, last = (frame.iloc[:, end].to_numpy().base for end in (0, -1))
    return first is not None and first is last


def _decode_frame(state: Any) -> Any:
    values, index, labels = state["values"], _axis(state["index"]), _axis(state["columns"])
    if isinstance(values, np.ndarray) and checked_array(values).size:
        frame = pd.DataFrame(values.T if state["transposed"] else values, copy=False)
    elif columns := [_series_of(column) for column in listed(values)]:
        if len(set(map(len, columns))) > 1:
            raise ValueError("columns of different lengths")
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    else:
        frame = pd.DataFrame(index=index)
    frame.index, frame.columns, frame.attrs = index, labels, checked_dict(state["attrs"])
    return frame


def _axis(index: Any) -> Any:
    if not isinstance(index, pd.Index):
        raise TypeError(f"a {type(index).__name__} in place of an index")
    return index


def _series_of(state: Any) -> Any:
    values = decode_values(state)
    return pd.Series(values, dtype=values.dtype, copy=False)  # With no dtype, pandas would guess.


def _encode_series(series: Any) -> dict[str, Any]:
    values = encode_values(series)
    return {"index": series.index, "name": series.name, "values": values, "attrs": series.attrs}


def _decode_series(state: Any) -> Any:
    series = _series_of(state["values"])
    series.index, series.name = _axis(state["index"]), state["name"]
    series.attrs = checked_dict(state["attrs"])
    return series


def _encode_index(index: Any) -> dict[str, Any]:
    frequency = index.freqstr if isinstance(index, _WITH_FREQUENCY) else None
    # Some frequencies, such as one with holidays, have no name that brings them back.
    if frequency and _offset_named(frequency) != index.freq:
        frequency = None
    return {"values": encode_values(index), "name": index.name, "freq": frequency}


def _offset_named(name: str) -> Any:
    try:
        return pd.tseries.frequencies.to_offset(name)
    except ValueError:
        return None


def _decode_index(state: Any) -> Any:
    values = decode_values(state["values"])
    index = pd.Index(values, values.dtype, copy=False, name=state["name"], tupleize_cols=False)
    return type(index)(index, freq=state["freq"]) if state["freq"] else index


def _encode_levels(index: Any) -> dict[str, Any]:
    levels = list(map(spelt_out, index.levels))
    return {"levels": levels, "codes": list(index.codes), "names": list(index.names)}


def _decode_levels(state: Any) -> Any:
    levels, codes = (
        list(map(stored, listed(state["levels"]))),
        list(map(checked_array, listed(state["codes"]))),
    )
    return pd.MultiIndex(levels, codes, names=listed(state["names"]))


def _decode_timestamp(state: Any) -> Any:
    moment, zone = state
    stamp = pd.Timestamp(np.datetime64(moment))
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(zone)


KINDS = [
    Kind("pandas.DataFrame", pd.DataFrame, _encode_frame, _decode_frame, has_attributes=True),
    Kind("pandas.Series", pd.Series, _encode_series, _decode_series, has_attributes=True),
    Kind("pandas.MultiIndex", pd.MultiIndex, _encode_levels, _decode_levels, has_attributes=True),
    *(
        Kind(f"pandas.{cls.__name__}", cls, _encode_index, _decode_index, has_attributes=True)
        for cls in _FLAT_INDEXES
    ),
    Kind(
        "pandas.RangeIndex",
        pd.RangeIndex,
        operator.attrgetter("start", "stop", "step", "name"),
        lambda state: pd.RangeIndex(*map(operator.index, listed(state)[:3]), name=state[3]),
    ),
    Kind(
        "pandas.Timestamp",
        pd.Timestamp,
        lambda stamp: (stamp.to_datetime64(), sendable_zone(stamp.tz)),
        _decode_timestamp,
    ),
    Kind("pandas.Timedelta", pd.Timedelta, pd.Timedelta.to_timedelta64, pd.Timedelta),
    Kind("pandas.NA", type(pd.NA), lambda _: None, lambda _: pd.NA),
    Kind("pandas.NaT", type(pd.NaT), lambda _: None, lambda _: pd.NaT),
]
