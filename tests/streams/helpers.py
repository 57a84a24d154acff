"""What the tests of streams and topics share."""

import asyncio
import itertools
import sys

from tests.engine.helpers import round_trips
from tests.support import until


class Source:
    """A generator for a handler or an argument, which counts what happens to it."""

    def __init__(self, make=lambda number: number):
        self.make = make
        self.started = self.closed = self.yielded = 0

    def plain(self, count=None):
        self.started += 1
        try:
            for number in itertools.islice(itertools.count(), count):
                self.yielded += 1
                yield self.make(number)
        finally:
            self.closed += 1

    async def __call__(self, count=None):
        self.started += 1
        try:
            for number in itertools.islice(itertools.count(), count):
                self.yielded += 1
                yield self.make(number)
        finally:
            if sys.exception():
                await asyncio.sleep(0)  # a second cancellation would land here
            self.closed += 1


async def collect(items):
    return [item async for item in items]


async def until_steady(pair, measure):
    """The value of `measure()`, once some traffic and time have left it unchanged."""
    while True:
        before = measure()
        await round_trips(pair)
        await asyncio.sleep(0.03)
        await round_trips(pair)
        if measure() == before:
            return before


async def until_nothing_is_left(pair):
    await until(lambda: len(asyncio.all_tasks()) <= 1)
    await round_trips(pair)
    for endpoint in pair:
        held = endpoint.statistics()
        assert (held.unread_messages, held.unread_bytes, held.queued_sends) == (0, 0, 0)
