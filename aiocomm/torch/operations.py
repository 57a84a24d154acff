"""torch's operations, run on a communicator without copying their tensors."""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from aiocomm._fast import Places, Request, from_tensor
from aiocomm.collectives.communicator import Communicator
from aiocomm.collectives.rendezvous.launchers import torch_store
from aiocomm.errors import NotSupportedError
from aiocomm.keywords import ReduceOp
from aiocomm.messages import ANY
from aiocomm.torch import compiled, sparse
from aiocomm.torch.work import Driver, Start, Work, as_torch_error

Tensor = Any
Tensors = list[Any]
Terms: TypeAlias = tuple[int, int, bool, float]
"""torch's options for a collective: its op and root, whether the caller blocks, and any timeout."""

_OPS: dict[str, ReduceOp] = {
    "SUM": "sum",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "AVG": "avg",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}
_OPS_BY_NUMBER = {int(getattr(dist.ReduceOp, name)): op for name, op in _OPS.items()}


class Operations:
    """One process group's part in this process. The methods are named as in torch's backends."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self._comm = Communicator(rank, size, timeout=timeout)
        if size > 1:
            self._comm._locate_server = functools.partial(
                torch_store.locate_server, store, rank, size
            )
        try:
            self._driver = Driver(self._comm)
        except OSError as error:
            raise as_torch_error(error) from error
        atexit.register(self._at_exit)

    def split(self, store: Any, ranks: list[int], timeout: timedelta) -> Operations | None:
        if self.rank not in ranks:
            return None
        return Operations(store, ranks.index(self.rank), len(ranks), timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self._driver.own_timeout = timeout.total_seconds()

    def _start(
        self, outputs: Tensors, terms: Terms, start: Start, finish: Any = None, writes: bool = True
    ) -> Work:
        work = Work(self._driver, outputs, writes=writes)
        work.finish = finish
        return self._driver.start(work, start, terms[2], terms[3] if terms[3] > 0 else None)

    # Reductions.

    def allreduce(self, tensors: Tensors | Tensor, terms: Terms) -> Work:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, terms)
        array = _view(tensor)
        [op], finish = self._reductions(terms, [array])
        return self._start(
            [tensor], terms, lambda: [self._comm.allreduce(array, op, out=array)], finish
        )

    def allreduce_coalesced(self, tensors: Tensors, terms: Terms) -> Work:
        arrays = _views(tensors)
        ops, finish = self._reductions(terms, arrays)

        def start() -> Iterator[Request[Any]]:
            for array, op in zip(arrays, ops, strict=True):
                yield self._comm.allreduce(array, op, out=array)

        return self._start(tensors, terms, start, finish)

    def _allreduce_sparse(self, tensor: Tensor, terms: Terms) -> Work:
        if (op := _op(terms)) != "sum":
            raise NotSupportedError(f"sparse tensors can only be summed, not reduced by {op}")
        entries, is_inference = sparse.entries_of(tensor), tensor.is_inference()
        return self._start(
            [tensor],
            terms,
            lambda: [self._comm.allgather(entries)],
            lambda results: sparse.add_up(results[0], tensor, is_inference),
        )

    def reduce(self, tensors: Tensors, terms: Terms) -> Work:
        array, root = _view(_only(tensors)), terms[1]
        [op], finish = self._reductions(terms, [array])
        return self._start(
            tensors,
            terms,
            lambda: [self._comm.reduce(array, root, op, out=array)],
            finish if root == self.rank else None,
            writes=root == self.rank,
        )

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], terms: Terms) -> Work:
        out, parts = _view(_only(outputs)), self._by_rank(_only(inputs))
        [op], finish = self._reductions(terms, [out])

        def start() -> Iterator[Request[Any]]:
            # Joining the parts would copy them, so run one reduction for each rank.
            for root, part in enumerate(parts):
                yield self._comm.reduce(part, root, op, out=out)

        return self._start(outputs, terms, start, finish)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, terms: Terms) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], terms)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, terms: Terms
    ) -> Work:
        size, outs, wholes = self.size, _views(outputs), []
        for out, whole in zip(outs, _views(inputs), strict=True):
            if whole.size != out.size * size:
                raise ValueError(
                    f"the input has {whole.size} elements, and must have {size} times the "
                    f"output's {out.size}"
                )
            is_even = whole.ndim and len(whole) % size == 0
            wholes.append(whole if is_even else whole.reshape(size, out.size))
        ops, finish = self._reductions(terms, outs)

        def start() -> Iterator[Request[Any]]:
            for whole, op, out in zip(wholes, ops, outs, strict=True):
                yield self._comm.reduce_scatter(whole, op, out=out)

        return self._start(outputs, terms, start, finish)

    def _reductions(self, terms: Terms, outs: list[Any]) -> tuple[list[ReduceOp], Any]:
        """Return the op for each of `outs`, and what must follow them, if anything.

        The average of integers is their sum, divided and rounded towards zero, as in NCCL.
        """
        op = _op(terms)
        if op != "avg" or not (sums := [out for out in outs if out.dtype.kind in "iu"]):
            return [op] * len(outs), None

        def divide(results: object) -> None:
            for total in sums:
                wide = total.astype(f"{total.dtype.kind}8")
                total[...] = (wide - np.fmod(wide, self.size)) // self.size

        return ["sum" if out.dtype.kind in "iu" else op for out in outs], divide

    # Moving data.

    def barrier(self, terms: Terms) -> Work:
        return self._start([], terms, lambda: [self._comm.barrier()])

    def broadcast(self, tensors: Tensors, terms: Terms) -> Work:
        array, root = _view(_only(tensors)), terms[1]
        return self._start(
            tensors,
            terms,
            lambda: [self._comm.broadcast(None, root, out=array)],
            writes=root != self.rank,
        )

    def allgather(self, outputs: list[Tensors], inputs: Tensors, terms: Terms) -> Work:
        own, places = _view(_only(inputs)), self._by_rank(_only(outputs))
        return self._start(outputs[0], terms, lambda: [self._comm.allgather(own, out=places)])

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, terms: Terms) -> Work:
        by_input = map(self._by_rank, zip(*outputs, strict=True))
        pairs = list(zip(_views(inputs), by_input, strict=True))
        return self._allgather_each([out for outs in outputs for out in outs], pairs, terms)

    def all_gather_single(self, output: Tensor, input: Tensor, terms: Terms) -> Work:
        return self.all_gather_single_coalesced([output], [input], terms)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, terms: Terms) -> Work:
        pairs = list(zip(_views(inputs), _views(outputs), strict=True))
        return self._allgather_each(outputs, pairs, terms)

    def _allgather_each(self, outputs: Tensors, pairs: list[tuple[Any, Any]], terms: Terms) -> Work:
        return self._start(
            outputs, terms, lambda: (self._comm.allgather(own, out=out) for own, out in pairs)
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, terms: Terms) -> Work:
        own, root = _view(_only(inputs)), terms[1]
        filled = _only(outputs) if root == self.rank else []
        places = self._by_rank(filled) if root == self.rank else None
        return self._start(filled, terms, lambda: [self._comm.gather(own, root, out=places)])

    def gather_single(self, output: Tensor, input: Tensor, terms: Terms) -> Work:
        own, root = _view(input), terms[1]
        out, filled = (_view(output), [output]) if root == self.rank else (None, [])
        return self._start(filled, terms, lambda: [self._comm.gather(own, root, out=out)])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], terms: Terms) -> Work:
        out, root = _view(_only(outputs)), terms[1]
        items = self._by_rank(_only(inputs)) if root == self.rank else None
        return self._start(outputs, terms, lambda: [self._comm.scatter(items, root, out=out)])

    def alltoall(self, outputs: Tensors, inputs: Tensors, terms: Terms) -> Work:
        items, places = self._by_rank(inputs), self._by_rank(outputs)
        return self._start(outputs, terms, lambda: [self._comm.alltoall(items, out=places)])

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        terms: Terms,
    ) -> Work:
        items, places = self._cut(input, input_split_sizes), self._cut(output, output_split_sizes)
        return self._start([output], terms, lambda: [self._comm.alltoall(items, out=places)])

    def _by_rank(self, tensors: Sequence[Tensor]) -> Places:
        if len(tensors) != self.size:
            raise ValueError(f"pass {self.size} tensors, one a rank, not {len(tensors)}")
        return Places(_views(tensors))

    def _cut(self, tensor: Tensor, sizes: list[int]) -> Places:
        if not sizes and len(tensor) % self.size:
            raise ValueError(f"{len(tensor)} rows cannot go evenly to {self.size} ranks")
        return self._by_rank(tensor.split(sizes or [len(tensor) // self.size] * self.size))

    # Messages.

    def send(self, tensors: Tensors, dest: int, tag: int) -> Work:
        return self._message(tensors, lambda array: self._comm.send(array, dest, tag), False)

    def recv(self, tensors: Tensors, source: Any, tag: int) -> Work:
        return self._message(tensors, lambda array: self._comm.recv_into(array, source, tag), True)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, ANY, tag)

    def _message(
        self, tensors: Tensors, start: Callable[[Any], Request[Any]], writes: bool
    ) -> Work:
        array = _view(_only(tensors))
        work = Work(self._driver, tensors, is_message=True, writes=writes)
        return self._driver.start(work, lambda: [start(array)], blocks=False)

    # Ending.

    def shutdown(self) -> None:
        self._close(in_order=True)

    def abort(self) -> None:
        self._close(in_order=False)

    def _at_exit(self) -> None:
        self._driver.close(in_order=getattr(sys, "last_value", None) is None)

    def _close(self, in_order: bool) -> None:
        self._driver.close(in_order)
        if self._driver.is_closed:
            atexit.unregister(self._at_exit)


def _view(tensor: Tensor) -> Any:
    if not tensor.is_cpu:
        raise NotSupportedError(f"this backend takes CPU tensors, not one on {tensor.device}")
    layer = compiled.load()
    return from_tensor(tensor, layer and layer.lend)


def _views(tensors: Sequence[Tensor]) -> list[Any]:
    return [_view(tensor) for tensor in tensors]


def _only(items: Any) -> Any:
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"this backend takes one tensor for each rank, not {len(items)}")
    return items[0]


def _op(terms: Terms) -> ReduceOp:
    if (op := _OPS_BY_NUMBER.get(terms[0])) is None:
        kind = dist.ReduceOp.RedOpType(terms[0]).name
        raise NotSupportedError(f"this backend has no {kind}; it has {', '.join(_OPS)}")
    return op
