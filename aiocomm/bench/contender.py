"""A library under test, and its running ranks."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import aiocomm
from aiocomm.bench.rows import Row, Setup

_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.5
_EXIT_SECONDS = 3
_LOG_LINES = 15
# NumPy's import starts BLAS threads, which spin for a while.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class ContenderError(Exception):
    """A contender crashed, hung or moved the wrong data."""


class Launch(NamedTuple):
    """How to start ranks that call `trial.serve`. They must get any argument added to `command`."""

    command: Sequence[str]
    env: Mapping[str, str]


class Contender(NamedTuple):
    name: str
    version: str
    launch: Callable[[Setup], Launch | None]
    """It returns None for a setup in which the contender takes no part."""
    is_rival: bool = True
    """This is false for a contender that only shows the machine's limit."""


def launch_ranks(setup: Setup, *program: str) -> Launch:
    run = [sys.executable, "-m", "aiocomm", "run", "-n", str(setup.ranks)]
    env = {} if setup.link == "shm" else {"AIOCOMM_SHARED_MEMORY": "no"}
    return Launch([*run, *program, setup.loop, setup.link], env)


AIOCOMM = Contender(
    "aiocomm", aiocomm.__version__, lambda setup: launch_ranks(setup, "-m", "aiocomm.bench.loops")
)


def _make_certificate(directory: Path) -> dict[str, str]:
    """Make a self-signed certificate, and return the environment variables that name it."""
    cert, key = str(directory / "cert.pem"), str(directory / "key.pem")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench"
    command = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert]
    try:
        subprocess.run([*command, "-keyout", key], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ContenderError(f"needs the openssl command for a certificate: {error}") from None
    return {"AIOCOMM_TLS_CERT": cert, "AIOCOMM_TLS_KEY": key, "AIOCOMM_TLS_CA": cert}


class Job:
    """A contender's ranks. They start when they are needed, also after `close`."""

    def __init__(self, contender: Contender, setup: Setup) -> None:
        self.contender = contender
        self._setup = setup
        self._resources = contextlib.ExitStack()
        self._ranks: list[Connection] = []
        self._output: list[str] = []

    def measure(self, row: Row, seconds: float) -> list[float]:
        """Return each batch's seconds per operation, or nothing if the contender lacks the row."""
        launch = self.contender.launch(self._setup)
        if launch is None:
            return []
        try:
            if not self._ranks:
                self._start(launch)
            if row.work.name not in self._loops:
                return []
            for rank in self._ranks:
                rank.send((row, seconds))
            samples, are_right = zip(*self._answers(), strict=True)
        except (EOFError, ConnectionError, TimeoutError) as error:
            what = "hung" if isinstance(error, TimeoutError) else "crashed"
            self.close()
            raise ContenderError("\n".join([what, *self._output[-_LOG_LINES:]])) from None
        if not all(are_right):
            raise ContenderError("moved the wrong data")
        return list(samples[0])

    def close(self) -> None:
        """Close the connections to the ranks, which makes them exit."""
        self._ranks = []
        self._resources.close()

    def _start(self, launch: Launch) -> None:
        enter = self._resources.enter_context
        # Only this user can enter the directory, so what comes over the socket is safe to unpickle.
        directory = Path(enter(tempfile.TemporaryDirectory(prefix="aiocomm-bench-")))
        self._process = enter(self._running(launch, directory))
        for _ in range(self._setup.ranks):
            self._wait_for(self._listener)
            self._ranks.append(enter(Connection(self._listener.accept()[0].detach())))
        self._loops = self._answers()[0]

    @contextlib.contextmanager
    def _running(self, launch: Launch, directory: Path) -> Iterator[subprocess.Popen[bytes]]:
        command, env = launch
        if self._setup.link == "tls":
            env = {**env, **_make_certificate(directory)}
        with socket.socket(socket.AF_UNIX) as self._listener, open(directory / "log", "wb") as log:
            self._listener.bind(str(directory / "socket"))
            self._listener.listen()
            process = subprocess.Popen(
                [*command, self._listener.getsockname()],
                env={**os.environ, **_ONE_THREAD, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                yield process
            finally:
                _end_launcher(process)
                self._output = (directory / "log").read_text(errors="replace").splitlines()

    def _answers(self) -> list[Any]:
        answers = []
        for rank in self._ranks:
            self._wait_for(rank)
            answers.append(rank.recv())
        return answers

    def _wait_for(self, source: socket.socket | Connection) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not wait([source], _POLL_SECONDS):
            if self._process.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError


def _end_launcher(launcher: subprocess.Popen[bytes]) -> None:
    for insist in (launcher.terminate, launcher.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(_EXIT_SECONDS)
        insist()
    launcher.wait()
