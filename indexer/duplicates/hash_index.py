"""Finds perceptual hashes within a small Hamming distance, by multi-index hashing."""

from collections.abc import Iterator

import faiss
import numpy as np
from joblib import cpu_count

from serupa.indexer.vectors.faiss_utils import use_faiss_threads

_SUBSTRING_COUNT = 4
_SUBSTRING_BITS = 16
_MAX_HAMMING_DISTANCE = 10
_NEIGHBOR_COUNT = 8
_QUERY_BATCH_SIZE = 4096


def find_similar_hashes(hashes: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield (row, orientation, other_row) where `row` in that orientation is near `other_row`.

    `hashes` is uint8 with shape (images, orientations, 8). Two hashes are compared if one of their
    four substrings differs in at most one bit. That is guaranteed up to a Hamming distance of 7,
    and probable up to 10.
    """
    _, orientation_count, hash_bytes = hashes.shape
    index = faiss.IndexBinaryMultiHash(
        _SUBSTRING_COUNT * _SUBSTRING_BITS, _SUBSTRING_COUNT, _SUBSTRING_BITS
    )
    index.nflip = 1
    index.add(np.ascontiguousarray(hashes[:, 0]))
    queries = hashes.reshape(-1, hash_bytes)
    for start in range(0, len(queries), _QUERY_BATCH_SIZE):
        batch = queries[start : start + _QUERY_BATCH_SIZE]
        with use_faiss_threads(cpu_count()):
            distances, neighbors = index.search(batch, _NEIGHBOR_COUNT)
        is_match = (neighbors >= 0) & (distances <= _MAX_HAMMING_DISTANCE)
        query_indices = (start + np.nonzero(is_match)[0]).tolist()
        for query_index, other_row in zip(query_indices, neighbors[is_match].tolist(), strict=True):
            row, orientation = divmod(query_index, orientation_count)
            if row != other_row:
                yield row, orientation, other_row
