"""WebP, GIF and TGA reader, and the selection of a representative frame for any animation."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageSequence

from serupa.models.imaging.cicp import CicpColorSpace
from serupa.models.imaging.color import convert_to_resizable_mode, convert_to_srgb
from serupa.models.imaging.raster import DecodeRequest, Raster

_MIN_FIRST_FRAME_CONTRAST = 20
"""Below this RMS contrast, out of 255, the first frame may be blank or the start of a fade-in."""
_MAX_CANDIDATE_FRAMES = 200
_MAX_CANDIDATE_PIXELS = 100_000_000


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    return iter_pillow_frames(file, ("WEBP", "GIF", "TGA"), request)


def iter_pillow_frames(
    file: BinaryIO,
    formats: tuple[str, ...],
    request: DecodeRequest,
    cicp_color_space: CicpColorSpace | None = None,
) -> Iterator[Raster]:
    """Yield the representative frame of `file`, and then the other frames in order."""
    image: Image.Image = Image.open(file, formats=formats)
    request.reserve_pixels(image.size)
    if not getattr(image, "is_animated", False):
        yield Raster.from_image(image, cicp_color_space=cicp_color_space)
        return
    primary_index = select_representative_frame(ImageSequence.Iterator(image))
    # Each pass reopens the file, since Pillow fails to rewind some animations.
    image = Image.open(file, formats=formats)
    image.seek(primary_index)
    yield Raster.from_image(image, cicp_color_space=cicp_color_space, has_more_frames=True)
    for index, image in enumerate(ImageSequence.Iterator(Image.open(file, formats=formats))):
        if index != primary_index:
            request.reserve_pixels(image.size)
            yield Raster.from_image(image, cicp_color_space=cicp_color_space, has_more_frames=True)


def select_representative_frame(
    frames: Iterator[Image.Image], max_frame_count: int = _MAX_CANDIDATE_FRAMES
) -> int:
    """Return the index of the frame that represents an animation.

    It is 0, unless the first frame has low contrast and one of the next `max_frame_count` frames
    has more than twice as much. Then it is the first frame within 5% of the highest contrast.
    """
    first_frame = next(frames)
    contrasts = [_compute_rms_contrast(first_frame)]
    if contrasts[0] >= _MIN_FIRST_FRAME_CONTRAST:
        return 0
    pixel_count = first_frame.width * first_frame.height
    with suppress(EOFError, OSError, SyntaxError):  # Use the frames before a corrupt one.
        for frame in islice(frames, min(max_frame_count, _MAX_CANDIDATE_PIXELS // pixel_count + 1)):
            contrasts.append(_compute_rms_contrast(frame))
    max_contrast = max(contrasts)
    if max_contrast <= 2 * contrasts[0] + 1:
        return 0
    return next(index for index, value in enumerate(contrasts) if value >= 0.95 * max_contrast)


def _compute_rms_contrast(frame: Image.Image) -> float:
    """Return the largest per-channel standard deviation of a 64 x 64 sample of `frame`."""
    sample = convert_to_resizable_mode(frame.resize((64, 64), Image.Resampling.NEAREST))
    return float(np.asarray(convert_to_srgb(sample, None, None)).std(axis=(0, 1)).max())
