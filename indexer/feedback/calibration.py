"""Turns a shortlist's scores into the probability that each candidate is a right answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from serupa.indexer.feedback.adapter import IS_CONFIRMED, MATCH, OFFSET_GAIN, SIMILARITY
from serupa.indexer.feedback.logit import compute_log_softmax, fit_conditional_logit

_PRIOR_WEIGHTS = np.array([0, 0.5, 0, 0, 0, 0, 0])
"""For the columns of `build_calibration_inputs`."""
_RIDGE = 0.1
_MAX_LOG_ODDS = 8


class CalibrationSample(NamedTuple):
    """One held-out query, with a row for each candidate in the order of the results."""

    inputs: np.ndarray
    is_right: np.ndarray
    weight: float


def build_calibration_inputs(
    features: np.ndarray, scores: np.ndarray, background_score: float
) -> np.ndarray:
    """Return each candidate's margin over the others, and its similarity regardless of them.

    The first tells the right candidate from its competitors, and the second detects an absent
    object. `background_score` competes too, so that a filter can't leave a candidate unopposed.
    """
    log_probabilities = compute_log_softmax(np.append(scores, background_score))[:-1]
    log_odds = log_probabilities - np.log(np.maximum(-np.expm1(log_probabilities), 1e-12))
    return np.column_stack(
        [
            np.ones(len(scores)),
            log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS),
            np.exp(log_probabilities),
            features[:, SIMILARITY],
            features[:, OFFSET_GAIN],
            features[:, IS_CONFIRMED],
            np.log1p(features[:, MATCH]),
        ]
    )


def fit_calibration(samples: Sequence[CalibrationSample]) -> np.ndarray:
    """Return the weights of two logistic models: for the first result, and for the others."""
    return np.array([_fit_logistic(samples, rows) for rows in (slice(1), slice(1, None))])


def _fit_logistic(samples: Sequence[CalibrationSample], rows: slice) -> np.ndarray:
    inputs = np.concatenate([sample.inputs[rows] for sample in samples])
    is_right = np.concatenate([sample.is_right[rows] for sample in samples])
    sample_weights = np.repeat(
        [sample.weight for sample in samples], [len(sample.is_right[rows]) for sample in samples]
    )
    # A logistic model is a choice between the candidate and an alternative that scores 0.
    features = np.stack([inputs, np.zeros_like(inputs)], axis=1)
    choices = np.column_stack([is_right, ~is_right])
    return fit_conditional_logit(
        features, np.zeros(2), choices, sample_weights, _PRIOR_WEIGHTS, _RIDGE
    )[0]


def compute_confidences(weights: np.ndarray, inputs: np.ndarray, is_first: bool) -> np.ndarray:
    """Return a probability for each row of `inputs`. None exceeds that of an earlier row.

    `is_first` says whether the first row is also the first result.
    """
    log_odds = inputs @ weights[1]
    if is_first:
        log_odds[0] = inputs[0] @ weights[0]
    return np.minimum.accumulate(np.exp(-np.logaddexp(0, -log_odds)))
