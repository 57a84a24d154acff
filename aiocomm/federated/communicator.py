"""A party to a federated job: its public calls, and how their data is laid out."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack, cast, overload

import numpy as np
from numpy.typing import NDArray

from aiocomm._fast import Arithmetic, ExchangePlan, Operand, Request
from aiocomm._kernels.reduce import REDUCTION_TYPES
from aiocomm.address import Address, AddressLike
from aiocomm.collectives.ranks import check_place
from aiocomm.core.worker import Worker
from aiocomm.errors import EndpointClosedError, LimitError, NotSupportedError, StateError
from aiocomm.federated import models, wire
from aiocomm.federated.aggregation import Payload
from aiocomm.federated.client import Allocator, Client
from aiocomm.federated.secure import rules
from aiocomm.federated.secure.layout import outline_of
from aiocomm.federated.secure.numbers import Encoder
from aiocomm.federated.wire import Destination
from aiocomm.keywords import ReduceOp, WorkerOptions

_Method = TypeVar("_Method", bound=Callable[..., Any])
_T = TypeVar("_T")
_Key = TypeVar("_Key")
_Item = TypeVar("_Item", bound=np.generic)
_Scalar = TypeVar("_Scalar", bound=complex | np.generic)

_pack_shape = functools.lru_cache(maxsize=64)(wire.pack)


def _when_connected(method: _Method) -> _Method:
    @functools.wraps(method)
    def checked(self: FederatedCommunicator, /, *args: Any, **kwargs: Any) -> Any:
        if self._unusable is not None:
            raise StateError(self._unusable)
        if not self._engine.is_on_thread():
            return self._engine.call_on_thread(checked, (self, *args), kwargs)
        return method(self, *args, **kwargs)

    return cast(_Method, checked)


class FederatedCommunicator:
    """One party, which computes with the others through a `FederatedServer`.

    The constructor checks its arguments, and `async with` connects. A party opens no port, and
    never learns another's address.

    Each call starts at once and becomes a round. Rounds run one at a time, and every party must
    make the same calls in the same order. If the connection drops, the party reconnects and repeats
    its call, which counts once. Awaiting any call can raise these errors:

    | error | cause |
    |---|---|
    | `MismatchError` | The parties' calls differ. The job goes on with the next round. |
    | `TimeoutError` | The round reached its deadline with parties missing. The job goes on. |
    | `OSError` | The server could not write its checkpoint. Make the same call again. |
    | `StateError` | The call's round is too long past. Call `latest()`. |
    | `AbortedError` | An earlier call was cancelled, or the server no longer has this job. |
    | `PeerFailedError` | The server has been out of reach for `peer_timeout`. |
    | `EndpointClosedError` | The server was stopped, or this communicator was closed. |

    With secure aggregation, a party takes part in several steps of each round, so its loop must run
    until the call is done. A call that is cancelled sooner counts as a drop-out.

    Args:
        rank: This party's number, from 0 to `world_size - 1`.
        world_size: The number of parties, which must be the server's.
        address: The server's address.
        secure_aggregation: Whether to mask this party's inputs, so that the server learns only the
            sum or the weighted average. The server must say the same. Calls that cannot be
            protected then raise `NotSupportedError`.
        **options: The options of the party's `Worker`.

    Raises:
        ValueError: `world_size` is below 1, or `rank` is out of range.
        ConfigError: `address` or an option is bad, or `secure_aggregation` has under three parties.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        address: AddressLike,
        *,
        secure_aggregation: bool = False,
        **options: Unpack[WorkerOptions],
    ) -> None:
        self._rank, self._world_size = check_place(rank, world_size)
        self._is_secure = rules.check_switch(secure_aggregation)
        if self._is_secure:
            rules.check_sizes(self._world_size)
        version = wire.SECURE_VERSION if self._is_secure else wire.VERSION
        self._worker = Worker(**options)
        self._engine = self._worker._engine
        self._client = Client(
            self._worker, Address.parse(address), self._rank, self._world_size, version
        )
        self._unusable: str | None = "the communicator is not connected; use `async with`"
        self._entered = False

    def __repr__(self) -> str:
        return f"<FederatedCommunicator, rank {self._rank} of {self._world_size}>"

    @property
    def rank(self) -> int:
        """This party's number, from 0 to `world_size - 1`."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of parties."""
        return self._world_size

    @property
    def is_distributed(self) -> bool:
        """Whether there is more than one party."""
        return self._world_size > 1

    @property
    def round(self) -> int:
        """The number of the last round that this party heard of: from 1, and 0 before any."""
        return self._client.round

    @property
    def contributors(self) -> tuple[int, ...]:
        """The ranks that came to that round in time, in ascending order."""
        return self._client.contributors

    @overload
    def allreduce(
        self, x: NDArray[_Item], op: ReduceOp = "sum", *, out: None = None
    ) -> Request[NDArray[_Item]]: ...
    @overload
    def allreduce(
        self, x: _Scalar, op: ReduceOp = "sum", *, out: None = None
    ) -> Request[_Scalar]: ...
    @overload
    def allreduce(self, x: object, op: ReduceOp = "sum", *, out: None = None) -> Request[Any]: ...
    @overload
    def allreduce(self, x: object, op: ReduceOp = "sum", *, out: _T) -> Request[_T]: ...
    @_when_connected
    def allreduce(self, x: Any, op: ReduceOp = "sum", *, out: Any = None) -> Request[Any]:
        """Reduce every party's `x`, element by element, and give all of them the result.

        The server reduces in rank order, so every party gets the same bits, run after run. Leave
        `x` and `out` alone until the request is done.

        Args:
            x: An array or a scalar, with the same dtype and size at every party.
            op: How elements are combined.
            out: An array of the dtype and size of `x` that takes the result. It may be `x` itself.

        Returns:
            A request that gives `out`, or else a new array like `x`, or a scalar for a scalar.

        Raises:
            TypeError: `op` does not apply to the dtype, or `out` has another dtype.
            ValueError: `op` is unknown, or `out` is read-only or has another size.
            LimitError: `x` is larger than `max_message_bytes`, here or at the server. With secure
                aggregation, also if a value is out of range or not finite, or at the await if a
                sum of integers does not fit their dtype.
            NotSupportedError: Secure aggregation is on, and `op` is neither "sum" nor "avg".
            StateError: The communicator is not connected. The class lists the await's errors.

        Cancellation:
            An input that had reached the server still counts, and `out` may be partly written.
            Later calls raise `AbortedError` until `latest()`. Other parties are not affected.
        """
        arithmetic = Arithmetic(x, op, self._engine.codec)
        arithmetic.aim(out, arithmetic.array)
        assert arithmetic.target is not None
        destination = Destination([arithmetic.target], arithmetic.result)
        if self._is_secure:
            if op not in ("sum", "avg"):
                raise _unprotected(f"an allreduce with op={op!r}")
            self._check_size(arithmetic.source)
            return self._start_secure(op, arithmetic.array, None, lambda *_: destination)
        terms = [REDUCTION_TYPES[arithmetic.reduction.type_code], arithmetic.reduction.op]
        payload = Payload(_pack_shape(arithmetic.array.shape), arithmetic.source)
        return self._start("allreduce", terms, payload, lambda *_: destination)

    @overload
    def average(self, arrays: NDArray[_Item], weight: float = 1) -> Request[NDArray[_Item]]: ...
    @overload
    def average(self, arrays: _Scalar, weight: float = 1) -> Request[_Scalar]: ...
    @overload
    def average(
        self, arrays: Mapping[_Key, NDArray[_Item]], weight: float = 1
    ) -> Request[dict[_Key, NDArray[_Item]]]: ...
    @overload
    def average(
        self, arrays: list[NDArray[_Item]], weight: float = 1
    ) -> Request[list[NDArray[_Item]]]: ...
    @overload
    def average(self, arrays: object, weight: float = 1) -> Request[Any]: ...
    @_when_connected
    def average(self, arrays: Any, weight: float = 1) -> Request[Any]:
        """Give every party the weighted average of all the parties' arrays.

        It is computed in float64 and rounded once, so integers go to the nearest. If the server has
        a quorum, it may leave parties out (see `contributors`). A party that is late gets the
        current average, and `round` jumps to that.

        Args:
            arrays: An array or a number, or dicts, lists and tuples that nest them, such as a torch
                `state_dict()`. Parties must agree on keys, shapes and dtypes, but not on the order
                of keys. Leave the arrays alone until the request is done.
            weight: This party's weight. With 0 it gets the result and adds nothing to it. Secure
                aggregation refuses 0, since it would count as a contributor and hide nothing.

        Returns:
            A request that gives new NumPy arrays, with the structure and dtypes of `arrays`. With
            `tensors="torch"`, it has a tensor wherever `arrays` has one.

        Raises:
            TypeError: `arrays` holds something that cannot be averaged, or `weight` is no number.
            ValueError: `weight` is negative or not finite, or is 0 with secure aggregation.
            LimitError: `arrays` is nested too deeply, or is larger than `max_message_bytes`. With
                secure aggregation, also if a value or `weight` is out of range, or not finite.
            StateError: The communicator is not connected. The class lists the await's errors.

        Cancellation:
            An input that had reached the server still counts. Later calls raise `AbortedError`
            until `latest()`. Other parties are not affected.
        """
        if not isinstance(weight, numbers.Real):
            raise TypeError(f"weight must be a number, not a {type(weight).__name__}")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"weight must be finite and at least 0, not {weight}")
        if self._is_secure and not weight:
            raise ValueError(
                "with secure aggregation, weight must be more than 0: this party would count as a "
                "contributor without hiding the others; call latest() to get the model"
            )
        model = models.as_arrays(arrays)
        payload = _payload_of(self._plan_exchange("allgather", model))
        assert payload is not None

        def allocate(_: list[str], envelopes: list[bytes]) -> Destination:
            targets, result = wire.destination_for_one(envelopes, self._client.max_message_bytes)
            gives_tensors = self._worker.get_option("tensors") == "torch"
            return Destination(targets, lambda: models.shaped_like(arrays, result(), gives_tensors))

        if self._is_secure:
            self._check_size(payload.contents)
            return self._start_secure("average", model, float(weight), allocate)
        return self._start("average", [float(weight)], payload, allocate)

    @overload
    def broadcast(
        self, data: NDArray[_Item], root: int = 0, *, out: None = None
    ) -> Request[NDArray[_Item]]: ...
    @overload
    def broadcast(
        self, data: object = None, root: int = 0, *, out: None = None
    ) -> Request[Any]: ...
    @overload
    def broadcast(self, data: object = None, root: int = 0, *, out: _T) -> Request[_T]: ...
    @_when_connected
    def broadcast(self, data: Any = None, root: int = 0, *, out: Any = None) -> Request[Any]:
        """Give every party the data of the party `root`.

        Args:
            data: At the root, any sendable data. The other parties' `data` is ignored.
            root: The rank whose data is sent.
            out: An array that takes the data. The root may leave `data` out to send its `out`.

        Returns:
            A request that gives `out`, or else the data. The root gets its own object back.

        Raises:
            ValueError: `root` is not a rank.
            TypeError: The root's data cannot be sent.
            NotSupportedError: Secure aggregation is on, and the server would see the data.
            LimitError: The data is larger than `max_message_bytes`, here or at the server.
            StateError: The communicator is not connected. The class lists the await's errors.

        Cancellation:
            A call that had reached the server still counts, and `out` may be partly written. Later
            calls raise `AbortedError` until `latest()`. Other parties are not affected.
        """
        if self._is_secure:
            raise _unprotected("a broadcast")
        root = operator.index(root)
        if not 0 <= root < self._world_size:
            raise ValueError(f"root must be from 0 to {self._world_size - 1}, not {root}")
        plan = self._plan_exchange("broadcast", data, root, out)
        return self._start_exchange(plan, [root, bool(plan.sources)])

    @overload
    def allgather(
        self, data: NDArray[_Item], *, out: None = None
    ) -> Request[list[NDArray[_Item]]]: ...
    @overload
    def allgather(self, data: object, *, out: None = None) -> Request[list[Any]]: ...
    @overload
    def allgather(self, data: object, *, out: _T) -> Request[_T]: ...
    @_when_connected
    def allgather(self, data: Any, *, out: Any = None) -> Request[Any]:
        """Give every party the data of all the parties.

        Args:
            data: Any sendable data. Its size may differ between parties.
            out: An array that is filled with the parties' arrays, in rank order.

        Returns:
            A request that gives `out`, or else a list of the data by rank.

        Raises:
            TypeError: `data` cannot be sent.
            NotSupportedError: Secure aggregation is on, and the server would see the data.
            LimitError: `data` is larger than `max_message_bytes`, here or at the server.
            StateError: The communicator is not connected. The class lists the await's errors.

        Cancellation:
            An input that had reached the server still counts, and `out` may be partly written.
            Later calls raise `AbortedError` until `latest()`. Other parties are not affected.
        """
        if self._is_secure:
            raise _unprotected("an allgather")
        return self._start_exchange(self._plan_exchange("allgather", data, 0, out), [])

    @_when_connected
    def barrier(self) -> Request[None]:
        """Wait until every party has called this.

        Returns:
            A request that gives None.

        Raises:
            StateError: The communicator is not connected. The class lists the await's errors.

        Cancellation:
            A call that had reached the server still counts. Later calls raise `AbortedError` until
            `latest()`. Other parties are not affected.
        """
        return self._start("barrier", [], None, lambda *_: Destination([], lambda: None))

    @_when_connected
    def latest(self) -> Request[Any]:
        """Catch up with the job, after a restart or a cancelled call.

        This is not a round, so the other parties need not call it. It sets `round` and
        `contributors`, and the party then goes on with the call that followed that round.

        Returns:
            A request that gives the job's last average. Before the first average it gives the last
            other result, or None.

        Raises:
            StateError: The communicator is not connected. The class lists the await's errors.

        Cancellation:
            Later calls raise `AbortedError` until another `latest()` has finished.
        """
        return self._start("latest", [], None, self._allocate_for_any_round)

    async def close(self) -> None:
        """Leave the job, without waiting for the other parties.

        Calls under way get `close_timeout` to finish, and then raise `EndpointClosedError`. Closing
        again does nothing.

        Raises:
            TimeoutError: The server had not taken what was sent last after `close_timeout`.

        Cancellation:
            Cancelling aborts the connection, and fails the calls under way.
        """
        await self._shut_down(None)

    async def __aenter__(self) -> Self:
        """Connect, waiting up to `timeout` for the server but not for the other parties.

        Returns:
            This communicator.

        Raises:
            TimeoutError: No server answered within `timeout`.
            AuthenticationError: The token or the certificate was refused.
            ConfigError: The rank is connected already, or the server has another `world_size` or
                `secure_aggregation`.
            ProtocolError: What listens at the address is not a federated server.
            StateError: The communicator was connected or closed before.

        Cancellation:
            Cancelling closes the communicator.
        """
        if self._entered:
            raise StateError("a communicator connects only once; make a new one")
        self._entered = True
        try:
            await self._client.connect(self._worker.get_option("timeout"))
        except BaseException as error:
            await self._shut_down(type(error))
            raise
        self._unusable = None
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        """Leave the job as `close` does, or abort the connection if the block raised.

        Cancellation:
            Cancelling aborts the connection, and fails the calls under way.
        """
        if not self._engine.forked:
            await self._shut_down(kind)

    async def _shut_down(self, failure: type[BaseException] | None) -> None:
        self._entered, self._unusable = True, "the communicator is closed"
        if self._worker._abort_if_loop_has_ended():
            return
        try:
            if failure is None:
                await self._client.finish_calls(self._worker.get_option("close_timeout"))
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            self._client.connection.end(EndpointClosedError("the communicator was closed"))
            await self._worker.__aexit__(failure, None, None)
            await self._client.connection.wait_ended()

    def _plan_exchange(self, name: str, data: Any, root: int = 0, out: Any = None) -> ExchangePlan:
        limit, codec = self._engine.budget.max_message_bytes, self._engine.codec
        return ExchangePlan(name, self._rank, self._world_size, limit, data, root, out, codec)

    def _allocate_for_any_round(self, what: list[str], envelopes: list[bytes]) -> Destination:
        match what:
            case ["allreduce", str(described)]:
                dtype = wire.dtype_named(described.partition("[")[0])
                array = np.empty(wire.unpack(envelopes[0]), dtype)
                return Destination([Operand(array)], lambda: array if array.ndim else array[()])
            case ["allgather"]:
                return wire.destination_in(self._plan_exchange("allgather", None), envelopes)
            case ["average" | "broadcast"]:
                limit = self._client.max_message_bytes
                return wire.destination_for_one(envelopes, limit, self._engine.codec)
        return Destination([], lambda: None)

    def _start_exchange(self, plan: ExchangePlan, terms: list[Any]) -> Request[Any]:
        def allocate(_: list[str], envelopes: list[bytes]) -> Destination:
            return wire.destination_in(plan, envelopes)

        return self._start(plan.name, terms, _payload_of(plan), allocate)

    def _start(
        self, kind: str, terms: list[Any], payload: Payload | None, allocate: Allocator
    ) -> Request[Any]:
        if payload is not None:
            self._check_size(payload.contents)
        payloads = [payload] if payload else []
        return self._engine.run(self._client.call(kind, terms, payloads, allocate), kind)

    def _start_secure(
        self, op: str, model: Any, weight: float | None, allocate: Allocator
    ) -> Request[Any]:
        from aiocomm.federated.secure.party import Contribution

        outline, arrays = outline_of(model)
        encoder = Encoder(arrays, weight, self._world_size)
        payload = _payload_of(self._plan_exchange("allgather", outline))
        assert payload is not None
        self._check_size(payload.contents)
        reply = Contribution(encoder, self._rank, self._world_size).reply
        call = self._client.call("secure", [op], [payload], allocate, reply)
        return self._engine.run(call, "allreduce" if weight is None else "average")

    def _check_size(self, contents: Operand) -> None:
        if contents.nbytes > (limit := self._client.max_message_bytes):
            raise LimitError(
                f"data of {contents.nbytes} bytes passes max_message_bytes ({limit}); "
                "split it, or raise the option here and on the server"
            )


def _unprotected(what: str) -> NotSupportedError:
    return NotSupportedError(
        f"secure aggregation cannot hide {what} from the server; it covers average(), and "
        "allreduce() with 'sum' or 'avg'"
    )


def _payload_of(plan: ExchangePlan) -> Payload | None:
    [own] = plan.payloads
    return None if own is None else Payload(own.envelope, own.contents)
