"""An operation of a process group, and the driver that starts and completes such operations."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from aiocomm._fast import Request
from aiocomm.arrays import TENSOR_MOVED
from aiocomm.collectives.communicator import Communicator
from aiocomm.errors import StateError
from aiocomm.torch.shared_loop import SharedLoop

Start = Callable[[], Iterable[Request[Any]]]


def as_torch_error(error: BaseException) -> Exception:
    """Wrap `error` in a `RuntimeError` of torch's, which is what programs for Gloo catch."""
    converted: Exception = dist.DistBackendError(f"{type(error).__name__}: {error}")
    converted.__cause__ = error
    return converted


class Work:
    """One operation of a process group, which consists of one or more requests.

    Args:
        driver: The driver that completes it.
        outputs: The tensors that are its result.
        is_message: Whether it is a send or a receive, and not a collective.
        writes: False if this rank only reads `outputs`, as the root of a broadcast does.

    Attributes:
        finish: If set, it is called with the requests' results before the work is over.
        ended: A future for other threads to wait on. It is made only when one must wait.
        source: The rank that a received message came from.
    """

    def __init__(
        self, driver: Driver, outputs: list[Any], is_message: bool = False, writes: bool = True
    ) -> None:
        self.is_message = is_message
        self.requests: list[Request[Any]] = []
        self.finish: Callable[[list[Any]], object] | None = None
        self.watcher: asyncio.Task[None] | None = None
        self.ended: concurrent.futures.Future[None] | None = None
        self.is_over = False
        self.error: BaseException | None = None
        self.source: int | None = None
        self._writes = writes
        self._driver = driver
        self._outputs = outputs
        self._addresses: list[tuple[Any, int]] = []

    def remember_addresses(self) -> None:
        """Record where the outputs lie, so that the caller's thread can check that none moved.

        The loop's thread cannot check, since the caller may be in the middle of a `resize_`.
        """
        if self._writes:
            self._addresses = [(out, out.data_ptr()) for out in self._outputs if not out.is_sparse]

    def _check_addresses(self) -> None:
        """Check only once: a caller that knows the work to be over may move the tensors."""
        addresses, self._addresses = self._addresses, []
        if self.error is None and any(out.data_ptr() != at for out, at in addresses):
            self.error = StateError(TENSOR_MOVED)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.is_over:
            self._driver.wait(self, timeout.total_seconds() if timeout else None)
        if self._addresses:
            self._check_addresses()
        if self.error is not None:
            raise as_torch_error(self.error)
        return True

    def call_when_over(self, callback: Callable[[], object]) -> None:
        self._driver.call_when_over(self, callback)

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        if not self.is_over:
            self._driver.shared.hurry()
            return False
        self._check_addresses()
        return True

    def is_success(self) -> bool:
        return self.error is None

    def source_rank(self) -> int:
        self.wait()
        if self.source is None:
            raise as_torch_error(StateError("only a receive has a source rank"))
        return self.source


class Driver:
    """Runs a communicator for callers that block. The shared loop's lock guards its state."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._unwatched: dict[Work, None] = {}
        self._watched: set[Work] = set()
        self.is_closed = False
        self.own_timeout: float | None = None
        """If set, it replaces the communicator's `timeout`."""
        # Futures' callbacks may block or call the group, so they cannot run on the loop.
        self._callbacks = concurrent.futures.ThreadPoolExecutor(1, "aiocomm torch callbacks")
        self._callback_thread = self._callbacks.submit(threading.get_ident).result()
        self.shared = SharedLoop(comm._engine, self._watch_all)
        self.shared.start()
        try:
            self.shared.run(comm.__aenter__())
        except BaseException:
            self._stop()
            raise

    def start(self, work: Work, start: Start, blocks: bool, timeout: float | None = None) -> Work:
        """Call `start` to make the requests of `work`, and return `work`.

        `blocks` says that the caller will wait at once. `timeout` replaces the group's.
        """
        self.shared.borrow(self._start, work, start, blocks, timeout or self.own_timeout)
        if threading.get_ident() == self._callback_thread and not work.is_message:
            # The callback may wait for this work's future, which only this thread completes.
            self.wait(work, None)
        return work

    def wait(self, work: Work, timeout: float | None) -> None:
        ended = self._hand_over(work, try_here=True)
        if work.is_message:
            timeout = timeout or self.own_timeout or self.comm.worker.get_option("timeout")
        if ended is None or concurrent.futures.wait([ended], timeout).done:
            return
        if not work.is_message:
            raise as_torch_error(TimeoutError(f"not done after {timeout:g} s; it goes on"))
        self.shared.borrow(self._cancel, work, TimeoutError(f"no message passed in {timeout:g} s"))
        self.shared.hurry()
        ended.result()

    def call_when_over(self, work: Work, callback: Callable[[], object]) -> None:
        ended = self._hand_over(work, try_here=False)
        if ended is None:
            callback()
        else:
            ended.add_done_callback(lambda _: self._call_back(callback))

    def close(self, in_order: bool) -> None:
        """Close the communicator and stop the threads.

        In a signal handler that has interrupted a call, this does nothing, and the group is closed
        when the process exits.
        """
        if self.comm._engine.forked or self.is_closed or self.shared.is_borrowed_here:
            return
        self.shared.borrow(setattr, self, "is_closed", True)
        try:
            self.shared.run(self._close(in_order))
        finally:
            self._stop()

    def _call_back(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            self._callbacks.submit(callback)

    def _hand_over(self, work: Work, try_here: bool) -> concurrent.futures.Future[None] | None:
        """Leave `work` to the loop's thread, unless it is over."""
        if work.is_over:
            return None
        self.shared.borrow(self._prepare_to_wait, work, try_here)
        if work.is_over:
            return None
        self.shared.hurry()
        return work.ended

    def _stop(self) -> None:
        self.shared.stop()
        self._callbacks.shutdown(wait=False)

    # The rest runs with the shared loop's lock held.

    def _start(self, work: Work, start: Start, blocks: bool, timeout: float | None) -> None:
        if self.is_closed:
            raise StateError("this process group was destroyed")
        first = self.comm._group.next_number
        try:
            work.requests += start()
        except BaseException:
            if self.comm._group.next_number != first:
                self.comm.abort()  # The other ranks would wait for the remaining collectives.
            raise
        self._advance(work, blocks)
        if work.is_over:
            return
        if not blocks:
            work.remember_addresses()
        if timeout is not None and not work.is_message:
            self._watch(work, self.comm._membership.own_timeout(first, timeout))
        else:
            self._unwatched[work] = None

    def _prepare_to_wait(self, work: Work, try_here: bool) -> None:
        if work in self._unwatched:
            self._advance(work, try_here)
        if not work.is_over and work.ended is None:
            work.ended = concurrent.futures.Future()

    def _cancel(self, work: Work, error: Exception) -> None:
        if not work.is_over and work.requests[0].cancel():
            self._end(work, error)

    def _advance(self, work: Work, works_on_it: bool) -> None:
        for request in work.requests:
            if not (request.done() or (works_on_it and self.comm._engine.work_on(request))):
                return
        self._end(work, self._take_results(work))

    def _watch_all(self) -> None:
        for work in list(self._unwatched):
            self._watch(work, contextlib.nullcontext())

    def _watch(self, work: Work, deadline: contextlib.AbstractContextManager[None]) -> None:
        async def watch() -> None:
            with deadline:
                for request in work.requests:
                    with contextlib.suppress(Exception, asyncio.CancelledError):
                        await request
            if not work.is_over:
                self._end(work, self._take_results(work))

        self._unwatched.pop(work, None)
        self._watched.add(work)
        work.watcher = self.shared.loop.create_task(watch())

    def _take_results(self, work: Work) -> BaseException | None:
        """Return the first error, if any. No result is kept, as it would hold a tensor's memory."""
        results, errors = [], []
        for request in work.requests:
            try:
                results.append(request.result())
            except (Exception, asyncio.CancelledError) as error:
                errors.append(error)
        if work.finish is not None and not errors:
            try:
                work.finish(results)
            except Exception as error:
                errors.append(error)
        if work.is_message and results and results[0] is not None:
            work.source = results[0].source
        return errors[0] if errors else None

    def _end(self, work: Work, error: BaseException | None) -> None:
        self._unwatched.pop(work, None)
        self._watched.discard(work)
        work.error, work.requests, work.finish, work.is_over = error, [], None, True
        if work.ended is not None:
            work.ended.set_result(None)

    async def _close(self, in_order: bool) -> None:
        self._watch_all()
        watchers = [work.watcher for work in self._watched if work.watcher]
        try:
            await self.comm._shut_down(in_order)
        finally:
            await asyncio.gather(*watchers)
