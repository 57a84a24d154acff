"""What the kernel publishes about this machine's hardware."""

from __future__ import annotations

import os
from pathlib import Path

ASSET_TAG_FILE = "/sys/devices/virtual/dmi/id/board_asset_tag"
"""On a cloud machine this file holds the instance id."""


def processor_model() -> str | None:
    """Return the processor's name, or None on an architecture whose kernel does not give one."""
    with open("/proc/cpuinfo") as lines:
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(names, None)


def usable_cores() -> int:
    """Count the cores on which this process is allowed to run."""
    return len(os.sched_getaffinity(0))


def usable_core_mask() -> bytes:
    """Return a bit for each core on which this process is allowed to run, the lowest first."""
    cores = os.sched_getaffinity(0)
    return sum(1 << core for core in cores).to_bytes(max(cores) // 8 + 1, "little")


def physical_cores() -> int:
    """Like `usable_cores`, but count the hardware threads of one core only once."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
