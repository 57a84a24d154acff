import mmap
from typing import Self, final

from typing_extensions import disjoint_base

TABLE_BYTES: int

@final
class ClaimTable:
    def __new__(cls, memory: mmap.mmap) -> Self: ...
    def take(self, number: int) -> bool:
        """Say whether this process has won the call, and must run it."""
    def release_memory(self) -> None:
        """The process has gone. A call that is still on offer counts as started."""

@disjoint_base
class Claim:
    @property
    def number(self) -> int:
        """What the latest `offer` gave the call. No other call of this process has had it."""
    @property
    def is_cancelled(self) -> bool: ...
    def offer(self, table: ClaimTable) -> bool:
        """Let the process behind `table` take the call. This fails if it has been cancelled."""
    def has_started(self) -> bool:
        """Whether a process has taken the call. Once that is seen, its cell is free again."""
    def withdraw(self) -> bool:
        """End the offer, and say whether no process has taken the call."""
    def cancel(self) -> bool:
        """Withdraw the call for good, and say whether that was still possible."""
