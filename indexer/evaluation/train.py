"""The `train` operation: splits a dataset, trains an encoder on it, and evaluates the result.

Imports torch, so it must not run in a process that has loaded faiss.
"""

import logging
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from serupa.atomic import check_writable, write_atomically
from serupa.errors import SerupaError
from serupa.indexer.evaluation.dataset import Dataset, Example, read_dataset, select_holdout_digests
from serupa.indexer.evaluation.evaluate import Evaluation, can_evaluate, evaluate_encoder
from serupa.indexer.evaluation.retrieval import RankingConfig
from serupa.indexer.metadata.rows import MetadataTable
from serupa.models.encoders.encoder import compute_decode_min_edge
from serupa.models.encoders.model import Model, TrainingMetadata, truncate_digest
from serupa.models.imaging import Decoder
from serupa.models.pretrained.cache import ensure_model_exported
from serupa.models.training import trainer
from serupa.models.training.options import TrainingConfig
from serupa.progress import ProgressReporter, ignore_progress, track_progress

_CHANCE_STANDARD_ERRORS = 2
"""A score within this many standard errors of a random order's is at chance level."""

log = logging.getLogger("serupa")


class TrainingResult(NamedTuple):
    model: Model
    evaluation: Evaluation | None
    """None if the dataset has too few labels for an evaluation."""


def train_on_directory(
    progress: ProgressReporter,
    image_directory: Path,
    metadata_table: MetadataTable | None,
    decoder: Decoder,
    config: TrainingConfig,
    output_path: Path,
) -> Evaluation | None:
    """The entry point for `call_in_subprocess`: read the dataset, then `train_encoder`."""
    dataset = read_dataset(image_directory, metadata_table, decoder, progress)
    return train_encoder(dataset, config, output_path, progress).evaluation


def train_encoder(
    dataset: Dataset,
    config: TrainingConfig,
    output_path: Path,
    progress: ProgressReporter = ignore_progress,
) -> TrainingResult:
    """Train on `dataset` without its holdout set, write the model file, and evaluate it."""
    check_writable(output_path)
    classes = _list_classes(dataset) if config.needs_labels else []
    examples = _select_training_examples(dataset, config)
    model = _train_model(dataset, examples, classes, config, progress)
    with write_atomically(output_path) as file:
        file.write(model.graph or b"")
    if not can_evaluate(dataset):
        return TrainingResult(model, None)
    ranking_configs = [RankingConfig.from_model_config(model.config)]
    evaluation = evaluate_encoder(
        dataset, output_path.name, model, progress, ranking_configs=ranking_configs
    )
    _warn_if_at_chance_level(evaluation)
    return TrainingResult(model, evaluation)


def _warn_if_at_chance_level(evaluation: Evaluation) -> None:
    """Compare P@1, without the query itself, with that of a random order of the other images."""
    protocol, examples = evaluation.protocols[0], evaluation.examples
    class_sizes = Counter(example.label for example in examples)
    query_class_sizes = [class_sizes[examples[index].label] for index in protocol.query_indices]
    chances = (np.array(query_class_sizes) - 1) / (len(examples) - 1)
    standard_error = np.sqrt((chances * (1 - chances)).sum()) / len(chances)
    score = protocol.scores[evaluation.default_ranking_config].precision[1].mean()
    threshold = chances.mean() + _CHANCE_STANDARD_ERRORS * standard_error
    if threshold >= 1:
        log.warning("There are too few queries (%d) to tell the score from chance.", len(chances))
    elif score <= threshold:
        log.warning(
            "The model scores no better than chance: P@1 is %.2f for %d queries, and a random "
            "order gives %.2f ± %.2f. Check the labels, add images, or index with `semantic`.",
            score,
            len(chances),
            chances.mean(),
            standard_error,
        )


def _list_classes(dataset: Dataset) -> list[str]:
    classes = sorted({example.label for example in dataset.examples if example.label is not None})
    if len(classes) < 2:
        raise SerupaError(
            f"This encoder requires images of at least two classes, but found {len(classes)}; "
            "put each class in a subdirectory, or train `cae`, or index with `semantic`."
        )
    return classes


def _select_training_examples(dataset: Dataset, config: TrainingConfig) -> list[Example]:
    """Return the training split, sorted by digest so that the model is independent of paths."""
    # Unlabeled images can't be evaluated, so they are never held out.
    labeled_examples = [example for example in dataset.examples if example.label is not None]
    holdout_digests = select_holdout_digests(labeled_examples, config.holdout, config.seed)
    candidates = labeled_examples if config.needs_labels else dataset.examples
    examples = [example for example in candidates if example.digest not in holdout_digests]
    if len(examples) < 2:
        raise SerupaError(
            f"Training requires at least two readable images, but found {len(examples)}; check the "
            "directory."
        )
    return sorted(examples, key=lambda example: example.digest)


def _train_model(
    dataset: Dataset,
    examples: list[Example],
    classes: list[str],
    config: TrainingConfig,
    progress: ProgressReporter,
) -> Model:
    for encoder_name in config.backbones:  # Export them here, where progress is reported.
        ensure_model_exported(encoder_name, progress)
    learner = trainer.create_learner(len(classes), config)
    min_edge = compute_decode_min_edge(learner.input_size)
    samples = dataset.map_images(
        examples, min_edge, lambda image: learner.prepare_sample(image.pixels)
    )
    class_indices: dict[str | None, int] = {label: index for index, label in enumerate(classes)}
    labeled_samples = zip(
        track_progress(samples, "Reading", len(examples), progress),
        (class_indices.get(example.label, 0) for example in examples),
        strict=True,
    )
    epochs = trainer.train_learner(learner, labeled_samples, config, progress)
    metadata = TrainingMetadata(
        recipe=config.recipe,
        parts=config.parts,
        epochs=epochs,
        seed=config.seed,
        holdout=config.holdout,
        image_digests=tuple(truncate_digest(example.digest) for example in examples),
    )
    return trainer.export_learner(learner, config.encoder, classes, metadata)
