"""JPEG 2000 reader.

Pillow is preferred, since only it can decode a lower resolution level. imagecodecs decodes the
bands and bit depths that Pillow doesn't preserve.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from serupa.models.imaging.bands import convert_array_to_image, extract_alpha, select_display_bands
from serupa.models.imaging.formats.boxes import read_container_box
from serupa.models.imaging.profiles import is_profile_for_color_space
from serupa.models.imaging.raster import DecodeRequest, ImageSize, Raster
from serupa.models.imaging.stretch import (
    is_measurement_data,
    needs_contrast_stretch,
    scale_to_uint8,
    stretch_to_uint8,
)

_MAX_REDUCTION_LEVEL = 5
_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
_CODESTREAM_HEADER_BYTES = 64
_ICC_COLOR_METHODS = (2, 3)
"""The values of the `colr` box's method field that indicate an embedded profile."""
_MAX_ZERO_FRACTION = 1e-4


class _CodestreamHeader(NamedTuple):
    size: ImageSize
    band_count: int
    bit_depth: int


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    is_raw_codestream = file.read(4) == _CODESTREAM_SIGNATURE
    size, band_count, bit_depth = _read_codestream_header(file, is_raw_codestream)
    icc_profile = None if is_raw_codestream else _read_icc_profile(file)
    band_indices = select_display_bands(band_count, request.bands)
    has_default_bands = band_count <= 4 and band_indices == select_display_bands(band_count, ())
    # Pillow would interpret the K channel as alpha.
    is_cmyk = band_count == 4 and is_profile_for_color_space(b"CMYK", icc_profile)
    if has_default_bands and not is_cmyk:
        request.reserve_pixels(size)
        raster = None
        with suppress(OSError, SyntaxError):  # Pillow fails on bands without a color definition.
            raster = _decode_with_pillow(file, request.compute_reduction_factor(size))
        if raster and (bit_depth <= 8 or band_count == 1 or _is_valid_8_bit_result(raster.image)):
            yield replace(raster, icc_profile=icc_profile)
            return

    import imagecodecs

    request.reserve_pixels(size, bytes_per_pixel=band_count * 6)
    file.seek(0)
    values = np.atleast_3d(imagecodecs.jpeg2k_decode(file.read(), planar=False))
    if is_cmyk:
        image = Image.frombytes("CMYK", size, scale_to_uint8(values, 0, 2**bit_depth - 1).tobytes())
        yield Raster(image, size, icc_profile=icc_profile)
        return
    has_extra_band = has_default_bands and band_count in (2, 4)
    alpha = extract_alpha(values[..., -1], values[..., :-1]) if has_extra_band else None
    colors = stretch_to_uint8(
        values[..., band_indices], has_profile=bool(icc_profile) and bit_depth == 16
    )
    omits_bands = len(band_indices) + (alpha is not None) < band_count
    yield Raster(
        convert_array_to_image(colors, alpha),
        size,
        icc_profile=icc_profile,
        is_lossy_rendering=omits_bands or is_measurement_data(values),
    )


def _is_valid_8_bit_result(image: Image.Image) -> bool:
    """Return whether Pillow's conversion from a higher bit depth is usable.

    Its rounding overflows the brightest values to 0, and it doesn't stretch a dark image.
    """
    zero_count = sum(image.histogram()[::256])
    max_zero_count = _MAX_ZERO_FRACTION * image.width * image.height
    return zero_count <= max_zero_count and not needs_contrast_stretch(image)


def _read_codestream_header(file: BinaryIO, is_raw_codestream: bool) -> _CodestreamHeader:
    """Parse the SIZ marker segment."""
    file.seek(0)
    if is_raw_codestream:
        header = file.read(_CODESTREAM_HEADER_BYTES)
    else:
        header = read_container_box(file, b"jp2c", _CODESTREAM_HEADER_BYTES) or b""
    right, bottom, left, top, *_, band_count, precision = struct.unpack_from(">8IHB", header, 8)
    return _CodestreamHeader((right - left, bottom - top), band_count, (precision & 0x7F) + 1)


def _read_icc_profile(file: BinaryIO) -> bytes | None:
    color_box = read_container_box(BytesIO(read_container_box(file, b"jp2h") or b""), b"colr")
    return color_box[3:] if color_box and color_box[0] in _ICC_COLOR_METHODS else None


def _decode_with_pillow(file: BinaryIO, max_factor: int) -> Raster:
    """Decode the lowest resolution level that is downscaled by at most `max_factor`."""
    for level in range(min(max_factor.bit_length() - 1, _MAX_REDUCTION_LEVEL), 0, -1):
        with suppress(OSError):  # The file may have fewer resolution levels.
            return _decode_resolution_level(file, level)
    return _decode_resolution_level(file, 0)


def _decode_resolution_level(file: BinaryIO, level: int) -> Raster:
    """Decode `file` downscaled by 2 ** `level`."""
    image: Any = Image.open(file, formats=["JPEG2000"])
    size, factor = image.size, 1 << level
    # OpenJPEG rounds a reduced size up, and Pillow fails where it would round down.
    image._size = tuple(-(-length // factor) * factor for length in size)
    image.reduce = level
    return Raster.from_image(image, size=size, downscale_factor=factor)
