"""Changes to individual records: uploading, editing, deleting by a filter, and undeleting."""

from collections.abc import Callable, Collection
from contextlib import suppress
from io import BytesIO
from typing import NamedTuple

from serupa.errors import ConflictError, InvalidValueError, NotFoundError, UnreadableImageError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import FileState, ImageRecord, RemovalReason
from serupa.indexer.catalog.sources import open_sources
from serupa.indexer.embedding.image_processor import ImageProcessor
from serupa.indexer.field_definitions import warn_unparsed_fields
from serupa.indexer.filtering.filters import Filter
from serupa.indexer.metadata.edits import LABEL_FIELD, ImageEdit
from serupa.indexer.metadata.fields import ImageAttributes, normalize_field_name, validate_key
from serupa.indexer.sources.file_reader import compute_digest, open_if_unchanged
from serupa.messages import OptionRef

ImageIdOrKey = int | str


class UploadResult(NamedTuple):
    image: ImageRecord
    is_new: bool


def find_image(reader: CatalogReader, id_or_key: ImageIdOrKey) -> ImageRecord:
    """Return the image with this id or key, or raise NotFoundError."""
    if isinstance(id_or_key, int):
        return reader.get_image(id_or_key)
    if image := reader.find_image_by_key(validate_key(id_or_key)):
        return image
    raise NotFoundError(f"No image has the key {id_or_key!r}.")


def store_upload(
    catalog: Catalog,
    data: bytes,
    attributes: ImageAttributes,
    create_processor: Callable[[CatalogReader], ImageProcessor],
) -> UploadResult:
    """Store `data`, replacing any upload with the same key. A stored content isn't re-embedded.

    Embedding runs outside the write transaction, so the call retries if the encoders change or
    the stored content is deleted concurrently.
    """
    digest = compute_digest(BytesIO(data))
    while True:
        with catalog.read_transaction() as reader:
            existing = _find_upload_by_key(reader, attributes.key)
            if existing and _is_upload_unchanged(reader, existing, digest, attributes):
                return UploadResult(existing, is_new=False)
            config_version = reader.state.encoder_config_version
            is_content_stored = bool(reader.get_content_ids_by_digest([digest]))
            processor = None if is_content_stored else create_processor(reader)
        new_contents = [processor.process_file(BytesIO(data), digest)] if processor else []
        with catalog.write_transaction() as writer:
            if writer.state.encoder_config_version == config_version and (
                new_contents or writer.get_content_ids_by_digest([digest])
            ):
                existing = _find_upload_by_key(writer, attributes.key)
                writer.add_contents(new_contents)
                existing_id = existing.id if existing else None
                image_id = writer.upsert_upload(existing_id, digest, attributes, data)
                warn_unparsed_fields(writer, image := writer.get_image(image_id))
                return UploadResult(image, is_new=existing is None)


def _is_upload_unchanged(
    reader: CatalogReader, image: ImageRecord, digest: bytes, attributes: ImageAttributes
) -> bool:
    stored_attributes = reader.get_unedited_attributes([image.id])[image.id]
    return image.digest == digest and stored_attributes.is_identical(attributes)


def _find_upload_by_key(reader: CatalogReader, key: str | None) -> ImageRecord | None:
    """Return the upload with `key`, if any. Raise ConflictError if a source's image has `key`."""
    image = None if key is None else reader.find_image_by_key(key)
    if image and not image.uploaded:
        raise ConflictError(
            f"The key {key!r} belongs to the file {image.path}, which is never overwritten; edit "
            "that image, replace its file, or use another key."
        )
    return image


def edit_image(catalog: Catalog, id_or_key: ImageIdOrKey, patch: object) -> ImageRecord:
    """Merge the JSON merge patch `patch` into the image's edit, and return the updated record."""
    with catalog.write_transaction() as writer:
        image = find_image(writer, id_or_key)
        edit = writer.get_edits([image.id]).get(image.id, ImageEdit())
        writer.set_edit(image.id, edit.merge(ImageEdit.from_merge_patch(patch, image.metadata)))
        warn_unparsed_fields(writer, image := writer.get_image(image.id))
        return image


def revert_edits(
    catalog: Catalog, id_or_key: ImageIdOrKey, field_names: Collection[str]
) -> ImageRecord:
    """Discard the edits of `field_names`, or all edits if `field_names` is empty."""
    with catalog.write_transaction() as writer:
        image = find_image(writer, id_or_key)
        valid_names = {*map(normalize_field_name, (*image.edited, LABEL_FIELD))}
        valid_names.update(writer.fields)
        for name in field_names:
            if normalize_field_name(name) not in valid_names:
                edited_names = ", ".join(image.edited) or "none"
                raise InvalidValueError(
                    "field", f"There is no {name!r}; the edited fields are: {edited_names}."
                )
        edit = writer.get_edits([image.id]).get(image.id, ImageEdit())
        writer.set_edit(image.id, edit.exclude_fields(field_names or edit.field_names))
        return writer.get_image(image.id)


def remove_matching_images(
    catalog: Catalog, image_filter: Filter, confirmed_count: int | None
) -> int:
    """Delete the matching images and return their number, which must equal `confirmed_count`."""
    with catalog.write_transaction() as writer:
        if not writer.compile_filter(image_filter):
            raise InvalidValueError("where", "Specify a label, a folder or a field to delete by.")
        image_ids = writer.list_matching_ids(image_filter)
        if confirmed_count != len(image_ids):
            mismatch = "" if confirmed_count is None else f", not {confirmed_count}"
            raise ConflictError(
                t"The filter matches {len(image_ids)}{mismatch}, and none was deleted; pass that "
                t"number as {OptionRef('confirm')} to delete them."
            )
        writer.remove_images(image_ids)
        return len(image_ids)


def undelete_image(
    catalog: Catalog, image_id: int, config_version: int, processor: ImageProcessor
) -> ImageRecord | None:
    """Restore a source's deleted image. `processor` was created at `config_version`.

    Return None if its file is unavailable or the catalog changed concurrently. The image is then
    marked as undeleted, and the next indexing run restores it.
    """
    with catalog.read_transaction() as reader:
        tombstone = reader.tombstones.get_by_ids([image_id]).get(image_id)
        if tombstone is None or tombstone.reason is not RemovalReason.DELETED:
            raise NotFoundError(f"Image {image_id} is not among the sources' deleted images.")
        if (key := tombstone.get_attributes().key) and (owner := reader.find_image_by_key(key)):
            raise ConflictError(
                f"Image {image_id} can't be restored, because image {owner.id} ({owner.path}) has "
                f"its key {key!r} now; delete that image first."
            )
        path, sources = tombstone.qualified_path, open_sources(reader)
        record = reader.files.get_by_paths([path]).get(path)

    content = None
    is_own_file = record and tombstone.has_file(record) and not tombstone.removed_source_location
    if (
        record
        and record.digest
        and is_own_file
        and (file := open_if_unchanged(sources, path, record.size, record.digest))
    ):
        with file, suppress(UnreadableImageError):
            content = processor.process_file(file, record.digest)
    with catalog.write_transaction() as writer:
        is_catalog_unchanged = (
            writer.files.get_by_paths([path]) == {path: record}
            and writer.tombstones.get_by_ids([image_id]) == {image_id: tombstone}
            and writer.state.encoder_config_version == config_version
        )
        if not (content and record and tombstone.attributes and is_catalog_unchanged):
            writer.tombstones.mark_undeleted(image_id)
            return None
        writer.add_contents([content])
        content_id = writer.get_content_ids_by_digest([content.digest])[content.digest]
        writer.restore_images({image_id: (content_id, tombstone.attributes)})
        writer.files.upsert_records(
            [record._replace(state=FileState.INDEXED, image_id=image_id, deleted_id=None)]
        )
        return writer.get_image(image_id)
