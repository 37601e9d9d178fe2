"""Ingests added and modified files: embeds each new content once, and links files to images."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from serupa.indexer.catalog.batching import iter_commit_batches
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.records import FileRecord, FileState, ImageContent
from serupa.indexer.catalog.writer import CatalogWriter
from serupa.indexer.embedding.image_processor import load_space_models
from serupa.indexer.embedding.workers import WorkerPool
from serupa.indexer.sources.file_reader import FileResult
from serupa.indexer.sources.paths import format_path, get_source_prefix
from serupa.indexer.sources.scan import SourceScan
from serupa.indexer.sources.source import DownloadDeferredError, SourceFileArchivedError
from serupa.indexer.sync.linking import link_files
from serupa.indexer.sync.plan import Assignment
from serupa.messages import Interface, format_message
from serupa.progress import ProgressReporter, track_progress

_POSTPONING_ERRORS = (DownloadDeferredError, SourceFileArchivedError)
"""These are no sign that the source is failing."""

log = logging.getLogger("serupa")


class UnreadableFile(NamedTuple):
    """The file of a stored image, which is no longer readable."""

    assignment: Assignment
    image_id: int
    record: FileRecord
    """The record to store if the image is removed."""


@dataclass
class Ingestor:
    """Applies assignments that need a content, and accumulates the outcome in its last fields."""

    catalog: Catalog
    scan: SourceScan
    workers: WorkerPool
    progress: ProgressReporter
    added_after_id: int
    """The last image id before the run."""

    skipped_paths: set[bytes] = field(default_factory=set)
    unreadable_files: list[UnreadableFile] = field(default_factory=list)
    transient_failure_counts: Counter[bytes] = field(default_factory=Counter)
    """The number of files with a transient error, by source prefix."""

    def ingest_files(self, assignments: Sequence[Assignment]) -> None:
        with self.catalog.read_transaction() as reader:
            digests = {assignment.digest for assignment in assignments if assignment.digest}
            seen_digests = set(reader.get_content_ids_by_digest(digests))
        originals: list[Assignment] = []
        duplicates: list[Assignment] = []
        for assignment in assignments:
            (duplicates if assignment.digest in seen_digests else originals).append(assignment)
            if assignment.digest:
                seen_digests.add(assignment.digest)

        self._embed_files(originals)
        unlinked = []
        for batch in iter_commit_batches(duplicates):
            with self.catalog.write_transaction() as writer:
                unlinked += link_files(writer, batch, self.added_after_id)
        self._embed_files(unlinked)  # Their contents were skipped, or have been deleted since.

    def _embed_files(self, assignments: list[Assignment]) -> None:
        if not assignments:
            return
        with self.catalog.read_transaction() as reader:
            models = load_space_models(reader, reader.list_spaces())
        # Rows that share a URL share one download.
        groups: dict[bytes, list[Assignment]] = defaultdict(list)
        for assignment in assignments:
            groups[self.scan.sources.get_canonical_path(assignment.path)].append(assignment)
        files = {path: group[0].version for path, group in groups.items()}
        digests = {path: digest for path, _, digest, *_ in assignments if digest}
        results = self.workers.process_files(self.scan.sources, files, digests, models)
        tracked_results = track_progress(results, "Embedding", len(files), self.progress)
        for batch in iter_commit_batches(zip(groups.values(), tracked_results, strict=True)):
            contents = [result.value for _, result in batch if result.value]
            embedded, failures = [], []
            for group, result in batch:
                for assignment in group:
                    if result.version:
                        self.scan.files[assignment.path] = result.version
                        assignment = assignment._replace(version=result.version)
                    if result.value:
                        embedded.append(assignment._replace(digest=result.value.digest))
                    else:
                        failures.append((assignment, result))
            with self.catalog.write_transaction() as writer:
                last_content_id = writer.state.last_content_id
                writer.add_contents(contents)
                link_files(writer, embedded, self.added_after_id)
                # A content stays unreferenced if its image was deleted during the run.
                writer.delete_unreferenced_contents(
                    range(last_content_id + 1, writer.state.last_content_id + 1)
                )
                self._skip_files(writer, failures)

    def _skip_files(
        self, writer: CatalogWriter, failures: list[tuple[Assignment, FileResult[ImageContent]]]
    ) -> None:
        """Log, count and store the files that yielded no content. Their images are kept for now."""
        current_records = writer.files.get_by_paths(assignment.path for assignment, _ in failures)
        new_records = []
        for assignment, result in failures:
            path, state, stored_message = assignment.path, FileState.NOT_AN_IMAGE, None
            if result.error_message:
                if result.source_error_type is not DownloadDeferredError:
                    log.warning("Skipped %s: %s", format_path(path), result.error_message)
                state = FileState.SKIPPED
                stored_message = format_message(result.error_message, Interface.HTTP)
            record = FileRecord(
                path,
                *assignment.version,
                state,
                error_message=stored_message,
                retry=result.is_transient,
            )
            self.skipped_paths.add(path)
            is_postponed = result.source_error_type in _POSTPONING_ERRORS
            if result.is_transient and not is_postponed:
                self.transient_failure_counts[get_source_prefix(path)] += 1
            if assignment.image and assignment.image.is_live and not result.source_error_type:
                self.unreadable_files.append(
                    UnreadableFile(assignment, assignment.image.id, record)
                )
            if (current := current_records.get(path)) and current.is_indexed:
                record = current._replace(retry=True, error_message=stored_message)
            is_archived = result.source_error_type is SourceFileArchivedError
            retry_token = self.scan.get_retry_token(path) if is_archived else None
            new_records.append(record._replace(retry_token=retry_token))
        writer.files.upsert_records(new_records)
