"""Reads a metadata file: detects its format, and calls that format's parser."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from serupa.errors import SerupaError
from serupa.indexer.metadata.csv_reader import decode_text, parse_csv_tables
from serupa.indexer.metadata.export_format import RECORD_COLUMNS, get_field_name
from serupa.indexer.metadata.fields import join_value_strings
from serupa.indexer.metadata.header import ColumnMapping, find_header
from serupa.indexer.metadata.rows import MetadataTable, parse_table
from serupa.indexer.metadata.spreadsheets import workbook
from serupa.indexer.metadata.table import InvalidTableError, RawTable, check_worksheet_size
from serupa.messages import Message, OptionRef

_MAX_SAMPLE_LENGTH = 200
_PARQUET_SIGNATURE = b"PAR1"
_SIGNATURE_BYTES = 1024
_XML_START = re.compile(rb"<(\?xml|!--|!DOCTYPE (?!html)|(rss|feed|rdf:RDF)\b)", re.IGNORECASE)
_HTML_START = re.compile(rb"<(!DOCTYPE html|html)\b", re.IGNORECASE)


class ParsedFile(NamedTuple):
    """The candidate tables of a file."""

    tables: list[RawTable]
    guessed_encoding: str | None = None
    replaces_stored_encoding: bool = False

    def annotate_table(self, table: MetadataTable, mapping: ColumnMapping) -> MetadataTable:
        """Return `table` with the mapping to store, and with any warning about the encoding."""
        if self.replaces_stored_encoding:
            mapping = mapping._replace(encoding=None)
        warning = _make_encoding_warning(table, self.guessed_encoding)
        return table._replace(column_mapping=mapping, encoding_warning=warning)


def read_metadata_file(
    path: Path,
    encoding: str | None = None,
    column_mapping: ColumnMapping = ColumnMapping(),  # noqa: B008
) -> MetadataTable:
    """Parse a file whose rows name the files of a directory or a bucket."""
    with translate_table_errors(path.name), path.open("rb") as file:
        parsed = parse_file(path.name, file, encoding, column_mapping.encoding)
        # An export has its own columns, whichever ones the source's metadata file has.
        is_export = any(map(_is_export, parsed.tables))
        mapping = ColumnMapping() if is_export else column_mapping
        table = parse_table(path.name, find_header(parsed.tables, mapping, "path"))
    return parsed.annotate_table(table, column_mapping)._replace(is_export=is_export)


@contextmanager
def translate_table_errors(file_name: str) -> Iterator[None]:
    """Prefix the block's ValueError with `file_name`. Also lift csv's process-wide cell limit."""
    previous_field_size_limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    except ValueError as error:
        raise SerupaError(t"{file_name} {error}.") from None
    finally:
        csv.field_size_limit(previous_field_size_limit)


def peek_signature(file: BufferedReader) -> bytes:
    """Return the first bytes after any byte-order mark and white space, without UTF-16's NULs."""
    return file.peek(_SIGNATURE_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")


def parse_file(
    file_name: str, file: BufferedReader, encoding: str | None, stored_encoding: str | None
) -> ParsedFile:
    """Parse CSV, a workbook, Parquet or an XML feed. The format is detected from the content."""
    signature = peek_signature(file)
    if _HTML_START.match(signature):
        raise InvalidTableError("is a web page, not a table, a feed or a IIIF manifest")
    if _XML_START.match(signature):
        from serupa.indexer.metadata.feeds.merchant_xml import parse_merchant_table

        # Scripts often print a blank line before the XML declaration, where it is an error.
        file.read(len(file.peek()) - len(file.peek().lstrip()))
        return ParsedFile([parse_merchant_table(file)])
    data = file.read()
    if workbook.is_workbook(data):
        return ParsedFile(workbook.parse_workbook_tables(data))
    if data.startswith(_PARQUET_SIGNATURE) and data.endswith(_PARQUET_SIGNATURE):
        return ParsedFile([_parse_parquet_table(data)])
    decoded = decode_text(file_name, data, encoding, stored_encoding)
    tables = parse_csv_tables(decoded.text)
    return ParsedFile(tables, decoded.guessed_encoding, decoded.replaces_stored_encoding)


def _is_export(table: RawTable) -> bool:
    """Return whether a header has nearly all `RECORD_COLUMNS`, or the most distinctive ones."""
    rows = [[cell.strip().lower() for cell in cells] for _, cells in table.leading_rows]
    for header, first_row in pairwise([*rows, []]):
        if {"id", "path"} <= (columns := set(header) & set(RECORD_COLUMNS)):
            is_uploaded = dict(zip(header, first_row, strict=False)).get("uploaded")
            has_flags = "source" in columns and is_uploaded in ("true", "false")
            return has_flags or len(columns) >= len(RECORD_COLUMNS) - 1
    return False


def _parse_parquet_table(data: bytes) -> RawTable:
    """Return the cells as an export to CSV has them, without the columns of vectors."""
    import pyarrow as pa  # Slow to load, and seldom needed.
    from pyarrow import parquet

    file = parquet.ParquetFile(pa.BufferReader(data))
    names = [
        name for name in file.schema_arrow.names if name in RECORD_COLUMNS or get_field_name(name)
    ]
    check_worksheet_size("its table", file.metadata.num_rows, len(names))

    def format_cell(cell: object) -> str:
        return (
            ""
            if cell is None
            else "; ".join(map(str, cell))
            if isinstance(cell, list)
            else str(cell)
        )

    rows = (list(map(format_cell, row.values())) for row in file.read(names).to_pylist())
    return RawTable.from_worksheet("", enumerate(chain([names], rows), start=1))


def _make_encoding_warning(table: MetadataTable, encoding: str | None) -> Message | None:
    """Quote the first non-ASCII value, so that the user can verify the guessed `encoding`."""
    for row in table.rows if encoding else ():
        field_values = map(join_value_strings, row.metadata.values())
        for value in (row.label or "", *field_values, row.path, *row.metadata):
            if not value.isascii():
                return Message(
                    t"{table.name} was decoded as {encoding}, so line {row.line} has "
                    t"{value[:_MAX_SAMPLE_LENGTH]!r}; if that is wrong, give its "
                    t"{OptionRef('encoding')}."
                )
    return None
