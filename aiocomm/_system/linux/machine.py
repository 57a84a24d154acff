"""What identifies this machine, its kernel and its network namespace."""

from __future__ import annotations

import os
import re
from pathlib import Path


def boot_id() -> str:
    """Return text that is the same in all processes of this kernel, until it is restarted."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def network_namespace() -> int:
    """Return a number that tells this process's network namespace from the kernel's others."""
    return os.stat("/proc/self/ns/net").st_ino


def copies_pinned_pages_at_fork() -> bool:
    """Whether memory that a device uses stays in place after a fork, without being marked."""
    major, minor = re.findall(r"\d+", os.uname().release)[:2]
    return (int(major), int(minor)) >= (5, 13)
