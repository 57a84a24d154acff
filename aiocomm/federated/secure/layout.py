"""What the server is told of a secure call: its structure, dtypes and shapes, and no value."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiocomm._fast import ExchangePlan, Operand, recycled_array
from aiocomm._kernels.reduce import REDUCTION_TYPES, find_reduction
from aiocomm.arrays import placeholder
from aiocomm.federated import models, wire
from aiocomm.federated.aggregation import Payload
from aiocomm.federated.secure import numbers
from aiocomm.federated.secure.numbers import Array

OPS = ("sum", "avg", "average")

_NO_LIMIT = 1 << 62


def outline_of(model: Any) -> tuple[Any, list[tuple[str, Array]]]:
    """Return the model with a tuple in place of each array, and the arrays with descriptions.

    The tuple holds the array's position in that list, its dtype, whether its bytes are swapped,
    and its shape. `model` is what `models.as_arrays` gives, so it has no other tuples.
    """
    # With a view for each, an array that the model holds twice has two identities.
    model = _map_leaves(model, np.ndarray.view)
    arrays = [(words, array) for words, array in models.leaves(model) if array is not None]
    positions = {id(array): position for position, (_, array) in enumerate(arrays)}

    def describe(array: Array) -> tuple[int, str, bool, list[int]]:
        name = REDUCTION_TYPES[find_reduction(array.dtype, "sum").type_code]
        return positions[id(array)], name, not array.dtype.isnative, list(array.shape)

    return _map_leaves(model, describe), arrays


class Layout:
    """The server's reading of an outline. It raises if the outline is malformed.

    Attributes:
        signature: That of the same call in the clear.
        nbytes: The size of the arrays.
    """

    def __init__(self, op: str, payload: Payload, outline: Any) -> None:
        self.op, self.payload = op, payload
        self._outline = outline
        hollows: dict[int, Array] = {}

        def build_hollow(leaf: tuple[int, str, bool, list[int]]) -> Array:
            position, name, is_swapped, shape = leaf
            dtype = wire.dtype_named(name)
            if position in hollows:
                raise ValueError("two arrays have one position")
            hollows[position] = placeholder(shape, dtype.newbyteorder() if is_swapped else dtype)
            return hollows[position]

        found = list(models.leaves(_map_leaves(outline, build_hollow)))
        self._hollows = [hollows[position] for position in range(len(hollows))]
        self.nbytes = sum(hollow.nbytes for hollow in self._hollows)
        if op == "average":
            self.signature = ("average", *(description for description, _ in found))
            positions = {id(hollow): position for position, hollow in hollows.items()}
            order = [positions[id(hollow)] for _, hollow in found if hollow is not None]
            if order != sorted(order):  # Some keys change on their way, and then sort otherwise.
                self.signature += (f"its arrays in the order {order}",)
        else:
            _, name, _, shape = outline
            find_reduction(wire.dtype_named(name), op)
            self.signature = ("allreduce", f"{name}[{math.prod(shape)}]", f"op={op}")

    @classmethod
    def from_payload(cls, op: str, payload: Payload) -> Layout:
        [target], outline = wire.destination_for_one([payload.envelope], payload.contents.nbytes)
        target.copy_from(payload.contents)
        return cls(op, payload, outline())

    def count_words(self, is_all_wide: bool) -> list[int]:
        """Return the size of the vector's wide section, and that of its narrow one."""
        wide, narrow = 2 * numbers.HEADER_NUMBERS, 0
        for hollow in self._hollows:
            real = hollow.real.dtype if hollow.dtype.kind == "c" else hollow.dtype
            if numbers.is_wide_in(real, is_all_wide):
                wide += 2 * hollow.nbytes // real.itemsize
            else:
                narrow += hollow.nbytes // real.itemsize
        return [wide, narrow]

    def allocate(self) -> list[Array]:
        return [recycled_array(each.shape, each.dtype.newbyteorder("=")) for each in self._hollows]

    def payload_of(self, arrays: list[Array]) -> Payload:
        """Lay out the result as that of the same call in the clear."""
        if self.op != "average":
            return Payload(wire.pack(arrays[0].shape), Operand(arrays[0].reshape(-1)))
        model = _map_leaves(
            self._outline,
            lambda leaf: arrays[leaf[0]].astype(self._hollows[leaf[0]].dtype, copy=False),
        )
        [own] = ExchangePlan("allgather", 0, 1, _NO_LIMIT, model, 0, None).payloads
        assert own is not None
        flat = Operand(recycled_array((own.contents.nbytes,), np.dtype(np.uint8)))
        flat.copy_from(own.contents)  # It is sent many times, and each time would gather it.
        return Payload(own.envelope, flat)


def _map_leaves(model: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(model, dict):
        return {key: _map_leaves(item, function) for key, item in model.items()}
    if isinstance(model, list):
        return [_map_leaves(item, function) for item in model]
    return function(model)
