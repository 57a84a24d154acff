"""joblib's backend `"aiocomm"`. It is imported only once joblib has been."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from aiocomm.pools import sizing
from aiocomm.pools.executor import Executor

IDLE_SECONDS = 300.0


class _Spare:
    """Keeps the last executor for a while, since a program tends to run many loops in a row."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._kept: tuple[Executor, threading.Timer] | None = None

    def swap(self, executor: Executor | None) -> Executor | None:
        """Keep `executor`, and return the one that was kept before."""
        with self._lock:
            before, self._kept = self._kept, None
            if executor is not None:
                timer = threading.Timer(IDLE_SECONDS, self.swap, [None])
                timer.daemon = True
                timer.start()
                self._kept = executor, timer
        if before is None:
            return None
        before[1].cancel()
        return before[0]


# An executor that nothing refers to shuts itself down.
_spare = _Spare()
os.register_at_fork(after_in_child=_spare.forget)


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    _executor: Executor | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        return n_jobs if n_jobs > 0 else max(1, sizing.available_cores() + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        self._size = self.effective_n_jobs(n_jobs)
        return self._size

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Future[Any]], object] | None = None
    ) -> Future[Any]:
        executor = self._executor = self._executor or self._find_executor()
        future = executor.submit(func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            _spare.swap(executor)
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor._kill()

    def _find_executor(self) -> Executor:
        variables = sizing.thread_limits(self._size, self.inner_max_num_threads)
        executor = _spare.swap(None)
        if not (
            executor and (executor._max_workers, executor._variables) == (self._size, variables)
        ):
            executor = Executor(self._size)
            executor._variables = variables
        return executor
