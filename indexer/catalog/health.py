"""Runs a service's periodic integrity checks, and reports their result to the readiness probe."""

import threading
import time
from collections.abc import Hashable

from serupa.errors import CatalogCorruptError
from serupa.indexer.catalog.database import Catalog

_COOLDOWN_FACTOR = 100
"""The delay after a check, as a multiple of the check's CPU time."""
_FIRST_CHECK_TIMEOUT_SECONDS = 1


class CatalogHealthMonitor:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._checked_version: Hashable = object()
        self._was_intact = False
        self._next_check_time = 0.0
        self._startup_done = threading.Event()

    def run_check(self) -> None:
        """Check the catalog's integrity if its storage has changed, at a duty cycle of about 1%."""
        storage_version = self._catalog.backend.get_storage_version()
        # CPU time, because contention would inflate the elapsed time and so the cooldown.
        start_cpu_time = time.thread_time()
        is_throttled = (
            time.monotonic() < self._next_check_time and not self._catalog.corruption_error
        )
        # A read of a file that was then replaced can fail after its replacement passed the check.
        has_new_error = self._was_intact and self._catalog.corruption_error
        if (storage_version == self._checked_version and not has_new_error) or is_throttled:
            return
        try:
            self._catalog.check_integrity()
            self._checked_version, self._was_intact = storage_version, True
        except CatalogCorruptError:
            self._checked_version, self._was_intact = storage_version, False
            raise
        finally:
            cpu_seconds = time.thread_time() - start_cpu_time
            self._next_check_time = time.monotonic() + cpu_seconds * _COOLDOWN_FACTOR
            self._startup_done.set()

    def raise_if_unhealthy(self) -> None:
        """Raise if the catalog is corrupt or unreadable.

        If the first check outlasts the timeout, the catalog counts as intact until the check ends.
        """
        self._startup_done.wait(_FIRST_CHECK_TIMEOUT_SECONDS)
        self._startup_done.set()
        if corruption_error := self._catalog.corruption_error:
            raise corruption_error.with_traceback(None)
        with self._catalog.read_transaction() as reader:
            reader.get_revision_token(reader.state.revision)
