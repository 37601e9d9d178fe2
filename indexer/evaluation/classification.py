"""Classification metrics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class ClassifierScores:
    """Accuracy, Cohen's kappa, and macro-averaged precision and F1. The names are JSON keys."""

    accuracy: float
    kappa: float
    precision: float
    f1: float


def score_classifier(
    true_labels: Sequence[str], predicted_labels: Sequence[str]
) -> ClassifierScores:
    true_counts, predicted_counts = Counter(true_labels), Counter(predicted_labels)
    correct_counts = Counter(
        label
        for label, predicted_label in zip(true_labels, predicted_labels, strict=True)
        if label == predicted_label
    )
    labels = true_counts.keys() | predicted_counts.keys()
    accuracy = correct_counts.total() / len(true_labels)
    chance_accuracy = (
        sum(true_counts[label] * predicted_counts[label] for label in labels)
        / len(true_labels) ** 2
    )
    return ClassifierScores(
        accuracy,
        kappa=(accuracy - chance_accuracy) / (1 - chance_accuracy) if chance_accuracy < 1 else 0.0,
        precision=fmean(
            correct_counts[label] / max(predicted_counts[label], 1) for label in labels
        ),
        f1=fmean(
            2 * correct_counts[label] / (true_counts[label] + predicted_counts[label])
            for label in labels
        ),
    )
