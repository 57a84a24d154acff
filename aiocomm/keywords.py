"""The types of the keywords that users pass, for editors and type checkers.

They are the documented forms. At run time `config.py` reads these and other spellings too.
"""

from __future__ import annotations

import datetime
import os
from collections.abc import Collection
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from aiocomm.tls import TLS

Duration: TypeAlias = float | str | datetime.timedelta
"""Seconds, or text with a unit, such as `"2min"`."""

Size: TypeAlias = int | str
"""Bytes, or text with a unit, such as `"64MiB"`."""

ReduceOp: TypeAlias = Literal[
    "sum", "prod", "min", "max", "avg", "band", "bor", "bxor", "land", "lor"
]
"""How a reduction combines elements."""

AtomicOp: TypeAlias = Literal[
    "sum",
    "diff",
    "prod",
    "min",
    "max",
    "band",
    "bor",
    "bxor",
    "land",
    "lor",
    "lxor",
    "read",
    "write",
    "cswap",
    "cswap_ne",
    "cswap_lt",
    "cswap_le",
    "cswap_gt",
    "cswap_ge",
    "mswap",
]
"""How an atomic operation changes each element of a peer's memory."""

Completion: TypeAlias = Literal["local", "delivered", "matched"]
"""How far a message must get before its send is done."""

Flag: TypeAlias = bool | Literal[0, 1, "yes", "no", "on", "off"]
"""Yes or no, as a `bool`, a digit or a word."""

Capability: TypeAlias = Literal["messages", "rma", "atomics"]
"""A kind of operation that a worker allows."""


class _DLPackTensor(Protocol):
    def __dlpack_device__(self) -> object: ...


class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


Tensor: TypeAlias = _DLPackTensor | _CudaArray
"""An array of another library, such as torch or CuPy, in host or GPU memory."""


class WorkerOptions(TypedDict, total=False):
    """What `Worker`, and everything that makes one, takes as keywords."""

    shared_memory: Flag
    fabric: str | None
    token: str | bytes | None
    tls: TLS | None
    insecure: Flag
    advertise: str | None
    timeout: Duration | None
    peer_timeout: Duration | None
    close_timeout: Duration | None
    warn_after: Duration | None
    max_unread_bytes: Size
    max_worker_unread_bytes: Size
    max_unread_messages: int
    max_message_bytes: Size
    spin: Duration
    reproducible: Flag
    tensors: Literal["numpy", "torch"]
    pickle: Flag
    thread_mode: Literal["single", "serialized", "multi"]
    capabilities: Collection[Capability] | str
    host_id_file: str | os.PathLike[str] | None
    ignore_request_leak: Flag
    unified_mode: Flag
    segment_size: Size
    huge_pages: Flag
    min_multi_recv: Size
    rnr_retry: int
    device_p2p: Literal["enabled", "preferred", "required", "disabled"]
    use_device_rdma: Flag
    sendrecv_in_order_128: Flag
    write_in_order_128: Flag
