"""Reads the stored fields, with their definitions, their counts and their unparsed values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from serupa.indexer.catalog.schema import field_values, fields, filter_postings, images
from serupa.indexer.filtering.field_types import (
    TYPICAL_YEARS,
    FieldDefinition,
    Notation,
    TermStatus,
)
from serupa.indexer.metadata.fields import normalize_field_name
from serupa.indexer.metadata.value_parser import ValueFormat, parse_value
from serupa.messages import CommandRef, Message
from serupa.options import FieldType

COUNT_COLUMNS = {status: fields.c[f"{status}_count"] for status in TermStatus}
SELECT_FIELDS = sa.select(
    *fields.c["id", "name", "has_lists", "is_ambiguous"],
    *fields.c[FieldDefinition._fields],
    *COUNT_COLUMNS.values(),
)
_AMBIGUITY_REASONS = {
    ValueFormat.AMBIGUOUS_DECIMAL_MARK: Message(
        "whose separator may be a thousands separator or a decimal mark; set the notation with ",
        CommandRef("set_notation(decimal_mark=)", "notation --decimal-mark"),
    ),
    ValueFormat.AMBIGUOUS_DATE_ORDER: Message(
        "which may have the day or the month first; set the notation with ",
        CommandRef("set_notation(date_order=)", "notation --date-order"),
    ),
    ValueFormat.TWO_DIGIT_YEAR: Message("which has a two-digit year; use four digits"),
}


class UnparsedValue(NamedTuple):
    """A value that no range matches, with an image that has it."""

    image_id: int
    path: str
    text: str


@dataclass(frozen=True)
class StoredField:
    """A field as of one transaction, which its methods query."""

    connection: sa.Connection
    id: int
    name: str
    has_lists: bool
    is_ambiguous: bool
    """Whether many ambiguous values arrived at once, as in a metadata file."""
    own_definition: FieldDefinition
    default_notation: Notation
    term_counts: Mapping[TermStatus, int]
    """The number of distinct values with each status."""

    @staticmethod
    def from_row(connection: sa.Connection, row: Sequence[Any], notation: Notation) -> StoredField:
        """Convert a row of `SELECT_FIELDS`. `notation` is the collection's."""
        field_id, name, has_lists, is_ambiguous, *values = row
        definition = FieldDefinition(*values[: -len(TermStatus)])
        counts = dict(zip(TermStatus, values[-len(TermStatus) :], strict=True))
        return StoredField(
            connection, field_id, name, has_lists, is_ambiguous, definition, notation, counts
        )

    @cached_property
    def definition(self) -> FieldDefinition:
        """The definition in effect, which has the collection's notation where it lacks its own."""
        return self.own_definition.with_default_notation(self.default_notation)

    @property
    def field_type(self) -> FieldType:
        return self.own_definition.field_type or "text"

    @property
    def value_count(self) -> int:
        return sum(self.term_counts.values())

    @property
    def comparable_count(self) -> int:
        """The number of distinct numbers or dates, including the ambiguous ones."""
        return self.value_count - self.term_counts[TermStatus.TEXT]

    @property
    def unparsed_count(self) -> int:
        return self.term_counts[TermStatus.TEXT] + self.term_counts[TermStatus.AMBIGUOUS]

    @cached_property
    def ambiguity_message(self) -> Message | None:
        """Why the field can't be compared, or None if it can."""
        count = self.term_counts[TermStatus.AMBIGUOUS]
        if not (count and (self.is_ambiguous or 2 * count > self.comparable_count)):
            return None
        query = sa.select(field_values.c.text).where(
            *self._build_unparsed_conditions(), field_values.c.status == TermStatus.AMBIGUOUS.value
        )
        example = str(self.connection.scalar(query.limit(1)))
        parsed, unit = parse_value(example), self.definition.unit
        if parsed.unit not in ("", unit):
            command = CommandRef("set_field_type()", "fields FIELD --set-type number")
            return Message(
                t"{self.name} mixes the units {unit} and {parsed.unit}; use only one, and if that "
                t"isn't {unit}, run {command}."
            )
        reason = _AMBIGUITY_REASONS[parsed.value_format]
        return Message(t"{self.name} has the value {example!r}, {reason}.")

    def has_only_years(self) -> bool:
        value = field_values.c.value
        outliers = (value < TYPICAL_YEARS.start, value >= TYPICAL_YEARS.stop)
        return not any(
            self.connection.scalar(
                sa.select(sa.exists().where(field_values.c.field_id == self.id, is_outlier))
            )
            for is_outlier in outliers
        )

    def list_unparsed_values(self, limit: int) -> list[UnparsedValue]:
        """Return up to `limit` occurrences of values that no range matches, in id order."""
        query = sa.select(images.c.id, images.c.path, field_values.c.text).where(
            *self._build_unparsed_conditions(),
            filter_postings.c.term_hash == field_values.c.term_hash,
            images.c.id == filter_postings.c.image_id,
        )
        rows = self.connection.execute(
            query.order_by(images.c.id, field_values.c.text).limit(limit)
        )
        return [UnparsedValue(*row) for row in rows]

    def _build_unparsed_conditions(self) -> list[sa.ColumnElement[bool]]:
        return [field_values.c.field_id == self.id, field_values.c.value.is_(None)]


def read_fields(connection: sa.Connection, notation: Notation) -> dict[str, StoredField]:
    """Return every field that was ever stored, keyed and sorted by its normalized name."""
    rows = sorted(connection.execute(SELECT_FIELDS), key=lambda row: normalize_field_name(row.name))
    return {
        normalize_field_name(row.name): StoredField.from_row(connection, row, notation)
        for row in rows
    }
