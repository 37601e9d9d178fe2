"""The interface of the format readers: each takes a DecodeRequest and yields Rasters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Protocol

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import EXTRASAMPLES

from serupa.models.imaging.bands import GEOTIFF_TAGS, is_alpha_band
from serupa.models.imaging.cicp import CicpColorSpace
from serupa.models.imaging.decoded_image import Box
from serupa.models.imaging.orientation import UPRIGHT_ORIENTATION, Orientation
from serupa.models.imaging.profiles import get_icc_profile
from serupa.models.imaging.stretch import is_measurement_data, stretch_to_uint8

ImageSize = tuple[int, int]
"""Width and height."""
Bands = tuple[int, ...]
"""1-based band numbers: three for RGB, one for grayscale, or none for the file's default."""

_MAX_ASPECT_RATIO = 16
_HIGH_BIT_DEPTH_MODES = frozenset({"I", "F", "I;16", "I;16L", "I;16B", "I;16N"})
_PREMULTIPLIED_EXTRA_SAMPLES = (1,)
_GEOSPATIAL_FORMATS = ("TIFF", "JPEG2000")
_ALPHA_SAMPLE_SIZE = 256


class ReservePixels(Protocol):
    def __call__(self, size: ImageSize, bytes_per_pixel: int = 0) -> None:
        """Wait until an image of `size` fits in the pixel limit, replacing any prior reservation.

        A reader calls this before it decodes, with `bytes_per_pixel` if that may be large.
        Raises ImageTooLargeError if the image alone exceeds the limit.
        """


@dataclass(frozen=True)
class DecodeRequest:
    min_edge: int
    box: Box | None
    bands: Bands
    reserve_pixels: ReservePixels

    def compute_reduction_factor(self, size: ImageSize) -> int:
        """Return the largest factor by which a reader may downscale an image of `size`."""
        return compute_reduction_factor(self.box[2:] if self.box else size, self.min_edge)


def compute_reduction_factor(size: ImageSize, min_edge: int) -> int:
    """Return the largest integer factor that keeps the shorter edge at `min_edge` or more.

    Above _MAX_ASPECT_RATIO, the longer edge determines the factor instead.
    """
    return max(1, min(size) // min_edge, max(size) // (min_edge * _MAX_ASPECT_RATIO))


@dataclass(frozen=True)
class Raster:
    """Decoded 8-bit pixels, before orientation and conversion to sRGB."""

    image: Image.Image
    size: ImageSize
    """The size of the original, which is `downscale_factor` times that of `image`."""
    downscale_factor: float = 1
    orientation: Orientation = UPRIGHT_ORIENTATION
    icc_profile: bytes | None = None
    cicp_color_space: CicpColorSpace | None = None
    has_more_frames: bool = False
    """Whether the file has other frames or pages."""
    is_lossy_rendering: bool = False
    """Whether `image` omits bands of the file, or shows contrast-stretched measurements."""

    @staticmethod
    def from_image(image: Image.Image, **overrides: Any) -> Raster:
        """Load a Pillow image of any mode. `overrides` sets fields of the result."""
        image.load()
        raster = Raster(image, image.size, 1, Orientation.from_image(image), get_icc_profile(image))
        if image.mode in _HIGH_BIT_DEPTH_MODES:
            values = np.asarray(image)
            image = Image.fromarray(stretch_to_uint8(values, has_profile=bool(raster.icc_profile)))
            overrides["is_lossy_rendering"] = is_measurement_data(values)
        elif _has_data_band_as_alpha(image):
            image = image.convert(image.mode.removesuffix("A"))
            overrides["is_lossy_rendering"] = True
        return replace(raster, image=image, **overrides)


def _has_data_band_as_alpha(image: Image.Image) -> bool:
    """Return whether the alpha channel of `image` holds sensor data, such as near-infrared."""
    if image.format not in _GEOSPATIAL_FORMATS or image.mode not in ("RGBA", "LA"):
        return False
    tiff_tags = getattr(image, "tag_v2", {})
    if tiff_tags.get(EXTRASAMPLES) == _PREMULTIPLIED_EXTRA_SAMPLES:
        return False
    sample_size = min(image.width, _ALPHA_SAMPLE_SIZE), min(image.height, _ALPHA_SAMPLE_SIZE)
    sample = np.asarray(image.resize(sample_size, Image.Resampling.NEAREST))
    is_geospatial = any(tag in tiff_tags for tag in GEOTIFF_TAGS)
    return not is_alpha_band(sample[..., -1], sample[..., :-1], is_geospatial=is_geospatial)


FormatReader = Callable[[BinaryIO, DecodeRequest], Iterator[Raster]]
"""Yields the primary frame or page of the file, and then the others."""
