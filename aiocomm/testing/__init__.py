"""Tools for testing programs that use aiocomm, and transports written for it."""

from aiocomm.testing.leaks import no_leaks
from aiocomm.testing.pairs import Pair, endpoint_pair
from aiocomm.testing.proxy import FaultProxy

__all__ = ["FaultProxy", "Pair", "endpoint_pair", "no_leaks"]
