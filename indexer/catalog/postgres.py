"""The PostgreSQL backend. It keeps no session state, so it works behind a transaction pooler."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from serupa.errors import CatalogUnavailableError, InvalidValueError, SerupaError
from serupa.indexer.catalog.backend import (
    POOL_OPTIONS,
    DatabaseBackend,
    IndexerRunningError,
    LockCheck,
)
from serupa.messages import Message, OptionRef

# The keys of the advisory locks.
_INDEXER_LOCK_KEY = 0x5E7A_0001
_MIGRATION_LOCK_KEY = 0x5E7A_0002

_UNTRANSLATABLE_CHARACTER_SQLSTATE = "22P05"
_DISABLE_TRANSACTION_TIMEOUTS = sa.text(
    "SELECT set_config(name, '0', true) FROM pg_settings "
    "WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')"
)


class PostgresBackend(DatabaseBackend):
    location_argument = Message(OptionRef("database_url"))

    def __init__(self, database_url: str) -> None:
        try:
            url = sa.make_url(database_url)
            if url.get_backend_name() not in ("postgresql", "postgres"):
                raise ValueError(url.drivername)
            timeouts = {
                "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT") or "3",
                "tcp_user_timeout": "10000",
            }
            self.write_engine = sa.create_engine(
                url.set(drivername="postgresql+psycopg", query={**timeouts, **url.query}),
                pool_pre_ping=True,
                connect_args={"client_encoding": "utf8", "prepare_threshold": None},
                **POOL_OPTIONS,
            )
        except sa.exc.ArgumentError, ValueError:
            raise InvalidValueError(
                "database_url", "Expected a URL such as postgresql://user:password@host/database."
            ) from None
        except ImportError:
            raise SerupaError(
                "PostgreSQL needs the psycopg driver; install Serupa with the `postgres` extra."
            ) from None
        self.name = f"the database {url.database}"
        # PostgreSQL implements REPEATABLE READ as snapshot isolation.
        self.read_engine = self.write_engine.execution_options(isolation_level="REPEATABLE READ")

    def prepare_database(self) -> None:
        """Check the encoding. The administrator creates the database itself."""
        with self.read_engine.connect() as connection:
            encoding = connection.scalar(sa.text("SHOW server_encoding"))
        if encoding not in ("UTF8", "SQL_ASCII"):  # SQL_ASCII stores UTF-8 bytes unchanged.
            raise SerupaError(
                f"The encoding of {self.name} is {encoding}, which can't represent all of Unicode; "
                "use a database created with ENCODING 'UTF8'."
            )

    def translate_error(self, error: BaseException) -> CatalogUnavailableError:
        if getattr(error, "sqlstate", None) == _UNTRANSLATABLE_CHARACTER_SQLSTATE:
            remedy = "copy the collection to a database created with ENCODING 'UTF8'"
            return CatalogUnavailableError(
                f"The encoding of {self.name} can't represent this text ({error}); {remedy}.",
                f"can't represent this text; {remedy}",
            )
        return super().translate_error(error)

    def migrate_schema(
        self, upgrade: Callable[[sa.Connection], None], *, in_place: bool = True
    ) -> None:
        with self.write_engine.begin() as connection:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK_KEY)))
            upgrade(connection)

    @contextmanager
    def acquire_indexer_lock(self) -> Iterator[LockCheck]:
        """Hold a transaction-level advisory lock: a pooler pins a session only in a transaction."""
        connection = self.write_engine.connect()

        def check_lock() -> None:
            try:
                connection.exec_driver_sql("SELECT 1")
            except sa.exc.SQLAlchemyError:
                raise SerupaError(
                    "The connection that held the indexer lock was closed, for example by a "
                    "pooler's idle_transaction_timeout; run again to resume."
                ) from None

        try:
            connection.execute(_DISABLE_TRANSACTION_TIMEOUTS)
            lock_query = sa.select(sa.func.pg_try_advisory_xact_lock(_INDEXER_LOCK_KEY))
            if not connection.scalar(lock_query):
                raise IndexerRunningError
            check_lock()  # Also releases the last statement's snapshot, which would block VACUUM.
            yield check_lock
        finally:
            with suppress(sa.exc.SQLAlchemyError):
                connection.close()
