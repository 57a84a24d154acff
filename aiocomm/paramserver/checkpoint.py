"""A shard as one safetensors file.

docs/internals/services.md has the format. Files of every released version must stay readable, so
any change to what is written, an optimizer's settings included, needs a new `VERSION`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from aiocomm._kernels.optimizer import PARAMETER_DTYPES
from aiocomm.checkpoints import tensor_file
from aiocomm.checkpoints.errors import DamagedError
from aiocomm.paramserver.optimizers import build_optimizer
from aiocomm.paramserver.shard import Array, Part, Shard, ShardId, step_dtype

FORMAT = tensor_file.Format("aiocomm.paramserver", 1)


def write(shard: Shard, path: Path) -> None:
    """Write `shard` to a new file, or raise `OSError`."""
    tensors = {"clients": np.array(list(shard.applied.items()), np.uint64).reshape(-1, 2)}
    parameters = []
    # Tensors are keyed by number, because a name may be any text, and safetensors reserves some.
    for number, (name, part) in enumerate(shard.parts.items()):
        for role, array in {"values": part.values, **part.state}.items():
            tensors[f"{number}.{role}"] = array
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
    tensor_file.write(path, FORMAT, manifest, tensors)


def read(path: Path) -> Shard:
    """Load a shard. It raises what `tensor_file.opening` does."""
    with tensor_file.opening(path, FORMAT) as file:
        return _build_shard(file.manifest, file.load())


def _build_shard(manifest: Mapping[str, Any], tensors: Mapping[str, Array]) -> Shard:
    parts = {}
    for number, entry in enumerate(manifest["parameters"]):
        optimizer, values = build_optimizer(entry["optimizer"]), tensors[f"{number}.values"]
        state = {role: tensors[f"{number}.{role}"] for role in optimizer.initial_state()}
        if values.dtype not in PARAMETER_DTYPES or any(
            (array.shape, array.dtype) != (values.shape, step_dtype(values.dtype))
            for array in state.values()
        ):
            raise DamagedError(f"the tensors of {entry['name']!r} do not fit together")
        parts[entry["name"]] = Part(
            tuple(entry["shape"]), entry["first_row"], optimizer, values, state, entry["steps"]
        )
    shard_id = ShardId(manifest["position"], manifest["servers"])
    applied = OrderedDict(tensors["clients"].tolist())
    return Shard(manifest["job"], shard_id, manifest["committed"], parts, applied)
