"""JPEG and MPO reader. It decodes at a reduced size with DCT scaling (Pillow's draft mode)."""

import re
import zlib
from collections.abc import Iterator
from io import BytesIO
from itertools import islice, product
from typing import BinaryIO

from PIL import Image, ImageSequence

from serupa.models.imaging.formats import detect_image_format
from serupa.models.imaging.profiles import ADOBE_RGB_INTEROP_INDEX
from serupa.models.imaging.raster import DecodeRequest, Raster

_START_OF_SCAN_MARKER = b"\xff\xda"
_END_OF_IMAGE_MARKER = b"\xff\xd9"
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")
"""Entropy-coded data ends at any marker other than a restart marker."""
_COEFFICIENTS_PER_BLOCK = 64
_EXIF_SEARCH_BYTES = 1 << 17
_LOOKAHEAD_BYTES = 8
"""The number of bytes that libjpeg reads beyond the last block."""


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    try:
        raster = _decode_draft(file, request)
    except OSError:
        file.seek(0)
        raster = _decode_draft(_repair_missing_end_marker(file.read()), request)
    yield raster
    if raster.has_more_frames:
        # MPO frames of equal size are other views, as in stereo; others are previews or gain maps.
        for frame in islice(ImageSequence.Iterator(Image.open(file, formats=["JPEG"])), 1, None):
            if frame.size == raster.size:
                request.reserve_pixels(frame.size)
                yield Raster.from_image(frame, has_more_frames=True)


def is_decoder_independent_jpeg(file: BinaryIO) -> bool:
    """Return whether `file` is a JPEG that all band settings and releases decode identically."""
    if detect_image_format(file).name != "JPEG":
        return False
    return ADOBE_RGB_INTEROP_INDEX not in file.read(_EXIF_SEARCH_BYTES)


def _decode_draft(file: BinaryIO, request: DecodeRequest) -> Raster:
    image = Image.open(file, formats=["JPEG"])
    size, factor = image.size, request.compute_reduction_factor(image.size)
    request.reserve_pixels(size)
    draft = image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
    downscale_factor = size[0] / draft[1][2] if draft else 1
    return Raster.from_image(
        image, size=size, downscale_factor=downscale_factor, has_more_frames=image.format == "MPO"
    )


def _repair_missing_end_marker(data: bytes) -> BinaryIO:
    """Pad a JPEG that lacks only its EOI marker, and drop any trailer, as some cameras write.

    Appending the marker unconditionally would hide truncation, since libjpeg then fills in the
    missing blocks. Raises OSError if a progressive JPEG is truncated.
    """
    file = BytesIO(data)
    image = Image.open(file, formats=["JPEG"])  # This reads up to the header of the first scan.
    if not image.info.get("progressive"):
        # The padding is too short to replace missing blocks.
        return BytesIO(_truncate_after_scan(data, file.tell()) + bytes(_LOOKAHEAD_BYTES))
    first_scan_offset = data.rfind(_START_OF_SCAN_MARKER, 0, file.tell())
    last_scan_offset = _find_last_scan(data, first_scan_offset, len(image.getbands()))
    data = _truncate_after_scan(data, last_scan_offset)
    # The padding affects the pixels only if the last scan is incomplete.
    zero_padded, nonzero_padded = (
        BytesIO(data + padding * 256 + _END_OF_IMAGE_MARKER) for padding in (b"\0", b"\xb7")
    )
    if _compute_pixel_checksum(zero_padded) != _compute_pixel_checksum(nonzero_padded):
        raise OSError("the last progressive scan is incomplete")
    return zero_padded


def _truncate_after_scan(data: bytes, scan_offset: int) -> bytes:
    """Cut `data` at the first marker after `scan_offset`, which libjpeg would try to parse."""
    end = _END_OF_SCAN.search(data, scan_offset)
    return data[: end.start()] if end else data


def _find_last_scan(data: bytes, offset: int, component_count: int) -> int:
    """Return the offset of the scan after which every DCT coefficient has its last bit."""
    complete_coefficients: set[tuple[int, int]] = set()
    scan_start = re.compile(_START_OF_SCAN_MARKER + rb"\x00[\x08\x0a\x0c\x0e]")
    for marker in scan_start.finditer(data, offset):
        header = data[marker.end() : marker.end() + marker[0][-1] - 2]
        if len(header) >= 6 and header[-1] & 0x0F == 0:
            component_ids, (first_index, last_index) = header[1:-3:2], header[-3:-1]
            complete_coefficients.update(product(component_ids, range(first_index, last_index + 1)))
        if len(complete_coefficients) >= _COEFFICIENTS_PER_BLOCK * component_count:
            return marker.end() + len(header)
    raise OSError("the last progressive scans are missing")


def _compute_pixel_checksum(file: BinaryIO) -> int:
    return zlib.crc32(Image.open(file, formats=["JPEG"]).tobytes())
