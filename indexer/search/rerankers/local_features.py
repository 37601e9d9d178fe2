"""Reranks the first candidates by the local descriptors that they share with the query.

A global vector says what kind of thing an image shows. Mutual matches between patch tokens tell
the same instance from others of its kind.
"""

import numpy as np

from serupa.indexer.search.blas import use_single_blas_thread
from serupa.indexer.search.rerankers.base import MAX_IDENTICAL_DISTANCE, CandidatePool, RerankQuery
from serupa.models.encoders.local_descriptors import normalize_rows, score_mutual_matches

_RERANKED_COUNT = 16
_MATCH_WEIGHT = 3.5
_INPUT_DISTANCE_WEIGHT = 0.5


def rerank_by_local_features(query: RerankQuery, candidates: CandidatePool) -> np.ndarray:
    """Permute the first distances among their candidates. Ties and distances of 0 are preserved."""
    if not query.local_descriptors:
        return candidates.distances
    distances, first_rows, inverse_indices = np.unique(
        candidates.distances, return_index=True, return_inverse=True
    )
    indices = np.flatnonzero(distances > MAX_IDENTICAL_DISTANCE)[:_RERANKED_COUNT]
    if len(indices) > 1:
        rows = first_rows[indices]
        scores = compute_instance_scores(query, candidates, rows)
        scores -= _INPUT_DISTANCE_WEIGHT * distances[indices] / distances[-1]
        distances[indices[np.argsort(-scores, kind="stable")]] = distances[indices]
    return distances[inverse_indices]


def compute_instance_scores(
    query: RerankQuery, candidates: CandidatePool, rows: np.ndarray
) -> np.ndarray:
    """Return a score for each of `rows`, which is higher if it shows the query's instance."""
    vectors = candidates.vectors
    points = normalize_rows(np.vstack([query.vector, vectors[rows]]) - vectors.mean(axis=0))
    ids = candidates.ids[rows].tolist()
    descriptors = candidates.load_local_descriptors(ids)
    with use_single_blas_thread():
        match_scores = score_mutual_matches(query.local_descriptors, descriptors)
        candidates.match_scores.update(zip(ids, match_scores.tolist(), strict=True))
        return points[1:] @ points[0] + _MATCH_WEIGHT * match_scores
