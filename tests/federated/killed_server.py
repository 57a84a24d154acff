"""Starts a server again and again, each of which kills itself at a random point.

    python killed_server.py DIRECTORY PORT SIZE KILLS SECURE

A point is a call or a return of any function, on the loop or on the thread that writes, so the
choice does not depend on the machine's speed. Forking spares each server the imports. After each
kill, this prints the number of the open round on disk, and waits for a line.
"""

import asyncio
import itertools
import os
import random
import signal
import sys
import threading

import aiocomm.federated.secure.sessions  # noqa: F401
from aiocomm.federated import FederatedServer
from aiocomm.federated.checkpoint import Store

directory, port, size, kills, is_secure = sys.argv[1], *map(int, sys.argv[2:])
POINTS_IN_A_FEW_ROUNDS = 60_000 if is_secure else 20_000


async def serve(point):
    counter, is_started = itertools.count(), False

    def count(*_):
        if is_started and next(counter) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    if point is not None:
        threading.setprofile(count)
        sys.setprofile(count)
    settings = {"checkpoint_dir": directory, "secure_aggregation": bool(is_secure)}
    async with FederatedServer(size, port=port, **settings):
        is_started = True
        ended = asyncio.Event()  # The test has gone if its end of the pipe has.
        asyncio.get_running_loop().add_reader(0, ended.set)
        await ended.wait()


points = random.Random(kills)
for _ in range(kills):
    point = points.randrange(POINTS_IN_A_FEW_ROUNDS)
    if (child := os.fork()) == 0:
        asyncio.run(serve(point))
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    store = Store(directory, size, bool(is_secure))
    checkpoint = store.open()
    store.close()
    print(checkpoint.job.number if checkpoint else 1)
    input()
asyncio.run(serve(None))
