"""Fits a `TunedModel` by cross-validation. It needs neither a catalog nor faiss.

Each fold holds out a tenth of the photographs, and all photographs of a tenth of the objects. So
every trial is predicted twice: as a new photograph, and as one of an object without feedback.
"""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from serupa.concurrency import map_in_threads
from serupa.indexer.feedback.adapter import (
    FEATURE_COUNT,
    IS_CONFIRMED,
    RANK,
    SHORTLIST_SIZE,
    QueryAdapter,
    Shortlist,
    compute_rank_feature,
    is_in_sorted,
)
from serupa.indexer.feedback.calibration import CalibrationSample, fit_calibration
from serupa.indexer.feedback.logit import fit_conditional_logit
from serupa.indexer.feedback.model import TunedModel
from serupa.indexer.feedback.results import CrossValidation
from serupa.indexer.search.blas import use_single_blas_thread
from serupa.models.encoders.local_descriptors import normalize_rows

MIN_CALIBRATION_CONFIRMATIONS = 50
MAX_IMAGES_PER_ANSWER = 16
"""Of a label's images, a photograph is paired with the nearest among this many."""
MAX_TRIAL_COUNT = 1000
"""Further confirmations are only fitted, since each trial takes a search."""

_MIN_CONFIRMATIONS = 10
_MIN_OBJECT_COUNT = 3
"""With fewer, holding an object out says nothing about the objects without feedback."""
_FOLD_COUNT, _WEIGHT_FOLD_COUNT = 10, 5
_RIDGES = np.array([0.04, 0.004, 0.0004])
_HIDDEN_OBJECT_WEIGHT = 0.3
_UNCONFIRMED_MARGIN = 0.7
"""A bonus for images without feedback, whose losses cross-validation underestimates: their closest
competitors are confirmed more often than those of a held-out object."""
_MIN_GAIN_STANDARD_ERRORS = 1.28
"""A one-sided sign test, at 90%."""
_MAX_HIDDEN_OBJECT_LOSS = 0.03
_ABSENT_FRACTION = 0.05
"""The fraction of queries that are assumed to show an absent object, unless feedback has more."""
_FILTERED_WEIGHT = 0.02
"""Of the calibration samples that simulate a filter which leaves one candidate."""
_COMPETITOR_COUNT = 4
_MAX_LOG_PRIOR_RATIO = 3
_PADDING_SCORE = -1e4


class Confirmations(NamedTuple):
    """Each array has a row for each confirmed photograph."""

    residuals: np.ndarray
    answer_ids: np.ndarray
    """The id of its nearest right image."""
    object_indices: np.ndarray
    """Equal for the photographs that have the same right images. They count from 0."""

    @staticmethod
    def from_answers(
        answers: Iterable[tuple[np.ndarray, Sequence[int], np.ndarray]],
    ) -> Confirmations:
        """Take each photograph's views, with the ids and the vectors of its right images."""
        residuals, answer_ids, first_ids = [], [], []
        for views, ids, vectors in answers:
            queries, images = (
                normalize_rows(np.array(rows, np.float32)) for rows in (views, vectors)
            )
            view_index, image_index = divmod(int((queries @ images.T).argmax()), len(images))
            residuals.append(queries[view_index] - images[image_index])
            answer_ids.append(ids[image_index])
            first_ids.append(ids[0])
        object_indices = np.unique(first_ids, return_inverse=True)[1]
        return Confirmations(np.array(residuals), np.array(answer_ids), object_indices)


class Trial(NamedTuple):
    """The untuned search by one photograph."""

    shortlist: Shortlist
    is_right: np.ndarray
    confirmation_index: int | None
    """None if the object isn't in the collection."""


class _Prediction(NamedTuple):
    trial: Trial
    features: np.ndarray
    """For each of _RIDGES."""
    is_object_hidden: bool


class TrainingResult(NamedTuple):
    model: TunedModel | None
    """None if there is too little feedback."""
    validation: CrossValidation | None
    missing_count: int
    """The further confirmations that a calibration takes."""


def train_model(confirmations: Confirmations, trials: Sequence[Trial]) -> TrainingResult:
    """Every shortlist must have a candidate."""
    indices = [index for _, _, index in trials if index is not None]
    missing_object_count = _MIN_OBJECT_COUNT - len(set(confirmations.object_indices[indices]))
    missing_count = max(0, MIN_CALIBRATION_CONFIRMATIONS - len(indices), missing_object_count)
    if len(indices) < _MIN_CONFIRMATIONS or missing_object_count > 0:
        return TrainingResult(None, None, missing_count)

    center, answer_ids = _compute_center(trials), confirmations.answer_ids
    with use_single_blas_thread():
        predictions = _predict_held_out(confirmations, trials, center)
        present = [item for item in predictions if item.trial.confirmation_index is not None]
        fits = [_fit_weights(present, index, answer_ids) for index in range(len(_RIDGES))]
        ridge_index = int(np.argmin([loss for _, loss in fits]))
        weights = fits[ridge_index][0]
        validation, is_active = _validate_weights(present, ridge_index, answer_ids)
        model = TunedModel(
            QueryAdapter.fit(confirmations.residuals, answer_ids, center),
            float(_RIDGES[ridge_index]),
            weights,
            is_active,
            _compute_background_score(present, ridge_index, weights),
            calibration=np.empty(0),
        )
        if not missing_count:
            samples = _list_calibration_samples(predictions, answer_ids, ridge_index, model)
            model = model._replace(calibration=fit_calibration(samples))
    return TrainingResult(model, validation, missing_count)


def _compute_center(trials: Sequence[Trial]) -> np.ndarray:
    vectors_by_id = {
        candidate_id: vector
        for shortlist, _, _ in trials
        for candidate_id, vector in zip(shortlist.ids.tolist(), shortlist.vectors, strict=True)
    }
    return np.sum([*vectors_by_id.values()], axis=0) / np.float32(len(vectors_by_id) + 1)


def _predict_held_out(
    confirmations: Confirmations, trials: Sequence[Trial], center: np.ndarray
) -> list[_Prediction]:
    residuals, answer_ids, object_indices = confirmations
    rng = np.random.default_rng(0)
    object_folds = rng.permutation(object_indices.max() + 1)[object_indices] % _FOLD_COUNT
    steps = 1 + rng.permutation(len(answer_ids)) % (_FOLD_COUNT - 1)
    photograph_folds = (object_folds + steps) % _FOLD_COUNT

    def predict_fold(fold: int) -> list[_Prediction]:
        is_hidden = object_folds == fold
        is_held_out = is_hidden | (photograph_folds == fold)
        adapter = QueryAdapter.fit(residuals[~is_held_out], answer_ids[~is_held_out], center)
        return [
            _Prediction(
                trial,
                adapter.compute_features(trial.shortlist, _RIDGES),
                index is not None and bool(is_hidden[index]),
            )
            for trial_index, trial in enumerate(trials)
            if (
                trial_index % _FOLD_COUNT == fold
                if (index := trial.confirmation_index) is None
                else is_held_out[index]
            )
        ]

    return [item for items in map_in_threads(predict_fold, range(_FOLD_COUNT)) for item in items]


def _fit_weights(
    predictions: list[_Prediction], ridge_index: int, answer_ids: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the features' weights, and their log loss.

    Every object should be equally probable, but held-out photographs aren't such a sample. So an
    offset accounts for how often the right image is confirmed, and one more feature, which is then
    dropped, for the images that have no feedback at all.
    """
    predictions = [item for item in predictions if item.trial.is_right.any()]
    shape, confirmed_ids = (len(predictions), SHORTLIST_SIZE), np.unique(answer_ids)
    features = np.zeros((*shape, FEATURE_COUNT + 1))
    offsets, choices = np.full(shape, _PADDING_SCORE), np.zeros(shape)
    for row, ((shortlist, is_right, _), item_features, _) in enumerate(predictions):
        columns = slice(len(is_right))
        features[row, columns, :-1] = item_features[ridge_index]
        features[row, columns, -1] = ~(is_right | is_in_sorted(shortlist.ids, confirmed_ids))
        offsets[row, columns], choices[row, columns] = 0, is_right / is_right.sum()
    sample_weights = np.array(
        [_HIDDEN_OBJECT_WEIGHT if item.is_object_hidden else 1 for item in predictions]
    )
    is_confirmed = features[..., IS_CONFIRMED]
    offsets += is_confirmed * _estimate_log_prior_ratio(
        sample_weights @ (choices * is_confirmed).sum(axis=1), sample_weights.sum(), answer_ids
    )
    untuned_weights, ridge = np.eye(FEATURE_COUNT + 1)[RANK], 0.5 + 30 / len(answer_ids)
    weights, loss = fit_conditional_logit(
        features, offsets, choices, sample_weights, untuned_weights, ridge
    )
    weights[IS_CONFIRMED] -= _UNCONFIRMED_MARGIN
    return weights[:-1], loss


def _estimate_log_prior_ratio(
    confirmed_weight: float, total_weight: float, answer_ids: np.ndarray
) -> float:
    """Return how much more often a fold's confirmed image is the answer than a held-out image."""
    counts = np.unique(answer_ids, return_counts=True)[1]
    retained = (1 - 1 / _FOLD_COUNT) * np.mean(1 - (1 / (_FOLD_COUNT - 1)) ** counts)
    answer_odds = (confirmed_weight + 0.5) / (total_weight - confirmed_weight + 0.5)
    log_ratio = np.log(answer_odds * (1 - retained) / retained)
    return float(np.clip(log_ratio, -_MAX_LOG_PRIOR_RATIO, _MAX_LOG_PRIOR_RATIO))


def _validate_weights(
    predictions: list[_Prediction], ridge_index: int, answer_ids: np.ndarray
) -> tuple[CrossValidation, bool]:
    """Return the accuracies, and whether the adapter is better by more than chance.

    Each photograph is scored by weights that were fitted without it.
    """
    indices = np.array([item.trial.confirmation_index for item in predictions])
    folds, is_right = indices % _WEIGHT_FOLD_COUNT, np.zeros(len(predictions), bool)
    for fold in range(_WEIGHT_FOLD_COUNT):
        weights, _ = _fit_weights([*compress(predictions, folds != fold)], ridge_index, answer_ids)
        is_right[folds == fold] = [
            item.trial.is_right[(item.features[ridge_index] @ weights).argmax()]
            for item in compress(predictions, folds == fold)
        ]
    is_hidden = np.array([item.is_object_hidden for item in predictions])
    before = np.array([item.trial.is_right[0] for item in predictions])[~is_hidden]
    after, after_for_unconfirmed = is_right[~is_hidden], is_right[is_hidden]
    gain, standard_error = int(after.sum() - before.sum()), np.sqrt((after != before).sum())
    validation = CrossValidation(
        *(float(item.mean()) for item in (before, after, after_for_unconfirmed))
    )
    is_better = (
        gain > _MIN_GAIN_STANDARD_ERRORS * standard_error
        and validation.after_for_unconfirmed >= validation.before - _MAX_HIDDEN_OBJECT_LOSS
    )
    return validation, bool(is_better)


def _compute_background_score(
    predictions: list[_Prediction], ridge_index: int, weights: np.ndarray
) -> float:
    """Return the median log-sum-exp of the wrong candidates' scores."""
    totals = [
        np.logaddexp.reduce(
            features[ridge_index, ~trial.is_right] @ weights, initial=_PADDING_SCORE
        )
        for trial, features, _ in predictions
    ]
    return float(np.median(totals))


def _list_calibration_samples(
    predictions: list[_Prediction],
    answer_ids: np.ndarray,
    ridge_index: int,
    model: TunedModel,
) -> list[CalibrationSample]:
    """Return each prediction, with copies that simulate an absent object and a narrow filter."""
    # Queries for objects without feedback are assumed to be as common as such competitors are.
    competitor_ids = np.concatenate(
        [item.trial.shortlist.ids[:_COMPETITOR_COUNT] for item in predictions]
    )
    hidden_fraction = min(0.5, float(np.isin(competitor_ids, answer_ids, invert=True).mean()))
    absent_count = sum(item.trial.confirmation_index is None for item in predictions)
    absent_odds = absent_count / ((len(predictions) - absent_count) / 2)
    simulated_odds = max(0, _ABSENT_FRACTION / (1 - _ABSENT_FRACTION) - absent_odds)

    def make_sample(features: np.ndarray, is_right: np.ndarray, weight: float) -> CalibrationSample:
        features = features.copy()
        features[:, RANK] = compute_rank_feature(len(features))
        order, inputs = model.order_candidates(features)
        return CalibrationSample(inputs, is_right[order], weight)

    samples, rng = [], np.random.default_rng(0)
    for (_, is_right, confirmation_index), all_features, is_object_hidden in predictions:
        features = all_features[ridge_index]
        if confirmation_index is None:
            samples.append(make_sample(features, is_right, 1))
            continue
        weight = hidden_fraction if is_object_hidden else 1 - hidden_fraction
        samples.append(make_sample(features, is_right, weight))
        if is_object_hidden and not is_right.all():  # An absent object has no feedback either.
            samples.append(make_sample(features[~is_right], is_right[~is_right], simulated_odds))
        for rows in ([is_right.argmax()], [rng.integers(len(is_right))]):
            samples.append(make_sample(features[rows], is_right[rows], _FILTERED_WEIGHT * weight))
    return samples
