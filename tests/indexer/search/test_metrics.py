"""Exact distances, against SciPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from serupa.indexer.search.metrics import compute_distances


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "manhattan", "braycurtis"])
@given(
    seed=st.integers(0, 1000), dimension=st.integers(2, 70), scale=st.sampled_from([1e-6, 1, 1e6])
)
def test_distances_equal_scipys(metric, seed, dimension, scale):
    vectors = np.float32(np.random.default_rng(seed).normal(size=(6, dimension)) * scale)
    distances = compute_distances(vectors[:2], vectors, metric)
    expected = cdist(vectors[:2], vectors, "cityblock" if metric == "manhattan" else metric)
    assert distances == pytest.approx(expected, rel=1e-9, abs=1e-12)
    assert distances[0, 0] == distances[1, 1] == 0
