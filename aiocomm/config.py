"""A worker's options: their defaults, and how keywords and the environment set them."""

from __future__ import annotations

import dataclasses
import os
import reprlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from aiocomm import _option_kinds as kinds
from aiocomm._system.linux.hardware import ASSET_TAG_FILE
from aiocomm._text import BYTE_ORDER_MARK, clean, read_variable
from aiocomm.errors import ConfigError
from aiocomm.tls import TLS

Source = Literal["default", "environment", "keyword"]
_T = TypeVar("_T")

REPORTS = frozenset({"emulated_read", "emulated_write", "emulated_atomics"})

_PREFIX = "AIOCOMM_"
REPLACEMENT_VARIABLE = "AIOCOMM_REPLACEMENT"
TRACE_VARIABLE = "AIOCOMM_TRACE_LOG"
_LAUNCHER_VARIABLES = frozenset(
    {"AIOCOMM_RANK", "AIOCOMM_WORLD_SIZE", "AIOCOMM_ADDRESS", "AIOCOMM_LOCAL_RANK"}
) | {REPLACEMENT_VARIABLE, TRACE_VARIABLE}
_TLS_VARIABLES = (*kinds.TLS_FILE_VARIABLES, "AIOCOMM_TLS_SERVER_NAME", "AIOCOMM_TLS_PASSWORD")
_KIB, _MIB, _GIB = 1 << 10, 1 << 20, 1 << 30


def _option(default: _T, kind: kinds.Kind) -> _T:
    return field(default=default, metadata={"kind": kind})


class OptionRow(NamedTuple):
    """One line of `Options.describe()`."""

    name: str
    value: str
    source: Source


@dataclass(frozen=True, repr=False, kw_only=True)
class Options:
    """The options in effect. `load` and `with_option` check values; the constructor does not."""

    shared_memory: bool = _option(True, kinds.FLAG)
    fabric: str = _option("off", kinds.FABRIC)
    token: bytes | None = _option(None, kinds.TOKEN)
    tls: TLS | None = _option(None, kinds.TLS_SETTINGS)  # noqa: RUF009 (a TLS is immutable)
    insecure: bool = _option(False, kinds.FLAG)
    advertise: str | None = _option(None, kinds.ADVERTISED_ADDRESS)
    timeout: float | None = _option(300.0, kinds.deadline())
    peer_timeout: float | None = _option(30.0, kinds.deadline(least=2.0))
    close_timeout: float | None = _option(10.0, kinds.deadline())
    warn_after: float | None = _option(60.0, kinds.deadline())
    max_unread_bytes: int = _option(64 * _MIB, kinds.size(4 * _KIB))
    max_worker_unread_bytes: int = _option(_GIB, kinds.size(4 * _KIB))
    max_unread_messages: int = _option(40_000, kinds.count(16))
    max_message_bytes: int = _option(64 * _GIB, kinds.size(1))
    spin: float = _option(200e-6, kinds.seconds(most=1.0))
    reproducible: bool = _option(False, kinds.FLAG)
    tensors: str = _option("numpy", kinds.choice("numpy", "torch"))
    pickle: bool = _option(False, kinds.FLAG)
    thread_mode: str = _option("single", kinds.choice("single", "serialized", "multi"))
    capabilities: frozenset[str] = _option(kinds.CAPABILITIES, kinds.CAPABILITY_SET)
    host_id_file: str | None = _option(ASSET_TAG_FILE, kinds.PATH)
    ignore_request_leak: bool = _option(False, kinds.FLAG)

    # Transport attributes
    unified_mode: bool = _option(False, kinds.FLAG)
    segment_size: int = _option(64 * _KIB, kinds.size(_KIB, 16 * _MIB))
    huge_pages: bool = _option(True, kinds.FLAG)
    min_multi_recv: int = _option(64, kinds.size(0))
    rnr_retry: int = _option(3, kinds.count(0, 1000))
    device_p2p: str = _option(
        "preferred", kinds.choice("enabled", "preferred", "required", "disabled")
    )
    use_device_rdma: bool = _option(False, kinds.FLAG)
    sendrecv_in_order_128: bool = _option(False, kinds.FLAG)
    write_in_order_128: bool = _option(False, kinds.FLAG)

    # Reports
    emulated_read: ClassVar[bool] = True
    emulated_write: ClassVar[bool] = True
    emulated_atomics: ClassVar[bool] = True

    _sources: Mapping[str, Source] = field(default_factory=dict, compare=False)

    @classmethod
    def load(cls, keywords: Mapping[str, object]) -> Options:
        """Take each option from `keywords`, else from `AIOCOMM_<NAME>`, else its default."""
        values: dict[str, Any] = {name: _read(name, value) for name, value in keywords.items()}
        sources: dict[str, Source] = dict.fromkeys(values, "keyword")
        for name, text in _environment().items():
            if name not in values:
                values[name] = _read(name, text, variable=_PREFIX + name.upper())
                sources[name] = "environment"
        if "tls" not in values and (tls := _tls_from_environment()):
            values["tls"], sources["tls"] = tls, "environment"
        return cls(**values, _sources=sources)

    def get(self, name: str) -> Any:
        """Return the value of an option or a report."""
        _check_name(name, [*_KINDS, *REPORTS])
        return getattr(self, name)

    def with_option(self, name: str, value: object) -> Options:
        """Return a copy with one option changed."""
        value = _read(name, value)
        change: dict[str, Any] = {name: value}
        return dataclasses.replace(self, **change, _sources={**self._sources, name: "keyword"})

    def describe(self) -> list[OptionRow]:
        """List every option that can be set, for printing. The token is redacted."""
        return [
            OptionRow(name, kind.show(getattr(self, name)), self._sources.get(name, "default"))
            for name, kind in _KINDS.items()
        ]

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{row.name}={row.value!r}' for row in self.describe())})"


_KINDS: dict[str, kinds.Kind] = {
    option.name: option.metadata["kind"]
    for option in dataclasses.fields(Options)
    if option.metadata
}
_VARIABLES = {_PREFIX + name.upper(): name for name in (*_KINDS, *REPORTS)}


def _check_name(name: object, valid: Collection[str]) -> None:
    if not isinstance(name, str) or name not in valid:
        nearest = kinds.nearest(str(name).lower(), valid)
        raise ConfigError(f"Unknown option {reprlib.repr(name)}. The nearest is {nearest!r}.")


def _read(name: str, value: object, variable: str | None = None) -> object:
    label = f"{name} (from {variable})" if variable else name
    if isinstance(name, str) and name in REPORTS:
        raise ConfigError(f"{label} is a report and cannot be set. Read it with get_option().")
    _check_name(name, _KINDS)
    try:
        return _KINDS[name].read(value)
    except ValueError as error:
        raise ConfigError(f"Bad value for {label}: {error}") from None


def _tls_from_environment() -> TLS | None:
    given = {name: read_variable(name) for name in _TLS_VARIABLES}
    filled = {
        name: text for name, text in given.items() if text and text.strip(BYTE_ORDER_MARK + "\r\n")
    }
    cert, key, ca, server_name, password = map(filled.get, _TLS_VARIABLES)
    if cert and key and ca:
        return TLS(cert, key, ca, server_name=server_name, password=password)
    # Blank paths count as set: they are more likely a mistake than a wish for plaintext.
    if filled or any(given[name] is not None for name in kinds.TLS_FILE_VARIABLES):
        missing = ", ".join(name for name in kinds.TLS_FILE_VARIABLES if name not in filled)
        raise ConfigError(
            f"TLS is half configured: set {missing} too, or unset every AIOCOMM_TLS_ variable."
        )
    return None


def _environment() -> dict[str, str]:
    """Return the text that the environment gives, by option name."""
    found = {}
    read_elsewhere = (*_LAUNCHER_VARIABLES, *_TLS_VARIABLES)
    for variable in [key.removeprefix(BYTE_ORDER_MARK) for key in os.environ]:
        # Windows ignores the case of a name and Linux does not, so a known one gets the warning.
        is_ours = variable.startswith(_PREFIX) or variable.upper() in (*_VARIABLES, *read_elsewhere)
        if not is_ours or variable in read_elsewhere:
            continue
        name, text = _VARIABLES.get(variable), read_variable(variable) or ""
        if name is None:
            known = [other.removeprefix(_PREFIX) for other in (*_VARIABLES, *read_elsewhere)]
            nearest = _PREFIX + kinds.nearest(variable.upper().removeprefix(_PREFIX), known)
            warnings.warn(
                f"Ignoring unknown variable {variable}. The nearest is {nearest}.",
                stacklevel=4,  # This is the line that made the worker.
            )
        # Blank means unset, but a blank token is more likely a secret that failed to load.
        elif clean(text) or name == "token":
            found[name] = text
    return found
