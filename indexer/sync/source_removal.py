"""Removes a source from a collection."""

from serupa.errors import InvalidValueError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.records import RemovalReason
from serupa.indexer.catalog.sources import delete_source, get_stored_sources
from serupa.indexer.sync.linking import remove_missing_images, remove_source_images
from serupa.progress import ProgressReporter, track_progress


def remove_source(catalog: Catalog, name: str, progress: ProgressReporter) -> int:
    """Remove a source and return its image count. Only adding it again restores its images."""
    catalog.require_collection()
    with catalog.acquire_indexer_lock():
        with catalog.read_transaction() as reader:
            configs = {
                source.config.name: source.config for source in get_stored_sources(reader).values()
            }
            if name not in configs:
                names = ", ".join(configs) or "none"
                raise InvalidValueError(
                    "source", f"There is no {name!r}; the sources are: {names}."
                )
            prefixes = [configs[name].source_prefix]
            image_ids = [
                record.image_id
                for record in reader.files.list_by_sources(prefixes)
                if record.image_id
            ]
        remove_missing_images(
            catalog, track_progress(image_ids, "Removing", len(image_ids), progress)
        )
        with catalog.write_transaction() as writer:
            records = writer.files.list_by_sources(prefixes)
            undeleted_ids = [record.image_id for record in records if record.image_id]
            remove_source_images(writer, undeleted_ids, RemovalReason.MISSING)
            writer.files.delete_by_paths(record.qualified_path for record in records)
            delete_source(writer, configs[name])
    return len(image_ids) + len(undeleted_ids)
