"""Runs or previews one synchronization, from its options to its report."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from serupa.indexer import embedding_spaces
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.indexing_progress import publish_progress
from serupa.indexer.embedding.ray_workers import create_workers
from serupa.indexer.embedding.workers import LocalWorkers, WorkerPool
from serupa.indexer.field_definitions import FieldFacts, get_field_info, warn_unparsed_values
from serupa.indexer.search.index_manager import load_or_build_index
from serupa.indexer.sources.locations import SourceLocation
from serupa.indexer.sources.paths import get_source_prefix, has_image_extension, join_qualified_path
from serupa.indexer.sources.source import Source, SourceConfig
from serupa.indexer.sync.apply import apply_plan
from serupa.indexer.sync.diff import SourceDiff, compute_diff
from serupa.indexer.sync.discovery import SyncInput, discover_sources
from serupa.indexer.sync.export_diff import ExportChange, apply_export, diff_export
from serupa.indexer.sync.log_filter import suppress_repeated_warnings
from serupa.indexer.sync.plan import Action, PlannedChange, SyncCounts
from serupa.indexer.sync.planner import compute_plan
from serupa.indexer.sync.redecode import redecode_outdated_contents
from serupa.indexer.sync.safety_checks import CheckedPlan, check_plan
from serupa.indexer.sync.source_resolution import is_url_manifest, load_stored_sources
from serupa.messages import Message, join_messages
from serupa.models.imaging import Decoder
from serupa.models.imaging.bands import parse_bands
from serupa.options import IndexOptions
from serupa.progress import ProgressReporter

log = logging.getLogger("serupa")


class SyncReport(NamedTuple):
    counts: SyncCounts
    image_count: int
    skipped_count: int
    """The files skipped by this run, or by an earlier run and unchanged since."""
    excluded_count: int
    """The files that deletions keep out."""
    without_row_count: int
    encoding_warning: Message | None
    """Names the detected encoding of each metadata file that needed detection."""
    file_counts: dict[SourceConfig, int]
    """The number of files listed in each available source."""
    deferred_file_count: int = 0
    """The files that were still being written, and are deferred to a later run."""
    new_fields: Sequence[FieldFacts] = ()
    planned_changes: Sequence[PlannedChange] = ()
    """Only of a dry run."""
    image_columns: Sequence[str] = ()
    """The path columns of the URL manifests."""
    unused_image_columns: Sequence[str] = ()
    """The columns of URL manifests that seem to hold images, but are no path columns."""
    deferring_sources: Sequence[Source] = ()
    """The sources with slow downloads that a watcher's run didn't wait for."""


class RunTiming(NamedTuple):
    """How long a run waits. A watcher sets this differently from a single run."""

    debounce_seconds: float
    """A file that changes within this time is deferred."""
    waits_for_slow_files: bool


_SINGLE_RUN = RunTiming(debounce_seconds=0, waits_for_slow_files=True)


def index_sources(
    catalog: Catalog,
    collection_directory: Path,
    decoder: Decoder,
    progress: ProgressReporter,
    locations: Sequence[SourceLocation],
    options: IndexOptions,
    timing: RunTiming = _SINGLE_RUN,
) -> SyncReport:
    """Synchronize the sources at `locations`, or all stored sources if `locations` is empty."""
    requested_bands = None if options.bands is None else parse_bands(options.bands)
    catalog.open()  # Rejects a newer format before anything is written.
    with catalog.acquire_indexer_lock(), ExitStack() as stack:
        sync_input = discover_sources(catalog, collection_directory, locations, options)
        pending_space = embedding_spaces.apply_space_options(
            catalog, options, collection_directory, progress
        )
        with catalog.read_transaction() as reader:
            stored_bands, initial_revision = parse_bands(reader.state.bands), reader.state.revision
            is_empty = not reader.state.last_image_id
            old_field_ids = {field.id for field in reader.fields.values() if field.value_count}
        decoder = decoder.with_bands(stored_bands if requested_bands is None else requested_bands)
        workers = stack.enter_context(create_workers(options.ray, decoder))
        progress = stack.enter_context(publish_progress(catalog, progress))
        plan_run = partial(
            _plan_run, catalog, sync_input, workers, progress, options, timing.debounce_seconds
        )
        _start_deferring(sync_input)
        checked_plan = plan_run()
        # An export is compared with the records as they were, unless this run creates them.
        export_changes = [] if is_empty else _diff_export(catalog, sync_input)
        if decoder.bands != stored_bands:
            _store_bands(catalog, decoder.bands)
        with suppress_repeated_warnings():
            counts = apply_plan(catalog, sync_input, checked_plan, workers, progress)
            deferring_sources = sync_input.scan.sources.list_deferring_sources()
            if deferring_sources and timing.waits_for_slow_files:
                # The other files are searchable by now, and this pass reads none of them again.
                for source in deferring_sources:
                    source.stop_deferring()
                sync_input.stored_sources = load_stored_sources(catalog)
                checked_plan = plan_run()
                counts.add_later_pass(
                    apply_plan(catalog, sync_input, checked_plan, workers, progress)
                )
        if is_empty:
            export_changes = _diff_export(catalog, sync_input)
        apply_export(catalog, export_changes)
        counts.add_metadata_updates(sum(change.is_visible for change in export_changes))
        redecode_outdated_contents(
            catalog, sync_input.scan, decoder, progress, options.prune, counts
        )
        if pending_space:
            embedding_spaces.backfill_and_activate(
                catalog, pending_space, collection_directory, workers, decoder, progress
            )
            log.info("%s is ready, with the %s metric.", pending_space.name, pending_space.metric)
        embedding_spaces.purge_retired_spaces(catalog, collection_directory)
        with catalog.read_transaction() as reader:
            # Most of a watcher's runs change nothing, and then need not load the indexes.
            if reader.state.revision != initial_revision or not timing.debounce_seconds:
                for space in reader.list_spaces():
                    load_or_build_index(reader, space, collection_directory)
            fields = [field for field in reader.fields.values() if field.value_count]
            if sync_input.metadata_inputs or counts.metadata_updated_count:
                warn_unparsed_values(fields)
            new_fields = [
                get_field_info(field) for field in fields if field.id not in old_field_ids
            ]
        return _build_report(catalog, sync_input, checked_plan, counts)._replace(
            new_fields=new_fields
        )


def preview_index(
    catalog: Catalog,
    collection_directory: Path,
    decoder: Decoder,
    progress: ProgressReporter,
    locations: Sequence[SourceLocation],
    options: IndexOptions,
) -> SyncReport:
    """Report what `index_sources` would do, without a write, a lock or an encoder.

    It decodes nothing, so a file with an image's extension counts as an image.
    """
    with ExitStack() as stack:
        has_collection = catalog.open_read_only()
        if not has_collection:
            catalog = stack.enter_context(Catalog(Path(stack.enter_context(TemporaryDirectory()))))
            catalog.create()
        sync_input = discover_sources(catalog, collection_directory, locations, options)
        checked_plan = _plan_run(catalog, sync_input, LocalWorkers(decoder), progress, options)
        plan = checked_plan.plan
        other_paths = {
            assignment.path
            for assignment in plan.assignments
            if not (assignment.image or _may_be_image(assignment.path, sync_input))
        }
        counts, changes = plan.count_changes(other_paths), plan.list_changes(other_paths)
        export_changes = _diff_export(catalog, sync_input) if has_collection else []
        updated_images = [change.image for change in export_changes if change.is_visible]
        counts.add_metadata_updates(len(updated_images))
        changes += [
            PlannedChange(Action.UPDATE.value, image.id, image.path) for image in updated_images
        ]
        report = _build_report(catalog, sync_input, checked_plan, counts)
        with catalog.read_transaction() as reader:
            skipped_paths, excluded_paths = (
                set(reader.files.get_skipped()),
                set(reader.files.get_excluded()),
            )
    rewritten_paths = {*plan.obsolete_paths, *(assignment.path for assignment in plan.assignments)}
    excluded_paths = (excluded_paths - rewritten_paths) | {
        *(record.qualified_path for record in plan.excluded_copies),
        *(
            assignment.path
            for assignment in plan.assignments
            if assignment.action is Action.EXCLUDE
        ),
    }
    merged_count = sum(assignment.merged_image_id is not None for assignment in plan.assignments)
    return report._replace(
        image_count=report.image_count + counts.added - counts.removed - merged_count,
        skipped_count=len(skipped_paths - rewritten_paths),
        excluded_count=len(excluded_paths),
        planned_changes=changes,
    )


def _may_be_image(path: bytes, sync_input: SyncInput) -> bool:
    source = sync_input.scan.sources[get_source_prefix(path)]
    return has_image_extension(path) or is_url_manifest(source.config)


def _plan_run(
    catalog: Catalog,
    sync_input: SyncInput,
    workers: WorkerPool,
    progress: ProgressReporter,
    options: IndexOptions,
    debounce_seconds: float = 0,
) -> CheckedPlan:
    diff = compute_diff(catalog, sync_input, workers, progress, debounce_seconds)
    if blocking_sources := _list_sources_to_await(diff):
        for source in blocking_sources:
            source.stop_deferring()
        diff = compute_diff(catalog, sync_input, workers, progress, debounce_seconds)
    with catalog.read_transaction() as reader:
        plan_run = partial(compute_plan, reader, sync_input, diff)
        return check_plan(plan_run(), sync_input, diff, options.prune, catalog.backend, plan_run)


def _start_deferring(sync_input: SyncInput) -> None:
    """Let slow downloads wait until last, except where they must confirm a source's relocation."""
    for prefix, source in sync_input.scan.sources.items():
        stored = sync_input.stored_sources.get(prefix)
        source.defers_slow_files = not stored or stored.config.location == source.config.location


def _list_sources_to_await(diff: SourceDiff) -> list[Source]:
    """Return the sources whose deferred files may alter the plan for the other files.

    A new file may be a missing image's new path. An indexed one may have changed too, and the
    safety checks must see all changes together.
    """
    sources, records = diff.listing.sources, diff.file_records
    if not (deferring_sources := sources.list_deferring_sources()):
        return []
    indexed_paths = {path for path, record in records.items() if record.is_indexed}
    has_missing = any(record.is_indexed for record in diff.missing_records)
    has_modified = any(
        path in indexed_paths and digest != records[path].digest
        for path, digest in diff.digests.items()
    )
    relevant_paths = {
        sources.get_canonical_path(path)
        for path in diff.changed_paths
        if (has_modified if path in indexed_paths else has_missing)
    }
    return [
        source
        for source in deferring_sources
        if any(
            join_qualified_path(source.config.source_prefix, path) in relevant_paths
            for path in source.list_deferred_paths()
        )
    ]


def _diff_export(catalog: Catalog, sync_input: SyncInput) -> list[ExportChange]:
    if sync_input.export_table is None:
        return []
    with catalog.read_transaction() as reader:
        return diff_export(reader, sync_input.export_table)


def _store_bands(catalog: Catalog, bands: Sequence[int]) -> None:
    """Store `bands`, and increment the decoder version, which marks every content as outdated."""
    with catalog.write_transaction() as writer:
        writer.update_encoder_config(
            bands=",".join(map(str, bands)), decoder_version=writer.state.decoder_version + 1
        )
        for space_id in writer.list_tuned_space_ids():
            writer.set_tuning(space_id, b"")
            log.warning("The tuning was discarded, because it was fitted to other bands.")


def _build_report(
    catalog: Catalog, sync_input: SyncInput, checked_plan: CheckedPlan, counts: SyncCounts
) -> SyncReport:
    tables = [
        sync_input.export_table,
        *(item.metadata_table for item in sync_input.metadata_inputs),
    ]
    warnings = [table.encoding_warning for table in tables if table and table.encoding_warning]
    scan = sync_input.scan
    manifests = [
        table
        for table, prefixes, _ in sync_input.metadata_inputs
        if any(is_url_manifest(scan.sources[prefix].config) for prefix in prefixes)
    ]
    file_counts = Counter(map(get_source_prefix, scan.files))
    with catalog.read_transaction() as reader:
        return SyncReport(
            counts=counts,
            image_count=reader.count_images(),
            skipped_count=reader.files.count_skipped(),
            excluded_count=len(reader.files.get_excluded()),
            without_row_count=checked_plan.plan.without_row_count,
            encoding_warning=join_messages(" ", [*warnings]) or None,
            file_counts={
                scan.sources[prefix].config: file_counts[prefix]
                for prefix in sync_input.available_prefixes
            },
            deferred_file_count=checked_plan.plan.deferred_file_count,
            image_columns=[name for table in manifests for name in table.path_columns],
            unused_image_columns=[
                name for table in manifests for name in table.unused_image_columns
            ],
            deferring_sources=scan.sources.list_deferring_sources(),
        )
