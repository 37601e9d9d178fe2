"""Opens and migrates a catalog, and manages its transactions and locks."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import sqlalchemy as sa

from serupa import migrations
from serupa.errors import CatalogCorruptError, CatalogUnavailableError, SerupaError
from serupa.indexer.catalog import schema
from serupa.indexer.catalog.backend import DatabaseBackend, IndexerRunningError, LockCheck
from serupa.indexer.catalog.postgres import PostgresBackend
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.sqlite import SqliteBackend
from serupa.indexer.catalog.writer import CatalogWriter
from serupa.indexer.filtering.inverted_index import FILTER_INDEX_VERSION
from serupa.messages import CommandRef

_LOCK_ATTEMPT_COUNT = 15
_LOCK_RETRY_SECONDS = 0.2
_VERSION_TABLE = sa.Table(
    "alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)
_REQUIRED_TABLE_NAMES = {_VERSION_TABLE.name, "state", "spaces", "contents"}
"""The tables that exist in every catalog format."""


def _create_schema(connection: sa.Connection) -> None:
    """Create the latest schema directly, because Alembic is slow to import."""
    for metadata in (schema.catalog_metadata, _VERSION_TABLE.metadata):
        metadata.create_all(connection, checkfirst=False)
    counters = (
        "revision",
        "last_image_id",
        "last_content_id",
        "deleted_content_count",
        "last_edit_revision",
    )
    connection.execute(schema.state.insert().values(id=1, **dict.fromkeys(counters, 0)))
    connection.execute(_VERSION_TABLE.insert().values(version_num=migrations.REVISIONS[-1]))


def _upgrade_schema(connection: sa.Connection) -> None:
    """Create or migrate the tables, and upgrade the inverted index if it is outdated."""
    if sa.inspect(connection).has_table(_VERSION_TABLE.name):
        migrations.upgrade(connection)
    else:
        _create_schema(connection)
    writer = CatalogWriter(connection)
    if writer.state.filter_index_version < FILTER_INDEX_VERSION:
        writer.filter_index.upgrade_index(writer.state.filter_index_version)
        writer.set_state(filter_index_version=FILTER_INDEX_VERSION)


class Catalog:
    """The catalog in the PostgreSQL database at `database_url`, or else in `directory`."""

    def __init__(self, directory: Path, database_url: str | None = None) -> None:
        self.backend: DatabaseBackend = (
            PostgresBackend(database_url) if database_url else SqliteBackend(directory)
        )
        # Threads block on this lock, instead of polling in SQLite's busy handler.
        self._write_lock = threading.Lock()
        self._lock_checks: dict[int, LockCheck] = {}
        """Keyed by the id of the thread that holds the indexer lock."""
        self.corruption_error: CatalogCorruptError | None = None
        """The latest corruption error since the last successful integrity check."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, *, in_place: bool = True) -> bool:
        """Migrate the schema if it is outdated, and return whether a collection exists."""
        if not self.backend.has_database() or (version := self._get_schema_version()) is None:
            return False
        if version != migrations.REVISIONS[-1]:
            self._migrate_schema(in_place=in_place)
        with self.read_transaction() as reader:
            return reader.state.default_space_id is not None

    def open_read_only(self) -> bool:
        """Like `open`, but migrate only a temporary copy, or raise if the backend can't."""
        is_outdated = self.backend.has_database() and self._get_schema_version() not in (
            None,
            migrations.REVISIONS[-1],
        )
        if is_outdated and isinstance(self.backend, PostgresBackend):
            command = CommandRef("status()", "status")
            raise SerupaError(
                t"The collection in {self.backend.name} has an older format, and reading it would "
                t"migrate it; do that first, with {command}."
            )
        return self.open(in_place=False)

    def require_collection(self, *, in_place: bool = True) -> None:
        """Like `open`, but raise CatalogUnavailableError if no collection exists."""
        if not self.open(in_place=in_place):
            command = CommandRef("Collection.index()", "index IMAGES")
            raise CatalogUnavailableError(
                t"There is no collection in {self.backend.name}; create one with {command}, or "
                t"select another with {self.backend.location_argument}."
            )

    def create(self) -> None:
        """Create the database and its tables, unless they exist."""
        with self._translate_errors():
            self.backend.prepare_database()
        if self._get_schema_version() is None:
            self._migrate_schema()

    def close(self) -> None:
        self.backend.close()

    def check_integrity(self) -> None:
        """Raise if the catalog is corrupt or lacks a column. On SQLite, this reads every page."""
        with self.read_transaction() as reader:
            self.backend.check_integrity(reader.connection)
            for table in schema.catalog_metadata.sorted_tables:
                reader.connection.execute(sa.select(table).where(sa.false()))
        self.corruption_error = None

    def checkpoint_wal(self) -> None:
        """Run a WAL checkpoint, unless a writer is active: it runs one after its commit."""
        if self._write_lock.acquire(blocking=False):
            try:
                self.backend.checkpoint_wal()
            finally:
                self._write_lock.release()

    def compact(self) -> None:
        with self._write_lock, self._translate_errors():
            self.backend.reclaim_space()

    @contextmanager
    def acquire_indexer_lock(self) -> Iterator[None]:
        """Hold the advisory lock that allows one indexer, or raise IndexerRunningError."""
        with self._translate_errors(), ExitStack() as exit_stack:
            # Retry, because a watcher periodically holds the lock for a short time.
            for remaining_attempts in reversed(range(_LOCK_ATTEMPT_COUNT)):
                try:
                    check_lock = exit_stack.enter_context(self.backend.acquire_indexer_lock())
                    break
                except IndexerRunningError:
                    if not remaining_attempts:
                        raise
                    time.sleep(_LOCK_RETRY_SECONDS)
            self._lock_checks[threading.get_ident()] = check_lock
            try:
                yield
            finally:
                del self._lock_checks[threading.get_ident()]

    @contextmanager
    def read_transaction(self) -> Iterator[CatalogReader]:
        """Yield a reader with snapshot isolation: concurrent commits are invisible to it."""
        self.backend.detect_external_changes()
        with self._translate_errors(), self.backend.read_engine.connect() as connection:
            yield CatalogReader(connection)

    @contextmanager
    def write_transaction(self) -> Iterator[CatalogWriter]:
        """Yield a writer for one new revision. Incrementing the revision serializes writers."""
        if self.backend.uses_migrated_copy:
            self._migrate_schema()
        with self._write_lock, self._translate_errors():
            self.backend.detect_external_changes()
            with self.backend.write_engine.begin() as connection:
                writer = CatalogWriter(connection)
                writer.increment_revision()
                yield writer
                if check_lock := self._lock_checks.get(threading.get_ident()):
                    check_lock()
        self.checkpoint_wal()

    @contextmanager
    def open_unversioned_transaction(self) -> Iterator[sa.Connection]:
        """Yield a write transaction without a revision, for data that isn't collection state."""
        with (
            self._write_lock,
            self._translate_errors(),
            self.backend.write_engine.begin() as connection,
        ):
            yield connection
        self.checkpoint_wal()

    def _get_schema_version(self) -> str | None:
        """Return the Alembic revision, or None if the database has no catalog table."""
        with self.read_transaction() as reader:
            table_names = set(sa.inspect(reader.connection).get_table_names())
            if not table_names & {_VERSION_TABLE.name, *schema.catalog_metadata.tables}:
                return None
            if not table_names >= _REQUIRED_TABLE_NAMES:
                raise SerupaError(
                    t"Another program has tables in {self.backend.name}; select a dedicated "
                    t"database for Serupa with {self.backend.location_argument}."
                )
            version: str | None = reader.connection.scalar(sa.select(_VERSION_TABLE))
        if version not in migrations.REVISIONS:
            raise SerupaError(
                f"The collection in {self.backend.name} was created by a newer Serupa (schema "
                f"version {version}); upgrade Serupa to open it."
            )
        return version

    def _migrate_schema(self, *, in_place: bool = True) -> None:
        with self._write_lock, self._translate_errors():
            self.backend.migrate_schema(_upgrade_schema, in_place=in_place)
        self.checkpoint_wal()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert driver errors to CatalogUnavailableError, and record any corruption."""
        try:
            try:
                yield
            except (sa.exc.DBAPIError, sqlite3.Error) as error:
                raise self.backend.translate_error(getattr(error, "orig", error)) from error
        except CatalogCorruptError as corruption_error:
            self.corruption_error = corruption_error
            raise
