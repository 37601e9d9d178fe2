"""Reads and writes index files: a FAISS index, JSON metadata, its length, and a CRC-32 of all."""

import json
import logging
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import faiss

from serupa.atomic import write_atomically

_UINT32 = struct.Struct("<I")
_CHUNK_BYTES = 1 << 20

log = logging.getLogger("serupa")


def save_index_file(index: faiss.Index, metadata: Any, path: Path) -> None:
    """Write the file atomically. A failure is only logged, since the file is a cache."""
    trailer = json.dumps(metadata).encode()
    checksum = 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:

            def write_with_checksum(data: bytes) -> int:
                nonlocal checksum
                checksum = zlib.crc32(data, checksum)
                return file.write(data)

            # Through a Python file, since FAISS can't open every path on Windows.
            faiss.write_index(index, faiss.PyCallbackIOWriter(write_with_checksum))
            write_with_checksum(trailer + _UINT32.pack(len(trailer)))
            file.write(_UINT32.pack(checksum))
    except OSError, RuntimeError:
        log.warning("%s could not be written; check the disk's space and permissions.", path.name)


def load_index_file(
    path: Path, is_compatible: Callable[[Any], bool]
) -> tuple[faiss.Index, Any] | None:
    """Return the index and its metadata; None if the file is missing, corrupt or incompatible."""
    try:
        with path.open("rb") as file:
            _verify_checksum(file)  # FAISS doesn't validate what it reads.
            metadata = _read_metadata(file)
            if not is_compatible(metadata):
                return None
            file.seek(0)
            return faiss.read_index(faiss.PyCallbackIOReader(file.read)), metadata
    except OSError, ValueError, TypeError, RuntimeError:
        return None


def _verify_checksum(file: BinaryIO) -> None:
    checksum_offset = file.seek(-_UINT32.size, os.SEEK_END)
    [expected] = _UINT32.unpack(file.read())
    file.seek(0)
    checksum = 0
    for offset in range(0, checksum_offset, _CHUNK_BYTES):
        checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, checksum_offset - offset)), checksum)
    if checksum != expected:
        raise ValueError(f"Expected the CRC-32 {expected:08x}; got {checksum:08x}.")


def _read_metadata(file: BinaryIO) -> Any:
    length_offset = file.seek(-2 * _UINT32.size, os.SEEK_END)
    [length] = _UINT32.unpack(file.read(_UINT32.size))
    file.seek(length_offset - length)
    return json.loads(file.read(length))
