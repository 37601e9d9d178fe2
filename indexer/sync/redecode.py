"""Decodes again the contents that were decoded with other bands or by an older decoder version.

Only a content whose pixels now differ, or whose vectors are provisional, is re-embedded.
"""

import logging
from collections.abc import Iterator
from itertools import batched, chain
from typing import BinaryIO, NamedTuple

from serupa.concurrency import map_in_threads
from serupa.errors import NotFoundError
from serupa.indexer.catalog.batching import iter_commit_batches
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.originals import open_original
from serupa.indexer.catalog.records import (
    PROVISIONAL_DECODER_VERSION,
    FileRecord,
    FileState,
    ImageContent,
    ImageRecord,
    RemovalReason,
)
from serupa.indexer.catalog.writer import CatalogWriter
from serupa.indexer.embedding.image_processor import ImageProcessor, load_space_models
from serupa.indexer.sources.file_reader import (
    FileResult,
    open_source_file,
    read_image_stream,
    read_source_file,
)
from serupa.indexer.sources.paths import format_path
from serupa.indexer.sources.scan import SourceScan
from serupa.indexer.sync.plan import SyncCounts
from serupa.indexer.sync.source_resolution import PRUNE_OPTION
from serupa.messages import Interface, Message, format_message
from serupa.models.imaging import Decoder
from serupa.models.imaging.formats import jpeg
from serupa.progress import ProgressReporter, track_progress

_CONTENT_BATCH_SIZE = 500

log = logging.getLogger("serupa")


class _StoredContent(NamedTuple):
    image: ImageRecord
    """An image with this content, whose original is available."""
    file_record: FileRecord | None
    """None for an upload."""
    thumbnail: bytes
    is_provisional: bool


def redecode_outdated_contents(
    catalog: Catalog,
    scan: SourceScan,
    decoder: Decoder,
    progress: ProgressReporter,
    prune: bool,
    counts: SyncCounts,
) -> None:
    """Update the outdated contents whose originals are available, and add to `counts`."""
    with catalog.read_transaction() as reader:
        if not (decoder_versions := reader.get_outdated_contents()):
            return
    available_contents = _iter_available_contents(catalog, scan, decoder_versions)
    if (first_content := next(available_contents, None)) is None:
        return  # Loading the models is slow.
    with catalog.read_transaction() as reader:
        image_count = reader.count_images()
        models = load_space_models(reader, reader.list_spaces())
        processor = ImageProcessor.from_models(models, decoder)

    results = map_in_threads(
        lambda stored: (
            stored.image.content_id,
            _redecode_content(catalog, scan, processor, stored),
        ),
        chain([first_content], available_contents),
    )
    tracked_results = track_progress(results, "Reading again", len(decoder_versions), progress)
    error_messages: dict[int, str] = {}
    for batch in iter_commit_batches(tracked_results):
        error_messages |= {
            content_id: result.error_message
            for content_id, result in batch
            if result.error_message and not result.is_transient
        }
        with catalog.write_transaction() as writer:
            writer.update_decoder_version(
                [content_id for content_id, result in batch if not result.error_message]
            )
            counts.changed += writer.replace_redecoded_contents(
                [result.value for _, result in batch if result.value]
            )
    if 2 * len(error_messages) > image_count and not prune:
        counts.add_blocked_reason(
            Message(
                t"{len(error_messages)} of the images are no longer readable, but that is more "
                t"than half of the collection, so none was removed; to remove them, run again "
                t"with {PRUNE_OPTION}."
            )
        )
        return
    for failures in iter_commit_batches(error_messages.items()):
        with catalog.write_transaction() as writer:
            for content_id, error_message in failures:
                counts.removed += _remove_unreadable_images(writer, content_id, error_message)
            writer.update_decoder_version([content_id for content_id, _ in failures])


def _iter_available_contents(
    catalog: Catalog, scan: SourceScan, decoder_versions: dict[int, int]
) -> Iterator[_StoredContent]:
    """Yield each of the contents that has an upload, or an unchanged file in `scan`."""
    for batch in batched(decoder_versions, _CONTENT_BATCH_SIZE):
        with catalog.read_transaction() as reader:
            images = list(reader.iter_images_by_content_ids(batch))
            thumbnails = reader.get_thumbnails(batch)
            records = reader.files.list_by_image_ids(image.id for image in images)
        unchanged_records = {
            record.image_id: record
            for record in records
            if scan.files.get(record.qualified_path) == record.version
            and record.qualified_path not in scan.archived_paths
        }
        images_by_content_id = {
            image.content_id: image
            for image in images
            if image.uploaded or image.id in unchanged_records
        }
        for content_id, image in images_by_content_id.items():
            is_provisional = decoder_versions[content_id] == PROVISIONAL_DECODER_VERSION
            yield _StoredContent(
                image, unchanged_records.get(image.id), thumbnails[content_id], is_provisional
            )


def _redecode_content(
    catalog: Catalog, scan: SourceScan, processor: ImageProcessor, stored: _StoredContent
) -> FileResult[ImageContent | None]:
    """Return a result whose value is the new content, or None if the pixels are unchanged."""

    def process_file(file: BinaryIO) -> ImageContent | None:
        if stored.is_provisional:
            return processor.process_file(file)
        if jpeg.is_decoder_independent_jpeg(file):
            return None
        return processor.process_file_if_changed(file, stored.image, stored.thumbnail)

    if record := stored.file_record:
        open_result = open_source_file(scan.sources, record.qualified_path, record.version)
        return read_source_file(scan.sources, record.qualified_path, open_result, process_file)
    try:
        with open_original(catalog, stored.image.id)[1] as file:
            return read_image_stream(file, stored.image.path.encode(), process_file)
    except NotFoundError:
        return FileResult()


def _remove_unreadable_images(writer: CatalogWriter, content_id: int, error_message: str) -> int:
    """Remove the source images with `content_id`, and return their number.

    An upload is kept, because the catalog has the only copy of its bytes.
    """
    image_ids = [image.id for image in writer.iter_images_by_content_ids([content_id])]
    records = writer.files.list_by_image_ids(image_ids)
    writer.remove_images(
        [record.image_id for record in records if record.image_id], RemovalReason.UNREADABLE
    )
    stored_message = format_message(error_message, Interface.HTTP)
    writer.files.upsert_records(
        [
            FileRecord(
                record.qualified_path,
                *record.version,
                FileState.SKIPPED,
                error_message=stored_message,
            )
            for record in records
        ]
    )
    for record in records:
        log.warning("Skipped %s: %s", format_path(record.qualified_path), error_message)
    return len(records)
