"""How much processor time this process's control groups allow."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path

from aiocomm._system.linux.control_groups import group_folders


def quota_in_cores(process: Path = Path("/proc/self")) -> float:
    """Return the tightest limit of its group and of those above it, or infinity."""
    return min(map(_limit_of, group_folders("cpu", process)), default=math.inf)


def _limit_of(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf
