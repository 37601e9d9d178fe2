"""Stores tombstones: the records of removed source images, which can be restored with their ids."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from serupa.indexer.catalog.batching import KEYS_PARAMETER, BatchExecutor
from serupa.indexer.catalog.records import (
    URL_SCHEME_SEPARATOR,
    FileRecord,
    RemovalReason,
    Tombstone,
)
from serupa.indexer.catalog.schema import edits, tombstones
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.indexer.sources.paths import format_path, get_relative_path

_SELECT_TOMBSTONES = sa.select(
    *tombstones.c["id", "reason", "removed_at", "qualified_path", "size", "digest"],
    *tombstones.c["label", "metadata", "key", "source", "row_name"],
    *tombstones.c["removed_source_location", "last_size", "last_digest"],
)
_UPDATE_TOMBSTONE = tombstones.update().where(tombstones.c.id == sa.bindparam("target_id"))


class TombstoneRepository(BatchExecutor):
    def list_all(self, reason: RemovalReason | None = None) -> list[Tombstone]:
        """Return the tombstones in id order; if `reason` is given, only those that have it."""
        query = _SELECT_TOMBSTONES.order_by(tombstones.c.id)
        if reason:
            query = query.where(tombstones.c.reason == reason)
        return list(map(_to_tombstone, self.connection.execute(query)))

    def get_by_ids(self, image_ids: Iterable[int]) -> dict[int, Tombstone]:
        query = _SELECT_TOMBSTONES.where(tombstones.c.id.in_(KEYS_PARAMETER))
        return {row.id: _to_tombstone(row) for row in self._select_by_keys(query, image_ids)}

    def add_tombstones(
        self, removed_images: Iterable[tuple[FileRecord, ImageAttributes]], reason: RemovalReason
    ) -> None:
        removed_at = int(time.time())
        rows = (
            {
                "id": file.image_id,
                "reason": reason,
                "removed_at": removed_at,
                "qualified_path": file.qualified_path,
                "size": file.size,
                "digest": file.digest,
                **_to_attribute_columns(attributes),
            }
            for file, attributes in removed_images
        )
        self._insert_rows(tombstones, rows)

    def update_attributes(self, attributes_by_id: Mapping[int, ImageAttributes]) -> None:
        """Update those of the ids that have a tombstone."""
        stored_ids = self.get_by_ids(attributes_by_id)
        rows = (
            {
                "target_id": image_id,
                **_to_attribute_columns(attributes),
            }
            for image_id, attributes in attributes_by_id.items()
            if image_id in stored_ids
        )
        self._execute_many(_UPDATE_TOMBSTONE, rows)

    def update_files(self, records: Sequence[FileRecord]) -> None:
        """Follow the file of each deleted image to its new path and its new content."""
        paths = (
            {"target_id": record.deleted_id, "qualified_path": record.qualified_path}
            for record in records
        )
        self._execute_many(_UPDATE_TOMBSTONE.values(removed_source_location=None), paths)
        contents = (
            {"target_id": record.deleted_id, "last_size": record.size, "last_digest": record.digest}
            for record in records
            if record.digest and record.size  # All empty files are identical.
        )
        self._execute_many(_UPDATE_TOMBSTONE, contents)

    def mark_source_removed(self, source_name: str, location: bytes) -> None:
        update = tombstones.update().where(
            tombstones.c.source == source_name, tombstones.c.removed_source_location.is_(None)
        )
        self.connection.execute(update.values(removed_source_location=location))

    def mark_undeleted(self, image_id: int) -> None:
        update = tombstones.update().where(tombstones.c.id == image_id)
        self.connection.execute(
            update.values(reason=RemovalReason.UNDELETED, removed_at=int(time.time()))
        )

    def list_expired(self, before: float) -> list[int]:
        """Return the ids of the tombstones older than the Unix time `before`, with exceptions.

        A deletion never expires, nor an edit, nor the binding of a row to a file: the row's name
        might then match an unrelated file.
        """
        has_no_binding = sa.or_(
            tombstones.c.row_name.is_(None),
            tombstones.c.row_name.contains(URL_SCHEME_SEPARATOR),
            tombstones.c.removed_source_location.is_not(None),
        )
        query = sa.select(tombstones.c.id).where(
            tombstones.c.reason != RemovalReason.DELETED,
            tombstones.c.removed_at < int(before),
            ~sa.exists().where(edits.c.image_id == tombstones.c.id),
            has_no_binding,
        )
        return list(self.connection.scalars(query))

    def delete_by_ids(self, image_ids: Iterable[int]) -> None:
        self._delete_by_keys(tombstones.c.id, image_ids)


def _to_attribute_columns(attributes: ImageAttributes) -> dict[str, Any]:
    """Omit `path`, which a tombstone derives from its qualified path."""
    return {name: value for name, value in attributes._asdict().items() if name != "path"}


def _to_tombstone(row: Sequence[Any]) -> Tombstone:
    image_id, reason, removed_at, qualified_path, size, digest, label, metadata, *others = row
    key, source, row_name, *optional_values = others
    attributes = None
    if metadata is not None:
        path = format_path(get_relative_path(qualified_path))
        attributes = ImageAttributes(path, label, metadata, key, source, row_name)
    return Tombstone(
        image_id,
        RemovalReason(reason),
        removed_at,
        qualified_path,
        size,
        digest,
        attributes,
        *optional_values,
    )
