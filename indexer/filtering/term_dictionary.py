"""Maintains the term dictionary of field values, and the stored definition of each field."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain

import sqlalchemy as sa

from serupa.indexer.catalog.batching import KEYS_PARAMETER, BatchExecutor
from serupa.indexer.catalog.schema import field_values, fields, filter_postings
from serupa.indexer.filtering.field_types import (
    AMBIGUOUS_FORMATS,
    NOTATION_FORMATS,
    FieldDefinition,
    Notation,
    TermStatus,
    evaluate_value,
    infer_notation,
    infer_type,
    parse_field_text,
)
from serupa.indexer.filtering.stored_fields import COUNT_COLUMNS, SELECT_FIELDS, StoredField
from serupa.indexer.filtering.terms import compute_field_id
from serupa.indexer.metadata.fields import Metadata, NumericString, get_value_strings
from serupa.indexer.metadata.value_parser import ParsedValue
from serupa.options import FieldType

_SAMPLE_SIZE = 10_000
"""A definition is inferred from about this many of a field's values, if it has more."""
_MAX_AMBIGUOUS_FRACTION = 0.1
"""Above this fraction of ambiguous values, a comparison would omit too many to be useful."""
_ZERO_COUNTS = {column.key: 0 for column in COUNT_COLUMNS.values()}

_SELECT_STORED_TERMS = sa.select(field_values.c.term_hash).where(
    field_values.c.term_hash.in_(KEYS_PARAMETER)
)
_SELECT_UNREFERENCED_TERMS = sa.select(*field_values.c["term_hash", "field_id", "status"]).where(
    field_values.c.term_hash.in_(KEYS_PARAMETER),
    ~sa.exists().where(filter_postings.c.term_hash == field_values.c.term_hash),
)
_UPDATE_FIELD = fields.update().where(fields.c.id == sa.bindparam("target_id"))
_ADD_TO_COUNTS = _UPDATE_FIELD.values(
    {column: column + sa.bindparam(f"{status}_delta") for status, column in COUNT_COLUMNS.items()}
)

TextsByHash = Mapping[int, str]


class TermDictionary(BatchExecutor):
    """Writes `field_values` and `fields`. `notation` is the collection's."""

    def __init__(self, connection: sa.Connection, notation: Notation) -> None:
        super().__init__(connection)
        self._notation = notation

    # Definitions

    def register_fields(self, metadata_items: Iterable[Metadata]) -> None:
        """Store the new fields without a definition, and mark those that have a list.

        A field keeps the first spelling of its name.
        """
        occurrences = dict.fromkeys(
            (name, isinstance(value, list))
            for metadata in metadata_items
            for name, value in metadata.items()
        )
        names = {compute_field_id(name): name for name, _ in reversed(occurrences)}
        list_ids = {compute_field_id(name) for name, is_list in occurrences if is_list}
        stored_fields = self._get_fields(names)
        initial_values = FieldDefinition()._asdict() | _ZERO_COUNTS | {"is_ambiguous": False}
        new_rows = (
            initial_values | {"id": field_id, "name": name, "has_lists": field_id in list_ids}
            for field_id, name in names.items()
            if field_id not in stored_fields
        )
        self._insert_rows(fields, new_rows)
        updates = (
            {"target_id": field.id, "has_lists": True}
            for field in stored_fields.values()
            if field.id in list_ids and not field.has_lists
        )
        self._execute_many(_UPDATE_FIELD, updates)

    def define_fields(self, metadata_items: Collection[Metadata]) -> None:
        """Infer, from a whole table, the definitions of the fields that have no values yet.

        The table also decides the notation of a field whose values are waiting for one.
        """
        self.register_fields(metadata_items)
        texts_by_field: dict[int, list[str]] = defaultdict(list)
        for metadata in metadata_items:
            for name, value in metadata.items():
                texts_by_field[compute_field_id(name)] += get_value_strings(value)
        for field in self._get_fields(texts_by_field).values():
            counts, definition = field.term_counts, field.own_definition
            is_undecided = counts[TermStatus.AMBIGUOUS] and not counts[TermStatus.RESOLVED]
            if field.value_count and not is_undecided:
                continue
            if not (field.value_count or definition.is_declared):
                definition = FieldDefinition()
            values = _parse_sample(texts_by_field[field.id])
            definition = infer_notation(infer_type(definition, values), values, self._notation)
            if definition != field.own_definition:
                self._replace_terms(field, definition, self._read_texts(field.id))

    def redefine_field(self, field: StoredField, definition: FieldDefinition) -> None:
        """Infer what `definition` lacks from the field's values, and evaluate them again."""
        texts = self._read_texts(field.id)
        values = _parse_sample(list(texts.values()))
        definition = infer_notation(infer_type(definition, values), values, self._notation)
        self._replace_terms(field, definition, texts)

    def declare_type(self, field: StoredField, field_type: FieldType) -> None:
        """Set the field's type, and infer its notation and unit again."""
        self.redefine_field(field, FieldDefinition(field_type, field_type, is_declared=True))

    def _get_fields(self, field_ids: Iterable[int]) -> dict[int, StoredField]:
        rows = self._select_by_keys(SELECT_FIELDS.where(fields.c.id.in_(KEYS_PARAMETER)), field_ids)
        return {row.id: StoredField.from_row(self.connection, row, self._notation) for row in rows}

    def _update_field(self, field_id: int, **values: object) -> None:
        self.connection.execute(_UPDATE_FIELD, {"target_id": field_id, **values})

    # Terms

    def add_terms(self, values_by_hash: Mapping[int, tuple[str, str]]) -> None:
        """Add each new `(field_name, text)`. Its field must be registered."""
        rows = self._select_by_keys(_SELECT_STORED_TERMS, sorted(values_by_hash))
        texts_by_field: dict[int, dict[int, str]] = defaultdict(dict)
        for term_hash in sorted(values_by_hash.keys() - {term_hash for (term_hash,) in rows}):
            name, text = values_by_hash[term_hash]
            texts_by_field[compute_field_id(name)][term_hash] = text
        for field in self._get_fields(texts_by_field).values():
            texts = texts_by_field[field.id]
            values = list(map(parse_field_text, texts.values()))
            definition = self._complete_definition(field, values)
            if definition != field.own_definition:
                has_other_unit = field.own_definition.unit not in ("", definition.unit)
                if field.term_counts[TermStatus.AMBIGUOUS] or has_other_unit:
                    self._replace_terms(field, definition, self._read_texts(field.id) | texts)
                    continue
                self._update_field(field.id, **definition._asdict())
            self._insert_terms(field, definition, texts, values)

    def _complete_definition(
        self, field: StoredField, new_values: list[ParsedValue]
    ) -> FieldDefinition:
        """Infer what the definition lacks, where that changes the meaning of no stored value."""
        definition, counts = field.own_definition, field.term_counts
        get_stored_values = cache(
            lambda: _parse_sample(list(self._read_texts(field.id, _SAMPLE_SIZE).values()))
        )
        units = {parsed.unit for parsed in new_values} - {""}
        has_other_unit = units and definition.unit not in {"", *units}
        if has_other_unit and all(parsed.unit != definition.unit for parsed in get_stored_values()):
            definition = definition._replace(unit="")  # Its last value is gone.
        definition = infer_type(definition, new_values)
        if counts[TermStatus.RESOLVED] or definition.comparison_type in ("", "text"):
            return definition
        formats = {parsed.value_format for parsed in new_values}
        if counts[TermStatus.AMBIGUOUS]:  # One value must not decide the notation of others.
            is_due, min_count = not formats.isdisjoint(NOTATION_FORMATS), 2
        else:
            is_due, min_count = not formats.isdisjoint(AMBIGUOUS_FORMATS), 1
        is_date_field = definition.comparison_type == "date"
        if not is_due or (definition.date_order if is_date_field else definition.decimal_mark):
            return definition
        return infer_notation(
            definition, chain(get_stored_values(), new_values), self._notation, min_count
        )

    def delete_unreferenced_terms(self, term_hashes: Iterable[int]) -> None:
        """Delete those of `term_hashes` that have no postings."""
        rows = self._select_by_keys(_SELECT_UNREFERENCED_TERMS, sorted(term_hashes))
        self._delete_by_keys(field_values.c.term_hash, (term_hash for term_hash, _, _ in rows))
        deltas: dict[int, Counter[str]] = defaultdict(Counter)
        for _, field_id, status in rows:
            deltas[field_id][status] -= 1
        self._add_to_counts(deltas)

    def _read_texts(self, field_id: int, limit: int | None = None) -> dict[int, str]:
        """Return the field's texts in hash order, which is a random one."""
        query = sa.select(*field_values.c["term_hash", "text", "is_numeric_string"])
        query = query.where(field_values.c.field_id == field_id).order_by(field_values.c.term_hash)
        return {
            term_hash: NumericString(text) if is_numeric_string else text
            for term_hash, text, is_numeric_string in self.connection.execute(query.limit(limit))
        }

    def _replace_terms(
        self, field: StoredField, definition: FieldDefinition, texts: TextsByHash
    ) -> None:
        """Store `definition`, and evaluate `texts`, which are all of the field's, under it."""
        self._delete_by_keys(field_values.c.term_hash, texts)
        self._update_field(field.id, **definition._asdict(), **_ZERO_COUNTS, is_ambiguous=False)
        emptied_field = replace(field, term_counts=dict.fromkeys(TermStatus, 0), is_ambiguous=False)
        self._insert_terms(emptied_field, definition, texts, map(parse_field_text, texts.values()))

    def _insert_terms(
        self,
        field: StoredField,
        definition: FieldDefinition,
        texts: TextsByHash,
        values: Iterable[ParsedValue],
    ) -> None:
        definition = definition.with_default_notation(self._notation)
        flat_values, counts = list[object](), Counter[str]()
        for (term_hash, text), parsed in zip(texts.items(), values, strict=True):
            status, value, utc_value = evaluate_value(definition, parsed)
            flat_values += term_hash, field.id, str(text), isinstance(text, NumericString)
            flat_values += str(status), value, utc_value
            counts[status] += 1
        self._insert_flat_values(field_values, flat_values)
        self._add_to_counts({field.id: counts})
        if ambiguous_count := counts[TermStatus.AMBIGUOUS]:
            total_count = field.comparable_count + len(texts) - counts[TermStatus.TEXT]
            # An edit or an upload adds one value, which must not block the filters of all others.
            is_ambiguous = ambiguous_count > max(1, _MAX_AMBIGUOUS_FRACTION * total_count) or (
                not field.value_count and 2 * ambiguous_count >= total_count
            )
            if is_ambiguous or not field.term_counts[TermStatus.AMBIGUOUS]:
                self._update_field(field.id, is_ambiguous=is_ambiguous)

    def _add_to_counts(self, deltas_by_field: Mapping[int, Counter[str]]) -> None:
        rows = (
            {"target_id": field_id} | {f"{status}_delta": deltas[status] for status in TermStatus}
            for field_id, deltas in deltas_by_field.items()
        )
        self._execute_many(_ADD_TO_COUNTS, rows)


def _parse_sample(texts: list[str]) -> list[ParsedValue]:
    if len(texts) > _SAMPLE_SIZE:  # A fixed stride could coincide with a period of the rows.
        texts = random.Random(0).sample(texts, _SAMPLE_SIZE)
    return list(map(parse_field_text, texts))
