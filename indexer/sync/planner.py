"""Computes a `SyncPlan` from the differences between the sources and the catalog."""

from collections.abc import Collection, Iterator, Mapping

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import FileRecord, FileState, RemovalReason
from serupa.indexer.metadata.fields import ImageAttributes, combine_values
from serupa.indexer.metadata.matcher import get_directory_label
from serupa.indexer.metadata.rows import MetadataRow
from serupa.indexer.sync.candidates import CandidateLoader
from serupa.indexer.sync.diff import SourceDiff
from serupa.indexer.sync.discovery import SyncInput
from serupa.indexer.sync.identity import CandidateFile, IdentityMatcher, KnownImage
from serupa.indexer.sync.key_conflicts import find_key_conflicts
from serupa.indexer.sync.metadata_loader import MetadataLoader
from serupa.indexer.sync.plan import Assignment, AttributeUpdate, SyncPlan


def compute_plan(
    reader: CatalogReader,
    sync_input: SyncInput,
    diff: SourceDiff,
    rejected_prefixes: Collection[bytes] = (),
) -> SyncPlan:
    """Plan the run, without the new tables of the sources with `rejected_prefixes`."""
    metadata = MetadataLoader(reader, sync_input, diff, rejected_prefixes)
    candidates = CandidateLoader(reader, diff, metadata)
    files = candidates.load_files()
    images = candidates.load_images(files.values())
    matcher = IdentityMatcher(images, files.values())
    matcher.match_files(candidates.count_indexed_digests)

    planner = _Planner(diff, metadata, files, matcher)
    updates = {
        image.id: AttributeUpdate(image, attributes)
        for image in images
        if not image.attributes.is_identical(attributes := planner.apply_new_table(image))
    }
    assignments, version_updates, excluded_copies = planner.assign_files()
    assignments += planner.merge_copies(candidates, updates)
    conflicts = find_key_conflicts(reader, metadata, assignments, updates)
    assignments = [assignment for assignment in assignments if assignment.path not in conflicts]
    merged_ids = {assignment.merged_image_id for assignment in assignments}
    return SyncPlan(
        assignments=assignments,
        updates=list(updates.values()),
        removals=[
            image
            for image in matcher.unmatched_images
            if image.is_live and image.id not in merged_ids
        ],
        version_updates=version_updates,
        excluded_copies=excluded_copies,
        obsolete_paths=[
            record.qualified_path for record in diff.missing_records if not record.is_indexed
        ],
        new_metadata=metadata.list_new_metadata(),
        images=images,
        without_row_count=planner.count_images_without_row(),
        deferred_file_count=diff.deferred_file_count,
        blocked_reasons=list(conflicts.values()),
    )


class _Planner:
    """Turns the matches of files and images into changes."""

    def __init__(
        self,
        diff: SourceDiff,
        metadata: MetadataLoader,
        files: Mapping[bytes, CandidateFile],
        matcher: IdentityMatcher,
    ) -> None:
        self._diff, self._metadata, self._files, self._matcher = diff, metadata, files, matcher
        self._new_paths = {image.id: path for path, image in matcher.matches.items()}
        excluded_paths = {path for path, image in matcher.matches.items() if image.is_deleted}
        self._paths_by_new_key = {
            file.key: path
            for path, file in files.items()
            if file.key and file.has_new_row and path not in excluded_paths
        }
        self._deleted_ids_by_digest = {
            digest: tombstone.id
            for tombstone in diff.tombstones
            if tombstone.reason is RemovalReason.DELETED
            for digest in tombstone.digests
        }

    # Attributes

    def _is_key_reassigned(self, image: KnownImage, key: str | None) -> bool:
        """Return whether a new row gives `key` to a file that belongs to another image."""
        path = self._paths_by_new_key.get(key or "")
        return path is not None and path != self._new_paths.get(image.id)

    def _find_new_row(self, image: KnownImage) -> MetadataRow | None:
        """Return the row of a new table for `image`: by its file, its key or its former path."""
        new_path = self._new_paths.get(image.id)
        row = None if new_path is None else self._metadata.get_new_row(new_path)
        if row or not self._metadata.has_new_table(image.path):
            return row
        return self._metadata.get_metadata(image.path).find_new_row(
            None if self._is_key_reassigned(image, image.key) else image.key,
            image.path if self._diff.is_missing(image.path) else None,
        )

    def count_images_without_row(self) -> int:
        return sum(
            not (
                metadata.replaces_stored or metadata.has_new_row(path) or self._find_new_row(image)
            )
            for path, image in self._matcher.matches.items()
            if image.is_live
            and self._metadata.has_new_table(path)
            and (metadata := self._metadata.get_metadata(path))
        )

    def apply_new_table(self, image: KnownImage) -> ImageAttributes:
        """Return the attributes of `image` at its old path."""
        attributes = image.attributes
        if image.required_prefix is None and self._metadata.has_new_table(image.path):
            metadata = self._metadata.get_metadata(image.path)
            attributes = metadata.update_attributes(
                attributes, image.path, self._find_new_row(image)
            )
        return self._release_key(image, attributes)

    def _release_key(self, image: KnownImage, attributes: ImageAttributes) -> ImageAttributes:
        return (
            attributes._replace(key=None)
            if self._is_key_reassigned(image, attributes.key)
            else attributes
        )

    def _compute_attributes(self, image: KnownImage, file: CandidateFile) -> ImageAttributes:
        """Return the attributes that `image` gets with `file`."""
        path, attributes = file.path, image.attributes
        if path == image.path and image.is_live:
            return self.apply_new_table(image)
        metadata, new_row = self._metadata.get_metadata(path), self._find_new_row(image)
        is_first_row = file.row is not None and not attributes.row_name
        if new_row is None and (is_first_row or attributes.source is None):
            return metadata.build_attributes(path, file.row)._replace(key=file.key or image.key)
        if path != image.path:
            attributes = self._metadata.get_metadata(image.path).move_attributes(
                attributes, image.path, path, metadata.get_inherited_values(path)
            )
        if new_row or metadata.new:
            attributes = metadata.update_attributes(attributes, path, new_row)
        attributes = attributes._replace(
            source=metadata.config.name,
            key=attributes.key or file.key,
            row_name=file.row.path if file.row else attributes.row_name,
        )
        return self._release_key(image, attributes)

    # Assignments

    def assign_files(self) -> tuple[list[Assignment], list[FileRecord], list[FileRecord]]:
        """Return the assignments, and the new records of unchanged files and of excluded copies."""
        matches, records, versions = (
            self._matcher.matches,
            self._diff.file_records,
            self._diff.listing.files,
        )
        keyless_ids = {image.id for image in self._matcher.unmatched_images if not image.key}
        matched_keys = {image.key for image in matches.values() if image.key}
        assignments, excluded_copies = [], []
        unchanged_records = {
            path: records[path].with_version(versions[path])
            for path in self._diff.changed_paths
            if path in records and records[path].digest == self._diff.digests.get(path, b"")
        }
        for path, file in self._files.items():
            version, record, image = versions[path], records.get(path), matches.get(path)
            if record and image and _is_unchanged(image, file):
                if image.is_deleted:
                    unchanged_records[path] = unchanged_records.get(path, record)._replace(
                        deleted_id=image.id
                    )
                continue
            unchanged_records.pop(path, None)
            if image:
                is_merge = (
                    record and record.image_id in keyless_ids and file.key and not image.is_deleted
                )
                merged_id = record.image_id if record and is_merge else None
                attributes = self._compute_attributes(image, file)
                assignments.append(
                    Assignment(path, version, file.digest, attributes, image, merged_id)
                )
                continue
            if not file.has_new_row and file.key in matched_keys:
                file = file._replace(row=None)  # The key has moved with its own file.
            if deleted_id := self._find_excluding_deletion(file):
                excluded_copies.append(
                    FileRecord(
                        path, *version, FileState.DELETED, file.digest, deleted_id=deleted_id
                    )
                )
            else:
                attributes = self._metadata.get_metadata(path).build_attributes(path, file.row)
                assignments.append(Assignment(path, version, file.digest, attributes, None))
        return (
            assignments,
            [record for path, record in unchanged_records.items() if record != records[path]],
            [record for record in excluded_copies if record != records.get(record.qualified_path)],
        )

    def _find_excluding_deletion(self, file: CandidateFile) -> int | None:
        """Return the deleted image that `file` is a copy of. With its own row, it is no copy."""
        if file.digest is None or file.has_own_data:
            return None
        kept_id = None if file.is_new_or_modified else file.deleted_id
        return kept_id or self._deleted_ids_by_digest.get(file.digest)

    def merge_copies(
        self, candidates: CandidateLoader, updates: Mapping[int, AttributeUpdate]
    ) -> Iterator[Assignment]:
        """Give each missing image the file of a recent copy, which is unedited and has no key."""

        def get_updated(image_id: int, attributes: ImageAttributes) -> ImageAttributes:
            return updates[image_id].attributes if image_id in updates else attributes

        digests = {image.digest for image in self._matcher.unmatched_images if image.is_live}
        copies, copy_files = {}, []
        for record, stored_attributes, added_after_id in candidates.load_recent_copies(digests):
            path, attributes = (
                record.qualified_path,
                get_updated(record.image_id or 0, stored_attributes),
            )
            keeps_file = path not in self._files or (
                self._new_paths.get(record.image_id or 0) == path
                and self._files[path].digest == record.digest
            )
            if keeps_file and not attributes.key:
                copies[path] = record, attributes
                row = (
                    MetadataRow(0, attributes.row_name, attributes.label, attributes.metadata)
                    if attributes.row_name
                    else None
                )
                copy_files.append(
                    CandidateFile(path, record.digest, row, added_after_id=added_after_id)
                )
        for path, image in self._matcher.match_copies(copy_files).items():
            (record, copy), attributes = copies[path], get_updated(image.id, image.attributes)
            if copy.row_name:
                attributes = copy._replace(key=attributes.key)
            else:
                label = None if copy.label == get_directory_label(copy.path) else copy.label
                attributes = self._metadata.get_metadata(image.path).move_attributes(
                    attributes, image.path, path, combine_values(label, copy.metadata)
                )
            attributes = attributes._replace(source=copy.source)
            yield Assignment(
                path, record.version, record.digest, attributes, image, record.image_id
            )


def _is_unchanged(image: KnownImage, file: CandidateFile) -> bool:
    """Return whether `image` keeps its file as it is. A deleted image's may be unreadable."""
    if not (image.is_present and image.path == file.path):
        return False
    if image.is_deleted:
        return file.digest in (None, image.digest)
    return image.is_live and file.digest == image.digest
