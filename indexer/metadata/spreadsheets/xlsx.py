"""Parses .xlsx workbooks.

calamine reads the values, the errors, the merged cells and the hyperlinks. It exposes neither
number formats nor formulas, and allocates a worksheet's whole range, so those three come from a
scan of the XML.
"""

import posixpath
from collections.abc import Mapping
from datetime import time
from functools import lru_cache
from io import BytesIO
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum
from xlrd.formatting import std_format_strings

from serupa.indexer.metadata.spreadsheets.cells import (
    fill_merged_cells,
    format_cell_value,
    format_time_serial,
    parse_link_formula,
)
from serupa.indexer.metadata.table import (
    RawTable,
    UnreadableCell,
    attach_link,
    check_worksheet_size,
)

type _CellPosition = tuple[int, int]
"""A zero-based row index and column index."""

_UNCACHED_FORMULA = UnreadableCell(
    "a formula without a value; open the workbook in a spreadsheet program, and save it"
)


class _CellProperties(NamedTuple):
    numbers: dict[_CellPosition, tuple[str, str]]
    """The number format and the stored text of each number that has a format."""
    formula_links: dict[_CellPosition, str | None]
    """Each formula, with the URL that it links to, if any."""


def parse_xlsx_tables(data: bytes, archive: ZipFile) -> list[RawTable]:
    def find_elements(part: str, path: str) -> list[ElementTree.Element]:
        if part not in archive.namelist():
            return []
        return ElementTree.fromstring(archive.read(part)).findall(path)

    formats_by_id = {**std_format_strings, 0: ""} | {
        int(element.attrib["numFmtId"]): element.attrib["formatCode"]
        for element in find_elements("xl/styles.xml", "{*}numFmts/{*}numFmt")
    }
    formats_by_style = {
        str(index): formats_by_id.get(int(style.get("numFmtId", 0)), "")
        for index, style in enumerate(find_elements("xl/styles.xml", "{*}cellXfs/{*}xf"))
    }
    relationships = find_elements("xl/_rels/workbook.xml.rels", "*")
    targets = {element.get("Id"): element.attrib["Target"] for element in relationships}
    parts_by_worksheet = {
        sheet.get("name"): posixpath.join("/xl", targets[value]).lstrip("/")
        for sheet in find_elements("xl/workbook.xml", "{*}sheets/{*}sheet")
        for attribute, value in sheet.items()
        if attribute.endswith("}id")
    }
    tables = []
    with CalamineWorkbook.from_filelike(BytesIO(data)) as workbook:
        for info in workbook.sheets_metadata:
            if info.visible == SheetVisibleEnum.Visible and info.typ == SheetTypeEnum.WorkSheet:
                # This checks the worksheet's size, so it must precede loading the cells.
                with archive.open(parts_by_worksheet[info.name]) as file:
                    properties = _scan_worksheet(file, info.name, formats_by_style)
                sheet = workbook.get_sheet_by_name(
                    info.name, load_merged_cells=True, load_hyperlinks=True
                )
                rows = enumerate(_format_rows(sheet, properties), start=1)
                tables.append(RawTable.from_worksheet(info.name, rows))
    return tables


def _format_rows(sheet: CalamineSheet, properties: _CellProperties) -> list[list[str]]:
    def format_value(position: _CellPosition, value: object) -> str:
        number_format, serial = properties.numbers.get(position, ("", ""))
        if isinstance(value, time) and serial and ":" not in serial:  # Also any negative date.
            return format_time_serial(float(serial), number_format)
        return format_cell_value(value, number_format)

    # An error, such as #N/A, becomes an empty string.
    values_by_row: Any = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    rows = [
        [
            value if isinstance(value, str) else format_value((row, column), value)
            for column, value in enumerate(values)
        ]
        for row, values in enumerate(values_by_row)
    ]
    for (row, column), target in properties.formula_links.items():
        rows += ([] for _ in range(row + 1 - len(rows)))
        values = values_by_row[row] if row < len(values_by_row) else []
        rows[row] += [""] * (column + 1 - len(rows[row]))
        if target:
            rows[row][column] = attach_link(rows[row][column], target)
        elif column >= len(values) or values[column] is None:
            rows[row][column] = _UNCACHED_FORMULA
    for link in sheet.hyperlinks:
        (top, left), (bottom, right) = link.range
        for cells in rows[top : bottom + 1]:
            cells[left : right + 1] = (attach_link(c, link.target) for c in cells[left : right + 1])
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        fill_merged_cells(rows[top : bottom + 1], column)
    return rows


def _scan_worksheet(
    file: IO[bytes], name: str, formats_by_style: Mapping[str, str]
) -> _CellProperties:
    properties, row, last_row, last_column = _CellProperties({}, {}), -1, -1, -1
    for _, element in ElementTree.iterparse(file):
        if not element.tag.endswith("}row"):
            continue
        # A row or a cell without an address follows the one before it.
        row, column, namespace = int(element.get("r", row + 2)) - 1, -1, element.tag[:-3]
        formula_tag, value_tag = f"{namespace}f", f"{namespace}v"
        for cell in element:
            address = cell.get("r")
            column = _parse_column_index(address.rstrip("0123456789")) if address else column + 1
            if not len(cell):
                continue
            last_row, last_column = max(row, last_row), max(column, last_column)
            if cell[0].tag == formula_tag:
                link = parse_link_formula(cell[0].text or "")
                if link or cell.get("t") != "str":  # A string result may be stored as no value.
                    properties.formula_links[row, column] = link
            if number_format := formats_by_style.get(cell.get("s", "0")):
                properties.numbers[row, column] = number_format, cell.findtext(value_tag, "")
        element.clear()
    check_worksheet_size(name, last_row + 1, last_column + 1)
    return properties


@lru_cache(1024)
def _parse_column_index(letters: str) -> int:
    """Return the zero-based index of a column name such as `A` or `XFD`."""
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1
