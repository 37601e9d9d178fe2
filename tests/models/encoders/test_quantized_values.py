"""The 4-bit formats of local descriptors and of the vocabulary, and mutual matching."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serupa.models.encoders.local_descriptors import (
    pack_local_descriptors,
    score_mutual_matches,
    unpack_local_descriptors,
)
from serupa.models.encoders.vocabulary import pack_vocabulary, read_token_embeddings


def normalize_vectors(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@given(seed=st.integers(0, 999))
def test_local_descriptors_survive_packing(seed):
    descriptors = normalize_vectors(np.random.default_rng(seed).normal(size=(88, 128)))
    packed = pack_local_descriptors(descriptors)
    assert len(packed) == 5632
    assert (unpack_local_descriptors(packed) * descriptors).sum(axis=1).min() > 0.97


@given(seed=st.integers(0, 999), candidate_count=st.integers(1, 4))
def test_mutual_match_scores_equal_a_direct_computation(seed, candidate_count):
    images = np.random.default_rng(seed).normal(size=(1 + candidate_count, 6, 128))
    images[1, :3] += 2 * images[0, 3:]
    packed = [pack_local_descriptors(image) for image in normalize_vectors(images)]
    unpacked = np.array([unpack_local_descriptors(data) for data in packed])
    query, *candidates = normalize_vectors(unpacked - unpacked[1:].mean(axis=(0, 1)))
    expected = [
        sum(
            max(cosine, 0) ** 3 / 6
            for (row, column), cosine in np.ndenumerate(cosines)
            if cosine == cosines[row].max() == cosines[:, column].max()
        )
        for cosines in (query @ candidate.T for candidate in candidates)
    ]
    assert score_mutual_matches(packed[0], packed[1:]) == pytest.approx(expected, abs=1e-5)
    assert not score_mutual_matches(packed[0], [*packed, b""]).any()


@given(token_ids=st.lists(st.integers(0, 49), min_size=1))
def test_vocabulary_rows_are_within_half_a_level(token_ids):
    embeddings = np.random.default_rng(0).normal(size=(50, 64)) * np.arange(50)[:, None]
    data = pack_vocabulary(embeddings[:20]) + pack_vocabulary(embeddings[20:])
    actual = read_token_embeddings(
        lambda ranges: [data[item.start : item.stop] for item in ranges], token_ids, 64
    )
    expected = embeddings[token_ids]
    tolerance = np.abs(expected).max(axis=1, keepdims=True) / 14.5 + 1e-5
    assert (np.abs(actual - expected) <= tolerance).all()
