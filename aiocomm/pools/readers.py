"""The async iterators that a pool and a client give, and what they have in common."""

from __future__ import annotations

from types import TracebackType
from typing import Any, Generic, Protocol, Self, TypeVar

from aiocomm._fast import Engine, critical

_T_co = TypeVar("_T_co", covariant=True)


class Source(Protocol):
    async def take(self) -> Any:
        """Return the next item, or raise `StopAsyncIteration`. Cancelling this loses no item."""

    def close(self) -> None:
        """Give up the rest. It is called in a critical section, and perhaps more than once."""


class Reader(Generic[_T_co]):
    """An async iterator and an async context manager, like a `Stream`.

    Leaving the `async with` block, calling `aclose` and dropping the last reference all close it.
    A cancelled `anext` loses no item.
    """

    def __init__(self, engine: Engine, source: Source) -> None:
        self._engine = engine
        self._source = source

    def __del__(self) -> None:
        if not (self._engine.closed or self._engine.forked):
            self._engine.call_from_finalizer(critical(self._source.close))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T_co:
        item: _T_co = await self._source.take()
        return item

    async def aclose(self) -> None:
        """Cancel what has not been read, without waiting for the other side.

        Cancellation:
            It never suspends, so it either has not begun or has finished.
        """
        if self._engine.is_on_thread():
            critical(self._source.close)()
        else:  # The garbage collector closes coroutines, at any moment and on any thread.
            self.__del__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        await self.aclose()
