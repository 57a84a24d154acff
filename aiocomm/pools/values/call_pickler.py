"""The pickler for what a pool sends, which decides what is a definition."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any, Protocol

import cloudpickle

from aiocomm._system.cpython.processes import CachedFunction
from aiocomm.pools.values import functions, mirror, remade
from aiocomm.pools.values.definitions import Code, Definition
from aiocomm.pools.values.pickler import ValuePickler


class Definitions(Protocol):
    def known_code(self, value: object) -> Code | None: ...
    def add_code(self, value: object) -> Code: ...
    def global_named(self, namespace: dict[str, Any], name: str) -> Definition: ...
    def outline(
        self, function: types.FunctionType
    ) -> tuple[functions.Outline, list[Definition]]: ...


class CallPickler(ValuePickler):
    """Refers to definitions by number, and notes which it has met.

    Attributes:
        whole: The function or class to pickle itself. It is None for a call's own values.
    """

    def __init__(self, catalog: Definitions) -> None:
        super().__init__()
        self._catalog = catalog
        self.uses: list[Definition] = []
        self.whole: object = None

    def reduce_code(self, value: Any) -> Any:
        kind = type(value)
        if not (kind is types.FunctionType or kind is CachedFunction or issubclass(kind, type)):
            return NotImplemented if self.whole is None else remade.reduce_remade(value)
        definition = self._catalog.known_code(value)
        if definition is None and value is not self.whole:
            reduced = self._reduce_by_value(value)
            if reduced is NotImplemented:
                return self.by_name(value)
            if not _is_definition(value, reduced):
                return reduced
            definition = self._catalog.add_code(value)
        if definition is not None and value is not self.whole:
            self.uses.append(definition)
            return mirror.look_up, (definition.key,)
        make, arguments, *rest = self._reduce_by_value(value)
        name, module = value.__name__, sys.modules.get(value.__module__)
        # The process may look it up by name, as `pickle` does.
        if module is not None and getattr(module, name, None) is value:
            self.uses.append(self._catalog.global_named(vars(module), name))
        return mirror.adopt, (mirror.key_of(value), make, arguments), *rest

    def _reduce_by_value(self, value: Any) -> Any:
        """Return NotImplemented if a process can import it."""
        name = getattr(value, "__module__", None)
        can_import = isinstance(name, str) and functions.can_import(name)
        if type(value) is CachedFunction:
            if can_import and functions.is_found_by_name(value):
                return NotImplemented
            return mirror.make_cached_function, (value.__wrapped__, value.cache_parameters())
        if not can_import and name != "__main__" and name in sys.modules:
            _pickle_by_value(sys.modules[name])
        is_ours = type(value) is types.FunctionType and functions.has_module_globals(value)
        if not is_ours or (can_import and functions.is_found_by_name(value)):
            return cloudpickle.Pickler.reducer_override(self, value)
        if (dispatcher := remade.reduce_dispatcher(value)) is not NotImplemented:
            return dispatcher
        outline, uses = self._catalog.outline(value)
        self.uses += uses
        return functions.reduce_function(value, outline)


_pickle_by_value = functools.cache(cloudpickle.register_pickle_by_value)


def _is_definition(value: Any, reduced: Any) -> bool:
    """Whether it should stay one object in a process. Other functions go with each call."""
    if isinstance(value, type):
        return len(reduced) > 2  # Otherwise it is built in, like the type of None.
    return "." not in getattr(value, "__qualname__", ".") and functions.is_found_by_name(value)
