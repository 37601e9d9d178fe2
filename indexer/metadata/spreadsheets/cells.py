"""Formats a workbook cell as it is displayed, but without rounding, and with ISO 8601 dates."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from serupa.indexer.metadata.fields import NumericString
from serupa.indexer.metadata.table import UnreadableCell

_FORMAT_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[[^]]*]|[_*].|(.)', re.DOTALL)
_LINK_FORMULA = re.compile(r'(?:HYPERLINK|IMAGE)\(\s*"((?:[^"]|"")*+)"\s*[,;)]', re.IGNORECASE)


class _NumberFormat(NamedTuple):
    literal_segments: tuple[str, ...] = ()
    """For a digit mask such as `0000` or `"INV-"000`: the literals around its placeholders."""
    decimals: int = 0
    is_percent: bool = False
    min_digits: int = 1


@lru_cache(1024)
def _parse_number_format(number_format: str) -> _NumberFormat:
    literals, symbols = [""], ""
    for quoted, escaped, symbol in _FORMAT_TOKEN.findall(number_format):
        if symbol == ";":
            break
        symbols += symbol
        if symbol == "0":
            literals.append("")
        else:
            literals[-1] += quoted + escaped + symbol
    if symbols.count("0") > 1 and not re.search(r"[#?.,%E@]", symbols):
        return _NumberFormat(literal_segments=tuple(literals))
    decimals = re.search(r"\.(0+)(?!0*E)", symbols)
    min_digits = re.split("[.E]", symbols)[0].count("0")
    return _NumberFormat((), len(decimals[1]) if decimals else 0, "%" in symbols, min_digits)


def format_cell_number(
    number: float, decimals: int = 0, is_percent: bool = False, min_digits: int = 1
) -> str:
    # Spreadsheet programs display 15 significant digits, which hides floating-point error.
    text = f"{number * 100 if is_percent else number:.15g}"
    integer_part, _, fraction = (f"{Decimal(text):f}" if "e" in text else text).partition(".")
    fraction = fraction.ljust(decimals, "0")
    text = integer_part.zfill(min_digits + 1 if number < 0 else min_digits)
    if fraction:
        text = f"{text}.{fraction}"
    return NumericString(f"{text}%" if is_percent else text)


def format_cell_value(value: object, number_format: str = "") -> str:
    match value:
        case bool():
            return str(value).upper()
        case int() | float():
            literals, decimals, is_percent, min_digits = _parse_number_format(number_format)
            if literals and value >= 0 and value == int(value):
                return _apply_digit_mask(format_cell_number(value), literals)
            return format_cell_number(value, decimals, is_percent, min_digits)
        case datetime() if value.time() != time():
            return value.isoformat(" ", "seconds")
        case date():
            return value.isoformat()[:10]
        case time():
            return value.isoformat("seconds")
        case timedelta():
            minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
            sign = "-" if value < timedelta() else ""
            return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return value if isinstance(value, str) else ""


def format_time_serial(serial: float, number_format: str) -> str:
    """Format a number of days that has a date or time format, but denotes no day of a calendar."""
    has_date = re.search("[yd]", _FORMAT_TOKEN.sub(r"\3", number_format), re.IGNORECASE)
    if has_date and serial < 0:
        return UnreadableCell("a date outside Excel's range; enter it as text, or save as .ods")
    if has_date and serial == 0:  # As from a formula that refers to an empty cell.
        return ""
    duration = timedelta(seconds=round(serial * 86_400))
    is_duration = serial < 0 or is_elapsed_time_format(number_format)
    return format_cell_value(duration if is_duration else (datetime.min + duration).time())


def is_elapsed_time_format(number_format: str) -> bool:
    return re.search(r"\[(h+|m+|s+)]", number_format, re.IGNORECASE) is not None


def parse_link_formula(formula: str) -> str | None:
    """Return the literal URL in a formula such as `HYPERLINK("https://…", "View")`."""
    match = _LINK_FORMULA.search(formula)
    return match[1].replace('""', '"') if match else None


def _apply_digit_mask(digits: str, literals: tuple[str, ...]) -> str:
    placeholder_count = len(literals) - 1
    digits = digits.zfill(placeholder_count)
    # The first placeholder takes any excess digits.
    first_width = len(digits) - placeholder_count + 1
    pairs = zip([digits[:first_width], *digits[first_width:]], literals[1:], strict=True)
    return literals[0] + "".join(digit + literal for digit, literal in pairs)


def fill_merged_cells(rows: list[list[str]], column: int) -> None:
    """Copy the first row's cell to the other `rows` that a merged cell spans."""
    for cells in rows[1:] if rows and column < len(rows[0]) else ():
        cells += [""] * (column + 1 - len(cells))
        cells[column] = rows[0][column]
