"""What ranks must agree on in a collective, and the error that describes a disagreement."""

from __future__ import annotations

import struct
from typing import NamedTuple

from aiocomm._fast import COLLECTIVES, Arithmetic
from aiocomm._kernels.reduce import REDUCTION_OPS, REDUCTION_TYPES
from aiocomm.errors import MismatchError

# This is the layout of the engine's `Signature`.
_LAYOUT = struct.Struct("<BBBBIQQ")
SIGNATURE_BYTES = _LAYOUT.size
_KINDS = {name: code for code, name in enumerate(COLLECTIVES)}
_REDUCTIONS = ("allreduce", "reduce", "reduce_scatter", "scan")
_REPRODUCIBLE, _ON_DEVICE = 1, 2
_ROOTED = ("reduce", "reduce of a mapping", "broadcast", "gather", "scatter")


class RankSignature(NamedTuple):
    rank: int
    signature: bytes


def sign(
    name: str,
    reproducible: bool,
    root: int = 0,
    of: Arithmetic | None = None,
    on_device: bool = False,
) -> bytes:
    """Make the signature of a call to the collective `name`. A reduction also passes `of`."""
    flags = reproducible * _REPRODUCIBLE | on_device * _ON_DEVICE
    if of is None:
        return _LAYOUT.pack(_KINDS[name], 0, 0, flags, root, 0, 0)
    op, dtype = of.reduction.op_code, of.reduction.type_code
    rows = len(of.array) if name == "reduce_scatter" else 0
    return _LAYOUT.pack(_KINDS[name], op, dtype, flags, root, of.array.size, rows)


def mismatch(number: int, first: RankSignature, second: RankSignature) -> MismatchError:
    """Make the error that names the first aspect in which two signatures differ."""
    ours, theirs = _describe(first.signature), _describe(second.signature)
    aspect = next((key for key in ours if ours[key] != theirs.get(key)), "call")
    name = "collective" if aspect == "call" else _name(COLLECTIVES, first.signature[0])
    return MismatchError(
        f"{name} #{number} differs between ranks: rank {first.rank} {ours[aspect]}, "
        f"rank {second.rank} {theirs.get(aspect)}. Every rank must call the same collectives in "
        "the same order, with the same dtype, size, op and root."
    )


def _describe(signature: bytes) -> dict[str, str]:
    kind, op, dtype, flags, root, count, rows = _LAYOUT.unpack(signature)
    name = _name(COLLECTIVES, kind)
    aspects = {"call": f"called {name}"}
    if name in _REDUCTIONS:
        aspects["data"] = f"passed {_name(REDUCTION_TYPES, dtype)}[{count}]"
        aspects["rows"] = f"passed {rows} rows"
        aspects["op"] = f"passed op={_name(REDUCTION_OPS, op)!r}"
    if name in _ROOTED:
        aspects["root"] = f"passed root={root}"
    if name == "grow":
        aspects["count"] = f"passed count={root or None}"
    aspects["option"] = f"has reproducible={bool(flags & _REPRODUCIBLE)}"
    argument = "x" if name in _REDUCTIONS else "out"
    aspects["memory"] = f"passed a device array as {argument}"
    if not flags & _ON_DEVICE:
        aspects["memory"] = f'passed no device array as {argument}, or has device_p2p="disabled"'
    return aspects


def _name(names: tuple[str, ...], code: int) -> str:
    return names[code] if code < len(names) else f"unknown {code}"
