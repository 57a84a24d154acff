"""A child process that any thread can start, and whose end a loop can await."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence


class TiedProcess:
    """It leads a process group, and whatever is left of the group is killed when it ends.

    A thread of its own starts it and waits for it. So the command may call `die_with_parent.tie_to`
    although the thread that asked for it will end first.

    Attributes:
        returncode: Its exit status, or minus its signal, once it has been reaped.
    """

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], pass_fds: Sequence[int]
    ) -> None:
        self._lock = threading.Lock()  # It keeps a signal from hitting the id's next owner.
        self._is_reaped = False
        self._loop = asyncio.get_running_loop()
        self.returncode: asyncio.Future[int] = self._loop.create_future()
        started: concurrent.futures.Future[int] = concurrent.futures.Future()
        threading.Thread(
            target=self._run,
            args=(command, env, pass_fds, started),
            name="aiocomm process",
            daemon=True,
        ).start()
        self.pid = started.result()

    def kill(self) -> None:
        with self._lock:
            if not self._is_reaped:
                _kill_group(self.pid)

    def _run(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        pass_fds: Sequence[int],
        started: concurrent.futures.Future[int],
    ) -> None:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=env, pass_fds=pass_fds, process_group=0
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process.pid)
        with contextlib.suppress(ChildProcessError):  # The program reaps its children itself.
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            _kill_group(process.pid)
        with self._lock:
            self._is_reaped = True
        returncode = process.wait()
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.returncode.set_result, returncode)


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
