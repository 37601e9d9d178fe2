"""Parses numbers and dates in common locale formats. An ambiguous text gets both of its values.

A date is represented as a fractional year, so that a field may mix `1950` with `1950-03-02`.
"""

import re
from datetime import date, datetime, timedelta
from enum import StrEnum
from typing import NamedTuple


class ValueFormat(StrEnum):
    """The notation of one value, which is evidence for the notation of its field."""

    TEXT = "text"
    NUMBER = "number"
    DECIMAL_POINT = "point"
    DECIMAL_COMMA = "comma"
    AMBIGUOUS_DECIMAL_MARK = "point or comma"
    DATE = "date"
    DAY_FIRST = "day first"
    MONTH_FIRST = "month first"
    AMBIGUOUS_DATE_ORDER = "day or month first"
    TWO_DIGIT_YEAR = "no century"


NUMBER_FORMATS = frozenset(
    {
        ValueFormat.NUMBER,
        ValueFormat.DECIMAL_POINT,
        ValueFormat.DECIMAL_COMMA,
        ValueFormat.AMBIGUOUS_DECIMAL_MARK,
    }
)
DATE_FORMATS = frozenset(ValueFormat) - NUMBER_FORMATS - {ValueFormat.TEXT}


class ParsedValue(NamedTuple):
    value_format: ValueFormat
    unit: str = ""
    primary_value: float | None = None
    """The value assuming a decimal point, or day-first order."""
    alternate_value: float | None = None
    """The value assuming a decimal comma, or month-first order."""
    duration_seconds: int = 0
    """The length of the interval that a date denotes: a month, a day, a minute or a second."""
    utc_offset_seconds: int | None = None
    """The offset of a time that has a zone. The two values are in that zone's local time."""


_MAX_TEXT_LENGTH = 60
_MAX_EXACT_DIGITS = 15
_SECONDS_PER_DAY = 86_400
_SECONDS_PER_MONTH = 31 * _SECONDS_PER_DAY
"""Every month counts as 31 days, which preserves order and simplifies the arithmetic."""
SECONDS_PER_YEAR = 12 * _SECONDS_PER_MONTH

_CURRENCY = (
    r"[a-z]{0,2}\$|[£¥฿\u20a0-\u20c1]|rp\.?|rm|kr\.?|zł|kč"
    r"|usd|eur|gbp|idr|chf|jpy|cny|inr|aud|cad|sgd|myr|sek|nok|dkk"
)
_ISO_4217_CODES = frozenset(
    re.findall(
        "[A-Z]{3}",
        """
        AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BOV BRL BSD BTN
        BWP BYN BZD CAD CDF CHE CHF CHW CLF CLP CNY COP COU CRC CUC CUP CVE CZK DJF DKK DOP DZD EGP
        ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR
        ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD
        MMK MNT MOP MRU MUR MVR MWK MXN MXV MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR
        PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK SGD SHP SLE SLL SOS SRD SSP STN SVC SYP SZL
        THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD USN UYI UYU UYW UZS VED VES VND VUV WST XAD
        XAF XAG XAU XBA XBB XBC XBD XCD XCG XDR XOF XPD XPF XPT XSU XTS XUA XXX YER ZAR ZMW ZWG ZWL
        """,
    )
)
_CURRENCY_CODE = re.compile(r"(?<![A-Za-z])[A-Z]{3}(?![A-Za-z-]|0\d)")
"""Most codes count only in upper case, since `Top 10` is no price. Nor is the SKU `PEN001`."""
_MEASUREMENT_UNIT = r"%|°[cf]?|[mck]?m[²³23]?|in|ft|[mk]?g|lbs?|oz|[mc]?l|px|dpi|ha"
_UNIT_ALIASES = {
    "eur": "€",
    "usd": "$",
    "us$": "$",
    "gbp": "£",
    "idr": "rp",
    "r$": "brl",
    "lbs": "lb",
}
_NUMBER = re.compile(
    rf"(?:(?:c|ca|circa)\.? ?)?(?P<sign>[-+])?"
    rf"(?:(?P<prefix_unit>{_CURRENCY}|[A-Z]{{3}}) ?(?P<inner_sign>-)?)?"
    r"(?P<digits>[.,]?\d[\d.,' ]*?)(?P<exponent>e[-+]?\d\d?)?(?:[.,]-)?"
    rf" ?(?P<suffix_unit>{_CURRENCY}|[A-Z]{{3}}|{_MEASUREMENT_UNIT})?",
    re.ASCII,
)
_DECIMAL_POINT_NUMBER = re.compile(r"(\d*|[1-9]\d{0,2}([,' ])(?:\d{2,3}\2)*\d{3})(?:\.(\d+))?")
_DECIMAL_COMMA_NUMBER = re.compile(r"(\d*|[1-9]\d{0,2}([.' ])(?:\d{3}\2)*\d{3})(?:,(\d+))?")
_ASCII_EQUIVALENTS = str.maketrans("\u2212\u2019\xa0\u202f\u2009\u3000￥￡￦", "-'    ¥£₩") | {
    code_point: code_point - 0xFEE0 for code_point in range(0xFF01, 0xFF5F)
}
"""Typographic punctuation, and the full-width forms of ASCII."""

_MONTH_NAMES = (
    "january januar januari janvier enero",
    "february februar februari février febrero",
    "march märz maart maret mars marzo",
    "april avril abril",
    "may mai mei mayo",
    "june juni juin junio",
    "july juli juillet julio",
    "august augustus agustus août agosto",
    "september sept septembre septiembre",
    "october oktober octobre octubre",
    "november novembre noviembre",
    "december dezember desember décembre diciembre",
)
_MONTH_NUMBERS = {
    name: number
    for number, names in enumerate(_MONTH_NAMES, start=1)
    for full_name in names.split()
    for name in {full_name, full_name[:3]} - {"jui"}  # That is both juin and juillet.
}
_TIME = re.compile(
    r"(?:t|,? )(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)? ?([ap]m)?"
    r" ?(z|utc|gmt)?(?:([-+])([01]?\d)(?::?([0-5]\d))?)?$"
)
_MONTH_NAME = r"(?P<month>[^\W\d_]{3,10})\.?"
_DAY_OF_MONTH = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_UNAMBIGUOUS_DATES = [
    re.compile(pattern)
    for pattern in (
        r"(?P<year>\d{4})[-/.:](?P<month>\d\d?)[-/.:](?P<day>\d\d?)",
        r"(?P<year>\d{4})[-/](?P<month>\d\d)",
        r"(?P<month>\d\d?)[-/](?P<year>\d{4})",
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
        rf"(?:{_DAY_OF_MONTH}[- /](?:de |of )?)?{_MONTH_NAME},?[- /](?:de )?(?P<year>\d{{4}}|\d\d)",
        rf"{_MONTH_NAME} {_DAY_OF_MONTH},? (?P<year>\d{{4}})",
    )
]
_AMBIGUOUS_DATE = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)")
_FIRST_WORD = re.compile(r"(?!circa)[^\W\d_]{4,}")
"""A word that is longer than any currency code, so it must be a month's name."""
_DIGIT = re.compile(r"\d")
_TEXT_VALUE = ParsedValue(ValueFormat.TEXT)


def parse_value(text: str) -> ParsedValue:
    if len(text) > _MAX_TEXT_LENGTH or not _DIGIT.search(text):
        return _TEXT_VALUE
    if text.isdecimal() and text.isascii() and len(text) <= _MAX_EXACT_DIGITS:
        return ParsedValue(ValueFormat.NUMBER, "", float(text), float(text))
    if not text.isascii():
        text = _DIGIT.sub(lambda digit: str(int(digit[0])), text.translate(_ASCII_EQUIVALENTS))
    lowercase_text = number_text = text.strip().lower()
    if (word := _FIRST_WORD.match(lowercase_text)) and word[0] not in _MONTH_NUMBERS:
        return _TEXT_VALUE
    if (code := _CURRENCY_CODE.search(text)) and code[0] in _ISO_4217_CODES:
        number_text = lowercase_text.replace(code[0].lower(), code[0])
    return _parse_number(number_text) or _parse_date(lowercase_text) or _TEXT_VALUE


def add_seconds(fractional_year: float, seconds: int) -> float:
    """Add in integer seconds, so that the end of a month is exactly the start of the next."""
    years, remainder = divmod(round(fractional_year * SECONDS_PER_YEAR) + seconds, SECONDS_PER_YEAR)
    return years + remainder / SECONDS_PER_YEAR


def convert_to_utc(fractional_year: float, utc_offset_seconds: int | None) -> float:
    """Convert a local time to UTC, by the real calendar. A time without a zone is unchanged."""
    if not utc_offset_seconds:
        return fractional_year
    year, year_seconds = divmod(round(fractional_year * SECONDS_PER_YEAR), SECONDS_PER_YEAR)
    month_index, month_seconds = divmod(year_seconds, _SECONDS_PER_MONTH)
    # The calendar repeats every 400 years, and `datetime` can't go past the years 1 and 9999.
    cycle_start = year - year % 400 - 400
    month_start = datetime(year - cycle_start, month_index + 1, 1)
    utc_time = month_start + timedelta(seconds=month_seconds - utc_offset_seconds)
    elapsed_seconds = (utc_time - datetime(utc_time.year, utc_time.month, 1)).total_seconds()
    return add_seconds(
        cycle_start + utc_time.year,
        (utc_time.month - 1) * _SECONDS_PER_MONTH + int(elapsed_seconds),
    )


def _parse_number(text: str) -> ParsedValue | None:
    if not (match := _NUMBER.fullmatch(text)):
        return None
    sign, exponent = match["sign"] or match["inner_sign"] or "", match["exponent"] or ""

    def parse_digits(notation: re.Pattern[str]) -> float | None:
        if not (parts := notation.fullmatch(match["digits"])):
            return None
        integer_digits = parts[1].replace(parts[2], "") if parts[2] else parts[1]
        # A longer number is an identifier, and two of those might round to the same float.
        is_exact = len(integer_digits.lstrip("0")) <= _MAX_EXACT_DIGITS
        return float(f"{sign}0{integer_digits}.{parts[3] or 0}{exponent}") if is_exact else None

    point_value = parse_digits(_DECIMAL_POINT_NUMBER)
    comma_value = parse_digits(_DECIMAL_COMMA_NUMBER)
    unit = (match["prefix_unit"] or match["suffix_unit"] or "").rstrip(".").lower()
    unit = _UNIT_ALIASES.get(unit, unit)
    if point_value is None and comma_value is None:
        return None
    if point_value is None:
        return ParsedValue(ValueFormat.DECIMAL_COMMA, unit, comma_value, comma_value)
    if comma_value is None:
        return ParsedValue(ValueFormat.DECIMAL_POINT, unit, point_value, point_value)
    return ParsedValue(
        ValueFormat.NUMBER if point_value == comma_value else ValueFormat.AMBIGUOUS_DECIMAL_MARK,
        unit,
        point_value,
        comma_value,
    )


def _parse_date(text: str) -> ParsedValue | None:
    time_seconds, duration_seconds, utc_offset = 0, _SECONDS_PER_DAY, None
    if time_match := _TIME.search(text):
        hour, minute, second, meridiem, utc_name, sign, zone_hour, zone_minute = time_match.groups()
        hour_of_day = int(hour) % 12 + 12 * (meridiem == "pm") if meridiem else int(hour)
        time_seconds = 3600 * hour_of_day + 60 * int(minute) + int(second or 0)
        duration_seconds = 1 if second else 60
        if sign:
            utc_offset = int(f"{sign}1") * (3600 * int(zone_hour) + 60 * int(zone_minute or 0))
        elif utc_name:
            utc_offset = 0
        text = text[: time_match.start()]

    def to_fractional_year(year: str, month: str, day: str | None) -> float | None:
        try:
            parsed_date = date(int(year), _MONTH_NUMBERS.get(month) or int(month), int(day or 1))
        except ValueError:
            return None
        month_offset = (parsed_date.month - 1) * _SECONDS_PER_MONTH
        day_offset = (parsed_date.day - 1) * _SECONDS_PER_DAY
        return add_seconds(parsed_date.year, month_offset + day_offset + time_seconds)

    matches = (pattern.fullmatch(text) for pattern in _UNAMBIGUOUS_DATES)
    if match := next(filter(None, matches), None):
        year, day = match["year"], match.groupdict().get("day")
        if (start := to_fractional_year(year.rjust(4, "2"), match["month"], day)) is None:
            return None
        if len(year) == 2:
            return ParsedValue(ValueFormat.TWO_DIGIT_YEAR)
        duration_seconds = duration_seconds if day else _SECONDS_PER_MONTH
        return ParsedValue(ValueFormat.DATE, "", start, start, duration_seconds, utc_offset)
    if not (match := _AMBIGUOUS_DATE.fullmatch(text)):
        return None
    first_number, second_number, year = match.groups()
    day_first = to_fractional_year(year.rjust(4, "2"), month=second_number, day=first_number)
    month_first = to_fractional_year(year.rjust(4, "2"), month=first_number, day=second_number)
    if not (day_first or month_first):
        return None
    if len(year) == 2:
        return ParsedValue(ValueFormat.TWO_DIGIT_YEAR)
    if day_first and month_first:
        value_format = (
            ValueFormat.DATE if day_first == month_first else ValueFormat.AMBIGUOUS_DATE_ORDER
        )
    else:
        value_format = ValueFormat.DAY_FIRST if day_first else ValueFormat.MONTH_FIRST
    primary, alternate = day_first or month_first, month_first or day_first
    return ParsedValue(value_format, "", primary, alternate, duration_seconds, utc_offset)
