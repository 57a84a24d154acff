"""What an algorithm writes: one rank's steps for one slice of a collective's data.

The engine goes through the steps once for each slice. Every `wait` begins a new *round*, and a
later round may lag behind by some slices. So one slice's journey overlaps the work on the next.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aiocomm._fast import Action, Space, When
from aiocomm.collectives.algorithms.regions import NOTHING, Region, joined, whole_lines


@dataclass(slots=True)
class Step:
    action: Action
    when: When
    round: int
    regions: Sequence[Region] = ()
    records: Sequence[int] = ()
    peer: int = 0
    channel: int = 0
    """Counts the messages that go one way between two ranks, for one slice."""
    divisor: int = 1
    message: int = 0
    messages: int = 0
    """A wait is for this many messages, from number `message` on."""
    lag: int = 0


class Plan:
    """The steps of `rank`, for data of up to `nbytes` in slices of up to `slice_bytes`.

    The last round lags `depth` slices behind the first. If data flows in a circle, as it does in an
    allreduce, a depth needs every rank to have the same number of rounds.
    """

    def __init__(self, rank: int, nbytes: int = 32, slice_bytes: int = 0, depth: int = 0) -> None:
        self.rank = rank
        self.slice_bytes = min(nbytes, whole_lines(slice_bytes) or nbytes)
        self.slices_parts = False
        """Whether each rank's rows are sliced by themselves, in place of the input as a whole."""
        self.riding_bytes = 0
        """The most of a payload that travels with its envelope."""
        self.scratch_bytes = self.messages = self.records = self.rounds = 0
        self._depth = min(depth, (nbytes - 1) // self.slice_bytes)
        self._steps: list[Step] = []
        self._when = When.EVERY
        self._awaited = 0
        self._channels: collections.Counter[tuple[Action, int]] = collections.Counter()

    def finish(self) -> list[Step]:
        assert self._awaited == self.messages, "the algorithm must wait for its last messages"
        for step in self._steps:
            step.lag = step.round * self._depth // (self.rounds or 1)
        return self._steps

    def add(self, action: Action, *regions: Region, records: Sequence[int] = ()) -> Step:
        self._steps.append(Step(action, self._when, self.rounds, regions, records))
        self.records = max(self.records, max(records, default=-1) + 1)
        return self._steps[-1]

    @contextlib.contextmanager
    def only(self, when: When) -> Iterator[None]:
        """Take the block's steps for just the first or the last slice."""
        self._when = when
        yield
        self._when = When.EVERY

    # Within this rank.

    def scratch(self, like: Region) -> Region:
        """Return working memory that can hold a copy of `like`."""
        place = self.scratch_bytes
        self.scratch_bytes += whole_lines(like.capacity(self.slice_bytes))
        return like.kept_in(Space.SCRATCH, place=place)

    def scratch_for_each(self, blocks: Sequence[Region]) -> list[Region]:
        """Like `scratch`. Copies lie side by side if their blocks do."""
        return [
            block
            for run in joined(blocks)
            for block in self.scratch(run).cut(run.width // blocks[0].width)
        ]

    def copy(self, target: Region, source: Region) -> None:
        self.add(Action.COPY, target, source)

    def fold(
        self, target: Region, inputs: Sequence[Region], divisor: int = 1, also: Region = NOTHING
    ) -> None:
        """Reduce `inputs`, in order, into `target` and `also`. An average divides by `divisor`.

        At most one input may be in this rank's `x` or `out`.
        """
        self.add(Action.FOLD, target, also, *inputs).divisor = divisor

    # Messages. They start at once, and their memory is in use until the next `wait`.

    def send(self, region: Region, dest: int) -> None:
        self._number(self.add(Action.SEND, region), dest)

    def recv(self, region: Region, source: int) -> None:
        self._number(self.add(Action.RECEIVE, region), source)

    def send_records(self, records: Sequence[int], dest: int) -> None:
        self._number(self.add(Action.SEND_RECORDS, records=records), dest)

    def recv_records(self, records: Sequence[int], source: int) -> None:
        self._number(self.add(Action.RECEIVE_RECORDS, records=records), source)

    def wait(self) -> None:
        """Wait for the messages that have started since the last wait."""
        self.rounds += self._when == When.EVERY
        if self._awaited < self.messages:
            step = self.add(Action.WAIT)
            step.message, step.messages = self._awaited, self.messages - self._awaited
            self._awaited = self.messages

    def _number(self, step: Step, peer: int) -> None:
        way = Action.SEND if step.action in (Action.SEND, Action.SEND_RECORDS) else Action.RECEIVE
        step.peer, step.message, step.channel = peer, self.messages, self._channels[way, peer]
        self._channels[way, peer] += 1
        self.messages += 1
