"""A trainer's view of a job's parameter servers."""

from __future__ import annotations

import asyncio
import contextlib
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack, overload

import numpy as np

from aiocomm._fast import check_unmoved
from aiocomm.address import Address, AddressLike
from aiocomm.arrays import as_tensor, placeholder
from aiocomm.core.worker import Worker
from aiocomm.errors import (
    ConfigError,
    LimitError,
    MismatchError,
    NotSupportedError,
    PeerFailedError,
    StateError,
)
from aiocomm.keywords import WorkerOptions
from aiocomm.paramserver.connection import Call, Connection, call_together
from aiocomm.paramserver.distributions import Distribution
from aiocomm.paramserver.election import claim_all
from aiocomm.paramserver.errors import AlreadyInitializedError, CheckpointError, UninitializedError
from aiocomm.paramserver.gradients import read_gradient
from aiocomm.paramserver.layout import Layout, Piece, to_array
from aiocomm.paramserver.optimizers import KINDS, Optimizer
from aiocomm.paramserver.pushing import Pusher
from aiocomm.paramserver.reading import copy_rows, pull, pull_one
from aiocomm.paramserver.service import SAME_LIST
from aiocomm.paramserver.shard import Array, ShardId

_Out = TypeVar("_Out")

_LONGEST_NAME = 1024


class ParameterClient:
    """One trainer's connections to the servers of a job.

    The constructor checks its arguments, and `async with` connects. If a server is lost, the client
    waits for it to restart and repeats its call, and a gradient is still applied only once.

    Tasks may share a client. Its methods are ordinary coroutines, which start when they are
    awaited. Arrays may be NumPy's or CPU tensors. Any method can raise these errors:

    | error | cause |
    |---|---|
    | `TimeoutError` | A server has been out of reach for `timeout`. |
    | `MismatchError` | A server came back without its checkpoints, or with another job's. |
    | `StateError` | The client is used outside its `async with`. |

    Args:
        servers: The servers' addresses. Every client lists the same ones in the same order.
        **options: The options of the client's `Worker`.

    Raises:
        ConfigError: `servers` is empty, or an address or an option is bad.
    """

    def __init__(self, servers: Iterable[AddressLike], **options: Unpack[WorkerOptions]) -> None:
        if isinstance(servers, str | bytes | Address):
            servers = [servers]
        addresses = [Address.parse(server) for server in servers]
        if not addresses:
            raise ConfigError("the list of servers is empty")
        self._worker = Worker(**options)
        self._servers = [
            Connection(self._worker, address, ShardId(position, len(addresses)))
            for position, address in enumerate(addresses)
        ]
        self._is_open = False
        self._layouts: dict[str, Layout] | None = None  # They are known once the job is committed.
        self._initializing = asyncio.Lock()
        # The names that this trainer has added. It is None unless this is the elected trainer.
        self._added: set[str] | None = None
        self._was_interrupted = False
        self._pusher = Pusher(self._servers)

    async def __aenter__(self) -> Self:
        """Connect to every server, waiting up to `timeout` for each.

        Returns:
            This client.

        Raises:
            TimeoutError: A server did not answer within `timeout`.
            MismatchError: The list of servers is reordered, too short, too long or another job's.
            AuthenticationError: The token or the certificate was refused.
            ProtocolError: What listens at an address is not a parameter server.

        Cancellation:
            Cancelling closes the client.
        """
        async with contextlib.AsyncExitStack() as undo:
            await self._worker.start()
            undo.push_async_exit(self)
            seen: dict[int, Connection] = {}
            for server in self._servers:
                endpoint = await server.wait_until_up()
                if (twin := seen.setdefault(endpoint.peer.uid, server)) is not server:
                    raise MismatchError(f"{twin} is listed twice; {SAME_LIST}")
            if any(await self._join_all(None)) and not await self._learn_layouts():
                raise MismatchError(
                    f"{self._servers[0]} holds no parameters and others in the list do: it is the "
                    "wrong server, or it was restarted without its checkpoints"
                )
            undo.pop_all()
        self._is_open = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        """Disconnect. If this trainer was still initializing, another one is elected.

        Raises:
            TimeoutError: A server had not taken what was sent last after `close_timeout`.

        Cancellation:
            Cancelling aborts the connections.
        """
        self._is_open = False
        for server in self._servers:
            server.end(StateError("the client was closed during this call"))
        await self._worker.__aexit__(kind, error, traceback)
        for server in self._servers:
            await server.wait_ended()

    async def begin_init(self) -> bool:
        """Elect the one trainer that initializes the parameters. The others wait for it.

        If the elected trainer dies or closes its client before `finish_init`, another is elected
        and starts with no parameters. A lone trainer may skip this call.

        Returns:
            True for the elected trainer. False for all others, once it has called `finish_init`.

        Cancellation:
            Cancelling withdraws this trainer from the election.
        """
        self._check_open()
        async with self._initializing:
            self._was_interrupted = False
            return await self._elect()

    async def init_param(self, name: str, array: Any, optimizer: Optimizer) -> None:
        """Add a parameter. Call this between `begin_init` and `finish_init`.

        Args:
            name: The parameter's name, of up to 1,024 characters.
            array: Its first values, which fix its shape and dtype. The dtype is float32, float64,
                int32, uint32, int64 or uint64. Or a `Normal`, `Uniform` or `Zeros`, of which each
                server makes its own rows.
            optimizer: An `SGD`, `Adagrad`, `Adadelta` or `Adam`, with which gradients are applied.

        Raises:
            TypeError: `name` is not a str, or `optimizer` is not one of those.
            ValueError: There is a parameter of this name already.
            LimitError: The name is too long, or a server's share passes `max_message_bytes`.
            MismatchError: The dtype is not one of those.
            MemoryError: A server has no room for its share. Start again from `begin_init`.
            NotSupportedError: A server's release is too old to draw values.
            AlreadyInitializedError: A trainer has called `finish_init`.
            PeerFailedError: A server was lost. Start again from `begin_init`.
            StateError: Initializing was interrupted earlier. Start again from `begin_init`.

        Cancellation:
            Cancelling gives up the initialization, with all the parameters added so far. Start
            again from `begin_init`.
        """
        self._check_open()
        if not isinstance(name, str):
            raise TypeError(f"a parameter's name is a str, not a {type(name).__name__}")
        if len(name) > _LONGEST_NAME:
            raise LimitError(f"a parameter's name may have at most {_LONGEST_NAME} characters")
        if type(optimizer) not in KINDS.values():
            raise TypeError(f"the optimizer must be one of aiocomm's: {', '.join(KINDS)}")
        call_name, calls = _calls_that_add(self._servers, name, array, optimizer)
        async with self._initializing:
            added = await self._be_elected()
            if name in added:
                raise ValueError(f"there is a parameter named {name!r} already")
            with self._resigning_on_failure():
                await call_together(call_name, calls)
            added.add(name)

    async def finish_init(self) -> None:
        """Fix the set of parameters, and let training start.

        Servers that have a checkpoint directory save their first checkpoint before this returns.

        Raises:
            AlreadyInitializedError: A trainer has called `finish_init` before.
            CheckpointError: A server could not save. Nothing is lost, and this can be called again.
            PeerFailedError: A server was lost. Start again from `begin_init`.
            StateError: Initializing was interrupted earlier. Start again from `begin_init`.

        Cancellation:
            The initialization either succeeds or is given up as a whole. `begin_init` then tells
            which.
        """
        self._check_open()
        async with self._initializing:
            await self._be_elected()
            first, *others = self._servers
            with self._resigning_on_failure():
                await call_together("seal", [Call(server, ()) for server in others])
                await first.call_once("seal")
            self._added = None
            await self._learn_layouts()

    async def send_grad(self, name: str, grad: Any, rows: Any = None) -> None:
        """Take one step of a parameter's optimizer. The step has been applied when this returns.

        The gradient is checked in full before any of it is applied, so bad input changes no server.

        Args:
            name: The parameter's name.
            grad: The gradient, with the parameter's dtype and the shape of `parameter[rows]`. An
                integer parameter also takes floats. A sparse tensor updates only the rows that it
                has entries in, as if they had been passed as `rows`.
            rows: Indices along the first axis, in any shape and order. The gradients of repeated
                rows add up, and other rows keep their values and state. The default is all rows.

        Raises:
            KeyError: There is no parameter of this name.
            MismatchError: The gradient has the wrong shape or dtype.
            IndexError: A row is negative or out of range.
            TypeError: `grad` is None, or `rows` are not integers.
            ValueError: The gradient holds NaN or infinity.
            UninitializedError: No trainer has called `finish_init` yet.

        Cancellation:
            Each server applies either its whole share of the gradient or none of it.
        """
        layout = _find(await self._layouts_now(), name)
        await self._pusher.push(self._worker.uid, [(layout, *read_gradient(layout, grad, rows))])

    async def send_grads(self, grads: Mapping[str, Any]) -> None:
        """Take one step for each of several parameters, with one call to each server.

        One client's gradients go one after another, so this is faster than many `send_grad`.

        Args:
            grads: The gradients by the names of their parameters, each as for `send_grad`.

        Raises:
            KeyError: There is no parameter of one of the names.
            MismatchError: A gradient has the wrong shape or dtype.
            TypeError: A gradient is None.
            ValueError: A gradient holds NaN or infinity.
            UninitializedError: No trainer has called `finish_init` yet.

        Cancellation:
            Each server applies either its whole share of all the gradients or none of it.
        """
        layouts = await self._layouts_now()
        named = [(_find(layouts, name), grad) for name, grad in grads.items()]
        gradients = [(layout, *read_gradient(layout, grad, None)) for layout, grad in named]
        await self._pusher.push(self._worker.uid, gradients)

    @overload
    async def get_param(self, name: str, rows: Any = None, out: None = None) -> Array: ...
    @overload
    async def get_param(self, name: str, rows: Any, out: _Out) -> _Out: ...
    @overload
    async def get_param(self, name: str, rows: Any = None, *, out: _Out) -> _Out: ...
    async def get_param(self, name: str, rows: Any = None, out: Any = None) -> Any:
        """Read a parameter, or some of its rows. This waits until a trainer's `finish_init`.

        Servers do not wait for each other, so a read may find another trainer's update on one
        server and not yet on another.

        Args:
            name: The parameter's name.
            rows: Indices along the first axis, in any shape and order. The default is all rows.
            out: An array with the result's dtype and shape, which takes the values.

        Returns:
            `out`, or else a new NumPy array, with the values of `parameter[rows]`. With
            `tensors="torch"`, it is a tensor in place of an array.

        Raises:
            KeyError: There is no parameter of this name.
            IndexError: A row is negative or out of range.
            TypeError: `rows` are not integers, or `out` is not an array.
            MismatchError: `out` has the wrong shape or dtype.
            ValueError: `out` is read-only, or its elements share memory.
            MemoryError: A server has no room to copy so many rows.

        Cancellation:
            Nothing changes at the servers. `out` may be partly written.
        """
        layout = _find(await self._layouts_when_ready(), name)
        chosen = None if rows is None else layout.check_rows(rows)
        target = None if out is None else layout.check_out(out, chosen)
        result = await pull_one(self._servers, layout, chosen)
        if target is None:
            return self._as_wanted(result)
        await copy_rows(np.atleast_1d(target), 0, np.atleast_1d(result))
        check_unmoved(target)
        return out

    async def get_params(self, names: Iterable[str]) -> dict[str, Array]:
        """Read several whole parameters, with one call to each server.

        This waits until a trainer's `finish_init`.

        Args:
            names: The parameters' names.

        Returns:
            A new NumPy array for each name, or with `tensors="torch"`, a tensor.

        Raises:
            KeyError: There is no parameter of one of the names.
            TypeError: `names` is a single str.

        Cancellation:
            Cancelling changes nothing.
        """
        if isinstance(names, str):
            raise TypeError("get_params takes several names; use get_param for one")
        layouts = await self._layouts_when_ready()
        wanted = {name: (_find(layouts, name), None) for name in names}
        arrays = await pull(self._servers, list(wanted.values()))
        return dict(zip(wanted, map(self._as_wanted, arrays), strict=True))

    async def save(self) -> None:
        """Have every server write a checkpoint, and wait until all are on disk.

        This waits until a trainer's `finish_init`.

        Raises:
            StateError: A server has no checkpoint directory.
            CheckpointError: A server could not write. Its earlier checkpoints stay.

        Cancellation:
            The servers that the call had reached go on saving.
        """
        await self._layouts_when_ready()
        saves = [server.call("save") for server in self._servers]
        # One server's failure is no reason to cancel the others' saves.
        for outcome in await asyncio.gather(*saves, return_exceptions=True):
            if outcome is not None:
                raise outcome

    def _as_wanted(self, array: Array) -> Any:
        return as_tensor(array) if self._worker.get_option("tensors") == "torch" else array

    def _check_open(self) -> None:
        if not self._is_open:
            raise StateError("the client is not connected; use it inside its `async with`")

    async def _elect(self) -> bool:
        if self._layouts is not None or self._added is not None:
            return self._layouts is None
        with self._resigning_on_failure():
            while not await claim_all(self._servers):
                if await self._learn_layouts():
                    return False
        self._added = set()
        return True

    async def _be_elected(self) -> set[str]:
        if self._was_interrupted and not await self._learn_layouts():
            raise StateError("initializing was interrupted; start again from begin_init()")
        if not await self._elect():
            raise AlreadyInitializedError("finish_init has been called; parameters are fixed now")
        assert self._added is not None
        return self._added

    @contextlib.contextmanager
    def _resigning_on_failure(self) -> Iterator[None]:
        """On an error, drop the connections. That ends the claims, and lets another trainer in."""
        try:
            yield
        except CheckpointError:
            raise  # Nothing is lost, so finish_init can be tried again.
        except BaseException as error:
            self._was_interrupted, self._added = self._added is not None, None
            for server in self._servers:
                server.drop()
            if isinstance(error, PeerFailedError | MemoryError | NotSupportedError):
                error.add_note("Initializing was interrupted; start again from begin_init().")
            raise

    async def _join_all(self, job: str | None) -> list[Any]:
        calls = [Call.repeatable(server, "join", server.shard_id, job) for server in self._servers]
        return await call_together("join", calls)

    async def _learn_layouts(self) -> bool:
        """Ask the servers what they hold. Return False if the job is not committed yet."""
        first = self._servers[0]
        found = await first.call("join", first.shard_id, None)
        if found is None:
            return False
        for server in self._servers:
            server.job = found["job"]
        layouts: dict[str, Layout] = {}
        for position, held in enumerate(await self._join_all(found["job"])):
            for name, (dtype, shape, start, own_shape) in held["parts"].items():
                layout = layouts.setdefault(name, Layout(name, np.dtype(dtype), shape, []))
                layout.pieces.append(Piece(position, start, start + (own_shape or (1,))[0]))
                layout.pieces.sort(key=lambda piece: piece.start)
        self._layouts = layouts
        return True

    async def _layouts_now(self) -> dict[str, Layout]:
        self._check_open()
        if self._layouts is None:
            await self._learn_layouts()
        if self._layouts is None:
            raise UninitializedError("gradients can be sent only after a trainer's finish_init")
        return self._layouts

    async def _layouts_when_ready(self) -> dict[str, Layout]:
        self._check_open()
        while self._layouts is None:
            await self._servers[0].call("wait")
            await self._learn_layouts()
        return self._layouts


def _calls_that_add(
    servers: Sequence[Connection], name: str, first: Any, optimizer: Optimizer
) -> tuple[str, list[Call]]:
    settings = optimizer.describe()
    if isinstance(first, Distribution):
        layout = Layout.plan(name, placeholder(first.shape, first.dtype), len(servers))
        return "draw", [
            Call(servers[server], (name, start, stop, settings, first.describe()))
            for server, start, stop in layout.pieces
        ]
    values = to_array(first)
    layout = Layout.plan(name, values, len(servers))
    return "add", [
        Call(servers[server], (name, layout.shape, start, settings, share))
        for (server, start, _), share in layout.cut(values.astype(layout.dtype, copy=False))
    ]


def _find(layouts: Mapping[str, Layout], name: str) -> Layout:
    if name in layouts:
        return layouts[name]
    hint = "".join(
        f"; the nearest is {n!r}" for n in difflib.get_close_matches(str(name), layouts, 1)
    )
    raise KeyError(f"there is no parameter named {name!r}{hint}")
