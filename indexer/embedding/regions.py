"""Geometry for sub-image search: the regions that are indexed, and the rotations of a query."""

from math import ceil, sqrt

import numpy as np
from PIL import Image

from serupa.models.imaging import Box

_GRIDS = ((0.7, 2), (0.5, 3), (0.35, 4), (0.25, 4))
"""A region's edge as a fraction of the image's shorter edge, and the region count along that."""
_MAX_GRID_ASPECT_RATIO = 2.5
"""Beyond this aspect ratio, regions are stretched rather than added."""
_MIN_REGION_EDGE = 24
_RIGHT_ANGLE_ROTATIONS = (
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_180,
    Image.Transpose.ROTATE_270,
)


def compute_region_boxes(width: int, height: int) -> list[Box]:
    """Return the whole image's box, and then the boxes of each grid. Each grid covers the image."""
    boxes = [Box(0, 0, width, height)]
    shorter_edge = min(width, height)
    for fraction, count in _GRIDS:
        region_edge = ceil(fraction * shorter_edge)
        if region_edge >= _MIN_REGION_EDGE:
            stride = (shorter_edge - region_edge) / (count - 1)
            max_count = int(_MAX_GRID_ASPECT_RATIO * count)
            columns = _compute_spans(width, region_edge, stride, max_count)
            rows = _compute_spans(height, region_edge, stride, max_count)
            boxes += [Box(x, y, w, h) for y, h in rows for x, w in columns]
    return boxes


def _compute_spans(
    length: int, region_edge: int, stride: float, max_count: int
) -> list[tuple[int, int]]:
    """Return the offset and the size of each region along an axis of `length` pixels."""
    count = min(round((length - region_edge) / stride) + 1, max_count)
    size = max(region_edge, ceil(length / count))
    return [(round(offset), size) for offset in np.linspace(0, length - size, count)]


def generate_rotations(pixels: Image.Image) -> list[Image.Image]:
    """Return `pixels` rotated by each of the 8 multiples of 45 degrees, starting with 0."""
    edge = max(1, int(min(pixels.size) / sqrt(2)))
    left, top = (pixels.width - edge) // 2, (pixels.height - edge) // 2
    # The center crop removes the empty corners that a rotation by 45 degrees leaves.
    center_box = left, top, left + edge, top + edge
    diagonal_view = pixels.rotate(45, Image.Resampling.BILINEAR).crop(center_box)
    return [
        rotation
        for view in (pixels, diagonal_view)
        for rotation in (view, *map(view.transpose, _RIGHT_ANGLE_ROTATIONS))
    ]
