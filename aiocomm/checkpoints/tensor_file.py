"""A safetensors file with a format's name and version, a JSON manifest and a checksum.

The library's own functions hold or map whole tensors, so tensors are moved here piece by piece.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from aiocomm._fast import recycled_array
from aiocomm.checkpoints.errors import CheckpointError, DamagedError

Array: TypeAlias = NDArray[Any]

_PIECE_BYTES = 1 << 20
_CODES = {
    dtype: f"{dtype.kind.upper()}{8 * dtype.itemsize}"
    for dtype in map(np.dtype, ("f8", "i8", "u8", "f4", "i4", "u4", "u1"))
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class Format(NamedTuple):
    """A kind of file. `version` is the one that is written, and the newest that can be read."""

    name: str
    version: int


class Tensor(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFile:
    """An open file. Arrays are C-contiguous, and `start` counts a tensor's elements."""

    def __init__(
        self, file: BinaryIO, metadata: dict[str, str], tensors: dict[str, Tensor]
    ) -> None:
        self.tensors = tensors
        self._file = file
        self._metadata = metadata
        self._data_start = 0
        self._offsets: dict[str, int] = {}
        offset = 0
        for key, tensor in tensors.items():
            self._offsets[key] = offset
            offset += tensor.nbytes

    @property
    def manifest(self) -> Any:
        return json.loads(self._metadata["manifest"])

    def write(self, key: str, start: int, array: Array) -> None:
        self._seek(key, start)
        self._file.write(_bytes_of(array))

    def read(self, key: str, start: int, out: Array) -> None:
        self._seek(key, start)
        if self._file.readinto(_bytes_of(out)) != out.nbytes:  # type: ignore[attr-defined]
            raise DamagedError("it ends too soon")

    def load(self) -> dict[str, Array]:
        """Read and verify every tensor."""
        arrays = {key: recycled_array(each.shape, each.dtype) for key, each in self.tensors.items()}
        for key, array in arrays.items():
            self.read(key, 0, array)
        self._compare(self._checksum(lambda key: [arrays[key]]))
        return arrays

    def verify(self) -> None:
        """Check every byte, holding only a few at a time."""
        self._compare(self._checksum(self._pieces))

    def _compare(self, checksum: str) -> None:
        if checksum != self._metadata["sha256"]:
            raise DamagedError("its checksum does not match")

    def _seek(self, key: str, start: int) -> None:
        within = start * self.tensors[key].dtype.itemsize
        self._file.seek(self._data_start + self._offsets[key] + within)

    def _pieces(self, key: str) -> Iterator[Array]:
        dtype, shape = self.tensors[key]
        size, stride = math.prod(shape), _PIECE_BYTES // dtype.itemsize
        buffer = np.empty(min(size, stride), dtype)
        for start in range(0, size, stride):
            self.read(key, start, buffer[: size - start])
            yield buffer[: size - start]

    def _checksum(self, pieces: Callable[[str], Iterable[Array]]) -> str:
        digest = hashlib.sha256(f"{self._metadata['manifest']}\n".encode())
        for key, (dtype, shape) in sorted(self.tensors.items()):
            digest.update(f"{key} {dtype.name} {','.join(map(str, shape))}\n".encode())
            for piece in pieces(key):
                digest.update(_bytes_of(piece))
        return digest.hexdigest()

    def _write_header(self, checksum: str) -> None:
        entries: dict[str, object] = {"__metadata__": self._metadata | {"sha256": checksum}}
        for key, tensor in self.tensors.items():
            span = self._offsets[key], self._offsets[key] + tensor.nbytes
            code = _CODES[tensor.dtype]
            entries[key] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        self._file.seek(0)
        self._data_start = self._file.write(len(header).to_bytes(8, "little") + header)


@contextlib.contextmanager
def creating(
    path: Path, format: Format, manifest: object, tensors: Mapping[str, Tensor]
) -> Iterator[TensorFile]:
    """Make a new file, whose tensors the block must write in full, in any order."""
    metadata = {
        "format": format.name,
        "version": str(format.version),
        "manifest": json.dumps(manifest),
    }
    # With the widest types first, every tensor is aligned for readers that map the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as raw:
        file = TensorFile(raw, metadata, ordered)
        file._write_header("0" * 64)
        yield file
        file._write_header(file._checksum(file._pieces))


@contextlib.contextmanager
def opening(path: Path, format: Format) -> Iterator[TensorFile]:
    """Open a file. What the block does not find in it, or cannot parse, counts as damage.

    Raises:
        DamagedError: The file is not a whole one of this format.
        CheckpointError: The file has a newer version of the format.
        OSError: The file cannot be read.
    """
    with path.open("rb") as raw:
        try:
            with safe_open(path, "numpy") as header:
                metadata = header.metadata() or {}
                _check_format(metadata, format, path)
                slices = {key: header.get_slice(key) for key in header.offset_keys()}
                tensors = {
                    key: Tensor(_DTYPES[each.get_dtype()], tuple(each.get_shape()))
                    for key, each in slices.items()
                }
            file = TensorFile(raw, metadata, tensors)
            file._data_start = 8 + int.from_bytes(raw.read(8), "little")
            yield file
        except KeyError as error:
            raise DamagedError(f"it lacks {error}") from None
        except (SafetensorError, ValueError, TypeError, AttributeError) as error:
            raise DamagedError(str(error)) from None


def write(path: Path, format: Format, manifest: object, arrays: Mapping[str, Array]) -> None:
    """Write arrays that are in memory to a new file, or raise `OSError`."""
    tensors = {key: Tensor(array.dtype, array.shape) for key, array in arrays.items()}
    with creating(path, format, manifest, tensors) as file:
        for key, array in arrays.items():
            file.write(key, 0, array)


def _check_format(metadata: Mapping[str, str], format: Format, path: Path) -> None:
    if metadata.get("format") != format.name or int(metadata["version"]) < 1:
        raise DamagedError(f"it is not marked as a checkpoint of {format.name}")
    if int(metadata["version"]) > format.version:
        raise CheckpointError(
            f"{path} has format version {metadata['version']}, and this aiocomm reads up to "
            f"{format.version}; upgrade aiocomm"
        )


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
