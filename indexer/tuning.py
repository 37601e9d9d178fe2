"""Tunes an embedding space: searches by its feedback, trains a model on that, and stores it."""

from collections.abc import Iterable
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from serupa.concurrency import map_in_threads
from serupa.errors import ConflictError
from serupa.indexer.catalog.batching import iter_commit_batches
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.feedback import ABSENT, Answer
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace
from serupa.indexer.embedding.embedder import ViewEmbeddings
from serupa.indexer.feedback import training
from serupa.indexer.feedback.adapter import build_shortlist
from serupa.indexer.feedback.results import TuningReport
from serupa.indexer.feedback.training import Confirmations, Trial
from serupa.indexer.feedback_records import resolve_answers
from serupa.indexer.filtering.filters import MATCH_ALL
from serupa.indexer.search.pipeline import rerank_pool
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.progress import ProgressReporter, track_progress

_BATCH_SIZE = 25


class _Example(NamedTuple):
    views: ViewEmbeddings
    answer: Answer


def tune_space(
    catalog: Catalog, resources: ResourceCache, encoder_name: str | None, progress: ProgressReporter
) -> TuningReport:
    """Replace the space's tuning. Too little feedback leaves it untuned."""
    with catalog.read_transaction() as reader:
        space = resources.get_space(reader, encoder_name)
        tuning_version = reader.state.tuning_version
    _embed_stored_copies(catalog, resources, space, progress)
    with catalog.read_transaction() as reader:
        _check_space(reader, space)
        examples = _read_examples(reader, space)
        absent = [example for example in examples if example.answer == ABSENT]
        confirmed, confirmations = _pair_with_images(reader, space, examples)

    trials = _run_trials(catalog, resources, space, confirmed, absent, progress)
    model, validation, missing_count = training.train_model(confirmations, trials)
    is_useful = model and (model.is_active or model.is_calibrated)
    with catalog.write_transaction() as writer:
        _check_space(writer, space)
        if writer.state.tuning_version != tuning_version:
            raise ConflictError("The tuning was replaced or reset during this run; try again.")
        writer.set_tuning(space.id, model.serialize() if model and is_useful else b"")
    return TuningReport(
        encoder=space.name,
        confirmations=len(confirmed),
        absent=len(absent),
        unusable=len(examples) - len(confirmed) - len(absent),
        accuracy=validation,
        active=bool(model and model.is_active),
        calibrated=bool(model and model.is_calibrated),
        confirmations_needed=missing_count,
    )


def reset_tuning(catalog: Catalog, encoder_name: str | None) -> TuningReport:
    with catalog.write_transaction() as writer:
        space = writer.get_space(encoder_name)
        writer.set_tuning(space.id, b"")
    return TuningReport(space.name)


def _check_space(reader: CatalogReader, space: EmbeddingSpace) -> None:
    if space not in reader.list_spaces():
        raise ConflictError(f"Encoder {space.name!r} was changed during tuning; try again.")


def _embed_stored_copies(
    catalog: Catalog, resources: ResourceCache, space: EmbeddingSpace, progress: ProgressReporter
) -> None:
    """Embed the feedback that is older than `space`."""
    with catalog.read_transaction() as reader:
        if not (feedback_ids := reader.feedback.list_ids_without_embeddings(space)):
            return
        embedder = resources.get_embedder(reader, space)

    def embed_copy(feedback_id: int) -> dict[int, ViewEmbeddings]:
        with catalog.read_transaction() as reader:
            copies = reader.feedback.get_photographs([feedback_id])  # Empty if it was removed.
        return {key: embedder.embed_query(jpeg, None) for key, jpeg in copies.items()}

    results = map_in_threads(embed_copy, feedback_ids)
    for batch in iter_commit_batches(
        track_progress(results, "Embedding", len(feedback_ids), progress)
    ):
        with catalog.write_transaction() as writer:
            _check_space(writer, space)
            embeddings = {key: views for result in batch for key, views in result.items()}
            writer.feedback.add_embeddings(space.id, embeddings)


def _read_examples(reader: CatalogReader, space: EmbeddingSpace) -> list[_Example]:
    """Return the feedback that has embeddings in `space`, in the order of its ids."""
    records = reader.feedback.list_page()
    answers = resolve_answers(reader, (record.answer for record in records))
    views = {
        feedback_id: ViewEmbeddings(vectors, descriptors)
        for feedback_id, vectors, descriptors in reader.feedback.iter_embeddings(space)
    }
    return [_Example(views[item.id], answers[item.answer]) for item in records if item.id in views]


def _pair_with_images(
    reader: CatalogReader, space: EmbeddingSpace, examples: list[_Example]
) -> tuple[list[_Example], Confirmations]:
    """Return the examples that have a right image, and their residuals from the nearest one."""
    content_ids_by_answer = _find_content_ids(reader, {example.answer for example in examples})
    confirmed = [example for example in examples if content_ids_by_answer.get(example.answer)]
    vectors = reader.vectors.get_global_vectors(space, set().union(*content_ids_by_answer.values()))
    answer_ids = (content_ids_by_answer[example.answer] for example in confirmed)
    return confirmed, Confirmations.from_answers(
        (example.views.vectors, ids, np.array([vectors[content_id] for content_id in ids]))
        for example, ids in zip(confirmed, answer_ids, strict=True)
    )


def _find_content_ids(reader: CatalogReader, answers: set[Answer]) -> dict[Answer, list[int]]:
    """Return the contents of each answer's image, or of the first images with its label."""
    images = reader.get_images({answer.image_id for answer in answers if answer.image_id})
    by_image_id = {image.id: [image.content_id] for image in images}
    return {
        answer: by_image_id.get(answer.image_id, [])
        if answer.image_id
        else reader.list_content_ids_by_label(str(answer.label), training.MAX_IMAGES_PER_ANSWER)
        for answer in answers - {ABSENT}
    }


def _run_trials(
    catalog: Catalog,
    resources: ResourceCache,
    space: EmbeddingSpace,
    confirmed: list[_Example],
    absent: list[_Example],
    progress: ProgressReporter,
) -> list[Trial]:
    """Search by a reproducible sample of the examples."""
    examples: list[tuple[int | None, _Example]] = [*enumerate(confirmed)]
    # More absent than confirmed photographs would only crowd those out of the sample.
    examples += [(None, example) for example in absent[::-1][: len(confirmed)]]
    indices = np.random.default_rng(0).permutation(len(examples))[: training.MAX_TRIAL_COUNT]
    batches = list(batched((examples[index] for index in sorted(indices)), _BATCH_SIZE))
    results = map_in_threads(partial(_search_batch, catalog, resources, space), batches)
    tracked_results = track_progress(results, "Searching", len(batches), progress)
    return [trial for trials in tracked_results for trial in trials]


def _search_batch(
    catalog: Catalog,
    resources: ResourceCache,
    space: EmbeddingSpace,
    examples: Iterable[tuple[int | None, _Example]],
) -> list[Trial]:
    trials = []
    with catalog.read_transaction() as reader:
        _check_space(reader, space)
        index = resources.get_index(reader, space)
        for confirmation_index, (views, answer) in examples:
            pool = rerank_pool(reader, index, views, "context", MATCH_ALL)
            # No adapter changes the first result for an indexed file.
            if pool is None or not len(pool.distances) or pool.has_identical_image:
                continue
            shortlist = build_shortlist(pool.query, pool.inputs, pool.distances)
            right_ids = [
                image.content_id
                for image in reader.iter_images_by_content_ids(shortlist.ids.tolist())
                if answer != ABSENT
                and (
                    image.id == answer.image_id if answer.image_id else image.label == answer.label
                )
            ]
            trials.append(Trial(shortlist, np.isin(shortlist.ids, right_ids), confirmation_index))
    return trials
