"""Scores tuning and its confidence on query photographs, by using most of them as feedback."""

from dataclasses import dataclass

import numpy as np

from serupa.indexer.evaluation.retrieval import GalleryRanker
from serupa.indexer.feedback import training
from serupa.indexer.feedback.adapter import Shortlist, build_shortlist

HIGH_CONFIDENCE = 0.9
_FOLD_COUNT = 3
MIN_QUERY_COUNT = training.MIN_CALIBRATION_CONFIRMATIONS * _FOLD_COUNT // (_FOLD_COUNT - 1)
_BIN_COUNT = 10


@dataclass(frozen=True)
class ReliabilityBin:
    confidence: float
    accuracy: float
    query_count: int


@dataclass(frozen=True)
class ConfidenceScores:
    """How well the first result's confidence predicts whether that result is right."""

    accuracy: float
    """The fraction of first results that are right, after tuning."""
    calibration_error: float
    """The expected calibration error, over ten bins of equal width."""
    confident_fraction: float
    """The fraction of queries with a confidence of at least 0.9."""
    confident_accuracy: float | None
    bins: tuple[ReliabilityBin, ...]


def score_confidences(confidences: np.ndarray, is_right: np.ndarray) -> ConfidenceScores:
    bin_indices = np.minimum((confidences * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    masks = (bin_indices == index for index in np.unique(bin_indices))
    bins = tuple(
        ReliabilityBin(
            float(confidences[mask].mean()), float(is_right[mask].mean()), int(mask.sum())
        )
        for mask in masks
    )
    total_error = sum(abs(item.confidence - item.accuracy) * item.query_count for item in bins)
    is_confident = confidences >= HIGH_CONFIDENCE
    return ConfidenceScores(
        accuracy=float(is_right.mean()),
        calibration_error=total_error / len(confidences),
        confident_fraction=float(is_confident.mean()),
        confident_accuracy=float(is_right[is_confident].mean()) if is_confident.any() else None,
        bins=bins,
    )


def cross_validate_confidence(
    ranker: GalleryRanker, gallery: np.ndarray, labels: np.ndarray, query_rows: np.ndarray
) -> ConfidenceScores | None:
    """Score each third of the queries after tuning on the others. None if there are too few."""
    sampled_rows = np.random.default_rng(0).permutation(query_rows)[: training.MAX_TRIAL_COUNT]
    shortlists = {row: build_shortlist(*ranker.rerank_row(row)) for row in sampled_rows.tolist()}
    rows = np.array([row for row, shortlist in shortlists.items() if len(shortlist.ids)])
    if len(rows) < MIN_QUERY_COUNT:
        return None
    confidences, is_right = [], []
    for fold in range(_FOLD_COUNT):
        is_test = np.arange(len(rows)) % _FOLD_COUNT == fold
        training_shortlists = [shortlists[row] for row in rows[~is_test]]
        model = training.train_model(
            *_build_feedback(training_shortlists, labels[rows[~is_test]], gallery, labels)
        ).model
        if not (model and model.is_calibrated):
            return None
        for row in rows[is_test]:
            order, ranked_confidences = model.rank_shortlist(shortlists[row])
            confidences.append(ranked_confidences[0])
            is_right.append(labels[shortlists[row].ids[order[0]]] == labels[row])
    return score_confidences(np.array(confidences), np.array(is_right))


def _build_feedback(
    shortlists: list[Shortlist], query_labels: np.ndarray, gallery: np.ndarray, labels: np.ndarray
) -> tuple[training.Confirmations, list[training.Trial]]:
    answers, trials = [], []
    for index, (shortlist, label) in enumerate(zip(shortlists, query_labels, strict=True)):
        rows = np.flatnonzero(labels[: len(gallery)] == label)[: training.MAX_IMAGES_PER_ANSWER]
        answers.append((shortlist.query[None], rows.tolist(), gallery[rows]))
        trials.append(training.Trial(shortlist, labels[shortlist.ids] == label, index))
    return training.Confirmations.from_answers(answers), trials
