"""Copies a whole catalog from one database to another."""

from collections.abc import Callable

import sqlalchemy as sa

from serupa.errors import CatalogCorruptError, SerupaError
from serupa.indexer.catalog import schema
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.messages import OptionRef
from serupa.progress import ProgressReporter, track_progress

_COPY_BATCH_SIZE = 200


def copy_catalog(
    source: Catalog,
    target: Catalog,
    replace: bool,
    progress: ProgressReporter,
    before_commit: Callable[[CatalogReader], object],
) -> int:
    """Copy one snapshot of `source` to `target` atomically, and return the number of images."""
    source.require_collection(in_place=False)  # A backup must stay usable for a downgrade.
    source.check_integrity()
    target.backend.check_target_empty()
    tables = [table for table in schema.catalog_metadata.sorted_tables if table is not schema.state]
    with target.acquire_indexer_lock():
        last_image_id = _prepare_target(target, replace)
        with source.read_transaction() as reader, target.write_transaction() as writer:
            old_state = writer.state
            # Update the row instead of replacing it: in PostgreSQL, other writers wait on its lock.
            writer.set_state(**reader.state._asdict())
            for table in track_progress(tables, "Copying", len(tables), progress):
                _copy_table(table, reader.connection, writer.connection)
            # Revisions stay monotonic, and no upload reuses an id that a client has seen.
            writer.increment_revision(above=old_state.revision)
            last_image_id = max(last_image_id, old_state.last_image_id, writer.state.last_image_id)
            last_feedback_id = max(old_state.last_feedback_id, writer.state.last_feedback_id)
            writer.update_encoder_config(
                last_image_id=last_image_id, last_feedback_id=last_feedback_id
            )
            before_commit(writer)
            image_count = reader.count_images()
        target.compact()
    return image_count


def _copy_table(table: sa.Table, source: sa.Connection, target: sa.Connection) -> None:
    target.execute(table.delete())
    query = sa.select(table).execution_options(yield_per=_COPY_BATCH_SIZE)
    for batch in source.execute(query).partitions():
        rows = [dict(zip(table.c.keys(), row, strict=True)) for row in batch]
        target.execute(table.insert(), rows)


def _prepare_target(target: Catalog, replace: bool) -> int:
    """Create the tables of `target`. Return its `last_image_id`, or 0 if that is unreadable."""
    last_image_id = 0
    try:
        if target.open() and not replace:
            raise SerupaError(
                t"There is a collection in {target.backend.name}; copy to an empty location, or "
                t"add {OptionRef('replace', True)} to overwrite it."
            )
        target.create()
        with target.read_transaction() as reader:
            last_image_id = reader.state.last_image_id
        target.check_integrity()
    except CatalogCorruptError:
        if not replace:
            raise
        target.backend.quarantine_database()
        target.create()
    return last_image_id
