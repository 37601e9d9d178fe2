"""Conditional logit regression: a linear score whose softmax predicts a choice."""

import numpy as np

_MAX_ITERATIONS = 40
_TOLERANCE = 1e-3
_MAX_STEP_HALVINGS = 20


def compute_log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def fit_conditional_logit(
    features: np.ndarray,
    offsets: np.ndarray,
    choices: np.ndarray,
    sample_weights: np.ndarray,
    prior_weights: np.ndarray,
    ridge: float,
) -> tuple[np.ndarray, float]:
    """Return the weights that minimize the penalized log loss, by Newton's method, and that loss.

    `features` has the shape (sample, alternative, feature), and `offsets` are added to the scores.
    Each row of `choices` sums to 1. `ridge` pulls the weights toward `prior_weights`.
    """

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = compute_log_softmax(features @ weights + offsets)
        log_loss = -sample_weights @ (choices * log_probabilities).sum(axis=1)
        penalty = ridge / 2 * np.square(weights - prior_weights).sum()
        return float(log_loss + penalty), np.exp(log_probabilities)

    weights, feature_count = prior_weights.astype(np.float64), len(prior_weights)
    loss, probabilities = compute_loss(weights)
    for _ in range(_MAX_ITERATIONS):
        deviations = features - probabilities[:, None] @ features
        gradient = ridge * (weights - prior_weights)
        gradient -= sample_weights @ (choices[:, None] @ deviations)[:, 0]
        scaled = deviations * np.sqrt(sample_weights[:, None] * probabilities)[..., None]
        scaled = scaled.reshape(-1, feature_count)
        step = np.linalg.solve(scaled.T @ scaled + ridge * np.eye(feature_count), gradient)
        previous_loss = loss
        for _ in range(_MAX_STEP_HALVINGS):
            loss, probabilities = compute_loss(weights - step)
            if loss <= previous_loss:
                break
            step /= 2
        weights -= step
        if previous_loss - loss < _TOLERANCE:
            break
    return weights, loss
