"""Reads parameters from the servers, and joins the servers' shares into whole arrays."""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from aiocomm._fast import recycled_array
from aiocomm.paramserver.connection import Call, Connection, call_together
from aiocomm.paramserver.layout import Layout, Read
from aiocomm.paramserver.serial import MAX_BYTES_ON_LOOP
from aiocomm.paramserver.shard import Array, Rows, Selection

# A read of more than this asks for each row once, so that a server never copies more than it holds.
_MOST_BYTES_WITH_REPEATS = 16 << 20


async def pull_one(servers: Sequence[Connection], layout: Layout, rows: Rows | None) -> Array:
    shape = layout.shape_of(rows)
    if rows is not None and math.prod(shape) * layout.dtype.itemsize > _MOST_BYTES_WITH_REPEATS:
        distinct, places = await asyncio.to_thread(np.unique, rows, return_inverse=True)
        if len(distinct) < rows.size:
            [values] = await pull(servers, [(layout, distinct)])
            return await asyncio.to_thread(values.take, places.reshape(rows.shape), 0)
    [values] = await pull(servers, [(layout, rows)])
    return values


async def pull(
    servers: Sequence[Connection], wanted: Sequence[tuple[Layout, Rows | None]]
) -> list[Array]:
    """Read the wanted rows of each parameter, with one call to each server that holds some."""
    plans = [layout.reads(rows) for layout, rows in wanted]
    asked: dict[int, list[Selection]] = defaultdict(list)
    for (layout, _), reads in zip(wanted, plans, strict=True):
        for read in reads:
            asked[read.server].append((layout.name, read.rows))
    calls = [Call.repeatable(servers[server], "pull", some) for server, some in asked.items()]
    replies = dict(zip(asked, map(iter, await call_together("pull", calls)), strict=True))
    return [
        await _assemble(layout, rows, [(read, next(replies[read.server])) for read in reads])
        for (layout, rows), reads in zip(wanted, plans, strict=True)
    ]


async def _assemble(layout: Layout, rows: Rows | None, got: list[tuple[Read, Array]]) -> Array:
    if len(got) == 1:
        return got[0][1].reshape(layout.shape_of(rows))
    shape = layout.shape if rows is None else (rows.size, *layout.shape[1:])
    result = recycled_array(shape, layout.dtype)
    for read, share in got:
        await copy_rows(result, read.destination, share)
    return result.reshape(layout.shape_of(rows))


async def copy_rows(target: Array, destination: int | Rows, source: Array) -> None:
    """Copy in slices, and let other tasks run between them.

    A thread is not used, because it could go on writing to `target` after a cancellation.
    """
    stride = max(1, len(source) * MAX_BYTES_ON_LOOP // max(1, source.nbytes))
    for start in range(0, len(source), stride):
        if start:
            await asyncio.sleep(0)
        some = source[start : start + stride]
        if isinstance(destination, int):
            target[destination + start : destination + start + len(some)] = some
        else:
            target[destination[start : start + stride]] = some
