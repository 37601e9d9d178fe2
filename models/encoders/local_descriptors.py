"""Local descriptors: a few unit vectors for the parts of an image, stored with 4 bits a value."""

from collections.abc import Sequence

import numpy as np

from serupa.models.encoders.nibbles import pack_nibbles, unpack_nibbles

LOCAL_DESCRIPTOR_DIMENSION = 128
"""Part of the stored format."""

_LEVELS_PER_DEVIATION = 2.7
_MATCH_EXPONENT = 3
"""Favors a few close matches over many loose ones, as the selective match kernel does."""


def pack_local_descriptors(descriptors: np.ndarray) -> bytes:
    """Quantize unit vectors of shape (token, LOCAL_DESCRIPTOR_DIMENSION)."""
    scale = _LEVELS_PER_DEVIATION * LOCAL_DESCRIPTOR_DIMENSION**0.5
    return pack_nibbles(descriptors * scale).tobytes()


def unpack_local_descriptors(data: bytes) -> np.ndarray:
    """Reverse `pack_local_descriptors`, for one image or for several that are concatenated."""
    packed = np.frombuffer(data, np.uint8).reshape(-1, LOCAL_DESCRIPTOR_DIMENSION // 2)
    return normalize_rows(unpack_nibbles(packed))


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each row to length 1, in place. A row of zeros stays as it is."""
    rows /= np.sqrt(np.maximum(np.einsum("ij,ij->i", rows, rows), 1e-12))[:, None]
    return rows


def score_mutual_matches(query: bytes, candidates: Sequence[bytes]) -> np.ndarray:
    """Return each candidate's similarity to `query`, from 0 to 1, by their mutual nearest pairs.

    The candidates' mean descriptor is subtracted first, which removes what they all share. If any
    candidate has no descriptors, all scores are 0.
    """
    if not all(candidates):
        return np.zeros(len(candidates), np.float32)
    descriptors = unpack_local_descriptors(b"".join([query, *candidates]))
    token_count = len(query) * 2 // LOCAL_DESCRIPTOR_DIMENSION
    descriptors -= descriptors[token_count:].mean(axis=0)
    normalize_rows(descriptors)
    cosines = descriptors[token_count:] @ descriptors[:token_count].T
    cosines = cosines.reshape(len(candidates), -1, token_count)
    nearest_query_tokens = cosines.argmax(axis=2)
    best_cosines = np.take_along_axis(cosines, nearest_query_tokens[..., None], axis=2)[..., 0]
    column_maxima = np.take_along_axis(cosines.max(axis=1), nearest_query_tokens, axis=1)
    mutual_cosines = np.maximum(best_cosines, 0) * (best_cosines == column_maxima)
    return (mutual_cosines**_MATCH_EXPONENT).sum(axis=1) / token_count
