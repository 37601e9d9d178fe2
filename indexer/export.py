"""Turns records into the rows of a table, and encodes that table as CSV or Parquet."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from serupa.indexer.catalog.records import ImageRecord
from serupa.indexer.field_definitions import FieldFacts
from serupa.indexer.metadata.export_format import RECORD_COLUMNS, escape_formula, get_column_name
from serupa.indexer.metadata.fields import (
    Metadata,
    get_value_strings,
    join_value_strings,
    normalize_field_name,
)
from serupa.indexer.search.results import SearchHit

ExportFormat = Literal["csv", "parquet"]

_RESULT_COLUMNS = ("rank", "distance", "plain_distance")
_ROW_GROUP_BYTES = 32 << 20


class ExportableRecord(Protocol):
    """A record with metadata, and with an attribute for each of `RECORD_COLUMNS`."""

    @property
    def metadata(self) -> Metadata: ...


class ExportBatch(NamedTuple):
    """A batch of rows. The vectors and the neighbors are empty unless the schema has them."""

    images: list[ImageRecord]
    vectors: np.ndarray
    neighbors: list[list[SearchHit]]


class ExportSchema(NamedTuple):
    """The columns of an export. A `dimension` or `neighbor_count` of 0 leaves those out."""

    fields: list[FieldFacts]
    dimension: int = 0
    neighbor_count: int = 0

    @property
    def columns(self) -> list[str]:
        """The record's column names. A field that is named like another column gets a prefix."""
        names = [field.name for field in self.fields]
        return [*RECORD_COLUMNS, *map(get_column_name, names)]

    def build_row(self, image: ExportableRecord) -> list[Any]:
        values = {normalize_field_name(name): value for name, value in image.metadata.items()}
        field_cells = (values.get(normalize_field_name(field.name)) for field in self.fields)
        return [*(getattr(image, column) for column in RECORD_COLUMNS), *field_cells]


def build_result_rows(results: Iterable[ExportableRecord], schema: ExportSchema) -> list[list[Any]]:
    """Return a header row, and then a row for each search result."""
    rows = (
        [*(getattr(result, name) for name in _RESULT_COLUMNS), *schema.build_row(result)]
        for result in results
    )
    return [[*_RESULT_COLUMNS, *schema.columns], *rows]


def format_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_cell, row) for row in rows)
    return text.getvalue()


def _escape_cell(cell: Any) -> Any:
    return escape_formula(cell) if isinstance(cell, str | list) else cell


def encode_table(
    batches: Iterable[ExportBatch], schema: ExportSchema, export_format: ExportFormat
) -> Iterator[bytes]:
    """Yield the file in chunks, so that memory doesn't grow with the number of rows."""
    return (_encode_csv if export_format == "csv" else _encode_parquet)(batches, schema)


def _encode_csv(batches: Iterable[ExportBatch], schema: ExportSchema) -> Iterator[bytes]:
    ranks = range(1, schema.neighbor_count + 1)
    header = schema.columns + [
        f"{name}_{rank}" for rank in ranks for name in ("neighbour", "distance")
    ]
    # The byte order mark tells Excel that this is UTF-8.
    yield format_csv([header + [f"vector_{index}" for index in range(schema.dimension)]]).encode(
        "utf-8-sig"
    )
    for batch in batches:
        rows = []
        for image, vector, hits in zip(*batch, strict=True):
            neighbor_cells = [cell for hit in hits for cell in (hit.image.id, hit.distance)]
            padding = [None] * (2 * schema.neighbor_count - len(neighbor_cells))
            rows.append([*schema.build_row(image), *neighbor_cells, *padding, *vector])
        yield format_csv(rows).encode()


class _ChunkBuffer(io.RawIOBase):
    """A write-only file whose bytes can be streamed out as they arrive."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def drain(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def _encode_parquet(batches: Iterable[ExportBatch], schema: ExportSchema) -> Iterator[bytes]:
    import pyarrow as pa  # Slow to load, and seldom needed.
    from pyarrow import parquet

    text_type, integer_type = pa.string(), pa.int64()
    column_types = [
        integer_type,
        text_type,
        text_type,
        text_type,
        integer_type,
        integer_type,
        pa.bool_(),
        text_type,
    ]
    column_types += [
        pa.list_(text_type) if field.has_lists else text_type for field in schema.fields
    ]
    columns = dict(zip(schema.columns, column_types, strict=True))
    if schema.neighbor_count:
        columns |= {"neighbours": pa.list_(integer_type), "distances": pa.list_(pa.float64())}
    if schema.dimension:
        columns["vector"] = pa.list_(pa.float32(), schema.dimension)
    arrow_schema, buffer = pa.schema(columns), _ChunkBuffer()

    def to_record_batch(batch: ExportBatch) -> Any:
        arrays = []
        for column_type, cells in zip(
            column_types, zip(*map(schema.build_row, batch.images), strict=True), strict=True
        ):
            if column_type in (text_type, pa.list_(text_type)):
                convert = join_value_strings if column_type == text_type else get_value_strings
                cells = tuple(None if cell is None else convert(cell) for cell in cells)
            arrays.append(pa.array(cells, column_type))
        if schema.neighbor_count:
            arrays.append([[hit.image.id for hit in hits] for hits in batch.neighbors])
            arrays.append([[hit.distance for hit in hits] for hits in batch.neighbors])
        if schema.dimension:
            arrays.append(
                pa.FixedSizeListArray.from_arrays(batch.vectors.ravel(), schema.dimension)
            )
        return pa.record_batch(arrays, schema=arrow_schema)

    with parquet.ParquetWriter(buffer, arrow_schema, use_dictionary=schema.columns) as writer:
        pending, pending_bytes = [], 0
        for batch in batches:
            pending.append(to_record_batch(batch))
            pending_bytes += pending[-1].nbytes
            if pending_bytes > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(pending))
                pending, pending_bytes = [], 0
            yield buffer.drain()
        if pending:
            writer.write_table(pa.Table.from_batches(pending))
    yield buffer.drain()
