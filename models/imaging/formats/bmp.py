"""BMP reader. It extracts the embedded ICC profile, which Pillow ignores."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from serupa.models.imaging.formats.pillow import iter_pillow_frames
from serupa.models.imaging.profiles import MAX_ICC_PROFILE_BYTES
from serupa.models.imaging.raster import DecodeRequest, Raster

_FILE_HEADER_BYTES = 14
_V5_HEADER = struct.Struct("<I52x4s52xII4x")
"""BITMAPV5HEADER: its size, the color space type, and the offset and size of the profile."""
_PROFILE_EMBEDDED = b"MBED"[::-1]


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    raster = next(iter_pillow_frames(file, ("BMP",), request))
    yield replace(raster, icc_profile=_read_icc_profile(file))


def _read_icc_profile(file: BinaryIO) -> bytes | None:
    file.seek(_FILE_HEADER_BYTES)
    header = file.read(_V5_HEADER.size).ljust(_V5_HEADER.size)
    header_size, color_space_type, profile_offset, profile_size = _V5_HEADER.unpack(header)
    if header_size != _V5_HEADER.size or color_space_type != _PROFILE_EMBEDDED:
        return None
    file.seek(_FILE_HEADER_BYTES + profile_offset)
    return file.read(min(profile_size, MAX_ICC_PROFILE_BYTES))
