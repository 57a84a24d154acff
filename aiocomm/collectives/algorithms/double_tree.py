"""Two binary trees over the same ranks, which each carry half of the data.

A rank that has two children in one tree has none in the other, and the same goes for a machine. So
each sends and receives the data once, as in a chain, and yet the trees have logarithmic height.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from aiocomm.collectives.algorithms.plan import Plan
from aiocomm.collectives.algorithms.regions import Region


class Node(NamedTuple):
    """A rank's place in one of the trees. The root is at level 0, and is its own parent."""

    level: int
    parent: int
    children: list[int]


class DoubleTree:
    """The root of both trees is the first rank of the first of `machines`."""

    def __init__(self, machines: Sequence[list[int]], rank: int) -> None:
        root, *beside_root = machines[0]
        others = list(machines[1:])
        # Machines at even numbers are inner nodes. Either of these moves them to odd numbers.
        moved = others[1:] + others[:1] if len(others) % 2 else others[::-1]
        trees = (
            _binary_tree(root, beside_root, others),
            _binary_tree(root, beside_root[::-1], [ranks[::-1] for ranks in moved]),
        )
        self.nodes = [tree[rank] for tree in trees]
        self.height = max(node.level for tree in trees for node in tree.values())


def _binary_tree(root: int, beside_root: list[int], others: list[list[int]]) -> dict[int, Node]:
    children: dict[int, list[int]] = {}

    def join_machines(machines: list[list[int]]) -> list[int]:
        """Make an in-order tree, whose distances are powers of two. Returns its top, if any."""
        if not machines:
            return []
        top = (1 << (len(machines).bit_length() - 1)) - 1
        exits = join_machines(machines[:top]) + join_machines(machines[top + 1 :])
        return join_ranks(machines[top], exits)

    def join_ranks(ranks: list[int], exits: list[int]) -> list[int]:
        """Make a heap, in which only the first half have children. `exits` hang near its top."""
        below = [*exits[:1], *ranks[1:2], *exits[1:], *ranks[2:]]
        children.update((rank, below[2 * n : 2 * n + 2]) for n, rank in enumerate(ranks))
        return ranks[:1] or exits

    children[root] = join_ranks(beside_root, join_machines(others))
    nodes, reached = {root: Node(0, root, children[root])}, [root]
    for parent in reached:
        for child in children[parent]:
            nodes[child] = Node(nodes[parent].level + 1, parent, children[child])
            reached.append(child)
    return nodes


# A rank's parent in one tree may be below it in the other. So all ranks go through the levels in
# step, with a round for each level, and none can wait for a rank that is waiting for it.


def double_broadcast(plan: Plan, trees: DoubleTree, data: Region) -> None:
    halves = list(zip(trees.nodes, data.cut(2), strict=True))
    for level in range(trees.height):
        for node, half in halves:
            if node.level == level:
                for child in node.children:
                    plan.send(half, child)
            elif node.level == level + 1:
                plan.recv(half, node.parent)
        plan.wait()


def double_reduce(
    plan: Plan, trees: DoubleTree, source: Region, target: Region, divisor: int
) -> None:
    # Each half has its own input, and then room for the sum of each child.
    terms = [
        [half, *(plan.scratch(half) for _ in node.children)]
        for node, half in zip(trees.nodes, source.cut(2), strict=True)
    ]
    for level in reversed(range(trees.height)):
        for node, half in zip(trees.nodes, terms, strict=True):
            if node.level == level:
                for child, room in zip(node.children, half[1:], strict=True):
                    plan.recv(room, child)
            elif node.level == level + 1:
                if node.children:
                    plan.fold(half[-1], half)
                plan.send(half[-1], node.parent)
        plan.wait()
    for node, half, result in zip(trees.nodes, terms, target.cut(2), strict=True):
        if node.level == 0:
            plan.fold(result, half, divisor)
