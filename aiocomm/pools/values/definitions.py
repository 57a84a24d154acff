"""The kinds of thing that each process needs only once, and how a change in each is noticed."""

from __future__ import annotations

import itertools
import logging
import operator
import re
import sys
import time
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from aiocomm.pools.values import mirror
from aiocomm.pools.values.forms import Key, Packed, Revision, size_of
from aiocomm.pools.values.functions import content_of, is_found_by_name
from aiocomm.pools.values.mirror import Absent
from aiocomm.pools.values.plain import ATOMS

LARGE_GLOBAL_BYTES = 64 << 10
_WARN_AFTER_SECONDS = 2.0

_UNCHANGING = (type, types.ModuleType, types.BuiltinFunctionType, logging.Logger, re.Pattern)
_FUNCTION_PARTS = "__code__", "__defaults__", "__kwdefaults__"
_versions = itertools.count(1)

Probe: TypeAlias = Callable[[], object]
Packer: TypeAlias = Callable[[object, object], tuple[Packed, Sequence["Definition"]]]
"""Takes a value and the function or class to pickle whole. Also gives the definitions it uses."""


class Watch(NamedTuple):
    """Notices a change without pickling: each probe must give the same object as it did."""

    probes: list[Probe]
    seen: list[object]

    def has_changed(self) -> bool:
        return any(map(operator.is_not, map(operator.call, self.probes), self.seen))


class Definition:
    """By itself, it is something that does not change, and whose pickle installs it.

    Attributes:
        watch: None if only pickling it again can show whether `revision` is current.
    """

    def __init__(self, key: Key, value: object) -> None:
        self.key = key
        self.value = value
        self.revision: Revision | None = None
        self.uses: Sequence[Definition] = ()
        self.watch: Watch | None = None

    def refresh(self, pack: Packer, is_thorough: bool) -> None:
        """Make a new revision if it has changed. `is_thorough` allows a slow look."""
        if self.revision is None:
            self.revision, self.watch = self._revise(pack, self.value), Watch([], [])

    def _revise(self, pack: Packer, value: object, whole: object = None) -> Revision:
        try:
            packed, self.uses = pack(value, whole)
        except Exception as error:
            self.uses = ()
            return Revision(self.key, next(_versions), f"{type(error).__name__}: {error}", ())
        return Revision(self.key, next(_versions), *packed)


class Installer:
    """Unpickling it calls `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class ImportPath(Definition):
    def __init__(self) -> None:
        super().__init__("sys.path", None)

    def refresh(self, pack: Packer, is_thorough: bool) -> None:
        if self.watch is None or self.watch.has_changed():
            entries = list(sys.path)
            names = [entry for entry in entries if isinstance(entry, str)]
            self.revision = self._revise(pack, Installer(mirror.extend_path, names))
            self.watch = Watch([lambda: sys.path == entries], [True])


class Code(Definition):
    """A function or a class. It has changed when any of its attributes is another object."""

    def __init__(self, value: object) -> None:
        super().__init__(mirror.key_of(value), value)

    def refresh(self, pack: Packer, is_thorough: bool) -> None:
        if self.watch is None or self.watch.has_changed():
            value, attributes = self.value, vars(self.value)
            self.revision = self._revise(pack, value, value)  # This may add an attribute.
            count = len(attributes)
            probes: list[Probe] = [lambda: len(attributes) == count]
            probes += [partial(attributes.get, name) for name in list(attributes)]
            if isinstance(value, types.FunctionType):
                probes += [partial(getattr, value, name) for name in _FUNCTION_PARTS]
                probes += [partial(content_of, cell) for cell in value.__closure__ or ()]
            self.watch = Watch(probes, [probe() for probe in probes])


class Global(Definition):
    """It has changed when it is another object, or when it pickles differently."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        super().__init__((namespace["__name__"], name), Absent)
        self.namespace = namespace
        self._probe = partial(namespace.get, name, Absent)
        self._name = name
        self._is_large = False
        self._seconds_comparing = 0.0
        self.watch = Watch([self._probe], [Absent])

    def refresh(self, pack: Packer, is_thorough: bool) -> None:
        value = self._probe()
        is_same = value is self.value
        if is_same and (self.watch is not None or (self._is_large and not is_thorough)):
            return
        started, uses = time.perf_counter(), self.uses
        revision = self._revise(pack, value)
        if is_same and isinstance(revision.data, str):
            # A queue of `multiprocessing` can be pickled only for a setup, so keep that revision.
            self.uses, self.watch = uses, Watch([self._probe], [value])
            return
        if is_same and self._is_large:
            self._note_comparison(time.perf_counter() - started)
        if not (is_same and self.revision and _have_same_content(revision, self.revision)):
            self.revision = revision
        can_change = isinstance(revision.data, bytes) and not _is_unchanging(value)
        self._is_large = size_of(revision[2:]) > LARGE_GLOBAL_BYTES
        self.watch = None if can_change else Watch([self._probe], [value])
        self.value = value

    def _note_comparison(self, seconds: float) -> None:
        before = self._seconds_comparing
        self._seconds_comparing += seconds
        if before < _WARN_AFTER_SECONDS <= self._seconds_comparing:
            logging.getLogger("aiocomm.pool").warning(
                "looking for changes in the large global %r takes %.1f ms at a call; make it in "
                "the pool's setup or the executor's initializer",
                self._name,
                1000 * seconds,
            )


def _is_unchanging(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return ATOMS.issuperset(map(type, value))  # type: ignore[call-overload]
    if isinstance(value, types.FunctionType):
        return is_found_by_name(value)
    return type(value) in ATOMS or isinstance(value, _UNCHANGING)


def _have_same_content(first: Revision, second: Revision) -> bool:
    # Equal buffers share their snapshot. Those that are too small for that are in the pickle.
    return first.data == second.data and all(map(operator.is_, first.buffers, second.buffers))
