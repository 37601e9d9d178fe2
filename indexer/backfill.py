"""Embeds the stored contents for a new embedding space, from their files or their uploads."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from serupa.errors import (
    ImageTooLargeError,
    NotFoundError,
    SerupaError,
    UnreadableImageError,
)
from serupa.indexer.catalog.batching import iter_commit_batches
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.originals import open_original
from serupa.indexer.catalog.records import (
    PROVISIONAL_DECODER_VERSION,
    EmbeddingSpace,
    FileRecord,
    ImageContent,
    ImageRecord,
)
from serupa.indexer.catalog.sources import open_sources
from serupa.indexer.embedding.image_processor import ImageProcessor, load_space_models
from serupa.indexer.embedding.workers import WorkerPool
from serupa.indexer.sources.paths import get_source_prefix
from serupa.indexer.sources.scan import SourceMap
from serupa.indexer.sources.source import FileVersion, SourceUnavailableError
from serupa.messages import CommandRef, OptionRef
from serupa.models.imaging import Decoder
from serupa.progress import ProgressReporter, track_progress

_INDEX_COMMAND = CommandRef("Collection.index()", "index")

log = logging.getLogger("serupa")


def backfill_space(
    catalog: Catalog,
    space: EmbeddingSpace,
    workers: WorkerPool,
    decoder: Decoder,
    progress: ProgressReporter,
) -> None:
    """Embed every content that has no vectors in `space`, from its file or its upload."""
    with catalog.read_transaction() as reader:
        models = load_space_models(reader, [space])
        images = list(reader.iter_images_by_content_ids(reader.vectors.find_missing(space)))
        total_count = len(reader.list_content_ids())
        source_images = [image for image in images if not image.uploaded]
        records = reader.files.list_by_image_ids(image.id for image in source_images)
        prefixes = {get_source_prefix(record.qualified_path) for record in records}
        all_sources = open_sources(reader).items()
        sources = SourceMap(
            {prefix: source for prefix, source in all_sources if prefix in prefixes}
        )
    _require_available_sources(sources)
    upload_ids = {image.digest: image.id for image in images if image.uploaded}
    records_by_digest: dict[bytes | None, list[FileRecord]] = defaultdict(list)
    distinct_records = {
        (sources.get_canonical_path(record.qualified_path), record.digest): record
        for record in records
    }
    for record in distinct_records.values():
        if record.digest not in upload_ids:
            records_by_digest[record.digest].append(record)
    remote_digests = {
        record.digest
        for record in records
        if sources[get_source_prefix(record.qualified_path)].download_concurrency
    }

    def iter_contents() -> Iterator[ImageContent]:
        # Each pass tries another copy of the contents whose file had changed or was unreadable.
        while files := _pop_next_copies(records_by_digest):
            for result in workers.process_files(sources, files, {}, models):
                if result.value and records_by_digest.pop(result.value.digest, None) is not None:
                    yield result.value
        processor = ImageProcessor.from_models(models, decoder)
        for image_id in upload_ids.values():
            with suppress(NotFoundError):
                yield _embed_upload(catalog, processor, image_id)

    content_count = len(records_by_digest) + len(upload_ids)
    contents = track_progress(iter_contents(), "Re-embedding", content_count, progress)
    embedded_digests = _store_vectors(catalog, contents)
    failed = [image for image in source_images if image.digest not in embedded_digests]
    is_remote = all(image.digest in remote_digests for image in failed)
    if failed and is_remote and 2 * len({image.digest for image in failed}) <= total_count:
        _embed_thumbnails(catalog, ImageProcessor.from_models(models, decoder), failed)
    elif failed:
        raise SerupaError(
            t"{len(failed)} of the images, including {failed[0].path}, are unreadable or have "
            t"changed since indexing, so the old vectors remain active; restore the files or index "
            t"their source again ({OptionRef('prune', True)} removes unreadable images), and retry."
        )


def _store_vectors(catalog: Catalog, contents: Iterable[ImageContent]) -> set[bytes]:
    """Add the vectors of `contents` to the stored contents, and return their digests."""
    digests: set[bytes] = set()
    for batch in iter_commit_batches(contents):
        contents_by_digest = {content.digest: content for content in batch}
        with catalog.write_transaction() as writer:
            content_ids = writer.get_content_ids_by_digest(contents_by_digest)
            writer.vectors.add(
                {
                    content_id: contents_by_digest[digest]
                    for digest, content_id in content_ids.items()
                }
            )
        digests.update(contents_by_digest)
    return digests


def _embed_thumbnails(
    catalog: Catalog, processor: ImageProcessor, images: list[ImageRecord]
) -> None:
    """Embed the thumbnails of `images`, whose servers may never provide the originals again."""
    images_by_content_id = {image.content_id: image for image in images}
    with catalog.write_transaction() as writer:
        writer.update_decoder_version(images_by_content_id, PROVISIONAL_DECODER_VERSION)

    def iter_contents() -> Iterator[ImageContent]:
        for image in images_by_content_id.values():
            with suppress(NotFoundError):
                yield _embed_thumbnail(catalog, processor, image)

    _store_vectors(catalog, iter_contents())
    log.warning(
        "%d of the images, including %s, can't be downloaded or have changed, so their thumbnails "
        "were embedded; indexing embeds each original once it is available.",
        len(images),
        images[0].path,
    )


def _embed_thumbnail(
    catalog: Catalog, processor: ImageProcessor, image: ImageRecord
) -> ImageContent:
    with catalog.read_transaction() as reader:
        thumbnail = reader.get_thumbnail(image.content_id)
    return processor.process_thumbnail(thumbnail, image)


def _pop_next_copies(
    records_by_digest: Mapping[bytes | None, list[FileRecord]],
) -> dict[bytes, FileVersion]:
    """Pop one file for each digest. Its version token is empty, so only its bytes are compared."""
    records = [copies.pop() for copies in records_by_digest.values() if copies]
    return {record.qualified_path: FileVersion(record.size, "") for record in records}


def _require_available_sources(sources: SourceMap) -> None:
    for source in sources.values():
        try:
            source.check_available()
        except SourceUnavailableError as error:
            raise SerupaError(
                t"The images are unavailable: {error} If they have moved, run {_INDEX_COMMAND} "
                t"on their new location first."
            ) from None


def _embed_upload(catalog: Catalog, processor: ImageProcessor, image_id: int) -> ImageContent:
    image, file = open_original(catalog, image_id)
    try:
        with file:
            return processor.process_file(file)
    except ImageTooLargeError:
        raise
    except UnreadableImageError:
        # An earlier version accepted this upload. Uploads are never removed, so use its thumbnail.
        return _embed_thumbnail(catalog, processor, image)
