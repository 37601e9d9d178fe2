"""A process's in-memory models and indexes for one collection. Each loads at its first use."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path

from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace, Modality, find_space, find_text_space
from serupa.indexer.embedding.embedder import SINGLE_QUERY_THREADS, Embedder
from serupa.indexer.embedding.image_processor import ImageProcessor
from serupa.indexer.feedback.model import TunedModel
from serupa.indexer.search.index_manager import IndexManager, SpaceIndex
from serupa.models.encoders.text_encoder import TextEncoder
from serupa.models.imaging import Decoder
from serupa.models.imaging.bands import parse_bands


class _LazyCache[T]:
    """Creates each value once. A lock for each key lets other keys proceed meanwhile."""

    def __init__(self) -> None:
        self._values: dict[Hashable, T] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get_or_create(self, key: Hashable, create: Callable[[], T]) -> T:
        with self._locks.setdefault(key, threading.Lock()):
            if (value := self._values.get(key)) is None:
                value = self._values[key] = create()
            return value

    def get_if_loaded(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def evict_except(self, keys: set[Hashable]) -> None:
        for key in {*self._locks, *self._values} - keys:
            self._values.pop(key, None)
            self._locks.pop(key, None)


class ResourceCache:
    """Each method that takes a reader returns what is valid for that reader's snapshot."""

    def __init__(self, catalog: Catalog, directory: Path, decoder: Decoder) -> None:
        self._catalog, self._directory, self._decoder = catalog, directory, decoder
        self._space_lists = _LazyCache[list[EmbeddingSpace]]()
        self._embedders = _LazyCache[Embedder]()
        self._text_encoders = _LazyCache[TextEncoder]()
        self._tunings = _LazyCache[list[TunedModel]]()
        self._index_managers = _LazyCache[IndexManager]()

    def list_spaces(self, reader: CatalogReader) -> list[EmbeddingSpace]:
        """Return the active spaces, the default first."""
        config_version = reader.state.encoder_config_version
        return self._space_lists.get_or_create(config_version, reader.list_spaces)

    def get_space(
        self, reader: CatalogReader, name: str | None, requires_text: bool = False
    ) -> EmbeddingSpace:
        """Return the space of the encoder `name`, or else the first that suits."""
        return (find_text_space if requires_text else find_space)(self.list_spaces(reader), name)

    def get_decoder(self, reader: CatalogReader) -> Decoder:
        """Return a decoder for the collection's choice of bands."""
        return self._decoder.with_bands(parse_bands(reader.state.bands))

    def get_embedder(self, reader: CatalogReader, space: EmbeddingSpace) -> Embedder:
        return self._embedders.get_or_create(
            _get_embedder_key(reader, space),
            lambda: Embedder(
                reader.load_image_model(space), space.regions, self.get_decoder(reader)
            ),
        )

    def get_text_encoder(self, reader: CatalogReader, space: EmbeddingSpace) -> TextEncoder:
        read_vocabulary = partial(self._read_vocabulary, space.fingerprint)
        return self._text_encoders.get_or_create(
            space.fingerprint,
            lambda: TextEncoder(
                reader.read_graph(space, Modality.TEXT), read_vocabulary, SINGLE_QUERY_THREADS
            ),
        )

    def _read_vocabulary(self, fingerprint: str, byte_ranges: Sequence[range]) -> list[bytes]:
        with self._catalog.read_transaction() as reader:
            return [reader.read_vocabulary_range(fingerprint, item) for item in byte_ranges]

    def get_tuning(self, reader: CatalogReader, space: EmbeddingSpace) -> TunedModel | None:
        def load_tuning() -> list[TunedModel]:
            """Return a list, so that the cache can hold the absence of a tuning too."""
            data = reader.read_graph(space, Modality.TUNING)
            return [TunedModel.deserialize(data)] if data else []

        key = _get_tuning_key(reader, space)
        return next(iter(self._tunings.get_or_create(key, load_tuning)), None)

    def create_image_processor(self, reader: CatalogReader) -> ImageProcessor:
        """Return a processor that embeds an image in every active space."""
        embedders = {
            space.id: self.get_embedder(reader, space) for space in self.list_spaces(reader)
        }
        return ImageProcessor(embedders, self.get_decoder(reader))

    def get_index(self, reader: CatalogReader, space: EmbeddingSpace) -> SpaceIndex:
        return self._get_index_manager(space).get_index(reader)

    def refresh(self, *, preload_default: bool) -> None:
        """Evict the removed spaces, and maintain those that are loaded."""
        with self._catalog.read_transaction() as reader:
            spaces = self.list_spaces(reader)
            self._space_lists.evict_except({reader.state.encoder_config_version})
            self._embedders.evict_except({_get_embedder_key(reader, space) for space in spaces})
            self._text_encoders.evict_except({space.fingerprint for space in spaces})
            self._tunings.evict_except({_get_tuning_key(reader, space) for space in spaces})
            self._index_managers.evict_except(set(map(_get_index_key, spaces)))
        for space in spaces:
            self._refresh_space(space, preload=preload_default and space is spaces[0])

    def preload_filter_caches(self) -> None:
        """Load the filter columns of each loaded index that is large enough to be compressed."""
        with self._catalog.read_transaction() as reader:
            for space in self.list_spaces(reader):
                if self._get_index_manager(space).is_loaded:
                    index = self.get_index(reader, space)
                    if index.vector_index.is_compressed:
                        index.filter_cache.preload_columns(reader)

    def _get_index_manager(self, space: EmbeddingSpace) -> IndexManager:
        return self._index_managers.get_or_create(
            _get_index_key(space), lambda: IndexManager(self._catalog, space, self._directory)
        )

    def _refresh_space(self, space: EmbeddingSpace, *, preload: bool) -> None:
        # A new snapshot, because the previous space may have taken minutes.
        with self._catalog.read_transaction() as reader:
            if space not in self.list_spaces(reader):
                return
            if preload:
                self.get_embedder(reader, space)
                self.get_tuning(reader, space)
            if embedder := self._embedders.get_if_loaded(_get_embedder_key(reader, space)):
                embedder.load_parallel_encoder()
            index_manager = self._get_index_manager(space)
            if preload or index_manager.is_loaded:
                index_manager.merge_or_rebuild(reader)


def _get_embedder_key(reader: CatalogReader, space: EmbeddingSpace) -> Hashable:
    return space.fingerprint, space.regions, reader.state.bands


def _get_tuning_key(reader: CatalogReader, space: EmbeddingSpace) -> Hashable:
    return space.id, reader.state.tuning_version


def _get_index_key(space: EmbeddingSpace) -> Hashable:
    return space.id, space.metric, space.index_file_number
