"""Loading libfabric, and asking it which providers fit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from aiocomm._system.linux import machine
from aiocomm._system.linux.signal_handlers import handlers_kept
from aiocomm.transports.contract import UnavailableError
from aiocomm.transports.fabric import abi

_OLDEST = 1 << 16 | 17
_INTERFACE = 1 << 16 | 18  # From this version on, EFA uses its device's RDMA by default.

_MODES = abi.FI_CONTEXT | abi.FI_CONTEXT2
_REGISTRATION_MODES = (
    abi.FI_MR_LOCAL
    | abi.FI_MR_VIRT_ADDR
    | abi.FI_MR_ALLOCATED
    | abi.FI_MR_PROV_KEY
    | abi.FI_MR_ENDPOINT
)


@functools.cache
def load() -> ctypes.PyDLL:
    """Load and initialise libfabric, or raise `UnavailableError`."""
    # Some of the libraries that it loads take over Ctrl-C and SIGTERM.
    with handlers_kept(), _defaults_in_environment():
        try:
            library = ctypes.PyDLL("libfabric.so.1")
        except OSError as error:
            raise UnavailableError(
                f"libfabric cannot be loaded ({error}); install it, or add its folder to "
                "LD_LIBRARY_PATH"
            ) from None
        if library.fi_version() < _OLDEST:
            found, needed = _dotted(library.fi_version()), _dotted(_OLDEST)
            raise UnavailableError(f"libfabric {found} is too old; {needed} is needed")
        library.fi_getinfo.argtypes = c_uint32, c_char_p, c_char_p, c_uint64, c_void_p, c_void_p
        library.fi_dupinfo.argtypes = library.fi_freeinfo.argtypes = [c_void_p]
        library.fi_dupinfo.restype = c_void_p
        library.fi_strerror.argtypes, library.fi_strerror.restype = [c_int], c_char_p
        # Providers read their settings at the first question.
        first = c_void_p()
        library.fi_getinfo(_OLDEST, None, None, 0, None, byref(first))
        library.fi_freeinfo(first)
    return library


@contextlib.contextmanager
def _defaults_in_environment() -> Iterator[None]:
    # A provider's cache keeps a closed registration's key working, and learns that memory has been
    # freed only by hooking the allocator.
    defaults = {"FI_MR_CACHE_MAX_COUNT": "0"}
    if not machine.copies_pinned_pages_at_fork():
        defaults |= dict.fromkeys(("RDMAV_FORK_SAFE", "FI_EFA_FORK_SAFE", "CXI_FORK_SAFE"), "1")
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def version() -> str:
    return _dotted(load().fi_version())


def _dotted(number: int) -> str:
    return f"{number >> 16}.{number & 0xFFFF}"


def check(result: int, what: str) -> None:
    if result < 0:
        raise UnavailableError(f"{what} failed: {load().fi_strerror(-result).decode()}")


@contextlib.contextmanager
def everything() -> Iterator[list[Any]]:
    """Give each `fi_info` that libfabric has, whether or not it fits."""
    with _ask(None, None) as found:
        yield found


@contextlib.contextmanager
def fitting(provider: str, source: str | None = None) -> Iterator[list[Any]]:
    """Give each `fi_info` of `provider` that has all that a link needs, the best first."""
    address = load().fi_dupinfo(None)
    hints = abi.Info.from_address(address)
    hints.caps = abi.FI_MSG | abi.FI_RMA
    hints.mode = _MODES
    hints.ep_attr[0].type = abi.FI_EP_RDM
    hints.tx_attr[0].msg_order = hints.rx_attr[0].msg_order = abi.FI_ORDER_SAS
    hints.domain_attr[0].threading = abi.FI_THREAD_DOMAIN
    hints.domain_attr[0].resource_mgmt = abi.FI_RM_ENABLED
    hints.domain_attr[0].mr_mode = _REGISTRATION_MODES
    hints.fabric_attr[0].prov_name = name = provider.encode()  # `name` keeps it alive.
    try:
        with _ask(source, address) as found:
            yield found
    finally:
        hints.fabric_attr[0].prov_name = None  # libfabric would free it.
        load().fi_freeinfo(address)
        del name


@contextlib.contextmanager
def _ask(source: str | None, hints: int | None) -> Iterator[list[Any]]:
    library, first, found = load(), c_void_p(), []
    node, flags = (None, 0) if source is None else (source.encode(), abi.FI_SOURCE)
    library.fi_getinfo(
        min(library.fi_version(), _INTERFACE), node, None, flags, hints, byref(first)
    )
    address = first.value
    while address:
        found.append(abi.Info.from_address(address))
        address = found[-1].next
    try:
        yield found
    finally:
        library.fi_freeinfo(first)
