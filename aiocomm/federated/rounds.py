"""The round state machine. It has no I/O and no clock, and serves both protocols.

One round is open at a time. A party numbers its calls from 1, and its seat maps them to rounds.

A call for round n        when                                   gives
  n is open               always; a repeat replaces the first    a place in the round
  n is closed             it averages, and round n or a later    that average, and the party
                          one gave an average of the same shape  goes on from there
  n is closed             n is remembered, and failed            the same error
  n is closed             n is remembered, and was the same call the same result
  anything else                                                  a refusal

The open round closes     when                                   with
  complete or overdue     signatures differ                      MismatchError
  complete                otherwise                              a result
  overdue                 it averages, and has its quorum        a result
  overdue                 otherwise                              TimeoutError

A seat                    join, new session   join, same session   drop      leave
  (empty)                 MEMBER              refused
  MEMBER, RETURNED        refused             unchanged            DROPPED   LEFT
  DROPPED                 RETURNED            MEMBER
  LEFT                    RETURNED

A RETURNED party has restarted, or is early for the next job. It becomes a MEMBER when a round
closes or it catches up. The job ends when all have LEFT, or when a party has RETURNED and no MEMBER
remains. The RETURNED, and what they have brought, then begin the next one.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from aiocomm.errors import AbortedError, ConfigError, MismatchError, StateError
from aiocomm.federated.contributions import Contribution, Result

REMEMBERED_ROUNDS = 16
_SMALL_RESULT_BYTES = 64 << 10  # a larger one is remembered for one round only
_MOST_RANKS_NAMED = 32


class Standing(enum.Enum):
    MEMBER = enum.auto()
    RETURNED = enum.auto()
    DROPPED = enum.auto()
    LEFT = enum.auto()


_CONNECTED = (Standing.MEMBER, Standing.RETURNED)


@dataclass(slots=True)
class _Seat:
    session: bytes
    standing: Standing
    offset: int  # from the party's call numbers to rounds
    follows_goodbye: bool = False


@dataclass(slots=True, eq=False)
class Outcome:
    """A closed round."""

    number: int
    signature: tuple[str, ...]
    contributors: tuple[int, ...]
    verdict: Result | Exception
    answers: dict[object, Any] = field(default_factory=dict)
    """For a protocol to keep its answer in, which is mostly the same for every party."""

    @property
    def kind(self) -> str:
        return self.signature[0]


class Rounds:
    def __init__(self, world_size: int, quorum: int | None = None, replays: bool = True) -> None:
        """Without `replays`, for a protocol that never repeats a call, no result is remembered."""
        self.world_size = world_size
        self.job = 1
        self.number = 1
        """The open round."""
        self.arrivals: dict[int, Contribution] = {}
        self._quorum = quorum or world_size
        self._replays = replays
        self._seats: dict[int, _Seat] = {}
        self._closed: dict[int, Outcome] = {}
        self._latest: Outcome | None = None

    # Parties.

    def join(self, rank: int, session: bytes, resuming: bool = False) -> None:
        """Seat a party. `resuming` says that its session has made calls on this job."""
        if not 0 <= rank < self.world_size:
            raise ConfigError(f"rank must be from 0 to {self.world_size - 1}, not {rank}")
        seat = self._seats.get(rank)
        if seat is not None and seat.session == session:
            if seat.standing not in _CONNECTED:
                seat.standing = Standing.MEMBER
        elif resuming:
            raise AbortedError(
                f"rank {rank} lost its place while it was disconnected: the server restarted, the "
                "job ended, or another party took the rank; make a new FederatedCommunicator"
            )
        elif seat is None:
            self._seats[rank] = _Seat(session, Standing.MEMBER, self._skip_failures(1) - 1)
        elif seat.standing in _CONNECTED:
            raise ConfigError(f"rank {rank} is connected already; give each party its own rank")
        else:
            said_goodbye = seat.standing is Standing.LEFT
            self._seats[rank] = _Seat(session, Standing.RETURNED, self.number - 1, said_goodbye)
            self.withdraw(rank)
            self._end_job_if_over()

    def depart(self, rank: int, in_order: bool) -> None:
        """The party's connection has ended. What it brought to the open round still counts."""
        self._seats[rank].standing = Standing.LEFT if in_order else Standing.DROPPED
        if not any(seat.standing in _CONNECTED for seat in self._seats.values()):
            # It must not reach another job. Whoever reconnects brings it again.
            self.arrivals.clear()
        self._end_job_if_over()

    def may_be_early(self, rank: int) -> bool:
        """Whether the party finished this job, and the others may be about to."""
        seat = self._seats[rank]
        return (
            seat.standing is Standing.RETURNED
            and seat.follows_goodbye
            and all(self._seats[other].standing is Standing.RETURNED for other in self.arrivals)
        )

    def catch_up(self, rank: int, next_call: int) -> Outcome | None:
        """The latest result. The party's next call is for the round that followed it."""
        number = self._skip_failures(self._latest.number + 1 if self._latest else 1)
        if any(later not in self._closed for later in range(number, self.number)):
            number = self.number
        seat = self._seats[rank]
        seat.standing, seat.offset = Standing.MEMBER, number - next_call
        return self._latest

    # Rounds.

    def arrive(self, rank: int, call: int, contribution: Contribution) -> Outcome | None:
        """None if the party now waits for the open round to close."""
        seat = self._seats[rank]
        number, signature = call + seat.offset, contribution.signature
        if number == self.number:
            self.arrivals[rank] = contribution
            return None
        if number > self.number:
            raise StateError(
                f"rank {rank} called for round {number}, and the job is only at round {self.number}"
            )
        latest = self._latest
        if (
            latest is not None
            and latest.kind == "average"
            and latest.number >= number
            and latest.signature == signature
        ):
            seat.offset = latest.number - call
            return latest
        past = self._closed.get(number)
        if past is not None and (
            isinstance(past.verdict, Exception) or past.signature == signature
        ):
            return past
        advice = "call latest() to catch up" if self._replays else "restart every worker"
        raise StateError(
            f"rank {rank} called {signature[0]} for round {number}, which is stale: the job is at "
            f"round {self.number}; {advice}"
        )

    def withdraw(self, rank: int) -> None:
        self.arrivals.pop(rank, None)

    @property
    def is_complete(self) -> bool:
        return len(self.arrivals) == self.world_size

    def close(self) -> Outcome:
        """Close the open round, because it is complete or its deadline has come."""
        ranks = tuple(sorted(self.arrivals))
        contributions = [self.arrivals[rank] for rank in ranks]
        verdict = self._objection(ranks, contributions) or Result(contributions)
        outcome = Outcome(self.number, contributions[0].signature, ranks, verdict)
        self._remember(outcome)
        self.number += 1
        self.arrivals.clear()
        for seat in self._seats.values():
            if seat.standing is Standing.RETURNED:
                seat.standing = Standing.MEMBER
        return outcome

    def _objection(
        self, ranks: tuple[int, ...], contributions: list[Contribution]
    ) -> Exception | None:
        first = contributions[0].signature
        for rank, other in zip(ranks, contributions, strict=True):
            if other.signature != first:
                ours, theirs = _difference(first, other.signature)
                return MismatchError(
                    f"round {self.number} differs between ranks: rank {ranks[0]} {ours}, rank "
                    f"{rank} {theirs}. Every rank must make the same calls in the same order, "
                    "with the same dtype and size."
                )
        averages = first[0] == "average"
        needed = self._quorum if averages else self.world_size
        if len(ranks) < needed:
            missing = name_ranks(set(range(self.world_size)).difference(ranks))
            short = f", short of its quorum of {needed}" if needed < self.world_size else ""
            return TimeoutError(
                f"round {self.number} ({first[0]}) reached its deadline without {missing}{short}; "
                "check on those parties, or raise the server's round timeout"
            )
        if averages and not any(each.weight for each in contributions):
            return MismatchError(f"round {self.number} has no average: every weight is 0")
        return None

    def _remember(self, outcome: Outcome) -> None:
        self._closed.pop(outcome.number - REMEMBERED_ROUNDS, None)
        before = self._closed.get(outcome.number - 1)
        result = before.verdict if before else None
        if isinstance(result, Result) and result.nbytes > _SMALL_RESULT_BYTES:
            del self._closed[outcome.number - 1]
        if isinstance(outcome.verdict, Exception):
            self._closed[outcome.number] = outcome
        elif self._replays:
            self._closed[outcome.number] = outcome
            holds_model = self._latest is not None and self._latest.kind == "average"
            if outcome.kind == "average" or not (holds_model or outcome.kind == "barrier"):
                self._latest = outcome

    def _skip_failures(self, number: int) -> int:
        while number in self._closed and isinstance(self._closed[number].verdict, Exception):
            number += 1
        return number

    def _end_job_if_over(self) -> None:
        standings = {seat.standing for seat in self._seats.values()}
        if standings != {Standing.LEFT} and (
            Standing.MEMBER in standings or Standing.RETURNED not in standings
        ):
            return
        self._seats = {
            rank: _Seat(seat.session, Standing.MEMBER, 0)
            for rank, seat in self._seats.items()
            if seat.standing is Standing.RETURNED
        }
        self.arrivals = {rank: each for rank, each in self.arrivals.items() if rank in self._seats}
        self.job += 1
        self.number = 1
        self._closed.clear()
        self._latest = None


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    text = ", ".join(map(str, ordered[:_MOST_RANKS_NAMED]))
    if len(ordered) > _MOST_RANKS_NAMED:
        text += f" and {len(ordered) - _MOST_RANKS_NAMED} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def _difference(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, str]:
    if ours[0] != theirs[0]:
        return f"called {ours[0]}", f"called {theirs[0]}"
    pairs = itertools.zip_longest(ours, theirs, fillvalue="nothing more")
    one, other = next(pair for pair in pairs if pair[0] != pair[1])
    return f"passed {one[:200]}", f"passed {other[:200]}"
