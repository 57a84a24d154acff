"""Pickles that pass between `spawn` and its own children."""

from __future__ import annotations

import marshal
import types
from typing import IO, Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle drops the file's name, and with it the source lines in a traceback.
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dump(value: object, file: IO[bytes]) -> None:
    """Pickle `value`, with the code of any function or class that a child could not import."""
    _Pickler(file).dump(value)
    file.flush()
