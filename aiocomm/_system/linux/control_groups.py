"""Where the kernel shows the control groups of a process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def group_folders(controller: str, process: Path) -> Iterator[Path]:
    """Yield the folders that may hold its limits: its own group's, and those above."""
    groups = {}
    with contextlib.suppress(FileNotFoundError):  # The kernel has no control groups.
        for line in (process / "cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        fields = line.split(" ")
        root, mount, group = fields[3], Path(fields[4]), groups.get(fields[-3])
        if group is not None:
            # A container may have only its own group mounted, under whatever name the host has.
            inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (mount / part for part in (inner, *inner.parents))
