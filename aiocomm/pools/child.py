"""How a process of a pool begins. It reads what it needs from a file that it has inherited."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import mmap
import os
import pickle
import sys
import traceback
import types
from typing import NamedTuple

import uvloop

from aiocomm._kernels.claims import TABLE_BYTES, ClaimTable
from aiocomm._system.cpython.processes import MultiprocessingState, interpreter_flags
from aiocomm._system.linux import die_with_parent
from aiocomm.core.worker import Worker
from aiocomm.errors import StateError
from aiocomm.keywords import WorkerOptions
from aiocomm.pools.runner import Runner

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; from aiocomm.pools.child import main; "
    "main(int(sys.argv[1]))"
)

_bootstrap: types.ModuleType | None = None
"""In a pool's process, the `__main__` that it began with."""


class Terms(NamedTuple):
    """They follow the claim table in the file."""

    parent: int
    address: str
    secret: bytes
    options: WorkerOptions
    concurrency: int
    argv: list[str]
    folder: str | None
    multiprocessing: MultiprocessingState


def command(path: list[str], descriptor: int) -> list[str]:
    return [sys.executable, *interpreter_flags(), "-c", _BOOTSTRAP, str(descriptor), *path]


def refuse_while_importing() -> None:
    """Raise if starting processes from here would make each of them start more."""
    if _bootstrap is None:
        return
    frames = traceback.walk_stack(None)
    if any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in frames):
        raise StateError(
            "a pool's process imported a module that starts a pool, which would never end; move "
            'that code under `if __name__ == "__main__":`'
        )


def main(descriptor: int) -> None:
    global _bootstrap
    with open(descriptor, "r+b") as file:
        claims = ClaimTable(mmap.mmap(descriptor, TABLE_BYTES))
        file.seek(TABLE_BYTES)
        terms: Terms = pickle.load(file)
    die_with_parent.tie_to(terms.parent)
    terms.multiprocessing.adopt()
    sys.argv[:] = terms.argv
    if terms.folder is not None:
        with contextlib.suppress(OSError):  # It has been removed since the pool started.
            os.chdir(terms.folder)

    # The pool's script gets a namespace with nothing of ours in it.
    script = types.ModuleType("__main__")
    vars(script)["__builtins__"] = builtins
    _bootstrap, sys.modules["__main__"] = sys.modules["__main__"], script
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        # `Runner.run` would take over SIGINT, which should interrupt a call as it does elsewhere.
        runner.get_loop().run_until_complete(_serve(terms, claims))


async def _serve(terms: Terms, claims: ClaimTable) -> None:
    async with Worker(**terms.options) as worker:
        endpoint = await worker.connect(terms.address, None)
        endpoint._learn_that_cores_are_busy()
        runner = Runner(endpoint, claims, terms.concurrency)
        await endpoint.send(terms.secret)
        await runner.run()
