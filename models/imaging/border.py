"""Finds the content of an image within a plain border, as in a scan or a letterboxed copy.

Stored vectors depend on the result, so it must never change.
"""

import numpy as np
from PIL import Image

from serupa.models.imaging.decoded_image import Box

_COARSE_SIZE, _FINE_SIZE = 32, 160
_COLOR_TOLERANCE = 16
_BLACK_TOLERANCE = 3
"""For a second attempt on a black background, since a dark photograph is within the first."""
_MIN_PLAIN_FRACTION = 0.9
"""Of the pixels along an edge."""
_MAX_GAP_FRACTION = 0.04
"""A row or a column with at most this fraction of foreground separates two blocks."""
_MIN_DOMINANCE = 2
"""The content's area, relative to that of all other blocks, such as a color bar or a ruler."""
_MAX_DISCARDED_THICKNESS = 1 / 3
"""The shorter edge of another block, relative to the content's. A thicker one is an object too."""
_MIN_SOLID_FRACTION, _MAX_TEXT_AREA = 0.8, 0.04
"""A block that is less filled counts as text. The area is relative to the content's: an inventory
number is discarded, but a headline belongs to the image."""
_MAX_SKEW = 0.1
"""The drift of a side over its length, as a fraction of the box. It allows about 4 degrees."""
_MAX_INSETS_BY_PERCENTILE = {75: 0.03, 90: 0.06}
"""The limits on the depth of the background along each side of the content's bounding box, as a
fraction of the box. A product on a studio background has more, and is left as it is."""
_MIN_AREA_FRACTION, _MAX_AREA_FRACTION = 0.1, 0.9

type _Block = tuple[slice, slice]


def trim_border(image: Image.Image) -> Image.Image:
    """Return the rectangle that lies on a plain background in `image`, or else `image` itself."""
    box = find_content_box(image, *image.size)
    return image if box is None else image.crop((box.x, box.y, box.x + box.w, box.y + box.h))


def find_content_box(image: Image.Image, width: int, height: int) -> Box | None:
    """Return what `trim_border` keeps, in the coordinates of an original of `width` x `height`."""
    coarse = image.resize((_COARSE_SIZE, _COARSE_SIZE), Image.Resampling.NEAREST)
    background = _find_background_color(np.asarray(coarse, np.int16))
    if background is None:
        return None
    pixels = np.asarray(image.resize((_FINE_SIZE, _FINE_SIZE), Image.Resampling.BOX), np.int16)
    differences = np.abs(pixels - background).max(axis=2)
    block = _find_content(differences > _COLOR_TOLERANCE)
    if block is None and background.max() <= _BLACK_TOLERANCE:
        block = _find_content(differences > _BLACK_TOLERANCE)
    # A rectangle of one color has nothing but its shape.
    if block is None or np.ptp(pixels[block][3:-3, 3:-3], axis=(0, 1)).max() <= _COLOR_TOLERANCE:
        return None
    rows, columns = block
    is_letterboxed = slice(0, _FINE_SIZE) in block
    if is_letterboxed and np.ptp(background) > _COLOR_TOLERANCE:
        return None  # Colored bars are part of a design, such as a flag.
    left, right = (round(x * (width / _FINE_SIZE)) for x in (columns.start, columns.stop))
    top, bottom = (round(y * (height / _FINE_SIZE)) for y in (rows.start, rows.stop))
    return Box(left, top, right - left, bottom - top) if left < right and top < bottom else None


def _find_background_color(pixels: np.ndarray) -> np.ndarray | None:
    """Return the color of two opposite edges, if both are plain and alike."""
    for edges in (pixels[[0, -1]], pixels[:, [0, -1]].swapaxes(0, 1)):
        color = np.sort(edges.reshape(-1, 3), axis=0)[len(pixels)]
        is_plain = np.abs(edges - color).max(axis=2) <= _COLOR_TOLERANCE
        if is_plain.mean(axis=1).min() >= _MIN_PLAIN_FRACTION:
            return color
    return None


def _find_content(foreground: np.ndarray) -> _Block | None:
    """Return the dominant block of a recursive XY-cut, if it is a rectangle."""
    blocks = [(slice(0, _FINE_SIZE), slice(0, _FINE_SIZE))]
    for axis in (0, 1, 0, 1):
        blocks = [part for block in blocks for part in _split_block(foreground, block, axis)]
    if not blocks:
        return None
    areas = [foreground[block].size for block in blocks]
    block, area = blocks[int(np.argmax(areas))], max(areas)
    if not (
        _MIN_AREA_FRACTION <= area / foreground.size <= _MAX_AREA_FRACTION
        and area >= _MIN_DOMINANCE * (sum(areas) - area)
    ):
        return None
    content, others = foreground[block], [foreground[other] for other in blocks if other != block]
    if any(min(other.shape) > _MAX_DISCARDED_THICKNESS * min(content.shape) for other in others):
        return None
    text_area = sum(other.size for other in others if other.mean() < _MIN_SOLID_FRACTION)
    return block if text_area <= _MAX_TEXT_AREA * area and _is_rectangle(content) else None


def _is_rectangle(mask: np.ndarray) -> bool:
    """Return whether `mask` fills its bounding box, or would do so after a slight rotation."""
    sides = [np.rot90(mask, turn_count) for turn_count in range(4)]
    insets = [side.argmax(axis=0) / len(side) for side in sides]
    if all(map(_is_straight, insets)):
        return True
    thirds = [np.array_split(side_insets, 3) for side_insets in insets]
    skews = np.array([1.5 * (np.median(last) - np.median(first)) for first, _, last in thirds])
    # A rotation skews all sides in one direction, unlike the perspective of a photographed box.
    if abs(np.sign(skews).sum()) < len(sides) or np.abs(skews).max() > _MAX_SKEW:
        return False
    return all(
        _is_straight(side_insets - np.linspace(-min(skew, 0), max(skew, 0), len(side_insets)))
        for side_insets, skew in zip(insets, skews, strict=True)
    )


def _is_straight(insets: np.ndarray) -> bool:
    percentiles = np.percentile(insets, [*_MAX_INSETS_BY_PERCENTILE])
    return bool((percentiles <= [*_MAX_INSETS_BY_PERCENTILE.values()]).all())


def _split_block(foreground: np.ndarray, block: _Block, axis: int) -> list[_Block]:
    """Split `block` at the gaps along `axis`."""
    is_filled = foreground[block].mean(axis=1 - axis) > _MAX_GAP_FRACTION
    bounds = block[axis].start + np.flatnonzero(np.diff(is_filled, prepend=False, append=False))
    runs = [slice(start, stop) for start, stop in bounds.reshape(-1, 2).tolist()]
    return [(block[0], run) if axis else (run, block[1]) for run in runs]
