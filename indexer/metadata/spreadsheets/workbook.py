"""Detects a workbook's format from its content, and calls that format's parser."""

from io import BytesIO
from zipfile import ZipFile

from serupa.errors import format_error_cause
from serupa.indexer.metadata.table import InvalidTableError, RawTable, WorkbookTooLargeError

_ZIP_SIGNATURE, _COMPOUND_FILE_SIGNATURE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MAX_PART_MB = 2000


def is_workbook(data: bytes) -> bool:
    return data.startswith((_ZIP_SIGNATURE, _COMPOUND_FILE_SIGNATURE))


def parse_workbook_tables(data: bytes) -> list[RawTable]:
    """Return one table for each visible worksheet."""
    # Imported lazily, since most runs have no workbook.
    from serupa.indexer.metadata.spreadsheets import opendocument, xls, xlsx

    try:
        if data.startswith(_COMPOUND_FILE_SIGNATURE):
            return xls.parse_xls_tables(data)
        with ZipFile(BytesIO(data)) as archive:
            if any(part.file_size > _MAX_PART_MB * 1_000_000 for part in archive.infolist()):
                raise WorkbookTooLargeError(
                    f"decompresses to over {_MAX_PART_MB} MB; save it as CSV"
                )
            if "content.xml" in archive.namelist():
                return opendocument.parse_ods_tables(archive)
            if "xl/workbook.xml" in archive.namelist():
                return xlsx.parse_xlsx_tables(data, archive)
    except WorkbookTooLargeError:
        raise
    except Exception as error:  # The parsers' exceptions share no base class.
        raise InvalidTableError(
            f"is not CSV text, and can't be read as a workbook ({format_error_cause(error)}); "
            "save it again as .xlsx, .ods or CSV, without a password"
        ) from None
    raise InvalidTableError("is a ZIP archive, but not an .xlsx or .ods workbook; unpack it")
