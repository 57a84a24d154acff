"""One rank's process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor

from aiocomm._system.linux import die_with_parent
from aiocomm.launch.exits import RankExit
from aiocomm.launch.output import LineCallback, LineReader


class RankProcess:
    """A running rank. It leads a process group, so that signals reach its children too.

    asyncio's subprocesses do not fit: uvloop's cannot start a process group, and `wait()` on
    the standard loop's also waits for whoever holds the pipes.
    """

    def __init__(
        self,
        rank: int,
        command: Sequence[str],
        env: Mapping[str, str],
        pass_fds: Sequence[int],
        on_line: LineCallback,
        waiters: Executor,
    ) -> None:
        self._rank = rank
        self._stopped = False
        self.ended_at: float | None = None
        # This must stay on the loop's thread, as the child dies with the thread that starts it.
        # The rank gets a process group and not a session, since sched_yield does not yield to
        # processes of other sessions.
        self._process = subprocess.Popen(
            die_with_parent.wrap(*command),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            pass_fds=pass_fds,
            process_group=0,
        )
        try:
            self.returncode = asyncio.get_running_loop().run_in_executor(waiters, self._wait)
        except BaseException:
            # There may be no thread left, and nobody else knows of this child yet.
            with self._process:
                self._process.kill()
            raise
        assert self._process.stdout and self._process.stderr
        self.stdout = LineReader(self._process.stdout, rank, "stdout", on_line)
        self.stderr = LineReader(self._process.stderr, rank, "stderr", on_line)

    def mark_stopped(self) -> None:
        """Record that the launcher is the cause of its end, unless it has ended already."""
        self._stopped |= self.ended_at is None

    def send_signal(self, signum: int) -> None:
        """Signal the rank and whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signum)

    def result(self) -> RankExit:
        assert self.ended_at is not None
        return RankExit(
            self._rank, self.returncode.result(), self._stopped, self.ended_at, self.stderr.tail()
        )

    def close(self) -> None:
        """Reap the killed process and close its pipes."""
        self.returncode.cancel()
        self.stdout.close()
        self.stderr.close()
        self._process.wait()

    def _wait(self) -> int:
        # The process is not reaped, so it keeps its id and a later killpg cannot hit another one.
        info = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        self.ended_at = time.monotonic()
        assert info is not None
        return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status
