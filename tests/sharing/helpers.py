"""What the tests of sharing have in common."""

import contextlib
import os
import resource
import textwrap

import aiocomm
from tests.support import peer_process

_CONNECT = """\
import numpy as np
from tests.sharing.helpers import descriptor_limit, filled
worker = aiocomm.Worker(shared_memory=SHM)
ep = await worker.connect(ADDRESS)
"""


@contextlib.asynccontextmanager
async def connected_process(body, transport="shm", **constants):
    """A process that runs `body` with its `worker` and `ep`; and our endpoint to it."""
    async with aiocomm.Worker() as worker:
        constants |= {"ADDRESS": str(await worker.listen()), "SHM": transport == "shm"}
        async with peer_process(_CONNECT + textwrap.dedent(body), **constants) as process:
            yield process, await worker.accept()


def slab_bytes():
    """The memory in use by the slabs that this process has open, whoever touched it."""
    sizes = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("/memfd:aiocomm"):
                status = os.fstat(int(number))
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


@contextlib.contextmanager
def descriptor_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def filled(shape, value, dtype="u1"):
    array = aiocomm.empty(shape, dtype)
    array[...] = value
    return array
