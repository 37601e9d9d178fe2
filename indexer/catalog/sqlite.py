"""The SQLite backend: a catalog in one file, in write-ahead log (WAL) mode."""

import logging
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock
import sqlalchemy as sa

from serupa.errors import CatalogCorruptError, CatalogUnavailableError, SerupaError
from serupa.indexer.catalog.backend import (
    POOL_OPTIONS,
    DatabaseBackend,
    IndexerRunningError,
    LockCheck,
)
from serupa.messages import CommandRef, Message, OptionRef

CATALOG_FILE = "catalog.sqlite"

_BUSY_TIMEOUT_SECONDS = 60
_CONNECTION_PRAGMAS = """
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;  -- Without it, macOS leaves writes in the drive's cache.
    PRAGMA secure_delete = ON;
    PRAGMA journal_size_limit = 67108864;
"""
_WRITE_CACHE_PRAGMA = "PRAGMA cache_size = -98304"
_WRITE_FAILURE_CODES = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
)
_MAX_FREE_PAGE_FRACTION = 0.1
_INTEGRITY_CHECK_CACHE_FRACTION = 0.01

log = logging.getLogger("serupa")


class SqliteBackend(DatabaseBackend):
    location_argument = Message(OptionRef("collection"))

    def __init__(self, directory: Path) -> None:
        self.name = str(directory)
        self._path = directory.absolute() / CATALOG_FILE
        self._wal_path = self._path.with_name(f"{CATALOG_FILE}-wal")
        self._known_storage_version = self.get_storage_version()
        self._has_immutable_readers = False
        self._migrated_copy_path: Path | None = None
        self._detects_external_changes = True
        self._exit_stack = ExitStack()
        self.read_engine = _create_engine(self._open_read_connection, "BEGIN")
        self.write_engine = _create_write_engine(self._path)
        # With the default page cache, a large write would spill the same pages repeatedly.
        sa.event.listen(
            self.write_engine,
            "connect",
            lambda connection, _: connection.execute(_WRITE_CACHE_PRAGMA),
        )
        sa.event.listen(
            self.write_engine,
            "reset",
            lambda connection, *_: connection.execute("PRAGMA shrink_memory"),
        )

    def _open_read_connection(self) -> sqlite3.Connection:
        """Open a connection, in immutable mode if the disk is read-only or full.

        There, SQLite can't create its WAL and shared-memory files. Immutable mode needs neither,
        and is correct while the WAL is empty.
        """
        if self._migrated_copy_path:
            return _open_connection(self._migrated_copy_path, "immutable=1")
        try:
            return _open_connection(self._path, "mode=rw")
        except sqlite3.Error as error:
            if not _is_write_failure(error) or self._has_wal_data():
                raise
        self._has_immutable_readers = True
        return _open_connection(self._path, "immutable=1")

    def _has_wal_data(self) -> bool:
        try:
            return self._wal_path.stat().st_size > 0
        except OSError:
            return False

    def get_storage_version(self) -> tuple[int, ...] | None:
        try:
            stat = self._path.stat()
        except OSError:
            return None
        return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns

    def detect_external_changes(self) -> None:
        """Close pooled connections, which would keep a replaced file or a stale page cache."""
        storage_version = self.get_storage_version()
        has_changed = storage_version != self._known_storage_version or (
            self._has_immutable_readers and self._has_wal_data()
        )
        if has_changed and self._detects_external_changes:
            self._known_storage_version, self._has_immutable_readers = storage_version, False
            self.close()

    def close(self) -> None:
        self._migrated_copy_path, self._detects_external_changes = None, True
        super().close()
        self._exit_stack.close()

    def has_database(self) -> bool:
        return self._path.is_file()

    def prepare_database(self) -> None:
        if self._path.exists() and self._path.stat().st_size:
            return
        with closing(sqlite3.connect(self._path)) as connection:
            connection.execute("PRAGMA page_size = 16384")
            connection.execute("PRAGMA auto_vacuum = FULL")
            connection.execute("PRAGMA journal_mode = WAL")

    def migrate_schema(
        self, upgrade: Callable[[sa.Connection], None], *, in_place: bool = True
    ) -> None:
        """Migrate a temporary copy if `in_place` is False or the file isn't writable."""
        if in_place:
            try:
                with self.write_engine.begin() as connection:
                    upgrade(connection)
                return self.close()
            except sa.exc.DBAPIError as error:
                if self.uses_migrated_copy or not _is_write_failure(error.orig):
                    raise
        self._detects_external_changes = in_place
        return self._migrate_temporary_copy(upgrade)

    @property
    def uses_migrated_copy(self) -> bool:
        return self._migrated_copy_path is not None

    def _migrate_temporary_copy(self, upgrade: Callable[[sa.Connection], None]) -> None:
        temporary_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        copy_path = Path(self._exit_stack.enter_context(temporary_directory), CATALOG_FILE)
        log.info("%s has an older format, and is read from a temporary copy.", self.name)
        with (
            closing(self._open_read_connection()) as source,
            closing(sqlite3.connect(copy_path)) as target,
        ):
            source.backup(target)
        engine = _create_write_engine(copy_path)
        with engine.begin() as connection:
            upgrade(connection)
        engine.dispose()
        self._migrated_copy_path = copy_path
        self.read_engine.dispose()

    def checkpoint_wal(self) -> None:
        """Run a truncating WAL checkpoint, after which the database file is self-contained.

        It doesn't wait for a reader that blocks it; the next call retries.
        """
        if not self._has_wal_data():
            return
        with suppress(sqlite3.Error), self._open_autocommit_connection() as connection:
            # Only immutable connections must be reopened after this process's own checkpoint.
            keeps_connections = (
                self.get_storage_version() == self._known_storage_version
                and not self._has_immutable_readers
            )
            connection.execute("PRAGMA busy_timeout = 0")
            try:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            finally:
                connection.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_TIMEOUT_SECONDS}")
            if keeps_connections:
                self._known_storage_version = self.get_storage_version()

    def reclaim_space(self) -> None:
        """Run VACUUM if many pages are free. A format 1 file needs it once, for auto-vacuum."""
        with self._open_autocommit_connection() as connection:
            free_page_count, page_count = connection.execute(
                "SELECT * FROM pragma_freelist_count, pragma_page_count"
            ).fetchone()
            if free_page_count > _MAX_FREE_PAGE_FRACTION * page_count:
                try:
                    connection.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
                except sqlite3.OperationalError as error:
                    log.warning("The catalog could not be compacted (%s).", error)
        self.checkpoint_wal()

    @contextmanager
    def _open_autocommit_connection(self) -> Iterator[sqlite3.Connection]:
        with closing(self.write_engine.raw_connection()) as pooled_connection:
            assert isinstance(pooled_connection.dbapi_connection, sqlite3.Connection)
            yield pooled_connection.dbapi_connection

    def check_integrity(self, connection: sa.Connection) -> None:
        def run_pragma(pragma: str) -> Any:
            result = connection.exec_driver_sql(f"PRAGMA {pragma}")
            return result.scalar() if result.returns_rows else None

        # The check looks up each row in each index, so its page cache must scale with the file.
        original_cache_size = run_pragma("cache_size")
        cache_size = 100 + int(_INTEGRITY_CHECK_CACHE_FRACTION * run_pragma("page_count"))
        run_pragma(f"cache_size = {cache_size}")
        try:
            report = run_pragma("integrity_check(1)")
        finally:
            run_pragma(f"cache_size = {original_cache_size}")
        if report != "ok":
            raise self._make_corruption_error(report.splitlines()[-1])

    def translate_error(self, error: BaseException) -> CatalogUnavailableError:
        if _get_primary_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return self._make_corruption_error(str(error))
        translated = super().translate_error(error)
        if _is_write_failure(error):
            return CatalogUnavailableError(str(translated), "is inaccessible, read-only or full")
        return translated

    def _make_corruption_error(self, cause: str) -> CatalogCorruptError:
        command = CommandRef("copy_to(replace=True)", "copy BACKUP COLLECTION --replace")
        return CatalogCorruptError(
            t"The catalog in {self.name} is corrupt ({cause}); restore a backup with {command}, "
            t"or index into a new collection.",
            f"is corrupt ({cause}); restore a backup",
        )

    def quarantine_database(self) -> None:
        self.close()
        new_path = self._path.with_name(f"damaged-{time.strftime('%Y%m%d-%H%M%S')}.sqlite")
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                os.replace(f"{self._path}{suffix}", f"{new_path}{suffix}")
        log.warning("The existing catalog is corrupt, and has been kept as %s.", new_path.name)

    def check_target_empty(self) -> None:
        """Ignore hidden files, and those that remain after a catalog file is deleted."""
        ignored_prefixes = ("catalog.sqlite-", "damaged-", "vectors.", ".")
        unrelated_paths = (
            path
            for path in self._path.parent.glob("*")
            if not path.name.startswith(ignored_prefixes)
        )
        if not self.has_database() and any(unrelated_paths):
            raise SerupaError(f"{self.name} is not empty; name a new directory.")

    @contextmanager
    def acquire_indexer_lock(self) -> Iterator[LockCheck]:
        """Hold an advisory lock on a file, which can't be lost while the process runs."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._path.with_name(".indexer.lock")).acquire(blocking=False)
        except filelock.Timeout:
            raise IndexerRunningError from None
        with lock:
            yield lambda: None


def _open_connection(path: Path, uri_query: str) -> sqlite3.Connection:
    # Separators are escaped too: SQLite rejects the host name in the usual URI of a UNC path.
    connection = sqlite3.connect(
        f"file:{quote(os.fsencode(path), safe='')}?{uri_query}",
        timeout=_BUSY_TIMEOUT_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        uri=True,
    )
    try:
        connection.executescript(_CONNECTION_PRAGMAS)  # The first statement opens the WAL.
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _create_engine(connect: Callable[[], sqlite3.Connection], begin_statement: str) -> sa.Engine:
    engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool, **POOL_OPTIONS)
    # The driver would emit BEGIN only before a write, but readers need snapshot isolation too.
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin_statement))
    return engine


def _create_write_engine(path: Path) -> sa.Engine:
    return _create_engine(lambda: _open_connection(path, "mode=rw"), "BEGIN IMMEDIATE")


def _get_primary_code(error: BaseException | None) -> int:
    """Return SQLite's primary result code, which is the low byte of the extended one."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_write_failure(error: BaseException | None) -> bool:
    return _get_primary_code(error) in _WRITE_FAILURE_CODES
