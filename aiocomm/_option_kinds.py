"""The kinds of value that options have, and how each is read from a keyword or from text."""

from __future__ import annotations

import difflib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from aiocomm._text import clean, clean_path, clean_secret, encode
from aiocomm.address import split_host_port
from aiocomm.errors import ConfigError
from aiocomm.tls import TLS
from aiocomm.units import NEVER, format_seconds, format_size, parse_seconds, parse_size

_Number = TypeVar("_Number", int, float)

CAPABILITIES = frozenset({"messages", "rma", "atomics"})
TLS_FILE_VARIABLES = ("AIOCOMM_TLS_CERT", "AIOCOMM_TLS_KEY", "AIOCOMM_TLS_CA")

_FLAGS = dict.fromkeys(("yes", "y", "true", "on", "1"), True) | dict.fromkeys(
    ("no", "n", "false", "off", "0"), False
)
# The engine keeps sizes in signed 64-bit integers and adds a few of them together.
_LARGEST_SIZE = 1 << 60
_PROVIDER = re.compile(r"[a-z0-9_]{1,32}(;[a-z0-9_]{1,32}){0,2}")


class Kind(NamedTuple):
    """How to read a value that a user gave, and how to show the result."""

    read: Callable[[object], object]
    show: Callable[[Any], str] = str


def nearest(word: str, valid: Collection[str]) -> str:
    """Return the valid word that `word` is most likely a misspelling of."""
    return difflib.get_close_matches(word[:100], valid, n=1, cutoff=0)[0]


def _is_word(value: object, *words: str) -> bool:
    return isinstance(value, str) and clean(value).lower() in words


def _pick(value: object, valid: Collection[str]) -> str:
    word = clean(value).lower() if isinstance(value, str) else ""
    if word not in valid:
        hint = f" Did you mean {nearest(word, valid)!r}?" if word else ""
        raise ConfigError(f"{reprlib.repr(value)} is not one of {', '.join(valid)}.{hint}")
    return word


def _within(value: _Number, least: _Number, most: _Number, show: Callable[[Any], str]) -> _Number:
    if value < least:
        raise ConfigError(f"{show(value)} is too small. The least allowed is {show(least)}.")
    if value > most:
        raise ConfigError(f"{show(value)} is too large. The most allowed is {show(most)}.")
    return value


def _read_flag(value: object) -> bool:
    if isinstance(value, numbers.Integral) and int(value) in (0, 1):
        return bool(value)
    return _FLAGS[_pick(value, _FLAGS)]


def _read_fabric(value: object) -> str:
    name = ";".join(map(str.strip, clean(str(value)).lower().split(";")))
    if _FLAGS.get(name) is False or name == "none":
        return "off"
    if name in _FLAGS or not isinstance(value, str) or not _PROVIDER.fullmatch(name):
        raise ConfigError(
            f"{reprlib.repr(value)} is not off, auto or the name of a libfabric provider, such as "
            "efa or verbs;ofi_rxm."
        )
    return name


def _read_token(value: object) -> bytes:
    if isinstance(value, str):
        value = encode(clean_secret(value).strip())
    if not isinstance(value, bytes | bytearray | memoryview):
        raise ConfigError(f"it must be str or bytes, not {type(value).__name__}.")
    if not value:
        raise ConfigError("it is empty. Give a secret, or leave the option unset.")
    return bytes(value)


def _read_tls(value: object) -> TLS:
    if not isinstance(value, TLS):
        raise ConfigError(
            f"it must be aiocomm.TLS(cert, key, ca), not {type(value).__name__}. "
            f"In the environment, set {', '.join(TLS_FILE_VARIABLES)}."
        )
    return value


def _read_advertise(value: object) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"it must be a str, host[:port], not {type(value).__name__}.")
    host, port = split_host_port(value)
    if host in ("0.0.0.0", "::") or port == 0:
        raise ConfigError(f"nobody can dial {value!r}. Give the host and port that others reach.")
    return clean(value)


def _read_path(value: object) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise ConfigError(f"it must be a path or None, not {type(value).__name__}.")
    return clean_path(value)


def _read_capabilities(value: object) -> frozenset[str]:
    if _is_word(value, "all"):
        return CAPABILITIES
    if isinstance(value, str):
        value = () if _is_word(value, "none") else clean(value).replace(",", " ").split()
    if not isinstance(value, Collection) or isinstance(value, bytes | Mapping):
        raise ConfigError(f"{reprlib.repr(value)} is not a set of names, like {{'messages'}}.")
    return frozenset(_pick(name, sorted(CAPABILITIES)) for name in value)


def _show_size(nbytes: int) -> str:
    text = format_size(nbytes)
    return text if nbytes <= _LARGEST_SIZE and parse_size(text) == nbytes else f"{nbytes} B"


def size(least: int, most: int = _LARGEST_SIZE) -> Kind:
    """A number of bytes within these bounds."""
    return Kind(lambda value: _within(parse_size(value), least, most, _show_size), _show_size)


def seconds(least: float = 0.0, most: float = math.inf) -> Kind:
    """A duration within these bounds."""
    return Kind(
        lambda value: _within(parse_seconds(value), least, most, format_seconds), format_seconds
    )


def count(least: int, most: int = 2**31 - 1) -> Kind:
    """An integer within these bounds."""

    def read(value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"-?[0-9][0-9_]{0,30}", clean(value)):
            value = int(clean(value).replace("_", ""))
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ConfigError(f"{reprlib.repr(value)} is not an integer from {least} to {most}.")
        return _within(int(value), least, most, str)

    return Kind(read)


def choice(*valid: str) -> Kind:
    """One of these words, in any case."""
    return Kind(lambda value: _pick(value, valid))


def optional(kind: Kind, words: tuple[str, ...] = ("none",)) -> Kind:
    """`kind` or None, which text spells as one of `words`."""
    return Kind(
        lambda value: None if value is None or _is_word(value, *words) else kind.read(value),
        lambda value: "none" if value is None else kind.show(value),
    )


def deadline(least: float = 0.0) -> Kind:
    """A duration, or None for a deadline that never comes."""
    read, show = optional(seconds(least), NEVER)
    return Kind(
        lambda value: None if isinstance(value, float) and value == math.inf else read(value), show
    )


FLAG = Kind(_read_flag, lambda value: "yes" if value else "no")
FABRIC = Kind(_read_fabric)
# No word stands for None in these two, because text must never turn authentication off.
TOKEN = optional(Kind(_read_token, lambda _: "<redacted>"), words=())
TLS_SETTINGS = optional(Kind(_read_tls), words=())
CAPABILITY_SET = Kind(_read_capabilities, lambda names: ", ".join(sorted(names)) or "none")
ADVERTISED_ADDRESS = optional(Kind(_read_advertise))
PATH = optional(Kind(_read_path))
