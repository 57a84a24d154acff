"""Opening a provider's endpoint, and working out how to use it."""

from __future__ import annotations

import contextlib
import ctypes
import resource
from collections.abc import Callable
from ctypes import byref, c_bool, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiocomm._system.linux.signal_handlers import handlers_kept
from aiocomm.transports.contract import UnavailableError
from aiocomm.transports.fabric import abi, library
from aiocomm.transports.fabric.providers import HARDWARE

MAX_ADDRESS_BYTES = 256
SMALLEST_PACKET = 256

_KIB, _MIB = 1 << 10, 1 << 20
_EFA_FEATURES = {
    "use_device_rdma": abi.FI_OPT_EFA_USE_DEVICE_RDMA,
    "sendrecv_in_order_128": abi.FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES,
    "write_in_order_128": abi.FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES,
}
_EFA_REPORTS = {
    "emulated_read": abi.FI_OPT_EFA_EMULATED_READ,
    "emulated_write": abi.FI_OPT_EFA_EMULATED_WRITE,
}


class Objects(NamedTuple):
    """The addresses of libfabric's objects."""

    fabric: int
    domain: int
    addresses: int
    queue: int
    endpoint: int
    events: int
    """It is 0 if there is no event queue."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the provider asks for, and the sizes that suit it."""

    mr_mode: int
    key_mask: int
    inject_size: int
    packet_size: int
    receives: int
    is_hardware: bool
    writes_need_delivery: bool
    repeats_errors: bool
    is_tcp: bool
    least_pickup: int
    least_access: int
    longest_transfer: int


@dataclass(frozen=True, kw_only=True)
class Opened:
    objects: Objects
    terms: Terms
    address: bytes
    address_is_text: bool
    wait_descriptor: int | None
    device: str
    device_version: int
    emulated: frozenset[str]
    """Which of the reports `emulated_read` and `emulated_write` are true."""


def open_endpoint(provider: str, source: str | None, features: set[str]) -> Opened:
    """Open an endpoint that has `features`, or raise `UnavailableError`. The caller closes it."""
    # The shm provider would take over Ctrl-C, to remove its file.
    with (
        handlers_kept(),
        library.fitting(provider, source) as infos,
        contextlib.ExitStack() as undo,
    ):
        if not infos:
            raise UnavailableError(f"{provider} has no endpoint for the address {source}")
        info = infos[0]
        terms = _terms(provider, info, features)

        def make(what: str, function: Callable[..., int], *arguments: Any) -> int:
            made = c_void_p()
            library.check(function(*arguments, byref(made), None), f"opening {provider}'s {what}")
            assert made.value
            undo.callback(_fid(made.value).close, made.value)
            return made.value

        fabric = make("fabric", library.load().fi_fabric, info.fabric_attr)
        of_fabric, events = abi.Fabric.from_address(fabric).ops[0], 0
        if provider == "efa":  # With nowhere to report a peer's failure, it aborts the process.
            events = make("event queue", of_fabric.eq_open, fabric, byref(abi.EventAttributes()))
        domain = make("domain", of_fabric.domain, fabric, byref(info))
        makers = abi.Domain.from_address(domain).ops[0]
        table = abi.AddressVectorAttributes(type=abi.FI_AV_TABLE)
        addresses = make("address vector", makers.av_open, domain, byref(table))

        def make_queue(wait: int) -> int:
            size = info.tx_attr[0].size + terms.receives
            attributes = abi.QueueAttributes(size=size, format=abi.FI_CQ_FORMAT_MSG, wait_obj=wait)
            return make("completion queue", makers.cq_open, domain, byref(attributes))

        try:
            queue = make_queue(abi.FI_WAIT_FD)
        except UnavailableError:
            queue = make_queue(abi.FI_WAIT_NONE)
        endpoint = make("endpoint", makers.endpoint, domain, byref(info))
        lacking = [each for each in sorted(features) if not _turn_on(provider, endpoint, each)]
        for other, flags in (addresses, 0), (queue, abi.FI_TRANSMIT | abi.FI_RECV), (events, 0):
            if other:
                library.check(_fid(endpoint).bind(endpoint, other, flags), f"binding {provider}")
        library.check(_fid(endpoint).control(endpoint, abi.FI_ENABLE, None), f"enabling {provider}")
        if lacking:  # Only now, since some providers cannot close an endpoint that is half set up.
            raise UnavailableError(f"{provider} lacks {', '.join(lacking)} on this machine")
        descriptor = c_int(-1)
        can_wait = _fid(queue).control(queue, abi.FI_GETWAIT, byref(descriptor)) == 0
        opened = Opened(
            objects=Objects(fabric, domain, addresses, queue, endpoint, events),
            terms=terms,
            address=_address_of(endpoint),
            address_is_text=info.addr_format == abi.FI_ADDR_STR,
            wait_descriptor=descriptor.value if can_wait and descriptor.value >= 0 else None,
            device=info.domain_attr[0].name.decode(),
            device_version=_device_version(info),
            emulated=_emulated(provider, endpoint),
        )
        undo.pop_all()
    return opened


def pad_address(opened: Opened, address: bytes) -> bytes:
    """A provider reads as many bytes as its own addresses have, or up to the end of the text."""
    if len(address) >= MAX_ADDRESS_BYTES or not (
        opened.address_is_text or len(address) == len(opened.address)
    ):
        raise UnavailableError("the peer's address is of another kind")
    return address.ljust(MAX_ADDRESS_BYTES, b"\0")


def _terms(provider: str, info: Any, features: set[str]) -> Terms:
    is_hardware, is_shm = provider in HARDWARE, provider == "shm"
    largest, inject_size = info.ep_attr[0].max_msg_size, info.tx_attr[0].inject_size
    # Providers send this much without asking the peer. On shm, a send that is not injected waits
    # for the peer, and holds up the completions of all later ones.
    packet_size = min(inject_size if is_shm else 16 * _KIB, largest)
    if packet_size < SMALLEST_PACKET:
        raise UnavailableError(f"{provider}'s messages are too small, at {packet_size} bytes")
    longest = min(largest, (32 if is_hardware else 4) * _MIB)
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if is_hardware and lockable != resource.RLIM_INFINITY:
        longest = min(longest, max(lockable // 8, 1))
    least_pickup = (256 if is_hardware else 64 if is_shm else 80) * _KIB
    if "sendrecv_in_order_128" in features:  # It covers sends, and says nothing of reads.
        least_pickup = longest + 1
    return Terms(
        mr_mode=info.domain_attr[0].mr_mode,
        key_mask=(1 << min(8 * (info.domain_attr[0].mr_key_size or 8), 63)) - 1,
        inject_size=inject_size,
        packet_size=packet_size,
        receives=min(_MIB // packet_size, info.rx_attr[0].size, 256),
        is_hardware=is_hardware,
        # A write of shm's has landed when the call returns, unless delivery is asked for.
        writes_need_delivery=not is_shm,
        repeats_errors=provider == "efa",  # It reports each of an operation's wire packets.
        is_tcp=provider.partition(";")[0] == "tcp",
        least_pickup=least_pickup,
        # Some versions of shm report a short write as complete when it is only queued.
        least_access=inject_size + 1 if is_shm else 1,
        longest_transfer=longest,
    )


def _fid(address: int) -> Any:
    return abi.Fid.from_address(address).ops[0]


def _turn_on(provider: str, endpoint: int, feature: str) -> bool:
    if provider != "efa" or feature not in _EFA_FEATURES:
        return feature == "use_device_rdma" and provider in HARDWARE
    setopt = abi.Endpoint.from_address(endpoint).ops[0].setopt
    return not setopt(endpoint, abi.FI_OPT_ENDPOINT, _EFA_FEATURES[feature], byref(c_bool(True)), 1)


def _emulated(provider: str, endpoint: int) -> frozenset[str]:
    def is_emulated(option: int) -> bool:
        answer, getopt = c_bool(), abi.Endpoint.from_address(endpoint).ops[0].getopt
        error = getopt(endpoint, abi.FI_OPT_ENDPOINT, option, byref(answer), byref(c_size_t(1)))
        return bool(error) or answer.value

    reports = _EFA_REPORTS if provider == "efa" else {}
    return frozenset(name for name, option in reports.items() if is_emulated(option))


def _address_of(endpoint: int) -> bytes:
    address, size = ctypes.create_string_buffer(MAX_ADDRESS_BYTES), c_size_t(MAX_ADDRESS_BYTES)
    getname = abi.Endpoint.from_address(endpoint).cm[0].getname
    library.check(getname(endpoint, address, byref(size)), "reading the endpoint's address")
    return address.raw[: size.value]


def _device_version(info: Any) -> int:
    with contextlib.suppress(ValueError):  # A null pointer, or text that is no number.
        return int(info.nic[0].device_attr[0].device_version or b"", 0)
    return 0
