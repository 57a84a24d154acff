"""Sizes and durations, as people write them."""

from __future__ import annotations

import datetime
import math
import numbers
import re
import reprlib
from collections.abc import Mapping
from fractions import Fraction

from aiocomm._text import clean
from aiocomm.errors import ConfigError

NEVER = ("none", "never", "off", "inf")
"""The words for a deadline or an interval that never ends."""

_QUANTITY = re.compile(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?)\s*(\D*)")
_LONGEST_TEXT = 64

_SIZE_UNITS = dict.fromkeys(("", "b", "byte", "bytes"), Fraction(1)) | {
    prefix + suffix: Fraction(1024**power)
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
_TIME_UNITS = {
    name: seconds
    for names, seconds in (
        (("ns",), Fraction(1, 10**9)),
        (
            ("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microsecond", "microseconds"),
            Fraction(1, 10**6),
        ),
        (("ms", "msec", "millisecond", "milliseconds"), Fraction(1, 1000)),
        (("", "s", "sec", "secs", "second", "seconds"), Fraction(1)),
        (("m", "min", "mins", "minute", "minutes"), Fraction(60)),
        (("h", "hr", "hrs", "hour", "hours"), Fraction(3600)),
    )
    for name in names
}


def parse_size(value: object) -> int:
    """Read `4096`, `"64MiB"`, `"64M"` or `"64 mb"` as bytes. Every prefix is a power of 1024."""
    size = _quantity(value, _SIZE_UNITS)
    # "0.1M" has to round, but a bare 1.5 is a forgotten unit.
    if size is None or (size.denominator != 1 and not clean(str(value))[-1].isalpha()):
        raise ConfigError(
            f"{reprlib.repr(value)} is not a size. Write a whole number of bytes, "
            "or a number with KiB, MiB, GiB or TiB, such as 64MiB."
        )
    return int(size)


def parse_seconds(value: object) -> float:
    """Read `30`, `"1.5s"` or a `timedelta` as seconds, which must be finite and not negative."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    seconds = _quantity(value, _TIME_UNITS)
    if seconds is None:
        raise ConfigError(
            f"{reprlib.repr(value)} is not a duration. Write 0 or more seconds, "
            "or a number with us, ms, s, min or h, such as 1.5s."
        )
    return float(seconds)


def parse_optional_seconds(value: object) -> float | None:
    """Read a duration as `parse_seconds` does, or return None for None or a word in `NEVER`."""
    if value is None or clean(str(value)).lower() in NEVER:
        return None
    return parse_seconds(value)


def format_size(nbytes: float) -> str:
    """Write a size such as `8 B`, `1.5 KiB` or `64 MiB`, with at most two decimals."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if round(abs(nbytes), 2) < 1024:
            return f"{round(nbytes, 2):g} {unit}"
        nbytes /= 1024
    return f"{round(nbytes, 2):.12g} TiB"


def format_seconds(seconds: float) -> str:
    """Write a duration such as `200 us`, `1.5 ms` or `300 s`."""
    if seconds == 0 or seconds >= 1:
        return f"{seconds:g} s"
    return f"{seconds * 1e3:g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:g} us"


def format_age(seconds: float) -> str:
    """Write how long something has waited, such as `0.3 s` or `41 s`."""
    return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"


def _quantity(value: object, units: Mapping[str, Fraction]) -> Fraction | None:
    """Return the exact amount, or None if it is negative, infinite or has an unknown unit."""
    if isinstance(value, str):
        if len(value) > _LONGEST_TEXT:
            return None
        # casefold() also maps the micro sign to the Greek letter.
        match = _QUANTITY.fullmatch(clean(value).casefold().replace("_", ""))
        return Fraction(match[1]) * units[match[2]] if match and match[2] in units else None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    try:
        number = float(value)
    except OverflowError:
        return None
    if not 0 <= number < math.inf:
        return None
    return Fraction(int(value)) if isinstance(value, numbers.Integral) else Fraction(number)
