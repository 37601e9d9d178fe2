"""Exact distances as SciPy defines them, but finite for every pair of vectors."""

from collections.abc import Callable

import numpy as np

from serupa.models.encoders.metric import Metric

_MAX_DISTANCE = float(np.finfo(np.float32).max)
_COSINE_TOLERANCE = 1e-12
"""A smaller cosine distance is rounding error, such as from another order of summation."""


def _compute_euclidean(query: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    differences = vectors - query
    return np.sqrt(np.einsum("ij,ij->i", differences, differences))


def _compute_manhattan(query: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.abs(vectors - query).sum(axis=1)


def _compute_braycurtis(query: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = _compute_manhattan(query, vectors) / _compute_manhattan(-query, vectors)
    return np.nan_to_num(ratios, nan=0, posinf=_MAX_DISTANCE)


def _compute_cosine(query: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors) * np.einsum("i,i", query, query))
    cosines = np.einsum("ij,j->i", vectors, query) / np.where(norms > 0, norms, 1)
    distances = (1 - cosines).clip(0, 2)
    distances[distances < _COSINE_TOLERANCE] = 0
    if not query.any():
        distances[~vectors.any(axis=1)] = 0
    return distances


_DISTANCE_FUNCTIONS: dict[Metric, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cosine": _compute_cosine,
    "euclidean": _compute_euclidean,
    "manhattan": _compute_manhattan,
    "braycurtis": _compute_braycurtis,
}


def compute_distances(queries: np.ndarray, vectors: np.ndarray, metric: Metric) -> np.ndarray:
    """Return a row of float64 distances for each query. Equal vectors, even zero, are at 0."""
    compute_row, vectors = _DISTANCE_FUNCTIONS[metric], np.asarray(vectors, np.float64)
    return np.stack([compute_row(query, vectors) for query in queries.astype(np.float64)])
