"""Decodes an image file at the lowest sufficient resolution, within a pixel limit."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from math import ceil
from typing import Any, BinaryIO

from PIL import Image

from serupa.errors import (
    ImageTooLargeError,
    InvalidValueError,
    NotAnImageError,
    SerupaError,
    UnreadableImageError,
)
from serupa.messages import OptionRef
from serupa.models.imaging.color import convert_to_resizable_mode, convert_to_srgb
from serupa.models.imaging.decoded_image import Box, DecodedImage
from serupa.models.imaging.formats import detect_image_format
from serupa.models.imaging.memory_limit import DEFAULT_MAX_MEGAPIXELS, PixelLimiter
from serupa.models.imaging.pillow_settings import override_pillow_settings
from serupa.models.imaging.raster import (
    Bands,
    DecodeRequest,
    ImageSize,
    Raster,
    compute_reduction_factor,
)

DecoderInput = bytes | BinaryIO | Image.Image
type _Bounds = tuple[int, int, int, int]
"""Left, top, right and bottom."""

_MAX_STRIP_PIXELS = 4_000_000
_BASELINE_BYTES_PER_PIXEL = 12
"""A larger pixel, as in a multispectral raster, counts as several toward the limit."""


class Decoder:
    """A thread-safe image decoder.

    `max_megapixels` limits both the size of one image and the total that all threads decode
    concurrently. `bands` selects the display bands of multi-band files.
    """

    def __init__(self, max_megapixels: float = DEFAULT_MAX_MEGAPIXELS, bands: Bands = ()) -> None:
        self.max_megapixels, self.bands = max_megapixels, bands
        self._max_pixels = round(max_megapixels * 1e6)
        self._limiter = PixelLimiter(self._max_pixels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the settings, so that each process has its own limiter."""
        return Decoder, (self.max_megapixels, self.bands)

    def with_bands(self, bands: Bands) -> Decoder:
        """Return a decoder for `bands` that shares this decoder's limiter."""
        decoder = Decoder(self.max_megapixels, bands)
        decoder._limiter = self._limiter
        return decoder

    def decode(self, source: DecoderInput, min_edge: int, box: Box | None = None) -> DecodedImage:
        """Decode the primary frame of `source`, or its region `box`.

        The result is downscaled by `compute_reduction_factor`, which keeps the shorter edge at
        `min_edge` or more. Raises UnreadableImageError or a subclass if decoding fails, and
        InvalidValueError if `box` is empty or out of bounds.
        """
        return next(self.iter_frames(source, min_edge, box))

    def iter_frames(
        self, source: DecoderInput, min_edge: int, box: Box | None = None
    ) -> Iterator[DecodedImage]:
        """Yield the result of `decode`, and then the other frames or pages of `source`."""
        reservation, is_header_parsed = ExitStack(), False

        def reserve_pixels(size: ImageSize, bytes_per_pixel: int = 0) -> None:
            nonlocal is_header_parsed
            is_header_parsed = True
            reservation.close()
            pixel_count = self._check_pixel_limit(size, bytes_per_pixel)
            reservation.enter_context(self._limiter.reserve(pixel_count))

        rasters = _read_rasters(source, DecodeRequest(min_edge, box, self.bands, reserve_pixels))
        while True:
            with reservation, override_pillow_settings(self._check_pixel_limit):
                with _translate_errors(lambda: is_header_parsed):
                    if (raster := next(rasters, None)) is None:
                        return
                    image = _render_raster(raster, min_edge, box)
                if not raster.has_more_frames:
                    rasters = iter(())
                del raster  # Free its pixels before the reservation is released.
            yield image

    def _check_pixel_limit(self, size: ImageSize, bytes_per_pixel: int = 0) -> int:
        """Return the weighted pixel count. Raise ImageTooLargeError if it exceeds the limit."""
        width, height = size
        weight = ceil(bytes_per_pixel / _BASELINE_BYTES_PER_PIXEL) or 1
        pixel_count = width * height * weight
        if pixel_count > self._max_pixels:
            weighting = f" (counted {weight} times, for its bands)" if weight > 1 else ""
            raise ImageTooLargeError(
                t"The image is {width} x {height} pixels{weighting}, which exceeds the limit of "
                t"{self.max_megapixels:g} megapixels; downscale it or increase "
                t"{OptionRef('max_megapixels')}."
            )
        return pixel_count


def _read_rasters(source: DecoderInput, request: DecodeRequest) -> Iterator[Raster]:
    if isinstance(source, Image.Image):
        request.reserve_pixels(source.size)
        yield Raster.from_image(source)
    else:
        file = BytesIO(source) if isinstance(source, bytes) else source
        read_rasters = detect_image_format(file).load_reader()
        yield from read_rasters(file, request)


@contextmanager
def _translate_errors(is_header_parsed: Callable[[], bool]) -> Iterator[None]:
    """Convert the exceptions of codec libraries to UnreadableImageError and its subclasses."""
    try:
        yield
    except SerupaError, ImportError:
        raise
    except MemoryError:
        raise ImageTooLargeError("There is not enough free memory to decode the image.") from None
    except Exception as error:  # The codecs raise nearly every built-in exception type.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # An I/O error doesn't imply that the image is corrupt.
        if not is_header_parsed():
            raise NotAnImageError(
                "This is not an image, or its header is truncated or corrupt; save it again."
            ) from error
        raise UnreadableImageError(
            f"The image is truncated or corrupt ({str(error).strip()}); save it again."
        ) from error


def _render_raster(raster: Raster, min_edge: int, box: Box | None) -> DecodedImage:
    """Crop `raster` to `box`, downscale it, convert it to sRGB and apply its orientation."""
    upright_size = raster.orientation.get_upright_size(raster.size)
    box = _resolve_box(box, *upright_size)
    stored_box = raster.orientation.to_stored_box(box, upright_size)
    x, y, width, height = (value / raster.downscale_factor for value in stored_box)
    right = min(ceil(x + width), raster.image.width)
    bottom = min(ceil(y + height), raster.image.height)
    bounds = min(int(x), right - 1), min(int(y), bottom - 1), right, bottom
    pixels = convert_to_srgb(
        _crop_and_reduce(raster.image, bounds, min_edge),
        raster.icc_profile,
        raster.cicp_color_space,
    )
    return DecodedImage(
        raster.orientation.apply(pixels),
        box.w,
        box.h,
        raster.has_more_frames,
        raster.is_lossy_rendering,
    )


def _resolve_box(box: Box | None, width: int, height: int) -> Box:
    """Return `box` after validating it against the image's size, or the full image for None."""
    if box is None:
        return Box(0, 0, width, height)
    if min(box.w, box.h) < 1:
        raise InvalidValueError(
            "box", f"The box must be at least 1 x 1 pixels; got {box.w} x {box.h}."
        )
    if min(box.x, box.y) < 0 or box.x + box.w > width or box.y + box.h > height:
        raise InvalidValueError(
            "box",
            f"The box {box.x},{box.y},{box.w},{box.h} must be inside the upright image, "
            f"which is {width} x {height} pixels.",
        )
    return box


def _crop_and_reduce(image: Image.Image, bounds: _Bounds, min_edge: int) -> Image.Image:
    """Crop and downscale `image` in strips, since a full-size copy may not fit in memory."""
    left, top, right, bottom = bounds
    factor = compute_reduction_factor((right - left, bottom - top), min_edge)
    strips = [
        convert_to_resizable_mode(strip).reduce(factor)
        for strip in _iter_strips(image, bounds, factor)
    ]
    if len(strips) == 1:
        return strips[0]
    result = Image.new(strips[0].mode, (strips[0].width, sum(strip.height for strip in strips)))
    for index, strip in enumerate(strips):
        result.paste(strip, (0, index * strips[0].height))
    return result


def _iter_strips(image: Image.Image, bounds: _Bounds, row_multiple: int) -> Iterator[Image.Image]:
    """Yield horizontal strips. The height of all but the last is a multiple of `row_multiple`."""
    left, top, right, bottom = bounds
    row_count = max(1, _MAX_STRIP_PIXELS // (right - left) // row_multiple) * row_multiple
    for y in range(top, bottom, row_count):
        yield image.crop((left, y, right, min(y + row_count, bottom)))
