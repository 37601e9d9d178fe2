"""Facet counts: the number of matching images for each value of a field."""

from collections import Counter

import sqlalchemy as sa

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.schema import field_values, filter_postings, images
from serupa.indexer.filtering.filters import MATCH_ALL, Filter
from serupa.indexer.filtering.parser import FieldResolver
from serupa.indexer.filtering.sql import build_prefilter, suppress_index
from serupa.indexer.filtering.stored_fields import StoredField

_TABLE_SCAN_THRESHOLD = 0.05
"""The fraction of all field values above which one field's values are read by a table scan."""


def count_field_values(
    reader: CatalogReader, field_name: str, image_filter: Filter, limit: int
) -> dict[str, int]:
    """Return the `limit` most frequent values among the matching images. Ties sort by text."""
    resolver = FieldResolver(reader.fields, image_filter.public_fields)
    field, count = resolver.resolve_field(field_name, "field"), sa.func.count()
    if field is None:
        text = images.c.label
        query = sa.select(text, count).where(text.is_not(None)).group_by(text)
        predicates = reader.compile_filter(image_filter)
        query = query.where(*build_prefilter(predicates, reader.connection))
    else:
        text = field_values.c.text
        query = sa.select(text, count).join_from(
            field_values, filter_postings, field_values.c.term_hash == filter_postings.c.term_hash
        )
        query = query.where(_build_field_condition(reader, field))
        query = query.group_by(field_values.c.term_hash)
        if image_filter != MATCH_ALL:
            matching_ids = reader.build_image_id_query(image_filter).correlate(None)
            query = query.where(filter_postings.c.image_id.in_(matching_ids))
    counts = Counter[str]()
    for value, image_count in reader.connection.execute(
        query.order_by(count.desc(), text).limit(limit)
    ):
        counts[value] += image_count  # A number and a string may have the same text.
    return dict(counts.most_common())


def _build_field_condition(reader: CatalogReader, field: StoredField) -> sa.ColumnElement[bool]:
    # Through the index on `field_id`, SQLite would read the postings in random order.
    total_count = sum(other.value_count for other in reader.fields.values())
    is_large = field.value_count > _TABLE_SCAN_THRESHOLD * total_count
    if is_large and reader.connection.dialect.name == "sqlite":
        return suppress_index(field_values.c.field_id) == field.id
    return field_values.c.field_id == field.id
