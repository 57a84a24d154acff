"""How much processor time this process's control groups allow."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def quota_in_cores(process: Path = Path("/proc/self")) -> float:
    """Return the tightest limit of its group and of those above it, or infinity."""
    return min(map(_limit_of, _group_folders(process)), default=math.inf)


def _group_folders(process: Path) -> Iterator[Path]:
    groups = {}
    with contextlib.suppress(FileNotFoundError):  # The kernel has no control groups.
        for line in (process / "cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        fields = line.split(" ")
        root, mount, group = fields[3], Path(fields[4]), groups.get(fields[-3])
        if group is not None:
            # A container may have only its own group mounted, under whatever name the host has.
            inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (mount / part for part in (inner, *inner.parents))


def _limit_of(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf
