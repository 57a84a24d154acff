"""Training that heals: killed ranks are replaced, and the weights come out exactly the same.

    aiocomm run -n 4 --max-restarts 3 examples/elastic.py
    aiocomm run -n 4 examples/elastic.py --undisturbed

In the first run, three ranks kill themselves with SIGKILL, and rank 0 is one of them. Both runs
print the same digest of the weights.

The data is the Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository. It comes with scikit-learn (`pip install scikit-learn`), which
is used for nothing else.
"""

import argparse
import hashlib
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import uvloop
from sklearn.datasets import load_digits

import aiocomm

STEPS = 300
BATCH = 32
LEARNING_RATE = 0.5
DEATHS = [(60, 1), (140, 0), (220, -1)]  # Each is a step and a rank.


async def run_to_the_end(work: Callable[[aiocomm.Communicator], Awaitable[None]]) -> None:
    """The healing loop. `work` is called again, with as many ranks, after each failure."""
    comm = aiocomm.init()
    size = comm.world_size
    while True:
        async with comm:
            try:
                if comm.world_size == size:
                    return await work(comm)
                comm = await comm.grow(size - comm.world_size)
            except (aiocomm.PeerFailedError, aiocomm.AbortedError):
                comm = await comm.shrink()


class Trainer:
    """Softmax regression. A batch depends only on the step and the rank, whoever has that rank."""

    def __init__(self, deaths: list[tuple[int, int]]) -> None:
        pixels, labels = load_digits(return_X_y=True)
        inputs = np.column_stack([pixels / 16, np.ones(len(pixels))])
        held_out = np.arange(len(labels)) % 5 == 0
        self.inputs, self.labels = inputs[~held_out], labels[~held_out]
        self.test_inputs, self.test_labels = inputs[held_out], labels[held_out]
        self.deaths = deaths
        self.starts, self.step, self.weights = 0, 0, np.zeros((inputs.shape[1], 10))

    async def train(self, comm: aiocomm.Communicator) -> None:
        # Survivors may be a step apart, and a newcomer has nothing. All follow the furthest.
        furthest = int(np.argmax(await comm.allgather(self.step)))
        state = self.starts + 1, self.step, self.weights
        self.starts, self.step, self.weights = await comm.broadcast(state, furthest)
        if comm.rank == 0:
            print(f"{comm.world_size} ranks start at step {self.step}")
        while self.step < STEPS:
            self.die_if_due(comm)
            gradient = await comm.allreduce(self.gradient(comm.rank), "avg")
            self.weights, self.step = self.weights - LEARNING_RATE * gradient, self.step + 1

    def gradient(self, rank: int) -> Any:
        rows = np.random.default_rng([self.step, rank]).choice(len(self.labels), BATCH)
        scores = self.inputs[rows] @ self.weights
        chances = np.exp(scores - scores.max(1, keepdims=True))
        errors = chances / chances.sum(1, keepdims=True) - np.eye(10)[self.labels[rows]]
        return self.inputs[rows].T @ errors / BATCH

    def die_if_due(self, comm: aiocomm.Communicator) -> None:
        for step, rank in self.deaths[self.starts - 1 : self.starts]:
            if (step, rank % comm.world_size) == (self.step, comm.rank):
                os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--undisturbed", action="store_true", help="kill no rank")
    is_undisturbed = parser.parse_args().undisturbed
    if not is_undisturbed and int(os.environ.get("AIOCOMM_WORLD_SIZE", "1")) < 2:
        sys.exit(f"This needs two ranks or more.\n\n{__doc__}")
    trainer = Trainer([] if is_undisturbed else DEATHS)
    uvloop.run(run_to_the_end(trainer.train))
    accuracy = np.mean((trainer.test_inputs @ trainer.weights).argmax(1) == trainer.test_labels)
    digest = hashlib.sha256(trainer.weights.tobytes()).hexdigest()[:16]
    print(f"{accuracy:.1%} of the held-out digits are right, and the weights' digest is {digest}")


if __name__ == "__main__":
    main()
