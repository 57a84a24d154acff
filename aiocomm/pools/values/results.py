"""Packing what a process gives back, and unpacking whatever has been packed."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiocomm._system.cpython.processes import remote_traceback
from aiocomm.errors import RemoteError
from aiocomm.pools.values import mirror
from aiocomm.pools.values.forms import Packed
from aiocomm.pools.values.plain import pack_plain_value

if TYPE_CHECKING:
    from aiocomm.pools.values.pickler import ValuePickler

_spare_picklers: list[ValuePickler] = []


def pack(value: object, copies: bool) -> Packed:
    if (plain := pack_plain_value(value, copies)) is not None:
        return plain
    if not _spare_picklers:
        from aiocomm.pools.values.pickler import ValuePickler

        _spare_picklers.append(ValuePickler())
    pickler = _spare_picklers.pop()
    packed = pickler.pack(value, copies)
    _spare_picklers.append(pickler)
    return packed


def unpack(packed: Sequence[Any]) -> Any:
    return pickle.loads(packed[0], buffers=packed[1])


def pack_error(error: BaseException) -> Packed:
    """Pack an exception, with a description that stands in for it if it cannot be rebuilt."""
    mirror.explain(error)
    frames = error.__traceback__
    while frames is not None and frames.tb_next and _is_ours(frames.tb_frame.f_globals):
        frames = frames.tb_next
    summary = traceback.TracebackException(type(error), error, frames)
    data, buffers = _faithful_pickle(error, str(summary))
    description = type(error).__qualname__, str(summary), "".join(summary.format())
    return pickle.dumps((data, *description), 5), buffers


def unpack_error(packed: Sequence[Any]) -> BaseException:
    data, type_name, text, trace = pickle.loads(packed[0])
    try:
        error: BaseException = unpack((data, packed[1]))
    except BaseException as failure:
        error = RemoteError(f"the call raised {type_name}: {text}", type_name, trace)
        if data:
            error.add_note(f"It could not be rebuilt here: {type(failure).__name__}: {failure}")
    # This is how a frozen dataclass allows it too.
    object.__setattr__(error, "__cause__", remote_traceback(trace))
    return error


def _is_ours(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("aiocomm.pools.")


def _faithful_pickle(error: BaseException, text: str) -> Packed:
    """Unpickling calls an exception's class with its `args`, which many classes do not expect."""
    fallback: Packed = b"", ()
    with contextlib.suppress(Exception):
        packed = pack(error, True)
        copy = unpack(packed)
        fallback = packed
        if str(copy) == text or type(error).__reduce__ is not BaseException.__reduce__:
            return packed
    with contextlib.suppress(Exception):
        attributes = {name: value for name, value in vars(error).items() if _can_pack(value)}
        arguments = tuple(value if _can_pack(value) else repr(value) for value in error.args)
        return pack(_WithoutConstructor(type(error), arguments, attributes), True)
    return fallback


def _can_pack(value: object) -> bool:
    try:
        pack(value, False)
    except Exception:
        return False
    return True


class _WithoutConstructor:
    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(
    kind: type[BaseException], arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    builtin = next(
        base
        for base in kind.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )
    error = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    vars(error).update(attributes)
    return error
