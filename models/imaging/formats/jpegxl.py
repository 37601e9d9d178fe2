"""JPEG XL reader, based on imagecodecs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from imagecodecs import JPEGXL
from PIL import Image

from serupa.models.imaging.bands import convert_array_to_image
from serupa.models.imaging.cicp import PRIMARIES_DISPLAY_P3, CicpColorSpace
from serupa.models.imaging.formats import make_unsupported_format_error
from serupa.models.imaging.formats.pillow import select_representative_frame
from serupa.models.imaging.profiles import MAX_ICC_PROFILE_BYTES
from serupa.models.imaging.raster import DecodeRequest, ImageSize, Raster
from serupa.models.imaging.stretch import scale_to_uint8, stretch_to_uint8

JpegXlInfo = dict[str, Any]

_MAX_CANDIDATE_FRAMES = 24
"""Lower than for other formats, since each frame is decoded from the start of the file."""
_SRGB_ENCODING: JpegXlInfo = {
    "primaries": JPEGXL.PRIMARIES.SRGB,
    "whitepoint": JPEGXL.WHITE_POINT.D65,
    "transfer": JPEGXL.TRANSFER_FUNCTION.SRGB,
}
_BYTES_PER_SAMPLE = 4
"""libjxl uses float32 internally."""


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    data = file.read()
    info = _read_info(data)
    if JPEGXL.CHANNEL.BLACK in info["extrachannels"]:
        raise make_unsupported_format_error("a JPEG XL in CMYK")
    decode_frame = partial(_decode_frame, data, info, request)
    frame_indices = range(max(1, info["frames"]))
    primary_index = 0
    if len(frame_indices) > 1:
        frames = (decode_frame(index).image for index in frame_indices)
        primary_index = select_representative_frame(frames, _MAX_CANDIDATE_FRAMES)
    yield decode_frame(primary_index)
    yield from (decode_frame(index) for index in frame_indices if index != primary_index)


def read_jpegxl_size(data: bytes) -> ImageSize:
    """Return the size in the header of `data`, without decoding pixels."""
    return _get_image_size(_read_info(data))


def _read_info(data: bytes) -> JpegXlInfo:
    return imagecodecs.jpegxl_info(data, planar=False)


def _get_image_size(info: JpegXlInfo) -> ImageSize:
    height, width, *_ = info["shape"][1:] if info["frames"] > 1 else info["shape"]
    return width, height


def _decode_frame(data: bytes, info: JpegXlInfo, request: DecodeRequest, index: int) -> Raster:
    size = _get_image_size(info)
    request.reserve_pixels(size, _BYTES_PER_SAMPLE * (3 + len(info["extrachannels"])))
    hdr_color_space = _get_hdr_color_space(info)
    has_profile = not (hdr_color_space or _is_srgb(info))
    # libjxl converts only XYB-encoded (lossy) files, and by default it may output linear light.
    output_encoding = _SRGB_ENCODING if has_profile and info["xyb"] else {}
    values = np.atleast_3d(imagecodecs.jpegxl_decode(data, index, planar=False, **output_encoding))
    profile = info["iccprofile"] if has_profile and not output_encoding else None
    return Raster(
        _convert_to_image(values, info, has_profile, is_hdr=hdr_color_space is not None),
        size,
        icc_profile=profile if profile and len(profile) <= MAX_ICC_PROFILE_BYTES else None,
        cicp_color_space=hdr_color_space,
        has_more_frames=info["frames"] > 1,
    )


def _is_srgb(info: JpegXlInfo) -> bool:
    is_grayscale = info["colorspace"] == JPEGXL.COLOR_SPACE.GRAY
    return all(
        info[key] == value or (is_grayscale and key == "primaries")
        for key, value in _SRGB_ENCODING.items()
    )


def _get_hdr_color_space(info: JpegXlInfo) -> CicpColorSpace | None:
    # JPEG XL's enum values equal the CICP code points, except for Display P3.
    is_p3 = info["primaries"] == JPEGXL.PRIMARIES.P3
    primaries = PRIMARIES_DISPLAY_P3 if is_p3 else info["primaries"]
    color_space = CicpColorSpace(primaries, info["transfer"])
    return color_space if color_space.is_hdr else None


def _convert_to_image(
    values: np.ndarray, info: JpegXlInfo, has_profile: bool, is_hdr: bool
) -> Image.Image:
    extra_channels = info["extrachannels"]
    color_channel_count = values.shape[2] - len(extra_channels)
    max_value = 1 if values.dtype.kind == "f" else 2 ** info["bitspersample"] - 1
    colors, alpha = values[..., :color_channel_count], None
    if max_value == 65535 and not is_hdr:
        colors = stretch_to_uint8(colors, has_profile=has_profile)
    elif max_value != 255:
        colors = scale_to_uint8(colors, 0, max_value)
    if JPEGXL.CHANNEL.ALPHA in extra_channels:
        alpha_index = color_channel_count + extra_channels.index(JPEGXL.CHANNEL.ALPHA)
        alpha = scale_to_uint8(values[..., alpha_index], 0, max_value)
    return convert_array_to_image(colors, alpha)
