"""Applies an export that is given as a metadata file: only the cells that differ from a record."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from serupa.errors import ConflictError, SerupaError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import URL_SCHEME_SEPARATOR, ImageRecord
from serupa.indexer.metadata.edits import ImageEdit
from serupa.indexer.metadata.export_format import (
    escape_formula,
    get_column_name,
    get_field_name,
    is_exported_text,
    unescape_formula,
)
from serupa.indexer.metadata.fields import (
    MetadataValue,
    join_value_strings,
    normalize_field_name,
    validate_key,
)
from serupa.indexer.metadata.header import clean_column_name
from serupa.indexer.metadata.matcher import get_directory_label, warn_rows
from serupa.indexer.metadata.rows import MetadataRow, MetadataTable
from serupa.options import MAX_ID


class ExportChange(NamedTuple):
    """The cells of one row that differ from its record."""

    image: ImageRecord
    values: ImageEdit
    key: str | None

    @property
    def is_stored_as_edit(self) -> bool:
        """The next run would overwrite a value of a URL manifest's image."""
        return not self.image.uploaded and URL_SCHEME_SEPARATOR in self.image.path

    @property
    def hidden_names(self) -> list[str]:
        """The label or the fields whose new values an edit hides."""
        visible_names = self.values.exclude_fields(self.image.edited).field_names
        names = [] if self.is_stored_as_edit else self.values.field_names
        return [name for name in names if name not in visible_names]

    @property
    def is_visible(self) -> bool:
        return self.key != self.image.key or self.hidden_names != self.values.field_names


def diff_export(reader: CatalogReader, table: MetadataTable) -> list[ExportChange]:
    """Return the changes that the export `table` makes. Raise if any of them is impossible."""
    differ = _ExportDiffer(reader, table)
    changes = [
        change for row, image in differ.match_rows() if (change := differ.diff_row(row, image))
    ]
    new_keys = {change.image.id: change.key for change in changes if change.key != change.image.key}
    claimed_keys = [key for key in new_keys.values() if key]
    taken_keys = {
        key for key, owner_id, _ in reader.find_key_owners(claimed_keys) if owner_id not in new_keys
    }
    for change in changes:
        if change.image.id not in new_keys:
            continue
        description = f"{table.name} changes the key of image {change.image.id}"
        if change.is_stored_as_edit:
            raise SerupaError(f"{description}, which comes from a URL manifest; change it there.")
        if change.key in taken_keys:
            raise ConflictError(f"{description} to {change.key!r}, but another image has that key.")
        taken_keys.update(filter(None, [change.key]))
    warn_rows(
        [
            f"An edit hides the new {name} of image {change.image.id} ({change.image.path}); "
            "revert the edit to show it."
            for change in changes
            for name in change.hidden_names
        ]
    )
    return changes


def apply_export(catalog: Catalog, changes: list[ExportChange]) -> None:
    """Write `changes` in one transaction."""
    if not changes:
        return
    with catalog.write_transaction() as writer:
        attributes = writer.get_unedited_attributes([change.image.id for change in changes])
        edits = writer.get_edits(attributes)
        for change in changes:
            if (image_id := change.image.id) not in attributes:
                continue
            if change.is_stored_as_edit:
                writer.store_edit(image_id, edits.get(image_id, ImageEdit()).merge(change.values))
                continue
            attributes[image_id] = change.values.apply_to(attributes[image_id])
            if change.key != change.image.key:
                attributes[image_id] = attributes[image_id]._replace(key=change.key)
        new_values = [
            {name: value for name, value in change.values.fields.items() if value is not None}
            for change in changes
        ]
        writer.filter_index.dictionary.define_fields(new_values)
        writer.update_attributes(attributes)


def _get_cell(row: MetadataRow, column: str) -> str:
    """Return the cell in one of `RECORD_COLUMNS`, whose name may have any letter case."""
    cells = (cell for name, cell in row.metadata.items() if name.lower() == column)
    return join_value_strings(next(cells, ""))


def _parse_id(row: MetadataRow) -> int:
    text = _get_cell(row, "id")
    return min(int(text), MAX_ID) if text.isdecimal() and len(text) < 20 else 0


class _ExportDiffer:
    def __init__(self, reader: CatalogReader, table: MetadataTable) -> None:
        self._reader, self._table = reader, table
        stored_names = {
            normalize_field_name(clean_column_name(variant)): field.name
            for field in reader.fields.values()
            for variant in (
                get_column_name(field.name),
                escape_formula(get_column_name(field.name)),
            )
        }
        self._names_by_column = {
            column: name
            for column in filter(None, table.normalized_column_names)
            if (name := stored_names.get(column) or get_field_name(column))
        }
        """The field of each normalized column name."""
        self._columns = {
            normalize_field_name(name): column for column, name in self._names_by_column.items()
        }
        self._list_fields = {key for key, field in reader.fields.items() if field.has_lists}
        self._list_fields.update(map(normalize_field_name, table.column_mapping.lists or ()))

    def match_rows(self) -> Iterator[tuple[MetadataRow, ImageRecord]]:
        """An id alone proves nothing, since the export may be of a collection that was rebuilt."""
        rows = self._table.rows
        images = {image.id: image for image in self._reader.get_images(map(_parse_id, rows))}
        matches = {
            row.line: image
            for row in rows
            if (image := images.get(_parse_id(row))) and is_exported_text(image.path, row.path)
        }
        tombstones = self._reader.tombstones.get_by_ids(map(_parse_id, rows))
        removed_paths = {
            image_id: tombstone.get_attributes().path for image_id, tombstone in tombstones.items()
        }
        if other_rows := [
            row
            for row in rows
            if row.line not in matches
            and not is_exported_text(removed_paths.get(_parse_id(row)), row.path)
        ]:
            matched_ids = {image.id for image in matches.values()}
            matches |= self._match_other_rows(other_rows, images, matched_ids)
        lines_by_id: dict[int, int] = {}
        for row in rows:
            if image := matches.get(row.line):
                if (first_line := lines_by_id.setdefault(image.id, row.line)) != row.line:
                    raise SerupaError(
                        f"Lines {first_line} and {row.line} of {self._table.name} both describe "
                        f"image {image.id}; keep one."
                    )
                yield row, image
        warn_rows(
            [
                f"Line {row.line} of {self._table.name} matches no image: {row.path!r}"
                for row in rows
                if row.line not in matches
            ]
        )

    def _match_other_rows(
        self, rows: list[MetadataRow], images: dict[int, ImageRecord], matched_ids: Collection[int]
    ) -> dict[int, ImageRecord]:
        """Match by key; or else by path or by id, whichever image has more of the row's values."""
        keys = {unescape_formula(_get_cell(row, "key")) for row in rows}
        ids_by_key = {key: image_id for key, image_id, _ in self._reader.find_key_owners(keys)}
        ids_by_path: dict[str, list[int]] = defaultdict(list)
        for image_id, path in self._reader.find_source_images(
            {unescape_formula(row.path) for row in rows}
        ):
            ids_by_path[path].append(image_id)
        found_ids = {
            *ids_by_key.values(),
            *(image_id for ids in ids_by_path.values() for image_id in ids),
        }
        images = images | {image.id: image for image in self._reader.get_images(found_ids)}
        matches = {}
        for row in rows:
            key, path = unescape_formula(_get_cell(row, "key")), unescape_formula(row.path)
            if key in ids_by_key:
                matches[row.line] = images[ids_by_key[key]]
                continue
            candidates = [images[image_id] for image_id in ids_by_path[path]]
            if len(candidates) > 1:
                candidates = [
                    image for image in candidates if image.source == _get_cell(row, "source")
                ]
            if (image := images.get(_parse_id(row))) and (
                self._count_equal_fields(row, image)
                or posixpath.basename(image.path) == posixpath.basename(path)
            ):
                candidates.append(image)
            candidates = [
                image
                for image in candidates
                if image.id not in matched_ids and not (key and image.key)
            ]
            if candidates:
                matches[row.line] = max(
                    candidates, key=lambda image: self._count_equal_fields(row, image)
                )
        return matches

    def _count_equal_fields(self, row: MetadataRow, image: ImageRecord) -> int:
        """Return 0 unless most of the image's fields have the row's values."""
        equal_count = len(image.metadata) - sum(
            name in image.metadata for name, _ in self._iter_changed_fields(row, image)
        )
        return equal_count if 2 * equal_count >= len(image.metadata) else 0

    def diff_row(self, row: MetadataRow, image: ImageRecord) -> ExportChange | None:
        fields = dict(self._iter_changed_fields(row, image))
        # A label that came from the directory has followed a file that moved after the export.
        has_moved_label = not is_exported_text(image.path, row.path) and is_exported_text(
            get_directory_label(unescape_formula(row.path)), row.label
        )
        sets_label = self._table.has_labels and not (
            is_exported_text(image.label, row.label) or has_moved_label
        )
        key, key_cell = image.key, _get_cell(row, "key")
        if "key" in self._table.normalized_column_names and not is_exported_text(key, key_cell):
            key = validate_key(unescape_formula(key_cell)) if key_cell else None
        if not (fields or sets_label or key != image.key):
            return None
        return ExportChange(
            image, ImageEdit(sets_label, row.label and unescape_formula(row.label), fields), key
        )

    def _iter_changed_fields(
        self, row: MetadataRow, image: ImageRecord
    ) -> Iterator[tuple[str, MetadataValue | None]]:
        """Yield each field whose cell differs, spelled as in `image` if it has that field."""
        names = {self._columns.get(normalize_field_name(name)): name for name in image.metadata}
        for column, cell in row.metadata.items():
            if (normalized_column := normalize_field_name(column)) not in self._names_by_column:
                continue
            name = names.pop(normalized_column, None) or get_field_name(column) or column
            value, text = image.metadata.get(name), join_value_strings(cell)
            if is_exported_text(value, text):
                continue
            new_value: MetadataValue = unescape_formula(cell if isinstance(cell, str) else text)
            if normalize_field_name(name) in self._list_fields and not isinstance(value, str):
                new_value = list(filter(None, map(str.strip, str(new_value).split(";"))))
            if new_value != value:
                yield name, new_value
        for emptied_column, name in names.items():
            if emptied_column is not None and not is_exported_text(image.metadata[name], None):
                yield name, None
