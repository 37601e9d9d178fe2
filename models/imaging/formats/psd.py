"""Photoshop (PSD) reader. It decodes the flattened composite image, not the layers."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

from PIL import Image

from serupa.errors import UnsupportedFormatError
from serupa.models.imaging.formats import make_unsupported_format_error
from serupa.models.imaging.raster import DecodeRequest, Raster

_BIT_DEPTH_OFFSET = 22
_VERSION_INFO_RESOURCE_ID = 1057
"""Byte 4 of this resource is the flag hasRealMergedData."""


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    [bit_depth] = struct.unpack_from(">H", file.read(_BIT_DEPTH_OFFSET + 2), _BIT_DEPTH_OFFSET)
    if bit_depth > 8:
        raise make_unsupported_format_error(f"a PSD with {bit_depth} bits per channel")
    image: Any = Image.open(file, formats=["PSD"])
    if any(
        resource_id == _VERSION_INFO_RESOURCE_ID and data[4:5] == b"\0"
        for resource_id, _, data in image.resources
    ):
        raise UnsupportedFormatError(
            "This PSD has no flattened image; save it with Maximize Compatibility."
        )
    request.reserve_pixels(image.size)
    raster = Raster.from_image(image)
    # The composite already has a white background, and a fourth channel may be a selection mask.
    yield replace(raster, image=image.convert("RGB")) if image.mode == "RGBA" else raster
