"""PPM, PGM and PBM reader. NumPy parses the variants that Pillow decodes sample by sample."""

import re
from collections.abc import Iterator
from math import prod
from typing import BinaryIO

import numpy as np
from PIL import Image

from serupa.models.imaging.bands import convert_array_to_image
from serupa.models.imaging.raster import DecodeRequest, Raster
from serupa.models.imaging.stretch import scale_to_uint8, stretch_to_uint8


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    image = Image.open(file, formats=["PPM"])
    request.reserve_pixels(image.size)
    [(codec, _, offset, codec_arguments)] = image.tile
    if not isinstance(codec_arguments, tuple) or codec == "raw":
        yield Raster.from_image(image)
        return
    max_value, shape = codec_arguments[1], (image.height, image.width, len(image.getbands()))
    file.seek(offset)
    if codec == "ppm_plain":
        values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", file.read()), np.uint16, sep=" ")
    else:
        dtype = np.dtype(">u2" if max_value > 255 else "u1")
        values = np.frombuffer(file.read(prod(shape) * dtype.itemsize), dtype).astype(np.uint16)
    values = values[: prod(shape)].reshape(shape)
    # Encoders write a maximum of 65535 regardless of the range that the samples use.
    pixels = (
        stretch_to_uint8(values) if max_value == 65535 else scale_to_uint8(values, 0, max_value)
    )
    yield Raster(convert_array_to_image(pixels), image.size)
