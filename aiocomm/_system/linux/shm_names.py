"""Names for the files of libfabric's shm provider, which stay behind after a SIGKILL.

A name has a number, and its owner locks that byte of the folder. So whether a file is stale can be
told from any PID namespace, and the lock is there before the file is.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets

from aiocomm._system.linux import range_locks

FOLDER = "/dev/shm"

_NAME = re.compile(r"aiocomm-ofi-([0-9a-f]{15})\b")


class ShmName:
    """Removes this user's stale files, and holds a new name until it is closed."""

    def __init__(self) -> None:
        number = secrets.randbits(60)
        self.text = f"aiocomm-ofi-{number:015x}"
        self._folder = os.open(FOLDER, os.O_RDONLY)
        self._remove_stale_files()
        range_locks.try_shared(self._folder, number, 1)

    def close(self) -> None:
        folder, self._folder = self._folder, -1
        if folder >= 0:
            os.close(folder)

    def _remove_stale_files(self) -> None:
        for entry in list(os.scandir(FOLDER)):
            named = _NAME.match(entry.name)
            if named and not range_locks.is_locked_by_others(self._folder, int(named[1], 16), 1):
                with contextlib.suppress(FileNotFoundError):
                    if entry.stat(follow_symlinks=False).st_uid == os.geteuid():
                        os.unlink(entry)
