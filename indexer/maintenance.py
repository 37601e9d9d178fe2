"""Keeps an open collection's in-memory state current, without making a query wait for that."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from math import inf

from serupa.errors import SerupaError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.health import CatalogHealthMonitor
from serupa.indexer.search.resource_cache import ResourceCache

REFRESH_INTERVAL_SECONDS = 0.5

log = logging.getLogger("serupa")


class Maintenance:
    """Migrates the catalog, merges or rebuilds the indexes in use, and evicts removed encoders.

    A service runs the tasks from `prepare_service` on its own threads. In any other program, a
    query starts one background refresh if the last is older than REFRESH_INTERVAL_SECONDS.
    """

    def __init__(self, catalog: Catalog, resources: ResourceCache) -> None:
        self._catalog, self._resources = catalog, resources
        self.health = CatalogHealthMonitor(catalog)
        self._next_open_check = -inf
        self._next_refresh: float | None = None
        self._thread: threading.Thread | None = None
        self._thread_lock = threading.Lock()

    def ensure_open(self) -> None:
        """Raise if there is no collection, and migrate one of an older format."""
        if time.monotonic() > self._next_open_check:
            self._catalog.require_collection()
            self._next_open_check = time.monotonic() + REFRESH_INTERVAL_SECONDS

    def refresh(self, *, preload_default: bool = False) -> None:
        """Maintain what is loaded. With `preload_default`, load the default encoder and index."""
        self._catalog.require_collection()  # A backup of an older format may have been restored.
        self._catalog.checkpoint_wal()
        self._resources.refresh(preload_default=preload_default)

    def prepare_service(self) -> list[Callable[[], None]]:
        """Load the default encoder and index, and return the tasks that the caller must repeat."""
        self.refresh(preload_default=True)
        self._next_open_check = self._next_refresh = inf
        refresh = partial(self.refresh, preload_default=True)
        return [refresh, self._resources.preload_filter_caches, self.health.run_check]

    def disable_background_refresh(self) -> None:
        """Never start a refresh, for a short-lived process that would only wait for it at exit."""
        self._next_refresh = inf

    def prepare_for_query(self) -> None:
        """Open the catalog, and start a refresh if one is due. The first query never does."""
        self.ensure_open()
        with self._thread_lock:
            now = time.monotonic()
            if self._next_refresh is None:
                self._next_refresh = now + REFRESH_INTERVAL_SECONDS
            elif now > self._next_refresh and not (self._thread and self._thread.is_alive()):
                self._next_refresh = now + REFRESH_INTERVAL_SECONDS
                self._thread = threading.Thread(target=self._try_refresh, name="serupa-refresh")
                self._thread.start()

    def wait(self) -> None:
        """Wait for the background refresh, if one is running."""
        with self._thread_lock:  # So that the thread has started.
            thread = self._thread
        if thread:
            thread.join()

    def _try_refresh(self) -> None:
        try:
            self.refresh()
        except (SerupaError, OSError) as error:
            log.warning("Refreshing the index failed, and a later search retries it: %s", error)
