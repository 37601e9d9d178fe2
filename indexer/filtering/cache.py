"""A columnar cache that evaluates filters in memory.

Each `read_*_column` function returns rows that begin with an image id. If `since_revision` is not
None, it reads only the images that were written after that revision.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import sqlalchemy as sa

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.schema import field_values, filter_postings, images
from serupa.indexer.filtering.filters import GroupKey, compute_group_key
from serupa.indexer.filtering.parser import NumericColumn, Predicate
from serupa.indexer.filtering.sql import build_postfilter, build_prefilter, suppress_index
from serupa.indexer.metadata.edits import LABEL_FIELD
from serupa.indexer.vectors.ids import is_in_dense

_CACHE_SIZE = 8
_PREFILTER_BUDGET_FRACTION = 0.25
"""Prefiltering this fraction of the images takes about as long as loading a whole column."""

ColumnReader = Callable[..., Iterable[tuple[Any, ...]]]
AllowedIdsGetter = Callable[[Iterable[GroupKey]], np.ndarray]
"""Returns the content ids of the matching images that are in none of the given groups."""


def list_modified_image_ids(reader: CatalogReader, since_revision: int) -> list[int]:
    return list(reader.connection.scalars(_select_modified_ids(since_revision)))


def read_group_column(
    reader: CatalogReader,
    since_revision: int | None,
    predicates: tuple[Predicate, ...],
    group_by: str | None,
) -> Iterable[tuple[int, int, GroupKey]]:
    """Return `(image_id, content_id, group_key)` for each image that satisfies `predicates`."""
    query = sa.select(
        images.c.id,
        images.c.content_id,
        images.c.label if group_by else sa.null(),
        images.c.metadata if group_by not in (None, LABEL_FIELD) else sa.null(),
    )
    if since_revision is None:
        query = query.where(*build_prefilter(predicates, reader.connection))
    else:
        query = query.where(images.c.revision > since_revision, *build_postfilter(predicates))
    return (
        (image_id, content_id, compute_group_key(image_id, label, metadata or {}, group_by))
        for image_id, content_id, label, metadata in _stream_rows(reader, query)
    )


def read_term_column(
    reader: CatalogReader, since_revision: int | None, term_hashes: tuple[int, ...]
) -> Iterable[tuple[int]]:
    """Return `(image_id,)` for each posting of `term_hashes`."""
    term_hash = _suppress_index_if_incremental(filter_postings.c.term_hash, since_revision)
    query = sa.select(filter_postings.c.image_id).where(term_hash.in_(term_hashes))
    return _stream_rows(reader, _restrict_to_modified(query, since_revision))


def read_numeric_column(
    reader: CatalogReader, since_revision: int | None, column: NumericColumn
) -> Iterable[tuple[int, float]]:
    """Return `(image_id, value)` for each number or date in the field."""
    query = sa.select(filter_postings.c.image_id, field_values.c[column.name]).where(
        field_values.c.term_hash == filter_postings.c.term_hash,
        _suppress_index_if_incremental(field_values.c.field_id, since_revision) == column.field_id,
        field_values.c[column.name].is_not(None),
    )
    return _stream_rows(reader, _restrict_to_modified(query, since_revision))


def _select_modified_ids(since_revision: int) -> sa.Select[int]:
    return sa.select(images.c.id).where(images.c.revision > since_revision)


def _stream_rows(reader: CatalogReader, query: sa.Executable) -> Iterator[Any]:
    for batch in reader.connection.execute(query.execution_options(yield_per=5000)).partitions():
        yield from map(tuple, batch)


def _suppress_index_if_incremental(
    column: sa.Column[int], since_revision: int | None
) -> sa.ColumnElement[int]:
    """Make the plan of an incremental query start from the few modified images."""
    return column if since_revision is None else suppress_index(column)


def _restrict_to_modified(
    query: sa.Select[*tuple[Any, ...]], since_revision: int | None
) -> sa.Executable:
    if since_revision is None:
        return query
    return query.where(filter_postings.c.image_id.in_(_select_modified_ids(since_revision)))


class _CachedColumn:
    """A column that is loaded once and updated incrementally. It may contain deleted images."""

    def __init__(
        self, read_column: ColumnReader, value_types: tuple[type, ...], *arguments: Hashable
    ) -> None:
        self._read_column, self._arguments = read_column, arguments
        self._row_dtype = np.dtype([("", dtype) for dtype in (np.int64, *value_types)])
        self._arrays: list[np.ndarray] = []
        self._revision: int | None = None
        self._lock = threading.Lock()

    @property
    def is_loaded(self) -> bool:
        return self._revision is not None

    def get_arrays(self, reader: CatalogReader) -> list[np.ndarray]:
        """Return the array of image ids, followed by one array for each of `value_types`."""
        with self._lock:
            since_revision = self._revision
            if since_revision is None or reader.state.last_edit_revision > since_revision:
                rows = np.fromiter(
                    self._read_column(reader, since_revision, *self._arguments), self._row_dtype
                )
                arrays = [rows[name].copy() for name in self._row_dtype.names or ()]
                if since_revision is not None:
                    modified_ids = np.array(list_modified_image_ids(reader, since_revision), int)
                    arrays = self._merge_updates(arrays, modified_ids)
                self._arrays, self._revision = arrays, reader.state.last_edit_revision
            return self._arrays

    def _merge_updates(
        self, updates: list[np.ndarray], modified_ids: np.ndarray
    ) -> list[np.ndarray]:
        """Return the cached arrays, with the rows of `modified_ids` replaced by `updates`."""
        stale_indices = np.flatnonzero(is_in_dense(self._arrays[0], modified_ids))
        pairs = zip(self._arrays, updates, strict=True)
        if not np.array_equal(self._arrays[0][stale_indices], updates[0]):
            return [np.concatenate([np.delete(old, stale_indices), new]) for old, new in pairs]
        for old, new in pairs:  # Most edits keep the same rows, so they are applied in place.
            old[stale_indices] = new
        return self._arrays


class _GroupColumn(_CachedColumn):
    """The content id and the dictionary-encoded group key of each matching image."""

    def __init__(self, predicates: tuple[Predicate, ...], group_by: str | None) -> None:
        super().__init__(self._read_encoded_rows, (np.int64, np.int64), predicates, group_by)
        self._codes_by_key: dict[str, int] = {}

    def _read_encoded_rows(self, *arguments: Any) -> Iterable[tuple[int, int, int]]:
        """An integer key is an image id and its own code. A string key gets a negative code."""
        codes = self._codes_by_key
        for image_id, content_id, key in read_group_column(*arguments):
            code = key if isinstance(key, int) else codes.setdefault(key, ~len(codes))
            yield image_id, content_id, code

    def make_allowed_ids_getter(
        self, content_ids: np.ndarray, group_codes: np.ndarray
    ) -> AllowedIdsGetter:
        def get_allowed_ids(excluded_keys: Iterable[GroupKey]) -> np.ndarray:
            excluded_codes = [
                key if isinstance(key, int) else self._codes_by_key.get(key, 0)
                for key in excluded_keys
            ]
            if not excluded_codes:
                return content_ids
            return content_ids[np.isin(group_codes, excluded_codes, invert=True)]

        return get_allowed_ids


class FilterCache:
    """LRU caches of columns. An instance is valid for one catalog history; see `RevisionMarker`."""

    def __init__(self) -> None:
        self._get_prefiltered_column = lru_cache(_CACHE_SIZE)(_GroupColumn)
        self._get_group_column = lru_cache(_CACHE_SIZE)(partial(_GroupColumn, ()))
        self._get_term_column = lru_cache(_CACHE_SIZE)(partial(_CachedColumn, read_term_column, ()))
        self._get_numeric_column = lru_cache(2 * _CACHE_SIZE)(
            partial(_CachedColumn, read_numeric_column, (float,))
        )
        self._prefiltered_row_count = 0

    def preload_columns(self, reader: CatalogReader) -> None:
        """Load the label column, and the columns of the first number and date fields."""
        self._get_group_column(LABEL_FIELD).get_arrays(reader)
        fields = [
            field
            for field in reader.fields.values()
            if field.field_type != "text" and field.value_count
        ]
        for field in fields[:_CACHE_SIZE]:
            self._get_numeric_column(NumericColumn(field.id, field.definition)).get_arrays(reader)

    def is_cached(self, predicates: tuple[Predicate, ...], group_by: str | None = None) -> bool:
        """Return whether the group column and the numeric columns of `predicates` are loaded."""
        numeric_columns = (
            self._get_numeric_column(value_range.column)
            for predicate in predicates
            for value_range in predicate.value_ranges
        )
        return self._get_group_column(group_by or LABEL_FIELD).is_loaded and all(
            column.is_loaded for column in numeric_columns
        )

    def evaluate_predicates(
        self, reader: CatalogReader, predicates: tuple[Predicate, ...], group_by: str | None = None
    ) -> AllowedIdsGetter:
        """Find the images that satisfy `predicates`, and return a getter of their content ids.

        While a column is not loaded, this uses SQL prefilters, until their cumulative cost equals
        that of loading it.
        """
        if predicates and not self.is_cached(predicates, group_by):
            column = self._get_prefiltered_column(predicates, group_by)
            was_loaded = column.is_loaded
            row_budget = _PREFILTER_BUDGET_FRACTION * reader.state.last_image_id
            if was_loaded or self._prefiltered_row_count < row_budget:
                _, content_ids, group_codes = column.get_arrays(reader)
                if not was_loaded:
                    self._prefiltered_row_count += len(content_ids)
                return column.make_allowed_ids_getter(content_ids, group_codes)
            self._prefiltered_row_count = 0
        column = self._get_group_column(group_by or LABEL_FIELD)
        image_ids, content_ids, group_codes = column.get_arrays(reader)
        mask = np.ones(len(image_ids), bool)
        for predicate in predicates:
            matching_ids = self._find_matching_ids(reader, predicate)
            mask &= is_in_dense(image_ids, matching_ids) != predicate.negated
        indices = np.flatnonzero(mask)
        return column.make_allowed_ids_getter(
            content_ids[indices], (group_codes if group_by else image_ids)[indices]
        )

    def _find_matching_ids(self, reader: CatalogReader, predicate: Predicate) -> np.ndarray:
        """Return the ids of the images that match any term or range, ignoring `negated`."""
        id_arrays = []
        if predicate.term_hashes:
            id_arrays.append(self._get_term_column(predicate.term_hashes).get_arrays(reader)[0])
        for column, low, high in predicate.value_ranges:
            image_ids, values = self._get_numeric_column(column).get_arrays(reader)
            id_arrays.append(image_ids.compress((low <= values) & (values <= high)))
        return np.concatenate(id_arrays)
