"""Saying what cannot be sent, where in the data it is, and what to do about it."""

from __future__ import annotations

import itertools
import json
from collections.abc import AsyncIterable, Generator, Sequence

from aiocomm.datatypes.kind import Kind

_LONGEST_KEY = 80
_SIGNS_OF_AN_ARRAY = ("shape", "__array__", "__array_ufunc__", "__matmul__")


def unsendable(value: object) -> TypeError:
    if isinstance(value, Generator | AsyncIterable):
        return TypeError(
            f"cannot send a {type(value).__name__} as data: to read a handler that is a generator, "
            "use stream() and not call(); to send items to a handler, pass one async iterable as "
            "an argument of its own"
        )
    return TypeError(
        f"cannot send a {type(value).__name__}: register its class with aiocomm.register_type in "
        "both processes, give both workers pickle=True, or send plain values and arrays"
    )


def check_is_plain_container(container: object) -> None:
    """Refuse a matrix or a table that only happens to be built on a list or a mapping."""
    cls = type(container)
    if any(hasattr(cls, sign) for sign in _SIGNS_OF_AN_ARRAY):
        raise TypeError(
            f"a {cls.__name__} would arrive as a plain list or dict, without its shape and "
            "arithmetic; register its class with aiocomm.register_type, or convert it"
        )


def locate(error: Exception, steps: Sequence[object], root: str = "data") -> None:
    """Make `error` say that it is about what `steps` lead to: indices, keys and kinds."""
    reason = vars(error).setdefault("_reason", str(error))
    vars(error)["_steps"] = steps
    path = spell_path(steps)
    error.args = (f"at {root}{path}: {reason}" if path else reason,)


def locate_in_call(error: Exception) -> None:
    """Restate a place in `[name, keywords, *arguments]`, or in a reply's `[result]`."""
    match vars(error).get("_steps"):
        case [0, *steps]:
            locate(error, steps, "result")
        case [1, *steps]:
            locate(error, steps, "kwargs")
        case [int(index), *steps]:
            locate(error, [index - 2, *steps], "args")


def spell_path(steps: Sequence[object], is_whole: bool = False) -> str:
    """Write `steps` as Python would. Long keys are cut short, unless it `is_whole`."""

    def spell(previous: object, step: object) -> str:
        if isinstance(step, Kind):
            return "" if step.has_attributes else f"<{step.cls.__name__}>"
        if isinstance(previous, Kind) and previous.has_attributes:
            return f".{step}"
        text = json.dumps(step, ensure_ascii=False) if isinstance(step, str) else repr(step)
        return f"[{text if is_whole or len(text) <= _LONGEST_KEY else text[:_LONGEST_KEY] + '...'}]"

    return "".join(itertools.starmap(spell, itertools.pairwise([None, *steps])))
