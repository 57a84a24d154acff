"""Holds parties at a step of the protocol, so that a test can act at exactly that point."""

import asyncio

from aiocomm.federated.secure.party import Contribution
from tests.support import until

STEPS = ["advertise", "share", "mask", "unmask"]
SECURE = {"secure_aggregation": True}


class Gate:
    """The parties of `ranks` stop on their first prompt for `step`, until the gate opens."""

    def __init__(self, monkeypatch, step, *ranks):
        self._expected, self._opened = set(ranks), asyncio.Event()
        reply = Contribution.reply

        async def gated_reply(contribution, endpoint, head):
            if head[1] == step and contribution._rank in self._expected:
                self._expected.remove(contribution._rank)
                await self._opened.wait()
            await reply(contribution, endpoint, head)

        monkeypatch.setattr(Contribution, "reply", gated_reply)

    async def reached(self):
        await until(lambda: not self._expected)

    def open(self):
        self._opened.set()


async def pass_step_deadline(server, *missing):
    """Once only `missing` have not replied, act as if the step's time were up."""
    attempt = server._coordinator.attempt
    await until(lambda: set(attempt.questions) == set(missing))
    attempt.pass_deadline()
    await until(lambda: set(attempt.questions) != set(missing))


async def crash(comm, request):
    request.cancel()
    await comm.__aexit__(RuntimeError, None, None)
