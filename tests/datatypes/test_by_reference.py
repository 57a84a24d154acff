"""Shared arrays inside frames, tables, sparse matrices and registered classes."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import aiocomm
from aiocomm.testing import endpoint_pair

pytestmark = pytest.mark.asyncio(loop_factories=["uvloop"])


@aiocomm.register_type
@dataclasses.dataclass
class Parcel:
    label: str
    parts: dict


def mixed_frame(shared):
    columns = {"name": pd.array(list("abcd"), "string"), "x": shared, "private": np.arange(4)}
    return pd.DataFrame(columns, index=list("wxyz"), copy=False)


def table(shared):
    columns = {"name": list("abcd"), "x": shared, "gaps": [1, None, 3, 4]}
    return pa.table(columns, metadata={"kept": "yes"})


def sparse(shared):
    return scipy.sparse.csr_array((shared, np.arange(4), np.arange(5)), shape=(4, 4))


# How to wrap four shared numbers, and how to spell out the result.
HOLDERS = {
    "frame": (lambda x: pd.DataFrame(x.reshape(2, 2), copy=False), pd.DataFrame.to_dict),
    "mixed frame": (mixed_frame, lambda frame: (frame.to_dict(), list(frame.dtypes))),
    "series": (lambda x: pd.Series(x, copy=False), pd.Series.to_dict),
    "table": (table, lambda data: (data.to_pydict(), data.schema, data.schema.metadata)),
    "one column": (lambda x: pa.table({"x": pa.chunked_array([x[:1], x[1:]])}), pa.Table.to_pydict),
    "batch": (lambda x: table(x).to_batches()[0], pa.RecordBatch.to_pydict),
    "lone batch": (lambda x: pa.record_batch({"x": x}), pa.RecordBatch.to_pydict),
    "sparse": (sparse, lambda matrix: matrix.toarray().tolist()),
    "masked": (lambda x: np.ma.array(x, mask=[0, 1, 0, 0]), lambda array: array.tolist()),
    "class": (
        lambda x: Parcel("a", {"in": [table(x), {1}]}),
        lambda parcel: (parcel.label, parcel.parts["in"][0].to_pydict(), parcel.parts["in"][1]),
    ),
}


@pytest.mark.parametrize(("wrap", "spell"), HOLDERS.values(), ids=HOLDERS)
async def test_a_holder_shares_its_shared_arrays_where_it_can(pair, transport, wrap, spell):
    shared = aiocomm.zeros(4)
    shared += 1
    sent = wrap(shared)
    before = spell(sent)
    await pair.client.send([aiocomm.by_reference(sent)])
    [found] = await pair.server.recv()
    assert type(found) is type(sent) and spell(found) == before
    shared += 1
    assert spell(found) == (spell(sent) if transport == "shm" else before) and spell(sent) != before
    with pytest.raises(ValueError, match="private memory"):
        aiocomm.by_reference(wrap(np.ones(4)))


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
async def test_a_shared_tensor_arrives_as_any_other_tensor_does(transport, tensors):
    shared = torch.from_numpy(aiocomm.zeros(4, np.int16)).view(torch.bfloat16)
    async with endpoint_pair(transport, tensors=tensors) as (client, server):
        await client.send(aiocomm.by_reference(shared[::2]))
        found = await server.recv()
    shared += 1
    assert type(found) is (torch.Tensor if tensors == "torch" else np.ndarray)
    assert found.tolist() == [float(transport == "shm")] * 2
