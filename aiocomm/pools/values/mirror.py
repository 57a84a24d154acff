"""The definitions that this process has had from its pool, and the functions that rebuild them.

The pool's own process uses this too, to recognise its functions and classes when they come back.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import linecache
import marshal
import pickle
import secrets
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aiocomm.pools.values.forms import Key, Revision

SCRIPT_NAMES = ("__main__", "__mp_main__")

keys_by_id: dict[int, int] = {}
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_kept: dict[int, object] = {}
_pending: dict[Key, Revision] = {}
_versions: dict[Key, int] = {}
_failures: dict[Key, str] = {}
_namespaces: dict[str, dict[str, Any]] = {}
_installed_globals: dict[Key, object] = {}


def key_of(value: object) -> int:
    """Return the number by which all processes know this function or class."""
    key = keys_by_id.get(id(value))
    if key is None:
        key = secrets.randbits(62)
        _remember(key, value)
    return key


def _remember(key: int, value: object) -> None:
    _objects[key], keys_by_id[id(value)] = value, key
    weakref.finalize(value, keys_by_id.pop, id(value), None).atexit = False


def receive(revisions: Iterable[Sequence[Any]], only_newer: bool = False) -> None:
    """Note revisions for `install`, each after those that it uses."""
    for revision in map(Revision._make, revisions):
        if not only_newer or revision.version > _versions.get(revision.key, 0):
            _versions[revision.key] = revision.version
            _pending.pop(revision.key, None)
            _pending[revision.key] = revision


def forget_objects() -> None:
    """Let go of the functions and classes that nothing else here holds."""
    _kept.clear()


def install() -> None:
    """Load what has been received. A failure is raised only when its definition is used."""
    if _pending:
        revisions = list(_pending.values())
        failed = [each for each in revisions if each.key in _pending and not _load(each)]
        for revision in failed:  # In a cycle, it may have needed one that came later.
            _load(revision)


def _load(revision: Revision) -> bool:
    key, _, data, buffers = revision
    _failures.pop(key, None)
    try:
        if isinstance(data, str):
            raise pickle.PicklingError(data)
        value = pickle.loads(data, buffers=buffers)
        if isinstance(key, tuple):
            _set_global(key, value)
    except Exception as error:
        _failures[key] = f"{type(error).__name__}: {error}"
        if isinstance(key, tuple):
            _set_global(key, Absent)
        return False
    finally:
        _pending.pop(key, None)
    return True


class Absent:
    """Stands for the value of a global, or the content of a cell, that has none."""


def _set_global(key: tuple[str, str], value: object) -> None:
    namespace, name = _namespace(key[0]), key[1]
    # A name that this process has assigned itself, as an initializer does, stays its own.
    if name.startswith("__") or namespace.get(name, Absent) is _installed_globals.get(key, Absent):
        _installed_globals[key] = namespace[name] = value
        if value is Absent:
            del namespace[name]


def _namespace(module: str) -> dict[str, Any]:
    if module in SCRIPT_NAMES:
        return vars(sys.modules["__main__"])
    return _namespaces.setdefault(module, {"__name__": module, "__builtins__": builtins})


def explain(error: BaseException) -> None:
    """Add a note to a `NameError` that comes of a global which could not be sent."""
    for key, reason in _failures.items():
        if isinstance(error, NameError) and isinstance(key, tuple) and key[1] == error.name:
            error.add_note(
                f"The global {error.name!r} could not be sent to this process ({reason}). "
                "Make it in the pool's setup or the executor's initializer."
            )


# Pickles name the functions below.


def look_up(key: int) -> Any:
    if key in _pending:
        _load(_pending[key])
    if key in _failures:
        raise pickle.UnpicklingError(f"a function or class could not be sent ({_failures[key]})")
    return _objects[key]


def adopt(key: int, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return the object for `key`, which its pickle will now fill in."""
    _pending.pop(key, None)
    if (value := _objects.get(key)) is None:
        _remember(key, value := make(*arguments))
    _kept[key] = value
    return value


_load_code = functools.lru_cache(1024)(marshal.loads)


def make_function(
    code: bytes, module: str, package: str | None, is_library: bool, submodules: Sequence[str]
) -> types.FunctionType:
    for name in submodules:
        importlib.import_module(name)
    namespace = vars(importlib.import_module(module)) if is_library else _namespace(module)
    if not is_library:
        namespace["__package__"] = package  # for relative imports
    loaded = _load_code(code)
    cells = tuple(types.CellType() for _ in loaded.co_freevars)
    return types.FunctionType(loaded, namespace, None, None, cells)


def fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    code, contents, attributes = state
    function.__code__ = _load_code(code)
    for cell, content in zip(function.__closure__ or (), contents, strict=True):
        if content is not Absent:
            cell.cell_contents = content
    for name, value in attributes.items():
        setattr(function, name, value)


def make_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def set_source(filename: str, lines: list[str]) -> None:
    linecache.cache[filename] = sum(map(len, lines)), None, lines, filename


def extend_path(entries: list[str]) -> None:
    sys.path[:] = dict.fromkeys([*entries, *sys.path])
    importlib.invalidate_caches()
