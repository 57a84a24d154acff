"""This process's answer to `aiocomm status`.

While it has a worker, a thread in C listens on a Unix socket that is named after the process. It
answers with a 32-bit length and the stack of the thread that holds the GIL. A line of JSON follows
from here, on a thread of its own, so it needs the GIL but not the event loop.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import dataclasses
import json
import os
import socket
import threading
import time
from typing import Any

from aiocomm._fast import start_responding, stop_responding, survey_unread
from aiocomm._system.cpython import stack
from aiocomm._system.linux import processes, socket_calls
from aiocomm.core.connection import Connection
from aiocomm.core.insight.survey import Survey, View
from aiocomm.core.records import Pending
from aiocomm.messages import ANY

FORMAT = 1

_LOOP_SECONDS = 0.25  # A loop that takes longer to run a callback counts as blocked.
_SEND_SECONDS = 2.0
_MOST_LISTED = 100
_MOST_PLACES = 50

_lock = threading.RLock()
_surveys: list[Survey] = []
_listener: socket.socket | None = None


def address_of(namespace: int, own_pid: int) -> str:
    """Containers may share a network namespace, and each number their processes from 1."""
    return socket_calls.local_address(f"aiocomm-status-{namespace}-{own_pid}")


def add(survey: Survey) -> None:
    global _listener
    with _lock:
        _surveys.append(survey)
        if _listener is None:
            # A process that cannot be asked still works.
            with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
                listener = undo.enter_context(socket_calls.nonblocking_stream(socket.AF_UNIX))
                listener.bind(address_of(processes.pid_namespace(), os.getpid()))
                listener.listen()
                start_responding(listener.fileno(), _answer)
                undo.pop_all()
                _listener = listener


def discard(survey: Survey) -> None:
    with _lock:
        if survey in _surveys:
            _surveys.remove(survey)
        if not _surveys:
            _stop()


def _stop() -> None:
    global _listener
    listener, _listener = _listener, None
    if listener is not None:
        stop_responding()
        listener.close()


def _pause_for_fork() -> None:
    """Python warns of a fork in a process with threads, and this one must not be the cause."""
    _lock.acquire()
    stop_responding()


def _resume_in_parent() -> None:
    with contextlib.suppress(OSError):
        if _listener is not None:
            start_responding(_listener.fileno(), _answer)
    _lock.release()


def _start_afresh_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _surveys.clear()
    _stop()


atexit.register(_stop)
os.register_at_fork(
    before=_pause_for_fork,
    after_in_parent=_resume_in_parent,
    after_in_child=_start_afresh_in_child,
)


def _answer(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as connection, contextlib.suppress(OSError):
        connection.settimeout(_SEND_SECONDS)
        connection.sendall(json.dumps(_report()).encode() + b"\n", socket_calls.NO_SIGPIPE)


def _report() -> dict[str, Any]:
    surveys = list(_surveys)
    turns = [threading.Event() for _ in surveys]
    parts = [{view: view.start_report() for view in list(survey.views)} for survey in surveys]
    for survey, turn in zip(surveys, turns, strict=True):
        survey.engine.call_from_finalizer(turn.set)
    deadline = time.monotonic() + _LOOP_SECONDS
    are_turning = [turn.wait(max(0, deadline - time.monotonic())) for turn in turns]
    stacks = stack.of_threads()
    workers = [
        {
            "uid": f"{survey.engine.uid:016x}",
            "address": survey.address,
            "is_loop_blocked": not is_turning,
            "loop_stack": stacks.get(survey.engine.thread, [])[:_MOST_PLACES],
            "tasks": _tasks(survey) if is_turning else [],
            "communicators": [finish(deadline) for finish in views.values()],
            **_traffic(survey, list(views)),
        }
        for survey, views, is_turning in zip(surveys, parts, are_turning, strict=True)
    ]
    main_stack = stacks.get(threading.main_thread().ident or 0, [])
    return {"format": FORMAT, "main_stack": main_stack[:_MOST_PLACES], "workers": workers}


def _tasks(survey: Survey) -> list[list[stack.Place]]:
    # Tasks have numbered names unless they were given others, so this puts the oldest first.
    tasks = sorted(asyncio.all_tasks(survey.engine.loop), key=lambda t: t.get_name().zfill(30))
    return [stack.of_task(task)[:_MOST_PLACES] for task in tasks[:_MOST_LISTED]]


def _traffic(survey: Survey, views: list[View]) -> dict[str, Any]:
    def peer_of(endpoint: Connection | None, context: int = 0, sends: bool = False) -> Any:
        for index, view in enumerate(views):
            rank = view.rank_of(endpoint, context, sends)
            if rank is not None and rank is not ANY:
                return {"peer": f"rank {rank}", "communicator": index, "rank": rank}
        return {"peer": "any source" if endpoint is None else endpoint._peer_name}

    def described(record: Pending, **more: object) -> dict[str, Any]:
        fields = {each.name: getattr(record, each.name) for each in dataclasses.fields(record)}
        return fields | more

    operations = sorted(survey.operations(), key=lambda found: -found[1].age)
    pending = [described(record) for record in survey.other_waits()]
    for index, view in enumerate(views):
        pending += [
            described(each, communicator=index) for each in view.collectives()[:_MOST_LISTED]
        ]
    for context, record in operations[:_MOST_LISTED]:
        endpoint = None if record.peer is ANY else record.peer
        pending.append(described(record, **peer_of(endpoint, context, record.kind == "send")))
    endpoints = survey.endpoints()
    unread = [
        (endpoint, *each) for endpoint in endpoints for each in survey_unread(endpoint).items()
    ]
    return {
        "pending": pending,
        "unread": [
            {**peer_of(endpoint, context), "tag": tag, "messages": count, "bytes": size}
            for endpoint, (context, tag), (count, size) in unread[:_MOST_LISTED]
        ],
        "endpoints": [
            {"peer": each._peer_name, "transport": each.transport, "closed": each.closed}
            for each in endpoints[:_MOST_LISTED]
        ],
        "handlers": {
            name: {key: getattr(each, key) for key in ("calls", "errors", "running", "waiting")}
            for name, each in survey.handlers().items()
        },
        "not_listed": {
            "pending": max(0, len(operations) - _MOST_LISTED),
            "unread": max(0, len(unread) - _MOST_LISTED),
            "endpoints": max(0, len(endpoints) - _MOST_LISTED),
        },
    }
