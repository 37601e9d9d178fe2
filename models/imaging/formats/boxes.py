"""Reads the boxes of the ISO base media file format (HEIC) and of JP2 (JPEG 2000)."""

import struct
from typing import BinaryIO

_MAX_PAYLOAD_BYTES = 16 << 20


def read_container_box(
    file: BinaryIO, box_type: bytes, max_bytes: int = _MAX_PAYLOAD_BYTES
) -> bytes | None:
    """Return up to `max_bytes` of the payload of the first top-level box of `box_type`, or None."""
    offset = 0
    while True:
        file.seek(offset)
        if len(header := file.read(8)) < 8:
            return None
        box_size, current_type = struct.unpack(">I4s", header)
        if box_size == 1:  # A 64-bit size follows.
            box_size = int.from_bytes(file.read(8))
        payload_size = offset + box_size - file.tell()
        if current_type == box_type:
            return file.read(min(payload_size, max_bytes) if payload_size >= 0 else max_bytes)
        if payload_size < 0:  # The box extends to the end of the file.
            return None
        offset += box_size
