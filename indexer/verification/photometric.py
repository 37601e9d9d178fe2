"""Photometric verification of an aligned pair, by local normalized cross-correlation (NCC).

Geometric inliers alone are insufficient, because different products can share a logo.
"""

from typing import NamedTuple

import cv2
import numpy as np

from serupa.indexer.verification.evidence import Evidence
from serupa.indexer.verification.features import apply_gaussian_blur, to_grayscale
from serupa.indexer.verification.homography import AlignedPair, erode_mask

# Gaussian sigmas, in pixels: of the band-pass filter, and of the NCC window.
_LOW_PASS_SIGMA = 0.8
_HIGH_PASS_SIGMA = 2.5
_WINDOW_SIGMA = 3.5

_MIN_CLOSE_NCC = 0.88
MIN_MATCHING_NCC = 0.75
_MIN_CORRELATED_NCC = 0.3
_TEXTURE_VARIANCE_THRESHOLD = 4**2

# Masks, in pixels.
_MIN_AREA = 500
_OVERLAP_MARGIN = 4
_OPENING_RADIUS = 3

_MAX_WHITE_BALANCE_GAIN = 1.25
_MAX_SATURATION_GAIN = 1.5
_MAX_CHROMA_DISTANCE = 0.14

_BACKGROUND_TOLERANCE = 8
_MIN_UNIFORM_BORDER_FRACTION = 0.6


class VerificationResult(NamedTuple):
    evidence: Evidence
    polygon: np.ndarray
    """The vertices of the shared region, in the frame of the aligned pair."""
    object_mask: np.ndarray
    """The textured pixels that belong to the object, and not to its surroundings."""


def verify_alignment(pair: AlignedPair, has_color: bool) -> VerificationResult | None:
    """Measure the evidence for `pair`. Returns None if the matching area is too small."""
    foreground = _compute_foreground_mask(pair.reference)
    overlap = pair.overlap_mask & foreground
    interior = erode_mask(overlap, _OVERLAP_MARGIN) > 0
    if interior.sum() < _MIN_AREA:
        return None
    variance, ncc = compute_local_ncc(pair.reference, pair.query)
    # The percentile lowers the threshold for a low-contrast image.
    min_variance = min(_TEXTURE_VARIANCE_THRESHOLD, np.percentile(variance[interior], 75) / 4)
    textured = interior & (variance > min_variance)
    matching = textured & (ncc > MIN_MATCHING_NCC)
    matching_regions = remove_specks(matching)
    if matching.sum() < _MIN_AREA or not matching_regions.any():
        return None

    hull = fill_convex_hull(matching_regions)
    correlated = textured & (ncc > _MIN_CORRELATED_NCC)
    center = textured & _compute_center_mask(overlap)
    evidence = Evidence(
        points=pair.inlier_count,
        extent=min(1.0, float(overlap.sum() / min(foreground.sum(), pair.query_area))),
        agreement=float(matching.sum() / textured.sum()),
        middle=float(matching[center].mean()) if center.any() else 0.0,
        solidity=float((matching & hull).sum() / (textured & hull).sum()),
        closeness=float((ncc[matching] > _MIN_CLOSE_NCC).mean()),
        colour=float(compare_colors(pair.reference, pair.query, correlated, correlated).mean())
        if has_color
        else 1.0,
    )
    # Without a studio background, only the center and the match are known to be the object.
    object_mask = textured & (hull | center) if foreground.all() else textured
    polygon = _fit_polygon(overlap if evidence.is_whole else hull)
    return VerificationResult(evidence, polygon, object_mask)


def is_grayscale(pixels: np.ndarray) -> bool:
    return bool(np.ptp(pixels[::4, ::4], axis=2).max() <= 2)


def remove_specks(mask: np.ndarray) -> np.ndarray:
    """Return the morphological opening of `mask`."""
    kernel = np.ones((2 * _OPENING_RADIUS + 1,) * 2)
    return cv2.dilate(erode_mask(mask, _OPENING_RADIUS), kernel) > 0


def fill_convex_hull(mask: np.ndarray) -> np.ndarray:
    vertices = cv2.convexHull(cv2.findNonZero(mask.astype(np.uint8)))
    return cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), vertices, [1]) > 0


def _fit_polygon(mask: np.ndarray) -> np.ndarray:
    """Return the (x, y) vertices of the convex hull of `mask`, simplified by Douglas-Peucker."""
    vertices = cv2.convexHull(np.argwhere(mask.T).astype(np.int32))
    return cv2.approxPolyDP(vertices, 1.5, closed=True).reshape(-1, 2)


def _compute_center_mask(mask: np.ndarray) -> np.ndarray:
    """Return the pixels whose distance from the boundary of `mask` exceeds half the maximum."""
    distances = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_C, 3)[1:-1, 1:-1]
    return distances > distances.max() / 2


def _compute_foreground_mask(pixels: np.ndarray) -> np.ndarray:
    """Exclude a uniform studio background, if there is one, since a query won't contain it."""
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    background_color = np.median(border, axis=0)
    is_background = abs(border - background_color).max(axis=1) < _BACKGROUND_TOLERANCE
    if is_background.mean() > _MIN_UNIFORM_BORDER_FRACTION:
        background = cv2.inRange(
            pixels,
            background_color - _BACKGROUND_TOLERANCE,
            background_color + _BACKGROUND_TOLERANCE,
        )
        foreground = cv2.morphologyEx(255 - background, cv2.MORPH_OPEN, np.ones((2, 2)))
        if foreground.any():
            return fill_convex_hull(foreground)
    return np.ones(pixels.shape[:2], bool)


def compute_local_ncc(reference: np.ndarray, query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the local variance of `reference` and its NCC with `query`, after a band-pass."""
    x, y = _apply_band_pass(reference), _apply_band_pass(query)
    xx, yy, xy = (apply_gaussian_blur(product, _WINDOW_SIGMA) for product in (x * x, y * y, x * y))
    return xx, xy / np.sqrt(xx * yy + 0.1)


def _apply_band_pass(pixels: np.ndarray) -> np.ndarray:
    """Return the difference of Gaussians of the grayscale image."""
    low_pass = apply_gaussian_blur(to_grayscale(pixels), _LOW_PASS_SIGMA)
    return low_pass - apply_gaussian_blur(low_pass, _HIGH_PASS_SIGMA)


def compare_colors(
    reference_pixels: np.ndarray,
    query_pixels: np.ndarray,
    mask: np.ndarray,
    calibration_mask: np.ndarray,
) -> np.ndarray:
    """Return whether both images have the same chroma, for each pixel of `mask`.

    The query is first corrected for exposure and, within limits, for white balance and saturation.
    The pixels of `calibration_mask` determine the first two.
    """
    reference, query = (
        apply_gaussian_blur(pixels.astype(np.float32), 1.5)
        for pixels in (reference_pixels, query_pixels)
    )
    reference_samples, query_samples = reference[calibration_mask], query[calibration_mask]
    whiteness = (reference_samples.min(axis=1) / 255) ** 2 + 1e-3
    channel_gains = (whiteness @ reference_samples + 1e-3) / (whiteness @ query_samples + 1e-3)
    exposure_gain = np.exp(np.log(channel_gains).mean())
    reference, query = reference[mask], query[mask]
    query *= exposure_gain * np.clip(
        channel_gains / exposure_gain, 1 / _MAX_WHITE_BALANCE_GAIN, _MAX_WHITE_BALANCE_GAIN
    )

    reference_chroma, query_chroma = _compute_chroma(reference), _compute_chroma(query)
    dot_products = (query_chroma * reference_chroma.conj()).real
    saturation_gains = dot_products / (abs(reference_chroma) ** 2 + 1e-6)
    saturation_gains = saturation_gains.clip(1 / _MAX_SATURATION_GAIN, _MAX_SATURATION_GAIN)
    distances = abs(query_chroma - saturation_gains * reference_chroma)
    return distances < _MAX_CHROMA_DISTANCE * np.sqrt(saturation_gains)


def _compute_chroma(colors: np.ndarray) -> np.ndarray:
    """Return each RGB row's opponent colors as a complex number, normalized by its brightness."""
    red, green, blue = colors.T
    return (red - green + 1j * ((red + green) / 2 - blue)) / (colors.max(axis=1) + 30)
