"""A shard as one safetensors file.

docs/internals/services.md has the format. Files of every released version must stay readable, so
any change to what is written, an optimizer's settings included, needs a new version.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from aiocomm._kernels.optimizer import PARAMETER_DTYPES
from aiocomm.arrays import placeholder
from aiocomm.checkpoints import tensor_file
from aiocomm.checkpoints.errors import DamagedError
from aiocomm.checkpoints.tensor_file import Tensor, TensorFile
from aiocomm.paramserver.applied import AppliedGradients
from aiocomm.paramserver.optimizers import build_optimizer
from aiocomm.paramserver.shard import Array, Part, Shard, ShardId, step_dtype
from aiocomm.paramserver.snapshot import Snapshot

FORMAT = tensor_file.Format("aiocomm.paramserver", 1)


def write(snapshot: Snapshot, path: Path) -> None:
    """Write `snapshot` to a new file, or raise `OSError`."""
    prefixes = key_prefixes(snapshot.shard)
    with creating(path, snapshot.shard, snapshot.applied) as file:
        for name, start, arrays in snapshot.pieces():
            for role, array in arrays.items():
                file.write(prefixes[name] + role, start, array)


def read(path: Path) -> Shard:
    """Load a shard. It raises what `tensor_file.opening` does."""
    with tensor_file.opening(path, FORMAT) as file:
        return _build_shard(file, file.load())


def read_outline(file: TensorFile) -> Shard:
    """Return the shard in `file`, with placeholders for the arrays of its parts."""
    arrays = {key: placeholder(shape, dtype) for key, (dtype, shape) in file.tensors.items()}
    arrays["clients"] = np.empty_like(arrays["clients"], order="C")
    file.read("clients", 0, arrays["clients"])
    return _build_shard(file, arrays)


def key_prefixes(shard: Shard) -> dict[str, str]:
    """Tensors are keyed by number, since a name may be any text, and safetensors reserves some."""
    return {name: f"{number}." for number, name in enumerate(shard.parts)}


@contextlib.contextmanager
def creating(path: Path, shard: Shard, applied: Sequence[tuple[int, int]]) -> Iterator[TensorFile]:
    """Make the file for `shard`, in which the block must write the arrays of its parts."""
    clients = np.array(applied, np.uint64).reshape(-1, 2)
    tensors = {"clients": Tensor(clients.dtype, clients.shape)}
    parameters = []
    for name, prefix in key_prefixes(shard).items():
        part = shard.parts[name]
        for role, array in part.arrays().items():
            tensors[prefix + role] = Tensor(array.dtype, array.shape)
        parameters.append(
            {
                "name": name,
                "shape": part.shape,
                "first_row": part.first_row,
                "steps": part.steps,
                "optimizer": part.optimizer.describe(),
            }
        )
    manifest = {
        "job": shard.job,
        "position": shard.id.position,
        "servers": shard.id.servers,
        "committed": shard.committed,
        "parameters": parameters,
    }
    with tensor_file.creating(path, FORMAT, manifest, tensors) as file:
        yield file
        file.write("clients", 0, clients)


def _build_shard(file: TensorFile, arrays: dict[str, Array]) -> Shard:
    manifest, parts = file.manifest, {}
    for number, entry in enumerate(manifest["parameters"]):
        optimizer, values = build_optimizer(entry["optimizer"]), arrays[f"{number}.values"]
        state = {role: arrays[f"{number}.{role}"] for role in optimizer.initial_state()}
        if values.dtype not in PARAMETER_DTYPES or any(
            (array.shape, array.dtype) != (values.shape, step_dtype(values.dtype))
            for array in state.values()
        ):
            raise DamagedError(f"the tensors of {entry['name']!r} do not fit together")
        parts[entry["name"]] = Part(
            tuple(entry["shape"]), entry["first_row"], optimizer, values, state, entry["steps"]
        )
    shard_id = ShardId(manifest["position"], manifest["servers"])
    clock = sum(part.steps for part in parts.values())
    applied = AppliedGradients(arrays["clients"].tolist(), clock)
    return Shard(manifest["job"], shard_id, manifest["committed"], parts, applied)
