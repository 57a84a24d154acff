"""Three hospitals train one classifier by federated averaging, and no patient's row leaves them.

    python examples/federated_averaging.py

That runs the server and all three here. The server sees only masked models. It is killed halfway
through, and a new one resumes the job from its checkpoint. To run them apart, as real ones would:

    aiocomm federated --world-size 3 --port 9091 --secure-aggregation --checkpoint-dir state
    python examples/federated_averaging.py --server 127.0.0.1:9091 --rank 0    # and 1, and 2

The data is the Breast Cancer Wisconsin (Diagnostic) set, by William H. Wolberg, W. Nick Street and
Olvi L. Mangasarian, from the UCI Machine Learning Repository. It comes with scikit-learn
(`pip install scikit-learn`), which is used for nothing else.
"""

import argparse
import asyncio
import contextlib
import logging
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_breast_cancer

from aiocomm.address import Address, AddressLike
from aiocomm.federated import FederatedCommunicator

HOSPITALS = 3
ROUNDS = 20

Array = NDArray[Any]
Model = dict[str, Array]


def load(rank: int) -> tuple[Array, Array, Array, Array]:
    """This hospital's patients, and a test set that all share."""
    x, y = load_breast_cancer(return_X_y=True)
    held_out = np.arange(len(y)) % 4 == 0
    # Split by tumour size, so that no hospital sees typical patients.
    by_size = np.flatnonzero(~held_out)[np.argsort(x[~held_out, 0], kind="stable")]
    mine = np.split(by_size, [120, 330])[rank]
    return x[mine], y[mine], x[held_out], y[held_out]


def train(model: Model, x: Array, y: Array, steps: int) -> Model:
    """Logistic regression, by gradient descent."""
    weights, bias = model["weights"], model["bias"]
    for _ in range(steps):
        error = 1 / (1 + np.exp(-(x @ weights + bias))) - y
        weights = weights - 0.2 * x.T @ error / len(y)
        bias = bias - 0.2 * error.mean()
    return {"weights": weights, "bias": bias}


def accuracy(model: Model, x: Array, y: Array) -> float:
    return float(np.mean((x @ model["weights"] + model["bias"] > 0) == y))


async def hospital(
    rank: int, server: AddressLike, halfway: Callable[[], Awaitable[None]] | None = None
) -> None:
    x, y, test_x, test_y = load(rank)
    model = untrained = {"weights": np.zeros(x.shape[1]), "bias": np.zeros(1)}

    async with FederatedCommunicator(rank, HOSPITALS, server, secure_aggregation=True) as comm:
        mean, square = await comm.average([x.mean(0), (x**2).mean(0)], weight=len(y))
        x, test_x = ((rows - mean) / np.sqrt(square - mean**2) for rows in (x, test_x))
        for number in range(ROUNDS):
            if halfway is not None and number == ROUNDS // 2:
                await halfway()
            model = await comm.average(train(model, x, y, steps=5), weight=len(y))

    alone = train(untrained, x, y, steps=5 * ROUNDS)
    print(
        f"hospital {rank}, {len(y)} patients: {accuracy(alone, test_x, test_y):.1%} right alone, "
        f"{accuracy(model, test_x, test_y):.1%} together"
    )


@contextlib.asynccontextmanager
async def server_process(directory: str, port: int) -> AsyncIterator[Address]:
    """Run `aiocomm federated`, and kill it at the end of the block."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "aiocomm", "federated", f"--world-size={HOSPITALS}"),
        *(f"--port={port}", "--secure-aggregation", f"--checkpoint-dir={directory}"),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        assert process.stdout is not None
        line = (await process.stdout.readline()).decode()
        if not line:
            raise RuntimeError("the server did not start")
        yield Address.parse(line.split()[-1])
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def everyone() -> None:
    with tempfile.TemporaryDirectory() as directory:
        async with contextlib.AsyncExitStack() as server:
            address = await server.enter_async_context(server_process(directory, 0))

            async def replace_server() -> None:
                await server.aclose()
                print("the server was killed, and a new one starts from its checkpoint")
                await server.enter_async_context(server_process(directory, address.port))

            others = (hospital(rank, address) for rank in range(1, HOSPITALS))
            await asyncio.gather(hospital(0, address, replace_server), *others)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Federated averaging between three hospitals.")
    parser.add_argument("--server", help="the address that `aiocomm federated` printed")
    parser.add_argument("--rank", type=int, choices=range(HOSPITALS))
    arguments = parser.parse_args()
    if (arguments.server is None) != (arguments.rank is None):
        parser.error("--server and --rank go together")
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    asyncio.run(hospital(arguments.rank, arguments.server) if arguments.server else everyone())
