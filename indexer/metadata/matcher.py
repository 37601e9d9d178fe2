"""Matches the rows of a metadata file to the files and directories that they name."""

import logging
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from os.path import splitext
from typing import NamedTuple

from serupa.errors import SerupaError
from serupa.indexer.metadata.fields import MAX_LABEL_LENGTH
from serupa.indexer.metadata.path_resolver import PathResolver
from serupa.indexer.metadata.rows import (
    MetadataRow,
    MetadataTable,
    make_numbered_key,
    split_list_cell,
    strip_key_number,
)
from serupa.indexer.metadata.table import InvalidTableError
from serupa.indexer.sources.paths import (
    collect_parent_paths,
    format_path,
    get_relative_path,
    get_source_prefix,
    has_image_extension,
)
from serupa.indexer.sources.scan import SourceScan

_MAX_LOGGED_ROWS = 50

log = logging.getLogger("serupa")


class RowBinding(NamedTuple):
    """The image to which a name in a metadata file referred before."""

    path: bytes
    key: str | None
    is_present: bool


class MatchHistory(NamedTuple):
    """What the catalog knows of the files, so that a name keeps referring to the same image."""

    bindings: Mapping[str, Sequence[RowBinding]] = {}
    """By `ImageAttributes.row_name`, oldest first."""
    indexed_paths: Collection[bytes] = ()
    absent_paths: Collection[bytes] = ()
    """The last paths of the images whose files are missing."""


def get_directory_label(path: str) -> str | None:
    return unicodedata.normalize("NFC", path.rpartition("/")[0])[:MAX_LABEL_LENGTH] or None


def _resolve_cell(
    cell: str, find_paths: Callable[[str], list[bytes]]
) -> list[tuple[str, list[bytes]]]:
    """Return each name in `cell` with its matching paths.

    The whole cell is tried first, because a file name may contain a comma or a space.
    """
    if paths := find_paths(cell):
        return [(cell, paths)]
    if "\n" in cell:  # Each path column gives one line, which may be a list itself.
        lines = filter(None, map(str.strip, cell.splitlines()))
        return [item for line in lines for item in _resolve_cell(line, find_paths)]
    items = [(name, find_paths(name)) for name in split_list_cell(cell)]
    if any(paths for _, paths in items):
        return items
    words = cell.split()
    items = [(name, find_paths(name)) for name in words if has_image_extension(name.encode())]
    is_list = len(items) == len(words) and any(paths for _, paths in items)
    return items if is_list else [(cell, [])]


class MetadataMatcher:
    """Assigns the rows of `table` to paths, which may be directories or absent files.

    An ambiguous or conflicting row is an error if `is_new_table`, and is skipped in a stored table.
    """

    def __init__(
        self,
        scan: SourceScan,
        table: MetadataTable,
        history: MatchHistory = MatchHistory(),  # noqa: B008
        previous_rows: Iterable[MetadataRow] = (),
        *,
        is_new_table: bool = True,
    ) -> None:
        """`previous_rows` are those of the stored tables that a new `table` updates."""
        self.table, self._history, self._is_new_table = table, history, is_new_table
        self._previous_rows = {row.path: row for row in previous_rows}
        self._configs = {prefix: source.config for prefix, source in scan.sources.items()}
        absent_directories = collect_parent_paths(history.absent_paths)
        self._directories = scan.directories | absent_directories
        configs = self._configs.values()
        self._resolver = PathResolver(configs, scan.files, scan.directories)
        self._absent_resolver = PathResolver(configs, history.absent_paths, absent_directories)

        self.rows_by_path: dict[bytes, MetadataRow] = {}
        """Each row has one name as its `path`, and that name's numbered key."""
        self.rows_by_key: dict[str, MetadataRow] = {}
        """Likewise, but also with the rows that match no path."""
        self.matches: list[tuple[MetadataRow, MetadataRow, bytes | None]] = []
        """For each name in the table: its whole row, its own row, and the path that it matches."""
        self._paths_by_key: dict[str, bytes] = {}
        for row in table.rows:
            try:
                self._match_row(row)
            except ValueError as error:
                if is_new_table:
                    raise SerupaError(
                        t"{table.row_noun.capitalize()} {row.line} of {table.name} {error}."
                    ) from None
        if is_new_table and table.rows and not self.rows_by_path:
            raise SerupaError(
                f"No row of {table.name} matches an image, such as {table.rows[0].path!r}; "
                "give paths relative to the image directory."
            )

    def _match_row(self, row: MetadataRow) -> None:
        names = _resolve_cell(row.path, partial(self._find_paths, row))
        for number, (name, paths) in enumerate(names, start=1):
            if len(paths) > 1:
                first, second = sorted(map(self._format_full_path, paths))[:2]
                raise InvalidTableError(
                    f"names {name!r}, which could be {first} or {second}; give the full path"
                )
            key = make_numbered_key(row.key, number)
            file_row = MetadataRow(row.line, name, row.label, row.metadata, key)
            self.matches.append((row, file_row, paths[0] if paths else None))
            if paths:
                self._assign_row(file_row, paths[0])
            elif key:
                self.rows_by_key.setdefault(key, file_row)

    def _list_bindings(self, name: str, key: str | None) -> list[RowBinding]:
        """Return the bindings of `name`, except those of images with another key."""
        return [
            binding
            for binding in self._history.bindings.get(name, ())
            if None in (binding.key, key) or key in (binding.key, strip_key_number(binding.key))
        ]

    def is_bound_elsewhere(self, row: MetadataRow, path: bytes) -> bool:
        """Return whether `row` belongs to an image that has left `path`, or has another file.

        If that file is missing, a row with a partial name still accepts a replacement.
        """
        is_exact = row.path == format_path(get_relative_path(path))
        bindings = self._list_bindings(row.path, row.key)
        return all(binding.path != path for binding in bindings) and any(
            binding.is_present or is_exact for binding in bindings
        )

    def _find_paths(self, row: MetadataRow, name: str) -> list[bytes]:
        """Resolve `name`. If it referred to an image before, no unrelated file can take it over."""
        paths, is_exact = self._resolver.resolve_name(name)
        bindings = self._list_bindings(name, row.key)
        if not bindings:
            absent_paths = [] if paths else self._absent_resolver.resolve_name(name).paths
            return absent_paths if len(absent_paths) == 1 else paths
        bound_prefixes = {get_source_prefix(binding.path) for binding in bindings}
        exact_paths = [path for path in paths if get_source_prefix(path) in bound_prefixes]
        if is_exact and exact_paths:
            return exact_paths
        binding = max(reversed(bindings), key=lambda binding: binding.is_present)
        if binding.is_present:
            previous_row = self._previous_rows.get(row.path) if self._is_new_table else row
            is_same_row = (row.key and binding.key) or (
                previous_row and previous_row.has_same_values(row)
            )
            return [binding.path] if is_same_row else list({binding.path, *paths})
        if is_exact or self._absent_resolver.resolve_name(name).is_exact:
            return [binding.path]
        replacements = [
            path
            for path in paths
            if path not in self._history.indexed_paths
            or splitext(path)[0] == splitext(binding.path)[0]
        ]
        return replacements or [binding.path]

    def _assign_row(self, row: MetadataRow, path: bytes) -> None:
        first_row = self.rows_by_path.setdefault(path, row)
        if first_row is not row:
            # One cell may name a file twice, and a row may be repeated.
            if first_row.line != row.line and not first_row.has_same_values(row):
                raise InvalidTableError(
                    f"and {self.table.row_noun} {first_row.line} give different values for "
                    f"{format_path(path)}; keep one"
                )
        elif row.key:
            remedy = "a key identifies one image, so put an object's file names in one cell"
            if path in self._directories:
                raise InvalidTableError(f"gives the key {row.key!r} to a directory; {remedy}")
            if self._paths_by_key.setdefault(row.key, path) != path:
                del self.rows_by_path[path]
                other = f"{self.table.row_noun} {self.rows_by_key[row.key].line}"
                raise InvalidTableError(f"and {other} both have the key {row.key!r}; {remedy}")
            self.rows_by_key[row.key] = row

    def _format_full_path(self, qualified_path: bytes) -> str:
        """Return the relative path, after the source's name if there are several sources."""
        path = format_path(get_relative_path(qualified_path))
        config = self._configs.get(get_source_prefix(qualified_path))
        return f"{config.name}/{path}" if config and len(self._configs) > 1 else path

    def warn_unmatched_rows(self, image_paths: Iterable[bytes]) -> None:
        """Log the rows that apply to none of `image_paths`."""
        valid_paths = set(image_paths)
        valid_paths |= collect_parent_paths(valid_paths)
        warn_rows(
            [
                f"{self.table.row_noun.capitalize()} {row.line} of {self.table.name} matches no "
                f"image: {row.path!r}"
                for _, row, path in self.matches
                if path not in valid_paths
            ]
        )


def warn_rows(messages: Sequence[str]) -> None:
    """Log the first of `messages`, which each concern one row, and count the others."""
    for message in messages[:_MAX_LOGGED_ROWS]:
        log.warning("%s", message)
    if len(messages) > _MAX_LOGGED_ROWS:
        log.warning("The same holds for %d more rows.", len(messages) - _MAX_LOGGED_ROWS)
