"""Stores a collection's sources, each with its latest metadata table."""

import json
import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from serupa.indexer.catalog.files import QUALIFIED_PATH, build_prefix_condition
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.schema import files, images, metadata_tables, sources
from serupa.indexer.catalog.writer import CatalogWriter
from serupa.indexer.metadata.header import ColumnMapping, to_tuple
from serupa.indexer.metadata.rows import MetadataTable
from serupa.indexer.sources.scan import SourceMap
from serupa.indexer.sources.source import SourceConfig, SourceType

_SELECT_SOURCES = sa.select(
    *sources.c[SourceConfig._fields],
    *sources.c["blocked_up_to_image_id", "metadata_table_id", "column_mapping"],
).order_by(sources.c.source_prefix)


class StoredSource(NamedTuple):
    config: SourceConfig
    blocked_up_to_image_id: int | None = None
    """While a safety check blocks removals or changes: the last image id from before the block."""
    metadata_table_id: int | None = None
    column_mapping: ColumnMapping = ColumnMapping()


def get_stored_sources(reader: CatalogReader) -> dict[bytes, StoredSource]:
    """Return the sources keyed and sorted by prefix, so the collection's first source is first."""
    stored_sources = map(_to_stored_source, reader.connection.execute(_SELECT_SOURCES))
    return {source.config.source_prefix: source for source in stored_sources}


def _to_stored_source(row: Sequence[Any]) -> StoredSource:
    *config_values, blocked_up_to_image_id, metadata_table_id, mapping_json = row
    config = SourceConfig(*config_values)
    config = config._replace(source_type=SourceType(config.source_type))
    mapping = ColumnMapping(**json.loads(mapping_json))
    mapping = mapping._replace(paths=to_tuple(mapping.paths), lists=to_tuple(mapping.lists))
    return StoredSource(config, blocked_up_to_image_id, metadata_table_id, mapping)


def open_sources(reader: CatalogReader, *, retry_enabled: bool = True) -> SourceMap:
    return SourceMap.from_configs(
        (source.config for source in get_stored_sources(reader).values()), retry_enabled
    )


def count_images_by_source(reader: CatalogReader) -> dict[str | None, int]:
    query = sa.select(images.c.source, sa.func.count()).group_by(images.c.source)
    return dict(reader.connection.execute(query).all())


def list_row_bindings(
    reader: CatalogReader, source_prefixes: Collection[bytes]
) -> list[tuple[str, bytes, str | None]]:
    """Return `(row_name, qualified_path, key)` for the sources' images that have a row, by id."""
    query = sa.select(images.c.row_name, QUALIFIED_PATH, images.c.key).where(
        images.c.id == files.c.image_id,
        images.c.row_name.is_not(None),
        sa.or_(*map(build_prefix_condition, source_prefixes)),
    )
    return list(reader.connection.execute(query.order_by(images.c.id)).all())


def load_metadata_table(reader: CatalogReader, table_id: int) -> MetadataTable:
    query = sa.select(metadata_tables.c.content).where(metadata_tables.c.id == table_id)
    return MetadataTable.from_json(reader.connection.execute(query).scalar_one())


def is_metadata_table_stored(
    reader: CatalogReader, source_prefixes: Collection[bytes], table: MetadataTable
) -> bool:
    """Return whether each of the sources already has `table` and its column mapping."""
    stored_sources = get_stored_sources(reader)
    table_ids = {
        source.metadata_table_id
        if source and source.column_mapping == table.column_mapping
        else None
        for source in map(stored_sources.get, source_prefixes)
    }
    query = sa.select(metadata_tables.c.content).where(metadata_tables.c.id == sa.bindparam("id"))
    return all(
        table_id and reader.connection.scalar(query, {"id": table_id}) == table.to_json()
        for table_id in table_ids
    )


def upsert_source(writer: CatalogWriter, config: SourceConfig) -> None:
    update = sources.update().where(sources.c.source_prefix == config.source_prefix)
    if not writer.connection.execute(update.values(config._asdict())).rowcount:
        writer.connection.execute(sources.insert(), config._asdict())


def set_blocked_up_to(writer: CatalogWriter, source_prefix: bytes, image_id: int | None) -> None:
    update = sources.update().where(sources.c.source_prefix == source_prefix)
    writer.connection.execute(update.values(blocked_up_to_image_id=image_id))


def store_metadata_table(
    writer: CatalogWriter, source_prefixes: Collection[bytes], table: MetadataTable
) -> None:
    table_id, mapping_json = 1 + secrets.randbits(31), json.dumps(table.column_mapping._asdict())
    writer.connection.execute(
        metadata_tables.insert(), {"id": table_id, "content": table.to_json()}
    )
    update = sources.update().where(sources.c.source_prefix.in_(source_prefixes))
    writer.connection.execute(
        update.values(metadata_table_id=table_id, column_mapping=mapping_json)
    )
    _delete_unreferenced_metadata_tables(writer)


def delete_source(writer: CatalogWriter, config: SourceConfig) -> None:
    writer.connection.execute(
        sources.delete().where(sources.c.source_prefix == config.source_prefix)
    )
    writer.tombstones.mark_source_removed(config.name, config.location)
    _delete_unreferenced_metadata_tables(writer)


def _delete_unreferenced_metadata_tables(writer: CatalogWriter) -> None:
    is_referenced = sa.exists().where(sources.c.metadata_table_id == metadata_tables.c.id)
    writer.connection.execute(metadata_tables.delete().where(~is_referenced))
