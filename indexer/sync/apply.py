"""Applies a checked plan to the catalog."""

import time
from collections import Counter, defaultdict

from serupa.indexer.catalog.batching import iter_commit_batches
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import RemovalReason
from serupa.indexer.catalog.sources import (
    is_metadata_table_stored,
    set_blocked_up_to,
    store_metadata_table,
    upsert_source,
)
from serupa.indexer.embedding.workers import WorkerPool
from serupa.indexer.metadata.rows import MetadataTable
from serupa.indexer.sources.scan import SourceScan
from serupa.indexer.sync.discovery import SyncInput
from serupa.indexer.sync.ingest import Ingestor
from serupa.indexer.sync.linking import link_files, remove_missing_images, remove_source_images
from serupa.indexer.sync.plan import Action, Assignment, SyncCounts, SyncPlan
from serupa.indexer.sync.safety_checks import CheckedPlan
from serupa.indexer.sync.source_resolution import is_url_manifest
from serupa.messages import Message
from serupa.progress import ProgressReporter

_TOMBSTONE_RETENTION_SECONDS = 30 * 24 * 3600
"""How long an id stays reserved for a missing or unreadable file, if the image has no own data."""


def apply_plan(
    catalog: Catalog,
    sync_input: SyncInput,
    checked_plan: CheckedPlan,
    workers: WorkerPool,
    progress: ProgressReporter,
) -> SyncCounts:
    """Commit in batches, so that a killed run resumes, and return the counts of what was done."""
    plan = checked_plan.plan
    with catalog.read_transaction() as reader:
        last_image_id = reader.state.last_image_id
        tables = _list_changed_tables(reader, plan)
        moves, other_assignments = _split_assignments(reader, plan)
    other_assignments += _apply_metadata_and_moves(catalog, sync_input, checked_plan, tables, moves)
    ingestor = Ingestor(catalog, sync_input.scan, workers, progress, last_image_id)
    ingestor.ingest_files(other_assignments)
    _update_file_records(catalog, plan)
    remove_missing_images(catalog, (image.id for image in plan.removals))
    counts = plan.count_changes(ingestor.skipped_paths)
    counts.removed += _remove_unreadable_images(catalog, checked_plan, ingestor)
    _report_download_failures(sync_input.scan, ingestor.transient_failure_counts, counts)
    _delete_expired_tombstones(catalog)
    _warn_unmatched_rows(catalog, plan)
    return counts


def _split_assignments(
    reader: CatalogReader, plan: SyncPlan
) -> tuple[list[Assignment], list[Assignment]]:
    """Return the assignments that need no new content, and the others.

    One that would displace an image that is waiting for its own new file is among the others.
    """
    records = reader.files.get_by_paths(
        assignment.path for assignment in plan.assignments if assignment.digest
    )

    def reuses_file(assignment: Assignment) -> bool:
        record = records.get(assignment.path)
        return record is not None and record.is_indexed and record.digest == assignment.digest

    waiting_ids = {
        assignment.image.id
        for assignment in plan.assignments
        if assignment.image and assignment.action is Action.REPLACE and not reuses_file(assignment)
    }
    moves: list[Assignment] = []
    others: list[Assignment] = []
    for assignment in plan.assignments:
        is_move = assignment.action in (Action.MOVE, Action.EXCLUDE) or (
            reuses_file(assignment) and records[assignment.path].image_id not in waiting_ids
        )
        (moves if is_move else others).append(assignment)
    return moves, others


def _list_changed_tables(
    reader: CatalogReader, plan: SyncPlan
) -> list[tuple[list[bytes], MetadataTable]]:
    """Return each table to store, with its sources. Those that shared a table go on sharing it."""
    prefixes_by_matchers = defaultdict(list)
    for prefix, metadata in plan.new_metadata.items():
        if metadata.stored is not metadata.new:
            stored = None if metadata.replaces_stored else metadata.stored
            prefixes_by_matchers[metadata.new, stored].append(prefix)
    tables = (
        (prefixes, plan.new_metadata[prefixes[0]].build_merged_table())
        for prefixes in prefixes_by_matchers.values()
    )
    return [item for item in tables if not is_metadata_table_stored(reader, *item)]


def _apply_metadata_and_moves(
    catalog: Catalog,
    sync_input: SyncInput,
    checked_plan: CheckedPlan,
    tables: list[tuple[list[bytes], MetadataTable]],
    moves: list[Assignment],
) -> list[Assignment]:
    """Use one transaction: files may have swapped paths, and a metadata update is atomic.

    Return those of `moves` whose content has been deleted since planning.
    """
    plan = checked_plan.plan
    changed_configs = {source.config for source in sync_input.scan.sources.values()}
    changed_configs -= {source.config for source in sync_input.stored_sources.values()}
    blocked_changes = {
        prefix: verdict.affects_majority
        for prefix, verdict in checked_plan.verdicts.items()
        if (source := sync_input.stored_sources.get(prefix))
        and verdict.affects_majority != (source.blocked_up_to_image_id is not None)
    }
    writes_values = tables or plan.updates or (plan.new_metadata and plan.assignments)
    if not (writes_values or moves or changed_configs or blocked_changes):
        return []
    with catalog.write_transaction() as writer:
        last_image_id = writer.state.last_image_id
        for config in changed_configs:
            upsert_source(writer, config)
        for prefix, is_blocked in blocked_changes.items():
            set_blocked_up_to(writer, prefix, last_image_id if is_blocked else None)
        for prefixes, table in tables:
            store_metadata_table(writer, prefixes, table)
        for matcher in dict.fromkeys(metadata.new for metadata in plan.new_metadata.values()):
            if matcher and writes_values:
                metadata_items = [row.metadata for row in matcher.table.rows]
                writer.filter_index.dictionary.define_fields(metadata_items)
        updates = {image.id: attributes for image, attributes in plan.updates}
        return link_files(writer, moves, last_image_id, updates)


def _update_file_records(catalog: Catalog, plan: SyncPlan) -> None:
    for records in iter_commit_batches([*plan.version_updates, *plan.excluded_copies]):
        with catalog.write_transaction() as writer:
            # Skip a file whose image has been deleted or undeleted since planning.
            current = writer.files.get_by_paths(record.qualified_path for record in records)
            writer.files.upsert_records(
                [
                    new
                    for new in records
                    if current.get(new.qualified_path, new).image_id == new.image_id
                ]
            )
    for paths in iter_commit_batches(plan.obsolete_paths):
        with catalog.write_transaction() as writer:
            writer.files.delete_by_paths(paths)


def _remove_unreadable_images(
    catalog: Catalog, checked_plan: CheckedPlan, ingestor: Ingestor
) -> int:
    # A transient failure on a file that was never hashed is no evidence that it has changed.
    corrupt_files = [
        file
        for file in ingestor.unreadable_files
        if (checked_plan.prune or not file.record.retry or file.assignment.digest)
        and checked_plan.can_remove(file.assignment.path)
    ]
    for batch in iter_commit_batches(corrupt_files):
        with catalog.write_transaction() as writer:
            remove_source_images(
                writer, [file.image_id for file in batch], RemovalReason.UNREADABLE
            )
            current = writer.files.get_by_paths(file.assignment.path for file in batch)
            writer.files.upsert_records(
                [file.record for file in batch if file.assignment.path not in current]
            )
    return len(corrupt_files)


def _report_download_failures(
    scan: SourceScan, failure_counts: Counter[bytes], counts: SyncCounts
) -> None:
    """Add a blocked reason if most downloads failed, so that a scheduled job can detect it."""
    for prefix, failure_count in (+failure_counts).items():
        source, file_count = scan.sources[prefix], len(scan.filter_by_sources({prefix}).files)
        if source.download_concurrency and 2 * failure_count > file_count:
            name = source.config.name
            counts.add_blocked_reason(
                Message(f"{failure_count} of the {file_count} downloads of {name} failed.")
            )


def _delete_expired_tombstones(catalog: Catalog) -> None:
    with catalog.read_transaction() as reader:
        expired_ids = reader.tombstones.list_expired(time.time() - _TOMBSTONE_RETENTION_SECONDS)
    if expired_ids:
        with catalog.write_transaction() as writer:
            writer.tombstones.delete_by_ids(expired_ids)


def _warn_unmatched_rows(catalog: Catalog, plan: SyncPlan) -> None:
    # An unmatched row of a URL manifest is a failed download, which is already logged.
    matchers = dict.fromkeys(
        metadata.new
        for metadata in plan.new_metadata.values()
        if not is_url_manifest(metadata.config)
    )
    for matcher in filter(None, matchers):
        with catalog.read_transaction() as reader:
            paths = [*reader.files.get_paths_by_image_id().values(), *reader.files.get_excluded()]
        paths += [change.image.path for change in plan.assignments if change.image]
        matcher.warn_unmatched_rows(paths)
