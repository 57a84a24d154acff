"""Reducing a mapping of arrays and numbers, as one collective."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aiocomm._fast import MAX_DEPTH, Arithmetic, CommunicatorBase, Request, as_array
from aiocomm.collectives import signature
from aiocomm.collectives.parts import share
from aiocomm.datatypes.refusals import locate, spell_path
from aiocomm.errors import LimitError, MismatchError

_PACKED_BYTES = 64 << 10
"""Arrays up to this size are copied into one for each dtype, which spares them a reduction each."""

_Path = tuple[object, ...]


class MappingReduction:
    """The constructor checks the arguments. `name` is "allreduce" or "reduce"."""

    def __init__(
        self, comm: CommunicatorBase, name: str, x: Mapping[Any, Any], op: str, root: int
    ) -> None:
        self._comm, self._name, self._op, self._root = comm, name, op, root
        self._gets_result = name == "allreduce" or comm._group.rank == root
        self._leaves: dict[str, Arithmetic] = {}
        self._layout: dict[str, str] = {}
        self._skeleton = self._take_apart(x, ())

    def start(self) -> Request[Any]:
        return self._comm._group.start(self._run(), self._name)

    def _take_apart(self, item: Any, path: _Path) -> Any:
        """Return the same structure, with an Arithmetic for each array and number."""
        if len(path) > MAX_DEPTH:
            raise LimitError(f"x is nested more than {MAX_DEPTH} deep, or contains itself")
        where = spell_path(path, is_whole=True)
        if isinstance(item, Mapping):
            self._layout[where] = "a mapping"
            return {key: self._take_apart(value, (*path, key)) for key, value in item.items()}
        if isinstance(item, list | tuple):
            self._layout[where] = f"a list of {len(item)}"
            items = [self._take_apart(value, (*path, n)) for n, value in enumerate(item)]
            return items if isinstance(item, list) else tuple(items)
        try:
            if not isinstance(item, int | float | complex) and as_array(item) is None:
                raise TypeError(f"cannot reduce a {type(item).__name__}; pass arrays and numbers")
            if where in self._leaves:
                raise TypeError("two keys are written alike, so other ranks cannot tell them apart")
            leaf = self._leaves[where] = Arithmetic(item, self._op, self._comm._engine.codec)
        except TypeError as error:
            locate(error, path, "x")
            raise
        self._layout[where] = f"{leaf.array.dtype.name}{list(leaf.array.shape)}"
        self._layout["op"] = repr(leaf.reduction.op)
        if self._gets_result:
            leaf.aim(None, leaf.array)
        return leaf

    async def _run(self) -> Any:
        await self._compare_layouts()
        for leaves in self._batches():
            if len(leaves) == 1:
                await self._reduce(leaves[0])
                continue
            whole = Arithmetic(np.concatenate([leaf.array.ravel() for leaf in leaves]), self._op)
            whole.aim(whole.array, whole.array)
            await self._reduce(whole)
            start = 0
            for leaf in leaves:
                if leaf.target is not None:
                    leaf.target.copy_from(whole.source.part(start, leaf.source.nbytes))
                start += leaf.source.nbytes
        return _results_in(self._skeleton) if self._gets_result else None

    def _reduce(self, arithmetic: Arithmetic) -> Request[Any]:
        return self._comm._executor.start_part(self._name, arithmetic, self._root)

    def _batches(self) -> Iterator[list[Arithmetic]]:
        """In an order that does not depend on that of the keys."""
        small = collections.defaultdict(list)
        for _, leaf in sorted(self._leaves.items()):
            if leaf.source.nbytes > _PACKED_BYTES:
                yield [leaf]
            else:
                small[leaf.array.dtype.name].append(leaf)
        yield from small.values()

    async def _compare_layouts(self) -> None:
        comm = self._comm
        name = f"{self._name} of a mapping"
        signed = signature.sign(name, comm._engine.options.reproducible, self._root)
        digest = hashlib.blake2b(ascii(sorted(self._layout.items())).encode(), digest_size=16)
        if len(set(await share(comm, signed, digest.digest()))) == 1:
            return
        first, *others = await share(comm, signed, self._layout)
        rank, other = next((n, other) for n, other in enumerate(others, 1) if other != first)
        where = min(key for key in first | other if first.get(key) != other.get(key))
        what = where if where == "op" else f"x{where}"
        raise MismatchError(
            f"{self._name} #{comm._group.current_number} differs between ranks: as {what}, rank 0 "
            f"passed {first.get(where, 'nothing')}, rank {rank} {other.get(where, 'nothing')}. "
            "Every rank must pass the same keys, shapes and dtypes, and the same op."
        )


def _results_in(skeleton: Any) -> Any:
    if isinstance(skeleton, dict):
        return {key: _results_in(item) for key, item in skeleton.items()}
    if isinstance(skeleton, list | tuple):
        return type(skeleton)(map(_results_in, skeleton))
    return skeleton.result()
