"""Spreads the actors over network namespaces, if the soak has been asked to."""

import contextlib
import ctypes
import os

from tests.collectives.network import Network

_VARIABLE = "SOAK_HOSTS"
_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def three_hosts():
    with Network(3) as network:
        os.environ[_VARIABLE] = " ".join(prefix[-1] for prefix in network.prefixes)
        os.environ["AIOCOMM_INSECURE"] = "yes"
        move_in(0)
        yield


def are_used():
    return _VARIABLE in os.environ


def move_in(number):
    if are_used():
        with open(f"/run/netns/{os.environ[_VARIABLE].split()[number % 3]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def address_of(number):
    return f"10.77.0.{number % 3 + 1}" if are_used() else "127.0.0.1"
