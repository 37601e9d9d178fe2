"""Describes the fields' definitions, changes them on request, and reports unparsed values."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from serupa.errors import InvalidValueError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import ImageRecord
from serupa.indexer.filtering.field_types import TermStatus, evaluate_value, parse_field_text
from serupa.indexer.filtering.parser import FieldResolver
from serupa.indexer.filtering.stored_fields import StoredField, UnparsedValue
from serupa.indexer.metadata.fields import get_value_strings, normalize_field_name
from serupa.messages import CommandRef, Message
from serupa.options import DateOrder, DecimalMark, FieldType

_MAX_LOGGED_VALUES = 5

log = logging.getLogger("serupa")


@dataclass(frozen=True)
class FieldFacts:
    """A metadata field. `kind` is its type."""

    name: str
    kind: FieldType
    has_lists: bool
    values: int
    """The number of distinct values."""
    texts: int
    """The number of values that don't parse as the field's type, and so match no range."""
    ambiguity: str | None
    """Why its numbers or dates can't be compared, if they can't."""
    notation: str = ""
    """The decimal mark of a number field or the order of a date field, once that is decided."""
    unit: str = ""


def list_field_info(reader: CatalogReader) -> list[FieldFacts]:
    """Describe the fields that have a value."""
    return [get_field_info(field) for field in reader.fields.values() if field.value_count]


def get_field_info(field: StoredField) -> FieldFacts:
    definition = field.definition
    notations = {"number": definition.decimal_mark, "date": definition.date_order}
    return FieldFacts(
        name=field.name,
        kind=field.field_type,
        has_lists=field.has_lists,
        values=field.value_count,
        texts=field.unparsed_count,
        ambiguity=None if field.field_type == "text" else field.ambiguity_message,
        notation=notations.get(field.field_type, ""),
        unit=definition.unit if field.field_type == "number" else "",
    )


def find_field(
    reader: CatalogReader, name: str, public_fields: frozenset[str] | None = None
) -> StoredField:
    """Return the field `name`, or raise InvalidValueError if it is unknown or is the label."""
    field = FieldResolver(reader.fields, public_fields).resolve_field(name, "field")
    if field is None:
        raise InvalidValueError("field", "The label is always text; specify a field.")
    return field


def set_field_type(catalog: Catalog, name: str, field_type: FieldType) -> None:
    with catalog.write_transaction() as writer:
        writer.filter_index.dictionary.declare_type(find_field(writer, name), field_type)


def set_notation(
    catalog: Catalog, decimal_mark: DecimalMark | None, date_order: DateOrder | None
) -> None:
    """Set the collection's notation, and infer the notation of each field that depends on one."""
    settings = {"decimal_mark": decimal_mark, "date_order": date_order}
    changes = {name: value for name, value in settings.items() if value}
    with catalog.write_transaction() as writer:
        writer.set_state(**changes)
        for field in writer.fields.values():
            if field.term_counts[TermStatus.AMBIGUOUS] or field.term_counts[TermStatus.RESOLVED]:
                definition = field.own_definition._replace(**dict.fromkeys(changes, ""))  # type: ignore[arg-type]
                writer.filter_index.dictionary.redefine_field(field, definition)


def warn_unparsed_values(fields: Iterable[StoredField]) -> None:
    """Log why each number or date field can't be compared, or else its first unparsed values."""
    for field in fields:
        if field.field_type == "text" or not field.unparsed_count:
            continue
        if ambiguity := field.ambiguity_message:
            log.warning("%s Until then, it can be filtered by its exact text only.", ambiguity)
            continue
        values = field.list_unparsed_values(_MAX_LOGGED_VALUES + 1)
        for value in values[:_MAX_LOGGED_VALUES]:
            _warn_unparsed_value(field, value)
        if len(values) > _MAX_LOGGED_VALUES:
            command = CommandRef("list_unparsed()", "fields FIELD --unparsed")
            log.warning("%s", Message(t"{field.name} has more such values; {command} lists them."))


def warn_unparsed_fields(reader: CatalogReader, image: ImageRecord) -> None:
    """Log each value of `image` that doesn't parse as its number or date field."""
    for name, value in image.metadata.items():
        field = reader.fields.get(normalize_field_name(name))
        if field is None or field.field_type == "text" or not field.unparsed_count:
            continue
        for text in get_value_strings(value):
            if evaluate_value(field.definition, parse_field_text(text)).value is None:
                _warn_unparsed_value(field, UnparsedValue(image.id, image.path, text))


def _warn_unparsed_value(field: StoredField, value: UnparsedValue) -> None:
    log.warning(
        "Image %d (%s) has %s=%r, which doesn't parse as this field's %s and stays text.",
        *(value.image_id, value.path, field.name, value.text, field.field_type),
    )
