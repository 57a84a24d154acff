"""How ranks ended, and which of them is to blame."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass

_ECHO_OF_A_FAILURE = re.compile(r"aiocomm(\.errors)?\.(PeerFailed|Aborted|EndpointClosed)Error\b")


@dataclass(frozen=True)
class RankExit:
    """The end of one rank's process."""

    rank: int
    returncode: int  # minus the signal's number, if one killed it
    stopped: bool  # it was still running when the launcher ended the job
    ended_at: float  # by time.monotonic()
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
        if self.returncode >= 0:
            return f"rank {self.rank} exited with status {self.returncode}"
        try:
            name = signal.Signals(-self.returncode).name
        except ValueError:
            name = f"signal {-self.returncode}"
        return f"rank {self.rank} was killed by {name}"


def first_failure(exits: Iterable[RankExit]) -> RankExit | None:
    """The rank that failed first, or None if none did.

    A failing rank drops its connections before it exits, and its peers can beat it to the exit.
    So ranks that died of losing a peer count last.
    """

    def order(ended: RankExit) -> tuple[bool, float]:
        return any(map(_ECHO_OF_A_FAILURE.search, ended.stderr_tail)), ended.ended_at

    return min((ended for ended in exits if ended.failed), key=order, default=None)
