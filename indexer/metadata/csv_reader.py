"""Decodes a CSV file, and splits the text into rows."""

import csv
import io
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from serupa.errors import InvalidValueError, SerupaError
from serupa.indexer.metadata.table import (
    MAX_HEADER_SEARCH_ROWS,
    InvalidTableError,
    NumberedRow,
    RawTable,
)
from serupa.indexer.sources.paths import has_image_extension
from serupa.indexer.sources.urls import is_http_url
from serupa.messages import OptionRef

_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# The code pages that spreadsheet programs write.
_WINDOWS_ENCODINGS = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
)
_MIN_CONFIDENCE = 0.1
"""A table is mostly ASCII, so chardet's confidence is low even where it is right."""
_DELIMITERS = ",;\t|"
_LITERAL_QUOTE_DELIMITERS = "\t|"
"""Many programs write these formats without quoting, so a quotation mark may be plain text."""
_QUOTED_CELL = re.compile(r' *"((?:[^"]|"")*+)"')


class DecodedText(NamedTuple):
    text: str
    guessed_encoding: str | None
    """The detected encoding, unless it is a Unicode encoding, whose detection is reliable."""
    replaces_stored_encoding: bool
    """Whether the text is Unicode beyond ASCII, so that a bad byte in a later file is an error."""


def decode_text(
    file_name: str, data: bytes, encoding: str | None, stored_encoding: str | None
) -> DecodedText:
    """Decode strictly with `encoding`. Without it, `stored_encoding` yields only to Unicode."""
    detected_encoding = None if encoding else _detect_encoding(data)
    is_unicode = detected_encoding in _UNICODE_ENCODINGS
    guessed_encoding = None if is_unicode or stored_encoding else detected_encoding
    encoding = encoding or (None if is_unicode else stored_encoding) or detected_encoding
    codec_name = encoding or "utf-8"
    try:
        text = data.decode(codec_name).removeprefix("\ufeff")
        return DecodedText(text, guessed_encoding, is_unicode and encoding != "ascii")
    except LookupError:
        raise InvalidValueError("encoding", f"There is no text encoding {codec_name!r}.") from None
    except UnicodeDecodeError as error:
        preceding_text = error.object[: error.start].decode(codec_name, "replace")
        line_number = len(f"{preceding_text}.".splitlines())
        uncertainty = "" if encoding else ", and the file's encoding can't be detected reliably"
        raise SerupaError(
            t"Line {line_number} of {file_name} has a byte that isn't {codec_name} "
            t"(0x{error.object[error.start]:02x}){uncertainty}; save it as CSV (UTF-8), or set "
            t"{OptionRef('encoding')}, such as to cp1252 (Western European), cp1250 (Central "
            t"European), cp1251 (Cyrillic) or cp1254 (Turkish)."
        ) from None


def _detect_encoding(data: bytes) -> str | None:
    """Return None unless chardet is confident. Raise InvalidTableError if `data` isn't text."""
    import chardet  # Slow to load, and most runs have no metadata file.

    detection = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=_UNICODE_ENCODINGS + _WINDOWS_ENCODINGS,
        compat_names=False,
    )
    if detection["encoding"] is None:
        raise InvalidTableError(f"is not CSV text, but {detection['mime_type']}")
    return detection["encoding"] if detection["confidence"] >= _MIN_CONFIDENCE else None


def parse_csv_tables(text: str) -> list[RawTable]:
    """Return one candidate table for each supported delimiter."""
    if "\0" in text:
        raise InvalidTableError("is not CSV text; save it as CSV (UTF-8)")
    lines = io.StringIO(text, newline="").readlines()
    return [
        RawTable(
            [
                (index + 1, _parse_header(lines, index, delimiter)[0])
                for index in range(min(len(lines), MAX_HEADER_SEARCH_ROWS))
            ],
            cache(partial(_list_rows_after, lines, delimiter)),
        )
        for delimiter in _DELIMITERS
    ]


def _parse_header(lines: list[str], index: int, delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the row that starts at `lines[index]`, and its number of lines.

    Any line may start the header, since a title above it may have an unbalanced quotation mark.
    """
    window = lines[index : index + MAX_HEADER_SEARCH_ROWS]
    reader = csv.reader(window, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return _split_literally(lines[index], delimiter), 1


def _split_literally(line: str, delimiter: str) -> list[str]:
    """Split at every delimiter, and unquote only the cells that are correctly quoted."""
    return [
        match[1].replace('""', '"') if (match := _QUOTED_CELL.fullmatch(cell)) else cell
        for cell in line.rstrip("\r\n").split(delimiter)
    ]


def _list_rows_after(
    lines: list[str], delimiter: str, header_line_number: int
) -> list[NumberedRow]:
    header, line_count = _parse_header(lines, header_line_number - 1, delimiter)
    index = header_line_number - 1 + line_count
    rows: list[NumberedRow] = []
    while index < len(lines):
        for cells, line_count in _iter_quoted_rows(lines, index, delimiter, len(header)):
            rows.append((index + 1, cells))
            index += line_count
        if index < len(lines):
            if delimiter not in _LITERAL_QUOTE_DELIMITERS:
                raise InvalidTableError(
                    f"has an unbalanced quotation mark on line {index + 1}; close or double it"
                )
            rows.append((index + 1, _split_literally(lines[index], delimiter)))
            index += 1
    return rows


def _iter_quoted_rows(
    lines: list[str], start: int, delimiter: str, width: int
) -> Iterator[tuple[list[str], int]]:
    """Yield each row with its number of lines, up to the first one with a stray quotation mark."""
    remaining_lines = map(lines.__getitem__, range(start, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    allows_literal_quotes = delimiter in _LITERAL_QUOTE_DELIMITERS
    index = start
    try:
        for cells in reader:
            end = start + reader.line_num
            is_suspect = end > index + 1 or (allows_literal_quotes and len(cells) < width)
            if is_suspect and _has_swallowed_cells(lines[index:end], cells, delimiter, width):
                return
            yield cells, end - index
            index = end
    except csv.Error:
        return


def _has_swallowed_cells(lines: list[str], cells: list[str], delimiter: str, width: int) -> bool:
    """Return whether two stray quotation marks, not a quoted cell, made `cells` of `lines`.

    A program that quotes tabs also writes whole rows. Otherwise the evidence is that the first and
    the last line are whole rows by themselves, or that several lines name images. A quoted comma is
    much more common than a quoted tab, so CSV needs both.
    """
    if len(cells) <= width and not any(delimiter in cell for cell in cells):
        return False
    rows = [_split_literally(line, delimiter) for line in lines if line.strip()]
    are_whole = len(rows[0]) == len(rows[-1]) == width
    name_images = sum(any(map(_is_image_reference, row)) for row in rows) > 1
    if delimiter not in _LITERAL_QUOTE_DELIMITERS:
        return are_whole and name_images
    return len(cells) != width or ((are_whole or name_images) and max(map(len, rows)) <= width)


def _is_image_reference(cell: str) -> bool:
    has_extension = "." in cell and has_image_extension(cell.strip().encode())
    return '"' not in cell and (has_extension or is_http_url(cell))
