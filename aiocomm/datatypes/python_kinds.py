"""The standard library's values."""

from __future__ import annotations

import datetime
import decimal
import operator
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

from aiocomm.datatypes.checks import listed
from aiocomm.datatypes.kind import Kind

_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond")
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)


def _kind(cls: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> Kind:
    return Kind(f"python.{cls.__name__}", cls, encode, decode)


def _by_arguments(cls: type, *names: str) -> Kind:
    return _kind(cls, operator.attrgetter(*names), lambda arguments: cls(*listed(arguments)))


def _by_text(cls: type, encode: Callable[[Any], str] = str) -> Kind:
    return _kind(cls, encode, lambda text: cls(str.__str__(text)))


def _moment(cls: type, *names: str) -> Kind:
    numbers = operator.attrgetter(*names)
    return _kind(
        cls,
        lambda moment: (*numbers(moment), sendable_zone(moment.tzinfo), moment.fold),
        lambda state: cls(*listed(state)[:-1], fold=state[-1]),
    )


def sendable_zone(zone: datetime.tzinfo | None) -> datetime.tzinfo | None:
    """Many libraries have a class of their own for a fixed offset, which is all that it holds."""
    if zone is None or isinstance(zone, datetime.timezone | zoneinfo.ZoneInfo):
        return zone
    offset = zone.utcoffset(None)
    return zone if offset is None else datetime.timezone(offset)


def _key_of(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise TypeError("cannot send a time zone that was read from a file and has no key")
    return zone.key


def _bytes_of(number: int) -> bytes:
    return number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)


KINDS = [
    # The engine lists a set's members itself, as it does a mapping's keys.
    _kind(set, list, lambda members: set(listed(members))),
    _kind(frozenset, list, lambda members: frozenset(listed(members))),
    _kind(int, _bytes_of, lambda data: int.from_bytes(memoryview(data), "little", signed=True)),
    _by_arguments(complex, "real", "imag"),
    _by_arguments(datetime.date, *_DATE),
    _by_arguments(datetime.timedelta, "days", "seconds", "microseconds"),
    _moment(datetime.datetime, *_DATE, *_TIME),
    _moment(datetime.time, *_TIME),
    _kind(
        datetime.timezone,
        operator.methodcaller("__getinitargs__"),
        lambda arguments: datetime.timezone(*listed(arguments)),
    ),
    _by_text(zoneinfo.ZoneInfo, _key_of),
    _by_text(decimal.Decimal),
    _kind(uuid.UUID, operator.attrgetter("bytes"), lambda data: uuid.UUID(bytes=data)),
    *map(_by_text, _PATHS),
]
