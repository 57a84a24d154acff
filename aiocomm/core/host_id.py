"""The number that names this machine, for placement and diagnostics."""

from __future__ import annotations

import os
import re

# The shape of a cloud instance id, such as i-01234567812345678.
_ASSET_TAG = re.compile(rb".{3}([0-9a-fA-F]{16})", re.DOTALL)
_ASSET_TAG_LENGTH = 19


def read_host_id(path: str | None) -> int:
    """The 16 hex digits after the file's first 3 characters, or 0 if they cannot be had."""
    if path is None:
        return 0
    try:
        # Non-blocking, so that a pipe at this path cannot hang a worker's start.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            tag = os.read(descriptor, _ASSET_TAG_LENGTH)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return 0
    match = _ASSET_TAG.match(tag)
    return int(match[1], 16) if match else 0
