"""Tells an object from its variants, by comparing the query only where they differ.

Two flavors of one juice share a logo and a layout, so either verifies against the other.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import cv2
import numpy as np

from serupa.indexer.verification.evidence import Evidence
from serupa.indexer.verification.features import apply_gaussian_blur
from serupa.indexer.verification.homography import AlignedPair, normalize_local_contrast
from serupa.indexer.verification.photometric import (
    MIN_MATCHING_NCC,
    compare_colors,
    compute_local_ncc,
    fill_convex_hull,
    is_grayscale,
    remove_specks,
)

_MAX_DIFFERING_NCC = 0.5
_MIN_SHARED_PIXELS = 300
"""Two candidates that share fewer are different objects in view, not variants."""
_MIN_DIFFERING_FRACTION = 0.2
"""Two candidates that differ in less count as photographs of one object."""
_MIN_NEAR_DUPLICATE_AGREEMENT, _MIN_NEAR_DUPLICATE_DIFFERING_FRACTION = 0.7, 0.03
"""Two candidates that agree this well align exactly, so a smaller solid difference is real."""

_FLOW_PATCH_SIZE, _FLOW_PATCH_STRIDE = 16, 6
_MAX_FLOW_PIXELS = 8
_FLOW_SIGMA = 4


def add_variant_evidence(
    evidence: Evidence, pair: AlignedPair, mask: np.ndarray, competitors: Iterable[AlignedPair]
) -> Evidence:
    """Return `evidence` with its `coverage`, and its `distinctness` from `competitors`.

    `mask` has the object's textured pixels. Coverage rejects a variant that isn't in the
    collection, and distinctness one that is.
    """
    is_matching = mask & (_correlate_after_flow(pair.reference, pair.query) > MIN_MATCHING_NCC)
    agreements = [
        agreement
        for competitor in competitors
        for agreement in _compare_at_differences(pair, competitor, mask, is_matching)
    ]
    return replace(
        evidence,
        coverage=evidence.extent * float(is_matching[mask].mean()),
        distinctness=float(min(agreements, default=1)),
    )


def _compare_at_differences(
    pair: AlignedPair, competitor: AlignedPair, mask: np.ndarray, is_matching: np.ndarray
) -> Iterator[float]:
    """Yield the query's agreement with `pair` where a variant differs in detail, and in color."""
    competitor_pixels = cv2.warpPerspective(
        competitor.reference,
        np.linalg.inv(competitor.to_query) @ pair.to_query,
        pair.reference.shape[1::-1],
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    ncc = _correlate_after_flow(pair.reference, competitor_pixels)
    shared, differs = mask & (ncc > MIN_MATCHING_NCC), mask & (ncc < _MAX_DIFFERING_NCC)
    if shared.sum() < _MIN_SHARED_PIXELS:
        return
    if differs.sum() >= _MIN_DIFFERING_FRACTION * mask.sum():
        yield is_matching[differs].mean()
    if shared.sum() < _MIN_NEAR_DUPLICATE_AGREEMENT * mask.sum() or not is_matching.any():
        return
    # Where much of the object doesn't match, it may be occluded or on another face.
    is_whole = is_matching.sum() >= _MIN_NEAR_DUPLICATE_AGREEMENT * mask.sum()
    visible = fill_convex_hull(mask) if is_whole else _get_solid_hull(is_matching)
    min_pixel_count = _MIN_NEAR_DUPLICATE_DIFFERING_FRACTION * mask.sum()
    if (differs := remove_specks(differs & visible)).sum() >= min_pixel_count:
        yield is_matching[differs].mean()
    if not any(map(is_grayscale, (pair.reference, pair.query, competitor_pixels))):
        differs = fill_convex_hull(shared) & visible
        differs[differs] = ~compare_colors(pair.reference, competitor_pixels, differs, shared)
        if (differs := remove_specks(differs)).sum() >= min_pixel_count:
            yield compare_colors(pair.reference, pair.query, differs, is_matching).mean()


def _get_solid_hull(mask: np.ndarray) -> np.ndarray:
    solid = remove_specks(mask)
    return fill_convex_hull(solid) if solid.any() else solid


def _correlate_after_flow(reference: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the local NCC, after a smooth optical flow has corrected what a homography can't."""
    if min(reference.shape[:2]) >= 2 * _FLOW_PATCH_SIZE:
        estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        estimator.setFinestScale(0)
        estimator.setPatchSize(_FLOW_PATCH_SIZE)
        estimator.setPatchStride(_FLOW_PATCH_STRIDE)
        estimator.setVariationalRefinementIterations(0)
        first, second = map(normalize_local_contrast, (reference, other))
        flow = estimator.calc(first, second, np.empty(0))
        flow = apply_gaussian_blur(flow.clip(-_MAX_FLOW_PIXELS, _MAX_FLOW_PIXELS), _FLOW_SIGMA)
        ys, xs = np.indices(first.shape, np.float32)
        other = cv2.remap(
            other,
            xs + flow[..., 0],
            ys + flow[..., 1],
            cv2.INTER_LINEAR,
            None,
            cv2.BORDER_REPLICATE,
        )
    return compute_local_ncc(reference, other)[1]
