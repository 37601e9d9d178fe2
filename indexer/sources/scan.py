"""Combines several sources and their listings into one namespace of qualified paths."""

import logging
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

from serupa.indexer.sources.locations import create_source
from serupa.indexer.sources.paths import (
    format_path,
    get_relative_path,
    get_source_prefix,
    join_qualified_path,
)
from serupa.indexer.sources.source import FileListing, FileVersion, Source, SourceConfig

_SECONDS_PER_DAY = 86_400
_ARCHIVE_RETRY_DAYS = 7

log = logging.getLogger("serupa")


class SourceMap(dict[bytes, Source]):
    """Maps each source prefix to its source."""

    @staticmethod
    def from_configs(configs: Iterable[SourceConfig], retry_enabled: bool = True) -> SourceMap:
        return SourceMap(
            (config.source_prefix, create_source(config, retry_enabled=retry_enabled))
            for config in configs
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the configs: another process connects with its own credentials."""
        return SourceMap.from_configs, ([source.config for source in self.values()],)

    @property
    def download_concurrency(self) -> int:
        return max((source.download_concurrency for source in self.values()), default=0)

    def resolve_path(self, qualified_path: bytes) -> tuple[Source, bytes]:
        """Return the source of `qualified_path`, and the path relative to that source."""
        return self[get_source_prefix(qualified_path)], get_relative_path(qualified_path)

    def open(self, qualified_path: bytes, version: FileVersion) -> tuple[BinaryIO, FileVersion]:
        source, path = self.resolve_path(qualified_path)
        return source.open(path, version)

    def get_canonical_path(self, qualified_path: bytes) -> bytes:
        """Return a qualified path that is equal for all paths that one download serves."""
        return self[get_source_prefix(qualified_path)].get_canonical_path(qualified_path)

    def list_deferring_sources(self) -> list[Source]:
        return [source for source in self.values() if source.list_deferred_paths()]

    def is_being_written(self, qualified_path: bytes, version: FileVersion) -> bool:
        source, path = self.resolve_path(qualified_path)
        return bool(version.version_token) and source.is_being_written(path, version)


@dataclass
class SourceScan(FileListing):
    """The merged listings of `sources`, with qualified paths."""

    sources: SourceMap = field(default_factory=SourceMap)

    def add_source(self, source: Source, listing: FileListing) -> SourceScan:
        """Merge `listing` into this scan, log its unavailable paths, and return this scan."""
        self.sources[source.config.source_prefix] = source
        qualify_path = partial(join_qualified_path, source.config.source_prefix)
        self.files.update(
            (qualify_path(path), version) for path, version in sorted(listing.files.items())
        )
        self.directories.update(map(qualify_path, listing.directories))
        self.dangling_symlinks.update(map(qualify_path, listing.dangling_symlinks))
        self.archived_paths.update(map(qualify_path, listing.archived_paths))
        for path, reason in listing.unavailable_paths.items():
            qualified_path = qualify_path(path)
            self.unavailable_paths[qualified_path] = reason
            cause = reason.removesuffix(".")
            log.warning("Skipped %s: It can't be listed (%s).", format_path(qualified_path), cause)
        return self

    def get_retry_token(self, qualified_path: bytes) -> str:
        """Return a token that changes when an archived file may have become readable.

        A listing doesn't show every archive tier or restoration, so the token also expires.
        """
        is_archived = qualified_path in self.archived_paths
        period = int(time.time() // _SECONDS_PER_DAY) // (_ARCHIVE_RETRY_DAYS if is_archived else 1)
        return f"{self.files[qualified_path].version_token} {is_archived} {period}"

    def filter_by_sources(self, prefixes: Collection[bytes]) -> SourceScan:
        """Return a scan with only the files and directories of the sources with `prefixes`."""
        files = self.files
        if self.sources.keys() != set(prefixes):
            files = {path: files[path] for path in files if get_source_prefix(path) in prefixes}
        directories = {path for path in self.directories if get_source_prefix(path) in prefixes}
        sources = SourceMap({prefix: self.sources[prefix] for prefix in prefixes})
        return SourceScan(files, directories, sources=sources)


def scan_source(config: SourceConfig) -> SourceScan:
    source = create_source(config)
    return SourceScan().add_source(source, source.list_files())
