"""Objects at the top of a script that pickle refuses, or whose identity it would lose.

A process that imported the script would make its own, so it is told to do that. Each is made once,
however many definitions refer to it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import secrets
import sys
import threading
import types
import typing
from collections.abc import Callable
from typing import Any

from aiocomm.pools.values.functions import can_import

_IS_REENTRANT = {type(threading.Lock()): False, type(threading.RLock()): True}
_PICKLING_METHODS = {"__reduce__", "__reduce_ex__", "__getstate__", "__slots__"}
_DISPATCHER_CODE = functools.singledispatch(repr).__code__  # type: ignore[attr-defined]

# Most of these cannot be referred to weakly. They are few and small.
_keys: dict[int, tuple[int, object]] = {}
_made: dict[int, object] = {}


def reduce_remade(value: Any) -> Any:
    """Return NotImplemented for any other object."""
    if (recipe := _recipe_for(value)) is None:
        return NotImplemented
    key, _ = _keys.setdefault(id(value), (secrets.randbits(62), value))
    return _make_once, (key, *recipe)


def _recipe_for(value: Any) -> tuple[Any, ...] | None:
    kind: Any = type(value)
    if kind in _IS_REENTRANT:
        return _make_lock, _IS_REENTRANT[kind]
    if kind is threading.local:
        return (kind,)
    if kind is contextvars.ContextVar:
        defaults = {}
        with contextlib.suppress(LookupError):
            defaults["default"] = contextvars.Context().run(value.get)
        return functools.partial(kind, **defaults), value.name
    if kind is typing.NewType:
        return kind, value.__name__, value.__supertype__
    if _is_sentinel(value):
        module = sys.modules.get(kind.__module__) if can_import(kind.__module__) else None
        # A library's own, such as `dataclasses.MISSING`, is there already.
        names = [name for name, found in getattr(module, "__dict__", {}).items() if found is value]
        return (getattr, module, names[0]) if names else (_make_sentinel, kind)
    return None


def _is_sentinel(value: object) -> bool:
    """Whether it has nothing but its identity."""
    kind = type(value)
    if kind is object:
        return True
    is_plain = kind.__bases__ == (object,) and _PICKLING_METHODS.isdisjoint(vars(kind))
    return is_plain and kind.__new__ is object.__new__ and getattr(value, "__dict__", None) == {}


def reduce_dispatcher(function: types.FunctionType) -> Any:
    """Reduce a function of `functools.singledispatch`, and return NotImplemented for another."""
    if function.__code__ is not _DISPATCHER_CODE:
        return NotImplemented
    attributes = vars(function)
    registry = dict(attributes["registry"])
    return functools.singledispatch, (attributes["__wrapped__"],), registry, None, None, _register


def _register(dispatcher: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _make_once(key: int, make: Callable[..., object], *arguments: object) -> object:
    if key not in _made:
        _made[key] = make(*arguments)
    return _made[key]


def _make_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _make_sentinel(kind: type) -> object:
    return object.__new__(kind)
