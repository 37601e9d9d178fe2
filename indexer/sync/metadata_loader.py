"""Matches a run's new and stored metadata tables to its sources, when they are first needed."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import FileState
from serupa.indexer.catalog.sources import StoredSource, list_row_bindings, load_metadata_table
from serupa.indexer.metadata.matcher import MatchHistory, MetadataMatcher, RowBinding
from serupa.indexer.metadata.rows import MetadataRow, MetadataTable
from serupa.indexer.metadata.source_metadata import SourceMetadata
from serupa.indexer.sources.paths import get_source_prefix
from serupa.indexer.sources.source import SourceConfig, SourceType
from serupa.indexer.sync.diff import SourceDiff
from serupa.indexer.sync.discovery import MetadataInput, SyncInput
from serupa.indexer.sync.source_resolution import is_url_manifest


class MetadataLoader:
    """Matching a large table is slow, so a source without relevant changes never gets matched."""

    def __init__(
        self,
        reader: CatalogReader,
        sync_input: SyncInput,
        diff: SourceDiff,
        rejected_prefixes: Collection[bytes],
    ) -> None:
        """A new table that applies to any of `rejected_prefixes` changes no existing image."""
        self._reader, self._diff, self._stored_sources = reader, diff, sync_input.stored_sources
        self._inputs = {
            prefix: metadata_input
            for metadata_input in sync_input.metadata_inputs
            for prefix in metadata_input.source_prefixes
        }
        self.new_table_prefixes = {
            prefix
            for prefix, metadata_input in self._inputs.items()
            if metadata_input.source_prefixes.isdisjoint(rejected_prefixes)
        }
        self._get_source_metadata = cache(self._build_metadata)
        self._get_table = cache(lambda table_id: load_metadata_table(reader, table_id))
        self._get_history = cache(self._build_history)
        self._get_stored_matcher = cache(self._match_stored_table)
        self._new_matchers: dict[frozenset[bytes], MetadataMatcher] = {}

    def get_metadata(self, path: bytes) -> SourceMetadata:
        """Return the metadata of the source that has the qualified `path`."""
        return self._get_source_metadata(get_source_prefix(path))

    def has_new_table(self, path: bytes) -> bool:
        return get_source_prefix(path) in self.new_table_prefixes

    def get_new_row(self, path: bytes) -> MetadataRow | None:
        return self.get_metadata(path).get_new_row(path) if self.has_new_table(path) else None

    def list_new_metadata(self) -> dict[bytes, SourceMetadata]:
        return {prefix: self._get_source_metadata(prefix) for prefix in self.new_table_prefixes}

    def _build_metadata(self, prefix: bytes) -> SourceMetadata:
        """Return the metadata of the source with `prefix`: none, unless the run includes it."""
        if (source := self._diff.listing.sources.get(prefix)) is None:
            return SourceMetadata(SourceConfig("", prefix, SourceType.DIRECTORY, b""))
        config, metadata_input = source.config, self._inputs.get(prefix)
        stored_source = self._stored_sources.get(prefix, StoredSource(config))
        table_id = None if is_url_manifest(config) else stored_source.metadata_table_id
        if metadata_input is None or prefix not in self.new_table_prefixes:
            if metadata_input and is_url_manifest(config):  # New files still need their rows.
                scan = self._diff.listing.filter_by_sources({prefix})
                matcher = MetadataMatcher(scan, metadata_input.metadata_table, is_new_table=False)
                return SourceMetadata(config, stored=matcher)
            return SourceMetadata(config, stored=self._get_stored_matcher(table_id))
        table, new = metadata_input.metadata_table, self._match_new_table(metadata_input)
        is_stored = (
            table_id is not None
            and stored_source.column_mapping == table.column_mapping
            and _is_same_table(self._get_table(table_id), table)
        )
        old_key, new_key = stored_source.column_mapping.key, table.column_mapping.key
        return SourceMetadata(
            config,
            new,
            stored=new if is_stored else self._get_stored_matcher(table_id, new),
            replaces_stored=metadata_input.replaces_stored and not is_url_manifest(config),
            changes_key_column=bool(old_key) and str(old_key).casefold() != str(new_key).casefold(),
        )

    def _match_new_table(self, metadata_input: MetadataInput) -> MetadataMatcher:
        table, prefixes, _ = metadata_input
        if prefixes not in self._new_matchers:
            sources = filter(None, map(self._stored_sources.get, prefixes))
            table_ids = {source.metadata_table_id for source in sources} - {None}
            self._new_matchers[prefixes] = MetadataMatcher(
                self._diff.listing.filter_by_sources(prefixes),
                table,
                self._get_history(prefixes),
                (row for table_id in table_ids for row in self._get_table(table_id).rows),
            )
        return self._new_matchers[prefixes]

    def _match_stored_table(
        self, table_id: int | None, new: MetadataMatcher | None = None
    ) -> MetadataMatcher | None:
        """Leave out the rows of files that `new` has rows for too, since they decide nothing."""
        if table_id is None:
            return None
        table = self._get_table(table_id)
        if new:
            files = self._diff.listing.files
            superseded_cells = {row.path for row, _, path in new.matches if path in files}
            table = table._replace(
                rows=[row for row in table.rows if row.path not in superseded_cells]
            )
        prefixes = frozenset(
            prefix
            for prefix, source in self._stored_sources.items()
            if source.metadata_table_id == table_id
        )
        scan = self._diff.listing.filter_by_sources(prefixes & self._diff.listing.sources.keys())
        history = self._get_history(prefixes)
        return MetadataMatcher(scan, table, history, is_new_table=False)

    def _build_history(self, prefixes: frozenset[bytes]) -> MatchHistory:
        diff = self._diff
        sources = (diff.listing.sources.get(prefix) for prefix in prefixes)
        if any(source and is_url_manifest(source.config) for source in sources):
            return MatchHistory()  # A URL is always exact.
        bindings = defaultdict(list)
        absent_paths = {
            record.qualified_path for record in diff.missing_records if record.is_indexed
        }
        for tombstone in diff.tombstones:
            path, attributes = tombstone.qualified_path, tombstone.attributes
            if get_source_prefix(path) not in prefixes or tombstone.removed_source_location:
                continue
            record = diff.file_records.get(path)
            is_present = not diff.is_missing(path)
            if not is_present:
                absent_paths.add(path)
            # Another image may have its path by now.
            if (
                attributes
                and attributes.row_name
                and (not is_present or (record and record.state is FileState.DELETED))
            ):
                bindings[attributes.row_name].append(RowBinding(path, attributes.key, is_present))
        for row_name, path, key in list_row_bindings(self._reader, prefixes):
            bindings[row_name].append(RowBinding(path, key, not diff.is_missing(path)))
        return MatchHistory(
            bindings,
            indexed_paths=diff.file_records,
            absent_paths={path for path in absent_paths if get_source_prefix(path) in prefixes},
        )


def _is_same_table(first: MetadataTable, second: MetadataTable) -> bool:
    """Ignore the file names and the line numbers."""
    return (first.has_labels, len(first.rows)) == (second.has_labels, len(second.rows)) and all(
        map(MetadataRow.has_same_cells, first.rows, second.rows, strict=True)
    )
