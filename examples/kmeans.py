"""k-means on points that are split among the ranks, checked against NumPy in one process.

Run with `aiocomm run -n 4 examples/kmeans.py`, or `make demo`.
"""

import argparse
import sys
import time

import numpy as np
import uvloop
from numpy.typing import NDArray

import aiocomm

Array = NDArray[np.float64]

CLUSTERS = 6
DIMENSIONS = 4
MOST_STEPS = 100


def make_points(count: int) -> Array:
    random = np.random.default_rng(0)
    blobs = random.uniform(-5, 5, (CLUSTERS, DIMENSIONS))
    return blobs[random.integers(CLUSTERS, size=count)] + random.normal(size=(count, DIMENSIONS))


def first_centres(points: Array) -> Array:
    """Points that lie far apart, so that each is likely to be in a cluster of its own."""
    sample, centres = points[:200], points[:1]
    while len(centres) < CLUSTERS:
        gaps = np.linalg.norm(sample[:, None] - centres, axis=2).min(axis=1)
        centres = np.vstack([centres, sample[gaps.argmax()]])
    return centres


def nearest(points: Array, centres: Array) -> NDArray[np.intp]:
    # einsum and not @, whose BLAS threads would fight the other ranks for the cores.
    closeness = np.einsum("pd,cd->pc", points, centres) - (centres**2).sum(axis=1) / 2
    labels: NDArray[np.intp] = closeness.argmax(axis=1)
    return labels


def tally(points: Array, centres: Array) -> Array:
    """A row for each centre: the sum of the points nearest to it, and then their number."""
    labels = nearest(points, centres)
    return np.column_stack([np.bincount(labels, each, CLUSTERS) for each in (*points.T, None)])


async def kmeans(comm: aiocomm.Communicator, points: Array, centres: Array) -> list[Array]:
    """Each step's totals over all ranks, until no point changes its cluster."""
    steps: list[Array] = []
    while len(steps) < MOST_STEPS:
        totals = await comm.allreduce(tally(points, centres))
        if steps and np.array_equal(totals, steps[-1]):
            break
        steps.append(totals)
        centres = totals[:, :-1] / totals[:, -1:]
    return steps


def kmeans_in_numpy(points: Array, centres: Array) -> Array:
    for _ in range(MOST_STEPS):
        totals = tally(points, centres)
        previous, centres = centres, totals[:, :-1] / totals[:, -1:]
        if np.array_equal(centres, previous):
            break
    return centres


async def time_allreduce(comm: aiocomm.Communicator, array: Array, repeats: int = 200) -> float:
    await comm.barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        await comm.allreduce(array)
    return (time.perf_counter() - started) / repeats


async def main(count: int) -> None:
    async with aiocomm.init() as comm:
        points = make_points(count if comm.rank == 0 else 0)
        start = await comm.broadcast(first_centres(points) if comm.rank == 0 else None)
        share = await comm.scatter(np.array_split(points, comm.world_size))

        started = time.perf_counter()
        steps = await kmeans(comm, share, start)
        seconds = time.perf_counter() - started
        sizes, centres = steps[-1][:, -1], steps[-1][:, :-1] / steps[-1][:, -1:]

        allreduce_seconds = await time_allreduce(comm, steps[-1])
        answers = await comm.gather(centres)
        neighbour = comm.endpoint((comm.rank + 1) % comm.world_size)
        await neighbour.ready()
        await comm.barrier()
    if comm.rank != 0:
        return

    print(f"k-means of {count:,} points on {comm.world_size} ranks, over {neighbour.transport}")
    for size, centre in zip(sizes, centres, strict=True):
        print(f"  {size:9,.0f} points around", *(f"{value:6.2f}" for value in centre))
    print(f"aiocomm: {len(steps)} steps in {seconds * 1e3:.0f} ms", end=", ")
    print(f"with an allreduce of {allreduce_seconds * 1e6:.1f} us in each")

    started = time.perf_counter()
    expected = kmeans_in_numpy(points, start)
    print(f"NumPy in one process: {(time.perf_counter() - started) * 1e3:.0f} ms")
    error = np.abs(np.array(answers) - expected).max()
    if not error < 1e-9:
        sys.exit(f"WRONG: the centres differ from NumPy's by {error:.1e}")
    print(f"OK: every rank's centres match NumPy's, to within {error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=500_000)
    count = parser.parse_args().points
    if count < CLUSTERS:
        parser.error(f"--points must be at least {CLUSTERS}")
    uvloop.run(main(count))
