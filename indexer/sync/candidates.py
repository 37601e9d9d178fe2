"""Loads the files and the images that a run can affect, so that an unchanged file costs little."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import FileRecord, FileState, RemovalReason, Tombstone
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.indexer.sources.paths import get_source_prefix
from serupa.indexer.sources.source import FileVersion
from serupa.indexer.sync.diff import SourceDiff
from serupa.indexer.sync.identity import CandidateFile, KnownImage
from serupa.indexer.sync.metadata_loader import MetadataLoader

_MOVE_WINDOW_SECONDS = 7 * 24 * 3600
"""The longest time between the copy and the deletion that form a move."""


class CandidateLoader:
    """Builds the input of an `IdentityMatcher`."""

    def __init__(self, reader: CatalogReader, diff: SourceDiff, metadata: MetadataLoader) -> None:
        self._reader, self._diff, self._metadata = reader, diff, metadata
        self._records, self._versions = diff.file_records, diff.listing.files
        self._changed_paths = set(diff.changed_paths)
        self._missing_digests = {record.digest for record in diff.missing_records}
        self._deletions = {
            tombstone.id: tombstone
            for tombstone in diff.tombstones
            if tombstone.reason is RemovalReason.DELETED
        }

    def count_indexed_digests(self) -> Counter[bytes | None]:
        """Count the images whose path still has a file, by their digests before the run."""
        return Counter(
            record.digest
            for path, record in self._records.items()
            if record.is_indexed and path in self._versions
        )

    # Files

    def load_files(self) -> dict[bytes, CandidateFile]:
        files = {path: self._make_candidate(path) for path in self._iter_candidate_paths()}
        # If a stored row's key takes an image away from its file, that file needs another image.
        stored_keys = (file.key for file in files.values() if file.key and not file.has_new_row)
        owner_ids = [image_id for _, image_id, _ in self._reader.find_key_owners(stored_keys)]
        for record in self._reader.files.list_by_image_ids(owner_ids):
            if (path := record.qualified_path) in self._versions and path not in files:
                files[path] = self._make_candidate(path)
        return files

    def _iter_candidate_paths(self) -> Iterator[bytes]:
        """Yield the modified files, all that a new table applies to, and some excluded ones."""
        yield from filter(self._is_new_or_modified, self._diff.changed_paths)
        unclaimed_digests = self._missing_digests | {
            digest
            for tombstone in self._deletions.values()
            if tombstone.qualified_path not in self._records
            for digest in tombstone.digests
        }
        has_new_tables = bool(self._metadata.new_table_prefixes)
        for path, record in self._records.items():
            if record.state is FileState.DELETED:
                is_candidate = (
                    record.deleted_id not in self._deletions
                    or record.digest in unclaimed_digests
                    or self._metadata.has_new_table(path)
                )
            else:
                is_candidate = (
                    has_new_tables and record.is_indexed and self._metadata.has_new_table(path)
                )
            if is_candidate and path in self._versions:
                yield path

    def _is_new_or_modified(self, path: bytes) -> bool:
        """Return whether the file has new bytes, or may be an identical file that was renamed."""
        if path not in self._changed_paths:
            return False
        record = self._records.get(path)
        if record is None or record.digest is None or record.digest != self._diff.digests.get(path):
            return True
        old_time = self._get_modification_time(path, record.version)
        new_time = self._get_modification_time(path, self._versions[path])
        return record.digest in self._missing_digests and old_time != new_time

    def _get_modification_time(self, path: bytes, version: FileVersion) -> str | None:
        source = self._diff.listing.sources.get(get_source_prefix(path))
        return source.get_modification_time(version) if source else None

    def _make_candidate(self, path: bytes) -> CandidateFile:
        record = self._records.get(path)
        stored_digest, deleted_id = (record.digest, record.deleted_id) if record else (None, None)
        new_row = row = self._metadata.get_new_row(path)
        # A stored row for a path that has had an image belongs to that image, wherever it goes.
        if row is None and stored_digest is None:
            row = self._metadata.get_metadata(path).get_stored_row(path)
        is_modified = self._is_new_or_modified(path)
        return CandidateFile(
            path,
            self._diff.digests.get(path) if path in self._changed_paths else stored_digest,
            row,
            has_new_row=new_row is not None,
            modification_time=self._get_modification_time(path, self._versions[path])
            if is_modified
            else None,
            is_new_or_modified=is_modified,
            deleted_id=deleted_id if deleted_id in self._deletions else None,
        )

    def load_recent_copies(
        self, digests: Collection[bytes]
    ) -> Iterator[tuple[FileRecord, ImageAttributes, int]]:
        """Yield each unedited, recently added image with one of `digests`, in any source.

        Each comes as its file's record, its attributes and its `added_after_id`.
        """
        added_after_ids = self._reader.find_recent_copies(
            digests, time.time() - _MOVE_WINDOW_SECONDS
        )
        attributes = self._reader.get_unedited_attributes(added_after_ids)
        for record in self._reader.files.list_by_image_ids(added_after_ids):
            if record.image_id and not self._diff.is_missing(record.qualified_path):
                yield record, attributes[record.image_id], added_after_ids[record.image_id]

    # Images

    def load_images(self, files: Collection[CandidateFile]) -> list[KnownImage]:
        """Return the images that `files` have or may belong to, and the missing ones."""
        present_records = (self._records.get(file.path) for file in files)
        records = {
            record.image_id: record
            for record in (*self._diff.missing_records, *present_records)
            if record and record.image_id
        }
        tombstones = self._diff.tombstones if files or self._metadata.new_table_prefixes else []
        edited_ids = self._reader.get_edits([*records, *(tombstone.id for tombstone in tombstones)])
        images = []
        for image_id, attributes in self._reader.get_unedited_attributes(records).items():
            record = records[image_id]
            path = record.qualified_path
            is_present = path in self._versions
            may_be_renamed = not is_present or path in self._changed_paths
            images.append(
                KnownImage(
                    image_id,
                    path,
                    record.digest or b"",
                    attributes,
                    self._get_identity_key(path, attributes),
                    is_present=is_present,
                    modification_time=self._get_modification_time(path, record.version)
                    if may_be_renamed
                    else None,
                    is_edited=image_id in edited_ids,
                )
            )
        return [*images, *self._load_removed_images(tombstones, files, edited_ids)]

    def _get_identity_key(self, path: bytes, attributes: ImageAttributes) -> str | None:
        is_key_invalidated = (
            self._metadata.has_new_table(path)
            and self._metadata.get_metadata(path).changes_key_column
        )
        return None if is_key_invalidated else attributes.key

    def _load_removed_images(
        self,
        tombstones: Collection[Tombstone],
        files: Iterable[CandidateFile],
        edited_ids: Collection[int],
    ) -> Iterator[KnownImage]:
        if not tombstones:
            return
        digests = {file.digest for file in files}
        # A deleted image's file may be in a source that the run doesn't include.
        deleted_paths = (tombstone.qualified_path for tombstone in self._deletions.values())
        deleted_records = self._reader.files.get_by_paths(deleted_paths)
        keys = filter(None, (tombstone.get_attributes().key for tombstone in tombstones))
        reassigned_keys = {key for key, _, source in self._reader.find_key_owners(keys) if source}
        for tombstone in tombstones:
            path, attributes = tombstone.qualified_path, tombstone.get_attributes()
            record, required_prefix = self._records.get(path) or deleted_records.get(path), None
            if record and not tombstone.has_file(record):
                record = None
            if tombstone.removed_source_location:
                record, required_prefix = None, self._find_readded_source(tombstone)
                if required_prefix is None:
                    continue
            if attributes.key in reassigned_keys and tombstone.id not in self._deletions:
                continue
            digest = next((digest for digest in tombstone.digests if digest in digests), None)
            yield KnownImage(
                tombstone.id,
                path,
                (record and record.digest) or digest or tombstone.digest,
                attributes,
                self._get_identity_key(path, attributes),
                tombstone.reason,
                is_present=record is not None and not self._diff.is_missing(path),
                had_file=record is not None,
                modification_time=record and self._get_modification_time(path, record.version),
                is_edited=tombstone.id in edited_ids,
                required_prefix=required_prefix,
            )

    def _find_readded_source(self, tombstone: Tombstone) -> bytes | None:
        """Return the prefix of the source that has the name or the location of a removed one."""
        for prefix, source in self._diff.listing.sources.items():
            is_same_location = source.config.location == tombstone.removed_source_location
            if is_same_location or source.config.name == tombstone.get_attributes().source:
                return prefix
        return None
