"""Publishes an indexer's progress through the catalog, for services in other processes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from serupa.errors import SerupaError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.schema import indexing_progress
from serupa.progress import ProgressReporter

_HEARTBEAT_INTERVAL_SECONDS = 1
_HEARTBEAT_TTL_SECONDS = 60
"""An older row is ignored: its indexer is assumed to have been killed."""


@dataclass
class Activity:
    """The progress of a running indexer: `done` of the `total` items of `stage`."""

    stage: str
    done: int
    total: int


def get_indexing_progress(reader: CatalogReader) -> Activity | None:
    query = sa.select(*indexing_progress.c["stage", "done", "total"]).where(
        indexing_progress.c.updated_at > int(time.time()) - _HEARTBEAT_TTL_SECONDS
    )
    row = reader.connection.execute(query).first()
    return Activity(*row) if row else None


@contextmanager
def publish_progress(catalog: Catalog, progress: ProgressReporter) -> Iterator[ProgressReporter]:
    """Yield a reporter that calls `progress`, while a thread stores its latest report periodically.

    A run that is shorter than the heartbeat interval writes nothing.
    """
    latest: Activity | None = None
    stop_event = threading.Event()

    def report_progress(stage: str, done: int, total: int) -> None:
        nonlocal latest
        latest = Activity(stage, done, total)
        progress(stage, done, total)

    def run_heartbeat() -> None:
        has_published = False
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            if latest and (has_published or latest.done < latest.total):
                has_published = True
                _store_progress(catalog, latest)
        if has_published:
            _store_progress(catalog, None)

    heartbeat_thread = threading.Thread(target=run_heartbeat, daemon=True)
    heartbeat_thread.start()
    try:
        yield report_progress
    finally:
        stop_event.set()
        heartbeat_thread.join()


def _store_progress(catalog: Catalog, activity: Activity | None) -> None:
    """Replace the stored row, or delete it if `activity` is None. Failures are ignored."""
    with suppress(SerupaError), catalog.open_unversioned_transaction() as connection:
        connection.execute(indexing_progress.delete())
        if activity:
            row = asdict(activity) | {"updated_at": int(time.time())}
            connection.execute(indexing_progress.insert(), row)
