"""Packs a pool's calls, and finds the definitions that they need."""

from __future__ import annotations

import linecache
import threading
import types
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from aiocomm.pools.values import functions, mirror
from aiocomm.pools.values.call_pickler import CallPickler
from aiocomm.pools.values.definitions import Code, Definition, Global, ImportPath, Installer, Watch
from aiocomm.pools.values.forms import CallParts, Key, Packed, Revision
from aiocomm.pools.values.plain import pack_plain_arguments

_T = TypeVar("_T")

# A program may make functions and classes without end, so each cache starts again at this size.
_MOST_CACHED = 1024
_TARGET_TYPES = frozenset({types.FunctionType, types.BuiltinFunctionType, type})


_Look: TypeAlias = tuple[Sequence[Revision], Watch | None]
"""The current revisions, each after those that it uses, and what shows that they still are."""


class _Target:
    """A function's pickle, which a process loads only once."""

    def __init__(self, data: bytes | None, uses: Sequence[Definition]) -> None:
        self.data = data
        self.uses = uses
        self.last_look: _Look = (), None


class Catalog:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._path = ImportPath()
        self._named: dict[Key, Definition] = {}
        self._code: dict[int, Code] = {}  # The key is the id of the function or class.
        self._outlines: dict[tuple[int, int], tuple[Any, functions.Outline, list[Definition]]] = {}
        self._targets: dict[object, _Target] = {}
        self._no_target = _Target(None, ())
        self._spare_picklers: list[CallPickler] = []

    def pack_call(
        self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any], is_thorough: bool
    ) -> CallParts:
        """`function` is None for a method. With `is_thorough`, large globals are compared too."""
        target = self._no_target
        if type(function) in _TARGET_TYPES:
            target = self._targets.get(function) or self._pack_target(function)
            if target.data is not None:
                function = None
        packed = pack_plain_arguments(args) if function is None and not kwargs else None
        if packed is None:
            packed, uses = self._pack((args, kwargs, function))
            if uses:
                return target.data, packed, self._look([*target.uses, *uses], is_thorough)[0], None
        revisions, watch = target.last_look
        if watch is None or watch.has_changed():
            revisions, _ = target.last_look = self._look(target.uses, is_thorough)
        return target.data, packed, revisions, None

    def pack_item(self, item: object) -> tuple[Packed, Sequence[Revision]]:
        packed, uses = self._pack(item)
        return packed, self._look(uses, False)[0]

    def _pack_target(self, function: Any) -> _Target:
        """Pickle a function for many calls, unless it holds values that could change."""
        key = function
        if isinstance(function, types.BuiltinFunctionType):
            if not isinstance(function.__self__, types.ModuleType):
                return self._no_target
        elif isinstance(function, types.FunctionType) and not functions.is_found_by_name(function):
            if not functions.is_only_code(function):
                return self._no_target
            key = function.__code__, id(function.__globals__)  # It may be made anew for each call.
            if (known := self._targets.get(key)) is not None:
                return known
        (data, buffers), uses = self._pack(function)
        return self._no_target if buffers else _remember(self._targets, key, _Target(data, uses))

    def _pack(self, value: object, whole: object = None) -> tuple[Packed, Sequence[Definition]]:
        try:
            pickler = self._spare_picklers.pop()
        except IndexError:
            pickler = CallPickler(self)
        pickler.whole = whole
        packed = pickler.pack(value, True)
        uses, pickler.uses, pickler.whole = pickler.uses, [], None
        self._spare_picklers.append(pickler)
        return packed, uses

    def _look(self, uses: Iterable[Definition], is_thorough: bool) -> _Look:
        found: list[Definition] = []
        with self._lock:
            self._gather((self._path, *uses), is_thorough, set(), found)
            revisions = [each.revision for each in found if each.revision is not None]
            watches = [each.watch for each in found if each.watch is not None]
        if len(watches) < len(found):
            return revisions, None
        probes = [probe for watch in watches for probe in watch.probes]
        return revisions, Watch(probes, [seen for watch in watches for seen in watch.seen])

    def _gather(
        self,
        definitions: Iterable[Definition],
        is_thorough: bool,
        seen: set[Definition],
        found: list[Definition],
    ) -> None:
        for definition in definitions:
            if definition not in seen:
                seen.add(definition)
                definition.refresh(self._pack_definition, is_thorough)
                if definition.uses:
                    self._gather(definition.uses, is_thorough, seen, found)
                found.append(definition)

    def _pack_definition(self, value: object, whole: object) -> tuple[Packed, Sequence[Definition]]:
        return self._pack(value, whole if whole is not None else mirror.Absent)

    # The pickler asks for these.

    def known_code(self, value: object) -> Code | None:
        return self._code.get(id(value))

    def add_code(self, value: object) -> Code:
        with self._lock:
            return self.known_code(value) or _remember(self._code, id(value), Code(value))

    def global_named(self, namespace: dict[str, Any], name: str) -> Definition:
        key = namespace["__name__"], name
        with self._lock:
            known = self._named.get(key)
            if not (isinstance(known, Global) and known.namespace is namespace):
                known = self._named[key] = Global(namespace, name)
            return known

    def outline(self, function: types.FunctionType) -> tuple[functions.Outline, list[Definition]]:
        code, namespace = function.__code__, function.__globals__
        key = id(code), id(namespace)
        if (known := self._outlines.get(key)) is None:
            outline = functions.outline_of(function)
            uses = [self.global_named(namespace, name) for name in outline.global_names]
            # A notebook keeps its cells' text here, with no file time, and tracebacks need it.
            cached: Any = linecache.cache.get(code.co_filename, ())
            if cached[1:2] == (None,):
                source = Installer(mirror.set_source, code.co_filename, cached[2])
                uses.append(Definition(code.co_filename, source))
            known = _remember(self._outlines, key, ((code, namespace), outline, uses))
        return known[1], known[2]


def _remember(cache: dict[Any, _T], key: object, value: _T) -> _T:
    if len(cache) >= _MOST_CACHED:
        cache.clear()
    cache[key] = value
    return value
