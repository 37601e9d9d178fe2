"""Compares two originals pixel by pixel, closely enough to detect one changed digit on a page."""

from collections.abc import Iterator
from itertools import zip_longest

import cv2
import numpy as np
from PIL import Image

from serupa.indexer.duplicates.phash import apply_dihedral_transform, get_oriented_size
from serupa.models.imaging import DecodedImage

COMPARISON_MIN_EDGE = 2000
"""The shorter edge, in pixels, at which images are compared, unless one of them is smaller."""

_YCBCR_BLUR_SIGMAS = (1.2, 3.0, 3.0)
"""In pixels. The blur suppresses compression and resampling artifacts, mainly in chroma."""

# Absolute differences of pixel values, which range from 0 to 255.
_MATCH_THRESHOLD = 16.0
_MISMATCH_THRESHOLD = 40.0
_OUTLIER_FACTOR = 3.0
"""Between the thresholds, the maximum may be this multiple of the 95th percentile on edges."""
_MIN_EDGE_GRADIENT = 4.0


def has_same_frames(
    first_frames: Iterator[DecodedImage], second_frames: Iterator[DecodedImage], orientation: int
) -> bool:
    """Return whether both have the same number of frames, and each pair has the same pixels.

    A lossy rendering never matches, because the data that it omits may differ.
    """
    return all(
        first
        and second
        and not (first.is_lossy_rendering or second.is_lossy_rendering)
        and has_same_pixels(first.pixels, second.pixels, orientation)
        for first, second in zip_longest(first_frames, second_frames)
    )


def has_same_pixels(first: Image.Image, second: Image.Image, orientation: int) -> bool:
    """Return whether `first`, transformed by `orientation`, equals `second` except for noise."""
    smaller_size = min(second.size, get_oriented_size(first.size, orientation))
    scale = min(1, COMPARISON_MIN_EDGE / min(smaller_size))
    width, height = (max(1, round(edge * scale)) for edge in smaller_size)
    first_ycbcr = apply_dihedral_transform(
        _resize_to_ycbcr(first, get_oriented_size((width, height), orientation)), orientation
    )
    second_ycbcr = _resize_to_ycbcr(second, (width, height))
    return all(
        _is_channel_match(first_ycbcr[..., channel], second_ycbcr[..., channel], sigma)
        for channel, sigma in enumerate(_YCBCR_BLUR_SIGMAS)
    )


def _resize_to_ycbcr(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC).convert("YCbCr"))


def _is_channel_match(first: np.ndarray, second: np.ndarray, sigma: float) -> bool:
    """Re-encoding causes small errors along all edges, whereas an edit causes a local outlier."""
    first, second = (
        cv2.GaussianBlur(channel.astype(np.float32), (0, 0), sigma) for channel in (first, second)
    )
    errors = np.abs(first - second)
    max_error = float(errors.max())
    if max_error <= _MATCH_THRESHOLD:
        return True
    if max_error > _MISMATCH_THRESHOLD:
        return False
    # Estimate the noise only where both have edges, so that an added mark can't raise the estimate.
    gradients = (
        cv2.morphologyEx(channel, cv2.MORPH_GRADIENT, np.ones((3, 3)))
        for channel in (first, second)
    )
    edge_errors = errors[np.minimum(*gradients) > _MIN_EDGE_GRADIENT]
    if not edge_errors.size:
        return False
    return max_error <= _OUTLIER_FACTOR * float(np.percentile(edge_errors, 95))
