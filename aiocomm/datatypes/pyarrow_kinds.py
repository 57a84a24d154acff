"""Arrow's tables and record batches, in its IPC stream format."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from aiocomm.datatypes.checks import checked_array, checked_dict, listed
from aiocomm.datatypes.kind import Joined, Kind

# The numbers of some fields in the format's flatbuffers.
_HEADER_OF_MESSAGE, _BATCH_OF_DICTIONARY, _COMPRESSION_OF_BATCH = 2, 1, 3


class _Pieces(list[Any]):
    """A file that keeps what is written to it. Arrow writes a column's own buffers."""

    closed = False
    write = list.append


def _encode(data: Any) -> Joined:
    pieces = _Pieces()
    options = pa.ipc.IpcWriteOptions(metadata_version=pa.ipc.MetadataVersion.V5, allow_64bit=True)
    with pa.ipc.new_stream(pa.PythonFile(pieces, "w"), data.schema, options=options) as writer:
        writer.write(data)
    return Joined(pieces)


def _open(stream: Any) -> Any:
    buffer = pa.py_buffer(stream)
    # Arrow would expand a compressed body to whatever size it claims.
    if any(map(_may_be_compressed, pa.ipc.MessageReader.open_stream(buffer))):
        raise ValueError("a compressed Arrow stream")
    return pa.ipc.open_stream(buffer)


def _may_be_compressed(message: Any) -> bool:
    metadata = message.metadata.to_pybytes()

    def follow(table: int, field: int) -> int | None:
        """Return where the table in a field of `table` is, if that field is set."""
        directory = table - struct.unpack_from("<i", metadata, table)[0]
        entry = 4 + 2 * field
        if entry >= struct.unpack_from("<H", metadata, directory)[0]:
            return None
        offset: int = struct.unpack_from("<H", metadata, directory + entry)[0]
        jump: int = struct.unpack_from("<I", metadata, table + offset)[0]
        return table + offset + jump if offset else None

    if message.metadata_version != pa.ipc.MetadataVersion.V5:  # Older ones say so elsewhere.
        return True
    if message.type == "schema":
        return False
    batch = follow(struct.unpack_from("<I", metadata)[0], _HEADER_OF_MESSAGE)
    if batch and message.type == "dictionary":
        batch = follow(batch, _BATCH_OF_DICTIONARY)
    return not batch or follow(batch, _COMPRESSION_OF_BATCH) is not None


def _encode_apart(data: Any, is_wanted: Callable[[Any], bool]) -> tuple[Any, ...]:
    """An IPC body is one piece of memory, so the wanted columns of plain numbers go beside it."""
    apart = {}
    for position, column in enumerate(data.columns):
        is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if is_number and not column.null_count and len(column):
            chunks = [chunk.to_numpy() for chunk in getattr(column, "chunks", [column])]
            if any(map(is_wanted, chunks)):
                apart[position] = chunks
    rest = data.select([each for each in range(data.num_columns) if each not in apart])
    return _encode(rest), _encode(data.schema.empty_table()), apart


def _decode(cls: Any, state: Any) -> Any:
    if isinstance(state, tuple):
        rest, empty, apart = state
        columns = list(_decode(cls, rest).columns)
        for position, chunks in sorted(checked_dict(apart).items()):
            arrays = [pa.array(checked_array(chunk)) for chunk in listed(chunks)]
            columns.insert(position, pa.chunked_array(arrays) if cls is pa.Table else arrays[0])
        schema = _open(empty).schema
        if [column.type for column in columns] != schema.types:
            raise ValueError("columns that differ from their schema")
        data = cls.from_arrays(columns, schema=schema)
    else:
        data = _open(state).read_all() if cls is pa.Table else _open(state).read_next_batch()
    data.validate(full=True)  # Arrow's compiled code trusts the offsets.
    return data


KINDS = [
    Kind(
        f"pyarrow.{cls.__name__}",
        cls,
        _encode,
        functools.partial(_decode, cls),
        encode_apart=_encode_apart,
    )
    for cls in (pa.Table, pa.RecordBatch)
]
