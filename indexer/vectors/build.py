"""Builds a flat index for a small collection, and a calibrated IVF index for a large one.

The IVF index uses 4-bit product quantization (Jégou et al., 2011) with fast scan (André et al.,
2015), or else 8-bit scalar quantization.
"""

import logging
from collections.abc import Iterable
from math import isqrt
from typing import Protocol

import faiss
import numpy as np
from joblib import cpu_count

from serupa.indexer.vectors.calibration import RecallCalibrator
from serupa.indexer.vectors.faiss_utils import (
    VectorBlock,
    add_vector_blocks,
    compute_padded_dimension,
    create_flat_index,
    get_faiss_metric,
    to_faiss_vectors,
    use_faiss_threads,
)
from serupa.indexer.vectors.ids import VectorIdMapper
from serupa.indexer.vectors.index import IvfSearchParams, VectorIndex
from serupa.models.encoders.metric import Metric

MAX_FLAT_INDEX_VALUES = 24_000_000
"""Vectors times dimension. A flat index of this size takes 100 MB, and a few ms to scan."""

_TRAINING_VECTORS_PER_LIST = 40

log = logging.getLogger("serupa")


class VectorProvider(Protocol):
    """The vectors to index, which need not fit in memory."""

    dimension: int
    id_mapper: VectorIdMapper

    def count_vectors(self) -> int: ...

    def list_ids(self) -> np.ndarray: ...

    def get_vectors(self, ids: np.ndarray) -> np.ndarray: ...

    def iter_blocks(self) -> Iterable[VectorBlock]: ...


def build_vector_index(provider: VectorProvider, metric: Metric) -> VectorIndex:
    """Return a flat index, or beyond MAX_FLAT_INDEX_VALUES a compressed one if it calibrates."""
    vector_count, dimension = provider.count_vectors(), compute_padded_dimension(provider.dimension)
    if vector_count * dimension > MAX_FLAT_INDEX_VALUES:
        log.info("Building a compressed index of %s vectors.", f"{vector_count:,}")
        with use_faiss_threads(cpu_count()):
            if compressed_index := _build_compressed_index(provider, metric):
                return compressed_index
    flat_index = create_flat_index(dimension, get_faiss_metric(metric))
    add_vector_blocks(flat_index, provider.iter_blocks(), metric)
    return VectorIndex(metric, provider.id_mapper, IvfSearchParams(), flat_index)


def _build_compressed_index(provider: VectorProvider, metric: Metric) -> VectorIndex | None:
    """Return an index with the smallest encoding that reaches the target recall, if any does."""
    ids = provider.list_ids()
    nlist = min(isqrt(len(ids)), len(ids) // _TRAINING_VECTORS_PER_LIST + 1)
    training_ids = np.random.default_rng(0).permutation(ids)[: nlist * _TRAINING_VECTORS_PER_LIST]
    training_rows = np.concatenate(
        [
            to_faiss_vectors(provider.get_vectors(batch), metric)
            for batch in np.array_split(training_ids, _TRAINING_VECTORS_PER_LIST)
        ]
    )
    dimension = training_rows.shape[1]
    for encoding in (f"PQ{dimension // 2}x4fsr", "SQ8"):
        index = faiss.index_factory(dimension, f"IVF{nlist},{encoding}")
        index.cp.min_points_per_centroid = 1
        index.train(training_rows)
        calibrator = RecallCalibrator(training_rows, metric)
        for block_ids, vectors in provider.iter_blocks():
            rows = to_faiss_vectors(vectors, metric)
            index.add_with_ids(rows, block_ids)
            calibrator.update_ground_truth(rows, block_ids)
        if search_params := calibrator.find_cheapest_params(index):
            return VectorIndex(metric, provider.id_mapper, search_params, index)
    return None


def has_outgrown_index(index: VectorIndex, count_at_build: int, vector_count: int) -> bool:
    """Return whether `vector_count` has passed the flat limit, or doubled from beyond it."""
    max_flat_count = MAX_FLAT_INDEX_VALUES / index.base_index.d
    limit = max_flat_count if count_at_build <= max_flat_count else 2 * count_at_build
    return bool(vector_count > limit)
