"""Candidate retrieval for `identify`: the contents to verify, the most probable first."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, zip_longest

import numpy as np

from serupa.concurrency import map_in_threads
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace
from serupa.indexer.embedding.embedder import ViewEmbeddings
from serupa.indexer.search.options import SearchParams
from serupa.indexer.search.pipeline import build_rerank_inputs
from serupa.indexer.search.rerankers.local_features import compute_instance_scores
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.search.retrieval import RetrievalMode, Retriever
from serupa.models.imaging import Box, DecodedImage

_CROP_EDGE_FRACTION = 0.62


class EncodersChangedError(Exception):
    """The collection's encoders changed during the query, which must therefore restart."""


class CandidateRetriever:
    """Runs the `Retriever` for each encoder and each crop of a query, and merges the rankings."""

    def __init__(self, catalog: Catalog, resources: ResourceCache, params: SearchParams) -> None:
        self._catalog, self._resources, self._filter = catalog, resources, params.where
        with catalog.read_transaction() as reader:
            self._config_version = reader.state.encoder_config_version
            if params.encoder is None:
                self._spaces = resources.list_spaces(reader)
            else:
                self._spaces = [resources.get_space(reader, params.encoder)]
            self._embedders = [resources.get_embedder(reader, space) for space in self._spaces]

    def retrieve_for_image(
        self, image: DecodedImage, max_count: int, count_before_crops: int
    ) -> Iterator[int]:
        """Yield content ids, from rankings of `max_count` each.

        The first `count_before_crops` are for the whole image, in every encoder. Its corner crops
        are embedded only if the caller consumes more.
        """
        whole_image_ids = _interleave_rankings(
            self._retrieve_ids(space, embedder.embed_query(image.pixels, None), max_count)
            for space, embedder in zip(self._spaces, self._embedders, strict=True)
        )
        yield from whole_image_ids[:count_before_crops]
        crop_rankings = []
        if len(whole_image_ids) >= max_count:  # Otherwise there are no other contents.
            space, embedder = self._spaces[0], self._embedders[0]
            crops = map(image.crop, _compute_corner_boxes(image.width, image.height))
            results = map_in_threads(lambda crop: embedder.run_inference(crop, None), crops)
            crop_rankings = [
                self._retrieve_ids(space, ViewEmbeddings(result.vector[None]), max_count)
                for result in results
            ]
        yield from _interleave_rankings([*crop_rankings, whole_image_ids[count_before_crops:]])

    def retrieve_neighbors(self, content_id: int, count: int) -> list[int]:
        """Return a stored content and its `count` nearest neighbors, by the first encoder."""
        space = self._spaces[0]
        with self._open_snapshot() as reader:
            vectors = reader.vectors.get_global_vectors(space, [content_id])
        if not vectors:
            return []
        return self._retrieve_ids(space, ViewEmbeddings(vectors[content_id][None]), count + 1)

    def _retrieve_ids(self, space: EmbeddingSpace, views: ViewEmbeddings, count: int) -> list[int]:
        """Order the nearest contents by their local descriptors, which find a small object too."""
        with self._open_snapshot() as reader:
            index = self._resources.get_index(reader, space)
            retriever = Retriever(reader, index, self._filter, RetrievalMode.POOL)
            candidates = retriever.retrieve_candidates(views.vectors, count).candidates[:count]
            if not (candidates and views.local_descriptors):
                return [candidate.content_id for candidate in candidates]
            query, pool = build_rerank_inputs(reader, space, views, candidates)
            scores = compute_instance_scores(query, pool, np.arange(len(candidates)))
        return pool.ids[np.argsort(-scores, kind="stable")].tolist()

    @contextmanager
    def _open_snapshot(self) -> Iterator[CatalogReader]:
        with self._catalog.read_transaction() as reader:
            if reader.state.encoder_config_version != self._config_version:
                raise EncodersChangedError
            yield reader


def _compute_corner_boxes(width: int, height: int) -> list[Box]:
    w, h = (max(1, round(_CROP_EDGE_FRACTION * edge)) for edge in (width, height))
    return [Box(x, y, w, h) for y in (0, height - h) for x in (0, width - w)]


def _interleave_rankings(rankings: Iterable[list[int]]) -> list[int]:
    """Merge `rankings` round-robin, without duplicates."""
    content_ids = dict.fromkeys(chain.from_iterable(zip_longest(*rankings)))
    return [content_id for content_id in content_ids if content_id is not None]
