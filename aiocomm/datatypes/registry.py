"""Finding the kind of a class that is being sent, or of a name that has arrived."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from aiocomm.datatypes.kind import Kind
from aiocomm.errors import NotSupportedError, ProtocolError

REGISTERED = "class."
"""How the names of users' kinds start."""

KIND_OF_CLASS: dict[type, Kind] = {}
KIND_OF_NAME: dict[str, Kind] = {}

# These are all the modules that a peer can have this process import.
_FAMILIES = ("python", "numpy", "pandas", "pyarrow", "scipy")
_FAMILY_OF_PACKAGE = {family: family for family in _FAMILIES[1:]} | dict.fromkeys(
    ("builtins", "datetime", "decimal", "pathlib", "uuid", "zoneinfo"), "python"
)


def find_kind(cls: type) -> Kind | None:
    """Return the kind of exactly this class. A subclass may hold more than its base's state."""
    if family := _FAMILY_OF_PACKAGE.get(str(cls.__module__).partition(".")[0]):
        _load(family)
    return KIND_OF_CLASS.get(cls)


def kind_named(name: Any) -> Kind:
    if not isinstance(name, str):
        raise ProtocolError("a kind of data has no name")
    if name not in KIND_OF_NAME and (family := name.partition(".")[0]) in _FAMILIES:
        try:
            _load(family)
        except ImportError:
            raise NotSupportedError(f"this data needs `pip install {family}`") from None
    if kind := KIND_OF_NAME.get(name):
        return kind
    if name.startswith(REGISTERED):
        raise ProtocolError(
            f"no class is registered here as {name.removeprefix(REGISTERED)[:200]!r}; call "
            "aiocomm.register_type for it in this process too"
        )
    raise ProtocolError(f"this release of aiocomm does not know {name[:200]!r}")


@functools.cache
def _load(family: str) -> None:
    for kind in importlib.import_module(f"aiocomm.datatypes.{family}_kinds").KINDS:
        KIND_OF_NAME[kind.name] = kind
        KIND_OF_CLASS.setdefault(kind.cls, kind)  # A user's own way of sending it comes first.
