"""Tools for testing programs that use aiocomm, and transports written for it."""

from aiocomm.testing.conformance import CONFORMANCE_CHECKS
from aiocomm.testing.leaks import no_leaks
from aiocomm.testing.pairs import Pair, endpoint_pair
from aiocomm.testing.proxy import FaultProxy
from aiocomm.testing.scripted import ScriptedLink, ScriptedTransport

__all__ = [
    "CONFORMANCE_CHECKS",
    "FaultProxy",
    "Pair",
    "ScriptedLink",
    "ScriptedTransport",
    "endpoint_pair",
    "no_leaks",
]
