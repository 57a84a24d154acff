"""Summing sparse tensors, such as an embedding's gradient, by gathering all their entries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from aiocomm._fast import from_tensor
from aiocomm.arrays import as_tensor
from aiocomm.errors import MismatchError


def entries_of(tensor: Any) -> list[Any]:
    """What a rank sends to the others."""
    own = tensor.detach().coalesce()
    outline = f"{own.dtype}{list(own.shape)} with {own.sparse_dim()} sparse dimensions"
    return [outline, from_tensor(own.indices()), from_tensor(own.values().contiguous())]


def add_up(gathered: Sequence[list[Any]], tensor: Any, is_inference: bool) -> None:
    """Store the sum in `tensor`. This may run on another thread, which has modes of its own."""
    outlines, indices, values = zip(*gathered, strict=True)
    for rank, outline in enumerate(outlines):
        if outline != outlines[0]:
            raise MismatchError(
                f"a sparse allreduce differs between ranks: rank 0 passed {outlines[0]}, and rank "
                f"{rank} passed {outline}"
            )
    with torch.inference_mode(is_inference), torch.no_grad():
        total = torch.sparse_coo_tensor(
            torch.from_numpy(np.concatenate(indices, 1)),
            as_tensor(np.concatenate(values)),
            tensor.shape,
            check_invariants=True,
        )
        tensor.copy_(total.coalesce())
