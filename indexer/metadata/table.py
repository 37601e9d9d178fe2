"""A metadata file as rows of text, independent of its file format."""

from collections.abc import Callable, Iterable
from itertools import chain
from string.templatelib import Template
from typing import NamedTuple, Self
from unicodedata import normalize

from serupa.indexer.metadata.fields import NumericString, normalize_field_name, resembles_thousands
from serupa.messages import Message

MAX_HEADER_SEARCH_ROWS = 50
_MAX_CELL_COUNT = 30_000_000

NumberedRow = tuple[int, list[str]]
"""A row's 1-based line number, and its cells. Rows with one number are images of one object."""
Record = list[tuple[str, str]]
"""The column names and the values of one row. A repeated name makes a list."""


class RawTable(NamedTuple):
    """One candidate table in a file: a worksheet, or CSV text split at one delimiter."""

    leading_rows: list[NumberedRow]
    """The first rows, which are searched for the header."""
    list_rows_after: Callable[[int], list[NumberedRow]]
    """Returns the rows below the header that starts at the given line number."""
    worksheet: str | None = None
    """None for CSV."""
    row_noun: str = "line"
    """What a row's number counts, for messages."""

    @staticmethod
    def from_worksheet(name: str, rows: Iterable[NumberedRow]) -> RawTable:
        non_empty_rows = [(line_number, cells) for line_number, cells in rows if any(cells)]

        def list_rows_after(line_number: int) -> list[NumberedRow]:
            return [row for row in non_empty_rows if row[0] > line_number]

        return RawTable(non_empty_rows[:MAX_HEADER_SEARCH_ROWS], list_rows_after, name)

    @staticmethod
    def from_records(
        records: Iterable[tuple[int, Record]], row_noun: str, *first_names: str
    ) -> RawTable:
        """Return a table with the columns `first_names`, and one for each other name."""
        names, rows = list(first_names), []
        indices = {normalize_field_name(name): index for index, name in enumerate(names)}
        for number, record in records:
            cells, repeated_values = [""] * len(names), dict[int, list[str]]()
            for name, value in record:
                index = indices.setdefault(normalize_field_name(name), len(names))
                if index == len(names):
                    names.append(name)
                    cells.append(value)
                elif cells[index]:
                    repeated_values.setdefault(index, [cells[index]]).append(value)
                else:
                    cells[index] = value
            for index, values in repeated_values.items():
                cells[index] = combine_cells(values)
            rows.append((number, cells))
            check_worksheet_size("its records", len(rows), len(names))
        return RawTable([(0, names)], lambda _: rows, "", row_noun)


class ListCell(str):
    """A cell with several values. Its text has one on each line."""

    items: list[str]

    def __new__(cls, items: list[str]) -> Self:
        items = [normalize("NFC", item) for item in items]
        cell = super().__new__(cls, "\n".join(items))
        cell.items = items
        return cell


def list_cell_values(cell: str) -> list[str]:
    return cell.items if isinstance(cell, ListCell) else [cell]


def combine_cells(cells: Iterable[str]) -> str:
    """Return one cell with the distinct non-empty values of `cells`."""
    values = list(dict.fromkeys(filter(None, chain.from_iterable(map(list_cell_values, cells)))))
    return ListCell(values) if len(values) > 1 else values[0] if values else ""


class LinkCell(str):
    """The displayed text of a cell that has a hyperlink."""

    target: str


def attach_link(cell: str, target: str | None) -> str:
    """Return `cell` as a `LinkCell`, unless that would make its number ambiguous."""
    if not target or (isinstance(cell, NumericString) and resembles_thousands(cell)):
        return cell
    link_cell = LinkCell(normalize("NFC", cell.strip() or target))
    link_cell.target = target.strip()
    return link_cell


class UnreadableCell(str):
    """The reason why a cell has no value. It is an error only if the cell's column has a name."""

    __slots__ = ()


class InvalidTableError(ValueError):
    """A defect of a metadata file. The handler prefixes `predicate` with the file name or line."""

    def __init__(self, predicate: str | Template) -> None:
        super().__init__(Message(predicate))


class WorkbookTooLargeError(InvalidTableError):
    """A workbook exceeds the limit on its uncompressed size or on its number of cells."""


def check_worksheet_size(worksheet: str, row_count: int, column_count: int) -> None:
    if row_count * column_count > _MAX_CELL_COUNT:
        raise WorkbookTooLargeError(
            f"spans {row_count:,} rows and {column_count:,} columns in {worksheet!r}, which "
            f"exceeds the limit of {_MAX_CELL_COUNT:,} cells; clear any cell far outside the table"
        )
