"""The part of libfabric's binary interface that setting up an endpoint needs.

Later versions only append fields, so each structure ends at the last one that is used here. The
names are those of libfabric's headers, with which a test compares all of this.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

FI_MSG = 1 << 1
FI_RMA = 1 << 2
FI_RECV = 1 << 10
FI_TRANSMIT = 1 << 11
FI_CONTEXT2 = 1 << 52
FI_SOURCE = 1 << 57
FI_CONTEXT = 1 << 59
FI_ORDER_SAS = 1 << 8

FI_MR_LOCAL = 1 << 2
FI_MR_VIRT_ADDR = 1 << 4
FI_MR_ALLOCATED = 1 << 5
FI_MR_PROV_KEY = 1 << 6
FI_MR_ENDPOINT = 1 << 9

FI_EP_RDM = 3
FI_THREAD_DOMAIN = 3
FI_RM_ENABLED = 2
FI_AV_TABLE = 2
FI_CQ_FORMAT_MSG = 2
FI_WAIT_NONE = 0
FI_WAIT_FD = 3
FI_GETWAIT = 5
FI_ENABLE = 6
FI_OPT_ENDPOINT = 0
FI_ADDR_STR = 9

FI_OPT_EFA_EMULATED_READ = -(0xEFA << 16) + 1
FI_OPT_EFA_EMULATED_WRITE = FI_OPT_EFA_EMULATED_READ + 1
FI_OPT_EFA_USE_DEVICE_RDMA = FI_OPT_EFA_EMULATED_READ + 3
FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES = FI_OPT_EFA_EMULATED_READ + 4
FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES = FI_OPT_EFA_EMULATED_READ + 5

STRUCTURES: dict[str, Any] = {}


def _structure(name: str, /, **fields: Any) -> Any:
    STRUCTURES[name] = type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})
    return STRUCTURES[name]


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


def _table(name: str, /, **functions: Any) -> Any:
    return POINTER(_structure(name, size=c_size_t, **functions))


def _function(*arguments: Any) -> Any:
    # It keeps the GIL, which is what serialises the calls to a provider.
    return ctypes.PYFUNCTYPE(c_int, *arguments)


_OPEN = _function(c_void_p, c_void_p, c_void_p, c_void_p)

Fid = _structure(
    "fid",
    fclass=c_size_t,
    context=c_void_p,
    ops=_table(
        "fi_ops",
        close=_function(c_void_p),
        bind=_function(c_void_p, c_void_p, c_uint64),
        control=_function(c_void_p, c_int, c_void_p),
    ),
)
Fabric = _structure(
    "fid_fabric",
    fid=Fid,
    ops=_table("fi_ops_fabric", domain=_OPEN, passive_ep=c_void_p, eq_open=_OPEN),
)
Domain = _structure(
    "fid_domain", fid=Fid, ops=_table("fi_ops_domain", **_all(_OPEN, "av_open cq_open endpoint"))
)
Endpoint = _structure(
    "fid_ep",
    fid=Fid,
    ops=_table(
        "fi_ops_ep",
        cancel=c_void_p,
        getopt=_function(c_void_p, c_int, c_int, c_void_p, c_void_p),
        setopt=_function(c_void_p, c_int, c_int, c_void_p, c_size_t),
    ),
    cm=_table("fi_ops_cm", setname=c_void_p, getname=_function(c_void_p, c_void_p, c_void_p)),
)

AddressVectorAttributes = _structure(
    "fi_av_attr",
    **_all(c_int, "type rx_ctx_bits"),
    **_all(c_size_t, "count ep_per_node"),
    **_all(c_void_p, "name map_addr"),
    flags=c_uint64,
)
EventAttributes = _structure(
    "fi_eq_attr",
    size=c_size_t,
    flags=c_uint64,
    **_all(c_int, "wait_obj signaling_vector"),
    wait_set=c_void_p,
)
QueueAttributes = _structure(
    "fi_cq_attr",
    size=c_size_t,
    flags=c_uint64,
    **_all(c_int, "format wait_obj signaling_vector wait_cond"),
    wait_set=c_void_p,
)

_DIRECTION = _all(c_uint64, "caps mode op_flags msg_order comp_order")
_TRANSMIT = _structure("fi_tx_attr", **_DIRECTION, **_all(c_size_t, "inject_size size"))
_RECEIVE = _structure("fi_rx_attr", **_DIRECTION, **_all(c_size_t, "total_buffered_recv size"))
_ENDPOINT = _structure(
    "fi_ep_attr", type=c_int, **_all(c_uint32, "protocol protocol_version"), max_msg_size=c_size_t
)
_DOMAIN = _structure(
    "fi_domain_attr",
    domain=c_void_p,
    name=c_char_p,
    **_all(c_int, "threading control_progress data_progress resource_mgmt av_type mr_mode"),
    mr_key_size=c_size_t,
)
_FABRIC = _structure("fi_fabric_attr", fabric=c_void_p, **_all(c_char_p, "name prov_name"))
_DEVICE = _structure("fi_device_attr", **_all(c_char_p, "name device_id device_version"))
Info = _structure(
    "fi_info",
    next=c_void_p,
    **_all(c_uint64, "caps mode"),
    addr_format=c_uint32,
    **_all(c_size_t, "src_addrlen dest_addrlen"),
    **_all(c_void_p, "src_addr dest_addr handle"),
    tx_attr=POINTER(_TRANSMIT),
    rx_attr=POINTER(_RECEIVE),
    ep_attr=POINTER(_ENDPOINT),
    domain_attr=POINTER(_DOMAIN),
    fabric_attr=POINTER(_FABRIC),
    nic=POINTER(_structure("fid_nic", fid=Fid, device_attr=POINTER(_DEVICE))),
)
