"""Targets that a pool's processes can import, and ways to hold them at a known point."""

import asyncio
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import aiocomm
from tests.support import until


def same(value):
    return value


def fail(error):
    raise error


class Gate:
    """A call that passes it marks its arrival, and blocks until the test opens it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def __call__(self, result=None):
        (self.folder / str(os.getpid())).touch()
        while not (self.folder / "open").exists():
            time.sleep(0.002)
        return result

    @property
    def pids(self):
        return [int(path.name) for path in self.folder.iterdir() if path.name.isdigit()]

    async def reached(self, count=1):
        await until(lambda: len(self.pids) >= count)
        return self.pids

    def wait_until_reached(self, count=1):
        wait_until(lambda: len(self.pids) >= count)
        return self.pids

    def open(self):
        (self.folder / "open").touch()


def log_run(path, label):
    with open(path, "a") as file:
        file.write(f"{label}\n")
    return label


def runs_in(path):
    return path.read_text().split() if path.exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


async def warm_up(pool):
    """Make the pool expect quick calls, so that it sends them ahead."""
    for _ in range(3):
        await asyncio.gather(*[pool.call(same, number) for number in range(300)])


def start_script(folder, text, *flags):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(text))
    root = str(Path(aiocomm.__file__).parents[1])
    return subprocess.Popen(
        [sys.executable, *flags, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=folder,
        env={**os.environ, "PYTHONPATH": root},
    )


def run_script(folder, text, *flags):
    """Return what a script prints. It must succeed, and write nothing to standard error."""
    with start_script(folder, text, *flags) as process:
        try:
            output, errors = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "")
    return output
