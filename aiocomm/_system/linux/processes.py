"""What the kernel tells a user about that user's other processes, with no right to trace them."""

from __future__ import annotations

import collections
import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    parent: int
    user: int
    is_stopped: bool
    has_ended: bool
    own_pid: int
    """Its id in its own PID namespace."""


def describe(pid: int) -> Process:
    """Raises `OSError` if there is no such process."""
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
    fields = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    state, own_pid = fields["State"][0], fields.get("NSpid", [pid])[-1]
    parent, user = int(fields["PPid"][0]), int(fields["Uid"][1])
    return Process(parent, user, state in "Tt", state in "ZX", int(own_pid))


def pid_namespace(pid: int | None = None) -> int:
    """Return a number that tells a process's PID namespace, or this one's, from the others."""
    return os.stat(f"/proc/{pid or 'self'}/ns/pid").st_ino


def descendants(pid: int) -> list[int]:
    children = collections.defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            children[describe(int(name)).parent].append(int(name))
    found = children.pop(pid, [])
    for each in found:
        found += children.pop(each, [])
    return found


def variables(pid: int) -> dict[str, str]:
    """Return the environment with which a process was started."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
