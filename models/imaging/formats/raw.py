"""Camera RAW reader. It uses the embedded preview if that is large, and else LibRaw demosaics."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from typing import Any, BinaryIO

import rawpy
from PIL import Image

from serupa.models.imaging.bands import convert_array_to_image
from serupa.models.imaging.formats import jpeg, make_unsupported_format_error
from serupa.models.imaging.orientation import UPRIGHT_ORIENTATION, Orientation
from serupa.models.imaging.raster import DecodeRequest, ImageSize, Raster
from serupa.models.imaging.stretch import stretch_to_uint8

_MIN_PREVIEW_EDGE = 1600
_EXIF_ORIENTATION_BY_LIBRAW_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)
_SRGB_GAMMA = (2.4, 12.92)


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    file.seek(0)
    try:
        raw = rawpy.imread(file)
    except rawpy.LibRawFileUnsupportedError:
        raise make_unsupported_format_error("an unknown camera RAW format") from None
    with raw:
        sensor_size, flip = (raw.sizes.width, raw.sizes.height), raw.sizes.flip
        orientation = Orientation.from_exif_value(_EXIF_ORIENTATION_BY_LIBRAW_FLIP[flip & 7])
        request.reserve_pixels(sensor_size)
        raster = _decode_preview(raw, sensor_size, orientation, request)
        if raster is None:
            request.reserve_pixels(sensor_size)  # Decoding a preview replaces the reservation.
            use_half_size = request.compute_reduction_factor(sensor_size) >= 2
            pixels = raw.postprocess(
                half_size=use_half_size, use_camera_wb=True, user_flip=0, gamma=_SRGB_GAMMA
            )
            raster = Raster(Image.fromarray(pixels), pixels.shape[1::-1], orientation=orientation)
            raster = _map_to_sensor_size(raster, sensor_size)
    yield raster


def _decode_preview(
    raw: Any, sensor_size: ImageSize, orientation: Orientation, request: DecodeRequest
) -> Raster | None:
    """Return the embedded preview, or None if it is missing, corrupt or too small."""
    with suppress(rawpy.LibRawError, OSError):
        preview = raw.extract_thumb()
        if preview.format == rawpy.ThumbFormat.JPEG:
            preview_size = Image.open(BytesIO(preview.data), formats=["JPEG"]).size
        else:
            preview_size = preview.data.shape[1::-1]
        if max(preview_size) < min(_MIN_PREVIEW_EDGE, 0.9 * max(sensor_size)):
            return None
        if preview.format == rawpy.ThumbFormat.JPEG:
            # `request.box` is in sensor pixels, and the preview may have a lower resolution.
            scale = -(-max(sensor_size) // max(preview_size)) if request.box else 1
            preview_request = replace(request, min_edge=request.min_edge * scale)
            raster = next(jpeg.read_rasters(BytesIO(preview.data), preview_request))
        else:
            raster = Raster(convert_array_to_image(stretch_to_uint8(preview.data)), preview_size)
        is_rotated = (preview_size[0] > preview_size[1]) != (sensor_size[0] > sensor_size[1])
        if is_rotated:
            raster = replace(raster, orientation=UPRIGHT_ORIENTATION)
            return _map_to_sensor_size(raster, sensor_size[::-1])
        if orientation != UPRIGHT_ORIENTATION:
            raster = replace(raster, orientation=orientation)
        return _map_to_sensor_size(raster, sensor_size)
    return None


def _map_to_sensor_size(raster: Raster, sensor_size: ImageSize) -> Raster:
    """Scale the nominal size of `raster` to fit `sensor_size`, without resampling its pixels.

    The aspect ratio is preserved, since a camera may crop its preview.
    """
    scale = min(sensor_size[0] / raster.size[0], sensor_size[1] / raster.size[1])
    width, height = (round(length * scale) for length in raster.size)
    return replace(raster, size=(width, height), downscale_factor=raster.downscale_factor * scale)
