"""Importing this registers the `torch.distributed` backend "aiocomm". See docs/how-to/torch.md."""

import inspect
from datetime import timedelta
from typing import Any

from torch.distributed import Backend

from aiocomm.torch import compiled
from aiocomm.torch.in_python import stand_in_for
from aiocomm.torch.operations import Operations

__all__ = ["register"]


def register() -> None:
    """Register the backend "aiocomm" with `torch.distributed`, for CPU tensors.

    Importing `aiocomm.torch` does this already, so programs need not call it. It is the entry point
    for releases of torch that load backends by themselves.
    """
    Backend.register_backend("aiocomm", _make_backend, devices=["cpu"])


def _make_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    layer = compiled.load()  # This comes first, so that building it takes none of the timeout.
    operations = Operations(store, rank, size, timeout)
    if layer is None:
        return stand_in_for(operations)
    backend = layer.make_backend(operations)
    # A whole group can bear our name, but leaves no room for another device's backend. torch does
    # not pass on what the program asked for, so it is read from the caller, if it is there.
    asked_for = inspect.stack(0)[1].frame.f_locals.get("backend")
    return layer.make_group(store, backend) if asked_for == "aiocomm" else backend


register()
