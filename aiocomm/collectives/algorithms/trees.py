"""Trees of ranks, and the collectives that go up or down one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aiocomm._fast import When
from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import NOTHING, Region

CHAIN, BINOMIAL, WIDE = 1, 2, 8
"""Radixes. A wide tree of up to 8 ranks is a star."""


class Tree(NamedTuple):
    """One rank's place in a tree of `size` ranks."""

    size: int
    parent: int | None
    branches: list[Sequence[int]]
    """The ranks below each child, starting with that child. The largest branch is first."""

    @property
    def children(self) -> list[int]:
        return [branch[0] for branch in self.branches]


def k_nomial_tree(members: Sequence[int], rank: int, radix: int) -> Tree:
    """Return the tree whose root is the first member.

    A child is 1 to `radix - 1` times a power of `radix` places after its parent. So a rank has the
    same few neighbours whichever way `members` is rotated.
    """
    size, place = len(members), members.index(rank)
    if radix == CHAIN:
        rest = members[place + 1 :]
        return Tree(size, members[place - 1] if place else None, [rest] if rest else [])
    span, branches = 1, []
    while span < size and place % (span * radix) == 0:
        starts = range(place + span, min(place + span * radix, size), span)
        branches += [members[start : start + span] for start in starts]
        span *= radix
    parent = members[place - place % (span * radix)] if place else None
    return Tree(size, parent, sorted(branches, key=len, reverse=True))


def two_level_tree(groups: Sequence[Sequence[int]], rank: int, radix: int) -> Tree:
    """Join the groups' first ranks in one tree, and hang a tree of each group below its first.

    A chain goes through all of one group before the next, so that no rank has two children.
    """
    if radix == CHAIN:
        return k_nomial_tree([member for group in groups for member in group], rank, CHAIN)
    size, own = sum(map(len, groups)), next(group for group in groups if rank in group)
    within = k_nomial_tree(own, rank, radix)
    if within.parent is not None:
        return within._replace(size=size)
    between = k_nomial_tree(range(len(groups)), groups.index(own), radix)
    far = [[member for index in branch for member in groups[index]] for branch in between.branches]
    parent = None if between.parent is None else groups[between.parent][0]
    return Tree(size, parent, [*far, *within.branches])


def tree_broadcast(plan: Plan, tree: Tree, data: Region) -> None:
    """Take the data from the parent, and pass it on to the children."""
    if tree.parent is not None:
        plan.recv(data, tree.parent)
        plan.wait()
    for child in tree.children:
        plan.send(data, child)
    if tree.children:
        plan.wait()


def tree_reduce(plan: Plan, tree: Tree, source: Region, target: Region, divisor: int) -> None:
    """Add the children's sums to `source`, in the order of the ranks, and pass the sum up."""
    sums = {plan.rank: source} | {child: plan.scratch(source) for child in tree.children}
    for child in reversed(tree.children):
        plan.recv(sums[child], child)
    if tree.children:
        plan.wait()
    inputs = [sums[rank] for rank in sorted(sums)]
    if tree.parent is None:
        plan.fold(target, inputs, divisor)
        return
    if tree.children:
        source = sums[tree.children[0]]
        plan.fold(source, inputs)
    plan.send(source, tree.parent)
    plan.wait()


@contextlib.contextmanager
def confirmed(plan: Plan, tree: Tree) -> Iterator[None]:
    """In the block, only the root hears from all ranks. It then tells the others that it has."""
    if tree.size != 2:
        yield
        with plan.only(When.LAST):
            tree_broadcast(plan, tree, NOTHING)
        return
    # The other rank has nobody else to hear of, so the root need not wait.
    with plan.only(When.FIRST):
        if tree.parent is None:
            plan.send(NOTHING, tree.children[0])
        else:
            plan.recv(NOTHING, tree.parent)
    yield
