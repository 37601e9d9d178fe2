"""Parses OpenDocument workbooks, from both the value and the displayed text of each cell."""

import re
from contextlib import suppress
from datetime import datetime
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from serupa.indexer.metadata.spreadsheets.cells import (
    format_cell_number,
    format_cell_value,
    parse_link_formula,
)
from serupa.indexer.metadata.table import NumberedRow, RawTable, attach_link, check_worksheet_size
from serupa.indexer.metadata.value_parser import parse_value

_OFFICE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "table", "text")
)
_ERROR_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_LINK_TARGET = "{http://www.w3.org/1999/xlink}href"
_ERROR_TEXT = re.compile(r"#N/A|#\S+[!?]")
_EXPONENT = re.compile(r"\dE[-+]?\d")
_ZERO_DATE = "1899-12-30"
_IDENTIFIER = re.compile(r"TRUE|FALSE|0\d.*|.*\d[-/].*\d|[^\W\d_]+[-/]?\d+")
"""The displayed text of an integer that isn't a quantity: 0042, 19-042, INV042 or a boolean."""


def parse_ods_tables(archive: ZipFile) -> list[RawTable]:
    tables, hidden_styles, worksheet = [], set[str](), _WorksheetBuilder()
    with archive.open("content.xml") as file:
        for _, element in iterparse(file):
            if element.tag == f"{_TABLE}table-row":
                worksheet.add_row(element)
                element.clear()
            elif element.tag == f"{_TABLE}table":
                if element.get(f"{_TABLE}style-name") not in hidden_styles:
                    name = element.get(f"{_TABLE}name", "")
                    tables.append(RawTable.from_worksheet(name, worksheet.numbered_rows))
                worksheet = _WorksheetBuilder()
            elif (
                element.tag.endswith("}style")
                and element.find(f"*[@{_TABLE}display='false']") is not None
            ):
                hidden_styles.update(
                    value for name, value in element.items() if name.endswith("}name")
                )
    return tables


class _WorksheetBuilder:
    def __init__(self) -> None:
        self.numbered_rows: list[NumberedRow] = []
        self._row_count = 0
        self._row_spans: dict[int, tuple[str, int]] = {}
        """For each column index, a merged cell's text and the number of its last row."""

    def add_row(self, row: Element) -> None:
        cells: list[str] = []
        column, repeat_count = 0, int(row.get(f"{_TABLE}number-rows-repeated", 1))
        for cell in row:
            width = int(cell.get(f"{_TABLE}number-columns-repeated", 1))
            if text := attach_link(_format_cell(cell), _find_link(cell)):
                check_worksheet_size("a worksheet", self._row_count + repeat_count, column + width)
                cells += [""] * (column - len(cells)) + [text] * width
                if span := cell.get(f"{_TABLE}number-rows-spanned"):
                    self._row_spans[column] = text, self._row_count + int(span)
            column += width
        if cells:
            for column, (text, last_row_number) in self._row_spans.items():
                if self._row_count < last_row_number:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            self.numbered_rows += (
                (self._row_count + offset, cells) for offset in range(1, repeat_count + 1)
            )
        self._row_count += repeat_count


def _find_link(cell: Element) -> str | None:
    links = (link.get(_LINK_TARGET) for link in cell.iter(f"{_TEXT}a"))
    formula = cell.get(f"{_TABLE}formula")
    return next(links, formula and parse_link_formula(formula))


def _format_cell(cell: Element) -> str:
    displayed_text = "\n".join([_extract_text(child) for child in cell if child.tag == f"{_TEXT}p"])
    is_formula = f"{_TABLE}formula" in cell.attrib
    if cell.get(_ERROR_TYPE) == "error" or (is_formula and _ERROR_TEXT.fullmatch(displayed_text)):
        return ""
    match cell.get(f"{_OFFICE}value-type"):
        case "float" | "currency" | "percentage" as value_type:
            number = float(cell.attrib[f"{_OFFICE}value"])
            return _format_number(number, value_type, displayed_text)
        case "date" if cell.get(f"{_OFFICE}date-value") == _ZERO_DATE:
            return ""
        case "date":
            with suppress(ValueError):  # Such as a date before the year 1.
                return format_cell_value(
                    datetime.fromisoformat(cell.attrib[f"{_OFFICE}date-value"])
                )
        case "boolean":
            return cell.attrib[f"{_OFFICE}boolean-value"].upper()
    return displayed_text


def _format_number(number: float, value_type: str, displayed_text: str) -> str:
    if value_type == "float" and number.is_integer() and _is_identifier(displayed_text, number):
        return displayed_text
    is_percent = value_type == "percentage"
    unpadded_text = format_cell_number(number, is_percent=is_percent)
    decimals = len(unpadded_text.rstrip("%").partition(".")[2])
    # The displayed text only adds trailing zeros; it never rounds the value.
    if not _EXPONENT.search(displayed_text):
        decimals += _count_digits(displayed_text) - _count_digits(unpadded_text)
    return format_cell_number(number, decimals, is_percent)


def _count_digits(text: str) -> int:
    return len(re.sub(r"\D", "", text))


def _is_identifier(text: str, number: float) -> bool:
    """Return whether `text`, as displayed for the integer `number`, is not a quantity."""
    has_literal_dots = re.fullmatch(r"[\d.]+", text) and number not in parse_value(text)[2:4]
    has_all_digits = text.replace(".", "") == format_cell_number(number)
    return bool(_IDENTIFIER.fullmatch(text) or (has_literal_dots and has_all_digits))


def _extract_text(element: Element) -> str:
    """Return the text of `element` and its descendants, with whitespace elements expanded."""
    if not len(element) and element.text:
        return element.text
    whitespace_by_tag = {f"{_TEXT}s": " ", f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
    if whitespace := whitespace_by_tag.get(element.tag):
        return whitespace * min(int(element.get(f"{_TEXT}c", 1)), 1000)
    return (element.text or "") + "".join(
        _extract_text(child) + (child.tail or "") for child in element
    )
