"""How long an algorithm is expected to take, from its latency and bandwidth.

The figures are constants, and never measured at run time, so that the same call on the same
placement always gets the same algorithm and the same bits. docs/performance.md checks them.
"""

from __future__ import annotations

from typing import NamedTuple

from aiocomm.collectives.algorithms.trees import CHAIN

_MICROSECOND, _NANOSECOND = 1e-6, 1e-9
_FOLD_PER_BYTE = 0.04 * _NANOSECOND
_CORES = 2  # that are assumed for ranks which exchange messages within one machine


class Cost(NamedTuple):
    """What happens one thing after another, on the path that takes longest."""

    rounds: float
    messages: float
    nbytes: float
    folded: float = 0
    """The bytes that are read for reducing."""
    ranks: float = 1
    """How many times as many messages and bytes all ranks send together."""


class Medium(NamedTuple):
    latency: float
    per_message: float
    per_byte: float
    slice_bytes: int
    """Large data goes in slices of this size."""
    depth: int
    """This many slices may be on their way while the next is prepared."""

    def seconds(self, cost: Cost) -> float:
        work = cost.messages * self.per_message + cost.nbytes * self.per_byte
        work += cost.folded * _FOLD_PER_BYTE
        if self is LOOPBACK:
            # There is no wire, and the processor does all the work for every rank.
            work *= max(1, cost.ranks / _CORES)
        return cost.rounds * self.latency + work

    def slices(self, nbytes: float) -> int:
        return -int(-nbytes // self.slice_bytes)


LOOPBACK = Medium(3 * _MICROSECOND, 8 * _MICROSECOND, 0.25 * _NANOSECOND, 512 << 10, 2)
NETWORK = Medium(25 * _MICROSECOND, 5 * _MICROSECOND, 0.4 * _NANOSECOND, 1 << 20, 8)


def log(size: int, radix: int = 2) -> int:
    """Return the rounds in which `size` ranks are reached, if each round multiplies by `radix`."""
    return 0 if size <= 1 else 1 + log(-(-size // radix), radix)


def both(first: Cost, second: Cost) -> Cost:
    """Return the cost of one algorithm after another that has the same `ranks`."""
    return Cost(*(a + b for a, b in zip(first[:-1], second[:-1], strict=True)), first.ranks)


def all_pairs(size: int, each: float, slices: int, folds: bool = False) -> Cost:
    """Every rank sends `each` bytes to every other, at once."""
    return Cost(1, slices * (size - 1), (size - 1) * each, folds * size * each, size)


def halving(size: int, each: float, messages: float, slices: int, folds: bool = False) -> Cost:
    """The same bytes as `all_pairs`, in log rounds and with `messages` for each slice."""
    sent = (size - 1) * each
    return Cost(log(size), slices * messages, sent, folds * 2 * sent, size)


def ring(size: int, each: float, slices: int, folds: bool = False) -> Cost:
    sent = (size - 1) * each
    return Cost(size - 1, slices * (size - 1), sent, folds * 2 * sent, size)


def doubling(size: int, nbytes: float, slices: int) -> Cost:
    """Recursive doubling of all the data. Ranks beyond a power of two add two rounds."""
    rounds = size.bit_length() - 1 + 2 * (size.bit_count() > 1)
    return Cost(rounds, slices * rounds, rounds * nbytes, 2 * rounds * nbytes, size)


def tree(size: int, radix: int, nbytes: float, slices: int, folds: bool = False) -> Cost:
    """One way along a tree. The first slice reaches the last rank, and the others follow it."""
    if size == 1:
        return Cost(0, 0, 0)
    levels = size - 1 if radix == CHAIN else log(size, radix)
    children = 1
    if radix != CHAIN:
        children = (levels - 1) * (radix - 1) + (size - 1) // radix ** (levels - 1)
    messages = slices * children + (levels - 1 if radix == CHAIN else 0)
    sent = messages * nbytes / slices
    return Cost(levels, messages, sent, folds * (sent + nbytes), (size - 1) * slices / messages)


def bruck(size: int, radix: int) -> Cost:
    """Bruck's algorithm with small messages."""
    rounds = log(size, radix)
    return Cost(rounds, rounds * (radix - 1), 0, 0, size)
