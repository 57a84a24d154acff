"""A small allgather for a collective that is a coroutine, such as `split`, to await."""

from __future__ import annotations

from typing import Any

from aiocomm._fast import CommunicatorBase, ExchangePlan, Request


def plan_exchange(
    comm: CommunicatorBase, name: str, data: object, root: int = 0, out: object = None
) -> ExchangePlan:
    """Check the arguments of a collective that moves data, as a call to it would."""
    group, limit = comm._group, comm._engine.budget.max_message_bytes
    return ExchangePlan(name, group.rank, group.size, limit, data, root, out, comm._engine.codec)


def share(comm: CommunicatorBase, signature: bytes, value: object) -> Request[list[Any]]:
    """Make sure that all ranks have the same `signature`, and give every rank's `value`."""
    plan = plan_exchange(comm, "allgather", value)
    return comm._executor.start_part("allgather", plan, signature=signature)
