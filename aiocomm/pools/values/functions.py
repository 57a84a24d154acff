"""What a process can import, and how a function that it cannot is sent."""

from __future__ import annotations

import contextlib
import dis
import functools
import marshal
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiocomm.pools.values import mirror

_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
)


def can_import(module_name: str) -> bool:
    """Whether another interpreter with this one's path would find the module."""
    return module_name not in mirror.SCRIPT_NAMES and _is_on_path(module_name)


@functools.cache
def _is_on_path(name: str) -> bool:
    if not str(getattr(sys.modules.get(name), "__file__", "")).endswith(".py"):
        return True
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return any(finder.find_spec(name.partition(".")[0], None) for finder in finders)


def is_found_by_name(value: Any) -> bool:
    """Whether its module has it under its own name, as `pickle` requires."""
    found = sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def has_module_globals(function: types.FunctionType) -> bool:
    name = function.__globals__.get("__name__")
    # multiprocessing runs a script in one namespace, and gives its module a copy.
    return name == "__mp_main__" or (
        isinstance(name, str)
        and getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    )


def is_only_code(function: types.FunctionType) -> bool:
    """Whether it holds no value of its own, but uses a module's globals."""
    values = function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)
    return not any(values) and has_module_globals(function)


class Outline(NamedTuple):
    """What all the functions that are made from one piece of code have in common."""

    arguments: tuple[Any, ...]
    """Those of `mirror.make_function`."""
    global_names: tuple[str, ...]
    """The globals to send. A library's function uses those of the library in the process."""


def outline_of(function: types.FunctionType) -> Outline:
    namespace, codes = function.__globals__, list(_with_nested(function.__code__))
    global_names = {
        instruction.argval: None
        for code in codes
        for instruction in dis.get_instructions(code)
        if instruction.opname in _GLOBAL_OPERATIONS
    }
    attribute_names = {name for code in codes for name in code.co_names}
    values = [*map(namespace.get, global_names), *_closure_of(function)]
    modules = [value.__name__ for value in values if isinstance(value, types.ModuleType)]
    submodules: list[str] = []
    while modules:  # `import a.b` binds only `a`, and `a` alone may not import `b`.
        parent = modules.pop()
        found = [name for part in attribute_names if (name := f"{parent}.{part}") in sys.modules]
        modules += found
        submodules += found
    module = namespace["__name__"]
    is_library = can_import(module) and str(namespace.get("__file__")).startswith(_libraries())
    code = marshal.dumps(function.__code__)
    arguments = code, module, namespace.get("__package__"), is_library, tuple(submodules)
    return Outline(arguments, () if is_library else tuple(global_names))


def reduce_function(function: types.FunctionType, outline: Outline) -> tuple[Any, ...]:
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES} | vars(function)
    with contextlib.suppress(NameError):  # From Python 3.14, reading them evaluates them.
        attributes["__annotations__"] = function.__annotations__
    state = outline.arguments[0], _closure_of(function), attributes
    return mirror.make_function, outline.arguments, state, None, None, mirror.fill_function


def content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return mirror.Absent


def _closure_of(function: types.FunctionType) -> list[Any]:
    return list(map(content_of, function.__closure__ or ()))


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.cache
def _libraries() -> tuple[str, ...]:
    folders = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    return tuple(f"{folder}/" for folder in folders)
