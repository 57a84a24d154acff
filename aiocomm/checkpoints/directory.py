"""A server's directory of numbered checkpoints, of which a crash leaves only whole ones."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from io import FileIO
from pathlib import Path
from typing import TypeVar

from aiocomm.checkpoints.errors import CheckpointError, DamagedError
from aiocomm.transports.forking import close_in_forked_child

_T = TypeVar("_T")

_KEPT = 2
_NAME = re.compile(r"checkpoint-([0-9]+)\.safetensors(\.damaged)?")


class CheckpointDirectory:
    def __init__(self, path: str | os.PathLike[str], log: logging.Logger) -> None:
        self.path = Path(path).absolute()
        self._log = log
        self._scratch = self.path / ".unfinished"
        self._lock: FileIO | None = None

    def open(self, read: Callable[[Path], _T]) -> _T | None:
        """Take the directory, and load its newest checkpoint that `read` does not find damaged."""
        self.take()
        with self._explained("cannot use"):
            return self._load(read)

    def take(self) -> None:
        """Make the directory if need be, and keep other processes out of it until `close`."""
        with self._explained("cannot use"):
            created = [each for each in (self.path, *self.path.parents) if not each.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            for each in created:
                _sync(each.parent)
            self._acquire("a", fcntl.LOCK_EX, "give each server its own directory")

    def borrow(self) -> None:
        """Keep servers out of the directory until `close`, without changing anything in it."""
        with self._explained("cannot read"):
            if ".lock" in os.listdir(self.path):
                self._acquire("r", fcntl.LOCK_SH, "stop it first")

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def save(self, write: Callable[[Path], object]) -> None:
        """Have `write` make the next checkpoint at the path that it is given."""
        with self.drafting() as draft:
            write(draft)

    @contextlib.contextmanager
    def drafting(self, keep: Collection[str] | None = None) -> Iterator[Path]:
        """Give the path for a new file. If the block ends well, that is the newest checkpoint.

        `keep` names the older files that stay. By default, the one before the newest does.
        """
        with self._explained("cannot write a checkpoint in"):
            number = max(self.numbered(with_damaged=True), default=0) + 1
            draft = self._scratch / f"checkpoint-{number:08d}.safetensors"
            shutil.rmtree(self._scratch, ignore_errors=True)  # A killed server may have left it.
            self._scratch.mkdir()
            try:
                yield draft
                _sync(draft)
                draft.rename(self.path / draft.name)
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)
            _sync(self.path)
            for old in list(self.numbered().values())[: -_KEPT if keep is None else -1]:
                if keep is None or old.name not in keep:
                    old.unlink(missing_ok=True)

    def numbered(self, with_damaged: bool = False) -> dict[int, Path]:
        """Return the checkpoints by number, oldest first."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        found = [(int(m[1]), self.path / m[0]) for m in matches if with_damaged or not m[2]]
        return dict(sorted(found))

    def _acquire(self, mode: str, kind: int, advice: str) -> None:
        self._lock = close_in_forked_child(FileIO(self.path / ".lock", mode))
        try:
            fcntl.flock(self._lock, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another server is using {self.path}; {advice}") from None

    def _load(self, read: Callable[[Path], _T]) -> _T | None:
        damaged: dict[Path, str] = {}
        for path in reversed(self.numbered().values()):
            try:
                state = read(path)
            except DamagedError as error:
                damaged[path] = f"{path} is damaged ({error})"
                continue
            for bad, report in damaged.items():
                # Rename it, so that it is neither deleted nor counted among those that are kept.
                aside = bad.rename(bad.with_name(f"{bad.name}.damaged"))
                self._log.warning("%s; kept it as %s, and using %s", report, aside.name, path.name)
            # A server that was killed just after the rename has not made it durable.
            _sync(self.path)
            self._log.info("resumed from %s", path)
            return state
        if damaged:
            raise CheckpointError(
                f"there is no whole checkpoint: {'; '.join(damaged.values())}. "
                "Restore one, or use an empty directory to start afresh"
            )
        return None

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except OSError as error:
            raise CheckpointError(f"{what} {self.path}: {error}") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
