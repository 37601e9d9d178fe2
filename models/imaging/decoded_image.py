"""The result of decoding, and bounding boxes in its coordinates."""

import re
from dataclasses import dataclass
from io import BytesIO
from typing import NamedTuple

from PIL import Image

from serupa.errors import InvalidValueError


class Box(NamedTuple):
    """A rectangle, in pixels of the upright original."""

    x: int
    y: int
    w: int
    h: int


BOX_PATTERN = r"^[0-9]{1,9}(,[0-9]{1,9}){3}$"


def parse_box(text: str) -> Box:
    if not re.fullmatch(BOX_PATTERN, text):
        raise InvalidValueError(
            "box", f"Expected x,y,w,h as four non-negative integers; got {text!r}."
        )
    return Box(*map(int, text.split(",")))


@dataclass(frozen=True)
class DecodedImage:
    """Upright sRGB pixels, often downscaled. `width` and `height` are those of the original."""

    pixels: Image.Image
    width: int
    height: int
    has_more_frames: bool = False
    """Whether the file has other frames or pages."""
    is_lossy_rendering: bool = False
    """Whether `pixels` omits bands of the file, or shows contrast-stretched measurements."""

    def crop(self, box: Box) -> Image.Image:
        """Return the region of `pixels` that `box` covers, at least 1 x 1 in size."""
        x_scale, y_scale = self.pixels.width / self.width, self.pixels.height / self.height
        left, top = int(box.x * x_scale), int(box.y * y_scale)
        right = max(left + 1, round((box.x + box.w) * x_scale))
        bottom = max(top + 1, round((box.y + box.h) * y_scale))
        return self.pixels.crop((left, top, right, bottom))

    def encode_jpeg(self, max_edge: int, quality: int) -> bytes:
        """Return a JPEG without metadata, whose longer edge is at most `max_edge`."""
        output = BytesIO()
        shrink_to_max_edge(self.pixels, max_edge).save(output, "JPEG", quality=quality, comment=b"")
        return output.getvalue()


def shrink_to_max_edge(image: Image.Image, max_edge: int) -> Image.Image:
    """Downscale `image` so that its longer edge is at most `max_edge`."""
    scale = max_edge / max(image.size)
    if scale >= 1:
        return image
    width, height = (max(1, round(length * scale)) for length in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)
