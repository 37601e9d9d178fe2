"""Converts the cells of a table to rows with a path, a label, a key and fields."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from serupa.errors import InvalidValueError
from serupa.indexer.metadata.feeds import shopify
from serupa.indexer.metadata.fields import (
    MAX_LABEL_LENGTH,
    Metadata,
    decode_metadata,
    encode_metadata,
    normalize_field_name,
    validate_key,
)
from serupa.indexer.metadata.header import ColumnMapping, TableHeader, simplify_column_name
from serupa.indexer.metadata.table import (
    InvalidTableError,
    LinkCell,
    ListCell,
    NumberedRow,
    UnreadableCell,
    combine_cells,
    list_cell_values,
)
from serupa.messages import Message, OptionRef

_REPEATABLE_COLUMN = re.compile(
    "additionalimagelink|lifestyleimagelink|product(type|highlight|detail)|shipping|tax"
    "|promotionid|certification|(in|ex)cludeddestination"
)
"""The attributes that a Google Merchant feed may give as repeated columns."""

log = logging.getLogger("serupa")


class MetadataRow(NamedTuple):
    """The field names are stored in the catalog as JSON keys."""

    line: int
    path: str
    label: str | None
    metadata: Metadata
    key: str | None = None

    def has_same_values(self, other: MetadataRow) -> bool:
        return (self.label, self.metadata, self.key) == (other.label, other.metadata, other.key)

    def has_same_cells(self, other: MetadataRow) -> bool:
        return self.path == other.path and self.has_same_values(other)


class MetadataTable(NamedTuple):
    """A parsed metadata file. `to_json` stores only `name`, `has_labels` and `rows`."""

    name: str
    has_labels: bool
    rows: list[MetadataRow]
    normalized_column_names: frozenset[str] = frozenset()
    encoding_warning: Message | None = None
    """Asks the user to check the encoding, if it was guessed."""
    column_mapping: ColumnMapping = ColumnMapping()
    is_export: bool = False
    """Whether Serupa wrote the file. Each row then has its other `RECORD_COLUMNS` as fields."""
    path_columns: Sequence[str] = ()
    unused_image_columns: Sequence[str] = ()
    """The other columns of a URL manifest that seem to hold images' URLs."""
    row_noun: str = "line"

    @property
    def has_keys(self) -> bool:
        return bool(self.column_mapping.key)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "has_labels": self.has_labels,
            "rows": [
                row._asdict() | {"metadata": encode_metadata(row.metadata)} for row in self.rows
            ],
        }

    @staticmethod
    def from_json(document: dict[str, Any]) -> MetadataTable:
        rows = [MetadataRow(**row) for row in document["rows"]]
        for row in rows:
            decode_metadata(row.metadata)
        return MetadataTable(document["name"], document["has_labels"], rows)


def make_numbered_key(key: str | None, number: int) -> str | None:
    """Return the key of a row's `number`th file: `key` for the first, then `key~2` and so on."""
    return f"{key}~{number}" if key and number > 1 else key


def strip_key_number(key: str | None) -> str | None:
    """Reverse `make_numbered_key`: return the key of the row."""
    return key and re.sub(r"~\d+$", "", key)


def split_list_cell(cell: str) -> list[str]:
    """Split at semicolons, pipes and line breaks; or at commas, if `cell` has none of those."""
    items = re.split(r"[;|\r\n]" if re.search(r"[;|\r\n]", cell) else ",", cell)
    return [item.strip() for item in items if item.strip()]


def parse_table(
    file_name: str, header: TableHeader, format_path_cell: Callable[[str], str] = str
) -> MetadataTable:
    """A row's `path` has a line for each non-empty path cell, as `format_path_cell` returns it."""
    parser, cell_rows = _RowParser(header, format_path_cell), _iter_clean_rows(file_name, header)
    if shopify.is_shopify_export(header):
        cell_rows = shopify.iter_image_rows(header, cell_rows)
    rows = [parser.parse_row(line_number, cells) for line_number, cells in cell_rows]
    names = list(map(normalize_field_name, header.column_names))
    has_labels = header.label_index is not None
    return MetadataTable(
        file_name,
        has_labels,
        rows,
        frozenset([*names, "label"] if has_labels else names),
        path_columns=[header.column_names[index] for index in header.path_indices],
        row_noun=header.table.row_noun,
    )


def _iter_clean_rows(file_name: str, header: TableHeader) -> Iterator[NumberedRow]:
    """Yield the non-empty rows, with one normalized cell for each column."""
    table, names = header.table, header.column_names
    width, unnamed_indices = len(names), [index for index, name in enumerate(names) if not name]
    ignored_indices: set[int] = set()
    for line_number, raw_cells in table.list_rows_after(header.line_number):
        # Normalizing would lose a subclass of str.
        cells = [
            unicodedata.normalize("NFC", cell.strip()) if type(cell) is str else cell
            for cell in raw_cells
        ]
        if not any(cells):
            continue
        if any(cells[width:]) and table.worksheet is None:
            raise InvalidTableError(
                f"has more cells on line {line_number} than its header has; put the value that "
                "contains the delimiter in quotation marks"
            )
        cells += [""] * (width - len(cells))
        ignored_indices.update(i for i in (*unnamed_indices, *range(width, len(cells))) if cells[i])
        del cells[width:]
        if UnreadableCell in map(type, cells):
            for name, cell in zip(names, cells, strict=True):
                if name and isinstance(cell, UnreadableCell):
                    raise InvalidTableError(f"has in {name!r} on line {line_number} {cell}")
        yield line_number, cells
    for index in sorted(ignored_indices):
        log.warning("Column %d of %s has no name, and is ignored.", index + 1, file_name)


class _RowParser:
    """Parses the rows of one table, in order."""

    def __init__(self, header: TableHeader, format_path_cell: Callable[[str], str]) -> None:
        self._header, self._format_path_cell = header, format_path_cell
        indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(header.column_names):
            if name and index not in header.path_indices:
                indices_by_name.setdefault(normalize_field_name(name), []).append(index)
        self._repeated_indices = [item for item in indices_by_name.values() if len(item) > 1]
        for first_index, *other_indices in self._repeated_indices:
            name = header.column_names[first_index]
            is_repeatable = _REPEATABLE_COLUMN.fullmatch(simplify_column_name(name))
            if not (is_repeatable or first_index in header.list_indices):
                raise InvalidTableError(
                    t"has {len(other_indices) + 1} columns named {normalize_field_name(name)!r}; "
                    t"rename or remove all but one, or combine them with "
                    t"{OptionRef('list_columns')}"
                )
        self._field_columns = [
            (index, header.column_names[index], index in header.list_indices)
            for index, *_ in indices_by_name.values()
            if index != header.label_index
        ]
        self._line_number, self._key_counts = 0, Counter[str]()

    def parse_row(self, line_number: int, cells: list[str]) -> MetadataRow:
        header = self._header
        for indices in self._repeated_indices:
            cells[indices[0]] = combine_cells(cells[index] for index in indices)
        metadata: Metadata = {
            name: cell if type(cell) is str and not is_list else _get_field_value(cell, is_list)
            for index, name, is_list in self._field_columns
            if (cell := cells[index])
        }
        label = _get_first_value(cells, header.label_index)
        if len(label) > MAX_LABEL_LENGTH:
            raise InvalidTableError(
                f"has a label of over {MAX_LABEL_LENGTH} characters on {header.table.row_noun} "
                f"{line_number}; shorten it"
            )
        path_cells = filter(None, (cells[index] for index in header.path_indices))
        path = "\n".join(map(self._format_path_cell, path_cells))
        key = self._parse_key(line_number, _get_first_value(cells, header.key_index))
        return MetadataRow(line_number, path, label or None, metadata, key)

    def _parse_key(self, line_number: int, cell: str) -> str | None:
        """Number the key if an earlier image of the same object has it."""
        if not cell:
            return None
        try:
            key = validate_key(cell)
        except InvalidValueError:
            raise InvalidTableError(
                f"has a key on {self._header.table.row_noun} {line_number} that is too long, or "
                "not one line"
            ) from None
        if line_number != self._line_number:
            self._line_number = line_number
            self._key_counts.clear()
        self._key_counts[key] += 1
        return make_numbered_key(key, self._key_counts[key])


def _get_first_value(cells: list[str], index: int | None) -> str:
    return "" if index is None else str(list_cell_values(cells[index])[0])


def _get_field_value(cell: str, is_list: bool) -> str | list[str]:
    if is_list:
        return [item for value in list_cell_values(cell) for item in split_list_cell(value)]
    if isinstance(cell, ListCell):
        return [str(item) if isinstance(item, LinkCell) else item for item in cell.items]
    return str(cell) if isinstance(cell, LinkCell) else cell
