"""Stores the state of the sources' files as of the last scan."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from serupa.indexer.catalog.batching import KEYS_PARAMETER, BatchExecutor
from serupa.indexer.catalog.records import FileRecord, FileState, RemovalReason
from serupa.indexer.catalog.schema import files, images, tombstones
from serupa.indexer.sources.paths import get_prefix_range

_MAX_PATH_KEY_BYTES = 1024
"""PostgreSQL rejects an index entry of over 2,704 bytes, and a signed URL can be longer."""

QUALIFIED_PATH = sa.func.coalesce(files.c.long_path, files.c.path_key)

_SELECT_FILES = sa.select(
    QUALIFIED_PATH,
    *files.c["size", "version_token", "state", "digest"],
    images.c.id,
    *files.c["error_message", "retry"],
    sa.func.coalesce(files.c.deleted_id, files.c.image_id),
    files.c.retry_token,
).outerjoin_from(files, images, files.c.image_id == images.c.id)
_STATES_BY_VALUE = {state.value: state for state in FileState}


class FileRepository(BatchExecutor):
    def list_by_image_ids(self, image_ids: Iterable[int]) -> list[FileRecord]:
        query = _SELECT_FILES.where(files.c.image_id.in_(KEYS_PARAMETER))
        return list(map(_to_file_record, self._select_by_keys(query, image_ids)))

    def list_by_sources(self, source_prefixes: Iterable[bytes]) -> list[FileRecord]:
        queries = map(_SELECT_FILES.where, map(build_prefix_condition, source_prefixes))
        rows = (row for query in queries for row in self.connection.execute(query).all())
        return list(map(_to_file_record, rows))

    def get_by_paths(self, paths: Iterable[bytes]) -> dict[bytes, FileRecord]:
        query = _SELECT_FILES.where(files.c.path_key.in_(KEYS_PARAMETER))
        records = map(_to_file_record, self._select_by_keys(query, map(_get_path_key, paths)))
        return {record.qualified_path: record for record in records}

    def get_paths_by_image_id(self) -> dict[int, bytes]:
        query = sa.select(images.c.id, QUALIFIED_PATH).where(files.c.image_id == images.c.id)
        return dict(self.connection.execute(query).all())

    def get_skipped(self, offset: int = 0, limit: int | None = None) -> dict[bytes, str]:
        """Return the error message of each unreadable file, in path order."""
        query = sa.select(QUALIFIED_PATH, files.c.error_message).where(
            files.c.error_message.is_not(None)
        )
        query = query.order_by(files.c.path_key).offset(offset).limit(limit)
        return dict(self.connection.execute(query).all())

    def count_skipped(self) -> int:
        return self.connection.execute(sa.select(sa.func.count(files.c.error_message))).scalar_one()

    def get_excluded(self) -> dict[bytes, int]:
        """Return the id of the deleted image that keeps out each excluded file, in path order."""
        query = sa.select(QUALIFIED_PATH, tombstones.c.id).where(
            tombstones.c.id == sa.func.coalesce(files.c.deleted_id, files.c.image_id),
            tombstones.c.reason == RemovalReason.DELETED,
        )
        # Without a deletion, this needn't scan the files.
        has_deletions = sa.exists().where(tombstones.c.reason == RemovalReason.DELETED)
        if not self.connection.scalar(sa.select(has_deletions)):
            return {}
        return dict(sorted(self.connection.execute(query).all()))

    def upsert_records(self, records: Sequence[FileRecord]) -> None:
        self.delete_by_paths(record.qualified_path for record in records)
        self._insert_rows(files, map(_to_row, records))

    def delete_by_paths(self, paths: Iterable[bytes]) -> None:
        self._delete_by_keys(files.c.path_key, map(_get_path_key, paths))

    def delete_by_image_ids(self, image_ids: Iterable[int]) -> None:
        self._delete_by_keys(files.c.image_id, image_ids)


def build_prefix_condition(source_prefix: bytes) -> sa.ColumnElement[bool]:
    start, end = get_prefix_range(source_prefix)
    condition = files.c.path_key >= start
    return condition & (files.c.path_key < end) if end else condition


def _get_path_key(path: bytes) -> bytes:
    if len(path) <= _MAX_PATH_KEY_BYTES:
        return path
    return path[:_MAX_PATH_KEY_BYTES] + hashlib.sha256(path).digest()


def _to_row(record: FileRecord) -> dict[str, Any]:
    row = record._asdict()
    path = row.pop("qualified_path")
    row["path_key"] = path_key = _get_path_key(path)
    row["long_path"] = None if path_key == path else path
    return row


def _to_file_record(row: Sequence[Any]) -> FileRecord:
    path, size, version, stored_state, digest, image_id, message, retry, linked_id, token = row
    state = _STATES_BY_VALUE[stored_state]
    # Deleting an image leaves its file's row as it is, so `images` is authoritative.
    if state is FileState.INDEXED and image_id is None:
        state = FileState.DELETED
    deleted_id = linked_id if image_id is None else None
    return FileRecord(
        path, size, version, state, digest, image_id, message, retry, deleted_id, token
    )
