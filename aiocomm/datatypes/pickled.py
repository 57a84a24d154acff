"""Anything else, for workers that have `pickle=True`. Its buffers travel beside the pickle."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from aiocomm.datatypes.kind import Kind
from aiocomm.errors import ProtocolError


def _dumps(value: object) -> tuple[bytes, list[Any]]:
    import cloudpickle  # Only a worker that pickles pays for the import.

    buffers: list[pickle.PickleBuffer] = []
    try:
        data = cloudpickle.dumps(value, 5, buffers.append)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"cannot send or pickle a {type(value).__name__}: {error}") from error
    return data, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def _loads(state: Any) -> Any:
    data, buffers = state
    return pickle.loads(data, buffers=buffers)


def refusal_to_unpickle(has_option: bool) -> ProtocolError:
    if not has_option:
        return ProtocolError("it is pickled, and this worker does not have pickle=True")
    return ProtocolError(
        "it is pickled, and came from a peer that is neither on this worker's shared memory nor "
        "behind a token or TLS"
    )


# It is in no registry, since the engine must first check that it is allowed.
PICKLED = Kind("pickle", object, _dumps, _loads)
