"""Asks a process, its descendants and their peers on this machine what they are doing."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

from aiocomm._system.cpython import stack
from aiocomm._system.linux import processes, socket_calls
from aiocomm.core.insight import reporting
from aiocomm.errors import ConfigError

_ANSWER_SECONDS = 0.7
_TOTAL_SECONDS = 1.1
_LONGEST_ANSWER = 1 << 26
_RANK_VARIABLES = "AIOCOMM_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"


@dataclass
class Answer:
    """All that could be learned of one process.

    If its `state` is "holds the GIL", there is only that thread's `stack`.
    """

    pid: int
    state: Literal["running", "holds the GIL", "stopped", "silent", "no worker", "ended"]
    launched_as: int | None = None
    """The rank that a launcher gave it."""
    stack: list[stack.Place] = field(default_factory=list)
    """That of its main thread."""
    workers: list[dict[str, Any]] = field(default_factory=list)


async def ask_around(pid: int) -> list[Answer]:
    """Raises `ConfigError` if there is no such process of this user's."""
    try:
        is_ours = processes.describe(pid).user == os.geteuid()
    except OSError:
        raise ConfigError(f"there is no process {pid}") from None
    if not is_ours:
        raise ConfigError(f"process {pid} belongs to another user, and only that user may ask it")
    deadline = asyncio.get_running_loop().time() + _TOTAL_SECONDS
    answers: dict[int, Answer] = {}

    async def ask(answer: Answer) -> None:
        await _ask(answer, deadline)
        for worker in answer.workers:
            for communicator in worker["communicators"]:
                start(*filter(None, communicator["pids"]))

    def start(*pids: int) -> None:
        for each in pids:
            if each not in answers and each != os.getpid():
                answers[each] = Answer(each, "silent")
                group.create_task(ask(answers[each]))

    async with asyncio.TaskGroup() as group:
        start(pid, *processes.descendants(pid))
    return list(answers.values())


async def _ask(answer: Answer, deadline: float) -> None:
    try:
        process = processes.describe(answer.pid)
    except OSError:
        process = None
    if process is None or process.has_ended:
        answer.state = "ended"
        return
    namespace = processes.pid_namespace()
    with contextlib.suppress(OSError):  # A process may have made itself unreadable.
        namespace = processes.pid_namespace(answer.pid)
        answer.launched_as = _launched_as(answer.pid, process.parent)
    with socket_calls.nonblocking_stream(socket.AF_UNIX) as connection:
        is_refused = connection.connect_ex(reporting.address_of(namespace, process.own_pid))
        # Anyone can take a socket's name, so check who has.
        has_worker = not is_refused and (
            socket_calls.peer_credentials(connection) == (answer.pid, os.geteuid())
        )
        if process.is_stopped and (has_worker or answer.launched_as is not None):
            answer.state = "stopped"
        elif not has_worker:
            answer.state = "no worker"
        else:
            soon = asyncio.get_running_loop().time() + _ANSWER_SECONDS
            with contextlib.suppress(OSError, EOFError, ValueError):
                async with asyncio.timeout_at(min(deadline, soon)):
                    await _read(connection, answer)


def _launched_as(pid: int, parent: int) -> int | None:
    def rank_of(pid: int) -> str:
        variables = processes.variables(pid)
        return next((variables[name] for name in _RANK_VARIABLES if name in variables), "")

    own = rank_of(pid)
    with contextlib.suppress(OSError):
        if own == rank_of(parent):  # A rank's children inherit its variables.
            return None
    return int(own) if own.isdecimal() else None


async def _read(connection: socket.socket, answer: Answer) -> None:
    reader, writer = await asyncio.open_unix_connection(
        sock=connection.dup(), limit=_LONGEST_ANSWER
    )
    with contextlib.closing(writer):
        size = int.from_bytes(await reader.readexactly(4), sys.byteorder)
        answer.stack = stack.read_copy(await reader.readexactly(size))
        answer.state = "holds the GIL"
        report = json.loads(await reader.readline())
    if report["format"] != reporting.FORMAT:
        answer.state = "silent"
        return
    answer.state, answer.workers = "running", report["workers"]
    answer.stack = [stack.Place(*place) for place in report["main_stack"]]
