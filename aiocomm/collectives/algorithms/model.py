"""How long an algorithm is expected to take, from its latency and bandwidth.

The figures are constants, and never measured at run time, so that the same call on the same
placement always gets the same algorithm and the same bits. docs/performance.md checks them against
measurement, and docs/simulated.md shows the choices on larger worlds.
"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import NamedTuple

from aiocomm.collectives.algorithms.placement import Placement

_MICROSECOND, _NANOSECOND = 1e-6, 1e-9
_FOLD_PER_BYTE = 0.04 * _NANOSECOND
_COPY_PER_BYTE = 0.1 * _NANOSECOND
_CORES = 2  # that are assumed for ranks which exchange messages within one machine
_BOTH_ENDS = 1.7  # the processor's work for a message, against its sender's share of that


class Cost(NamedTuple):
    """What happens one thing after another, on the path that takes longest."""

    rounds: float
    messages: float
    nbytes: float
    """The bytes that cross the medium. A machine's ranks all share its one link to the network."""
    folded: float = 0
    """The bytes that are read for reducing."""
    copied: float = 0
    """The bytes that go between the ranks of a machine, when there are several machines."""
    ranks: float = 1
    """How many times as many messages and bytes all ranks send together."""

    def nearby(self) -> Cost:
        """Return the cost of the same steps if none of them crosses the network."""
        return self._replace(rounds=0, nbytes=0, copied=self.copied + self.nbytes)


class Medium(NamedTuple):
    latency: float
    per_message: float
    per_byte: float
    slice_bytes: int
    """Large data goes in slices of this size."""
    depth: int
    """This many slices may be on their way while the next is prepared."""
    halvings: int = 0
    """A pipeline through many ranks may halve its slices this many times."""

    def seconds(self, cost: Cost) -> float:
        work = cost.messages * self.per_message + cost.nbytes * self.per_byte
        work += cost.folded * _FOLD_PER_BYTE + cost.copied * _COPY_PER_BYTE
        if self is LOOPBACK:
            # There is no wire, and the processor does all the work for every rank.
            work *= max(1, cost.ranks * _BOTH_ENDS / _CORES)
        return cost.rounds * self.latency + work


LOOPBACK = Medium(3 * _MICROSECOND, 5 * _MICROSECOND, 0.22 * _NANOSECOND, 1 << 20, 1)
NETWORK = Medium(25 * _MICROSECOND, 5 * _MICROSECOND, 0.4 * _NANOSECOND, 1 << 20, 8, 5)


class Spread(NamedTuple):
    """An algorithm's `size` members are on so many `machines`, with at `most` so many on each."""

    size: int
    machines: int
    most: int

    @classmethod
    def of(cls, machines: Sequence[Sized]) -> Spread:
        size = sum(map(len, machines))
        if len(machines) == 1:
            return cls(size, size, 1)  # The medium is then the loopback, and every message uses it.
        return cls(size, len(machines), max(map(len, machines)))


def log(size: int, radix: int = 2) -> int:
    """Return the rounds in which `size` ranks are reached, if each round multiplies by `radix`."""
    return 0 if size <= 1 else 1 + log(-(-size // radix), radix)


def total(first: Cost, second: Cost) -> Cost:
    """Return the cost of one algorithm after another. It has the `ranks` of the first."""
    return Cost(*(a + b for a, b in zip(first[:-1], second[:-1], strict=True)))._replace(
        ranks=first.ranks
    )


def there_and_back(cost: Cost) -> Cost:
    """Return the cost of reducing, and then spreading the result by the reverse steps."""
    return total(cost, cost._replace(folded=0))


# Every member has `each` bytes for every other.


def all_pairs(spread: Spread, each: float, slices: int, folds: bool = False) -> Cost:
    size, _, most = spread
    crossing = most * (size - most) * each
    return Cost(1, slices * (size - 1), crossing, folds * size * each, (most - 1) * each, size)


def halving(spread: Spread, each: float, messages: float, slices: int, folds: bool = False) -> Cost:
    """In log rounds, and with `messages` for each slice."""
    size, machines, most = spread
    # Only if all machines have as many members can the largest exchanges stay within each.
    apart = machines if size == machines * most else size
    crossing, copied = most * (apart - 1) * each, (size - apart) * each
    return Cost(
        log(apart), slices * messages, crossing, folds * 2 * (size - 1) * each, copied, size
    )


def ring(spread: Spread, each: float, slices: int, folds: bool = False) -> Cost:
    size, machines, _ = spread
    sent = (size - 1) * each
    copied = (size - machines) * each
    return Cost(machines - 1, slices * (size - 1), sent, folds * 2 * sent, copied, size)


def bruck(size: int, radix: int) -> Cost:
    """Bruck's algorithm with small messages."""
    rounds = log(size, radix)
    return Cost(rounds, rounds * (radix - 1), 0, ranks=size)


# All `nbytes` go in each round.


def doubling(spread: Spread, nbytes: float, slices: int) -> Cost:
    """Recursive doubling. Members beyond a power of two add two rounds."""
    return _in_pairs(
        spread, spread.size.bit_length() - 1 + 2 * (spread.size.bit_count() > 1), nbytes, slices
    )


def doubling_scan(spread: Spread, nbytes: float, slices: int) -> Cost:
    return _in_pairs(spread, log(spread.size), nbytes, slices)


def _in_pairs(spread: Spread, rounds: int, nbytes: float, slices: int) -> Cost:
    near = spread.most.bit_length() - 1
    crossing, folded = (rounds - near) * spread.most * nbytes, 2 * rounds * nbytes
    return Cost(rounds - near, slices * rounds, crossing, folded, near * nbytes, spread.size)


def through_segment(size: int, rails: int, nbytes: float) -> Cost:
    """A host's `size` ranks show their inputs to `rails` of them, and copy the sums."""
    return Cost(0, 0, 0, size * nbytes / rails, 2 * nbytes)


# One way along a tree. The first slice reaches the last member, and the others follow it.


def flat_tree(size: int, radix: int, nbytes: float, slices: int, folds: bool = False) -> Cost:
    if size == 1:
        return Cost(0, 0, 0)
    levels = log(size, radix)
    children = (levels - 1) * (radix - 1) + (size - 1) // radix ** (levels - 1)
    sent = children * nbytes
    return Cost(levels, slices * children, sent, folds * (sent + nbytes), 0, (size - 1) / children)


def tree(spread: Spread, radix: int, nbytes: float, slices: int, folds: bool = False) -> Cost:
    between = flat_tree(spread.machines, radix, nbytes, slices, folds)
    return total(between, flat_tree(spread.most, radix, nbytes, slices, folds).nearby())


def star(spread: Spread, nbytes: float, slices: int, folds: bool = False) -> Cost:
    size, _, most = spread
    crossing, copied = (size - most) * nbytes, (most - 1) * nbytes
    return Cost(1, slices * (size - 1), crossing, folds * size * nbytes, copied)


def chain(spread: Spread, nbytes: float, slices: int, folds: bool = False) -> Cost:
    hops, near = spread.machines - 1, spread.size - spread.machines
    return _pipeline(spread.size, hops, near, 1, nbytes, slices, folds)


def chain_by_rank(placement: Placement, nbytes: float, slices: int) -> Cost:
    """A chain that reduces in rank order, and so may go through a machine's link several times."""
    size, visits = placement.size, placement.visits()
    if len(visits) == 1:
        return chain(Spread.of(placement.machines), nbytes, slices, folds=True)
    cost = _pipeline(size, sum(visits) - 1, size - sum(visits), 1, nbytes, slices, folds=True)
    return cost._replace(nbytes=max(cost.nbytes, max(visits) * nbytes))


def double_tree(spread: Spread, nbytes: float, slices: int, folds: bool = False) -> Cost:
    hops = (spread.machines - 1).bit_length()
    near = 0 if spread.most == 1 else hops + spread.most.bit_length()
    return _pipeline(spread.size, hops, near, 2, nbytes, slices, folds)


def _pipeline(
    size: int, hops: int, near: int, halves: int, nbytes: float, slices: int, folds: bool
) -> Cost:
    """A slice crosses the medium `hops` times, and goes `near` steps within machines."""
    turns, slice_bytes = max(1, slices + hops + near - 1), nbytes / slices
    crossing, copied = (turns - near) * slice_bytes, near * slice_bytes
    folded = folds * (crossing + copied + nbytes)
    return Cost(hops, halves * turns, crossing, folded, copied, (size - 1) * slices / turns)
