"""`Executor`: a pool behind the interface of `concurrent.futures`."""

from __future__ import annotations

import collections
import concurrent.futures
import itertools
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

from aiocomm._system.cpython.processes import before_threads_are_joined
from aiocomm.errors import StateError
from aiocomm.pools import sizing
from aiocomm.pools.executor_thread import ExecutorThread
from aiocomm.pools.futures import FutureCall, as_broken
from aiocomm.pools.supervisor import Supervisor
from aiocomm.transports.forking import in_forked_child

_P = ParamSpec("_P")
_T = TypeVar("_T")

_threads: set[ExecutorThread] = set()
_is_exiting = False


class Executor(concurrent.futures.Executor):
    """A replacement for `ProcessPoolExecutor`. It needs no event loop, and any thread may use it.

    It also takes lambdas and a notebook's functions, and a script needs no `__main__` guard. A
    process that dies fails only its own call, and is replaced. The first `submit` starts the
    processes.

    ```python
    with aiocomm.Executor(2) as executor:
        assert executor.submit(pow, 2, 10).result() == 1024
    ```

    Args:
        max_workers: The number of processes. The default is one for each core that this process
            may use, within its affinity and its control group's quota.
        initializer: A function that each process calls before its first call. If it raises, every
            call fails with `BrokenProcessPool`.
        initargs: The arguments of `initializer`.

    Raises:
        ValueError: `max_workers` is out of range.
        TypeError: `initializer` is not callable.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        # Libraries such as Dask read this attribute of the standard executors.
        self._max_workers = sizing.read_size("max_workers", max_workers)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._initializer, self._initargs = initializer, tuple(initargs)
        self._variables: dict[str, str] | None = None
        self._lock = threading.RLock()
        self._thread: ExecutorThread | None = None
        self._is_shut_down = self._is_forked = False

    def __reduce__(self) -> Any:
        raise TypeError("an executor cannot be sent to another process")

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self._kill()
        self.shutdown()
        return False

    def submit(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> concurrent.futures.Future[_T]:
        """Run `fn(*args, **kwargs)` in a process that is free.

        The arguments are copied before this returns, so the caller may then change them. While
        the copies of unfinished calls come to more than 256 MiB, it first waits for calls to end.
        It does not wait on an event loop, or if none has ended in a second of waiting.

        Args:
            fn: Any callable. An async function is run to its end.
            *args: Anything that can be pickled.
            **kwargs: The same.

        Returns:
            A future, whose `cancel` succeeds until a process has started the call. If that process
            dies, its exception is both a `PeerFailedError` and a `BrokenProcessPool`.

        Raises:
            RuntimeError: The executor has been shut down, or belongs to the parent process.
            BrokenProcessPool: Its processes cannot start.
        """
        thread = self._thread or self._start()
        thread.copies.wait_for_room()
        supervisor = thread.supervisor
        try:
            if fn is None:
                raise TypeError("'NoneType' object is not callable")
            parts = supervisor.catalog.pack_call(fn, args, kwargs, not thread.unfinished)
        except Exception as error:
            self._check_open()
            failed: concurrent.futures.Future[_T] = concurrent.futures.Future()
            failed.set_exception(error)
            return failed
        call = FutureCall(parts, thread)
        with self._lock:
            if self._is_shut_down or _is_exiting:
                self._check_open()
            if supervisor.make_refusal is not None:
                raise as_broken(supervisor.make_refusal())
            thread.submit(call)
        return call.future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Like the built-in `map`, with the calls spread over the processes.

        Args:
            fn: Any callable.
            *iterables: One for each argument of `fn`.
            timeout: The seconds from now within which every result must come.
            chunksize: How many items go to a process as one call. Small calls are sent in batches
                anyway, so this helps only those of a few microseconds.
            buffersize: The most chunks whose results have not been read. By default the iterables
                are read to their end before this returns, so give it for endless ones.

        Returns:
            The results in order. Closing the iterator cancels the calls that have not started.

        Raises:
            ValueError: `chunksize` or `buffersize` is less than 1.
            TimeoutError: From the iterator, when `timeout` has passed.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        deadline = None if timeout is None else time.monotonic() + timeout
        rows = zip(*iterables, strict=False)
        if chunksize == 1:
            rest: Iterator[concurrent.futures.Future[Any]] = (self.submit(fn, *row) for row in rows)
        else:
            chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
            rest = (self.submit(_run_chunk, fn, chunk) for chunk in chunks)
        futures = collections.deque(itertools.islice(rest, buffersize))
        return _results_of(futures, rest, deadline, chunksize > 1)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no new calls, and end the processes once the calls have finished.

        Args:
            wait: Whether to wait for that. Ctrl-C during the wait kills the processes.
            cancel_futures: Whether to cancel the calls that are waiting for a process to be free.
                The oldest `max_workers` are not waiting, even if the processes are still starting.
        """
        with self._lock:
            self._is_shut_down = True
        if (thread := self._thread) is None:
            return
        if cancel_futures:
            thread.cancel_after(self._max_workers)
        thread.finish()
        if wait:
            thread.join()

    def _check_open(self) -> None:
        if _is_exiting:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        if self._is_forked:
            raise StateError(
                "this executor belongs to the parent process; make a new one after fork"
            )
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _start(self) -> ExecutorThread:
        with self._lock:
            self._check_open()
            if self._thread is None:
                setup = None if self._initializer is None else _initialize
                variables = self._variables or sizing.thread_limits(self._max_workers)
                args = self._initializer, self._initargs
                # A thread that spins would hold the GIL, which the program needs.
                supervisor = Supervisor(
                    self._max_workers, setup, args, 1, {}, variables, spins=False
                )
                thread = ExecutorThread(supervisor)
                _threads.add(thread)
                thread.outcome.add_done_callback(lambda _: _threads.discard(thread))
                weakref.finalize(self, thread.finish).atexit = False
                in_forked_child(self, Executor._disown)
                thread.start()
                self._thread = thread
            return self._thread

    def _kill(self) -> None:
        """Cancel what has not started, and kill the processes."""
        self.shutdown(wait=False)
        if self._thread is not None:
            self._thread.cancel_after(0)
            self._thread.kill()

    def _disown(self) -> None:
        self._lock = threading.RLock()
        self._thread, self._is_shut_down, self._is_forked = None, True, True


def _initialize(initializer: Callable[..., object], arguments: tuple[Any, ...]) -> Any:
    try:
        return initializer(*arguments)
    except BaseException:
        logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
        raise


def _run_chunk(function: Callable[..., _T], chunk: list[tuple[Any, ...]]) -> list[_T]:
    return [function(*arguments) for arguments in chunk]


def _results_of(
    futures: collections.deque[concurrent.futures.Future[Any]],
    rest: Iterator[concurrent.futures.Future[Any]],
    deadline: float | None,
    are_chunks: bool,
) -> Iterator[Any]:
    try:
        while futures:
            futures.extend(itertools.islice(rest, 1))
            futures[0].result(None if deadline is None else deadline - time.monotonic())
            # They are popped, so that nothing here keeps a result that has been yielded.
            results = futures.popleft().result() if are_chunks else [futures.popleft().result()]
            results.reverse()
            while results:
                yield results.pop()
    finally:
        for future in reversed(futures):
            future.cancel()


def _finish_at_exit() -> None:
    """Run the calls that are left, as the standard executor does, unless Ctrl-C is the cause."""
    global _is_exiting
    _is_exiting = True
    threads = list(_threads)
    try:
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            for thread in threads:
                thread.finish()
            for thread in threads:
                thread.join()
    finally:
        for thread in threads:
            thread.kill()
        for thread in threads:
            thread.join()


os.register_at_fork(after_in_child=_threads.clear)
try:
    before_threads_are_joined(_finish_at_exit)
except RuntimeError:
    _is_exiting = True
