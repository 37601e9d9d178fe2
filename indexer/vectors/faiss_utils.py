"""Adapts metrics and vectors to FAISS, and wraps its inverted lists and its thread count."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import faiss
import numpy as np

from serupa.indexer.vectors.ids import VectorIdMapper, is_in_dense
from serupa.models.encoders.metric import Metric

_FAISS_METRICS = {
    "cosine": faiss.METRIC_L2,
    "euclidean": faiss.METRIC_L2,
    "manhattan": faiss.METRIC_L1,
    "braycurtis": faiss.METRIC_BrayCurtis,
}
_DIMENSION_ALIGNMENT = 16

type VectorBlock = tuple[np.ndarray, np.ndarray]
"""Vector ids, and a row for each."""


def compute_padded_dimension(dimension: int) -> int:
    """Return `dimension` plus one extra column, rounded up to suit every quantizer."""
    return (dimension // _DIMENSION_ALIGNMENT + 1) * _DIMENSION_ALIGNMENT


def to_faiss_vectors(vectors: np.ndarray, metric: Metric) -> np.ndarray:
    """Return padded rows that `get_faiss_metric(metric)` orders as `metric` orders `vectors`."""
    count, dimension = vectors.shape
    rows = np.zeros((count, compute_padded_dimension(dimension)), np.float32)
    rows[:, :dimension] = vectors
    if metric == "cosine":
        # The extra column makes a zero vector orthogonal to every other.
        rows[:, dimension] = ~vectors.any(axis=1)
        rows /= np.abs(rows).max(axis=1, keepdims=True)
        faiss.normalize_L2(rows)
    elif metric == "braycurtis":
        rows[:, dimension] = 1e-30  # FAISS drops a pair whose denominator is zero.
    return rows


def get_faiss_metric(metric: Metric) -> int:
    return int(_FAISS_METRICS[metric])


def create_flat_index(dimension: int, faiss_metric: int) -> faiss.Index:
    return faiss.index_factory(dimension, "IDMap,Flat", faiss_metric)


def add_vector_blocks(index: faiss.Index, blocks: Iterable[VectorBlock], metric: Metric) -> None:
    for ids, vectors in blocks:
        index.add_with_ids(to_faiss_vectors(vectors, metric), ids)


# An index never changes once it is searched, so each entry stays valid for the index's lifetime.
_inverted_list_cache = WeakKeyDictionary[faiss.Index, tuple[np.ndarray, np.ndarray]]()


def compute_inverted_list_mask(
    index: faiss.Index, id_mapper: VectorIdMapper, content_ids: np.ndarray
) -> np.ndarray:
    """Return, for each inverted list, whether it has a vector of any of `content_ids`."""
    if index not in _inverted_list_cache:
        _inverted_list_cache[index] = _read_inverted_lists(index, id_mapper)
    listed_ids, sizes = _inverted_list_cache[index]
    mask, offsets = sizes > 0, np.cumsum(sizes) - sizes
    mask[mask] = np.logical_or.reduceat(is_in_dense(listed_ids, content_ids), offsets[mask])
    return mask


def _read_inverted_lists(
    index: faiss.Index, id_mapper: VectorIdMapper
) -> tuple[np.ndarray, np.ndarray]:
    """Return the content id of each vector, with the lists concatenated, and each list's size."""
    lists = index.invlists
    sizes = [lists.list_size(list_number) for list_number in range(index.nlist)]
    vector_ids = [
        faiss.rev_swig_ptr(lists.get_ids(list_number), size)
        for list_number, size in enumerate(sizes)
        if size
    ]
    return id_mapper.to_content_ids(np.concatenate(vector_ids)), np.array(sizes)


@contextmanager
def use_faiss_threads(thread_count: int) -> Iterator[None]:
    """Set this thread's OpenMP thread count, and restore it, since the caller may use FAISS too."""
    previous_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(thread_count)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(previous_count)
