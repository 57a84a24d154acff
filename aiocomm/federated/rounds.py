"""The round state machine. It has no I/O and no clock, and serves both protocols.

One round is open at a time. A party numbers its calls from 1, and an offset maps them to rounds.

A call for round n        when                                   gives
  n is open               always; a repeat replaces the first    an input to the round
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

A party's state           join, new session   join, same session   drop      leave
  (unknown)               MEMBER              refused
  MEMBER, RETURNED        refused             unchanged            DROPPED   LEFT
  DROPPED                 RETURNED            MEMBER
  LEFT                    RETURNED

A RETURNED party has restarted, or is early for the next job. It becomes a MEMBER when a round
closes or it catches up. The job ends when all have LEFT, or when a party has RETURNED and no MEMBER
remains. The RETURNED parties then begin the next job, and keep the inputs that they have submitted.

A durable job must survive the crash of every process, so it ends only when its parties leave. There
a party that drops is *awaited*: it keeps its state until a round succeeds without it, and only then
becomes DROPPED. A new session may take its place. After a restart, those who had not gone are
awaited.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from aiocomm.errors import AbortedError, ConfigError, MismatchError, StateError
from aiocomm.federated.aggregation import Aggregate, Input, aggregate

REMEMBERED_ROUNDS = 16
_SMALL_RESULT_BYTES = 64 << 10  # A larger result is remembered for one round only.
_MOST_RANKS_NAMED = 32


class PartyState(enum.Enum):
    MEMBER = enum.auto()
    RETURNED = enum.auto()
    DROPPED = enum.auto()
    LEFT = enum.auto()


_PRESENT = (PartyState.MEMBER, PartyState.RETURNED)


@dataclass(slots=True)
class Party:
    session: bytes
    state: PartyState
    offset: int  # The round's number minus the party's call number.
    left_in_order: bool = False
    is_awaited: bool = False

    @property
    def is_connected(self) -> bool:
        return self.state in _PRESENT and not self.is_awaited


@dataclass(slots=True, eq=False)
class Outcome:
    """A closed round."""

    number: int
    signature: tuple[str, ...]
    contributors: tuple[int, ...]
    result: Aggregate | Exception
    answers: dict[object, Any] = field(default_factory=dict)
    """A protocol caches its encoded answer here, since most parties get the same one."""

    @property
    def kind(self) -> str:
        return self.signature[0]


class JobState(NamedTuple):
    """All that a server needs to resume a job. Parties submit to the open round again."""

    job: int
    number: int
    parties: dict[int, Party]
    closed: list[Outcome]
    latest: Outcome | None


class Rounds:
    """The parties and rounds of a server's current job."""

    def __init__(
        self,
        world_size: int,
        quorum: int | None = None,
        replays: bool = True,
        is_durable: bool = False,
    ) -> None:
        """Turn `replays` off if the protocol never repeats a call. No result is then kept."""
        self.world_size = world_size
        self.job = 1
        self.number = 1
        """The number of the open round."""
        self.inputs: dict[int, Input] = {}
        """The inputs to the open round, by rank."""
        self.revision = 0
        """It rises whenever `state` changes."""
        self.is_durable = is_durable
        self._quorum = quorum or world_size
        self._replays = replays
        self._parties: dict[int, Party] = {}
        self._closed: dict[int, Outcome] = {}
        self._latest: Outcome | None = None

    def state(self) -> JobState:
        parties = {rank: replace(party) for rank, party in self._parties.items()}
        return JobState(self.job, self.number, parties, [*self._closed.values()], self._latest)

    def resume(self, state: JobState) -> None:
        self.job, self.number, self._parties, closed, self._latest = state
        self._closed = {outcome.number: outcome for outcome in closed}
        for party in self._parties.values():
            party.is_awaited = party.state in _PRESENT

    # Parties.

    def join(self, rank: int, session: bytes, resuming: bool = False) -> None:
        """Admit a party. `resuming` says that its session has made calls on this job."""
        if not 0 <= rank < self.world_size:
            raise ConfigError(f"rank must be from 0 to {self.world_size - 1}, not {rank}")
        party = self._parties.get(rank)
        if party is not None and party.session == session:
            party.is_awaited = False
            if party.state in _PRESENT:
                return
            party.state = PartyState.MEMBER
        elif resuming:
            raise AbortedError(
                f"rank {rank} lost its place while it was disconnected: the server restarted, the "
                "job ended, or another party took the rank; make a new FederatedCommunicator"
            )
        elif party is None:
            self._parties[rank] = Party(session, PartyState.MEMBER, self._skip_failures(1) - 1)
        elif party.is_connected:
            raise ConfigError(f"rank {rank} is connected already; give each party its own rank")
        else:
            state = party.state if party.is_awaited else PartyState.RETURNED
            has_left = party.state is PartyState.LEFT or (party.is_awaited and party.left_in_order)
            self._parties[rank] = Party(session, state, self.number - 1, has_left)
            self.withdraw(rank)
            self._end_job_if_over()
        self.revision += 1

    def depart(self, rank: int, in_order: bool) -> None:
        """Note that a party's connection has ended. Its input to the open round still counts."""
        if self.is_durable and not in_order:
            self._parties[rank].is_awaited = True
        else:
            self._parties[rank].state = PartyState.LEFT if in_order else PartyState.DROPPED
            self.revision += 1
        if not any(party.is_connected for party in self._parties.values()):
            # The inputs must not reach another job. A party that reconnects submits its own again.
            self.inputs.clear()
        self._end_job_if_over()

    def may_be_early(self, rank: int) -> bool:
        """Whether the party finished this job, and the others may be about to."""
        party = self._parties[rank]
        return (
            party.state is PartyState.RETURNED
            and party.left_in_order
            and all(self._parties[other].state is PartyState.RETURNED for other in self.inputs)
        )

    def catch_up(self, rank: int, next_call: int) -> Outcome | None:
        """Return the latest result, and map the party's next call to the round after it."""
        number = self._skip_failures(self._latest.number + 1 if self._latest else 1)
        if any(later not in self._closed for later in range(number, self.number)):
            number = self.number
        party = self._parties[rank]
        party.state, party.offset = PartyState.MEMBER, number - next_call
        self.revision += 1
        return self._latest

    # Rounds.

    def submit(self, rank: int, call: int, submitted: Input) -> Outcome | None:
        """Add an input to the open round and return None, or return a past round's outcome."""
        party = self._parties[rank]
        number, signature = call + party.offset, submitted.signature
        if number == self.number:
            self.inputs[rank] = submitted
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
            if latest.number > number:
                party.offset = latest.number - call
                self.revision += 1
            return latest
        past = self._closed.get(number)
        if past is not None and (isinstance(past.result, Exception) or past.signature == signature):
            return past
        advice = "call latest() to catch up" if self._replays else "restart every worker"
        raise StateError(
            f"rank {rank} called {signature[0]} for round {number}, which is stale: the job is at "
            f"round {self.number}; {advice}"
        )

    def withdraw(self, rank: int) -> None:
        self.inputs.pop(rank, None)

    @property
    def is_complete(self) -> bool:
        return len(self.inputs) == self.world_size

    def close(self) -> Outcome:
        """Close the open round, because it is complete or its deadline has come."""
        ranks = tuple(sorted(self.inputs))
        inputs = [self.inputs[rank] for rank in ranks]
        result = self.find_error(ranks, inputs) or aggregate(inputs)
        return self.close_with(inputs[0].signature, ranks, result)

    def close_with(
        self, signature: tuple[str, ...], ranks: tuple[int, ...], result: Aggregate | Exception
    ) -> Outcome:
        outcome = Outcome(self.number, signature, ranks, result)
        self._remember(outcome)
        self.number += 1
        self.revision += 1
        self.inputs.clear()
        for rank, party in self._parties.items():
            if party.state is PartyState.RETURNED:
                party.state = PartyState.MEMBER
            if party.is_awaited and rank not in ranks and isinstance(result, Aggregate):
                party.state, party.is_awaited = PartyState.DROPPED, False
        return outcome

    def parties_needed(self, kind: str) -> int:
        return self._quorum if kind == "average" else self.world_size

    def find_error(self, ranks: tuple[int, ...], inputs: list[Input]) -> Exception | None:
        """Return why the open round cannot succeed with these ranks' inputs, if it cannot."""
        first = inputs[0].signature
        for rank, other in zip(ranks, inputs, strict=True):
            if other.signature != first:
                ours, theirs = _difference(first, other.signature)
                return MismatchError(
                    f"round {self.number} differs between ranks: rank {ranks[0]} {ours}, rank "
                    f"{rank} {theirs}. Every rank must make the same calls in the same order, "
                    "with the same dtype and size."
                )
        needed = self.parties_needed(first[0])
        if len(ranks) < needed:
            missing = name_ranks(set(range(self.world_size)).difference(ranks))
            short = f", short of its quorum of {needed}" if needed < self.world_size else ""
            return TimeoutError(
                f"round {self.number} ({first[0]}) reached its deadline without {missing}{short}; "
                "check on those parties, or raise the server's round timeout"
            )
        if first[0] == "average" and not any(each.weight for each in inputs):
            return MismatchError(f"round {self.number} has no average: every weight is 0")
        return None

    def _remember(self, outcome: Outcome) -> None:
        self._closed.pop(outcome.number - REMEMBERED_ROUNDS, None)
        before = self._closed.get(outcome.number - 1)
        result = before.result if before else None
        if isinstance(result, Aggregate) and result.nbytes > _SMALL_RESULT_BYTES:
            del self._closed[outcome.number - 1]
        if isinstance(outcome.result, Exception):
            self._closed[outcome.number] = outcome
        elif self._replays:
            self._closed[outcome.number] = outcome
            holds_model = self._latest is not None and self._latest.kind == "average"
            if outcome.kind == "average" or not (holds_model or outcome.kind == "barrier"):
                self._latest = outcome

    def _skip_failures(self, number: int) -> int:
        while number in self._closed and isinstance(self._closed[number].result, Exception):
            number += 1
        return number

    def _end_job_if_over(self) -> None:
        states = {party.state for party in self._parties.values()}
        if states != {PartyState.LEFT} and (
            PartyState.MEMBER in states or PartyState.RETURNED not in states
        ):
            return
        self._parties = {
            rank: Party(party.session, PartyState.MEMBER, 0, is_awaited=party.is_awaited)
            for rank, party in self._parties.items()
            if party.state is PartyState.RETURNED
        }
        self.inputs = {rank: each for rank, each in self.inputs.items() if rank in self._parties}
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
