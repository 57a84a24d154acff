"""The secure server's side of each connection: it passes on prompts, and refuses clear data."""

from __future__ import annotations

from typing import Any

from aiocomm._fast import Operand, recycled_array
from aiocomm.errors import LimitError, NotSupportedError, ProtocolError
from aiocomm.federated import wire
from aiocomm.federated.aggregation import Input, Payload
from aiocomm.federated.rounds import Outcome
from aiocomm.federated.secure import steps
from aiocomm.federated.secure.attempt import MaskedVector, Question
from aiocomm.federated.secure.coordinator import SecureCoordinator, SecureInput
from aiocomm.federated.secure.layout import OPS, Layout
from aiocomm.federated.secure.numbers import WORD
from aiocomm.federated.sessions import Session, Sessions


class SecureSessions(Sessions):
    _version = wire.SECURE_VERSION
    _coordinator: SecureCoordinator

    def _read_input(
        self,
        session: Session,
        kind: str,
        terms: list[Any],
        payload: Payload | None,
        destination: wire.Destination | None,
    ) -> Input | None:
        match kind, terms:
            case "secure", [str() as op] if op in OPS and payload and destination:
                layout = Layout(op, payload, destination.result())
                if layout.nbytes > session.endpoint._max_message_bytes:
                    raise LimitError(f"{layout.nbytes} bytes pass max_message_bytes")
                return SecureInput(layout.signature, layout=layout)
            case "barrier", [] if not payload:
                return Input((kind,))
            case "allreduce" | "average" | "broadcast" | "allgather", _:
                raise NotSupportedError("secure aggregation is on, so no call may be in the clear")
        return None

    async def _submit(self, session: Session, call: int, submitted: Input) -> Outcome:
        is_first = True
        while True:
            found = await self._coordinator.advance(session.rank, call, submitted, is_first)
            if isinstance(found, Outcome):
                return found
            attempt, question = found
            # The others' shares may close the round while this party is still replying.
            session.is_owed_answer = question.prompt.step == steps.UNMASK
            attempt.accept(
                session.rank, question, await self._ask(session, question, attempt.layout)
            )
            session.is_owed_answer, is_first = True, False

    async def _ask(
        self, session: Session, question: Question, layout: Layout
    ) -> bytes | MaskedVector | None:
        endpoint, (step, attempt, ranks, data) = session.endpoint, question.prompt
        await steps.send_bytes(endpoint, ["prompt", step, attempt, ranks], data)
        match await self._read(session):
            case ["absent", *_]:
                return None
            case ["masked", bool() as is_all_wide, *_] if step == steps.MASK:
                sizes = layout.count_words(is_all_wide)
                sections = [recycled_array((size,), WORD) for size in sizes]
                targets = list(map(Operand, sections))
                await wire.receive_chunks(endpoint, targets, steps.block_bytes(endpoint))
                return MaskedVector(is_all_wide, sections)
            case ["reply", listed] if step != steps.MASK:
                reply = await steps.receive_bytes(endpoint, listed, question.reply_bytes)
                if len(reply) == question.reply_bytes:
                    return reply
        raise ProtocolError(f"rank {session.rank} sent a malformed reply at the {step} step")
