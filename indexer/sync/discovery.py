"""Lists the files of the sources that a run requests, and reads their metadata files."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from serupa.errors import InvalidValueError, SerupaError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.sources import StoredSource
from serupa.indexer.metadata.fields import validate_name
from serupa.indexer.metadata.header import ColumnMapping, to_tuple
from serupa.indexer.metadata.reader import read_metadata_file
from serupa.indexer.metadata.rows import MetadataTable
from serupa.indexer.metadata.url_manifest import read_url_manifest
from serupa.indexer.sources.filesystem import FilesystemSource
from serupa.indexer.sources.locations import SourceLocation, create_source
from serupa.indexer.sources.scan import SourceScan
from serupa.indexer.sources.source import (
    FileListing,
    SourceConfig,
    SourceType,
    SourceUnavailableError,
)
from serupa.indexer.sources.urls import UrlSource, is_http_url
from serupa.indexer.sync.source_resolution import (
    PRUNE_OPTION,
    DiscoveredSource,
    SourceResolver,
    is_url_manifest,
    load_stored_sources,
    resolve_requested_sources,
)
from serupa.messages import Message, OptionRef, join_messages
from serupa.options import IndexOptions

_DOWNLOAD_OPTIONS = {
    SourceType.URL_MANIFEST: ("allow_private", "max_download_mb"),
    SourceType.S3: ("requester_pays",),
}
"""The options that are stored in the `SourceConfig` of each type of source."""


class MetadataInput(NamedTuple):
    """A metadata table, and the sources that it applies to."""

    metadata_table: MetadataTable
    source_prefixes: frozenset[bytes]
    replaces_stored: bool = False


@dataclass
class SyncInput:
    """The input of one run. Each mapping's key is a source prefix."""

    stored_sources: dict[bytes, StoredSource]
    """All sources that the collection had before the run, whether or not they are scanned."""
    scan: SourceScan = field(default_factory=SourceScan)
    metadata_inputs: list[MetadataInput] = field(default_factory=list)
    unavailable_sources: dict[bytes, Message] = field(default_factory=dict)
    """The error message of each requested source that could not be listed."""
    export_table: MetadataTable | None = None
    """The metadata file, if it is an export. It then isn't among the inputs."""

    @property
    def available_prefixes(self) -> list[bytes]:
        return [prefix for prefix in self.scan.sources if prefix not in self.unavailable_sources]


class AllSourcesUnavailableError(SourceUnavailableError):
    """Every requested source is a stored one and is unavailable, so a retry may succeed."""


def discover_sources(
    catalog: Catalog,
    collection_directory: Path,
    locations: Sequence[SourceLocation],
    options: IndexOptions,
) -> SyncInput:
    """List the requested sources and read their metadata, without changing the collection."""
    stored_sources = load_stored_sources(catalog)
    stored_configs = [source.config for source in stored_sources.values()]
    requested_configs = []
    # An export may describe only uploads.
    if locations or stored_sources or not (options.metadata and catalog.open()):
        requested_configs = resolve_requested_sources(locations, stored_sources)
    _validate_options(requested_configs, collection_directory, options)
    if options.prune and not locations and len(requested_configs) > 1:
        raise SerupaError(
            t"{PRUNE_OPTION} would confirm removals in every source; specify the sources to prune."
        )
    sync_input, discovered_sources = SyncInput(stored_sources), []
    metadata_table = None
    if options.metadata:
        target_configs = [config for config in requested_configs if not is_url_manifest(config)]
        column_mapping = _resolve_column_mapping(options, stored_sources, target_configs)
        metadata_table = read_metadata_file(
            Path(options.metadata), options.encoding, column_mapping
        )
        if metadata_table.is_export:
            sync_input.export_table, metadata_table = metadata_table, None
            if options.replace_metadata:
                raise SerupaError(
                    t"An export changes only the cells that differ, so omit "
                    t"{OptionRef('replace_metadata')}; empty a cell to erase its value."
                )
        if metadata_table and not target_configs:
            resolve_requested_sources(locations, stored_sources)  # Raises if there is no source.
            raise SerupaError(
                t"A URL manifest contains its own metadata; omit {OptionRef('metadata')}."
            )

    for config in requested_configs:
        try:
            discovered_sources.append(
                _list_source(config, collection_directory, options, stored_sources)
            )
        except SourceUnavailableError as error:
            if config not in stored_configs:
                raise
            sync_input.unavailable_sources[config.source_prefix] = Message(error)
            # The source stays in the scan, because a metadata file still applies to its images.
            sync_input.scan.add_source(create_source(config), FileListing())
    if requested_configs and not discovered_sources:
        raise AllSourcesUnavailableError(
            join_messages(" ", [*sync_input.unavailable_sources.values()])
        )

    unrequested_configs = [config for config in stored_configs if config not in requested_configs]
    resolver = SourceResolver(catalog, stored_configs, unrequested_configs)
    resolved_configs = resolver.resolve_sources(discovered_sources, options.name)
    for config, (_, listing, manifest) in zip(resolved_configs, discovered_sources, strict=True):
        sync_input.scan.add_source(create_source(_apply_download_options(config, options)), listing)
        if manifest:
            prefixes = frozenset({config.source_prefix})
            sync_input.metadata_inputs.append(MetadataInput(manifest, prefixes))
    if metadata_table:
        prefixes = frozenset(
            prefix
            for prefix, source in sync_input.scan.sources.items()
            if not is_url_manifest(source.config)
        )
        sync_input.metadata_inputs.append(
            MetadataInput(metadata_table, prefixes, options.replace_metadata)
        )
    return sync_input


def get_column_mapping(options: IndexOptions) -> ColumnMapping:
    """Return the columns, the worksheet and the encoding that `options` names."""
    return ColumnMapping(
        to_tuple(options.path_column),
        options.label_column,
        options.key_column,
        to_tuple(options.list_columns),
        options.worksheet,
        options.encoding,
    )


def _validate_options(
    configs: list[SourceConfig], collection_directory: Path, options: IndexOptions
) -> None:
    if os.fsencode(collection_directory.resolve()) in {config.location for config in configs}:
        raise SerupaError(
            t"The collection directory can't be the image directory; specify another with "
            t"{OptionRef('collection')}."
        )
    if options.replace_metadata and not options.metadata:
        raise SerupaError(
            t"{OptionRef('replace_metadata')} requires a metadata file; pass it as "
            t"{OptionRef('metadata')}."
        )
    has_table = options.metadata or any(map(is_url_manifest, configs))
    if get_column_mapping(options) != ColumnMapping(encoding=options.encoding) and not has_table:
        raise SerupaError(
            t"The column and worksheet options require a metadata file; pass it as "
            t"{OptionRef('metadata')}."
        )
    validate_name(options.name)
    if options.name and len(configs) > 1:
        raise InvalidValueError(
            "name", f"A name applies to one source, but {len(configs)} were requested."
        )


def _resolve_column_mapping(
    options: IndexOptions, stored_sources: dict[bytes, StoredSource], configs: list[SourceConfig]
) -> ColumnMapping:
    """Merge the column options over the mapping that is stored for `configs`.

    An unnamed source with no stored mapping inherits the columns of the only comparable source.
    """
    locations = {config.location for config in configs}
    comparable_sources = [
        source
        for source in stored_sources.values()
        if source.metadata_table_id
        and is_url_manifest(source.config) == any(map(is_url_manifest, configs))
    ]
    base_sources = [
        source
        for source in comparable_sources
        if source.config.location in locations or source.config.name == options.name
    ]
    mapping = get_column_mapping(options)
    if not base_sources and options.name is None and len(comparable_sources) == 1:
        return mapping.merge_over(comparable_sources[0].column_mapping._replace(encoding=None))
    return mapping.merge_over(base_sources[0].column_mapping) if base_sources else mapping


def _list_source(
    config: SourceConfig,
    collection_directory: Path,
    options: IndexOptions,
    stored_sources: dict[bytes, StoredSource],
) -> DiscoveredSource:
    if config.source_type is SourceType.DIRECTORY:
        source = FilesystemSource(config, excluded_directory=collection_directory)
        return DiscoveredSource(config, source.list_files(), None)
    download_config = _apply_download_options(config, options)
    if not is_url_manifest(config):
        return DiscoveredSource(config, create_source(download_config).list_files(), None)
    column_mapping = _resolve_column_mapping(options, stored_sources, [config])
    download = UrlSource(download_config).download_document
    name, file = _open_manifest(os.fsdecode(config.location), download)
    with file:
        manifest = read_url_manifest(name, file, options.encoding, column_mapping, download)
    return DiscoveredSource(config, manifest.list_files(), manifest.table)


def _open_manifest(
    location: str, download: Callable[[str], BinaryIO]
) -> tuple[str, BufferedReader]:
    """Return the manifest's name for messages, and its open file."""
    if is_http_url(location):
        name = location.partition("?")[0]
        try:
            return name, BufferedReader(cast(RawIOBase, download(location)))
        except SourceUnavailableError as error:
            raise SourceUnavailableError(t"{name} can't be read: {error}") from None
    if not (path := Path(location)).is_file():
        raise SourceUnavailableError(f"There is no {path}; check the path.")
    return path.name, path.open("rb")


def _apply_download_options(config: SourceConfig, options: IndexOptions) -> SourceConfig:
    option_names = _DOWNLOAD_OPTIONS.get(config.source_type, ())
    values = {name: getattr(options, name) for name in option_names}
    return config._replace(**{name: value for name, value in values.items() if value is not None})
