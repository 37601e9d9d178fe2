"""The column names and the cell escaping of an export, for writing one and for reading one back."""

import re
import unicodedata
from decimal import Decimal

from serupa.indexer.metadata.fields import MetadataValue, join_value_strings, normalize_field_name
from serupa.indexer.metadata.value_parser import DATE_FORMATS, ValueFormat, parse_value

RECORD_COLUMNS = ("id", "key", "path", "label", "width", "height", "uploaded", "source")
FIELD_PREFIX = "metadata."
"""Precedes the name of a field that would otherwise be taken for something else."""

_RESERVED_COLUMN = re.compile(
    rf"{'|'.join(RECORD_COLUMNS)}|query|rank|(plain_)?distance|(vector|neighbour|distance)(s|_\d+)?"
)
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff1d\uff0b\uff0d\uff20]")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,12})?")
_SIGNED_NUMBER = re.compile(r"-\d[\d.,]*")


def get_column_name(field_name: str) -> str:
    name = normalize_field_name(field_name)
    is_reserved = _RESERVED_COLUMN.fullmatch(name) or name.startswith(FIELD_PREFIX)
    return FIELD_PREFIX + field_name if is_reserved else field_name


def get_field_name(column_name: str) -> str | None:
    """Reverse `get_column_name`. Return None for a column that holds no field."""
    name = normalize_field_name(column_name := unescape_formula(column_name))
    if _RESERVED_COLUMN.fullmatch(name):
        return None
    return column_name[len(FIELD_PREFIX) :] if name.startswith(FIELD_PREFIX) else column_name


def escape_formula(value: MetadataValue) -> str:
    """Prevent CSV formula injection: a spreadsheet reads what follows an apostrophe as text."""
    text = join_value_strings(value)
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell


def is_exported_text(value: MetadataValue | None, cell: str | None) -> bool:
    """Return whether `cell` is `value` as exported, or as a spreadsheet saves that again."""
    text, cell = join_value_strings(value or ""), cell or ""
    if cell == text:
        return True
    variants = (
        unicodedata.normalize("NFC", variant.strip()) for variant in (text, escape_formula(text))
    )
    if cell.splitlines() in map(str.splitlines, variants) or (
        cell in ("TRUE", "FALSE") and cell == text.upper()
    ):
        return True
    old, new = parse_value(text), parse_value(cell)
    if _PLAIN_NUMBER.fullmatch(text):  # It loses its outer zeros, or gets the locale's separators.
        is_localized = (
            "," in cell and not new.unit and float(text) in (new.primary_value, new.alternate_value)
        )
        return is_localized or cell == f"{Decimal(text).normalize():f}"
    # An ISO date gets the locale's format.
    return (
        old.value_format is ValueFormat.DATE
        and new.value_format in DATE_FORMATS
        and (old.duration_seconds, old.utc_offset_seconds)
        == (new.duration_seconds, new.utc_offset_seconds)
        and old.primary_value in (new.primary_value, new.alternate_value)
    )
