"""Finds a table's header row, and the columns that the user's options select."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from serupa.indexer.metadata.fields import normalize_field_name
from serupa.indexer.metadata.table import InvalidTableError, RawTable
from serupa.indexer.sources.paths import has_image_extension
from serupa.messages import Message, OptionRef

IMAGE_COLUMN_HINT = re.compile(
    "image|img|photo|picture|thumb|foto|bild|gambar|isShownBy", re.IGNORECASE
)
_FILE_COLUMN_HINT = re.compile("file|datei", re.IGNORECASE)


class ColumnMapping(NamedTuple):
    """How to read a source's metadata file. None keeps the stored value, and "" clears it."""

    paths: tuple[str, ...] | None = None
    label: str | None = None
    key: str | None = None
    lists: tuple[str, ...] | None = None
    worksheet: str | None = None
    encoding: str | None = None
    """The declared encoding. It applies to later files too, until one is in Unicode."""
    detected_path: str | None = None
    """The column that held the URLs in the last run, if `paths` names none."""

    def merge_over(self, base: ColumnMapping) -> ColumnMapping:
        overrides = {name: value for name, value in self._asdict().items() if value is not None}
        return base._replace(**overrides)

    @property
    def path_columns(self) -> list[str]:
        return [name for name in self.paths or () if name]


def to_tuple(names: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """Convert an option that takes one or several column names for a `ColumnMapping`."""
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


class HeaderRow(NamedTuple):
    table: RawTable
    line_number: int
    column_names: list[str]


class TableHeader(NamedTuple):
    """A table's header row, with the indices of the columns that a `ColumnMapping` selects."""

    table: RawTable
    line_number: int
    column_names: list[str]
    path_indices: list[int]
    label_index: int | None
    key_index: int | None
    list_indices: frozenset[int]


def find_header(
    tables: list[RawTable], mapping: ColumnMapping, default_path_column: str
) -> TableHeader:
    """Return the first row that names the first path column, with the indices for `mapping`."""
    tables = select_worksheet(tables, mapping.worksheet)
    path_columns = mapping.path_columns or [default_path_column]
    if not any(any(cells) for table in tables for _, cells in table.leading_rows):
        raise InvalidTableError(f"is empty, and so has no `{path_columns[0]}` column")
    first_name = normalize_field_name(clean_column_name(path_columns[0]))
    candidates = find_header_rows(tables, lambda name: normalize_field_name(name) == first_name)
    if not candidates:
        raise InvalidTableError(
            t"has no `{path_columns[0]}` column; {_suggest_path_column(tables)}"
        )
    if len(candidates) > 1:
        worksheets = " and ".join(repr(candidate.table.worksheet) for candidate in candidates)
        raise InvalidTableError(
            t"has paths in {worksheets}; choose one with {OptionRef('worksheet')}"
        )
    [(table, line_number, names)] = candidates
    normalized_names = list(map(normalize_field_name, names))

    def find_indices(column: str, option_name: str) -> list[int]:
        expected_name = normalize_field_name(clean_column_name(column))
        if expected_name not in normalized_names:
            raise InvalidTableError(
                t"has no column {column!r}; give {OptionRef(option_name)} one of "
                t"{', '.join(filter(None, names))}, or an empty name for none"
            )
        return [index for index, name in enumerate(normalized_names) if name == expected_name]

    label_column = mapping.label or ("label" if "label" in normalized_names else None)
    path_indices = (index for name in path_columns for index in find_indices(name, "path_column"))
    list_columns = filter(None, mapping.lists or ())
    return TableHeader(
        table,
        line_number,
        names,
        list(dict.fromkeys(path_indices)),
        find_indices(label_column, "label_column")[0] if label_column else None,
        find_indices(mapping.key, "key_column")[0] if mapping.key else None,
        frozenset(index for name in list_columns for index in find_indices(name, "list_columns")),
    )


def find_header_rows(tables: list[RawTable], is_expected: Callable[[str], bool]) -> list[HeaderRow]:
    """Return each worksheet's first row with an expected name. For CSV, return the best split."""
    candidates = []
    for table in tables:
        for line_number, cells in table.leading_rows:
            names = list(map(clean_column_name, cells))
            if any(map(is_expected, names)):
                candidates.append(HeaderRow(table, line_number, names))
                break
    if candidates and candidates[0].table.worksheet is None:
        return [min(candidates, key=lambda row: (row.line_number, -len(row.column_names)))]
    return candidates


def guess_header_rows(tables: list[RawTable]) -> list[HeaderRow]:
    """Like `find_header_rows`, but take the first row with over half as many cells as any other."""
    candidates = []
    for table in tables:
        cell_counts = [sum(map(bool, cells)) for _, cells in table.leading_rows]
        for (line_number, cells), count in zip(table.leading_rows, cell_counts, strict=True):
            if 2 * count > max(cell_counts):
                candidates.append(HeaderRow(table, line_number, [*map(clean_column_name, cells)]))
                break

    def score_delimiter(header: HeaderRow) -> tuple[int, int]:
        width = len(header.column_names)
        row_count = sum(len(cells) == width for _, cells in header.table.leading_rows)
        return row_count if width > 1 else 0, width

    is_csv = candidates and candidates[0].table.worksheet is None
    return [max(candidates, key=score_delimiter)] if is_csv else candidates


def clean_column_name(cell: str) -> str:
    """Normalize to NFC, and replace each line break with a space."""
    return " ".join(filter(None, map(str.strip, unicodedata.normalize("NFC", cell).splitlines())))


def simplify_column_name(name: str) -> str:
    """Return the form in which `g:image_link`, `Image Link` and `imageLink` are equal."""
    return re.sub(r"^g:|[\W_]", "", name.casefold())


def select_worksheet(tables: list[RawTable], worksheet: str | None) -> list[RawTable]:
    """Return the tables named `worksheet`; or all of them, without `worksheet` or for CSV."""
    names = [table.worksheet for table in tables if table.worksheet]
    if not (worksheet and names):
        return tables
    if matches := [
        table
        for table in tables
        if normalize_field_name(table.worksheet or "") == normalize_field_name(worksheet)
    ]:
        return matches
    raise InvalidTableError(
        t"has no worksheet {worksheet!r}; give {OptionRef('worksheet')} one of {', '.join(names)}"
    )


def _suggest_path_column(tables: list[RawTable]) -> Message:
    """Return the remedy for a missing path column, naming the most likely column if any."""
    scores: Counter[str] = Counter()
    for table, header_line_number, names in guess_header_rows(tables):
        rows = [cells for number, cells in table.leading_rows if number > header_line_number]
        for index, name in enumerate(names):
            cells = (row[index].strip() for row in rows if index < len(row))
            image_name_count = sum(
                has_image_extension(cell.encode(errors="replace")) for cell in cells if "." in cell
            )
            has_hint = IMAGE_COLUMN_HINT.search(name) or _FILE_COLUMN_HINT.search(name)
            scores[name] = max(scores[name], 2 * image_name_count + bool(has_hint))
    option = OptionRef("path_column")
    best_name = next((name for name, score in scores.most_common() if name and score), None)
    if best_name is None:
        return Message(
            t"add one that names each row's image or directory, or name yours with {option}"
        )
    if "://" in best_name:
        return Message("add the header line `url` above the first URL")
    return Message(t"{best_name!r} looks like one, so give that as {option}")
