"""PNG and APNG reader.

It handles three limitations of Pillow, which rejects large metadata chunks, truncates 16-bit color
to 8 bits, and ignores the cICP chunk.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from typing import BinaryIO

from serupa.models.imaging.bands import convert_alpha_to_uint8, convert_array_to_image
from serupa.models.imaging.cicp import CicpColorSpace, parse_cicp_color_space
from serupa.models.imaging.formats.pillow import iter_pillow_frames
from serupa.models.imaging.raster import DecodeRequest, Raster
from serupa.models.imaging.stretch import needs_contrast_stretch, stretch_to_uint8

_SIGNATURE_BYTES = 8
_BIT_DEPTH_OFFSET = 24
_COLOR_TYPE_GRAYSCALE = 0
_TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")
_MAX_METADATA_BYTES = 1 << 20


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    bit_depth, color_type = file.read(_BIT_DEPTH_OFFSET + 2)[-2:]
    color_space = _read_cicp_color_space(file)
    try:
        frames = iter_pillow_frames(file, ("PNG",), request, color_space)
        raster = next(frames)
    except ValueError:
        frames = iter_pillow_frames(_strip_metadata(file), ("PNG",), request, color_space)
        raster = next(frames)
    is_hdr = color_space is not None and color_space.is_hdr
    is_16_bit_color = bit_depth == 16 and color_type != _COLOR_TYPE_GRAYSCALE
    if is_16_bit_color and not is_hdr and needs_contrast_stretch(raster.image):
        import imagecodecs

        file.seek(0)
        values = imagecodecs.png_decode(file.read())
        has_alpha = values.shape[2] in (2, 4)
        has_profile = bool(raster.icc_profile or color_space)
        colors = stretch_to_uint8(
            values[..., :-1] if has_alpha else values, has_profile=has_profile
        )
        alpha = convert_alpha_to_uint8(values[..., -1]) if has_alpha else None
        raster = replace(raster, image=convert_array_to_image(colors, alpha))
    yield raster
    yield from frames


def _iter_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the type and the length of each chunk, with `file` positioned at the chunk's data."""
    offset = _SIGNATURE_BYTES
    while file.seek(offset) and len(header := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        yield chunk_type, length
        offset += length + 12  # The length, the type and the CRC have 4 bytes each.


def _read_cicp_color_space(file: BinaryIO) -> CicpColorSpace | None:
    for chunk_type, _ in _iter_chunks(file):
        if chunk_type == b"cICP":
            return parse_cicp_color_space(*file.read(2))
        if chunk_type == b"IDAT":
            break
    return None


def _strip_metadata(file: BinaryIO) -> BinaryIO:
    """Return a copy of `file` without text chunks and without an oversized ICC profile.

    Increasing Pillow's size limits instead would affect the whole process.
    """
    file.seek(0)
    output = BytesIO()
    output.write(file.read(_SIGNATURE_BYTES))
    for chunk_type, length in _iter_chunks(file):
        if chunk_type not in _TEXT_CHUNK_TYPES:
            data_and_crc = file.read(length + 4)
            if chunk_type != b"iCCP" or not _is_oversized_profile(data_and_crc):
                output.write(struct.pack(">I4s", length, chunk_type) + data_and_crc)
    return output


def _is_oversized_profile(iccp_data: bytes) -> bool:
    compressed_profile = iccp_data.partition(b"\0\0")[2]
    profile = zlib.decompressobj().decompress(compressed_profile, _MAX_METADATA_BYTES)
    return len(profile) == _MAX_METADATA_BYTES
