"""`register_type`, and the classes that need no functions of their own."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import operator
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from aiocomm.datatypes.checks import checked_dict
from aiocomm.datatypes.kind import Kind
from aiocomm.datatypes.registry import KIND_OF_CLASS, KIND_OF_NAME, REGISTERED

_Class = TypeVar("_Class", bound=type)

_ENGINES_OWN = (
    type(None),
    bool,
    int,
    float,
    str,
    bytes,
    list,
    tuple,
    dict,
    set,
    frozenset,
    np.ndarray,
)
_SCRIPTS = ("__main__", "__mp_main__")
_MODEL_SLOTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")

MADE_BY_SCRIPT: dict[str, tuple[Any, ...]] = {}
"""The arguments by name, for ranks that import the script's modules but do not run it."""


def register_type(
    cls: _Class,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
    *,
    name: str | None = None,
) -> _Class:
    """Let instances of exactly `cls` be sent, and arrive as that class.

    Call it in the sender and in the receiver. It holds for every worker of the process. What a
    script or a notebook registers also holds in the ranks of its `spawn` and `aiocomm.dask.run`.

    Example:
        ```python
        @aiocomm.register_type
        @dataclasses.dataclass
        class Batch:
            step: int
            images: np.ndarray

        aiocomm.register_type(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))
        ```

    Args:
        cls: The class. A dataclass, an enum, a named tuple or a pydantic model needs no functions.
        encode: Turns an instance into sendable data, whose arrays are not copied.
        decode: Makes an instance from that data. If it raises, that one receive fails.
        name: What the two sides call the class. The default is its `__qualname__`.

    Returns:
        `cls`, so that this works as a decorator.

    Raises:
        TypeError: `cls` is no class or is sent natively, or it lacks one of its two functions.
        ValueError: Another class has this name. A class that is defined again replaces itself.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not a {type(cls).__name__}")
    if cls in _ENGINES_OWN:
        raise TypeError(f"a {cls.__name__} is sent as it is, and cannot be registered")
    name = cls.__qualname__ if name is None else name
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not a {type(name).__name__}")
    if encode is None and decode is None:
        kind = _usual_kind(REGISTERED + name, cls)
    elif callable(encode) and callable(decode):
        kind = Kind(REGISTERED + name, cls, encode, decode)
    else:
        raise TypeError("encode and decode must both be functions, or both be left out")
    if (taken := KIND_OF_NAME.get(kind.name)) and not _is_defined_again(cls, taken.cls):
        raise ValueError(
            f"{name!r} is the name of {taken.cls.__module__}.{taken.cls.__qualname__} already; "
            "pass another as name="
        )
    KIND_OF_NAME[kind.name] = KIND_OF_CLASS[cls] = kind
    if (frame := inspect.currentframe()) and frame.f_back and _is_script(frame.f_back.f_globals):
        MADE_BY_SCRIPT[name] = cls, encode, decode
    return cls


def register_as_script_did(registered: dict[str, tuple[Any, ...]]) -> None:
    """Take over another process's `MADE_BY_SCRIPT`, also for the processes that this one starts."""
    for name, arguments in registered.items():
        register_type(*arguments, name=name)
    MADE_BY_SCRIPT.update(registered)


def _is_script(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__") in _SCRIPTS


def _is_defined_again(cls: type, earlier: type) -> bool:
    """As it is when a notebook's cell runs twice, or a script is also imported."""
    modules = {cls.__module__, earlier.__module__}.difference(_SCRIPTS)
    return cls.__qualname__ == earlier.__qualname__ and len(modules) <= 1


def _usual_kind(name: str, cls: Any) -> Kind:
    pydantic = sys.modules.get("pydantic")
    if issubclass(cls, enum.Flag):
        return Kind(name, cls, operator.attrgetter("value"), cls)
    if issubclass(cls, enum.Enum):  # By name, since its values need not be sendable.
        return Kind(name, cls, operator.attrgetter("name"), _by_name(cls))
    if dataclasses.is_dataclass(cls):
        return _dataclass_kind(name, cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _named_tuple_kind(name, cls)
    if pydantic is not None and issubclass(cls, pydantic.BaseModel):
        return _model_kind(name, cls)
    raise TypeError(
        f"{cls.__name__} is no dataclass, enum, named tuple or pydantic model, so it needs the "
        "functions encode and decode"
    )


def _by_name(cls: Any) -> Callable[[Any], Any]:
    def decode(name: Any) -> Any:
        if name not in cls.__members__:
            raise ValueError(f"{cls.__name__} has no member {name!r:.200} here")
        return cls[name]

    return decode


# Like pickle, these restore an instance without running its constructor, which has run already.


def _dataclass_kind(name: str, cls: Any) -> Kind:
    if issubclass(cls, _ENGINES_OWN):
        raise TypeError(f"{cls.__name__} holds more than its fields, so it needs encode and decode")
    fields = tuple(field.name for field in dataclasses.fields(cls))

    def encode(instance: Any) -> dict[str, Any]:
        return {field: getattr(instance, field) for field in fields}

    def refuse(state: Any) -> Any:
        raise _other_fields(cls, fields, checked_dict(state))

    return Kind(name, cls, encode, refuse, has_attributes=True, fields=fields)


def _named_tuple_kind(name: str, cls: Any) -> Kind:
    fields = frozenset(cls._fields)

    def decode(state: Any) -> Any:
        if checked_dict(state).keys() != fields:
            raise _other_fields(cls, fields, state)
        return cls._make(map(state.get, cls._fields))

    return Kind(name, cls, cls._asdict, decode, has_attributes=True)


def _model_kind(name: str, cls: Any) -> Kind:
    """The state also has what pydantic keeps beside the fields, under its names for that."""

    def encode(model: Any) -> dict[str, Any]:
        return {field: model.__dict__[field] for field in cls.model_fields} | {
            slot: getattr(model, slot, None) for slot in _MODEL_SLOTS
        }

    def decode(state: Any) -> Any:
        slots = {slot: checked_dict(state).pop(slot) for slot in _MODEL_SLOTS}
        if state.keys() != cls.model_fields.keys():
            raise _other_fields(cls, cls.model_fields, state)
        model = cls.__new__(cls)
        model.__setstate__({"__dict__": state, **slots})
        return model

    return Kind(name, cls, encode, decode, has_attributes=True)


def _other_fields(cls: type, fields: Collection[str], state: Collection[Any]) -> ValueError:
    theirs = str(sorted(map(str, state)))[:500]
    return ValueError(
        f"{cls.__name__} has the fields {sorted(fields)} here, and {theirs} at the sender"
    )
