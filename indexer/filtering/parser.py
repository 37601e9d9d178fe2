"""Parses a filter's expressions, and compiles the filter to predicates on the inverted index."""

import posixpath
import re
import reprlib
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from math import inf, nextafter
from typing import Literal, NamedTuple

from serupa.errors import InvalidValueError, PrivateFieldError
from serupa.indexer.catalog.records import URL_SCHEME_SEPARATOR
from serupa.indexer.filtering.field_types import FieldDefinition, is_year
from serupa.indexer.filtering.filters import Filter, is_public_field
from serupa.indexer.filtering.stored_fields import StoredField
from serupa.indexer.filtering.terms import (
    HAS_LABEL_TERM_HASH,
    hash_directory_term,
    hash_label_term,
    hash_text_terms,
)
from serupa.indexer.metadata.edits import LABEL_FIELD
from serupa.indexer.metadata.fields import normalize_field_name
from serupa.indexer.metadata.value_parser import (
    DATE_FORMATS,
    SECONDS_PER_YEAR,
    ValueFormat,
    add_seconds,
    convert_to_utc,
    parse_value,
)
from serupa.messages import CommandRef

_OPERATOR_PATTERN = re.compile("[!<>=]=|[:=<>]")
_MAX_FIELD_NAME_LENGTH = 1000
_MAX_SUGGESTED_FIELDS = 50
_MAX_FLOAT = sys.float_info.max


class FilterExpression(NamedTuple):
    field_name: str
    operator: str
    value: str


class NumericColumn(NamedTuple):
    """A field's numeric values. It has the definition, so that a new one misses every cache."""

    field_id: int
    definition: FieldDefinition
    name: Literal["value", "utc_value"] = "value"


class ValueRange(NamedTuple):
    """A closed interval of a field's numeric values."""

    column: NumericColumn
    low: float
    high: float


class Predicate(NamedTuple):
    """True for an image that matches any term or range; or, if `negated`, none of them."""

    term_hashes: tuple[int, ...] = ()
    value_ranges: tuple[ValueRange, ...] = ()
    negated: bool = False


class FieldResolver:
    """Resolves field names. No result or error reveals a field outside `public_fields`."""

    def __init__(
        self, fields: Mapping[str, StoredField], public_fields: frozenset[str] | None
    ) -> None:
        self._public_fields = public_fields
        self.fields = {
            key: field for key, field in fields.items() if is_public_field(key, public_fields)
        }

    def resolve_field(self, name: str, parameter: str) -> StoredField | None:
        """Return the field `name`, or None for the label. An error names `parameter`."""
        key = normalize_field_name(name)
        if key == LABEL_FIELD:
            return None
        if key in self.fields:
            return self.fields[key]
        if not is_public_field(key, self._public_fields):
            raise PrivateFieldError(
                f"{parameter}: {name!r} is not in SERUPA_PUBLIC_FIELDS; send the API key, or use a "
                "public field."
            )
        names = [LABEL_FIELD, *(field.name for field in self.fields.values() if field.value_count)]
        choices = ", ".join(names[:_MAX_SUGGESTED_FIELDS])
        if len(names) > _MAX_SUGGESTED_FIELDS:
            choices += ", and more"
        raise InvalidValueError(parameter, f"There is no field {name!r}; choose from {choices}.")

    def parse_expression(self, text: str) -> FilterExpression:
        """Split `text` after the longest matching field name, since a name may contain a colon."""
        matches = list(_OPERATOR_PATTERN.finditer(text, 1, _MAX_FIELD_NAME_LENGTH))
        if not matches:
            raise InvalidValueError(
                "where",
                "Expected an expression such as colour:red, price<20 or size!=S; "
                f"got {reprlib.repr(text)}.",
            )
        candidates = (
            (name, match)
            for match in reversed(matches)
            for name in (text[: match.start()], text[: match.start()].strip())
            if normalize_field_name(name) in self.fields
        )
        name, match = next(candidates, (text[: matches[0].start()].strip(), matches[0]))
        operator, value = match[0], text[match.end() :]
        return FilterExpression(name, operator, value if operator == ":" else value.strip())


def compile_predicates(image_filter: Filter, resolver: FieldResolver) -> tuple[Predicate, ...]:
    """Return the predicates whose conjunction is equivalent to `image_filter`."""
    expressions = [
        *(FilterExpression(name, ":", value) for name, value in image_filter.exact_values),
        *map(resolver.parse_expression, image_filter.expressions),
    ]
    equalities_by_field: dict[str, list[Predicate]] = defaultdict(list)
    exclusions: list[Predicate] = []
    ranges_by_column: dict[NumericColumn, ValueRange] = {}
    for expression in expressions:
        field = resolver.resolve_field(expression.field_name, "where")
        if expression.operator == "!=":
            exclusions.append(_compile_equality(expression, field))
        elif expression.operator in (":", "=", "=="):
            field_key = normalize_field_name(expression.field_name)
            equalities_by_field[field_key].append(_compile_equality(expression, field))
        else:
            value_range = _compile_comparison(expression, field)
            previous = ranges_by_column.get(value_range.column, value_range)
            ranges_by_column[value_range.column] = value_range._replace(
                low=max(value_range.low, previous.low), high=min(value_range.high, previous.high)
            )

    # The root directory normalizes to "", and matches every image.
    directories = [_normalize_directory(path, image_filter) for path in image_filter.directories]
    predicates = (
        Predicate(tuple(map(hash_label_term, image_filter.labels))),
        Predicate(tuple(map(hash_directory_term, directories)) if all(directories) else ()),
        Predicate((HAS_LABEL_TERM_HASH,) if image_filter.labeled_only else ()),
        *map(_build_disjunction, equalities_by_field.values()),
        *(Predicate(value_ranges=(value_range,)) for value_range in ranges_by_column.values()),
        _build_disjunction(exclusions)._replace(negated=True),
    )
    return tuple(
        predicate for predicate in predicates if predicate.term_hashes or predicate.value_ranges
    )


def _normalize_directory(path: str, image_filter: Filter) -> str:
    """Keep the `//` of a URL, unless the reader is anonymous and so must not probe for URLs."""
    if URL_SCHEME_SEPARATOR in path and image_filter.public_fields is None:
        return path.rstrip("/")
    return posixpath.normpath(f"/{path}").strip("/")


def _build_disjunction(predicates: list[Predicate]) -> Predicate:
    return Predicate(
        sum((predicate.term_hashes for predicate in predicates), ()),
        sum((predicate.value_ranges for predicate in predicates), ()),
    )


def _compile_equality(expression: FilterExpression, field: StoredField | None) -> Predicate:
    """Match the exact text and, for a number or a date, also its numeric value."""
    if field is None:
        return Predicate((hash_label_term(expression.value),))
    predicate = Predicate(hash_text_terms(expression.field_name, expression.value))
    parsed, definition = parse_value(expression.value), field.definition
    is_date = parsed.value_format in DATE_FORMATS
    if (
        expression.operator == ":"
        or parsed.primary_value is None
        or definition.comparison_type not in ("date", "date" if is_date else "number")
        or (parsed.unit and (parsed.unit != definition.unit or field.ambiguity_message))
    ):
        return predicate
    # In a field that is mostly text, an operand that can't be compared is still valid text.
    with suppress(InvalidValueError) if field.field_type == "text" else nullcontext():
        return predicate._replace(value_ranges=(_parse_value_range(expression.value, field),))
    return predicate


def _compile_comparison(expression: FilterExpression, field: StoredField | None) -> ValueRange:
    if field is None:
        raise InvalidValueError("where", "label has no numbers or dates to compare.")
    if field.value_count and field.definition.comparison_type in ("", "text"):
        command = CommandRef("set_field_type()", "fields FIELD --set-type")
        raise InvalidValueError(
            "where",
            t"{field.name} is a text field, with no numbers or dates to compare; {command} "
            t"changes its type.",
        )
    operand = _parse_value_range(expression.value, field)
    low, high = {
        "<": (-_MAX_FLOAT, nextafter(operand.low, -inf)),
        "<=": (-_MAX_FLOAT, operand.high),
        ">": (nextafter(operand.high, inf), _MAX_FLOAT),
        ">=": (operand.low, _MAX_FLOAT),
    }[expression.operator]
    return operand._replace(low=low, high=high)


def _parse_value_range(text: str, field: StoredField) -> ValueRange:
    """Return the interval that equals `text`: one number, or a whole day, month or year."""

    def make_error(reason: str) -> InvalidValueError:
        return InvalidValueError("where", f"{text!r} {reason}.")

    if ambiguity := field.ambiguity_message:
        raise InvalidValueError("where", ambiguity)
    parsed, definition = parse_value(text), field.definition
    value_format, unit, primary, alternate, duration_seconds, utc_offset = parsed
    if primary is None or alternate is None:
        raise make_error("is no number or date, such as 11.9 or 2024-03-25")
    if unit and definition.unit not in ("", unit):
        raise make_error(f"has a different unit than {field.name}, which is in {definition.unit}")
    low = definition.select_value(parsed)
    if low is None and value_format is ValueFormat.AMBIGUOUS_DATE_ORDER:
        raise make_error("may have the day or the month first; use ISO 8601, such as 2024-03-25")
    # Programs write a decimal point in any notation, whereas users follow the field's notation.
    if value_format is ValueFormat.AMBIGUOUS_DECIMAL_MARK and "." in text:
        low = None if definition.decimal_mark == "," else primary
    if low is None:
        fraction, integer = sorted((primary, alternate), key=abs)
        raise make_error(
            "may have a thousands separator or a decimal mark; "
            f"write {integer:.0f} or {fraction:.4f}"
        )
    is_number_field = definition.comparison_type == "number"
    if is_number_field and value_format in DATE_FORMATS and not field.has_only_years():
        raise make_error(f"is a date, but {field.name} has numbers")
    column = NumericColumn(field.id, definition)
    if definition.comparison_type == "date":
        if is_year(parsed):
            duration_seconds = SECONDS_PER_YEAR
        # A zone compares instants. Without one, each value counts in its own local time.
        if utc_offset is not None:
            column, low = column._replace(name="utc_value"), convert_to_utc(low, utc_offset)
    high = nextafter(add_seconds(low, duration_seconds), -inf) if duration_seconds else low
    return ValueRange(column, low, high)
