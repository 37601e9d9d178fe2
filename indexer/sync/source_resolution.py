"""Resolves each requested location to a stored source, a relocated one, or a new one."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count, permutations
from typing import NamedTuple

from serupa.errors import InvalidValueError, SerupaError
from serupa.indexer.catalog.backend import DatabaseBackend
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.sources import StoredSource, get_stored_sources
from serupa.indexer.metadata.rows import MetadataTable
from serupa.indexer.sources.locations import SourceLocation, create_source, parse_source_location
from serupa.indexer.sources.paths import format_path, get_relative_path, make_source_prefix
from serupa.indexer.sources.source import (
    FileListing,
    SourceConfig,
    SourceType,
)
from serupa.messages import Message, OptionRef, join_messages

PRUNE_OPTION = OptionRef("prune", True)
"""The option that overrides a safety check."""


class DiscoveredSource(NamedTuple):
    config: SourceConfig
    listing: FileListing
    url_manifest: MetadataTable | None


def is_url_manifest(config: SourceConfig) -> bool:
    return config.source_type is SourceType.URL_MANIFEST


def load_stored_sources(catalog: Catalog) -> dict[bytes, StoredSource]:
    """Return the sources by prefix. The result is empty if the collection doesn't exist yet."""
    if not catalog.open():
        return {}
    with catalog.read_transaction() as reader:
        return get_stored_sources(reader)


def resolve_requested_sources(
    locations: Sequence[SourceLocation], stored_sources: dict[bytes, StoredSource]
) -> list[SourceConfig]:
    """Return one configuration for each distinct location, the stored one where there is one.

    A location may be a stored source's name. Empty `locations` selects all stored sources.
    """
    stored_configs = {source.config.location: source.config for source in stored_sources.values()}
    configs_by_name = {
        config.name: config
        for config in stored_configs.values()
        if not os.path.lexists(config.name)
    }
    requested_configs = {}
    for location in locations:
        config = configs_by_name.get(os.fspath(location)) or parse_source_location(location)
        requested_configs[config.location] = stored_configs.get(config.location, config)
    if not (requested_configs or stored_configs):
        raise InvalidValueError(
            "images", "Specify a directory, s3://bucket/prefix, or a URL manifest."
        )
    return list((requested_configs or stored_configs).values())


class _RelocationCandidate(NamedTuple):
    overlap_fraction: float
    """The fraction of the stored source's indexed paths that exist at the new location."""
    image_count: int
    stored_config: SourceConfig
    new_config: SourceConfig


@dataclass
class SourceResolver:
    """Decides whether an unknown location is a new source or a stored source's new location."""

    catalog: Catalog
    stored_configs: list[SourceConfig]
    unrequested_configs: list[SourceConfig]

    def resolve_sources(
        self, discovered_sources: list[DiscoveredSource], name: str | None
    ) -> list[SourceConfig]:
        """Return the final configuration of each of `discovered_sources`, in the same order."""
        if name:
            configs = [self._resolve_named_source(discovered_sources[0].config, name)]
        else:
            relocations = self._detect_relocations(
                [
                    source
                    for source in discovered_sources
                    if source.config not in self.stored_configs
                ]
            )
            configs = []
            for config, _, _ in discovered_sources:
                if stored_config := relocations.get(config.location):
                    configs.append(_relocate_source(stored_config, config))
                elif config in self.stored_configs:
                    configs.append(config)
                else:
                    configs.append(self._assign_name_and_prefix(config, configs))
        by_prefix = {config.source_prefix: config for config in (*self.stored_configs, *configs)}
        _reject_nested_sources(by_prefix.values())
        return configs

    def _resolve_named_source(self, config: SourceConfig, name: str) -> SourceConfig:
        if config in self.stored_configs and config.name != name:
            raise InvalidValueError(
                "name", f"{format_path(config.location)} is already named {config.name}."
            )
        for stored_config in self.stored_configs:
            if stored_config.name == name:
                return _relocate_source(stored_config, config)
        return self._assign_name_and_prefix(config._replace(name=name), [])

    def _assign_name_and_prefix(
        self, config: SourceConfig, resolved_configs: list[SourceConfig]
    ) -> SourceConfig:
        """Give a new source a unique name. A collection's first source has the empty prefix."""
        used_names = {other.name for other in (*self.stored_configs, *resolved_configs)}
        names = (f"{config.name}-{suffix}" if suffix > 1 else config.name for suffix in count(1))
        name = next(name for name in names if name not in used_names)
        prefix = make_source_prefix(name) if used_names else b""
        return config._replace(name=name, source_prefix=prefix)

    def _detect_relocations(
        self, unknown_sources: list[DiscoveredSource]
    ) -> dict[bytes, SourceConfig]:
        """Return the stored sources that have moved, by their new locations.

        A run that requests no stored source must be relocating one, so the best match is used.
        """
        if not (unknown_sources and self.unrequested_configs):
            return {}
        requires_relocation = len(self.unrequested_configs) == len(self.stored_configs)
        candidates = [
            candidate
            for config in self.unrequested_configs
            if requires_relocation or not create_source(config).has_files()
            for candidate in self._score_relocations(config, unknown_sources)
        ]
        candidates.sort(key=lambda candidate: (-candidate.overlap_fraction, -candidate.image_count))
        relocations: dict[bytes, SourceConfig] = {}
        for overlap_fraction, image_count, stored_config, new_config in candidates:
            if new_config.location in relocations or stored_config in relocations.values():
                continue
            if overlap_fraction > 0.5 or (requires_relocation and not relocations):
                # The safety checks would reject this too, but only after downloading every file.
                has_manifest = is_url_manifest(stored_config) or is_url_manifest(new_config)
                if image_count and not overlap_fraction and has_manifest:
                    raise make_source_mismatch_error(
                        new_config, stored_config, "has none", image_count, self.catalog.backend
                    )
                # If the only source is empty, its location may have been mistyped, so rename it.
                should_rename = not image_count and len(self.stored_configs) == 1
                name = new_config.name if should_rename else stored_config.name
                relocations[new_config.location] = stored_config._replace(name=name)
        return relocations

    def _score_relocations(
        self, stored_config: SourceConfig, unknown_sources: list[DiscoveredSource]
    ) -> list[_RelocationCandidate]:
        with self.catalog.read_transaction() as reader:
            indexed_paths = {
                get_relative_path(record.qualified_path)
                for record in reader.files.list_by_sources([stored_config.source_prefix])
                if record.is_indexed
            }
        image_count, candidates = len(indexed_paths), []
        for new_config, listing, _ in unknown_sources:
            fraction = len(indexed_paths & listing.files.keys()) / image_count if image_count else 0
            candidates.append(
                _RelocationCandidate(fraction, image_count, stored_config, new_config)
            )
        return candidates


def make_source_mismatch_error(
    new_config: SourceConfig,
    stored_config: SourceConfig,
    difference: str,
    image_count: int,
    backend: DatabaseBackend,
    suggest_prune: bool = False,
) -> SerupaError:
    """Return the error "<location> <difference> of the <image_count> images", with remedies."""
    remedies: list[str] = [
        Message(t"index it into a separate collection with {backend.location_argument}")
    ]
    if new_config.location != stored_config.location:
        remedies.append(Message(t"add it as a new source with {OptionRef('name')}"))
        if SourceType.URL_MANIFEST in (new_config.source_type, stored_config.source_type):
            remedies.append(
                Message(t"relocate {stored_config.name} by passing that as {OptionRef('name')}")
            )
    if suggest_prune:
        remedies.append(Message(t"pass {PRUNE_OPTION} to proceed anyway"))
    return SerupaError(
        t"{format_path(new_config.location)} {difference} of the {image_count} images that this "
        t"collection indexed from {format_path(stored_config.location)}; "
        t"{join_messages(', or ', remedies)}."
    )


def _relocate_source(stored_config: SourceConfig, new_config: SourceConfig) -> SourceConfig:
    """Move `stored_config` to the new location, which inherits none of its permissions."""
    return stored_config._replace(
        source_type=new_config.source_type,
        location=new_config.location,
        allow_private=new_config.allow_private,
        requester_pays=new_config.requester_pays,
    )


def _reject_nested_sources(configs: Iterable[SourceConfig]) -> None:
    for outer, inner in permutations(configs, 2):
        separator = os.fsencode(os.sep) if outer.source_type is SourceType.DIRECTORY else b"/"
        is_nested = inner.location.startswith(outer.location.rstrip(separator) + separator)
        if is_nested and inner.source_type is outer.source_type and not is_url_manifest(inner):
            raise SerupaError(
                f"{format_path(inner.location)} is inside {format_path(outer.location)}, so its "
                "files would be indexed twice; specify only one of the two."
            )
