"""How ranks ended, and which of them is to blame."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass

from aiocomm.launch.failures import SECONDARY_ERRORS

# A rank may be any program, so the type of its error is known only by the name in its traceback.
_SECONDARY_TYPE_NAME = re.compile(
    rf"aiocomm(\.errors)?\.({'|'.join(kind.__name__ for kind in SECONDARY_ERRORS)})\b"
)


@dataclass(frozen=True)
class RankExit:
    """The end of one rank's process."""

    rank: int
    returncode: int
    """The exit status, or minus the number of the signal that killed it."""
    stopped: bool
    """Whether it was still running when the launcher ended the job."""
    ended_at: float
    """The `time.monotonic()` of its end."""
    stderr_tail: tuple[str, ...]

    @property
    def failed(self) -> bool:
        """Whether it ended badly of its own accord."""
        return self.returncode != 0 and not self.stopped

    @property
    def shell_status(self) -> int:
        """The status as a shell gives it: 128 plus the number of a fatal signal."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    def __str__(self) -> str:
        return f"rank {self.rank} {describe_end(self.returncode)}"


def describe_end(returncode: int) -> str:
    """Say how a process ended, in words that can follow its name."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


def first_failure(exits: Iterable[RankExit]) -> RankExit | None:
    """Return the rank that failed first, or None if none did.

    A failing rank drops its connections before it exits, and its peers can beat it to the exit.
    So ranks that died of losing a peer count last.
    """

    def order(ended: RankExit) -> tuple[bool, float]:
        return any(map(_SECONDARY_TYPE_NAME.search, ended.stderr_tail)), ended.ended_at

    return min((ended for ended in exits if ended.failed), key=order, default=None)
