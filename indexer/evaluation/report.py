"""Renders evaluations as one self-contained HTML page, from the template `report.html`."""

import base64
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from serupa.atomic import write_atomically
from serupa.indexer.evaluation.dataset import Dataset
from serupa.indexer.evaluation.evaluate import Evaluation
from serupa.indexer.evaluation.retrieval import RECALL_LEVELS, QueryScores
from serupa.indexer.evaluation.table import build_score_table, iter_score_notes
from serupa.indexer.sources.paths import format_path
from serupa.models.imaging import DecodedImage

_EXAMPLE_QUERY_COUNT = 4
"""The number of best queries, and of worst queries, that are shown for each encoder."""
_THUMBNAIL_SIZE = 112
_THUMBNAIL_JPEG_QUALITY = 70


class _ClassScores(NamedTuple):
    label: str
    query_count: int
    precision_at_1: float
    mean_average_precision: float


class _Thumbnail(NamedTuple):
    jpeg_base64: str
    path: str
    label: str | None


def write_report(
    dataset: Dataset, queries: Dataset, evaluations: Sequence[Evaluation], output_path: Path
) -> None:
    """Write the report. `queries` is `dataset` itself unless there is a query directory."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("serupa.indexer.evaluation", ""), autoescape=True
    )
    location = format_path(dataset.scan.sources[b""].config.location)
    html = environment.get_template("report.html").render(
        title=location.replace("\\", "/").rpartition("/")[2],
        table=build_score_table(evaluations),
        notes=list(iter_score_notes(evaluations)),
        encoders=[_build_section(dataset, queries, evaluation) for evaluation in evaluations],
    )
    with write_atomically(output_path) as file:
        file.write(html.encode(errors="replace"))


def _build_section(dataset: Dataset, queries: Dataset, evaluation: Evaluation) -> dict[str, Any]:
    """Return the template's variables for one encoder, under its primary protocol."""
    protocol, examples = evaluation.protocols[0], evaluation.examples
    scores = protocol.scores[evaluation.default_ranking_config]
    query_labels = np.array([str(examples[index].label) for index in protocol.query_indices])

    def build_query_row(score_index: int) -> dict[str, Any]:
        query = examples[protocol.query_indices[score_index]]
        neighbors = [examples[index] for index in scores.neighbors[score_index]]
        jpegs = [
            *queries.map_images([query], _THUMBNAIL_SIZE, _encode_thumbnail),
            *dataset.map_images(neighbors, _THUMBNAIL_SIZE, _encode_thumbnail),
        ]
        return {
            "label": query.label,
            "average_precision": scores.average_precision[score_index],
            "thumbnails": [
                _Thumbnail(jpeg_base64, format_path(example.path), example.label)
                for jpeg_base64, example in zip(jpegs, [query, *neighbors], strict=True)
            ],
        }

    ascending_indices = np.argsort(scores.average_precision, kind="stable")
    mean_precisions = scores.precision_recall_curve.mean(axis=0)
    return {
        "name": evaluation.encoder_name,
        "protocol": protocol.name,
        "precision_recall_curve": list(zip(RECALL_LEVELS, mean_precisions, strict=True)),
        "reliability_bins": evaluation.confidence_scores.bins
        if evaluation.confidence_scores
        else (),
        "class_scores": _compute_class_scores(scores, query_labels),
        "predicted_by": "the model" if evaluation.classifier_scores else "the nearest neighbour",
        "confusion_matrix": _build_confusion_matrix(evaluation.confusion_counts),
        "best_queries": list(map(build_query_row, ascending_indices[::-1][:_EXAMPLE_QUERY_COUNT])),
        "worst_queries": list(map(build_query_row, ascending_indices[:_EXAMPLE_QUERY_COUNT])),
    }


def _encode_thumbnail(image: DecodedImage) -> str:
    """Return a JPEG thumbnail in Base64."""
    return base64.b64encode(image.encode_jpeg(_THUMBNAIL_SIZE, _THUMBNAIL_JPEG_QUALITY)).decode()


def _compute_class_scores(scores: QueryScores, query_labels: np.ndarray) -> list[_ClassScores]:
    """Return the mean scores of each class's queries, in ascending order of mAP."""
    class_scores = []
    for label in np.unique(query_labels):
        mask = query_labels == label
        precision_at_1, average_precision = (
            scores.precision[1][mask],
            scores.average_precision[mask],
        )
        class_scores.append(
            _ClassScores(label, int(mask.sum()), precision_at_1.mean(), average_precision.mean())
        )
    return sorted(class_scores, key=lambda row: row.mean_average_precision)


def _build_confusion_matrix(confusion_counts: Counter[tuple[str, str]]) -> dict[str, Any]:
    """Return the labels, and (row, column, count, fraction of the row) for each nonzero cell.

    The sparse form keeps the page small with thousands of classes.
    """
    labels = sorted({label for pair in confusion_counts for label in pair})
    indices = {label: index for index, label in enumerate(labels)}
    row_totals = Counter(true_label for true_label, _ in confusion_counts.elements())
    cells = [
        (indices[true_label], indices[predicted_label], count, count / row_totals[true_label])
        for (true_label, predicted_label), count in confusion_counts.items()
    ]
    return {"labels": labels, "cells": cells}
