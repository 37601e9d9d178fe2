"""The query adapter: a model of how query photographs differ from their right images.

A residual is a query's unit vector minus that of its right image. The adapter subtracts their mean
from a query, suppresses their principal directions, and moves each confirmed image toward its own
photographs. It rescores a query's first candidates, so the stored vectors and the index stay as
they are.
"""

from typing import NamedTuple

import numpy as np

from serupa.indexer.search.rerankers.base import MAX_IDENTICAL_DISTANCE, CandidatePool, RerankQuery
from serupa.models.encoders.local_descriptors import normalize_rows

SHORTLIST_SIZE = 32

RANK, MATCH, SIMILARITY, OFFSET_GAIN, IS_CONFIRMED = range(FEATURE_COUNT := 5)
"""The columns of a candidate's features. The scales below give them weights of about 1."""
_MATCH_SCALE, _COSINE_SCALE = 35, 10

_MAX_DIRECTION_COUNT = 256
_MAX_SCATTER_SAMPLES = 2048
_SCATTER_PSEUDOCOUNT, _OFFSET_PSEUDOCOUNT = 20, 2
"""They shrink an estimate from few photographs toward zero."""


class Shortlist(NamedTuple):
    """A query's first distinct candidates in their untuned order, without an identical image."""

    query: np.ndarray
    ids: np.ndarray
    vectors: np.ndarray
    """Unit vectors, as `query` is."""
    match_scores: np.ndarray
    distances: np.ndarray


def build_shortlist(query: RerankQuery, pool: CandidatePool, distances: np.ndarray) -> Shortlist:
    """`distances` are what `apply_rerankers` returned for `pool`."""
    distinct_distances, first_rows = np.unique(distances, return_index=True)
    rows = first_rows[distinct_distances > MAX_IDENTICAL_DISTANCE][:SHORTLIST_SIZE]
    ids, min_score = pool.ids[rows], min(pool.match_scores.values(), default=0)
    match_scores = np.array([pool.match_scores.get(id_, min_score) for id_ in ids.tolist()])
    vectors = normalize_rows(np.vstack([query.vector, pool.vectors[rows]], dtype=np.float32))
    return Shortlist(vectors[0], ids, vectors[1:], match_scores, distances[rows])


class QueryAdapter(NamedTuple):
    center: np.ndarray
    """The mean of the images that compete for the queries."""
    mean_residual: np.ndarray
    directions: np.ndarray
    """The residuals' principal directions, as rows."""
    variances: np.ndarray
    """Along each direction, as a fraction of the total."""
    confirmed_ids: np.ndarray
    """The right images' ids, ascending."""
    offsets: np.ndarray
    """The step of each of `confirmed_ids` toward its own photographs."""

    @staticmethod
    def fit(residuals: np.ndarray, answer_ids: np.ndarray, center: np.ndarray) -> QueryAdapter:
        """Fit to a row of `residuals` for each of `answer_ids`. There may be none."""
        mean_residual = residuals.sum(axis=0) / (len(residuals) + 1)
        deviations = residuals - mean_residual
        confirmed_ids, inverse_indices, counts = np.unique(
            answer_ids, return_inverse=True, return_counts=True
        )
        offsets = np.zeros((len(confirmed_ids), len(center)), np.float32)
        for index, deviation in zip(inverse_indices.tolist(), deviations, strict=True):
            offsets[index] += deviation
        offsets /= (counts + _OFFSET_PSEUDOCOUNT)[:, None]
        directions, variances = _compute_principal_directions(deviations)
        return QueryAdapter(center, mean_residual, directions, variances, confirmed_ids, offsets)

    def compute_features(self, shortlist: Shortlist, ridges: np.ndarray) -> np.ndarray:
        """Return the features with the shape (ridge, candidate, FEATURE_COUNT).

        A smaller ridge suppresses the directions more.
        """
        count = len(shortlist.ids)
        is_confirmed = is_in_sorted(shortlist.ids, self.confirmed_ids)
        offsets = self.offsets[np.searchsorted(self.confirmed_ids, shortlist.ids[is_confirmed])]
        moved_vectors = shortlist.vectors[is_confirmed] + offsets
        points = np.vstack([shortlist.query - self.mean_residual, shortlist.vectors, moved_vectors])
        cosines = _COSINE_SCALE * self._compute_whitened_cosines(points - self.center, ridges)

        features = np.zeros((len(ridges), count, FEATURE_COUNT))
        features[..., RANK] = compute_rank_feature(count)
        features[..., MATCH] = _MATCH_SCALE * shortlist.match_scores
        features[..., SIMILARITY] = similarities = cosines[:, :count]
        features[:, is_confirmed, OFFSET_GAIN] = cosines[:, count:] - similarities[:, is_confirmed]
        features[..., IS_CONFIRMED] = is_confirmed
        return features

    def _compute_whitened_cosines(self, points: np.ndarray, ridges: np.ndarray) -> np.ndarray:
        """Return the cosine between the first of `points` and each other one, for each ridge."""
        coordinates = (points @ self.directions.T).astype(np.float64)
        suppression = self.variances / (self.variances + ridges[:, None])
        points = points.astype(np.float64)
        products = points @ points[0] - suppression @ (coordinates * coordinates[0]).T
        squared_norms = np.square(points).sum(axis=1) - suppression @ np.square(coordinates).T
        norms = np.sqrt(np.maximum(squared_norms, 1e-12))
        return (products / (norms * norms[:, :1]))[:, 1:].clip(-1, 1)


def compute_rank_feature(candidate_count: int) -> np.ndarray:
    return -np.log1p(np.arange(candidate_count))


def is_in_sorted(ids: np.ndarray, sorted_ids: np.ndarray) -> np.ndarray:
    """Like `np.isin`, in logarithmic time."""
    return np.searchsorted(sorted_ids, ids, "right") > np.searchsorted(sorted_ids, ids)


def _compute_principal_directions(deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the directions as rows, and their shrunken fractions of the total variance."""
    if len(deviations) > _MAX_SCATTER_SAMPLES:
        deviations = np.random.default_rng(0).choice(deviations, _MAX_SCATTER_SAMPLES, False)
    # The smaller of the two Gram matrices has the same eigenvalues, and is quicker than an SVD.
    is_wide = len(deviations) < deviations.shape[1]
    matrix = (deviations if is_wide else deviations.T).astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix @ matrix.T)
    total = max(eigenvalues.sum(), 1e-12)
    selected = np.flatnonzero(eigenvalues > 1e-8 * total)[-_MAX_DIRECTION_COUNT:]
    directions = eigenvectors[:, selected].T
    if is_wide:
        directions = normalize_rows(directions @ matrix)
    shrinkage = len(deviations) / (len(deviations) + _SCATTER_PSEUDOCOUNT)
    return np.ascontiguousarray(directions, np.float32), shrinkage * eigenvalues[selected] / total
