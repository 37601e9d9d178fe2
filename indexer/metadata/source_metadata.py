"""Computes an image's label, fields and key from its directory and the rows that apply to it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from serupa.indexer.metadata.fields import (
    LABEL_VALUE_NAME,
    ImageAttributes,
    Metadata,
    MetadataValue,
    combine_values,
    normalize_field_name,
)
from serupa.indexer.metadata.matcher import MetadataMatcher, get_directory_label
from serupa.indexer.metadata.rows import MetadataRow, MetadataTable
from serupa.indexer.sources.paths import format_path, get_relative_path, iter_parent_paths
from serupa.indexer.sources.source import SourceConfig, SourceType


def get_values(owner: MetadataRow | ImageAttributes) -> Metadata:
    return combine_values(owner.label, owner.metadata)


@dataclass(frozen=True)
class SourceMetadata:
    """The metadata of one source in one run. A `new` table updates the `stored` one row by row."""

    config: SourceConfig
    new: MetadataMatcher | None = None
    stored: MetadataMatcher | None = None
    """It is `new` itself if the same table is given again."""
    replaces_stored: bool = False
    """Whether `new` also erases the values of the images that it has no row for."""
    changes_key_column: bool = False
    """Whether `new` takes its keys from another column, which makes the stored keys void."""

    @cached_property
    def _has_labels(self) -> bool:
        matcher = self.new or self.stored
        return matcher is not None and matcher.table.has_labels

    def get_new_row(self, path: bytes) -> MetadataRow | None:
        return self.new.rows_by_path.get(path) if self.new else None

    def find_new_row(self, key: str | None, absent_path: bytes | None) -> MetadataRow | None:
        """Return the new row of an image that no row names by its present file."""
        if self.new is None:
            return None
        if key and (row := self.new.rows_by_key.get(key)):
            return row
        row = None if absent_path is None else self.new.rows_by_path.get(absent_path)
        return None if row is None or row.key else row

    def get_stored_row(self, path: bytes) -> MetadataRow | None:
        """Return the stored row that names `path`, unless its image has another file by now."""
        if self.stored is None or self.replaces_stored:
            return None
        row = self.stored.rows_by_path.get(path)
        return None if row is None or self.stored.is_bound_elsewhere(row, path) else row

    def has_new_row(self, path: bytes) -> bool:
        """Return whether the new table has a row for `path` or for one of its directories."""
        return any(map(self.get_new_row, (path, *self._list_directories(path))))

    def _list_directories(self, path: bytes) -> list[bytes]:
        """Return the ancestors, outermost first. A URL inherits nothing from its prefixes."""
        is_url = self.config.source_type is SourceType.URL_MANIFEST
        return [] if is_url else list(iter_parent_paths(path))[::-1]

    def get_inherited_values(self, path: bytes, *, with_new_rows: bool = False) -> Metadata:
        """Return the values that the rows of its directories give to `path`."""
        values: Metadata = {}
        for directory in self._list_directories(path) if self.new or self.stored else ():
            if with_new_rows:
                row = self.get_new_row(directory) or self.get_stored_row(directory)
            else:
                row = self.stored.rows_by_path.get(directory) if self.stored else None
            if row:
                values |= get_values(row)
        return values

    def build_attributes(self, path: bytes, row: MetadataRow | None) -> ImageAttributes:
        """Return the attributes of the file at `path`, whose own row is `row`."""
        values = self.get_inherited_values(path, with_new_rows=True)
        if row is None:
            return self._to_attributes(path, values, not self._has_labels, None, None)
        values |= get_values(row)
        return self._to_attributes(path, values, not self._has_labels, row.key, row.path)

    def move_attributes(
        self, previous: ImageAttributes, old_path: bytes, new_path: bytes, new_values: Metadata
    ) -> ImageAttributes:
        """Return `previous`, of this source, with the `new_values` that `new_path` inherits.

        They override the values that it inherited at `old_path`, but not its own.
        """
        old_values, values = self.get_inherited_values(old_path), get_values(previous)
        may_have_explicit_label = self._has_labels and (previous.row_name or not previous.label)
        follows_directory = previous.label == get_directory_label(previous.path) and not (
            may_have_explicit_label or LABEL_VALUE_NAME in old_values
        )
        if follows_directory:
            values.pop(LABEL_VALUE_NAME, None)
        for name, value in new_values.items():
            if values.get(name) in (None, old_values.get(name)):
                _set_value(values, name, value)
        return self._to_attributes(
            new_path, values, follows_directory, previous.key, previous.row_name
        )

    def update_attributes(
        self, previous: ImageAttributes, path: bytes, row: MetadataRow | None
    ) -> ImageAttributes:
        """Return the attributes of an image at `path`, whose own row in the new table is `row`.

        Without one it keeps its values, except for those that change in its directories' rows.
        """
        if row:
            attributes = self.build_attributes(path, row)
            sets_keys = (
                self.changes_key_column
                or self.replaces_stored
                or (self.new and self.new.table.has_keys)
            )
            if not (sets_keys or row.key or previous.key is None):
                attributes = attributes._replace(key=previous.key)
            # A row that applies by its key alone may still be waiting for the file that it names.
            if row is not self.get_new_row(path):
                attributes = attributes._replace(row_name=previous.row_name or previous.path)
            return attributes
        if self.replaces_stored:
            return self.build_attributes(path, None)
        values = get_values(previous)
        old_values = self.get_inherited_values(path)
        new_values = self.get_inherited_values(path, with_new_rows=True)
        for name, value in old_values.items():
            if name not in new_values and values.get(name) == value:
                del values[name]
        for name, value in new_values.items():
            if old_values.get(name) != value:
                _set_value(values, name, value)
        uses_directory_label = bool(previous.label) and not self._has_labels
        return self._to_attributes(
            path, values, uses_directory_label, previous.key, previous.row_name
        )

    def _to_attributes(
        self,
        qualified_path: bytes,
        values: Metadata,
        uses_directory_label: bool,
        key: str | None,
        row_name: str | None,
    ) -> ImageAttributes:
        path = format_path(get_relative_path(qualified_path))
        directory_label = get_directory_label(path) if uses_directory_label else None
        label = str(values.pop(LABEL_VALUE_NAME, "")) or directory_label
        return ImageAttributes(path, label, values, key, self.config.name, row_name)

    def build_merged_table(self) -> MetadataTable:
        """Return the table to store: the new rows, and the stored ones that still apply."""
        assert self.new, "the run has no new table"
        table = self.new.table
        if self.config.source_type is SourceType.URL_MANIFEST:  # Every run reads it again.
            return table._replace(rows=[])
        if self.replaces_stored or not self.stored:
            return table
        new_cells = {row.path for row in table.rows}
        superseded_cells = new_cells | {
            row.path
            for row, file_row, path in self.stored.matches
            if path in self.new.rows_by_path or file_row.key in self.new.rows_by_key
        }
        retained_rows = (
            row._replace(key=None) if self.changes_key_column else row
            for row in self.stored.table.rows
            if row.path not in superseded_cells
        )
        # A row's line number identifies it while it is matched.
        rows = chain(table.rows, retained_rows)
        return table._replace(rows=[row._replace(line=line) for line, row in enumerate(rows)])


def _set_value(values: Metadata, name: str, value: MetadataValue) -> None:
    """Set `values[name]`, and drop any other spelling of `name`."""
    for other in values.keys() - {name}:
        if normalize_field_name(other) == normalize_field_name(name):
            del values[other]
    values[name] = value
