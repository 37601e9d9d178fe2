"""Writes assignments of files to images, and removes images, given the catalog's current state."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from serupa.indexer.catalog.batching import iter_commit_batches
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.records import FileRecord, FileState, RemovalReason
from serupa.indexer.catalog.writer import CatalogWriter
from serupa.indexer.metadata.edits import ImageEdit
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.indexer.sync.plan import Assignment


def link_files(
    writer: CatalogWriter,
    assignments: Sequence[Assignment],
    added_after_id: int,
    attribute_updates: Mapping[int, ImageAttributes] = {},
) -> list[Assignment]:
    """Apply the `assignments` whose content is stored or not needed, and return the others.

    An image may have been deleted or undeleted since planning. One whose path is taken is removed.
    `attribute_updates` are applied with the assignments, since images may exchange their keys.
    """
    planned_ids = [assignment.image.id for assignment in assignments if assignment.image]
    tombstones = writer.tombstones.get_by_ids(planned_ids)
    old_content_ids = writer.get_content_ids_by_image(planned_ids)
    content_ids = writer.get_content_ids_by_digest(
        {assignment.digest for assignment in assignments if assignment.digest}
    )
    excluded, updated, restored = (dict[int, Assignment]() for _ in range(3))
    added, unlinked = [], []
    for assignment in assignments:
        image_id = assignment.image.id if assignment.image else 0
        if image_id in tombstones and tombstones[image_id].reason is RemovalReason.DELETED:
            excluded[image_id] = assignment
        elif assignment.digest not in content_ids:
            unlinked.append(assignment)
        elif image_id in tombstones or image_id in old_content_ids:
            (restored if image_id in tombstones else updated)[image_id] = assignment
        else:
            added.append(assignment)

    def get_content(assignment: Assignment) -> tuple[int, ImageAttributes]:
        return content_ids[assignment.digest or b""], assignment.attributes

    linked = excluded | updated | restored
    displaced_content_ids = _remove_displaced_images(writer, linked, added, excluded)
    new_attributes = {**attribute_updates} | {
        image_id: assignment.attributes for image_id, assignment in linked.items()
    }
    writer.update_attributes(new_attributes)
    writer.tombstones.update_attributes(new_attributes)
    writer.restore_images(
        {image_id: get_content(assignment) for image_id, assignment in restored.items()}
    )
    new_ids = writer.add_images(list(map(get_content, added)), added_after_id=added_after_id)
    writer.replace_contents(
        {
            image_id: content_id
            for image_id, assignment in updated.items()
            if (content_id := get_content(assignment)[0]) != old_content_ids[image_id]
        }
    )
    writer.delete_unreferenced_contents(displaced_content_ids)

    indexed = updated | restored | dict(zip(new_ids, added, strict=True))
    excluded_records = [
        FileRecord(path, *version, FileState.DELETED, digest, deleted_id=image_id)
        for image_id, (path, version, digest, *_) in excluded.items()
    ]
    indexed_records = [
        FileRecord(path, *version, FileState.INDEXED, digest, image_id)
        for image_id, (path, version, digest, *_) in indexed.items()
    ]
    writer.files.delete_by_image_ids(updated)
    writer.files.upsert_records(excluded_records + indexed_records)
    writer.tombstones.update_files(excluded_records)
    return unlinked


def _remove_displaced_images(
    writer: CatalogWriter,
    linked: Mapping[int, Assignment],
    added: Sequence[Assignment],
    deleted_ids: Collection[int],
) -> Collection[int]:
    """Remove the other images at the assignments' paths. Return their content ids, which stay."""
    records = writer.files.get_by_paths(
        assignment.path for assignment in (*linked.values(), *added)
    )
    displaced_ids = {
        record.image_id for record in records.values() if record.image_id
    } - linked.keys()
    if not displaced_ids:
        return ()
    target_ids = {
        assignment.merged_image_id: image_id
        for image_id, assignment in linked.items()
        if assignment.merged_image_id
        and assignment.merged_image_id in displaced_ids
        and image_id not in deleted_ids
    }
    for merged_image_id, edit in writer.get_edits(target_ids).items():
        image_id = target_ids[merged_image_id]
        writer.store_edit(
            image_id, writer.get_edits([image_id]).get(image_id, ImageEdit()).merge(edit)
        )
    writer.files.delete_by_image_ids(target_ids)  # An image without a file gets no tombstone.
    return writer.remove_images_keeping_contents(displaced_ids, RemovalReason.MISSING)


def remove_source_images(
    writer: CatalogWriter, image_ids: Collection[int], reason: RemovalReason
) -> None:
    """Replace the images by tombstones, and delete the records of their files."""
    writer.remove_images(image_ids, reason)
    writer.files.delete_by_image_ids(image_ids)


def remove_missing_images(catalog: Catalog, image_ids: Iterable[int]) -> None:
    for batch in iter_commit_batches(image_ids):
        with catalog.write_transaction() as writer:
            remove_source_images(writer, batch, RemovalReason.MISSING)
