"""Batching of transactions and of SQL statements."""

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any

import sqlalchemy as sa

COMMIT_BATCH_SIZE = 1000
MAX_SQL_PARAMETERS = 5000
_COMMIT_INTERVAL_SECONDS = 0.5
_ROWS_PER_INSERT = 500

KEYS_PARAMETER = sa.bindparam("keys", expanding=True, type_=sa.types.NullType())


def iter_commit_batches[T](items: Iterable[T]) -> Iterator[list[T]]:
    """Yield batches bounded in size and time, so results appear soon and a crash loses few."""
    batch: list[T] = []
    deadline = time.monotonic() + _COMMIT_INTERVAL_SECONDS
    for item in items:
        batch.append(item)
        if len(batch) >= COMMIT_BATCH_SIZE or time.monotonic() >= deadline:
            yield batch
            batch, deadline = [], time.monotonic() + _COMMIT_INTERVAL_SECONDS
    if batch:
        yield batch


class BatchExecutor:
    """Runs statements on one connection, in batches that fit the database's parameter limit."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection

    def _select_by_keys(
        self, query: sa.Executable, keys: Iterable[Any], **parameters: int
    ) -> list[Any]:
        """Bind each batch of `keys` to the `KEYS_PARAMETER` of `query`, and return all rows."""
        results = (
            self.connection.execute(query, {"keys": batch, **parameters})
            for batch in batched(keys, MAX_SQL_PARAMETERS)
        )
        return [row for result in results for row in result.all()]

    def _execute_many(self, statement: sa.Executable, rows: Iterable[Mapping[str, Any]]) -> None:
        for batch in batched(rows, MAX_SQL_PARAMETERS):
            self.connection.execute(statement, batch)

    def _insert_rows(self, table: sa.Table, rows: Iterable[Mapping[str, Any]]) -> None:
        self._execute_many(table.insert(), rows)

    def _insert_flat_values(self, table: sa.Table, values: list[Any]) -> None:
        """Insert numbers and strings in row-major order, bypassing SQLAlchemy's slow binding."""
        # OR FAIL avoids SQLite's statement journal; an error rolls back the transaction anyway.
        is_sqlite = self.connection.dialect.name == "sqlite"
        insert, placeholder = ("INSERT OR FAIL", "?") if is_sqlite else ("INSERT", "%s")
        column_names = ", ".join(f'"{column.name}"' for column in table.c)
        column_count = len(table.c)
        row_template = f"({', '.join([placeholder] * column_count)})"
        for batch in batched(values, _ROWS_PER_INSERT * column_count):
            rows = ", ".join([row_template] * (len(batch) // column_count))
            self.connection.exec_driver_sql(
                f"{insert} INTO {table.name} ({column_names}) VALUES {rows}", batch
            )

    def _delete_by_keys(self, column: sa.Column[Any], keys: Iterable[Any]) -> None:
        for batch in batched(keys, MAX_SQL_PARAMETERS):
            self.connection.execute(
                column.table.delete().where(column.in_(KEYS_PARAMETER)), {"keys": batch}
            )
