"""Where a communicator's methods go when their fast path does not apply.

That is when the call comes from another thread, when the communicator is not open, or when an
argument is a mapping to reduce or is in GPU memory. The compiled methods call these by name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from aiocomm._fast import CommunicatorBase, Request
from aiocomm.collectives.mappings import MappingReduction
from aiocomm.errors import StateError
from aiocomm.keywords import ReduceOp

if TYPE_CHECKING:
    from aiocomm.collectives.on_device import DeviceCollectives

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


def when_usable(method: _F) -> _F:
    """Give a method in Python the check with which every compiled method begins."""

    @functools.wraps(method)
    def checked(self: SlowPaths, /, *args: object, **kwargs: object) -> object:
        if self._is_usable():
            return method(self, *args, **kwargs)
        return self._detour(checked, self, *args, **kwargs)

    return cast(_F, checked)


class SlowPaths(CommunicatorBase):
    """The part of `Communicator` on which its fast paths fall back."""

    _device_collectives: DeviceCollectives | None = None

    def _detour(self, method: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
        """Run `method` on the loop's thread, or raise an error that says why it cannot run."""
        if self._group is None:
            raise StateError("the communicator is not connected; use `async with`")
        self._engine.check_usable()
        if self._group.closed:
            raise StateError("the communicator is closed")
        return self._engine.call_on_thread(method, args, kwargs)

    def _reduce_mapping(
        self, name: str, x: Mapping[Any, Any], out: object, op: ReduceOp, root: int
    ) -> Request[Any]:
        if out is not None:
            raise TypeError(f"{name} of a mapping gives a new one, and takes no out")
        return MappingReduction(self, name, x, op, root).start()

    def _on_device(
        self, name: str, data: object, out: object, op: ReduceOp | None, root: int
    ) -> Request[Any]:
        """Start the collective `name`, which has an argument in GPU memory."""
        # This is imported at its first use, because it needs CuPy.
        from aiocomm.collectives.on_device import DeviceCollectives

        if self._device_collectives is None:
            self._device_collectives = DeviceCollectives(self)
        return self._device_collectives.start(name, data, out, op, root)
