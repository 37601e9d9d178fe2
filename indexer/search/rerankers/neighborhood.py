"""Reranks candidates by their similarities to each other: the first step of `ranking=context`.

It needs no training, and has three steps:

1. Partial mean-centering removes most of what the candidates share.
2. Whitening by the scatter between neighbors suppresses the directions in which probable matches
   differ, as discriminative whitening does (Mikolajczyk and Matas, 2007; Radenović et al., 2018).
3. Diffusion on the kNN graph (Zhou et al., 2003; Iscen et al., 2017) favors the candidates whose
   neighborhood resembles that of the query's best matches.

All three work on the Gram matrix of cosines, so their cost hardly depends on the dimension.
"""

import numpy as np

from serupa.indexer.search.blas import use_single_blas_thread
from serupa.indexer.search.rerankers.base import MAX_IDENTICAL_DISTANCE, CandidatePool, RerankQuery
from serupa.models.encoders.metric import Metric

_MIN_DISTINCT_CANDIDATES = 20
"""A smaller pool gives unreliable statistics, and keeps its distances."""
_CENTERING_FRACTION = 0.7
_WHITENING_NEIGHBOR_COUNT = 5
_DIFFUSION_NEIGHBOR_COUNT = 8
_MUTUAL_EDGE_WEIGHT, _ONE_WAY_EDGE_WEIGHT = 2, 0.3
_RIDGE_FRACTION, _MIN_RIDGE = 0.008, 1e-3
_NEIGHBORHOOD_WEIGHT, _INPUT_DISTANCE_WEIGHT = 2.5, 0.01


def rerank_by_neighborhood(query: RerankQuery, candidates: CandidatePool) -> np.ndarray:
    """Return new distances with the same maximum. Ties and distances of 0 are preserved."""
    distances, first_rows, inverse_indices = np.unique(
        candidates.distances, return_index=True, return_inverse=True
    )
    differs = distances > MAX_IDENTICAL_DISTANCE
    if differs.sum() >= _MIN_DISTINCT_CANDIDATES:
        vectors = candidates.vectors[first_rows[differs]]
        points = np.vstack([query.vector, vectors], dtype=np.float32)
        with use_single_blas_thread():
            cosines = _compute_centered_cosines(points, query.metric)
            scores = _compute_scores(cosines, distances[differs], query.metric)
        distances[differs] = scores / scores.max() * distances[-1]
    return distances[inverse_indices]


def _compute_centered_cosines(points: np.ndarray, metric: Metric) -> np.ndarray:
    """Return the cosines between all `points`, partially centered. Row 0 is the query."""
    gram = points @ points.T
    gram /= max(gram.max(), np.finfo(np.float32).tiny)
    if metric == "cosine":
        gram = _normalize_gram(gram)
    offsets = _CENTERING_FRACTION * gram[1:].mean(axis=0)
    return _normalize_gram(
        gram - offsets - offsets[:, None] + _CENTERING_FRACTION * offsets[1:].mean()
    )


def _compute_scores(cosines: np.ndarray, distances: np.ndarray, metric: Metric) -> np.ndarray:
    """Return each candidate's unscaled distance. `distances` are distinct and ascending."""
    whitened = _whiten_cosines(cosines)
    direct_distances = np.maximum(1 - whitened[0, 1:], 0)
    similarities = _compute_diffusion_similarity(whitened[1:, 1:], whitened[0, 1:])
    neighborhood_distances = np.maximum(1 - similarities, 0)
    # A near-duplicate of the query is a match whatever its neighborhood is.
    uncertainty = np.minimum(distances / distances[_DIFFUSION_NEIGHBOR_COUNT], 1) ** 2
    scores = (
        direct_distances
        + _NEIGHBORHOOD_WEIGHT * uncertainty * neighborhood_distances
        + _INPUT_DISTANCE_WEIGHT * distances / distances[-1]
    )
    # Neighborhoods mislead where each object has one image. So the nearest candidate stays first,
    # unless another is the nearest both before and after whitening.
    best = direct_distances.argmin()
    first = best if metric == "cosine" and best == cosines[0, 1:].argmax() else 0
    scores[first] = min(scores[first], np.delete(scores, first).min() * distances[0] / distances[1])
    return scores


def _whiten_cosines(cosines: np.ndarray) -> np.ndarray:
    """Return the cosines after ridge-regularized whitening by the scatter between neighbors."""
    affinity = np.pad(_build_knn_affinity(cosines[1:, 1:], _WHITENING_NEIGHBOR_COUNT), (1, 0))
    laplacian = np.diag(affinity.sum(axis=1)) - affinity
    scatter = cosines @ laplacian
    scatter /= max(_RIDGE_FRACTION * np.trace(scatter), _MIN_RIDGE)
    identity = np.eye(len(affinity), dtype=np.float32)
    return _normalize_gram(np.linalg.solve(scatter + identity, cosines))


def _compute_diffusion_similarity(cosines: np.ndarray, query_cosines: np.ndarray) -> np.ndarray:
    """Return the cosine between each candidate and the expanded query, after two diffusion steps.

    The expanded query is the mean of the query's best matches, weighted by reciprocal rank.
    """
    affinity = _build_knn_affinity(cosines, _DIFFUSION_NEIGHBOR_COUNT)
    scale = affinity.sum(axis=1) ** -0.5
    transition = affinity * scale * scale[:, None]
    diffusion = transition @ transition
    best_rows = np.argsort(-query_cosines, kind="stable")[:_DIFFUSION_NEIGHBOR_COUNT]
    rank_weights = 1 / np.arange(1, _DIFFUSION_NEIGHBOR_COUNT + 1, dtype=np.float32)
    expanded_query = rank_weights @ diffusion[best_rows]
    smoothed = diffusion @ cosines
    squared_norms = np.einsum("ij,ij->i", smoothed, diffusion) * (
        expanded_query @ cosines @ expanded_query
    )
    return smoothed @ expanded_query / np.sqrt(np.maximum(squared_norms, 1e-12))


def _build_knn_affinity(cosines: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return the symmetric affinity matrix of the kNN graph."""
    thresholds = np.sort(cosines, axis=1)[:, -neighbor_count - 1, None]
    is_neighbor = cosines >= thresholds
    np.fill_diagonal(is_neighbor, False)
    weights = np.array([0, _ONE_WAY_EDGE_WEIGHT, _MUTUAL_EDGE_WEIGHT], np.float32)
    return weights.take(np.add(is_neighbor, is_neighbor.T, dtype=np.intp))


def _normalize_gram(gram: np.ndarray) -> np.ndarray:
    """Convert a matrix of inner products to cosines."""
    scale = np.maximum(np.diag(gram), 1e-12) ** -0.5
    return gram * scale * scale[:, None]
