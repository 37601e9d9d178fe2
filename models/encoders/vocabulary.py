"""A text encoder's token embeddings, stored outside its graph and read one row at a time.

A row has a float16 scale for each group of 32 values, followed by the values in 4 bits each.
"""

from collections.abc import Callable, Sequence

import numpy as np

from serupa.models.encoders.nibbles import pack_nibbles, unpack_nibbles

_GROUP_SIZE = 32
_MAX_LEVEL = 7.5
_SCALE_DTYPE = np.dtype("<f2")

type VocabularyReader = Callable[[Sequence[range]], list[bytes]]
"""Returns the given byte ranges of a packed vocabulary."""


def pack_vocabulary(embeddings: np.ndarray) -> bytes:
    """Quantize rows of shape (token, channel). Consecutive results can be concatenated."""
    groups = embeddings.reshape(len(embeddings), -1, _GROUP_SIZE)
    scales = np.maximum(np.abs(groups).max(axis=2) / _MAX_LEVEL, 1e-6).astype(_SCALE_DTYPE)
    values = pack_nibbles(groups / scales[..., None]).reshape(len(embeddings), -1)
    return np.hstack([scales.view(np.uint8), values]).tobytes()


def read_token_embeddings(
    read_ranges: VocabularyReader, token_ids: Sequence[int], dimension: int
) -> np.ndarray:
    """Return the embeddings of `token_ids`, with the shape (token, `dimension`)."""
    scale_bytes = dimension // _GROUP_SIZE * _SCALE_DTYPE.itemsize
    row_bytes = scale_bytes + dimension // 2
    distinct_ids, inverse_indices = np.unique(token_ids, return_inverse=True)
    starts = (distinct_ids * row_bytes).tolist()
    data = b"".join(read_ranges([range(start, start + row_bytes) for start in starts]))
    rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
    scales = rows[:, :scale_bytes].copy().view(_SCALE_DTYPE)
    embeddings = unpack_nibbles(rows[:, scale_bytes:]) * scales.repeat(_GROUP_SIZE, axis=1)
    return embeddings[inverse_indices]
