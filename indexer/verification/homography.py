"""Estimates the homography from a reference image (a thumbnail) to a query.

Feature correspondences vote for each other by geometric consistency, and RANSAC fits an affine
hypothesis to each consensus set. Lucas-Kanade tracking and a RANSAC homography then refine it.
"""

from typing import NamedTuple

import cv2
import numpy as np

from serupa.indexer.verification.features import (
    LocalFeatures,
    apply_gaussian_blur,
    to_grayscale,
    to_xy_points,
)

MAX_TRACKED_POINTS = 150

# Consistency voting. Distances are in pixels of the reference.
_MAX_CORRESPONDENCES = 240
_ABSOLUTE_POSITION_TOLERANCE = 2
_RELATIVE_POSITION_TOLERANCE = 0.25
_TRANSFORM_TOLERANCE = 0.33
_MIN_VOTER_DISTANCE = 4

# Hypotheses
_MAX_HYPOTHESES = 3
"""A repeated pattern has several consistent alignments."""
_MIN_VOTES = 2
_MIN_AFFINE_POINTS = 7
"""Fewer points are fitted with a similarity transform only."""
_AFFINE_THRESHOLD_PIXELS = 3.5
_RANSAC_MAX_ITERATIONS = 200
_MAX_ANISOTROPY = 3.5
_MIN_SCALE = 0.1

# Refinement
_REFINEMENT_ITERATIONS = 3
_QUERY_OVERSAMPLING = 1.3
"""The query's resolution before warping, relative to that of the reference."""
_TRACKING_WINDOW_SIZE = (13, 13)
_TRACKING_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.05)
_MAX_TRACKING_ERROR = 24
_MIN_INLIERS = 6
_HOMOGRAPHY_THRESHOLD_PIXELS = 2.0


class Homography(NamedTuple):
    matrix: np.ndarray
    """Maps reference coordinates to query coordinates."""
    centroid: np.ndarray
    """The mean of the reference points to which it was fitted."""

    @property
    def jacobian(self) -> np.ndarray:
        """The 2 x 2 derivative at `centroid`."""
        mapped = self.matrix @ [*self.centroid, 1]
        perspective_term = np.outer(mapped[:2] / mapped[2], self.matrix[2, :2])
        return (self.matrix[:2, :2] - perspective_term) / mapped[2]

    @property
    def is_plausible(self) -> bool:
        """False for a reflection, and for extreme foreshortening or downscaling."""
        jacobian = self.jacobian
        if not np.isfinite(jacobian).all() or np.linalg.det(jacobian) <= 0:
            return False
        max_scale, min_scale = np.linalg.svd(jacobian, compute_uv=False)
        return bool(min_scale > max(_MIN_SCALE, max_scale / _MAX_ANISOTROPY))


class Correspondences(NamedTuple):
    reference_points: np.ndarray
    query_points: np.ndarray
    relative_transforms: np.ndarray
    """The rotation and scale that each correspondence implies, as a complex number."""
    consistency_matrix: np.ndarray
    """Element [i, j] is True if the transform of correspondence i predicts correspondence j."""

    @property
    def max_votes(self) -> int:
        return int(self.consistency_matrix.sum(axis=1).max(initial=0))

    def generate_hypotheses(self) -> list[Homography]:
        """Fit a transform to each of the largest consensus sets, the largest first."""
        votes, hypotheses = self.consistency_matrix.sum(axis=1), []
        for _ in range(_MAX_HYPOTHESES):
            if votes.max(initial=0) < _MIN_VOTES:
                break
            seed_index = votes.argmax()
            consensus = self.consistency_matrix[seed_index] | (np.arange(len(votes)) == seed_index)
            votes[consensus] = 0
            scale = abs(self.relative_transforms[seed_index])
            if hypothesis := self._fit_affine(consensus, scale):
                hypotheses.append(hypothesis)
        return hypotheses

    def _fit_affine(self, mask: np.ndarray, scale: float) -> Homography | None:
        """Fit an affine transform to the points in `mask`, or else a similarity transform."""
        reference_points = to_xy_points(self.reference_points[mask])
        query_points = to_xy_points(self.query_points[mask])
        estimators = [cv2.estimateAffine2D] if len(query_points) >= _MIN_AFFINE_POINTS else []
        threshold = _AFFINE_THRESHOLD_PIXELS * scale
        for estimate in (*estimators, cv2.estimateAffinePartial2D):
            matrix, _ = estimate(
                reference_points, query_points, None, cv2.RANSAC, threshold, _RANSAC_MAX_ITERATIONS
            )
            if matrix is None:
                continue
            homography = Homography(np.vstack([matrix, [0, 0, 1]]), reference_points.mean(axis=0))
            if homography.is_plausible:
                return homography
        return None


def match_features(reference: LocalFeatures, query: LocalFeatures) -> Correspondences:
    """Match descriptors, and test each pair of correspondences for geometric consistency."""
    reference_indices, query_indices = _match_descriptors(reference.descriptors, query.descriptors)
    reference_points = reference.keypoints[reference_indices]
    query_points = query.keypoints[query_indices]
    transforms = query.orientations[query_indices] / reference.orientations[reference_indices]

    inverse_transforms = (1 / transforms)[:, None]
    offsets = reference_points - reference_points[:, None]
    errors = abs((query_points - query_points[:, None]) * inverse_transforms - offsets)
    distances = abs(offsets)
    is_consistent = (
        (errors < _ABSOLUTE_POSITION_TOLERANCE + _RELATIVE_POSITION_TOLERANCE * distances)
        & (distances > _MIN_VOTER_DISTANCE)
        & (abs(transforms * inverse_transforms - 1) < _TRANSFORM_TOLERANCE)
    )
    return Correspondences(reference_points, query_points, transforms, is_consistent)


def _match_descriptors(reference: np.ndarray, query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of one-to-one nearest-neighbor matches, the most similar first."""
    if not len(query):
        return np.empty(0, int), np.empty(0, int)
    similarities = reference @ query.T
    nearest = similarities.argmax(axis=1)
    order = np.argsort(-similarities[np.arange(len(nearest)), nearest])
    # All repeats of a pattern have the same nearest neighbor, so keep only its best match.
    first_occurrences = np.sort(np.unique(nearest[order], return_index=True)[1])
    reference_indices = order[first_occurrences][:_MAX_CORRESPONDENCES]
    return reference_indices, nearest[reference_indices]


class AlignedPair(NamedTuple):
    """Both images in the thumbnail's frame, downscaled if the query has a lower resolution."""

    reference: np.ndarray
    query: np.ndarray
    overlap_mask: np.ndarray
    """True where the warped query covers the frame."""
    inlier_count: int
    query_area: float
    """The area of the whole query, in pixels of this frame."""
    to_thumbnail: np.ndarray
    """The homography from this frame to the thumbnail."""
    to_query: np.ndarray
    """The homography from this frame to the query."""


def make_scale_matrix(scale_x: float, scale_y: float) -> np.ndarray:
    """Return the homography of a resize, for coordinates whose integers are pixel centers."""
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.erode(mask.astype(np.uint8), np.ones((2 * radius + 1,) * 2))


def align_images(
    thumbnail: np.ndarray, query: np.ndarray, hypothesis: Homography
) -> AlignedPair | None:
    """Refine `hypothesis`, and warp `query` onto `thumbnail`. Returns None if tracking fails."""
    scale = np.sqrt(np.linalg.det(hypothesis.jacobian))
    reference, to_thumbnail = _downscale_image(thumbnail, scale)
    scaled_query, to_query = _downscale_image(query, _QUERY_OVERSAMPLING / scale)
    matrix = np.linalg.inv(to_query) @ hypothesis.matrix @ to_thumbnail
    normalized_reference = normalize_local_contrast(reference)
    query_mask = np.ones(scaled_query.shape[:2], np.uint8)

    def warp_to_reference(pixels: np.ndarray, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
        """Warp with the current value of `matrix`."""
        size, flags = normalized_reference.shape[::-1], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpPerspective(pixels, matrix, size, None, flags, border)

    for _ in range(_REFINEMENT_ITERATIONS):
        tracking_mask = erode_mask(warp_to_reference(query_mask, cv2.BORDER_CONSTANT), 3)
        normalized_query = normalize_local_contrast(warp_to_reference(scaled_query))
        result = _estimate_correction(normalized_reference, normalized_query, tracking_mask)
        if result is None:
            return None
        correction, inliers = result
        matrix = matrix @ correction
        homography = Homography(matrix, inliers.mean(axis=0))
        if not homography.is_plausible:
            return None
    return AlignedPair(
        reference=reference,
        query=warp_to_reference(scaled_query),
        overlap_mask=warp_to_reference(query_mask, cv2.BORDER_CONSTANT) > 0,
        inlier_count=len(inliers),
        query_area=query_mask.size / np.linalg.det(homography.jacobian),
        to_thumbnail=to_thumbnail,
        to_query=to_query @ matrix,
    )


def _downscale_image(pixels: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Resize by `min(1, scale)`, and return the result with its homography to `pixels`."""
    height, width = (max(1, round(edge * min(1, scale))) for edge in pixels.shape[:2])
    resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    return resized, make_scale_matrix(pixels.shape[1] / width, pixels.shape[0] / height)


def normalize_local_contrast(pixels: np.ndarray) -> np.ndarray:
    """Normalize the local mean and variance, because Lucas-Kanade assumes constant brightness."""
    grayscale = apply_gaussian_blur(to_grayscale(pixels), 0.8)
    high_pass = grayscale - apply_gaussian_blur(grayscale, 4)
    normalized = 128 + 48 * high_pass / np.sqrt(apply_gaussian_blur(high_pass**2, 4) + 30)
    return normalized.clip(0, 255).astype(np.uint8)


def _estimate_correction(
    reference: np.ndarray, query: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a RANSAC homography from `reference` to `query`, and its inliers in `reference`.

    The correspondences are Shi-Tomasi corners in `mask`, tracked by pyramidal Lucas-Kanade.
    """
    corners = cv2.goodFeaturesToTrack(
        reference, MAX_TRACKED_POINTS, qualityLevel=0.03, minDistance=5, mask=mask
    )
    if corners is None:
        return None
    tracked_corners, statuses, errors = cv2.calcOpticalFlowPyrLK(
        reference,
        query,
        corners,
        corners.copy(),
        winSize=_TRACKING_WINDOW_SIZE,
        maxLevel=1,
        criteria=_TRACKING_CRITERIA,
    )
    is_tracked = (statuses.ravel() > 0) & (errors.ravel() < _MAX_TRACKING_ERROR)
    if is_tracked.sum() < _MIN_INLIERS:
        return None
    reference_points = corners[is_tracked].reshape(-1, 2)
    matrix, inlier_mask = cv2.findHomography(
        reference_points,
        tracked_corners[is_tracked].reshape(-1, 2),
        cv2.RANSAC,
        _HOMOGRAPHY_THRESHOLD_PIXELS,
        maxIters=_RANSAC_MAX_ITERATIONS,
    )
    if matrix is None or inlier_mask.sum() < _MIN_INLIERS:
        return None
    return matrix, reference_points[inlier_mask.ravel() > 0]
