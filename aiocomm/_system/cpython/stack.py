"""Where threads and tasks are, as lists of places with the innermost first."""

from __future__ import annotations

import asyncio
import io
import struct
import sys
import traceback
from typing import Any, NamedTuple

_PAIR = struct.Struct("=ii")
_ENCODINGS = {1: "latin-1", 2: "utf-16", 4: "utf-32"}


class Place(NamedTuple):
    function: str
    file: str
    line: int


def of_threads() -> dict[int, list[Place]]:
    """Return each thread's stack, by its `threading.get_ident()`."""
    return {
        thread: [_place(frame, line) for frame, line in traceback.walk_stack(innermost)]
        for thread, innermost in sys._current_frames().items()
    }


def of_task(task: asyncio.Task[Any]) -> list[Place]:
    """Follow what a suspended task awaits. `Task.get_stack` gives only the outermost frame."""
    places = []
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        places.append(_place(frame, frame.f_lineno))
        awaited = getattr(awaited, "cr_await", None)
    return places[::-1]


def read_copy(data: bytes) -> list[Place]:
    """Read what `stack.c` has copied in another process."""
    stream, places = io.BytesIO(data), []

    def items() -> tuple[bytes, str]:
        count, width = _PAIR.unpack(stream.read(_PAIR.size))
        return stream.read(count * width), _ENCODINGS.get(width, "latin-1")

    while head := stream.read(_PAIR.size):
        first_line, offset = _PAIR.unpack(head)
        function, file = (text.decode(encoding, "replace") for text, encoding in (items(), items()))
        # Every supported Python has the same format for its table of lines.
        code = items.__code__.replace(co_linetable=items()[0], co_firstlineno=max(first_line, 0))
        lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
        places.append(Place(function, file, next(lines, first_line)))
    return places


def _place(frame: Any, line: int | None) -> Place:
    return Place(frame.f_code.co_name, frame.f_code.co_filename, line or 0)
