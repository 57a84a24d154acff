"""Arrow's tables and record batches, in its IPC stream format."""

from __future__ import annotations

import struct
from typing import Any

import pyarrow as pa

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


def _validated(data: Any) -> Any:
    data.validate(full=True)  # Arrow's compiled code trusts the offsets.
    return data


KINDS = [
    Kind("pyarrow.Table", pa.Table, _encode, lambda stream: _validated(_open(stream).read_all())),
    Kind(
        "pyarrow.RecordBatch",
        pa.RecordBatch,
        _encode,
        lambda stream: _validated(_open(stream).read_next_batch()),
    ),
]
