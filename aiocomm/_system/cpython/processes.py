"""The private parts of the standard library that a pool needs, to stand in for its own pools."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

CachedFunction = functools._lru_cache_wrapper


def interpreter_flags() -> list[str]:
    """The options, such as `-O` and `-W`, that start another interpreter like this one."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return flags


def before_threads_are_joined(function: Callable[[], object]) -> None:
    """Like `atexit.register`, but it runs while threads can still start, in any process.

    Raises:
        RuntimeError: That moment has passed.
    """
    threading._register_atexit(function)  # type: ignore[attr-defined]


def remote_traceback(text: str) -> BaseException:
    """The cause that `ProcessPoolExecutor` gives an exception from another process."""
    from concurrent.futures.process import _RemoteTraceback

    return _RemoteTraceback(f'\n"""\n{text}"""')  # type: ignore[arg-type]


def multiprocessing_reducer(kind: type) -> Callable[[Any], Any] | None:
    """How `multiprocessing` pickles one of its own objects that `pickle` cannot, such as a pipe."""
    if (reduction := sys.modules.get("multiprocessing.reduction")) is None:
        return None
    reducer: Callable[[Any], Any] | None = reduction.ForkingPickler._extra_reducers.get(kind)
    module = getattr(reducer, "__module__", None) or ""
    return (
        reducer if module.startswith("multiprocessing.") and module != reduction.__name__ else None
    )


class InheritedDescriptor(NamedTuple):
    number: int

    def detach(self) -> int:
        return self.number


class _Starter:
    DupFd = InheritedDescriptor

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return descriptor


@contextlib.contextmanager
def pickling_for_new_process() -> Iterator[list[int]]:
    """Let `multiprocessing`'s queues and locks be pickled. Yields the descriptors to pass on."""
    from multiprocessing import context

    descriptors: list[int] = []
    context.set_spawning_popen(_Starter(descriptors))  # type: ignore[arg-type]
    try:
        yield descriptors
    finally:
        context.set_spawning_popen(None)


class MultiprocessingState(NamedTuple):
    """What a process needs in order to use its parent's managers and shared memory."""

    key: bytes
    tracker: int | None
    """The descriptor of the resource tracker. Another tracker would unlink what a child opens."""

    @classmethod
    def of_this_process(cls) -> MultiprocessingState:
        from multiprocessing import current_process, resource_tracker

        tracker = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
        return cls(bytes(current_process().authkey), tracker)

    def adopt(self) -> None:
        import multiprocessing

        multiprocessing.current_process().authkey = self.key
        if self.tracker is not None:
            from multiprocessing import resource_tracker

            resource_tracker._resource_tracker._fd = self.tracker  # type: ignore[attr-defined]
