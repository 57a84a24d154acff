"""The types and the documentation of the compiled engine.

The docstrings here are the only copy. Editors and the reference pages read them from this file,
and the build compiles them into the engine for `help()`. An overloaded method has its docstring on
the first overload. Whatever only the engine itself uses is left out.
"""

import asyncio
import concurrent.futures
import contextvars
import enum
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from types import GenericAlias, TracebackType
from typing import (
    Any,
    Generic,
    Literal,
    NoReturn,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    final,
    overload,
    type_check_only,
)

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Buffer, disjoint_base

from aiocomm._kernels.reduce import Reduction
from aiocomm.config import Options
from aiocomm.keywords import AtomicOp, Completion, ReduceOp, Tensor
from aiocomm.messages import Message, Status, Wildcard

_Tag: TypeAlias = int | Wildcard
_Source: TypeAlias = int | Wildcard
_Key: TypeAlias = bytes | bytearray | memoryview
_Buffer: TypeAlias = NDArray[Any] | Tensor | Buffer
_Numbers: TypeAlias = ArrayLike | Tensor
_Items: TypeAlias = Sequence[object] | NDArray[Any] | Tensor

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_F = TypeVar("_F", bound=Callable[..., Any])
_Shape = TypeVar("_Shape", bound=tuple[int, ...])
_Item = TypeVar("_Item", bound=np.generic)
_Tensor = TypeVar("_Tensor", bound=Tensor)
_Name = TypeVar("_Name")
_Out = TypeVar("_Out", bound=_Buffer | Places)
# These list their types, because a subclass such as an IntEnum comes back as the plain type.
_Number = TypeVar("_Number", bool, int, float, complex)
_Real = TypeVar("_Real", int, float)
_Plain = TypeVar("_Plain", bool, int, float, str, bytes)

_Array: TypeAlias = np.ndarray[_Shape, np.dtype[_Item]]
# The rows of an array are arrays only if it has at least two dimensions.
_Matrix: TypeAlias = np.ndarray[tuple[int, int, *tuple[int, ...]], np.dtype[_Item]]

WIRE_VERSION: int
MAX_DEPTH: int

MAX_SEGMENT_RANKS: int
SEGMENT_FAN: int
STAGE_BYTES: int
NOTE_BYTES: int
ENVELOPE_BYTES: int
COLLECTIVES: tuple[str, ...]

# What the engine calls in Python

@type_check_only
class DeviceStaging(Protocol):
    """Pinned host arrays that stand in for the GPU arrays of one operation."""

    def source(self, data: Any) -> Any: ...
    def target(self, buffer: Any, array: Any = None) -> Any: ...
    def answer_with(self, result: Any, original: Any) -> None: ...
    def filled(self) -> concurrent.futures.Future[None]: ...
    def land(self, result: Any, nbytes: int | None = None) -> Any: ...

@type_check_only
class HandlerRunner(Protocol):
    """Gives a task to the awaitable that a call's handler has returned."""

    def __call__(
        self, work: Awaitable[_T], context: contextvars.Context = ..., /
    ) -> asyncio.Task[_T]: ...

@type_check_only
class RemoteAccess(Protocol):
    """Runs the remote-memory operations that cannot finish inside the call."""

    async def put(self, source: Operand, key: bytes, offset: int, /) -> None: ...
    async def get(self, target: Operand, key: bytes, offset: int, /) -> None: ...
    async def atomic(self, atomic: Atomic, key: bytes, offset: int, /) -> object: ...
    def check_nowait(self, must_confirm: bool, /) -> None: ...

@type_check_only
class GroupSupervisor(Protocol):
    """Connects a `Group` to its ranks, and decides what follows when a collective goes wrong.

    A `number` counts the group's collectives in call order.
    """

    def route(self, rank: int, /) -> tuple[EndpointBase, int]:
        """Return the endpoint to `rank`, and the number of this group's first context there."""

    def mismatch_on_host(self, signatures: list[bytes], /) -> BaseException:
        """Return the error for the signatures of this host's ranks, which are not all the same."""

    def on_stall(self) -> None:
        """Handle a collective that has waited for a while."""

    def error_for(self, number: int, /) -> BaseException:
        """Return the error for a collective that has been revoked."""

    def on_failure(self, number: int, error: BaseException, /) -> BaseException:
        """Handle the failure of a collective, and return the error that the user gets."""

    def on_cancel(self, number: int, /) -> None:
        """Handle a collective that was cancelled on this rank."""

    def on_deadline(self, number: int, /) -> None:
        """Handle a collective that has run for `timeout`."""

@type_check_only
class Planner(Protocol):
    """Writes this rank's `Plan` for one phase of a collective of up to `nbytes`."""

    def __call__(
        self, name: str, root: int, nbytes: int, phase: int, is_half: bool, /
    ) -> object: ...

@type_check_only
class SlabFinder(Protocol):
    """Finds the slab of this process's shared arrays that holds a range of memory.

    It returns the slab's mapping, descriptor and inode, or None if the memory is private.
    """

    def __call__(self, address: int, nbytes: int, /) -> tuple[MemoryMap, int, int] | None: ...

@type_check_only
class SlabMapper(Protocol):
    """Maps a slab of another process, or returns None if that is not possible."""

    def __call__(self, process: int, descriptor: int, inode: int, /) -> MemoryMap | None: ...

def new_staging(options: Options) -> DeviceStaging: ...

# Critical sections

def critical(function: _F) -> _F: ...
def in_critical_section() -> bool: ...

@final
class CallWhenDropped:
    def __new__(cls, function: Callable[..., object], *arguments: object) -> Self: ...

def is_in_interrupting_finalizer() -> bool: ...

# Memory

@final
class MemoryMap:
    def __new__(cls, descriptor: int, size: int) -> Self: ...
    @property
    def size(self) -> int: ...
    @property
    def address(self) -> int: ...
    def return_pages(self, offset: int, length: int) -> None: ...

@disjoint_base
class MapPart:
    address: int
    size: int
    def __init__(self, memory: MemoryMap, offset: int, size: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class FramePool:
    @property
    def frame_size(self) -> int: ...
    @property
    def slabs(self) -> list[int]: ...

def as_array(data: object) -> NDArray[Any] | None: ...
def from_tensor(tensor: object, lend: object = None) -> NDArray[Any]: ...
def check_unmoved(owner: object) -> int: ...
def recycled_array(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]: ...

# Requests and progress

@disjoint_base
class Operation: ...

@final
class Request(Coroutine[Any, Any, _T_co]):
    """An operation that has started. Await it for its result.

    Calls such as `send`, `recv` and `allreduce` start their work at once and return a request. The
    work goes on while the loop runs, whether or not the request is awaited. Leave the operation's
    buffers alone until the await has ended, for whatever reason.

    A request is a coroutine with one awaiter at a time, so `asyncio.create_task`, `TaskGroup`,
    `gather`, `wait_for` and `timeout` take it. For `asyncio.wait`, give it a task first. Dropping
    a request has the same effect as `release`.

    Cancellation:
        Cancelling the task that awaits a request calls `cancel`. The method that started the
        operation says what that undoes.
    """

    def done(self) -> bool:
        """Say whether the operation has ended.

        After `recv_into`, this is not enough to use the buffer again. Until the result is taken,
        the buffer holds the only copy of the message.

        Returns:
            True if the operation has finished, failed or been cancelled.
        """

    def result(self, timeout: float | None = None) -> _T_co:
        """Return the result without awaiting.

        This counts as awaiting the request, so a receive consumes its message. It can be called
        again. On the loop's thread the request must be done. With a `thread_mode` of `"serialized"`
        or `"multi"`, another thread blocks here until it is done.

        Args:
            timeout: How many seconds another thread waits, or None for no limit.

        Returns:
            What awaiting the request would give. If the operation failed, its error is raised.

        Raises:
            StateError: The request is not done and this is the loop's thread, the request was
                released or has another awaiter, or this thread may not use the worker.
            TimeoutError: Another thread has waited for `timeout`. The operation goes on.
            asyncio.CancelledError: The operation was cancelled.
        """

    def cancel(self) -> bool:
        """Cancel the operation, if that is still possible.

        A receive can be cancelled until its result is taken, even after the data has arrived, and
        its message is then queued again. Whatever the answer, the operation no longer uses your
        buffer.

        Returns:
            True if the operation was cancelled. A send for which this is true never arrives.

        Raises:
            StateError: The call came from a thread or a forked process that may not use the worker.
        """

    def release(self) -> None:
        """Give up the result.

        A receive is cancelled. Any other operation goes on and still uses its buffer, and if it
        fails, the error is logged under `aiocomm.engine`. A released request does not count as
        leaked when the worker closes.

        Raises:
            StateError: The call came from a thread or a forked process that may not use the worker.
        """

    def send(self, value: object) -> Any:
        """Advance the await. The event loop calls this, as it does for any coroutine.

        Args:
            value: Ignored.

        Returns:
            What the awaiting task must wait for.

        Raises:
            StopIteration: The operation has finished. The exception carries its result.
        """

    def throw(
        self,
        error: type[BaseException] | BaseException,
        value: object = None,
        traceback: TracebackType | None = None,
    ) -> NoReturn:
        """Cancel the operation and raise `error`. The event loop calls this to cancel a task.

        Args:
            error: The exception, or its class.
            value: The exception or its argument, if `error` is a class.
            traceback: Ignored.
        """

    def close(self) -> None:
        """Cancel the operation soon. Python calls this when it closes the awaiting coroutine."""

    def __await__(self) -> Generator[Any, None, _T_co]: ...
    def __class_getitem__(cls, item: object, /) -> GenericAlias: ...

@final
class Budget:
    max_message_bytes: int
    committed: int
    unread_bytes: int
    unread_messages: int

@final
class Context:
    number: int
    def fail_any_source(self, error: BaseException) -> None: ...

@final
class Engine:
    loop: asyncio.AbstractEventLoop | None
    options: Options
    codec: int
    closed: bool
    forked: bool
    links: LinkSet
    unnoticed_requests: int
    thread: int
    uid: int
    on_possible_delay: Callable[[], object] | None
    frames: FramePool
    budget: Budget
    dispatcher: Dispatcher
    def start(self, options: Options) -> None: ...
    def stop(self) -> None: ...
    def leave_loop(self) -> None: ...
    def finish_tasks(self) -> None: ...
    def call_from_finalizer(self, callback: Callable[[], object]) -> bool: ...
    def disown(self) -> None: ...
    def is_on_thread(self) -> bool: ...
    def move_to_this_thread(self) -> None: ...
    def work_on(self, request: Request[Any]) -> bool: ...
    def check_usable(self) -> None: ...
    def check_loop(self) -> None: ...
    def call_on_thread(
        self,
        function: Callable[..., _T],
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> _T: ...
    def run(
        self,
        coroutine: Coroutine[Any, Any, _T],
        label: str,
        timeout: float | None = None,
        make_error: Callable[[], BaseException] = ...,
    ) -> Request[_T]: ...
    def pause(self) -> Request[None]: ...
    def open_context(self, ranks: dict[int, int] | None = None) -> Context: ...

@final
class Promise:
    """An operation that Python code completes. `on_cancel` says whether cancelling took effect."""

    def __new__(
        cls, engine: Engine, convert: Callable[[Any], Any], on_cancel: Callable[[], bool]
    ) -> Self: ...
    def make_request(self) -> Request[Any]: ...
    def expect_from(self, endpoint: EndpointBase) -> None: ...
    def set_result(self, unconverted: object) -> None: ...
    def set_error(self, error: BaseException) -> None: ...

# Links

class LinkStatus(enum.IntEnum):
    """What a `Link` answers when it is asked to send, flush or queue.

    Attributes:
        OK: It is done.
        IN_PROGRESS: The flush has begun, and the link will call `on_done`.
        NO_RESOURCE: There is no room now, and the link will call `resume` when there is.
        BUSY: The entry was not queued, and should be tried again in a later turn of the loop.
    """

    OK = 0
    IN_PROGRESS = 1
    NO_RESOURCE = 2
    BUSY = 3

@disjoint_base
class Link:
    """One side of a connection that moves frames whole, once and in order.

    A link that is written in Python overrides `send_frame` and `destroy`, and also `holds_nothing`
    if it buffers frames. It reports what happens by calling `deliver`, `resume` and `fail` from
    the event loop, never from inside `send_frame`. No method may block.

    Args:
        transport: The name of the transport, which users see as `Endpoint.transport`.
        segment_size: The most bytes that a frame carries after its 24-byte header.
    """

    def __init__(self, transport: str, segment_size: int) -> None: ...
    @property
    def transport(self) -> str:
        """The name of the transport that made this link."""

    @property
    def segment_size(self) -> int:
        """The most bytes that a frame carries after its 24-byte header."""

    @property
    def broken(self) -> bool:
        """Whether the link has failed or been destroyed."""

    def send_frame(self, frame: bytes) -> LinkStatus:
        """Take one frame for the peer. Every subclass overrides this.

        An exception from this method fails the link.

        Args:
            frame: A 24-byte header and at most `segment_size` bytes of payload.

        Returns:
            `OK` if the link has taken the whole frame. `NO_RESOURCE` if it has taken none of it, in
            which case it must call `resume` when there is room.
        """

    def holds_nothing(self) -> bool:
        """Say whether the frames taken so far would reach the peer even after `destroy`.

        Only a link that buffers frames needs to override this. After answering False, it must call
        `resume` when the answer has changed.

        Returns:
            True if no frame is waiting in the link. The base class always answers True.
        """

    def flush(self, on_done: Callable[[], None]) -> LinkStatus:
        """Get all frames to the peer, before an orderly close destroys the link.

        The base class waits until its pending queue is empty and `holds_nothing` is true, which
        suits most links. If an override raises, the link is destroyed.

        Args:
            on_done: What to call at the end of a flush that answered `IN_PROGRESS`.

        Returns:
            `OK` if the link is flushed, or `IN_PROGRESS` if it will call `on_done`. An override may
            also answer `NO_RESOURCE`, to be called again through `pending_add`.
        """

    def pending_add(self, entry: Operation) -> int:
        """Queue an operation that found no room, so that `resume` tries it again.

        Args:
            entry: The engine's record of the operation. An override that queues it passes it on to
                the base method.

        Returns:
            `LinkStatus.OK` if the entry is queued. An override may answer `LinkStatus.BUSY`
            instead, to have it tried again in a later turn of the loop.
        """

    def pending_purge(self, on_purge: Callable[[Operation], object]) -> None:
        """Remove from the pending queue every send that has not started.

        Args:
            on_purge: What to call with each entry that is removed.
        """

    def destroy(self) -> None:
        """Release everything at once, and end any flush that is in progress.

        The engine calls this exactly once. An override releases the link's own resources and calls
        the base method. The peer's link must then call `fail`.
        """

    def deliver(self, frame: Buffer) -> None:
        """Hand the engine a frame that has come from the peer.

        This may be called before the endpoint is ready. A frame of the wrong length fails the link
        with `ProtocolError`, and a broken link ignores frames.

        Args:
            frame: The bytes that the peer's link was given in `send_frame`. The link may use their
                memory again when this returns.
        """

    def resume(self) -> None:
        """Tell the engine that there is room again, or that `holds_nothing` has become true."""

    def fail(self, error: BaseException) -> None:
        """Tell the engine that no more frames will come or go. Only the first call counts.

        Args:
            error: The cause. An `OSError` reaches the user as `PeerFailedError`.
        """

@final
class Retry(Operation):
    def __new__(cls, attempt: Callable[[], LinkStatus]) -> Self: ...

@disjoint_base
class RingLink(Link):
    awaits_socket: bool
    def __init__(
        self,
        memory: MemoryMap,
        segment_size: int,
        side: int,
        doorbell: socket.socket | None,
        peer_process: int,
    ) -> None: ...

@disjoint_base
class SocketLink(Link):
    def __init__(
        self, transport: str, socket: socket.socket, segment_size: int, in_process: bool
    ) -> None: ...
    def end_after_reading(self, error: OSError) -> None: ...

@disjoint_base
class TlsSocketLink(SocketLink):
    def use_session(
        self, cipher: ssl.SSLObject, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO
    ) -> None: ...

@final
class LinkSet: ...

@disjoint_base
class FabricPort:
    def __init__(self, scheduler: Engine, link_set: LinkSet, doorbell: int) -> None: ...
    @property
    def is_open(self) -> bool: ...
    def open(self, opened: object) -> bool: ...
    def close(self) -> None: ...
    def end(self) -> None: ...
    def insert(self, address: bytes) -> int | None: ...
    def trade_greetings(self, place: int, other: FabricPort, place_there: int) -> None: ...
    def on_readable(self) -> None: ...
    def wake(self) -> None: ...

@disjoint_base
class FabricLink(Link):
    def __init__(self, port: FabricPort, segment_size: int, in_process: bool) -> None: ...
    @property
    def token(self) -> int: ...
    @property
    def is_reachable(self) -> bool: ...
    @property
    def detoured_packets(self) -> int: ...
    @property
    def longest_transfer(self) -> int: ...
    @property
    def revocations(self) -> int: ...
    @property
    def releases(self) -> int: ...
    def agree(self, peer_token: int, packet_size: int) -> None: ...
    def set_extents(self, least: int, most: int) -> None: ...
    def set_peer(self, address: bytes, find_peer: Callable[[bytes], int]) -> None: ...
    def probe(self, speaks_first: bool) -> bool: ...
    def accompany_with(self, link: SocketLink) -> None: ...
    def announce(self, address: bytes) -> None: ...
    def holds(self, lease: object) -> bool: ...
    def start_access(
        self, operand: Operand, lease: object, offset: int, writes: bool
    ) -> Request[bool]: ...
    def revoke_leases(self) -> None: ...
    def await_release(self) -> None: ...

@final
class Exposure:
    def __new__(cls, port: FabricPort, view: RegionView) -> Exposure: ...
    def register(self) -> tuple[int, int] | None: ...

def ring_memory_size(segment_size: int) -> int: ...

# Workers and endpoints

@disjoint_base
class ReceiveBase:
    _engine: Engine
    _unsupported: str | None
    def recv(self, tag: _Tag = 0, *, mask: int | None = None) -> Request[Any]:
        """Receive the oldest message that matches `tag`.

        The receive starts at the call, and earlier receives are served first. An endpoint receives
        from its peer. A worker receives from all its endpoints, and the end of one of them does not
        fail the receive.

        Args:
            tag: The tag to match, or `aiocomm.ANY` for any tag.
            mask: The bits of the tag that must be equal. By default, all of them must.

        Returns:
            A request that gives the message's data. A bytes-like arrives as `bytes`, an array or a
            tensor as a new NumPy array, and a list, tuple or mapping as a `list`, `tuple` or `dict`
            of such values.

        Raises:
            ValueError: `tag` or `mask` is outside 0 to 2**64 - 1, or `ANY` was given a mask.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`.
            StateError: The worker is not running, or the call came from a thread or a forked
                process that may not use it.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it
                and no matching message is left.
            PeerFailedError: At the await, if the endpoint's peer has died or aborted and no
                matching message is left.

        Cancellation:
            Cancelling loses no message. A message is consumed only when the await returns it, and
            until then a cancelled receive puts it back in its place.
        """

    def recv_message(self, tag: _Tag = 0, *, mask: int | None = None) -> Request[Message]:
        """Receive a message as `recv` does, together with its tag and its source.

        Args:
            tag: The tag to match, or `aiocomm.ANY` for any tag.
            mask: The bits of the tag that must be equal. By default, all of them must.

        Returns:
            A request that gives `Message(data, tag, source)`, where `source` is the `Endpoint` on
            which the message came.

        Raises:
            ValueError: `tag` or `mask` is outside 0 to 2**64 - 1, or `ANY` was given a mask.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`.
            StateError: The worker is not running, or the call came from a thread or a forked
                process that may not use it.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it
                and no matching message is left.
            PeerFailedError: At the await, if the endpoint's peer has died or aborted and no
                matching message is left.

        Cancellation:
            Cancelling loses no message. A message is consumed only when the await returns it, and
            until then a cancelled receive puts it back in its place.
        """

    def recv_into(
        self, buffer: _Buffer, tag: _Tag = 0, *, mask: int | None = None
    ) -> Request[Status]:
        """Receive a message of bytes or an array into memory that you provide.

        Messages are matched as in `recv`, and byte order is converted. Leave `buffer` alone until
        the await has ended.

        Args:
            buffer: A writable array, tensor or bytes-like with any strides. It is filled in C order
                from its start, and may be larger than the message.
            tag: The tag to match, or `aiocomm.ANY` for any tag.
            mask: The bits of the tag that must be equal. By default, all of them must.

        Returns:
            A request that gives `Status(tag, nbytes, source)`, where `source` is the `Endpoint` on
            which the message came.

        Raises:
            TypeError: `buffer` is neither an array nor a writable bytes-like.
            ValueError: `buffer` is a read-only array or has elements that share memory, or `tag` or
                `mask` is not valid.
            TruncatedError: At the await, if the message is too large for `buffer`. The message
                stays queued, and the error's `nbytes` is its size.
            MismatchError: At the await, if the message is not bytes or an array, or if its dtype
                differs from the buffer's and neither is bytes or `uint8`. The message stays queued.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`.
            StateError: The worker is not running, or the call came from a thread or a forked
                process that may not use it.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it
                and no matching message is left.
            PeerFailedError: At the await, if the endpoint's peer has died or aborted and no
                matching message is left.

        Cancellation:
            Cancelling loses no message. A message is consumed only when the await returns it, and
            until then a cancelled receive puts it back in its place. The contents of `buffer` are
            then unspecified.
        """

    def recv_many(self, buffer: _Buffer, tag: _Tag = 0) -> Request[list[memoryview]]:
        """Wait for one message, and receive with it all the waiting messages that fit.

        The messages are packed end to end, and nothing is converted. Packing stops at a message
        that the buffer cannot take, or when fewer than `min_multi_recv` bytes are free. Leave
        `buffer` alone until the await has ended.

        Args:
            buffer: A writable, C-contiguous array or bytes-like in host memory.
            tag: The tag to match, or `aiocomm.ANY` for any tag.

        Returns:
            A request that gives a view of `buffer` for each message. There is at least one.

        Raises:
            TypeError: `buffer` is neither an array nor a writable bytes-like.
            ValueError: `buffer` is a read-only array or is not contiguous, or `tag` is not valid.
            TruncatedError: At the await, if the first message is too large for `buffer`. The
                message stays queued, and the error's `nbytes` is its size.
            MismatchError: At the await, if the first message is not bytes or an array, or if its
                dtype or byte order differs from the buffer's and neither is bytes or `uint8`. The
                message stays queued.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`, or
                `buffer` is in GPU memory.
            StateError: The worker is not running, or the call came from a thread or a forked
                process that may not use it.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it
                and no matching message is left.
            PeerFailedError: At the await, if the endpoint's peer has died or aborted and no
                matching message is left.

        Cancellation:
            Cancelling loses no message. A message is consumed only when the await returns it, and
            until then a cancelled receive puts it back in its place. The contents of `buffer` are
            then unspecified.
        """

    def probe(self, tag: _Tag = 0, *, mask: int | None = None) -> Status | None:
        """Look at the message that `recv` would take, without waiting and without consuming it.

        Args:
            tag: The tag to match, or `aiocomm.ANY` for any tag.
            mask: The bits of the tag that must be equal. By default, all of them must.

        Returns:
            The message's `Status(tag, nbytes, source)`, or None if no matching message is waiting.

        Raises:
            ValueError: `tag` or `mask` is outside 0 to 2**64 - 1, or `ANY` was given a mask.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`.
            StateError: The worker is not running, or the call came from a thread or a forked
                process that may not use it.
            EndpointClosedError: You have closed the endpoint.
        """

    def __aiter__(self) -> Self: ...
    def __anext__(self) -> Request[Any]: ...

@disjoint_base
class WorkerBase(ReceiveBase):
    _context: Context

@disjoint_base
class EndpointBase(ReceiveBase):
    _peer_name: str
    _job_rank: int | None
    _link: Link
    _max_message_bytes: int
    _send_error: BaseException | None
    _receive_error: BaseException | None
    _closed_here: bool
    _is_refusing: bool
    _unread_messages: int
    _queued_sends: int
    _memory_backlog: int
    _copy_regions: dict[bytes, RegionView]
    _atomic_regions: dict[bytes, RegionView]
    def __init__(self, engine: Engine, link: Link, peer_name: str) -> None: ...
    def _expect_answer_within(self, nanoseconds: int) -> None: ...
    def _counters(self) -> dict[str, int]: ...
    def _learn_message_limit(self, limit: int) -> None: ...
    def _learn_that_cores_are_busy(self) -> None: ...
    def _learn_that_peer_picks_up(self) -> None: ...
    def _learn_whether_peer_streams(self, peer_has_streams: bool) -> None: ...
    def _open_window(self) -> tuple[int, int, int]: ...
    def _accept_credit(self, credit: int, messages: int, standing: int) -> None: ...
    def _attach(self, link: Link) -> None: ...
    def _call_internal(self, name: str, arguments: tuple[object, ...]) -> Request[Any]: ...
    def _refuse_operations(self, error: BaseException) -> None: ...
    def _stop_receiving(self, error: BaseException, tell_peer: bool) -> None: ...
    def _sends_left(self) -> Request[None]: ...
    def _purge(self, error: BaseException) -> list[Request[None]]: ...
    def _say_goodbye(self) -> None: ...
    def _fail_everything(self, error: BaseException) -> None: ...
    def _log_uncollected_error(self) -> None: ...
    # The engine calls these four, and the subclass provides them.
    @type_check_only
    def _reach(self, capability: str) -> RemoteAccess: ...
    @type_check_only
    def _explain(self, cause: BaseException) -> BaseException: ...
    @type_check_only
    def _on_end(self, error: BaseException) -> None: ...
    @type_check_only
    def _on_finished(self) -> None: ...
    def send(self, data: object, tag: int = 0, *, complete: Completion = "local") -> Request[None]:
        """Send a message to the peer.

        The send starts at the call, and messages are matched in the order of the calls. Arrays are
        read where they lie, so leave them alone until the await has ended.

        A send needs no receive while the peer has room for unread messages. Otherwise it is queued
        until there is room or a matching receive.

        Args:
            data: A bytes-like, an array or a tensor; None, a `bool`, an `int`, a `float` or a
                `str`; or any nesting of these in lists, tuples and mappings. Nothing is pickled.
            tag: An unsigned 64-bit integer by which receives select the message.
            complete: When the send is done. With `"local"`, the bytes have left this process. With
                `"delivered"`, the peer's worker has the whole message. With `"matched"`, a receive
                has also matched it.

        Returns:
            A request that gives None.

        Raises:
            TypeError: `data` holds something that cannot be sent.
            ValueError: `tag` or `complete` is not valid.
            LimitError: The message is larger than `max_message_bytes`, or is nested too deeply.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it.
            DiscardedError: At the await, if the send was still queued when you discarded the
                endpoint.
            PeerFailedError: At the await, if the peer has died, has aborted or cannot be reached.

        Cancellation:
            A cancelled send arrives whole or not at all. If `Request.cancel` returned True, it
            never arrives.
        """

    def send_nowait(self, data: object, tag: int = 0) -> None:
        """Send a message at once, or not at all.

        This needs credit from the peer and room on the link now. A message that is larger than both
        1 MiB and `segment_size` is always refused. You may change `data` as soon as this returns.

        Args:
            data: Anything that `send` takes, except arrays in GPU memory.
            tag: An unsigned 64-bit integer by which receives select the message.

        Raises:
            WouldBlockError: The message cannot go now. Nothing was sent.
            TypeError: `data` holds something that cannot be sent.
            ValueError: `tag` is outside 0 to 2**64 - 1.
            LimitError: The message is larger than `max_message_bytes`, or is nested too deeply.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`, or an
                array is in GPU memory.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: One of the two sides has closed the endpoint.
            PeerFailedError: The peer has died, has aborted or cannot be reached.
        """

    def flush(self) -> Request[None]:
        """Wait until every earlier message and remote-memory operation has reached the peer.

        A message has reached the peer when its worker has all of it. This does not wait for a
        receive to match it.

        Returns:
            A request that gives None.

        Raises:
            AccessError: At the await, if an `atomic_nowait`, or a remote-memory operation whose
                request was released, has been refused.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: You have closed the endpoint. At the await, the peer closed it
                before it had every message.
            PeerFailedError: At the await, if the peer failed before it had every message.

        Cancellation:
            Cancelling ends only the wait. The earlier operations go on.
        """

    def call(self, name: str, /, *args: object, **kwargs: object) -> Request[Any]:
        """Run a handler that the peer has registered with `Worker.register`.

        The call starts at once, so many can be in flight. Leave the arguments alone until it is
        done. Nothing is retried.

        Args:
            name: The name under which the handler is registered.
            *args: The handler's positional arguments, which may be anything that `send` takes. One
                argument may be an async iterable, whose items the handler reads as a `Stream`. If
                the iterable raises, the handler is cancelled and the await raises that exception.
            **kwargs: The handler's keyword arguments, likewise.

        Returns:
            A request that gives the handler's result, in the form in which `recv` would give it.

        Raises:
            TypeError: `name` is not a `str`, or an argument cannot be sent.
            LimitError: The arguments are larger than `max_message_bytes`, or are nested too deeply.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`. Or an
                argument is an async iterable, and the peer's release has no streams.
            StateError: The call came from a thread or a forked process that may not use the worker.
            RemoteError: At the await, if the handler raised, no handler has this name, or the
                result cannot be sent. Its `type_name` and `traceback` describe the peer's
                exception.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it.
            PeerFailedError: At the await, if the peer has died, has aborted or cannot be reached.
                The handler may or may not have run.

        Cancellation:
            The handler is cancelled, or never starts, and the caller does not wait for that. A
            handler that is a plain function finishes if it has started. Releasing or dropping the
            request does not cancel the handler.
        """

    def stream(self, name: str, /, *args: object, **kwargs: object) -> Stream[Any]:
        """Run a handler that is a generator, and read what it yields.

        The call starts at once. The generator runs ahead of the reader only as far as this stream's
        window allows. Leave the arguments alone until the first item or the end has come.

        ```py
        async with ep.stream("generate", prompt) as tokens:
            async for token in tokens:
                print(token)
        ```

        Args:
            name: The name under which the handler is registered.
            *args: The handler's positional arguments, as for `call`. One may be an async iterable.
            **kwargs: The handler's keyword arguments, likewise.

        Returns:
            An async iterator of the items, which raises whatever goes wrong after this call.
            Leaving its `async with` or dropping it closes the generator.

        Raises:
            TypeError: `name` is not a `str`, or an argument cannot be sent.
            LimitError: The arguments are larger than `max_message_bytes`, or are nested too deeply.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`, or the
                peer's release has no streams.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: You have closed the endpoint.
        """

    def subscribe(self, name: str, when_slow: str = "wait") -> Subscription[Any]:
        """Receive the items of a topic that the peer has opened with `Worker.topic`.

        ```py
        async with ep.subscribe("weights", when_slow="skip") as updates:
            async for weights in updates:
                model.load(weights)
        ```

        Args:
            name: The topic's name.
            when_slow: What happens when this subscriber falls behind. `"wait"` holds the publisher
                back, and loses nothing. `"skip"` drops the oldest items, and keeps the newest.

        Returns:
            An async iterator of the items. Once its `async with` has entered, no later item is
            missed. Leaving that block or dropping the iterator ends the subscription.

        Raises:
            TypeError: `name` is not a `str`.
            ValueError: `when_slow` is neither `"wait"` nor `"skip"`.
            NotSupportedError: This worker or its peer lacks the capability `"messages"`, or the
                peer's release has no topics.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: You have closed the endpoint.
        """

    def put(self, data: _Buffer | np.generic, key: _Key, offset: int = 0) -> Request[None]:
        """Write into a region of memory that the peer has exposed.

        One endpoint's remote-memory operations take effect in call order, but messages and calls
        may overtake them. So await this, or `flush`, before you tell the peer. Leave `data` alone
        until the await has ended.

        Args:
            data: An array or a bytes-like. Its bytes are written in C order, and nothing is
                converted.
            key: The `Region.key` that the peer has given you.
            offset: Where in the region to start, in bytes.

        Returns:
            A request that gives None when the bytes are in the region.

        Raises:
            TypeError: `data` is not an array or a bytes-like, or `key` is not bytes.
            ValueError: `offset` is negative, or `key` is too long to be a key.
            AccessError: At the await, if the key is wrong or revoked, the region is read-only, or
                the bytes do not lie within it.
            NotSupportedError: This worker or its peer lacks the capability `"rma"`, or an array is
                in GPU memory.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it.
            PeerFailedError: At the await, if the peer has died, has aborted or cannot be reached.

        Cancellation:
            You may use `data` again at once. Any part of it may still be written, but nothing more
            is after a later `flush`.
        """

    def get(self, buffer: _Buffer, key: _Key, offset: int = 0) -> Request[None]:
        """Read from a region of memory that the peer has exposed.

        One endpoint's remote-memory operations take effect in call order, but messages and calls
        may overtake them. Leave `buffer` alone until the await has ended.

        Args:
            buffer: A writable array or bytes-like, whose size says how many bytes to read. It is
                filled in C order, and nothing is converted.
            key: The `Region.key` that the peer has given you.
            offset: Where in the region to start, in bytes.

        Returns:
            A request that gives None when `buffer` is full.

        Raises:
            TypeError: `buffer` is neither an array nor a writable bytes-like, or `key` is not
                bytes.
            ValueError: `buffer` is a read-only array or has elements that share memory, `offset` is
                negative, or `key` is too long to be a key.
            AccessError: At the await, if the key is wrong or revoked, or the bytes do not lie
                within the region.
            NotSupportedError: This worker or its peer lacks the capability `"rma"`, or an array is
                in GPU memory.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it.
            PeerFailedError: At the await, if the peer has died, has aborted or cannot be reached.

        Cancellation:
            You may use `buffer` again at once. Any part of it may have been filled.
        """

    @overload
    def atomic(
        self,
        key: _Key,
        op: AtomicOp,
        operand: _Array[_Shape, _Item],
        offset: int = 0,
        compare: _Numbers | None = None,
    ) -> Request[_Array[_Shape, _Item]]:
        """Update elements of a region that the peer has exposed, and fetch their old values.

        Each element is updated atomically by itself. One endpoint's remote-memory operations take
        effect in call order, but messages and calls may overtake them.

        Args:
            key: The `Region.key` that the peer has given you.
            op: How each element changes, such as `"sum"`, `"write"` or `"cswap"`.
            operand: A number or an array, whose dtype and shape describe the elements in the
                region. The dtype is an integer of 8 to 64 bits, float16, float32 or float64. A
                Python `int` counts as an int64, and a `float` as a float64.
            offset: Where in the region the first element is, in bytes.
            compare: For the `"cswap"` ops, the value with which each element is compared. For
                `"mswap"`, the mask of the bits to replace. The other ops do not take it.

        Returns:
            A request that gives the old values, as a number if `operand` is a number and otherwise
            as a NumPy array of its dtype and shape.

        Raises:
            TypeError: `op` does not apply to the dtype, `compare` has another dtype, or `key` is
                not bytes.
            ValueError: `op` is unknown, `compare` is missing or not wanted, or `offset` is
                negative.
            AccessError: At the await, if the key is wrong or revoked, the elements are misaligned
                or do not lie within the region, or `op` writes to a read-only region.
            NotSupportedError: This worker or its peer lacks the capability `"atomics"`, or an array
                is in GPU memory.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: You have closed the endpoint. At the await, the peer has closed it.
            PeerFailedError: At the await, if the peer has died, has aborted or cannot be reached.

        Cancellation:
            A cancelled operation may still take effect, but not after a later `flush`.
        """

    @overload
    def atomic(
        self,
        key: _Key,
        op: AtomicOp,
        operand: _Item,
        offset: int = 0,
        compare: _Numbers | None = None,
    ) -> Request[_Item]: ...
    @overload
    def atomic(
        self,
        key: _Key,
        op: AtomicOp,
        operand: _Real,
        offset: int = 0,
        compare: _Numbers | None = None,
    ) -> Request[_Real]: ...
    @overload
    def atomic(
        self,
        key: _Key,
        op: AtomicOp,
        operand: Sequence[ArrayLike] | Tensor,
        offset: int = 0,
        compare: _Numbers | None = None,
    ) -> Request[NDArray[Any]]: ...
    def atomic_nowait(
        self,
        key: _Key,
        op: AtomicOp,
        operand: _Numbers,
        offset: int = 0,
        complete: Literal["local", "delivered"] = "local",
    ) -> None:
        """Start an atomic update whose old values are not wanted.

        You may change `operand` as soon as this returns. The next `flush` waits for the update and
        raises its error, such as `AccessError`. If no flush follows, the error is logged when the
        connection ends.

        Args:
            key: The `Region.key` that the peer has given you.
            op: Any op of `atomic` that needs no `compare`.
            operand: A number or an array, as for `atomic`.
            offset: Where in the region the first element is, in bytes.
            complete: What to do before the handshake has ended. `"local"` queues the update, and
                `"delivered"` refuses it.

        Raises:
            WouldBlockError: 1,024 remote-memory operations are under way, or `complete` is
                `"delivered"` and the handshake has not ended. Nothing was started.
            TypeError: `op` does not apply to the dtype, or `key` is not bytes.
            ValueError: `op` is unknown or needs `compare`, or `offset` or `complete` is not valid.
            NotSupportedError: This worker or its peer lacks the capability `"atomics"`, or an array
                is in GPU memory.
            StateError: The call came from a thread or a forked process that may not use the worker.
            EndpointClosedError: One of the two sides has closed the endpoint.
            PeerFailedError: The peer has died, has aborted or cannot be reached.
        """

def retire_context(
    context: Context, error: BaseException, endpoints: Iterable[EndpointBase]
) -> None: ...

# Streams and topics

@disjoint_base
class Stream(Generic[_T_co]):
    """The items of `Endpoint.stream`, or those of a call's async iterable at its handler.

    It is an async iterator and an async context manager. Items come in order, and each is in the
    form in which `recv` would give it. Leaving the `async with` block, calling `aclose` and
    dropping the last reference to the stream all close it.
    """

    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...
    def __aiter__(self) -> Self: ...
    def __anext__(self) -> Request[_T_co]:
        """Take the next item. An error comes after the items that had arrived before it.

        Returns:
            A request that gives the item.

        Raises:
            StopAsyncIteration: At the await, if there are no more items or the stream is closed.
            RemoteError: At the await, if the handler raised, yielded what cannot be sent or is no
                generator, or if no handler or topic has this name.
            EndpointClosedError: At the await, if one side closed the endpoint before the end.
            PeerFailedError: At the await, if the peer has died, has aborted or cannot be reached.
            StateError: At the await, in a handler, if the call has ended.

        Cancellation:
            No item is lost. The next `anext` gets it.
        """

    async def aclose(self) -> None:
        """Drop the items that are under way, and cancel the generator or the subscription.

        It does not wait for the peer. Closing twice is harmless.

        Cancellation:
            It never suspends, so it either has not begun or has finished.
        """

    async def __aenter__(self) -> Self: ...
    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None: ...
    def _close(self) -> None: ...

_Row: TypeAlias = tuple[str, int, int | None, int | None, int | None, int, str | None]

class SpanKind(enum.IntEnum):
    SPAN_COLLECTIVE = 0
    SPAN_CALL = 1
    SPAN_HANDLER = 2
    SPAN_SEND = 3
    SPAN_RECEIVE = 4

def trace_into(memory: object) -> None: ...
def start_responding(listener: int, answer: Callable[[int], object]) -> None: ...
def stop_responding() -> None: ...
def survey_operations(endpoint: EndpointBase) -> list[_Row]: ...
def survey_receives_from_anyone(engine: Engine) -> list[_Row]: ...
def survey_unread(endpoint: EndpointBase) -> dict[tuple[int, int], tuple[int, int]]: ...
def survey_waiting_calls(endpoint: EndpointBase) -> dict[str, int]: ...
def survey_call_transfers(endpoint: EndpointBase) -> dict[int, int]: ...
def place_of_upload(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int | str | None:
    """The position or the keyword of the one argument that is an async iterable, if any."""

@final
class Subscription(Stream[_T_co]):
    """The items of a topic, from `Endpoint.subscribe`. It ends when the topic is closed.

    Entering its `async with` waits until the publisher knows of it. If the publisher has no such
    topic, that raises a `RemoteError` whose `type_name` is `"LookupError"`.
    """

    @property
    def skipped(self) -> int:
        """How many items have been dropped for it. It includes all before the last one read."""

    async def __aenter__(self) -> Self: ...

@final
class Topic:
    """Sends each item that is published to all its subscribers. Get one from `Worker.topic`."""

    @property
    def name(self) -> str:
        """The name by which peers subscribe."""

    @property
    def subscribers(self) -> int:
        """How many subscriptions it has now."""

    def publish(self, data: object) -> Request[None]:
        """Send an item to every subscriber.

        Items are published in the order of the calls. An item waits until every subscriber whose
        `when_slow` is `"wait"` has room for it. Leave its arrays alone until the await has ended.
        Changing them after that shows at no subscriber.

        Args:
            data: Anything that `send` takes. Arrays are copied even if they are `by_reference`.

        Returns:
            A request that gives None. What becomes of a subscriber never fails it.

        Raises:
            TypeError: `data` holds something that cannot be sent.
            LimitError: The item is larger than `max_message_bytes`, or is nested too deeply.
            StateError: The topic or its worker is closed, or the worker has not started. Or the
                call came from a thread or a forked process that may not use the worker.

        Cancellation:
            A cancelled item goes to every subscriber or to none. If `Request.cancel` returned True,
            it goes to none.
        """

    def close(self) -> None:
        """Take no more items or subscribers, and free the name.

        Subscribers get the items that were published, and then their iteration ends. Closing twice
        is harmless.
        """

# Calls and remote memory

UNKNOWN_KEY: str
current_caller: contextvars.ContextVar[Any]

@final
class Handler:
    name: str
    running: int
    errors: int
    nanoseconds: int
    is_serial: bool
    def histogram(self) -> dict[float, int]: ...
    def __new__(
        cls,
        name: str,
        function: Callable[..., object],
        limit: int | None,
        is_serial: bool = False,
        allowance: CallAllowance | None = None,
    ) -> Self: ...

@final
class CallAllowance:
    def __new__(cls, limit: int, on_shortage: Callable[[], object]) -> Self: ...
    def rearm(self) -> bool: ...

@final
class Dispatcher:
    handlers: dict[int, Handler]
    run_async: HandlerRunner
    run_subscription: HandlerRunner
    run_upload: HandlerRunner
    def register(self, handler: Handler) -> None: ...
    def open_topic(self, name: str, retains: bool, max_item_bytes: int) -> Topic: ...
    def close_topics(self) -> None: ...
    def refuse_new_calls(self) -> None: ...
    def clear(self) -> None: ...

@final
class Atomic:
    op: str
    operand: NDArray[Any]
    compare: NDArray[Any] | None
    writes: bool
    def __new__(cls, op: str, operand: object, compare: object) -> Self: ...
    def shaped(self, old: NDArray[Any]) -> Any: ...

@final
class RegionView:
    nbytes: int
    writable: bool
    def __new__(cls, memory: object, writable: bool, live: object) -> Self: ...
    def is_live(self) -> bool: ...
    def overlaps(self, offset: int, other: Operand) -> bool: ...
    def check(self, offset: int, length: int, writes: bool, unit: int = 1) -> None: ...
    def store(self, offset: int, source: Operand) -> None: ...
    def load(self, offset: int, target: Operand) -> None: ...
    def apply(self, offset: int, atomic: Atomic) -> NDArray[Any]: ...

# Collectives

@final
class Operand:
    nbytes: int
    is_flat: bool
    def __init__(self, buffer: object, writable: bool = True) -> None: ...
    def part(self, start: int, nbytes: int) -> Operand: ...
    def copy_from(self, source: Operand) -> None: ...
    def check_unmoved(self) -> int: ...
    def tobytes(self) -> bytes: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def fold(
    reduction: Reduction, target: Operand, sources: list[Operand], divisor: int = 1
) -> None: ...

@final
class Arithmetic:
    reduction: Reduction
    array: NDArray[Any]
    source: Operand
    target: Operand | None
    def __init__(self, x: object, op: str, codec: int = 0) -> None: ...
    def check_out(self, out: object, like: NDArray[Any]) -> NDArray[Any]: ...
    def aim(self, out: object, like: NDArray[Any]) -> None: ...
    def aim_at_part(self, out: object, rank: int, size: int) -> None: ...
    def result(self) -> Any: ...

@final
class CollectivePayload:
    envelope: bytes
    contents: Operand

@disjoint_base
class Places(tuple[Any, ...]): ...

@final
class ExchangePlan:
    name: str
    sources: Sequence[int]
    payloads: list[CollectivePayload | None]
    def __init__(
        self,
        name: str,
        rank: int,
        size: int,
        limit: int,
        data: object,
        root: int,
        out: object,
        codec: int = 0,
    ) -> None: ...
    def allocate_incoming(self, envelopes: list[bytes]) -> list[Operand]: ...
    def result(self) -> Any: ...

def segment_memory_size(ranks: int) -> int: ...

@final
class SharedSegment:
    def __init__(
        self, scheduler: Engine, memory: MemoryMap, rank: int, bells: list[int]
    ) -> None: ...
    def close(self) -> None: ...

@final
class PeerMemory:
    def __new__(cls, segment: SharedSegment, slab_at: SlabFinder, map_slab: SlabMapper) -> Self: ...

class Action(enum.IntEnum):
    COPY = 0
    FOLD = 1
    SEND = 2
    RECEIVE = 3
    SEND_RECORDS = 4
    RECEIVE_RECORDS = 5
    WAIT = 6
    SHOW_RECORD = 7
    READ_RECORD = 8
    PUBLISH = 9
    SYNC = 10
    MAP_INPUTS = 11
    EXPOSE = 12
    PULL = 13

class Space(enum.IntEnum):
    NOTHING = 0
    INPUT = 1
    OUTPUT = 2
    OUTGOING = 3
    INCOMING = 4
    SCRATCH = 5
    OWN_STAGE = 6
    STAGE = 7
    PEER_INPUT = 8
    RECORD = 9

class When(enum.IntEnum):
    EVERY = 0
    FIRST = 1
    LAST = 2

class Phase(enum.IntEnum):
    OPENING = 0
    COPYING = 1
    MAPPING = 2
    READING = 3
    READING_IN_PLACE = 4

class Traffic(enum.IntEnum):
    MESSAGES = 0
    COLLECTIVE = 1
    CONTROL = 2

@final
class Group:
    rank: int
    size: int
    closed: bool
    next_number: int
    current_number: int
    revoked_from: int
    started: int
    next_staging: DeviceStaging | None
    def __new__(
        cls,
        engine: Engine,
        supervisor: GroupSupervisor,
        rank: int,
        size: int,
        contexts: tuple[Context, ...],
    ) -> Self: ...
    def survey(self) -> list[tuple[str, int, int, int]]: ...
    def check_rank(self, rank: object, role: str) -> int: ...
    def send(
        self, traffic: Traffic, data: object, dest: int, tag: int, complete: str = ...
    ) -> Request[None]: ...
    def recv(self, traffic: Traffic, source: _Source, tag: int) -> Request[Any]: ...
    def recv_message(self, traffic: Traffic, source: _Source, tag: int) -> Request[Message]: ...
    def end_messages_with(self, rank: int, error: BaseException) -> None: ...
    def busy_endpoints(self) -> list[EndpointBase]: ...
    def start(self, coroutine: Coroutine[Any, Any, _T], name: str) -> Request[_T]: ...
    def idle(self) -> asyncio.Future[None]: ...
    def fail_revoked(self) -> None: ...
    def stop_timer(self) -> None: ...

@final
class PlanExecutor:
    def __new__(cls, group: Group, planner: Planner) -> Self: ...
    def settle_in(
        self, planner: Planner, segment: SharedSegment | None, peers: PeerMemory | None
    ) -> None: ...
    def close(self) -> None: ...
    def running(self) -> tuple[int, bytes] | None: ...
    def start_part(
        self,
        name: str,
        arguments: Arithmetic | ExchangePlan,
        root: int = 0,
        signature: bytes | None = None,
    ) -> Request[Any]: ...

@disjoint_base
class CommunicatorBase:
    _engine: Engine
    _group: Group
    _executor: PlanExecutor
    _renumber: Callable[[BaseException], BaseException]
    def _is_usable(self) -> bool: ...
    # The engine calls these two, and the subclass provides them.
    @type_check_only
    def _detour(self, method: Callable[..., _T], /, *args: object, **kwargs: object) -> _T: ...
    @type_check_only
    def _on_device(
        self, name: str, data: object, out: object, op: ReduceOp | None, root: int
    ) -> Request[Any]: ...
    def send(
        self, data: object, dest: int, tag: int = 0, *, complete: Completion = "local"
    ) -> Request[None]:
        """Send a message to one rank.

        The send starts at the call, and the messages to one rank are matched in the order of the
        calls. Arrays are read where they lie, so leave them alone until the await has ended.

        Args:
            data: A bytes-like, an array or a tensor; None, a `bool`, an `int`, a `float` or a
                `str`; or any nesting of these in lists, tuples and mappings. Nothing is pickled.
            dest: The receiver's rank, which may be this one.
            tag: An unsigned 64-bit integer by which receives select the message.
            complete: When the send is done. With `"local"`, the bytes have left this process. With
                `"delivered"`, the peer's worker has the whole message. With `"matched"`, a receive
                has also matched it.

        Returns:
            A request that gives None.

        Raises:
            TypeError: `data` holds something that cannot be sent.
            ValueError: `dest` is not a rank, or `tag` or `complete` is not valid.
            LimitError: The message is larger than `max_message_bytes`, or is nested too deeply.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            EndpointClosedError: At the await, if `dest` has closed the communicator.
            PeerFailedError: At the await, if `dest` has failed.

        Cancellation:
            A cancelled send arrives whole or not at all. If `Request.cancel` returned True, it
            never arrives.
        """

    def recv(self, source: _Source, tag: _Tag = 0, *, mask: int | None = None) -> Request[Any]:
        """Receive the oldest message from `source` that matches `tag`.

        The receive starts at the call, and earlier receives are served first.

        Args:
            source: The sender's rank, or `aiocomm.ANY` for any rank.
            tag: The tag to match, or `aiocomm.ANY` for any tag.
            mask: The bits of the tag that must be equal. By default, all of them must.

        Returns:
            A request that gives the message's data. A bytes-like arrives as `bytes`, an array or a
            tensor as a new NumPy array, and a list, tuple or mapping as a `list`, `tuple` or `dict`
            of such values.

        Raises:
            ValueError: `source` is not a rank, or `tag` or `mask` is not valid.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            EndpointClosedError: At the await, if `source` has closed the communicator and no
                matching message is left.
            PeerFailedError: At the await, if `source` has failed and no matching message is left.
                The failure of any rank also fails the receives from `ANY` that are waiting at the
                time.

        Cancellation:
            Cancelling loses no message. A message is consumed only when the await returns it, and
            until then a cancelled receive puts it back in its place.
        """

    def recv_message(
        self, source: _Source, tag: _Tag = 0, *, mask: int | None = None
    ) -> Request[Message]:
        """Receive a message as `recv` does, together with its tag and its sender's rank.

        Args:
            source: The sender's rank, or `aiocomm.ANY` for any rank.
            tag: The tag to match, or `aiocomm.ANY` for any tag.
            mask: The bits of the tag that must be equal. By default, all of them must.

        Returns:
            A request that gives `Message(data, tag, source)`, where `source` is a rank.

        Raises:
            ValueError: `source` is not a rank, or `tag` or `mask` is not valid.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            EndpointClosedError: At the await, if `source` has closed the communicator and no
                matching message is left.
            PeerFailedError: At the await, if `source` has failed and no matching message is left.
                The failure of any rank also fails the receives from `ANY` that are waiting at the
                time.

        Cancellation:
            Cancelling loses no message. A message is consumed only when the await returns it, and
            until then a cancelled receive puts it back in its place.
        """

    def recv_into(
        self, buffer: _Buffer, source: _Source, tag: _Tag = 0, *, mask: int | None = None
    ) -> Request[Status]:
        """Receive a message of bytes or an array into memory that you provide.

        Messages are matched as in `recv`, and byte order is converted. Leave `buffer` alone until
        the await has ended.

        Args:
            buffer: A writable array, tensor or bytes-like with any strides. It is filled in C order
                from its start, and may be larger than the message.
            source: The sender's rank, or `aiocomm.ANY` for any rank.
            tag: The tag to match, or `aiocomm.ANY` for any tag.
            mask: The bits of the tag that must be equal. By default, all of them must.

        Returns:
            A request that gives `Status(tag, nbytes, source)`, where `source` is a rank.

        Raises:
            TypeError: `buffer` is neither an array nor a writable bytes-like.
            ValueError: `buffer` is a read-only array or has elements that share memory, `source` is
                not a rank, or `tag` or `mask` is not valid.
            TruncatedError: At the await, if the message is too large for `buffer`. The message
                stays queued, and the error's `nbytes` is its size.
            MismatchError: At the await, if the message is not bytes or an array, or if its dtype
                differs from the buffer's and neither is bytes or `uint8`. The message stays queued.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            EndpointClosedError: At the await, if `source` has closed the communicator and no
                matching message is left.
            PeerFailedError: At the await, if `source` has failed and no matching message is left.
                The failure of any rank also fails the receives from `ANY` that are waiting at the
                time.

        Cancellation:
            Cancelling loses no message. A message is consumed only when the await returns it, and
            until then a cancelled receive puts it back in its place. The contents of `buffer` are
            then unspecified.
        """

    def probe(self, source: _Source, tag: _Tag = 0, *, mask: int | None = None) -> Status | None:
        """Look at the message that `recv` would take, without waiting and without consuming it.

        Args:
            source: The sender's rank, or `aiocomm.ANY` for any rank.
            tag: The tag to match, or `aiocomm.ANY` for any tag.
            mask: The bits of the tag that must be equal. By default, all of them must.

        Returns:
            The message's `Status(tag, nbytes, source)`, where `source` is a rank, or None if no
            matching message is waiting.

        Raises:
            ValueError: `source` is not a rank, or `tag` or `mask` is not valid.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
        """

    @overload
    def sendrecv(
        self, data: object, dest: int | None, source: _Source, tag: int = 0, *, out: _Out
    ) -> Request[_Out]:
        """Send one message and receive another at the same time.

        Ranks that exchange messages in this way, as in a ring, cannot block each other. Leave
        `data` and `out` alone until the await has ended.

        Args:
            data: Anything that `send` takes.
            dest: The rank to send to, or None to send nothing.
            source: The rank to receive from, `aiocomm.ANY` for any rank, or None to receive
                nothing.
            tag: The tag of both messages.
            out: A buffer to receive into, as for `recv_into`. It may be `data` itself.

        Returns:
            A request that gives `out`, or else the data that was received, as `recv` would give it.
            If `source` is None, it gives None.

        Raises:
            TypeError: `data` holds something that cannot be sent, or `out` is neither an array nor
                a writable bytes-like.
            ValueError: `dest` or `source` is not a rank, `tag` is not valid, or `out` is a
                read-only array.
            LimitError: The message is larger than `max_message_bytes`, or is nested too deeply.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            TruncatedError: At the await, if the message is too large for `out`. It stays queued.
            MismatchError: At the await, if `out` cannot hold a message of this kind or dtype. It
                stays queued.
            EndpointClosedError: At the await, if `dest` or `source` has closed the communicator.
            PeerFailedError: At the await, if `dest` or `source` has failed.

        Cancellation:
            Cancelling cancels both halves. No message is consumed, and the message that was being
            sent arrives whole or not at all.
        """

    @overload
    def sendrecv(
        self, data: object, dest: int | None, source: _Source | None, tag: int = 0, *, out: _Out
    ) -> Request[_Out | None]: ...
    @overload
    def sendrecv(
        self,
        data: object,
        dest: int | None,
        source: _Source | None,
        tag: int = 0,
        *,
        out: _Buffer | None = None,
    ) -> Request[Any]: ...
    @overload
    def allreduce(
        self, x: _Array[_Shape, _Item], op: ReduceOp = "sum", *, out: None = None
    ) -> Request[_Array[_Shape, _Item]]:
        """Reduce every rank's `x`, element by element, and give the result to every rank.

        All ranks get the same bits. The result has the dtype of `x`, so integers wrap. The
        collective starts at the call. Leave `x` and `out` alone until it is done.

        Args:
            x: An array, a tensor or a scalar, with the same dtype and size on every rank. Or a
                mapping of them, in which mappings, lists and tuples may nest. The order of its keys
                may differ between ranks, and it takes no `out`.
            op: How elements are combined.
            out: An array or a tensor of the dtype and size of `x` that takes the result. It may be
                `x` itself.

        Returns:
            A request that gives `out`, or else a new array like `x`, or a scalar for a scalar.
            Without `out`, a tensor in host memory gives a NumPy array, or with
            `tensors="torch"` a tensor. One in GPU memory gives a new tensor or CuPy array there. A
            mapping gives a dict of the same structure.

        Raises:
            TypeError: `op` does not apply to the dtype, or `out` is not an array of that dtype.
            ValueError: `op` is unknown, or `out` is read-only, has another size or partly overlaps
                `x`.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            MismatchError: At the await, if the ranks differ in collective, size, dtype or op.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def allreduce(
        self, x: Mapping[_Name, object], op: ReduceOp = "sum", *, out: None = None
    ) -> Request[dict[_Name, Any]]: ...
    @overload
    def allreduce(self, x: _Item, op: ReduceOp = "sum", *, out: None = None) -> Request[_Item]: ...
    @overload
    def allreduce(
        self, x: _Number, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[_Number]: ...
    @overload
    def allreduce(
        self, x: Sequence[ArrayLike], op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[Any]]: ...
    @overload
    def allreduce(
        self, x: _Tensor, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[Any] | _Tensor]: ...
    @overload
    def allreduce(self, x: _Numbers, op: ReduceOp = "sum", *, out: _Out) -> Request[_Out]: ...
    @overload
    def allreduce(
        self, x: _Numbers, op: ReduceOp = "sum", *, out: _Buffer | None = None
    ) -> Request[Any]: ...
    @overload
    def reduce(
        self, x: _Array[_Shape, _Item], root: int = 0, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[_Array[_Shape, _Item] | None]:
        """Reduce every rank's `x`, element by element, and give the result to `root` alone.

        The collective starts at the call. Leave `x` and `out` alone until it is done.

        Args:
            x: An array or a scalar, with the same dtype and size on every rank. Or a mapping of
                them, as for `allreduce`.
            root: The rank that gets the result.
            op: How elements are combined.
            out: An array of the dtype and size of `x` that takes the result. It may be `x` itself.
                Ranks other than `root` ignore it.

        Returns:
            A request. On `root` it gives `out`, or else a new array like `x`, or a scalar for a
            scalar. On the other ranks it gives None.

        Raises:
            TypeError: `op` does not apply to the dtype, or `out` has another dtype.
            ValueError: `root` is not a rank, `op` is unknown, or `out` is read-only, has another
                size or partly overlaps `x`.
            StateError: The communicator is not connected, or is closed.
            MismatchError: At the await, if the ranks' calls differ.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def reduce(
        self, x: Mapping[_Name, object], root: int = 0, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[dict[_Name, Any] | None]: ...
    @overload
    def reduce(
        self, x: _Item, root: int = 0, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[_Item | None]: ...
    @overload
    def reduce(
        self, x: _Number, root: int = 0, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[_Number | None]: ...
    @overload
    def reduce(
        self, x: Sequence[ArrayLike], root: int = 0, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[Any] | None]: ...
    @overload
    def reduce(
        self, x: _Tensor, root: int = 0, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[Any] | _Tensor | None]: ...
    @overload
    def reduce(
        self, x: _Numbers, root: int = 0, op: ReduceOp = "sum", *, out: _Out
    ) -> Request[_Out | None]: ...
    @overload
    def reduce(
        self, x: _Numbers, root: int = 0, op: ReduceOp = "sum", *, out: _Buffer | None = None
    ) -> Request[Any]: ...
    @overload
    def reduce_scatter(
        self, x: _Array[_Shape, _Item], op: ReduceOp = "sum", *, out: None = None
    ) -> Request[_Array[_Shape, _Item]]:
        """Reduce every rank's `x`, element by element, and give each rank one part of the result.

        The result is split along axis 0, as `numpy.array_split` would split it. The collective
        starts at the call. Leave `x` and `out` alone until it is done.

        Args:
            x: An array with the same dtype, size and number of rows on every rank.
            op: How elements are combined.
            out: An array of the dtype and size of this rank's part that takes the result. It may
                be this rank's part of `x`.

        Returns:
            A request that gives `out`, or else a new array with this rank's part.

        Raises:
            TypeError: `op` does not apply to the dtype, or `out` has another dtype.
            ValueError: `x` is a scalar, `op` is unknown, or `out` is read-only, has another size
                or overlaps `x` anywhere but exactly at this rank's part.
            StateError: The communicator is not connected, or is closed.
            MismatchError: At the await, if the ranks' calls differ.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def reduce_scatter(
        self, x: Sequence[ArrayLike], op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[Any]]: ...
    @overload
    def reduce_scatter(
        self, x: _Tensor, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[Any] | _Tensor]: ...
    @overload
    def reduce_scatter(self, x: _Numbers, op: ReduceOp = "sum", *, out: _Out) -> Request[_Out]: ...
    @overload
    def reduce_scatter(
        self, x: _Numbers, op: ReduceOp = "sum", *, out: _Buffer | None = None
    ) -> Request[Any]: ...
    @overload
    def scan(
        self, x: _Array[_Shape, _Item], op: ReduceOp = "sum", *, out: None = None
    ) -> Request[_Array[_Shape, _Item]]:
        """Reduce the `x` of ranks 0 up to and including this one, element by element.

        The collective starts at the call. Leave `x` and `out` alone until it is done.

        Args:
            x: An array or a scalar, with the same dtype and size on every rank.
            op: How elements are combined. `"avg"` divides by the number of ranks included.
            out: An array of the dtype and size of `x` that takes the result. It may be `x` itself.

        Returns:
            A request that gives `out`, or else a new array like `x`, or a scalar for a scalar.

        Raises:
            TypeError: `op` does not apply to the dtype, or `out` has another dtype.
            ValueError: `op` is unknown, or `out` is read-only, has another size or partly
                overlaps `x`.
            StateError: The communicator is not connected, or is closed.
            MismatchError: At the await, if the ranks' calls differ.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def scan(self, x: _Item, op: ReduceOp = "sum", *, out: None = None) -> Request[_Item]: ...
    @overload
    def scan(self, x: _Number, op: ReduceOp = "sum", *, out: None = None) -> Request[_Number]: ...
    @overload
    def scan(
        self, x: Sequence[ArrayLike], op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[Any]]: ...
    @overload
    def scan(
        self, x: _Tensor, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[Any] | _Tensor]: ...
    @overload
    def scan(self, x: _Numbers, op: ReduceOp = "sum", *, out: _Out) -> Request[_Out]: ...
    @overload
    def scan(
        self, x: _Numbers, op: ReduceOp = "sum", *, out: _Buffer | None = None
    ) -> Request[Any]: ...
    @overload
    def broadcast(self, data: object = None, root: int = 0, *, out: _Out) -> Request[_Out]:
        """Give every rank the data of `root`.

        To work in place, call `broadcast(out=x)` on every rank. The collective starts at the call.
        Leave `data` and `out` alone until it is done.

        Args:
            data: On `root`, anything that `send` takes. If it is None and there is an `out`, the
                root sends `out`. The other ranks' `data` is ignored.
            root: The rank whose data is sent.
            out: A writable array, tensor or bytes-like of exactly the data's size that takes the
                result.

        Returns:
            A request that gives `out`, or else the data as `recv` would give it. Without `out`, the
            root gets its own object back.

        Raises:
            TypeError: `data` holds something that cannot be sent, or `out` is neither an array nor
                a writable bytes-like.
            ValueError: `root` is not a rank, or `out` is a read-only array or has elements that
                share memory.
            LimitError: The data is larger than `max_message_bytes`, or is nested too deeply.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            MismatchError: At the await, if the ranks' calls differ, or what comes does not have the
                size and dtype of `out`.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def broadcast(self, data: None = None, root: int = 0, *, out: None = None) -> Request[Any]: ...
    @overload
    def broadcast(  # type: ignore[overload-overlap]
        self, data: NDArray[_Item] | None, root: int = 0, *, out: None = None
    ) -> Request[NDArray[_Item]]: ...
    @overload
    def broadcast(
        self, data: _Plain | None, root: int = 0, *, out: None = None
    ) -> Request[_Plain]: ...
    @overload
    def broadcast(
        self, data: object = None, root: int = 0, *, out: _Buffer | None = None
    ) -> Request[Any]: ...
    @overload
    def allgather(self, data: NDArray[_Item], *, out: None = None) -> Request[list[NDArray[_Item]]]:
        """Give every rank the data of every rank.

        The collective starts at the call. Leave `data` and `out` alone until it is done.

        Args:
            data: Anything that `send` takes. Its size and kind may differ between ranks.
            out: A writable array, tensor or bytes-like of exactly the size of all the ranks' data,
                which fills it in rank order. `data` may be this rank's part of it.

        Returns:
            A request that gives `out`, or else a list of each rank's data, indexed by rank.

        Raises:
            TypeError: `data` holds something that cannot be sent, or `out` is neither an array nor
                a writable bytes-like.
            ValueError: `out` is a read-only array or has elements that share memory.
            LimitError: The data is larger than `max_message_bytes`, or is nested too deeply.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            MismatchError: At the await, if the ranks' calls differ, or what comes does not have the
                size and dtype of `out`.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def allgather(self, data: _Item, *, out: None = None) -> Request[list[_Item]]: ...
    @overload
    def allgather(self, data: _Plain, *, out: None = None) -> Request[list[_Plain]]: ...
    @overload
    def allgather(self, data: object, *, out: None = None) -> Request[list[Any]]: ...
    @overload
    def allgather(self, data: object, *, out: _Out) -> Request[_Out]: ...
    @overload
    def gather(
        self, data: NDArray[_Item], root: int = 0, *, out: None = None
    ) -> Request[list[NDArray[_Item]] | None]:
        """Give `root` the data of every rank.

        The collective starts at the call. Leave `data` and `out` alone until it is done.

        Args:
            data: Anything that `send` takes. Its size and kind may differ between ranks.
            root: The rank that gets the result.
            out: A writable array, tensor or bytes-like of exactly the size of all the ranks' data,
                which fills it in rank order. Ranks other than `root` ignore it.

        Returns:
            A request. On `root` it gives `out`, or else a list of each rank's data, indexed by
            rank. On the other ranks it gives None.

        Raises:
            TypeError: `data` holds something that cannot be sent, or `out` is neither an array nor
                a writable bytes-like.
            ValueError: `root` is not a rank, or `out` is a read-only array or has elements that
                share memory.
            LimitError: The data is larger than `max_message_bytes`, or is nested too deeply.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            MismatchError: At the await, if the ranks' calls differ, or what comes does not have the
                size and dtype of `out`.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def gather(
        self, data: _Item, root: int = 0, *, out: None = None
    ) -> Request[list[_Item] | None]: ...
    @overload
    def gather(
        self, data: _Plain, root: int = 0, *, out: None = None
    ) -> Request[list[_Plain] | None]: ...
    @overload
    def gather(
        self, data: object, root: int = 0, *, out: None = None
    ) -> Request[list[Any] | None]: ...
    @overload
    def gather(self, data: object, root: int = 0, *, out: _Out) -> Request[_Out | None]: ...
    @overload
    def scatter(self, items: _Items | None = None, root: int = 0, *, out: _Out) -> Request[_Out]:
        """Give each rank one of the items of `root`.

        The collective starts at the call. Leave `items` and `out` alone until it is done.

        Args:
            items: On `root`, one entry for each rank, which may be anything that `send` takes. An
                array counts as its rows. The other ranks' `items` is ignored.
            root: The rank whose items are sent.
            out: A writable array, tensor or bytes-like of exactly the size of this rank's item that
                takes the result.

        Returns:
            A request that gives `out`, or else the root's `items[rank]` as `recv` would give it.

        Raises:
            TypeError: `items` is not a sequence or an array, or holds something that cannot be
                sent, or `out` is neither an array nor a writable bytes-like.
            ValueError: `root` is not a rank, `items` has the wrong length, or `out` is a read-only
                array or has elements that share memory.
            LimitError: The data is larger than `max_message_bytes`, or is nested too deeply.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            MismatchError: At the await, if the ranks' calls differ, or what comes does not have the
                size and dtype of `out`.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def scatter(self, items: None = None, root: int = 0, *, out: None = None) -> Request[Any]: ...
    @overload
    def scatter(  # type: ignore[overload-overlap]
        self,
        items: Sequence[NDArray[_Item]] | _Matrix[_Item] | None,
        root: int = 0,
        *,
        out: None = None,
    ) -> Request[NDArray[_Item]]: ...
    @overload
    def scatter(
        self, items: Sequence[_Plain] | None, root: int = 0, *, out: None = None
    ) -> Request[_Plain]: ...
    @overload
    def scatter(
        self, items: _Items | None = None, root: int = 0, *, out: _Buffer | None = None
    ) -> Request[Any]: ...
    @overload
    def alltoall(
        self, items: Sequence[NDArray[_Item]] | _Matrix[_Item], *, out: None = None
    ) -> Request[list[NDArray[_Item]]]:
        """Send one item to each rank, and receive one from each.

        The collective starts at the call. Leave `items` and `out` alone until it is done.

        Args:
            items: One entry for each rank, which may be anything that `send` takes. Rank `r` gets
                `items[r]`. An array counts as its rows.
            out: A writable array, tensor or bytes-like of exactly the size of all that comes, which
                fills it in rank order. It may be `items` itself.

        Returns:
            A request that gives `out`, or else a list of the items that came, indexed by their
            sender's rank.

        Raises:
            TypeError: `items` is not a sequence or an array, or holds something that cannot be
                sent, or `out` is neither an array nor a writable bytes-like.
            ValueError: `items` has the wrong length, or `out` is a read-only array or has elements
                that share memory.
            LimitError: The data is larger than `max_message_bytes`, or is nested too deeply.
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            MismatchError: At the await, if the ranks' calls differ, or what comes does not have the
                size and dtype of `out`.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. The contents of
            `out` are then unspecified.
        """

    @overload
    def alltoall(self, items: Sequence[_Plain], *, out: None = None) -> Request[list[_Plain]]: ...
    @overload
    def alltoall(self, items: _Items, *, out: None = None) -> Request[list[Any]]: ...
    @overload
    def alltoall(self, items: _Items, *, out: _Out) -> Request[_Out]: ...
    @overload
    def grow(self, count: None = None) -> Request[Self | None]:
        """Admit processes that are waiting in `aiocomm.join`, into a new communicator.

        This is a collective, so every rank must call it, with the same `count`. The ranks keep
        their numbers, and the newcomers follow. This communicator stays usable, and both must be
        closed.

        All ranks that live and can reach each other get the same outcome. A newcomer that fails
        on the way is passed over. If a rank of this communicator fails, the others all get either
        an error, or a new communicator in which that rank has failed.

        Args:
            count: How many newcomers to wait for and to admit. None admits those that are waiting
                now, and costs little more than a barrier if there are none.

        Returns:
            A request that gives the new communicator, which is already connected. Without
            `count`, it gives None if nobody was waiting.

        Raises:
            TypeError: `count` is not an integer.
            ValueError: `count` is less than 1.
            StateError: The communicator is not connected, or is closed.
            TimeoutError: At the await, if fewer than `count` newcomers came within `timeout`.
                Nobody was admitted, and this communicator still works. It is also raised, as by
                any collective, if a rank has not called `grow` by then.
            MismatchError: At the await, if another rank called something else.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted, or if this rank was cut
                off from the others.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank. If the others had
            agreed already, they get the new communicator, which this rank has then left.
        """

    @overload
    def grow(self, count: int) -> Request[Self]: ...
    def barrier(self) -> Request[None]:
        """Wait until every rank has called `barrier`.

        Like every collective, it starts at the call and runs after the collectives that were called
        before it. It does not wait for messages.

        Returns:
            A request that gives None.

        Raises:
            StateError: The communicator is not connected or is closed, or the call came from a
                thread or a forked process that may not use it.
            MismatchError: At the await, if another rank has called a different collective.
            PeerFailedError: At the await, if a rank has failed or has closed the communicator.
            AbortedError: At the await, if the collectives were aborted.
            TimeoutError: At the await, if the collective has run for `timeout`.

        Cancellation:
            Cancelling aborts this collective and all later ones, on every rank.
        """
