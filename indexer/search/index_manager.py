"""Loads, caches and updates each embedding space's FAISS index, in step with the catalog."""

import re
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace
from serupa.indexer.catalog.revisions import RevisionMarker, RevisionRelation
from serupa.indexer.filtering.cache import FilterCache
from serupa.indexer.vectors.build import build_vector_index, has_outgrown_index
from serupa.indexer.vectors.cache import load_index_file, save_index_file
from serupa.indexer.vectors.faiss_utils import VectorBlock, add_vector_blocks
from serupa.indexer.vectors.index import IvfSearchParams, VectorIndex
from serupa.models.encoders.metric import Metric

MAX_FLAT_BACKLOG_VALUES = 100_000_000
"""A cached flat index is unusable if it lacks more float32 values than this, which take 400 MB."""

_MAX_DELETED_FRACTION = 0.2
_TYPICAL_REGION_COUNT = 42


class IndexCheckpoint(NamedTuple):
    """The catalog state that an index file reflects. The file stores these fields in this order."""

    space_id: int
    metric: Metric
    revision: int
    token: int | None
    last_content_id: int


class BuildStats(NamedTuple):
    """The counts at the time of the last build, which determine when the next is due."""

    vector_count: int
    deleted_content_count: int


class _CatalogVectorProvider:
    """The `VectorProvider` of one space in one snapshot."""

    def __init__(self, reader: CatalogReader, space: EmbeddingSpace) -> None:
        self._reader, self._space = reader, space
        self.dimension, self.id_mapper = space.model_config.dimension, space.id_mapper

    def count_vectors(self) -> int:
        return self._reader.vectors.count_vectors(self._space)

    def list_ids(self) -> np.ndarray:
        return self._reader.vectors.list_ids(self._space)

    def get_vectors(self, ids: np.ndarray) -> np.ndarray:
        return self._reader.vectors.get_by_ids(self._space, ids.tolist()).data

    def iter_blocks(self, after_content_id: int = 0) -> Iterator[VectorBlock]:
        blocks = self._reader.vectors.iter_blocks(self._space, after_content_id)
        return ((block.ids, block.data) for block in blocks)


@dataclass(frozen=True)
class SpaceIndex:
    """A space's vector index, with the catalog state that it reflects."""

    space: EmbeddingSpace
    """As it was when the index was loaded. Its default `ranking` may have changed since."""
    revision_marker: RevisionMarker
    last_content_id: int
    build_stats: BuildStats
    vector_index: VectorIndex
    filter_cache: FilterCache = field(default_factory=FilterCache)
    """It belongs to the index, because it too is valid for one revision history only."""

    def is_behind(self, reader: CatalogReader) -> bool:
        """Return whether the snapshot has contents that the index lacks."""
        return reader.state.last_content_id > self.last_content_id

    def iter_missing_blocks(self, reader: CatalogReader) -> Iterator[VectorBlock]:
        return _CatalogVectorProvider(reader, self.space).iter_blocks(self.last_content_id)

    def apply_new_vectors(self, reader: CatalogReader) -> SpaceIndex:
        """Return a copy that reflects a later snapshot."""
        vector_index = self.vector_index
        if self.is_behind(reader):
            vector_index = vector_index.with_added_blocks(self.iter_missing_blocks(reader))
        return replace(
            self,
            revision_marker=RevisionMarker(reader),
            last_content_id=max(self.last_content_id, reader.state.last_content_id),
            vector_index=vector_index,
        )

    def needs_rebuild(self, reader: CatalogReader) -> bool:
        """Return whether so much was added or deleted that a new index would be faster."""
        vector_count = self.vector_index.vector_count + self._estimate_backlog(reader)
        deleted_count = self._estimate_vector_count(
            reader.state.deleted_content_count - self.build_stats.deleted_content_count
        )
        return (
            has_outgrown_index(self.vector_index, self.build_stats.vector_count, vector_count)
            or deleted_count > _MAX_DELETED_FRACTION * vector_count
        )

    def is_too_far_behind(self, reader: CatalogReader) -> bool:
        """Return whether adding the missing vectors would take too much memory."""
        backlog_values = self._estimate_backlog(reader) * self.space.model_config.dimension
        return not self.vector_index.is_compressed and backlog_values > MAX_FLAT_BACKLOG_VALUES

    def _estimate_backlog(self, reader: CatalogReader) -> int:
        return self._estimate_vector_count(reader.state.last_content_id - self.last_content_id)

    def _estimate_vector_count(self, content_count: int) -> int:
        return content_count * (_TYPICAL_REGION_COUNT if self.space.regions else 1)


def _get_index_path(space: EmbeddingSpace, directory: Path) -> Path:
    number = space.index_file_number
    return directory / (f"vectors.{number}.faiss" if number else "vectors.faiss")


def remove_unused_index_files(directory: Path, active_spaces: list[EmbeddingSpace]) -> None:
    """Delete the index files of other spaces, and the partial files of killed writers."""
    paths = {*directory.glob("vectors.*faiss"), *directory.glob(".vectors.*.partial")}
    for path in paths - {_get_index_path(space, directory) for space in active_spaces}:
        if re.fullmatch(r"\.?vectors(\.\d+)?\.faiss(\.\w+\.partial)?", path.name):
            path.unlink(missing_ok=True)


def load_or_build_index(
    reader: CatalogReader,
    space: EmbeddingSpace,
    directory: Path,
    should_rebuild: Callable[[SpaceIndex, CatalogReader], bool] = SpaceIndex.needs_rebuild,
) -> SpaceIndex:
    """Return an index of the whole snapshot, and update the index file in `directory`.

    The file's index is extended, unless it is unusable or `should_rebuild` is true of it.
    """
    cached = load_cached_index(reader, space, directory)
    if cached is None or should_rebuild(cached, reader):
        vector_index = build_vector_index(_CatalogVectorProvider(reader, space), space.metric)
        build_stats = BuildStats(vector_index.vector_count, reader.state.deleted_content_count)
    elif cached.is_behind(reader):
        vector_index, build_stats = cached.vector_index, cached.build_stats
        # In place, since no search has this index yet.
        add_vector_blocks(vector_index.base_index, cached.iter_missing_blocks(reader), space.metric)
    else:
        return cached
    marker, last_content_id = RevisionMarker(reader), reader.state.last_content_id
    checkpoint = IndexCheckpoint(
        space.id, space.metric, marker.revision, marker.token, last_content_id
    )
    metadata = [checkpoint, build_stats, vector_index.search_params]
    save_index_file(vector_index.base_index, metadata, _get_index_path(space, directory))
    return SpaceIndex(space, marker, last_content_id, build_stats, vector_index)


def load_cached_index(
    reader: CatalogReader, space: EmbeddingSpace, directory: Path
) -> SpaceIndex | None:
    """Return the index file's index, which may be behind the snapshot.

    Returns None if the file is missing or corrupt, or isn't from this catalog's revision history.
    """

    def is_compatible(metadata: Any) -> bool:
        checkpoint = IndexCheckpoint(*metadata[0])
        is_same_space = (checkpoint.space_id, checkpoint.metric) == (space.id, space.metric)
        return is_same_space and reader.get_revision_token(checkpoint.revision) == checkpoint.token

    if (loaded := load_index_file(_get_index_path(space, directory), is_compatible)) is None:
        return None
    base_index, (checkpoint, build_stats, search_params) = loaded
    return SpaceIndex(
        space,
        RevisionMarker(reader),
        IndexCheckpoint(*checkpoint).last_content_id,
        BuildStats(*build_stats),
        VectorIndex(space.metric, space.id_mapper, IvfSearchParams(*search_params), base_index),
    )


_can_block = ContextVar("can_block", default=True)


class IndexNotLoadedError(Exception):
    """The index would have to be loaded or built first, which may take minutes."""


def run_if_index_loaded[T](task: Callable[[], T]) -> T:
    """Run `task`, but raise IndexNotLoadedError where it would block on loading an index."""
    context = copy_context()
    context.run(_can_block.set, False)
    return context.run(task)


class IndexManager:
    """Holds one space's index in memory, for any number of threads and snapshots."""

    def __init__(self, catalog: Catalog, space: EmbeddingSpace, directory: Path) -> None:
        self._catalog, self._space, self._directory = catalog, space, directory
        self._index: SpaceIndex | None = None
        self._previous_index: SpaceIndex | None = None
        self._swap_lock = threading.Lock()
        self._load_lock = threading.Lock()

    @property
    def is_loaded(self) -> bool:
        return self._index is not None

    def get_index(self, reader: CatalogReader) -> SpaceIndex:
        """Return an index with at least every vector of the reader's snapshot.

        It is built only if there is no usable file. A rebuild that is merely due is left to
        `merge_or_rebuild`, so that no query waits for it.
        """
        if index := self._get_loaded_index(reader):
            return index
        if not _can_block.get():
            raise IndexNotLoadedError
        with self._load_lock:
            if not (index := self._get_loaded_index(reader)):
                index = load_or_build_index(
                    reader, self._space, self._directory, SpaceIndex.is_too_far_behind
                )
                with self._swap_lock:
                    self._previous_index, self._index = self._index, index
            return index

    def merge_or_rebuild(self, reader: CatalogReader) -> None:
        """Merge the delta index or rebuild, if either is due. Searches continue meanwhile."""
        self._previous_index = None
        index = self.get_index(reader)
        if index.needs_rebuild(reader):
            rebuilt = load_or_build_index(reader, self._space, self._directory)
            new_index = replace(rebuilt, filter_cache=index.filter_cache)
        elif index.vector_index.needs_merge:
            new_index = replace(index, vector_index=index.vector_index.with_merged_delta())
        else:
            return
        with self._swap_lock:
            if self._index and self._index.vector_index.base_index is index.vector_index.base_index:
                self._index = new_index

    def _get_loaded_index(self, reader: CatalogReader) -> SpaceIndex | None:
        with self._swap_lock:
            if self._index and (index := self._synchronize_index(self._index, reader)):
                self._index = index
                return index
            # A snapshot from just before a restore must not replace the restored catalog's index.
            return self._previous_index and self._synchronize_index(self._previous_index, reader)

    def _synchronize_index(self, index: SpaceIndex, reader: CatalogReader) -> SpaceIndex | None:
        """Return `index` with the snapshot's new vectors, or None if their histories differ."""
        match index.revision_marker.compare_to(reader):
            case RevisionRelation.SAME:
                return index
            case RevisionRelation.LATER:
                return index.apply_new_vectors(reader)
            case RevisionRelation.EARLIER if not self._is_catalog_rolled_back(index):
                return index
        return None

    def _is_catalog_rolled_back(self, index: SpaceIndex) -> bool:
        """Distinguish a restored backup from a snapshot that began just before a write."""
        with self._catalog.read_transaction() as latest_reader:
            return index.revision_marker.compare_to(latest_reader) is RevisionRelation.EARLIER
