"""An episode's processes: starting them, harming them, and hearing how they ended.

They talk to the director through files, which a kill at any moment cannot jam.
"""

import collections
import faulthandler
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from tests.abuse.soak.actor import HANG_SECONDS, act

os.environ["OPENBLAS_NUM_THREADS"] = "1"
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.abuse.soak.healing", "tests.abuse.soak.mesh"])
faulthandler.enable()


class Cast:
    def __init__(self, seed, seconds):
        self.seed = seed
        self.seconds = seconds
        self.random = random.Random(seed)
        self.counts = collections.Counter()
        self.faults = []
        self.living = {}
        self.killed = set()
        self._processes = {}
        self._stopped = {}  # until when

    def __enter__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="aiocomm-soak-")
        self.folder = Path(self._directory.name)
        return self

    def __exit__(self, *exception):
        for process in self._processes.values():
            process.kill()
            process.join()
            process.close()
        self._directory.cleanup()

    def start(self, role, *arguments):
        """Run `await role(actor, *arguments)` in a new process. They are numbered from 0."""
        number = len(self._processes)
        process = _CONTEXT.Process(
            target=act, args=(self.folder, self.seed, number, role, arguments)
        )
        process.start()
        self.living[number] = self._processes[number] = process

    def signal(self, number, which):
        if self._processes[number].is_alive():
            os.kill(self._processes[number].pid, which)

    def kill(self, number):
        self.killed.add(number)
        self.living.pop(number).kill()
        self.counts["kills"] += 1

    def stop_one(self):
        number = self.random.choice(list(self.living))
        self.signal(number, signal.SIGSTOP)
        self._stopped[number] = time.monotonic() + self.random.choice([0.001, 0.01, 0.1, 0.5])
        self.counts["stops"] += 1

    def moments(self):
        """Yield at random times for the length of the episode, and then say that it is over."""
        end = time.monotonic() + self.seconds
        while time.monotonic() < end:
            time.sleep(self.random.expovariate(10))
            self._resume(time.monotonic())
            yield
        self._resume(float("inf"))
        self.announce("over")

    def announce(self, what):
        (self.folder / what).touch()

    def wait_for_all(self, what):
        """Until each living process has said `what`, or has ended."""
        deadline = time.monotonic() + HANG_SECONDS
        while time.monotonic() < deadline and any(
            process.is_alive() and not (self.folder / f"{number}.{what}").exists()
            for number, process in self.living.items()
        ):
            time.sleep(0.01)

    def said(self, what):
        return {
            int(path.stem): json.loads(path.read_text()) for path in self.folder.glob(f"*.{what}")
        }

    def finish(self):
        """Every process that was not killed must now end by itself, and without complaint."""
        deadline = time.monotonic() + HANG_SECONDS
        for process in self._processes.values():
            process.join(max(0, deadline - time.monotonic()))
        for number, process in self._processes.items():
            if process.is_alive():
                self.signal(number, signal.SIGUSR1)
                process.join(1)
                if not (self.folder / f"{number}.faults").exists():  # its loop is stuck too
                    self.signal(number, signal.SIGUSR2)
                    process.join(1)
                self.faults.append(f"process {number} hung")
            elif process.exitcode and number not in self.killed:
                self.faults.append(f"process {number} ended with status {process.exitcode}")
        for path in sorted(self.folder.glob("*.faults")):
            self.faults.append(f"process {path.stem}: {path.read_text()[:6000]}")
        for counts in self.said("counts").values():
            self.counts.update(counts)

    def _resume(self, now):
        for number, until in list(self._stopped.items()):
            if until <= now:
                del self._stopped[number]
                self.signal(number, signal.SIGCONT)
