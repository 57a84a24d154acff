"""How much more memory this process can use before the kernel ends it."""

from __future__ import annotations

import contextlib
from pathlib import Path

from aiocomm._system.linux.control_groups import group_folders

# For each version of control groups: the limit's file, and the figure that cannot be reclaimed.
_GROUP_FILES = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))


def free_memory(process: Path = Path("/proc/self")) -> int:
    """Return the bytes that the machine and the process's control groups have left, with swap."""
    machine = _figures(Path("/proc/meminfo"))
    rooms = [machine["MemAvailable:"] << 10]
    for folder in group_folders("memory", process):
        for limit, used in _GROUP_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):  # It has no such limit.
                allowed = int((folder / limit).read_text())
                rooms.append(allowed - _figures(folder / "memory.stat")[used])
    return min(rooms) + (machine["SwapFree:"] << 10)


def _figures(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, path.read_text().splitlines())}
