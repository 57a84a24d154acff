import datetime
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocomm.errors import ConfigError
from aiocomm.units import format_seconds, format_size, parse_seconds, parse_size

NOT_QUANTITIES = ["", "many", "-1", -1, True, None, math.nan, math.inf, 10**400, "1e999", [1]]


@pytest.mark.parametrize(
    "value",
    [
        "64MiB",
        "64M",
        "64 mb",
        " 64Mi ",
        "65536k",
        "0.0625G",
        "67_108_864",
        2.0**26,
        np.int64(2**26),
    ],
)
def test_sizes_read_as_people_write_them(value):
    assert parse_size(value) == 64 << 20


def test_large_sizes_are_exact():
    assert parse_size(2**60 + 1) == parse_size(str(2**60 + 1)) == 2**60 + 1


@pytest.mark.parametrize("value", [*NOT_QUANTITIES, "64 MiBB", "5s", "1.5", 1.5])
def test_a_bad_size_says_how_to_write_one(value):
    with pytest.raises(ConfigError, match="such as 64MiB"):
        parse_size(value)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("1.5s", 1.5),
        ("200us", 200e-6),
        ("200 \N{MICRO SIGN}s", 200e-6),
        ("5 MS", 0.005),
        ("2min", 120),
        ("1h", 3600),
        ("1e-3", 0.001),
        ("0", 0),
        (np.float32(0.5), 0.5),
        (datetime.timedelta(minutes=1), 60),
    ],
)
def test_durations_read_as_people_write_them(value, seconds):
    assert parse_seconds(value) == seconds


@pytest.mark.parametrize("value", [*NOT_QUANTITIES, "5MiB"])
def test_a_bad_duration_says_how_to_write_one(value):
    with pytest.raises(ConfigError, match=r"such as 1\.5s"):
        parse_seconds(value)


def test_amounts_are_shown_in_the_largest_fitting_unit():
    sizes = [format_size(n) for n in (0, 1023, 1536, 2**20 - 1, 64 << 20, 2**50)]
    assert sizes == ["0 B", "1023 B", "1.5 KiB", "1 MiB", "64 MiB", "1024 TiB"]
    durations = [format_seconds(s) for s in (0, 200e-6, 0.0015, 300)]
    assert durations == ["0 s", "200 us", "1.5 ms", "300 s"]


@given(st.integers(0, 2**63))
def test_a_shown_size_reads_back_closely(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.01)
