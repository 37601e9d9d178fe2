"""Local features: determinant-of-Hessian keypoints, described by oriented, normalized patches.

Extraction takes a twentieth of SIFT's time, so features are computed from thumbnails on demand and
never stored. Positions and directions are complex numbers x + yj, in pixels.
"""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

_PATCH_RADIUS = 7
_BORDER_WIDTH = 3
_GRID_CELL_SIZE = 32
_MIN_HESSIAN_RESPONSE = 4
_THUMBNAIL_PYRAMID = ((1, 350), (0.71, 200), (0.5, 120), (0.35, 60))
"""The scale and the maximum feature count of each level."""
_QUERY_PYRAMID_SIZES = 400 / 2 ** (np.arange(11) / 3)
"""The square root of each level's area. Three levels per octave approximate any thumbnail level."""
_MAX_FEATURES_PER_QUERY_LEVEL = 260
_MIN_PIXELS_PER_FEATURE = 50
_MAX_UPSCALE_FACTOR = 2

_NON_MAXIMUM_SUPPRESSION_KERNEL = np.ones((3, 3), np.uint8)
_SAMPLE_STEPS = np.linspace(-1, 1, 7)
_SAMPLE_GRID = (_SAMPLE_STEPS + 1j * _SAMPLE_STEPS[:, None]).ravel()
_PATCH_OFFSETS = (_PATCH_RADIUS * _SAMPLE_GRID[abs(_SAMPLE_GRID) < 1.06]).astype(np.complex64)
"""The descriptor's sampling pattern: the grid points within a disk."""


class LocalFeatures(NamedTuple):
    keypoints: np.ndarray
    orientations: np.ndarray
    """The direction of each keypoint's intensity gradient, with its scale as the magnitude."""
    descriptors: np.ndarray
    """Rows with zero mean and unit norm, so a dot product is a normalized cross-correlation."""


_EMPTY_FEATURES = LocalFeatures(
    np.empty(0, np.complex64),
    np.empty(0, np.complex64),
    np.empty((0, len(_PATCH_OFFSETS)), np.float32),
)


def to_grayscale(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)


def apply_gaussian_blur(pixels: np.ndarray, sigma: float) -> np.ndarray:
    kernel_size = 2 * round(2.7 * sigma) + 1  # OpenCV's default is 1.5 times as large.
    return cv2.GaussianBlur(pixels, (kernel_size, kernel_size), sigma)


def to_xy_points(points: np.ndarray) -> np.ndarray:
    """Convert complex `points` to OpenCV's layout, which has a last axis of (x, y)."""
    return np.ascontiguousarray(points, np.complex64).view(np.float32).reshape(*points.shape, 2)


def extract_thumbnail_features(pixels: np.ndarray) -> LocalFeatures:
    return _extract_pyramid_features(pixels, _THUMBNAIL_PYRAMID)


def extract_query_features(pixels: np.ndarray) -> LocalFeatures:
    query_size = np.sqrt(pixels.shape[0] * pixels.shape[1])
    level_sizes = _QUERY_PYRAMID_SIZES[_MAX_UPSCALE_FACTOR * query_size >= _QUERY_PYRAMID_SIZES]
    max_counts = np.minimum(
        _MAX_FEATURES_PER_QUERY_LEVEL, level_sizes**2 // _MIN_PIXELS_PER_FEATURE
    ).astype(int)
    return _extract_pyramid_features(pixels, zip(level_sizes / query_size, max_counts, strict=True))


def _extract_pyramid_features(
    pixels: np.ndarray, levels: Iterable[tuple[float, int]]
) -> LocalFeatures:
    grayscale = to_grayscale(pixels)
    features = (_extract_level_features(grayscale, scale, max_count) for scale, max_count in levels)
    return LocalFeatures(*map(np.concatenate, zip(_EMPTY_FEATURES, *features, strict=True)))


def _extract_level_features(grayscale: np.ndarray, scale: float, max_count: int) -> LocalFeatures:
    """Return at most `max_count` features at `scale`, in the coordinates of `grayscale`."""
    height, width = (round(edge * scale) for edge in grayscale.shape)
    if min(height, width) <= 2 * _PATCH_RADIUS:
        return _EMPTY_FEATURES
    interpolation = cv2.INTER_AREA if scale <= 1 else cv2.INTER_CUBIC
    resized = cv2.resize(grayscale, (width, height), interpolation=interpolation)
    descriptor_image = apply_gaussian_blur(resized, 1)
    detector_image = apply_gaussian_blur(descriptor_image, 0.8)
    ys, xs, responses = _detect_keypoints(detector_image)
    if not len(xs):
        return _EMPTY_FEATURES

    gradients = _sample_gradients(apply_gaussian_blur(detector_image, 2.5), ys, xs)
    magnitudes = abs(gradients) + 1e-6
    cell_ids = ys // _GRID_CELL_SIZE * width + xs // _GRID_CELL_SIZE
    selected = _rank_keypoints(np.sqrt(responses * magnitudes), cell_ids)[:max_count]
    keypoints = (xs + 1j * ys)[selected].astype(np.complex64)
    directions = ((gradients + 1e-6) / magnitudes)[selected].astype(np.complex64)

    descriptors = _compute_descriptors(descriptor_image, keypoints, directions)
    pixel_center, scale = 0.5 + 0.5j, float(scale)
    return LocalFeatures(
        (keypoints + pixel_center) / scale - pixel_center, directions / scale, descriptors
    )


def _detect_keypoints(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the y, x and value of each local maximum of the Hessian's determinant."""
    xx, yy, xy = (cv2.Sobel(image, -1, *order) for order in ((2, 0), (0, 2), (1, 1)))
    response = xx * yy - xy * xy
    is_local_maximum = response == cv2.dilate(response, _NON_MAXIMUM_SUPPRESSION_KERNEL)
    is_keypoint = is_local_maximum & (response > _MIN_HESSIAN_RESPONSE)
    interior = is_keypoint[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH]
    interior_ys, interior_xs = divmod(np.flatnonzero(interior), interior.shape[1])
    ys, xs = interior_ys + _BORDER_WIDTH, interior_xs + _BORDER_WIDTH
    return ys, xs, response[ys, xs]


def _sample_gradients(image: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """Return the central differences at the given pixels, as dx + dy * 1j."""
    return image[ys, xs + 1] - image[ys, xs - 1] + 1j * (image[ys + 1, xs] - image[ys - 1, xs])


def _rank_keypoints(scores: np.ndarray, cell_ids: np.ndarray) -> np.ndarray:
    """Sort by score relative to the grid cell's mean, so low-contrast regions keep features."""
    cell_means = np.bincount(cell_ids, scores)[cell_ids] / np.bincount(cell_ids)[cell_ids]
    return np.argsort(-scores / (cell_means + 0.2 * scores.mean()))


def _compute_descriptors(
    image: np.ndarray, keypoints: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    sample_points = to_xy_points(keypoints[:, None] + directions[:, None] * _PATCH_OFFSETS)
    patches: np.ndarray = cv2.remap(
        image, sample_points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    patches -= patches.mean(axis=1, keepdims=True)
    patches /= np.linalg.norm(patches, axis=1, keepdims=True) + 1e-3
    return patches
