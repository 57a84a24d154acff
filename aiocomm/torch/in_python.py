"""What stands in for `backend.cpp` where that cannot be built.

From torch 2.14 a backend can be written in Python, and lacks little. Before that only a whole
group can, which bypasses the dispatcher. docs/how-to/torch.md lists what each cannot do.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiocomm.torch.operations import Operations, Terms
from aiocomm.torch.work import Work, as_torch_error

# How many arguments each takes before its options.
_COLLECTIVES = {
    "barrier": 0,
    **dict.fromkeys(["allreduce", "allreduce_coalesced", "reduce", "broadcast"], 1),
    **dict.fromkeys(["allgather", "allgather_coalesced", "gather", "gather_single"], 2),
    **dict.fromkeys(["all_gather_single", "all_gather_single_coalesced", "scatter", "alltoall"], 2),
    **dict.fromkeys(["reduce_scatter", "reduce_scatter_single"], 2),
    "reduce_scatter_single_coalesced": 2,
    "all_to_all_single": 4,
}
_OLDER_NAMES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}
_AS_THEY_ARE = "send", "recv", "recv_anysource", "set_timeout", "shutdown", "abort"


def stand_in_for(operations: Operations) -> Any:
    return _Backend(operations) if torch.__version__ >= (2, 14) else _Group(operations)


class _TorchWork(dist.Work):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work
        self.result, self.is_completed = work.result, work.is_completed
        self.is_success = work.is_success
        self.source_rank = self._source_rank = work.source_rank

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._work.wait(timeout)

    def exception(self) -> Exception | None:
        return None if self._work.error is None else as_torch_error(self._work.error)

    def get_future(self) -> Any:
        work, over = self._work, torch.futures.Future()
        # DDP's C++ sees an error only if a callback raised it.
        future = over.then(lambda _: work.result())
        work.call_when_over(lambda: over.set_result(None))
        return future


def _terms_of(opts: Any) -> Terms:
    kind = getattr(opts, "reduceOp", opts)
    kind = getattr(kind, "op", kind)
    op = int(kind) if isinstance(kind, dist.ReduceOp.RedOpType) else 0
    seconds = getattr(opts, "timeout", timedelta()).total_seconds()
    return op, getattr(opts, "rootRank", 0), not getattr(opts, "asyncOp", True), seconds


def _collective(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, opts: Any = None) -> Any:
        count = _COLLECTIVES[name]
        terms = _terms_of(arguments[count] if len(arguments) > count else opts)
        return _TorchWork(getattr(self.operations, name)(*arguments[:count], terms))

    return method


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any) -> Any:
        work = getattr(self.operations, name)(*arguments)
        return work and _TorchWork(work)

    return method


def _with_operations(kind: type) -> type:
    for name, operation in {**{name: name for name in _COLLECTIVES}, **_OLDER_NAMES}.items():
        setattr(kind, name, _collective(operation))
    for name in _AS_THEY_ARE:
        setattr(kind, name, _forwarded(name))
    return kind


@_with_operations
class _Backend(torch._C._distributed_c10d.Backend):
    supports_splitting = True

    def __init__(self, operations: Operations) -> None:
        super().__init__(operations.rank, operations.size)
        self.operations = operations

    def getBackendName(self) -> str:
        return "aiocomm"

    @property
    def options(self) -> Any:
        return self.Options("aiocomm", self.operations.timeout)

    def split(self, store: Any, ranks: list[int], opts: Any) -> _Backend | None:
        part = self.operations.split(store, ranks, opts._timeout)
        return None if part is None else _Backend(part)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self.operations.barrier(_terms_of(opts)).wait()


@_with_operations
class _Group(dist.ProcessGroup):
    def __init__(self, operations: Operations) -> None:
        super().__init__(operations.rank, operations.size)
        self.operations = operations
        self._name = self._description = ""

    # torch keeps these in a C++ backend, which this group does not have.

    def getBackendName(self) -> str:
        return "aiocomm"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self.operations.store
