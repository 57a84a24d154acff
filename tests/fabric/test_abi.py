"""aiocomm declares libfabric's interface itself, so that it builds without the headers."""

import ctypes
import re
from pathlib import Path

import aiocomm
from aiocomm.transports.fabric import abi

HEADERS = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma"]
HEADER = Path(aiocomm.__file__).parent / "_engine/fabric/abi.h"

# Each field that the engine uses, by libfabric's name for its structure.
ENGINE_FIELDS = {
    "fid": "ops",
    "fi_ops": "close bind control",
    "fid_fabric": "ops",
    "fi_ops_fabric": "trywait",
    "fid_av": "ops",
    "fi_ops_av": "insert",
    "fid_mr": "mem_desc key",
    "fid_domain": "mr",
    "fi_ops_mr": "reg",
    "fi_rma_iov": "addr len key",
    "fi_msg_rma": "msg_iov desc iov_count addr rma_iov rma_iov_count context data",
    "fid_ep": "msg rma",
    "fi_ops_msg": "recv send inject",
    "fi_ops_rma": "readmsg writemsg",
    "fi_cq_msg_entry": "op_context len",
    "fi_cq_err_entry": "op_context",
    "fid_cq": "ops",
    "fi_ops_cq": "read readerr",
}


def check(compile_c, tmp_path, claims):
    lines = [f"#include <rdma/{name}.h>" for name in HEADERS] + [f'#include "{HEADER}"']
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    (source := tmp_path / "claims.c").write_text("\n".join(lines))
    compile_c("-fsyntax-only", source)
    return len(claims)


def test_the_structures_for_setting_up_match_the_headers(compile_c, tmp_path):
    # EFA's options are missing from the oldest headers.
    names = [name for name in vars(abi) if name.startswith("FI_") and "_EFA_" not in name]
    claims = [f"{name} == {getattr(abi, name)}ULL" for name in names]
    for name, structure in abi.STRUCTURES.items():
        for field, kind in structure._fields_:
            claims.append(f"offsetof(struct {name}, {field}) == {getattr(structure, field).offset}")
            claims.append(f"sizeof(((struct {name} *)0)->{field}) == {ctypes.sizeof(kind)}")
    # These are allocated here, so they must be whole.
    for name in "fi_av_attr", "fi_cq_attr", "fi_eq_attr":
        claims.append(f"sizeof(struct {name}) == {ctypes.sizeof(abi.STRUCTURES[name])}")
    assert check(compile_c, tmp_path, claims) > 100


def test_the_structures_of_the_engine_match_the_headers(compile_c, tmp_path):
    claims = [f"O{name} == {name}" for name in set(re.findall(r"\bO(FI_\w+)", HEADER.read_text()))]
    for name, fields in ENGINE_FIELDS.items():
        ours = f"struct o{name}" if "_ops" in name else f"ofi_{name.removeprefix('fi_')}"
        claims += [f"offsetof({ours}, {x}) == offsetof(struct {name}, {x})" for x in fields.split()]
    claims.append("sizeof(ofi_context2) == sizeof(struct fi_context2)")
    claims.append("sizeof(ofi_cq_msg_entry) == sizeof(struct fi_cq_msg_entry)")
    claims.append("sizeof(ofi_cq_err_entry) >= sizeof(struct fi_cq_err_entry)")
    assert check(compile_c, tmp_path, claims) > 40
