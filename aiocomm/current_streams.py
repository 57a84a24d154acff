"""Which CUDA streams were current when a call was made.

A current stream belongs to a thread and to a moment. A call may come from another thread than the
loop's, and may look at its arrays only later. This imports neither CuPy nor torch.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")


class Streams(NamedTuple):
    """Each library's current stream, by device."""

    cupy: list[Any]
    torch: list[Any]


class _Borrowed(threading.local):
    streams: Streams | None = None


_borrowed = _Borrowed()


def current() -> Streams:
    """Return this thread's streams, or those that it stands in for. This opens no context."""
    if _borrowed.streams is not None:
        return _borrowed.streams
    streams = Streams([], [])
    if (cupy := sys.modules.get("cupy")) is not None:
        with contextlib.suppress(RuntimeError):  # The machine has no GPU.
            devices = range(cupy.cuda.runtime.getDeviceCount())
            streams.cupy.extend(map(cupy.cuda.get_current_stream, devices))
    if (cuda := sys.modules.get("torch.cuda")) is not None and cuda.is_initialized():
        streams.torch.extend(map(cuda.current_stream, range(cuda.device_count())))
    return streams


def of_cupy(device: int) -> Any:
    streams = _borrowed.streams and _borrowed.streams.cupy
    return streams[device] if streams else sys.modules["cupy"].cuda.get_current_stream(device)


def of_torch(device: int) -> Any:
    streams = _borrowed.streams and _borrowed.streams.torch
    return streams[device] if streams else sys.modules["torch"].cuda.current_stream(device)


@contextlib.contextmanager
def standing_in_for(streams: Streams) -> Iterator[None]:
    """The block must not await."""
    outer, _borrowed.streams = _borrowed.streams, streams
    try:
        yield
    finally:
        _borrowed.streams = outer


def with_these_streams(function: Callable[[], _T]) -> Callable[[], _T]:
    """Wrap a function that another thread will call for this one."""
    streams = current()
    return standing_in_for(streams)(function) if any(streams) else function
