"""What every process of an episode has: its dice, its options, and the checks at its end."""

import asyncio
import collections
import contextlib
import faulthandler
import gc
import json
import logging
import random
import signal
import sys
import traceback

import numpy as np
import uvloop

from aiocomm import Request, _fast
from aiocomm.core.worker_lifecycle import running_workers
from aiocomm.testing import no_leaks
from tests.abuse.soak import hosts

HANG_SECONDS = 20
LARGEST = 6 << 20
NOISE = np.random.default_rng(0).integers(0, 256, 2 * LARGEST, np.uint8)
SCRIBBLE = 0xA5

_BRIEF_SECONDS = (0, 1e-5, 1e-4, 1e-3, 5e-3)


def noise(key, size):
    """Bytes that any process can work out from `key`, so that all of them can be compared."""
    start = key * 2654435761 % LARGEST
    return NOISE[start : start + size]


def random_size(dice, largest=LARGEST):
    """Mostly small, and often beside a power of two, where the engine changes its ways."""
    size = 2 ** dice.choices(range(23), [8] * 13 + [5] * 5 + [2, 1, 1, 0.5, 0.3])[0]
    return min(largest, max(0, size + dice.choice([-1, 0, 1, dice.randrange(size) // 2])))


class Actor(logging.Handler):
    def __init__(self, folder, seed, number):
        super().__init__(logging.ERROR)
        self.folder = folder
        self.seed = seed
        self.number = number
        self.random = random.Random(f"{seed} {number}")
        self.counts = collections.Counter()

    def emit(self, record):
        self.fault(self.format(record))

    def fault(self, text):
        with open(self.folder / f"{self.number}.faults", "a") as faults:
            print(text, file=faults)

    def say(self, what, value=None):
        draft = self.folder / f"{self.number}.draft"
        draft.write_text(json.dumps(value))
        draft.rename(self.folder / f"{self.number}.{what}")

    def has_heard(self, what):
        return (self.folder / what).exists()

    def options(self):
        choose = self.random.choice
        return {
            "spin": choose([0, "20us", "200us"]),
            "segment_size": choose([1024, 5000, 65536, 65536]),
            "max_unread_bytes": choose(["4KiB", "300KiB", "64MiB", "64MiB"]),
            "max_worker_unread_bytes": choose(["1MiB", "1GiB", "1GiB"]),
            "max_unread_messages": choose([16, 100, 40000]),
            # No deadline may come to the rescue of a hang.
            "timeout": None,
            "close_timeout": None,
        }

    async def dawdle(self):
        await asyncio.sleep(self.random.choice(_BRIEF_SECONDS))

    def impatience(self):
        return asyncio.timeout(self.random.choice(_BRIEF_SECONDS))

    @contextlib.contextmanager
    def reporting(self, context=""):
        try:
            yield
        except Exception:
            self.fault(f"{context} {traceback.format_exc()}")

    def show_hang(self):
        waits = collections.Counter()
        for task in asyncio.all_tasks():
            awaited, places = task.get_coro(), []
            while frame := getattr(awaited, "cr_frame", None):
                places.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
                awaited = awaited.cr_await
            waits[f"{' > '.join(places)} {awaited if isinstance(awaited, Request) else ''}"] += 1
        for where, count in sorted(waits.items()):
            self.fault(f"{count} x {where}")
        for worker in running_workers:
            self.fault(worker.statistics())
            for endpoint in worker._endpoints:
                self.fault(f"  {endpoint!r} {endpoint.statistics()}")


def act(folder, seed, number, role, arguments):
    hosts.move_in(number)
    actor = Actor(folder, seed, number)
    logging.getLogger().addHandler(actor)  # asyncio logs what callbacks and lost tasks raise
    sys.unraisablehook = lambda found: actor.fault(f"{found.exc_value!r} in {found.object!r}")
    faulthandler.enable()

    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, actor.show_hang)
        faulthandler.register(signal.SIGUSR2)
        with no_leaks():
            await role(actor, *arguments)

    gc.freeze()
    with actor.reporting():
        actor.random.choice([asyncio, uvloop]).run(main())
        gc.collect()
        kinds = collections.Counter(type(each) for each in gc.get_objects())
        left = {kind: count for kind, count in kinds.items() if kind.__module__ == _fast.__name__}
        assert not left, f"leaked {left}"
    actor.say("counts", actor.counts)
