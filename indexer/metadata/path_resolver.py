"""Resolves a name in a metadata file to the files or directories that it may mean."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from itertools import chain, filterfalse
from typing import NamedTuple

from serupa.indexer.sources.paths import (
    format_path,
    get_relative_path,
    get_source_prefix,
    has_image_extension,
)
from serupa.indexer.sources.source import SourceConfig

_EXACT_PATH_TIER = 0


class Resolution(NamedTuple):
    paths: list[bytes]
    """More than one means that the name is ambiguous."""
    is_exact: bool = False
    """Whether the name is a whole path, as opposed to a file name or a path without extension."""


def normalize_relative_path(qualified_path: bytes) -> str:
    return unicodedata.normalize("NFC", format_path(get_relative_path(qualified_path)))


def _iter_aliases(files: Iterable[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield each file with its path less the directory, less the extension, and less both."""
    for file in files:
        path = normalize_relative_path(file)
        name = path.rpartition("/")[2]
        stem = name.rpartition(".")[0] or name
        for alias in {name, stem, path.removesuffix(name) + stem}:
            yield alias, file


class PathResolver:
    """Resolves a name in a metadata file to qualified paths. Its lookup tables are built lazily."""

    def __init__(
        self,
        configs: Iterable[SourceConfig],
        files: Collection[bytes],
        directories: Collection[bytes],
    ) -> None:
        self._directories = directories
        self._source_segments = [
            (f"/{name}/", config.source_prefix)
            for config in configs
            for name in dict.fromkeys(
                (normalize_relative_path(os.path.basename(config.location)), config.name)
            )
        ]
        """The path segments that denote a source, each with that source's prefix."""
        self._tiers: list[Callable[[], Iterable[tuple[str, bytes]]]] = [
            lambda: ((normalize_relative_path(file), file) for file in files),
            lambda: chain(
                ((normalize_relative_path(path) or ".", path) for path in directories),
                _iter_aliases(filter(has_image_extension, files)),
            ),
            # Other files come last, since a sidecar file has the same stem as its image.
            lambda: _iter_aliases(filterfalse(has_image_extension, files)),
        ]
        """Generators of (name, qualified path), in order of precedence."""
        self._get_lookup_table = cache(self._build_lookup_table)

    def _build_lookup_table(self, tier: int, ignore_case: bool) -> dict[str, list[bytes]]:
        paths_by_name = defaultdict(list)
        for name, path in self._tiers[tier]():
            paths_by_name[name.casefold() if ignore_case else name].append(path)
        return paths_by_name

    def resolve_name(self, name: str) -> Resolution:
        """Return all matches of the highest precedence."""
        if not name:
            return Resolution([])
        for candidate, prefix in self._iter_candidates(name):
            for ignore_case, lookup_key in ((False, candidate), (True, candidate.casefold())):
                for tier in range(len(self._tiers)):
                    paths = self._get_lookup_table(tier, ignore_case).get(lookup_key, [])
                    matches = [path for path in paths if prefix in (None, get_source_prefix(path))]
                    if matches:
                        is_exact = tier == _EXACT_PATH_TIER or matches[0] in self._directories
                        return Resolution(matches, is_exact)
        return Resolution([])

    def _iter_candidates(self, name: str) -> Iterator[tuple[str, bytes | None]]:
        """Yield each relative path that `name` may mean, with the source prefix it implies."""
        rooted_path = "/" + posixpath.normpath(name.replace("\\", "/")).lstrip("/")
        # Normalization would corrupt a URL.
        if rooted_path[1:] != name and name in self._get_lookup_table(_EXACT_PATH_TIER, False):
            yield name, None
        yield rooted_path[1:], None
        source_name, colon, path = rooted_path.partition(":")  # The form of `format_path`.
        for segment, prefix in self._source_segments:
            if colon and segment == f"{source_name}/":
                yield path, prefix
        # The path may start with the source's directory, or be absolute on another machine.
        segments = sorted(self._source_segments, key=lambda item: rooted_path.find(item[0]))
        for segment, prefix in segments:
            if segment in rooted_path:
                yield rooted_path.partition(segment)[2], prefix
                yield rooted_path.rpartition(segment)[2], prefix
