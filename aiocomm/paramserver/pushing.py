"""Sends a client's gradients, so that each server applies its share once."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from aiocomm._kernels.optimizer import all_finite
from aiocomm.errors import MismatchError
from aiocomm.paramserver.connection import Call, Connection, call_together
from aiocomm.paramserver.layout import Layout
from aiocomm.paramserver.serial import MAX_BYTES_ON_LOOP
from aiocomm.paramserver.shard import Array, Rows, Update

Gradient = tuple[Layout, Array, Rows | None]


class Pusher:
    def __init__(self, servers: Sequence[Connection]) -> None:
        self._servers = servers
        # Updates go one at a time, so that a server need only remember the number of the last.
        self._turn = asyncio.Lock()
        self._updates_sent = 0
        self._never_pushed_to = set(range(len(servers)))

    async def push(self, client: int, gradients: Sequence[Gradient]) -> None:
        async with self._turn:
            shares = await _share_out(gradients)
            # A server checks all of its share before it applies any, which is enough if it is the
            # only one. Otherwise bad input must be found here, before it has changed a server.
            if len(shares) > 1:
                await _check_finite(shares)
            for position in self._never_pushed_to.intersection(shares):
                await self._servers[position].read_clock()
                self._never_pushed_to.remove(position)
            self._updates_sent += 1
            calls = []
            for position, updates in shares.items():
                server, args = self._servers[position], (client, self._updates_sent, updates)
                calls.append(Call(server, (*args, False), partial(server.push_again, args)))
                if (endpoint := server.endpoint) is not None:
                    endpoint._expect_answer_within(sum(map(_nanoseconds_to_apply, updates)))
            try:
                clocks = await call_together("push", calls)
            except MismatchError:
                await _check_finite(shares)
                raise
            for call, clock in zip(calls, clocks, strict=True):
                call.connection.clock = clock


def _nanoseconds_to_apply(update: Update) -> int:
    """Return a generous guess, in which each row is a cache miss."""
    _, gradient, rows = update
    return gradient.nbytes // 5 + (0 if rows is None else 50 * len(rows))


async def _share_out(gradients: Sequence[Gradient]) -> dict[int, list[Update]]:
    def share_out() -> dict[int, list[Update]]:
        shares = defaultdict(list)
        for layout, gradient, rows in gradients:
            for server, update in layout.updates(gradient, rows):
                shares[server].append(update)
        return shares

    to_convert = sum(
        gradient.nbytes
        for layout, gradient, rows in gradients
        if rows is not None or not layout.takes_as_it_is(gradient)
    )
    return await asyncio.to_thread(share_out) if to_convert > MAX_BYTES_ON_LOOP else share_out()


async def _check_finite(shares: dict[int, list[Update]]) -> None:
    updates = [update for share in shares.values() for update in share]

    def check() -> None:
        for name, gradient, rows in updates:
            if not all_finite(gradient):
                raise ValueError(
                    f"the gradient of {name!r} holds NaN or infinity"
                    f"{'' if rows is None else ', or its repeated rows add up to that'}; "
                    "nothing was changed"
                ) from None

    if sum(gradient.nbytes for _, gradient, _ in updates) > 8 * MAX_BYTES_ON_LOOP:
        await asyncio.to_thread(check)
    else:
        check()
