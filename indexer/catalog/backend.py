"""The interface that hides the differences between SQLite and PostgreSQL."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa

from serupa.errors import CatalogUnavailableError, SerupaError
from serupa.messages import Message

POOL_OPTIONS: dict[str, Any] = {"pool_size": 8, "max_overflow": -1}

LockCheck = Callable[[], None]
"""Raises SerupaError if the indexer lock has been lost."""


class IndexerRunningError(SerupaError):
    """Another thread or process holds the indexer lock."""

    def __init__(
        self, message: str = "Another indexer is running on this collection; wait until it ends."
    ) -> None:
        super().__init__(message)


class DatabaseBackend:
    """The base class of the backends. A method with an empty body is an optional hook."""

    name: str
    """The database's name in messages. It never contains a password."""
    location_argument: Message
    """A reference to the option that selects a collection on this backend."""
    read_engine: sa.Engine
    """Its transactions have snapshot isolation."""
    write_engine: sa.Engine

    def prepare_database(self) -> None:
        """Prepare the database for its first migration."""
        raise NotImplementedError

    def acquire_indexer_lock(self) -> AbstractContextManager[LockCheck]:
        """Hold the lock until the block or the process exits, or raise IndexerRunningError."""
        raise NotImplementedError

    def close(self) -> None:
        self.read_engine.dispose()
        self.write_engine.dispose()

    def has_database(self) -> bool:
        return True

    def translate_error(self, error: BaseException) -> CatalogUnavailableError:
        """Convert the driver's `error` to one for the user."""
        cause = str(error).partition("\n")[0]
        return CatalogUnavailableError(
            f"The catalog in {self.name} is unavailable ({cause}); check that it is reachable and "
            "writable, and that its disk has free space."
        )

    def migrate_schema(
        self, upgrade: Callable[[sa.Connection], None], *, in_place: bool = True
    ) -> None:
        """Run `upgrade` in one transaction, excluding other processes.

        With `in_place=False`, migrate a temporary copy instead, if the backend supports that.
        """
        raise NotImplementedError

    @property
    def uses_migrated_copy(self) -> bool:
        """Whether reads go to a migrated copy, while the database keeps an older format."""
        return False

    def check_target_empty(self) -> None:
        """Raise if a copy to this location would be written among unrelated files."""

    def check_integrity(self, connection: sa.Connection) -> None:
        """Raise CatalogCorruptError if the storage is corrupt."""

    def get_storage_version(self) -> Hashable:
        """Return a value that changes whenever the storage may have been corrupted or repaired."""

    def detect_external_changes(self) -> None:
        """Discard connections that another process has invalidated. Runs before a transaction."""

    def checkpoint_wal(self) -> None:
        """Run a WAL checkpoint. Called between write transactions."""

    def reclaim_space(self) -> None:
        """Release free pages that the database doesn't release automatically."""

    def quarantine_database(self) -> None:
        """Rename corrupt storage, so that a new database can be created at its location."""
