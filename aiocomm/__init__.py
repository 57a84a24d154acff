"""Awaitable messages and collectives for asyncio, at MPI's speed."""

from aiocomm._fast import Request, Stream, Subscription, Topic
from aiocomm.address import Address
from aiocomm.collectives.communicator import Communicator
from aiocomm.collectives.rendezvous.hosting import unique_id
from aiocomm.collectives.startup import init, join
from aiocomm.core.caller import caller
from aiocomm.core.regions import Region
from aiocomm.core.shared_arrays import by_reference, empty, zeros
from aiocomm.core.worker import Endpoint, Worker
from aiocomm.datatypes.registration import register_type
from aiocomm.errors import (
    AbortedError,
    AccessError,
    AiocommError,
    AuthenticationError,
    ConfigError,
    DiscardedError,
    EndpointClosedError,
    LimitError,
    MismatchError,
    NotSupportedError,
    PeerFailedError,
    ProtocolError,
    RemoteError,
    StateError,
    TruncatedError,
    WouldBlockError,
)
from aiocomm.launch.spawning import spawn
from aiocomm.messages import ANY, Message, Status
from aiocomm.pools.client import Client
from aiocomm.pools.executor import Executor
from aiocomm.pools.joblib_hook import register_with_joblib as _register_with_joblib
from aiocomm.pools.pool import Pool
from aiocomm.tls import TLS

__version__ = "0.1.0"

__all__ = [
    "ANY",
    "TLS",
    "AbortedError",
    "AccessError",
    "Address",
    "AiocommError",
    "AuthenticationError",
    "Client",
    "Communicator",
    "ConfigError",
    "DiscardedError",
    "Endpoint",
    "EndpointClosedError",
    "Executor",
    "LimitError",
    "Message",
    "MismatchError",
    "NotSupportedError",
    "PeerFailedError",
    "Pool",
    "ProtocolError",
    "Region",
    "RemoteError",
    "Request",
    "StateError",
    "Status",
    "Stream",
    "Subscription",
    "Topic",
    "TruncatedError",
    "Worker",
    "WouldBlockError",
    "by_reference",
    "caller",
    "empty",
    "init",
    "join",
    "register_type",
    "spawn",
    "unique_id",
    "zeros",
]

_register_with_joblib()
