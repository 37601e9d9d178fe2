"""Parses Excel 97 workbooks, with xlrd."""

from contextlib import suppress
from io import StringIO
from typing import Any

import xlrd

from serupa.indexer.metadata.spreadsheets.cells import (
    fill_merged_cells,
    format_cell_value,
    format_time_serial,
    is_elapsed_time_format,
)
from serupa.indexer.metadata.table import RawTable, attach_link


def parse_xls_tables(data: bytes) -> list[RawTable]:
    book = xlrd.open_workbook(
        file_contents=data, formatting_info=True, ragged_rows=True, logfile=StringIO()
    )
    return [_parse_worksheet(book, sheet) for sheet in book.sheets() if not sheet.visibility]


def _parse_worksheet(book: Any, sheet: Any) -> RawTable:
    rows = [[_format_cell(book, cell) for cell in cells] for cells in sheet.get_rows()]
    for (row, column), link in sheet.hyperlink_map.items():
        if link.type == "url" and row < len(rows) and column < len(rows[row]):
            rows[row][column] = attach_link(rows[row][column], link.url_or_path)
    for top, end_row, column, _ in sheet.merged_cells:
        fill_merged_cells(rows[top:end_row], column)
    return RawTable.from_worksheet(sheet.name, enumerate(rows, start=1))


def _format_cell(book: Any, cell: Any) -> str:
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return format_cell_value(bool(cell.value))
    if cell.ctype not in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
        return cell.value if cell.ctype == xlrd.XL_CELL_TEXT else ""
    number_format = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or ""
    is_date = cell.ctype == xlrd.XL_CELL_DATE
    if is_elapsed_time_format(number_format) or (is_date and cell.value < 1):
        return format_time_serial(cell.value, number_format)
    if is_date:
        with suppress(OverflowError):  # Such as a long number in a column of dates.
            return format_cell_value(xlrd.xldate_as_datetime(cell.value, book.datemode))
    return format_cell_value(cell.value, number_format)
