"""Infers a field's type, notation and unit, and evaluates values under them. It does no I/O."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Literal, NamedTuple

from serupa.indexer.metadata.fields import NumericString
from serupa.indexer.metadata.value_parser import (
    DATE_FORMATS,
    NUMBER_FORMATS,
    ParsedValue,
    ValueFormat,
    convert_to_utc,
    parse_value,
)
from serupa.options import FieldType

AMBIGUOUS_FORMATS = frozenset(
    {ValueFormat.AMBIGUOUS_DECIMAL_MARK, ValueFormat.AMBIGUOUS_DATE_ORDER}
)
NOTATION_FORMATS = frozenset(
    {
        ValueFormat.DECIMAL_POINT,
        ValueFormat.DECIMAL_COMMA,
        ValueFormat.DAY_FIRST,
        ValueFormat.MONTH_FIRST,
    }
)
"""The formats that are evidence for a notation."""
_MIN_EVIDENCE_RATIO = 0.1
"""The ratio of unambiguous to ambiguous values that decides a notation, if none is configured."""
_MAX_NON_YEAR_FRACTION = 0.1
"""The fraction of other numbers up to which a field's four-digit integers count as years."""
TYPICAL_YEARS = range(1000, 2101)
_MAX_YEAR = 9999


class Notation(NamedTuple):
    """How to interpret ambiguous values. Each attribute is empty while it is undecided."""

    decimal_mark: str = ""
    date_order: str = ""


class FieldDefinition(NamedTuple):
    """How a field's values are parsed. An attribute is empty until there is evidence for it.

    Once an attribute is set, only the user changes it, so no value changes the meaning of another.
    """

    field_type: FieldType | Literal[""] = ""
    comparison_type: FieldType | Literal[""] = ""
    """What a range compares. In a field that is mostly text, this may be its numbers or dates."""
    decimal_mark: str = ""
    date_order: str = ""
    unit: str = ""
    is_declared: bool = False
    """Whether the user set the type."""

    def with_default_notation(self, notation: Notation) -> FieldDefinition:
        return self._replace(
            decimal_mark=self.decimal_mark or notation.decimal_mark,
            date_order=self.date_order or notation.date_order,
        )

    def select_value(self, parsed: ParsedValue) -> float | None:
        """Return the interpretation of `parsed` in this notation, or None if it is undecided."""
        if parsed.value_format is ValueFormat.AMBIGUOUS_DECIMAL_MARK:
            return {".": parsed.primary_value, ",": parsed.alternate_value}.get(self.decimal_mark)
        if parsed.value_format is ValueFormat.AMBIGUOUS_DATE_ORDER:
            values = {"day-first": parsed.primary_value, "month-first": parsed.alternate_value}
            return values.get(self.date_order)
        return parsed.primary_value


class TermStatus(StrEnum):
    """The outcome of evaluating a value. Stored in the catalog."""

    PARSED = "parsed"
    RESOLVED = "resolved"
    """It has two interpretations, of which the notation selects one."""
    AMBIGUOUS = "ambiguous"
    """It has the field's type, but an undecided notation, a two-digit year or another unit."""
    TEXT = "text"
    """It doesn't have the field's type."""


class TermValue(NamedTuple):
    status: TermStatus
    value: float | None = None
    """A number, or a date as it is written, in fractional years."""
    utc_value: float | None = None
    """A date in UTC."""


_TEXT_TERM, _AMBIGUOUS_TERM = TermValue(TermStatus.TEXT), TermValue(TermStatus.AMBIGUOUS)


def parse_field_text(text: str) -> ParsedValue:
    """Parse `text`. A `NumericString` is unambiguous, and is no evidence for a notation."""
    parsed = parse_value(text)
    if isinstance(text, NumericString) and parsed.value_format in NUMBER_FORMATS:
        value = parsed.primary_value
        return ParsedValue(ValueFormat.NUMBER, parsed.unit, value, value)
    return parsed


def is_year(parsed: ParsedValue) -> bool:
    """Return whether `parsed` is a number that may denote a year."""
    is_plain_number = parsed.value_format is ValueFormat.NUMBER and not parsed.unit
    value = parsed.primary_value or 0.0
    return is_plain_number and value.is_integer() and abs(value) <= _MAX_YEAR


def evaluate_value(definition: FieldDefinition, parsed: ParsedValue) -> TermValue:
    """Return the term of `parsed`, which depends on no other value of the field."""
    is_date_field = definition.comparison_type == "date"
    if is_date_field:
        has_field_type = parsed.value_format in DATE_FORMATS or is_year(parsed)
    else:
        is_number_field = definition.comparison_type == "number"
        has_field_type = is_number_field and parsed.value_format in NUMBER_FORMATS
    if not has_field_type:
        return _TEXT_TERM
    value = definition.select_value(parsed)
    if value is None or parsed.unit not in ("", definition.unit):
        return _AMBIGUOUS_TERM
    return TermValue(
        TermStatus.RESOLVED if parsed.value_format in AMBIGUOUS_FORMATS else TermStatus.PARSED,
        value,
        convert_to_utc(value, parsed.utc_offset_seconds) if is_date_field else None,
    )


def infer_type(definition: FieldDefinition, values: Sequence[ParsedValue]) -> FieldDefinition:
    """Set the types and the unit that `definition` lacks, by the majority of `values`."""
    numbers = [parsed for parsed in values if parsed.value_format in NUMBER_FORMATS]
    if values and not (definition.field_type and definition.comparison_type):
        date_count = sum(parsed.value_format in DATE_FORMATS for parsed in values)
        year_count = sum(
            is_year(parsed) and int(parsed.primary_value or 0) in TYPICAL_YEARS
            for parsed in numbers
        )
        number_count = len(numbers)
        if date_count and number_count - year_count <= _MAX_NON_YEAR_FRACTION * number_count:
            date_count, number_count = date_count + year_count, number_count - year_count
        majority_type = definition.comparison_type or (
            "date" if date_count > number_count else "number"
        )
        parsed_count = date_count + number_count
        definition = definition._replace(
            field_type=definition.field_type
            or (majority_type if 2 * parsed_count >= len(values) else "text"),
            comparison_type=majority_type if parsed_count else "",
        )
    if definition.comparison_type == "number" and not definition.unit:
        unit_counts = Counter(parsed.unit for parsed in numbers if parsed.unit)
        if unit_counts:
            definition = definition._replace(unit=unit_counts.most_common(1)[0][0])
    return definition


def infer_notation(
    definition: FieldDefinition,
    values: Iterable[ParsedValue],
    configured: Notation,
    min_count: int = 1,
) -> FieldDefinition:
    """Set the notation that `definition` lacks, by the majority of the unambiguous `values`.

    To overrule the collection's `configured` notation, they must be as many as the ambiguous ones.
    """
    counts = Counter(parsed.value_format for parsed in values)

    def select_majority(
        candidates: dict[str, ValueFormat], ambiguous_format: ValueFormat, default: str
    ) -> str:
        (minority_count, _), (majority_count, majority) = sorted(
            (counts[value_format], notation) for notation, value_format in candidates.items()
        )
        required_count = counts[ambiguous_format] * (1 if default else _MIN_EVIDENCE_RATIO)
        return majority if minority_count < majority_count >= max(min_count, required_count) else ""

    decimal_mark = select_majority(
        {".": ValueFormat.DECIMAL_POINT, ",": ValueFormat.DECIMAL_COMMA},
        ValueFormat.AMBIGUOUS_DECIMAL_MARK,
        configured.decimal_mark,
    )
    date_order = select_majority(
        {"day-first": ValueFormat.DAY_FIRST, "month-first": ValueFormat.MONTH_FIRST},
        ValueFormat.AMBIGUOUS_DATE_ORDER,
        configured.date_order,
    )
    return definition.with_default_notation(Notation(decimal_mark, date_order))
