"""The adapter, the regression and the calibration scores, against independent computations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serupa.indexer.evaluation.confidence import score_confidences
from serupa.indexer.feedback.adapter import OFFSET_GAIN, SIMILARITY, QueryAdapter, Shortlist
from serupa.indexer.feedback.logit import fit_conditional_logit


def compute_cosines(query, vectors):
    return vectors @ query / np.linalg.norm(vectors, axis=1) / np.linalg.norm(query)


@given(count=st.integers(2, 30), dimension=st.integers(2, 20), seed=st.integers(0, 100))
def test_features_are_cosines_after_explicit_whitening(count, dimension, seed):
    rng, ridge = np.random.default_rng(seed), 0.01
    residuals = rng.normal(0.2, size=(count, dimension)).astype(np.float32)
    answer_ids = rng.integers(3, size=count)
    center, query, *vectors = rng.normal(size=(7, dimension)).astype(np.float32)
    shortlist = Shortlist(query, np.arange(5), np.array(vectors), np.zeros(5), np.arange(5))
    adapter = QueryAdapter.fit(residuals, answer_ids, center)
    [features] = adapter.compute_features(shortlist, np.array([ridge]))

    mean = residuals.sum(axis=0) / (count + 1)
    deviations = np.float64(residuals - mean)
    scatter = deviations.T @ deviations / np.square(deviations).sum() * count / (count + 20)
    whitening = np.linalg.cholesky(np.linalg.inv(np.eye(dimension) + scatter / ridge))
    offsets = [
        deviations[answer_ids == index].sum(axis=0) / (2 + (answer_ids == index).sum())
        for index in range(5)
    ]
    expected, expected_moved = (
        10 * compute_cosines((query - mean - center) @ whitening, (points - center) @ whitening)
        for points in (shortlist.vectors, shortlist.vectors + offsets)
    )
    assert features[:, SIMILARITY] == pytest.approx(expected, abs=0.01)
    assert features[:, OFFSET_GAIN] == pytest.approx(expected_moved - expected, abs=0.01)


def test_regression_recovers_the_weights_of_a_gumbel_choice():
    rng, expected = np.random.default_rng(0), np.array([2, -1, 0])
    features, offsets = rng.normal(size=(4000, 4, 3)), rng.normal(size=(4000, 4))
    utilities = features @ expected + offsets + rng.gumbel(size=(4000, 4))
    choices = np.eye(4)[utilities.argmax(axis=1)]
    weights, _ = fit_conditional_logit(features, offsets, choices, np.ones(4000), np.zeros(3), 0.1)
    assert weights == pytest.approx(expected, abs=0.12)


def test_calibration_scores():
    scores = score_confidences(np.array([0.25, 0.25, 0.9, 1]), np.array([1, 0, 0, 1], bool))
    assert scores.calibration_error == pytest.approx((0.25 + 0.45) / 2)
    assert (scores.confident_fraction, scores.confident_accuracy) == (0.5, 0.5)
