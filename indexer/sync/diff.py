"""Compares the listings with the catalog's file records, and hashes the files that need it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import BinaryIO

from serupa.concurrency import map_in_threads
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.records import FileRecord, Tombstone
from serupa.indexer.embedding.workers import WorkerPool
from serupa.indexer.sources.file_reader import compute_digest, compute_tail_checksum
from serupa.indexer.sources.paths import (
    collect_parent_paths,
    get_source_prefix,
    is_image_candidate,
)
from serupa.indexer.sources.scan import SourceScan
from serupa.indexer.sources.source import UNKNOWN_VERSION, FileVersion, FileVersionsByPath
from serupa.indexer.sync.discovery import SyncInput
from serupa.progress import ProgressReporter, track_progress


@dataclass(frozen=True)
class SourceDiff:
    """How the requested sources differ from the catalog. Each key is a qualified path."""

    listing: SourceScan
    """The present files. Those of an unavailable source count as present and unchanged."""
    file_records: Mapping[bytes, FileRecord]
    tombstones: Sequence[Tombstone]
    changed_paths: Sequence[bytes]
    """The files that are new, have a new version, or need a retry."""
    digests: Mapping[bytes, bytes]
    """Of the changed files that may be unmodified, moved, restored or duplicates."""
    deferred_file_count: int
    """The files that were still being written, and are left to a later run."""

    @cached_property
    def missing_records(self) -> list[FileRecord]:
        files = self.listing.files
        return [record for path, record in self.file_records.items() if path not in files]

    def is_missing(self, path: bytes) -> bool:
        """Return whether the run listed the source of `path`, and didn't find that file."""
        return path not in self.listing.files and get_source_prefix(path) in self.listing.sources


def compute_diff(
    catalog: Catalog,
    sync_input: SyncInput,
    workers: WorkerPool,
    progress: ProgressReporter,
    debounce_seconds: float,
) -> SourceDiff:
    """Leave out the files that are written to within `debounce_seconds`.

    This updates `sync_input.scan` with the versions that only reading a file reveals.
    """
    debounce_deadline, scan = time.monotonic() + debounce_seconds, sync_input.scan
    with catalog.read_transaction() as reader:
        records = {
            record.qualified_path: record
            for record in reader.files.list_by_sources(sync_input.available_prefixes)
        }
        unavailable_records = reader.files.list_by_sources(sync_input.unavailable_sources)
        tombstones = reader.tombstones.list_all()
    differ = _SourceDiffer(scan, records, workers, progress)
    differ.revalidate_unversioned_files()
    changed_files = {
        path: version
        for path, version in scan.files.items()
        if (record := records.get(path)) is None
        or (
            (record.retry or (record.size, record.version_token) != version)
            and not (record.retry_token and record.retry_token == scan.get_retry_token(path))
        )
    }
    deferred_count = 0
    if debounce_seconds:
        deferred_count = differ.defer_unstable_files(changed_files, debounce_deadline)
    digests = differ.hash_files(changed_files, tombstones) if changed_files else {}
    if unavailable_records:
        records |= {record.qualified_path: record for record in unavailable_records}
        versions = {record.qualified_path: record.version for record in unavailable_records}
        directories = scan.directories | collect_parent_paths(versions)
        scan = replace(scan, files=scan.files | versions, directories=directories)
    return SourceDiff(scan, records, tombstones, list(changed_files), digests, deferred_count)


@dataclass
class _SourceDiffer:
    scan: SourceScan
    records: Mapping[bytes, FileRecord]
    workers: WorkerPool
    progress: ProgressReporter

    def revalidate_unversioned_files(self) -> None:
        """Give a file listed without a version its stored one, if its source confirms that."""
        files, sources = self.scan.files, self.scan.sources
        records = [
            record
            for path, record in self.records.items()
            if files.get(path) == UNKNOWN_VERSION and not record.retry
        ]

        def get_request(record: FileRecord) -> tuple[bytes, FileVersion]:
            return sources.get_canonical_path(record.qualified_path), record.version

        def revalidate_file(request: tuple[bytes, FileVersion]) -> bool:
            source, relative_path = sources.resolve_path(request[0])
            return source.is_unchanged(relative_path, request[1])

        requests = list(dict.fromkeys(map(get_request, records)))
        results = map_in_threads(revalidate_file, requests, sources.download_concurrency)
        tracked_results = track_progress(results, "Asking", len(requests), self.progress)
        is_unchanged = dict(zip(requests, tracked_results, strict=True))
        for record in records:
            if is_unchanged[get_request(record)]:
                files[record.qualified_path] = record.version

    def defer_unstable_files(self, changed_files: dict[bytes, FileVersion], deadline: float) -> int:
        """Wait until `deadline`, and drop from `changed_files` those written since the listing.

        Return the number of dropped files that may be images.
        """
        scan, records, deferred_count = self.scan, self.records, 0
        written_files = {
            path: version
            for path, version in changed_files.items()
            if path not in records or records[path].version != version
        }
        if written_files:
            time.sleep(max(0, deadline - time.monotonic()))
        for path, version in written_files.items():
            if scan.sources.is_being_written(path, version):
                deferred_count += is_image_candidate(path)
                del changed_files[path], scan.files[path]
                if path in records:
                    scan.files[path] = records[path].version
        return deferred_count

    def hash_files(
        self, changed_files: FileVersionsByPath, tombstones: Sequence[Tombstone]
    ) -> dict[bytes, bytes]:
        """Hash all but the files that are certainly new, which are read once, to embed them."""
        records = self.records
        stored_sizes = {record.size for record in records.values() if record.digest}
        stored_sizes.update(size for tombstone in tombstones for size in tombstone.sizes)
        if tombstones or records.keys() - self.scan.files.keys():
            stored_sizes.add(UNKNOWN_VERSION.size)
        selected_paths = {
            path
            for path, version in changed_files.items()
            if version.size in stored_sizes or (path in records and records[path].digest)
        }
        sizes = {path: version.size for path, version in changed_files.items()}
        same_size_files = {path: changed_files[path] for path in _find_colliding_paths(sizes)}
        # Among many files, most equal sizes are coincidences, which a cheap checksum rules out.
        selected_paths |= _find_colliding_paths(self._compute_checksums(same_size_files))
        selected_files = {
            path: changed_files[path] for path in changed_files if path in selected_paths
        }
        return self._read_files(selected_files, compute_digest)

    def _compute_checksums(self, files: FileVersionsByPath) -> dict[bytes, int]:
        """Return a cheap checksum of each file: of its tail if local, and of its ETag if remote."""
        local_files = {
            path: version
            for path, version in files.items()
            if not self.scan.sources[get_source_prefix(path)].download_concurrency
        }
        remote_checksums = {
            path: hash(version)
            for path, version in files.items()
            if path not in local_files and version.version_token
        }
        return remote_checksums | self._read_files(local_files, compute_tail_checksum)

    def _read_files[T](
        self, files: FileVersionsByPath, read_file: Callable[[BinaryIO], T]
    ) -> dict[bytes, T]:
        """Return the value of `read_file` for each of `files` that is readable."""
        get_canonical_path = self.scan.sources.get_canonical_path
        distinct_files = {get_canonical_path(path): version for path, version in files.items()}
        results = self.workers.map_files(self.scan.sources, distinct_files, read_file)
        tracked_results = track_progress(results, "Comparing", len(distinct_files), self.progress)
        results_by_path = dict(zip(distinct_files, tracked_results, strict=True))
        values = {}
        for path in files:
            result = results_by_path[get_canonical_path(path)]
            if result.value and result.version:
                values[path], self.scan.files[path] = result.value, result.version
        return values


def _find_colliding_paths(values_by_path: Mapping[bytes, int]) -> set[bytes]:
    """Return the paths whose value equals that of another path."""
    value_counts = Counter(values_by_path.values())
    return {path for path, value in values_by_path.items() if value_counts[value] > 1}
