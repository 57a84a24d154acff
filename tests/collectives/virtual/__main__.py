"""`make simulate`: the tables of docs/simulated.md."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable

from tests.collectives.virtual.bounds import NAMES, byte_bound, large_call, small_call
from tests.collectives.virtual.calls import World
from tests.collectives.virtual.job import Figures, simulate

WORLDS = [World.even(*shape) for shape in [(8, 1), (128, 1), (8, 8), (128, 16), (1024, 128)]]
LARGE_BYTES = 16 << 20


def run(world: World, name: str, is_large: bool) -> Figures:
    size = world.size
    return simulate(
        world, large_call(name, size, LARGE_BYTES) if is_large else small_call(name, size)
    )


def describe_small(world: World, name: str, figures: Figures) -> str:
    return f"{figures.rounds}, {figures.connections}, {figures.seconds * 1e6:,.0f} µs"


def describe_large(world: World, name: str, figures: Figures) -> str:
    share = figures.rank_bytes / byte_bound(world, name, LARGE_BYTES)
    memory, milliseconds = figures.memory / (1 << 20), figures.seconds * 1e3
    return f"{share:.2f}, {figures.connections:,}, {memory:.0f} MiB, {milliseconds:.1f} ms"


def print_table(
    names: tuple[str, ...], is_large: bool, describe: Callable[[World, str, Figures], str]
) -> None:
    print("| Ranks, hosts |", *(f"{world.size:,}, {len(world.counts)} |" for world in WORLDS))
    print("|---" * (1 + len(WORLDS)) + "|")
    with concurrent.futures.ProcessPoolExecutor(2) as pool:
        jobs = {(n, w): pool.submit(run, w, n, is_large) for n in names for w in WORLDS}
        for name in names:
            cells = (f"{describe(w, name, jobs[name, w].result())} |" for w in WORLDS)
            print(f"| `{name}` |", *cells, flush=True)


if __name__ == "__main__":
    print("Small: rounds, connections, time\n")
    print_table(("barrier", *NAMES), False, describe_small)
    print("\nLarge: bytes against the bound, connections, working memory, time\n")
    print_table(NAMES, True, describe_large)
