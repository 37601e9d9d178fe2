"""Adds, lists and removes feedback, and finds the images that it refers to now."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from serupa.errors import InvalidValueError, NotFoundError, SerupaError
from serupa.indexer.catalog.batching import iter_commit_batches
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.feedback import ABSENT, Answer, StoredFeedback
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.embedding.embedder import Embedder, ViewEmbeddings
from serupa.indexer.embedding.workers import read_files
from serupa.indexer.evaluation.dataset import read_dataset
from serupa.indexer.feedback.results import Feedback
from serupa.indexer.filtering.filters import Filter
from serupa.indexer.metadata.fields import validate_label
from serupa.indexer.records import find_image
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.sources.paths import format_path
from serupa.messages import OptionRef
from serupa.models.imaging import Box, Decoder
from serupa.options import FeedbackOptions
from serupa.progress import ProgressReporter, track_progress

_COPY_MAX_EDGE = 448
_COPY_QUALITY = 85

log = logging.getLogger("serupa")


class _Photograph(NamedTuple):
    digest: bytes
    jpeg: bytes = b""
    """Empty if it is stored already."""
    embeddings_by_space: Sequence[tuple[int, ViewEmbeddings]] = ()


def add_feedback(
    catalog: Catalog, resources: ResourceCache, data: bytes, options: FeedbackOptions
) -> Feedback:
    """Store the photograph `data`. If it is stored already, replace its answer."""
    with catalog.read_transaction() as reader:
        answer = _find_answer(reader, options)
        prepare = _create_preparer(catalog, resources, reader)
    box = Box(*options.box) if options.box else None
    while not (ids := _store_photographs(catalog, [(prepare(data, box), answer)])):
        pass  # Its stored copy was removed meanwhile.
    with catalog.read_transaction() as reader:
        return get_feedback(reader, ids[0])


def add_feedback_directory(
    catalog: Catalog, resources: ResourceCache, directory: Path, progress: ProgressReporter
) -> int:
    """Store each photograph with the label of its subdirectory, and return their number."""
    with catalog.read_transaction() as reader:
        decoder, prepare = (
            resources.get_decoder(reader),
            _create_preparer(catalog, resources, reader),
        )
        known_labels = reader.count_images_by_label().keys() - {None}
    dataset, labels_by_path = read_dataset(directory, None, decoder, progress), {}
    for path, label, _ in dataset.examples:
        if label in known_labels:
            labels_by_path[path] = label
        else:
            reason = f"No image has the label {label!r}" if label else "It isn't in a subdirectory"
            log.warning("Skipped %s: %s.", format_path(path), reason)
    if not labels_by_path:
        raise SerupaError(
            f"{directory} has no photograph in a subdirectory that is named after a label of the "
            "collection."
        )

    def read_photograph(file: BinaryIO, _: bytes) -> _Photograph:
        return prepare(file.read(), None)

    files, count = {path: dataset.scan.files[path] for path in labels_by_path}, 0
    results = zip(files, read_files(dataset.scan.sources, files, read_photograph), strict=True)
    for batch in iter_commit_batches(track_progress(results, "Embedding", len(files), progress)):
        photographs = []
        for path, result in batch:
            if result.value:
                photographs.append((result.value, Answer(label=labels_by_path[path])))
            else:
                log.warning(
                    "Skipped %s: %s", format_path(path), result.error_message or "It changed."
                )
        count += len(_store_photographs(catalog, photographs))
    return count


def _find_answer(reader: CatalogReader, options: FeedbackOptions) -> Answer:
    names = [name for name in Answer._fields if getattr(options, name) is not None]
    if len(names) > 1:
        raise InvalidValueError(names[1], t"Give either this or {OptionRef(names[0])}, not both.")
    if options.label is not None:
        label = validate_label(options.label)
        if not (label and reader.list_images(0, 1, Filter(labels=(label,)))):
            raise NotFoundError(f"No image has the label {options.label!r}.")
        return Answer(label=label)
    if not names:
        return ABSENT
    image = find_image(reader, getattr(options, names[0]))
    return Answer(image.id, image.key, image.label)


def _create_preparer(
    catalog: Catalog, resources: ResourceCache, reader: CatalogReader
) -> Callable[[bytes, Box | None], _Photograph]:
    spaces = resources.list_spaces(reader)
    embedders = {space.id: resources.get_embedder(reader, space) for space in spaces}
    return partial(_prepare_photograph, catalog, resources.get_decoder(reader), embedders)


def _prepare_photograph(
    catalog: Catalog, decoder: Decoder, embedders: dict[int, Embedder], data: bytes, box: Box | None
) -> _Photograph:
    """Embed `data` as a search would, and make the copy that a later encoder embeds."""
    digest = hashlib.sha256(data + (repr(tuple(box)).encode() if box else b"")).digest()
    with catalog.read_transaction() as reader:
        if reader.feedback.get_ids_by_digest([digest]):
            return _Photograph(digest)
    jpeg = decoder.decode(data, _COPY_MAX_EDGE, box).encode_jpeg(_COPY_MAX_EDGE, _COPY_QUALITY)
    embeddings_by_space = [
        (space_id, embedder.embed_query(data, box)) for space_id, embedder in embedders.items()
    ]
    return _Photograph(digest, jpeg, embeddings_by_space)


def _store_photographs(catalog: Catalog, items: list[tuple[_Photograph, Answer]]) -> list[int]:
    """Return the feedback ids. A photograph that was stored, but no longer is, is left out."""
    feedback_ids = []
    with catalog.write_transaction() as writer:
        space_ids = {space.id for space in writer.list_spaces()}
        for (digest, jpeg, embeddings_by_space), answer in items:
            if feedback_id := writer.feedback.get_ids_by_digest([digest]).get(digest):
                writer.feedback.set_answer(feedback_id, answer)
            elif jpeg:
                writer.set_state(
                    last_feedback_id=(feedback_id := writer.state.last_feedback_id + 1)
                )
                record = StoredFeedback(feedback_id, int(time.time()), answer)
                writer.feedback.add(record, digest, jpeg)
                for space_id, embeddings in embeddings_by_space:
                    if space_id in space_ids:
                        writer.feedback.add_embeddings(space_id, {feedback_id: embeddings})
            else:
                continue
            feedback_ids.append(feedback_id)
    return feedback_ids


def resolve_answers(reader: CatalogReader, answers: Iterable[Answer]) -> dict[Answer, Answer]:
    """Return what each of `answers` means now.

    An image that no longer exists is followed by its key or, if it had none, by its label. If no
    image has that key now, the answer stays as it is, and is unusable until one does.
    """
    resolved = {answer: answer for answer in answers}
    image_ids = {answer.image_id for answer in resolved if answer.image_id}
    owner_ids = {
        key: owner_id
        for key, owner_id, _ in reader.find_key_owners(
            {answer.key for answer in resolved if answer.key}
        )
    }
    images = {image.id: image for image in reader.get_images({*image_ids, *owner_ids.values()})}
    for answer in resolved:
        image = images.get(answer.image_id or 0) or images.get(owner_ids.get(answer.key or "", 0))
        if image:
            resolved[answer] = Answer(image.id, image.key, image.label)
        elif answer.label and not answer.key:
            resolved[answer] = Answer(label=answer.label)
    return resolved


def list_feedback(reader: CatalogReader, after_id: int, limit: int | None) -> list[Feedback]:
    records = reader.feedback.list_page(after_id, limit)
    answers = resolve_answers(reader, (record.answer for record in records))
    return [
        Feedback(feedback_id, *answers[answer], datetime.fromtimestamp(added_at, UTC))
        for feedback_id, added_at, answer in records
    ]


def get_feedback(reader: CatalogReader, feedback_id: int) -> Feedback:
    for record in list_feedback(reader, feedback_id - 1, 1):
        if record.id == feedback_id:
            return record
    raise NotFoundError(f"There is no feedback {feedback_id}.")


def get_photograph(reader: CatalogReader, feedback_id: int) -> bytes:
    """Return the stored JPEG, which has no metadata."""
    get_feedback(reader, feedback_id)
    return reader.feedback.get_photographs([feedback_id])[feedback_id]


def remove_feedback(catalog: Catalog, feedback_ids: Sequence[int] | None) -> int:
    """Remove this feedback, or for None all of it, and return the count."""
    with catalog.write_transaction() as writer:
        if feedback_ids is None:
            removed_ids = {record.id for record in writer.feedback.list_page()}
        else:
            removed_ids = {get_feedback(writer, feedback_id).id for feedback_id in feedback_ids}
        writer.feedback.delete_by_ids(removed_ids)
    catalog.compact()
    return len(removed_ids)
