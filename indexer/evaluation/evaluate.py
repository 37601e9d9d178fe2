"""Evaluates encoders on a labeled dataset, by retrieval and classification metrics.

The gallery is the set of labeled images that the queries search.
"""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any, Literal, get_args

import numpy as np

from serupa.errors import SerupaError
from serupa.indexer.evaluation.classification import ClassifierScores, score_classifier
from serupa.indexer.evaluation.confidence import ConfidenceScores, cross_validate_confidence
from serupa.indexer.evaluation.dataset import Dataset, Example
from serupa.indexer.evaluation.retrieval import (
    GalleryRanker,
    QueryScores,
    RankingConfig,
    score_queries,
)
from serupa.indexer.sources.paths import format_path
from serupa.messages import OptionRef
from serupa.models.encoders.encoder import compute_decode_min_edge, create_encoder
from serupa.models.encoders.metric import Metric
from serupa.models.encoders.model import Model, ModelConfig, truncate_digest
from serupa.models.encoders.registry import BUILTIN_ENCODERS, load_model
from serupa.progress import ProgressReporter, track_progress

ALL_METRICS: tuple[Metric, ...] = get_args(Metric)
PRECISION_CUTOFFS = (1, 16, 20)
_MAX_QUERY_COUNT = 3000
_MIN_SAMPLED_QUERY_COUNT = 300
_MAX_DISTANCE_COUNT = 3000 * 3000
"""Limits the query count times the gallery size, down to `_MIN_SAMPLED_QUERY_COUNT` queries."""

log = logging.getLogger("serupa")

ProtocolName = Literal["held-out", "paper", "all", "apart"]
"""Which images are the queries. The values are JSON keys.

- `held-out`: the gallery images that the model was not trained on.
- `paper`: all gallery images, including training images. Precision counts the query itself.
- `all`: all gallery images, for a model that was trained on none of them.
- `apart`: the images of a separate query directory, which are not in the gallery.
"""


@dataclass(frozen=True)
class ProtocolResult:
    name: ProtocolName
    query_indices: np.ndarray
    """Indices into `Evaluation.examples`."""
    eligible_query_count: int
    """The number of queries before sampling."""
    scores: dict[RankingConfig, QueryScores]

    def summarize_scores(self, ranking_config: RankingConfig) -> dict[str, float]:
        """Return the means over the queries: `p@N` for each cutoff, `map` and `apr`."""
        scores = self.scores[ranking_config]
        precision = scores.precision_including_query if self.name == "paper" else scores.precision
        return {
            **{f"p@{cutoff}": float(values.mean()) for cutoff, values in precision.items()},
            "map": float(scores.average_precision.mean()),
            "apr": float(scores.recall_including_query.mean()),
        }


@dataclass(frozen=True)
class Evaluation:
    """The results of one encoder."""

    encoder_name: str
    model_config: ModelConfig
    images_per_second: float
    examples: list[Example]
    """The `gallery_size` gallery images, followed by those of any query directory."""
    gallery_size: int
    protocols: list[ProtocolResult]
    """The first is the primary protocol, which is `paper` only if there is no other."""
    classifier_scores: ClassifierScores | None
    """None unless the model's classes include the label of a query that it wasn't trained on."""
    confusion_counts: Counter[tuple[str, str]]
    """By (true, predicted) label. Without `classifier_scores`, the nearest neighbor predicts."""
    confidence_scores: ConfidenceScores | None
    """None without enough separate queries."""

    @property
    def default_ranking_config(self) -> RankingConfig:
        """The metric and ranking of a new collection with this encoder."""
        return RankingConfig.from_model_config(self.model_config)

    @property
    def primary_scores(self) -> dict[str, float]:
        return self.protocols[0].summarize_scores(self.default_ranking_config)

    def to_json(self) -> dict[str, Any]:
        """Return this encoder's entry in the output of `serupa evaluate --json`."""
        return {
            "encoder": self.encoder_name,
            "dimension": self.model_config.dimension,
            "metric": self.model_config.metric,
            "ranking": self.default_ranking_config.ranking,
            "images": self.gallery_size,
            "images_per_second": round(self.images_per_second, 1),
            "protocols": {
                protocol.name: self._serialize_protocol(protocol) for protocol in self.protocols
            },
            "classifier": self.classifier_scores and asdict(self.classifier_scores),
            "confidence": self.confidence_scores and asdict(self.confidence_scores),
        }

    def _serialize_protocol(self, protocol: ProtocolResult) -> dict[str, Any]:
        context_config = RankingConfig(self.model_config.metric, "context")
        return {
            "queries": len(protocol.query_indices),
            "sampled_from": protocol.eligible_query_count,
            "default": protocol.summarize_scores(self.default_ranking_config),
            "context": protocol.summarize_scores(context_config),
            "metrics": {
                config.metric: protocol.summarize_scores(config)
                for config in protocol.scores
                if config.ranking == "plain"
            },
        }


def can_evaluate(dataset: Dataset) -> bool:
    """Return whether `dataset` has at least two classes, and two images in one of them."""
    class_sizes = Counter(
        example.label for example in dataset.examples if example.label is not None
    )
    return len(class_sizes) > 1 and max(class_sizes.values()) > 1


def rank_evaluations(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Sort by descending mAP, with any model that was trained on every query last."""

    def get_sort_key(evaluation: Evaluation) -> tuple[bool, float]:
        return evaluation.protocols[0].name == "paper", -evaluation.primary_scores["map"]

    return sorted(evaluations, key=get_sort_key)


def compare_encoders(
    dataset: Dataset,
    encoder_names: Sequence[str],
    progress: ProgressReporter,
    queries: Dataset | None = None,
) -> list[Evaluation]:
    """Evaluate each of `encoder_names`, or every built-in encoder if it is empty."""
    if queries:
        queries = _filter_queries(queries, dataset)
    elif not can_evaluate(dataset):
        raise SerupaError(
            t"Evaluation requires at least two classes, and two images in one of them; put each "
            t"class in a subdirectory, or pass {OptionRef('metadata')} with a `label` column."
        )
    models = {name: load_model(name, progress) for name in encoder_names or BUILTIN_ENCODERS}
    return [
        evaluate_encoder(dataset, name, model, progress, queries) for name, model in models.items()
    ]


def _filter_queries(queries: Dataset, dataset: Dataset) -> Dataset:
    """Return `queries` without those that are in `dataset`, or whose label is not."""
    labels = {example.label for example in dataset.examples} - {None}
    digests = {example.digest for example in dataset.examples}
    valid_queries = []
    for query in queries.examples:
        path = format_path(query.path)
        if query.digest in digests:
            log.warning("Skipped query %s: It is a copy of one of the searched images.", path)
        elif query.label not in labels:
            log.warning("Skipped query %s: No searched image has its label.", path)
        else:
            valid_queries.append(query)
    if not valid_queries or len(labels) < 2:
        raise SerupaError(
            t"Evaluation with {OptionRef('queries')} requires images with at least two labels "
            t"(found {len(labels)}), and a query that is a different image with one of those "
            t"labels (found {len(valid_queries)}); put each query in a subdirectory named after "
            t"its label."
        )
    return replace(queries, examples=valid_queries)


def evaluate_encoder(
    dataset: Dataset,
    encoder_name: str,
    model: Model,
    progress: ProgressReporter,
    queries: Dataset | None = None,
    ranking_configs: Sequence[RankingConfig] = (),
) -> Evaluation:
    """Embed the images with `model`, and score each protocol with each of `ranking_configs`.

    The default `ranking_configs` are `context` ranking with the model's metric, and `plain` ranking
    with every metric.
    """
    config = model.config
    ranking_configs = ranking_configs or [
        RankingConfig(config.metric, "context"),
        *map(RankingConfig, ALL_METRICS),
    ]
    gallery = [example for example in dataset.examples if example.label is not None]
    datasets = [replace(dataset, examples=gallery), *([queries] if queries else [])]
    examples = gallery + (queries.examples if queries else [])
    vectors, descriptors, predictions, images_per_second = _embed_images(
        datasets, encoder_name, model, progress
    )

    labels = [str(example.label) for example in examples]
    _, label_ids, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    is_test_example = ~_get_training_mask(examples, config)
    has_relevant_image = class_sizes[label_ids] > 1
    query_masks: dict[ProtocolName, np.ndarray]
    if queries:
        query_masks = {"apart": np.arange(len(examples)) >= len(gallery)}
        is_test_example &= query_masks["apart"]
    elif is_test_example.all():
        query_masks = {"all": has_relevant_image}
    else:
        query_masks = {
            "held-out": has_relevant_image & is_test_example,
            "paper": has_relevant_image,
        }

    def run_protocol(name: ProtocolName, query_mask: np.ndarray) -> ProtocolResult:
        query_indices = _sample_queries(np.flatnonzero(query_mask), len(gallery))
        tracked_configs = track_progress(ranking_configs, "Scoring", len(ranking_configs), progress)
        scores = {
            ranking_config: score_queries(
                vectors,
                label_ids,
                query_indices,
                ranking_config,
                PRECISION_CUTOFFS,
                len(gallery),
                descriptors,
            )
            for ranking_config in tracked_configs
        }
        return ProtocolResult(name, query_indices, int(query_mask.sum()), scores)

    protocols = [run_protocol(name, mask) for name, mask in query_masks.items() if mask.any()]

    confidence_scores = None
    if queries:
        context_config = RankingConfig(config.metric, "context")
        ranker = GalleryRanker(vectors, descriptors, len(gallery), context_config)
        confidence_scores = cross_validate_confidence(
            ranker, vectors[: len(gallery)], label_ids, protocols[0].query_indices
        )

    model_classes = set(config.classes)
    label_pairs = [
        (labels[index], predictions[index])
        for index in np.flatnonzero(is_test_example)
        if labels[index] in model_classes
    ]
    classifier_scores = score_classifier(*zip(*label_pairs, strict=True)) if label_pairs else None
    confusion_counts = Counter(
        label_pairs or _list_nearest_neighbor_labels(protocols[0], config, labels)
    )
    return Evaluation(
        encoder_name,
        config,
        images_per_second,
        examples,
        len(gallery),
        protocols,
        classifier_scores,
        confusion_counts,
        confidence_scores,
    )


def _embed_images(
    datasets: Sequence[Dataset], encoder_name: str, model: Model, progress: ProgressReporter
) -> tuple[np.ndarray, list[bytes], list[str], float]:
    """Return all examples' vectors, local descriptors and predicted labels; and the image rate.

    The predicted labels are empty strings if the model has no classes.
    """
    config, encoder = model.config, create_encoder(model)
    image_count = sum(len(dataset.examples) for dataset in datasets)
    vectors = np.empty((image_count, config.dimension), np.float32)
    descriptors, predictions = [], []
    start_time = time.perf_counter()
    min_edge = compute_decode_min_edge(config.input_size)
    results = chain.from_iterable(
        dataset.map_images(dataset.examples, min_edge, lambda image: encoder.infer(image.pixels))
        for dataset in datasets
    )
    tracked_results = track_progress(results, encoder_name, image_count, progress)
    for index, result in enumerate(tracked_results):
        vectors[index] = result.vector
        descriptors.append(result.local_descriptors)
        predictions.append(config.classes[result.scores.argmax()] if config.classes else "")
    return vectors, descriptors, predictions, image_count / (time.perf_counter() - start_time)


def _get_training_mask(examples: Sequence[Example], config: ModelConfig) -> np.ndarray:
    """Return whether the model was trained on each of `examples`, by the file's digest."""
    training_digests = set(config.training.image_digests if config.training else ())
    return np.array([truncate_digest(example.digest) in training_digests for example in examples])


def _sample_queries(eligible_indices: np.ndarray, gallery_size: int) -> np.ndarray:
    """Return a sorted, reproducible sample of `eligible_indices` that bounds the running time."""
    max_count = max(_MIN_SAMPLED_QUERY_COUNT, _MAX_DISTANCE_COUNT // gallery_size)
    query_count = min(len(eligible_indices), _MAX_QUERY_COUNT, max_count)
    return np.sort(np.random.default_rng(0).choice(eligible_indices, query_count, replace=False))


def _list_nearest_neighbor_labels(
    protocol: ProtocolResult, config: ModelConfig, labels: Sequence[str]
) -> list[tuple[str, str]]:
    """Return the label of each query with that of its first result under the default ranking."""
    nearest_indices = protocol.scores[RankingConfig.from_model_config(config)].neighbors[:, 0]
    return [
        (labels[query_index], labels[nearest_index])
        for query_index, nearest_index in zip(protocol.query_indices, nearest_indices, strict=True)
    ]
