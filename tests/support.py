"""Helpers that tests share: `from tests.support import peer_process`."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import trustme

import aiocomm

_PROGRAM = """\
import asyncio, os, sys, time
import aiocomm, {loop}
{constants}
async def main():
{body}
{loop}.run(main())
"""


class PeerProcess:
    def __init__(self, process):
        self._process = process
        self._output = b""
        self.pid = process.pid

    async def line(self):
        """The next line that it prints, or "" once its output has ended."""
        descriptor = self._process.stdout.fileno()
        while b"\n" not in self._output:
            await readable(descriptor)
            self._output += os.read(descriptor, 1 << 16) or b"\n"
        line, _, self._output = self._output.partition(b"\n")
        return line.decode()

    def tell(self, line=""):
        """Answer its `input()`, which is the way to block its loop until the test says so."""
        self._process.stdin.write(f"{line}\n".encode())

    def kill(self, number=signal.SIGKILL):
        self._process.send_signal(number)

    def block_until_exit(self):
        """Its exit status, with the test's own loop blocked meanwhile."""
        return self._process.wait(60)

    async def wait(self):
        """Its exit status."""
        await until(lambda: self._process.poll() is not None)
        return self._process.returncode


@contextlib.asynccontextmanager
async def peer_process(body, *, prefix=(), **constants):
    """Run `body` as `async def main()` in a new process, on the same kind of loop as the test.

    It sees asyncio, os, sys, time, aiocomm and `constants`, which travel by `repr`. `prefix` is a
    command that execs the rest. The process is killed at the end of the block.
    """
    program = _PROGRAM.format(
        loop=type(asyncio.get_running_loop()).__module__.partition(".")[0],
        constants="\n".join(f"{name} = {value!r}" for name, value in constants.items()),
        body=textwrap.indent(textwrap.dedent(body), "    "),
    )
    with subprocess.Popen(
        [*prefix, sys.executable, "-u", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        cwd=Path(aiocomm.__file__).parent.parent,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    ) as process:
        try:
            yield PeerProcess(process)
        finally:
            process.kill()


def certificates(directory):
    """A new authority, as a function `issue(*names)` that returns an `aiocomm.TLS`.

    Without names, the certificate is for 127.0.0.1 and localhost. `trusting` is a `TLS` whose ca
    to use in place of this one, and other keywords go to trustme's `issue_cert`.
    """
    folder, serials = Path(tempfile.mkdtemp(dir=directory)), itertools.count()
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")

    def issue(*names, server_name=None, trusting=None, **details):
        if not names:  # trustme wants one, and an email address names no host
            names = ["a@example.org"] if "common_name" in details else ["127.0.0.1", "localhost"]
        leaf, stem = authority.issue_cert(*names, **details), folder / str(next(serials))
        cert, key = stem.with_suffix(".pem"), stem.with_suffix(".key")
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(key)
        ca = trusting.ca if trusting else folder / "ca.pem"
        return aiocomm.TLS(cert, key, ca, server_name=server_name)

    return issue


async def readable(descriptor):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def until(condition, timeout=30):
    """Wait for a condition that has no event of its own."""
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.001)


async def turns(count=20):
    """Let the loop go round, to show that something does not happen."""
    for _ in range(count):
        await asyncio.sleep(0)
