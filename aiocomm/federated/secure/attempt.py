"""The server's side of one run of the protocol, with one set of keys. It does no I/O itself."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aiocomm.errors import ProtocolError
from aiocomm.federated.aggregation import Aggregate
from aiocomm.federated.checkpoint import MaskedSum
from aiocomm.federated.secure import rules, steps, unmasking
from aiocomm.federated.secure.layout import Layout
from aiocomm.federated.secure.numbers import Words
from aiocomm.federated.secure.primitives import PUBLIC_KEY_BYTES
from aiocomm.federated.secure.shamir import SHARE_BYTES
from aiocomm.federated.secure.steps import Prompt


class MaskedVector(NamedTuple):
    is_all_wide: bool
    sections: list[Words]


class Question(NamedTuple):
    """A prompt, and the size that its reply must have unless that is a masked vector."""

    prompt: Prompt
    reply_bytes: int = 0


class TooFewParties(Exception):
    def __init__(self, step: str, remaining: Sequence[int], needed: int, is_overdue: bool) -> None:
        self.step, self.needed, self.is_overdue = step, needed, is_overdue
        self.remaining = tuple(sorted(remaining))


class Attempt:
    """`collect` and `unmask` ask the questions, and the parties' sessions bring the replies.

    Args:
        layout: What the parties are adding up.
        world_size: The number of ranks in the job.
        timeout: How long a step may keep a party waiting.
        on_step: It is called when there are new questions.
    """

    def __init__(
        self, layout: Layout, world_size: int, timeout: float | None, on_step: Callable[[], None]
    ) -> None:
        self.layout = layout
        self.questions: dict[int, Question] = {}
        """The questions of this step that have no reply yet, by rank."""
        self._threshold = rules.threshold(world_size)
        self._timeout = timeout
        self._on_step = on_step
        self._replies: dict[int, Any] = {}
        self._lost: set[int] = set()
        self._progress = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._is_overdue = False

    def accept(self, rank: int, question: Question, reply: bytes | MaskedVector | None) -> None:
        """Take a reply, unless its step is over. None says that the party cannot give one."""
        if self.questions.get(rank) is not question:
            return
        if reply is None:
            return self.lose(rank)
        del self.questions[rank]
        self._replies[rank] = reply
        self._progress.set()

    def lose(self, rank: int) -> None:
        """Ask no more of this party. What it has sent still counts."""
        self._lost.add(rank)
        self.questions.pop(rank, None)
        self._progress.set()

    def note_waiting(self) -> None:
        """Start the step's clock. Like a round's, it runs only once some party has to wait."""
        if self.questions and self._timer is None and self._timeout is not None:
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self.pass_deadline)

    def pass_deadline(self) -> None:
        self._is_overdue = True
        self._progress.set()

    async def collect(self, ranks: Sequence[int], needed: int) -> MaskedSum:
        """Run the first three steps, which reveal nothing, and so may be abandoned."""
        attempt = secrets.token_bytes(16)
        question = Question(Prompt(steps.ADVERTISE, attempt, ()), steps.KEYS_BYTES)
        keys = await self._ask(dict.fromkeys(ranks, question), needed)

        prompt = Prompt(steps.SHARE, attempt, tuple(keys), b"".join(keys.values()))
        question = Question(prompt, (len(keys) - 1) * steps.SEALED_BYTES)
        sealed = {
            sender: steps.records_in(data, steps.SEALED_BYTES, steps.without(prompt.ranks, sender))
            for sender, data in (await self._ask(dict.fromkeys(keys, question), needed)).items()
        }

        sharers, questions = tuple(sealed), {}
        for rank in sharers:
            data = b"".join(sealed[sender][rank] for sender in steps.without(sharers, rank))
            questions[rank] = Question(Prompt(steps.MASK, attempt, sharers, data))
        vectors: dict[int, MaskedVector] = await self._ask(questions, needed)

        first = next(iter(vectors.values()))
        if any(vector.is_all_wide != first.is_all_wide for vector in vectors.values()):
            raise ProtocolError("the parties' masked vectors differ in size")
        await _in_turns(unmasking.add_up([vector.sections for vector in vectors.values()]))
        if len(helpers := vectors.keys() - self._lost) < self._threshold:
            raise TooFewParties(steps.MASK, list(helpers), self._threshold, is_overdue=False)
        mask_keys = {rank: keys[rank][PUBLIC_KEY_BYTES:] for rank in sharers}
        op, outline = self.layout.op, self.layout.payload
        return MaskedSum(attempt, op, outline, tuple(vectors), mask_keys, *first)

    async def unmask(self, masked: MaskedSum) -> Aggregate:
        prompt = Prompt(steps.UNMASK, masked.attempt, masked.contributors)
        question = Question(prompt, len(masked.mask_keys) * SHARE_BYTES)
        questions = dict.fromkeys(masked.contributors, question)
        shares = await self._ask(questions, self._threshold, enough=self._threshold)
        arrays = self.layout.allocate()
        await _in_turns(unmasking.unmask(masked, shares, arrays))
        return Aggregate([self.layout.payload_of(arrays)])

    async def _ask(
        self, questions: dict[int, Question], needed: int, enough: int | None = None
    ) -> dict[int, Any]:
        """Return the replies in rank order, once all or `enough` are in, or at the deadline."""
        step = next(iter(questions.values())).prompt.step
        self.questions = {rank: each for rank, each in questions.items() if rank not in self._lost}
        replies = self._replies = {}
        self._is_overdue = False
        self._on_step()
        try:
            while self.questions and not self._is_overdue:
                if len(replies) + len(self.questions) < needed:
                    raise TooFewParties(step, [*replies, *self.questions], needed, is_overdue=False)
                if enough is not None and len(replies) >= enough:
                    break
                self._progress.clear()
                await self._progress.wait()
        finally:
            self.questions, self._replies = {}, {}
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
        if len(replies) < needed:
            raise TooFewParties(step, list(replies), needed, self._is_overdue)
        return dict(sorted(replies.items()))


async def _in_turns(work: Iterator[None]) -> None:
    for _ in work:
        await asyncio.sleep(0)
