"""Training that goes on when a rank is killed: shrink, share the state, and continue.

Run with `aiocomm run -n 4 --keep-going examples/survive_a_lost_rank.py`. Rank 0 kills itself
with SIGKILL midway, so the launcher reports it and exits with 137 once the others have finished.
"""

import os
import signal
import sys

import numpy as np
import uvloop
from numpy.typing import NDArray

import aiocomm

Array = NDArray[np.float64]

STEPS = 100
FATAL_STEP = 30
LEARNING_RATE = 0.1
TRUE_WEIGHTS = np.linspace(-1, 1, 8)


class Trainer:
    """Linear regression, on samples that only this process has."""

    def __init__(self, first_rank: int) -> None:
        random = np.random.default_rng(first_rank)
        self.inputs = random.normal(size=(500, len(TRUE_WEIGHTS)))
        self.targets = self.inputs @ TRUE_WEIGHTS + random.normal(scale=0.01, size=500)
        self.is_doomed = first_rank == 0
        self.step = 0
        self.weights: Array = np.zeros_like(TRUE_WEIGHTS)

    async def train(self, comm: aiocomm.Communicator) -> None:
        # A collective that fails can still succeed on some ranks, so they may be a step apart.
        self.step, self.weights = await comm.broadcast((self.step, self.weights))
        while self.step < STEPS:
            if self.is_doomed and self.step == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            errors = self.inputs @ self.weights - self.targets
            gradient = await comm.allreduce(errors @ self.inputs / len(errors), "avg")
            self.weights -= LEARNING_RATE * gradient
            self.step += 1
            if comm.rank == 0 and self.step % 20 == 0:
                print(f"step {self.step}, {comm.world_size} ranks: loss {np.mean(errors**2):.5f}")


async def train_to_the_end(comm: aiocomm.Communicator, trainer: Trainer) -> None:
    try:
        await trainer.train(comm)
    # A rank that hears of its neighbour's shrink before it hears of the death gets AbortedError.
    except (aiocomm.PeerFailedError, aiocomm.AbortedError) as error:
        print(f"step {trainer.step}: {error}")
    else:
        return
    async with await comm.shrink() as survivors:
        await train_to_the_end(survivors, trainer)


async def main() -> None:
    async with aiocomm.init() as comm:
        if not comm.is_distributed:
            sys.exit(f"This needs two ranks or more.\n\n{__doc__}")
        trainer = Trainer(comm.rank)
        await train_to_the_end(comm, trainer)
    error = np.abs(trainer.weights - TRUE_WEIGHTS).max()
    print(f"finished {trainer.step} steps; the weights are within {error:.4f} of the truth")


if __name__ == "__main__":
    uvloop.run(main())
