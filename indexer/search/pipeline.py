"""The search pipeline: `encode_query`, `retrieve_candidates`, each `Reranker`, group and paginate.

Each stage has its own module: `query.py`, `retrieval.py`, `rerankers/` and `pagination.py`.
"""

from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from serupa.errors import InvalidValueError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace
from serupa.indexer.embedding.embedder import ViewEmbeddings
from serupa.indexer.feedback.model import TunedModel
from serupa.indexer.filtering.filters import Filter
from serupa.indexer.filtering.parser import FieldResolver
from serupa.indexer.search.index_manager import SpaceIndex
from serupa.indexer.search.options import SearchParams
from serupa.indexer.search.pagination import Paginator, ScoredCandidate
from serupa.indexer.search.query import Query, QueryEmbedder, encode_query
from serupa.indexer.search.rerankers import MAX_POOL_SIZE, RERANKERS, apply_rerankers
from serupa.indexer.search.rerankers.base import MAX_IDENTICAL_DISTANCE, CandidatePool, RerankQuery
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.search.results import RankedResults, SearchHit, Stopwatch
from serupa.indexer.search.retrieval import Candidate, RetrievalMode, Retriever
from serupa.messages import CommandRef, Message, OptionRef
from serupa.models.encoders.metric import Ranking

_COMPRESSED_POOL_SIZE = 112
"""Less than MAX_POOL_SIZE, because each vector takes longer to read from a large catalog."""


class RerankedPool(NamedTuple):
    candidates: list[Candidate]
    query: RerankQuery
    inputs: CandidatePool
    distances: np.ndarray
    """For the first of `candidates`."""

    @property
    def has_identical_image(self) -> bool:
        return self.candidates[0].distance <= MAX_IDENTICAL_DISTANCE


def run_search(
    catalog: Catalog, resources: ResourceCache, query: Query, params: SearchParams
) -> RankedResults:
    """Return the page of results for `query` that `params.offset` and `params.k` select."""
    stopwatch = Stopwatch()
    while True:
        with catalog.read_transaction() as reader:
            validate_search_params(reader, params)
            config_version = reader.state.encoder_config_version
            embedder = QueryEmbedder(reader, resources, query, params.encoder)
        embeddings = embedder.embed_inputs(stopwatch)  # Inference holds no snapshot.

        with catalog.read_transaction() as reader:
            if reader.state.encoder_config_version != config_version:
                continue  # The embeddings belong to an encoder that may have been replaced.
            space = embedder.space
            views = encode_query(reader, space, query, embeddings)
            index = resources.get_index(reader, space)
            ranking = _select_ranking(space, query, params)
            is_tunable = query.is_image_only and ranking == "context"
            tuning = resources.get_tuning(reader, space) if is_tunable else None
            if params.min_confidence is not None and not (tuning and tuning.is_calibrated):
                raise _make_no_confidence_error(is_tunable)
            hits = rank_images(reader, index, query, views, ranking, params, tuning)
        stopwatch.record_stage("search")
        return RankedResults(hits, space.name, space.metric, ranking, stopwatch.stage_seconds)


def rank_images(
    reader: CatalogReader,
    index: SpaceIndex,
    query: Query,
    views: ViewEmbeddings,
    ranking: Ranking,
    params: SearchParams,
    tuning: TunedModel | None = None,
) -> list[SearchHit]:
    """Run the stages after `encode_query`, and return the page.

    The ranking is the reranked pool, if there is a reranker, and then the other images by their
    plain distance. No stage before the last may depend on `params.k` or `params.offset`.
    """
    if query.is_out_of_distribution:
        index = replace(index, vector_index=index.vector_index.with_out_of_distribution_params())

    scored: list[ScoredCandidate] = []
    confidences: dict[int, float] = {}
    if RERANKERS[ranking] and (pool := rerank_pool(reader, index, views, ranking, params.where)):
        distances = pool.distances
        if tuning:
            distances, values = tuning.rerank(pool.query, pool.inputs, distances)
            confidences = dict(zip(pool.inputs.ids.tolist(), values.tolist(), strict=False))
        scored = list(zip(distances.tolist(), pool.candidates, strict=False))

    hits = Paginator(reader, index, views.vectors, params, query.example_ids).build_page(scored)
    if not (tuning and tuning.is_calibrated):
        return hits
    # Confidences descend, so the filter cuts the ranking, and pages still partition it.
    return [
        hit._replace(confidence=confidence)
        for hit in hits
        if (confidence := confidences.get(hit.image.content_id, float(not hit.plain_distance)))
        >= (params.min_confidence or 0)
    ]


def rerank_pool(
    reader: CatalogReader, index: SpaceIndex, views: ViewEmbeddings, ranking: Ranking, where: Filter
) -> RerankedPool | None:
    """Retrieve the nearest candidates and run the rerankers. Return None if no image matches."""
    pool_size = _COMPRESSED_POOL_SIZE if index.vector_index.is_compressed else MAX_POOL_SIZE
    retriever = Retriever(reader, index, where, RetrievalMode.POOL)
    # The extra candidate shows whether a tie continues beyond the pool.
    candidates = retriever.retrieve_candidates(views.vectors, pool_size + 1).candidates
    if not candidates:
        return None
    query, inputs = build_rerank_inputs(reader, index.space, views, candidates)
    return RerankedPool(
        candidates, query, inputs, apply_rerankers(ranking, query, inputs, pool_size)
    )


def _make_no_confidence_error(is_tunable: bool) -> InvalidValueError:
    if is_tunable:
        command = CommandRef("tune_ranking()", "tune")
        reason = Message(t"This encoder has no confidence yet; add feedback, and run {command}.")
    else:
        ranking, max_distance = OptionRef("ranking"), OptionRef("max_distance")
        reason = Message(
            t"Only a search by an image alone has a confidence, and its {ranking} must be "
            t"`context`, which isn't the default with {max_distance}."
        )
    return InvalidValueError("min_confidence", reason)


def validate_search_params(reader: CatalogReader, params: SearchParams) -> None:
    """Raise if the filter or `group_by` names an unknown or private field."""
    reader.compile_filter(params.where)
    if params.group_by is not None:
        resolver = FieldResolver(reader.fields, params.where.public_fields)
        resolver.resolve_field(params.group_by, "group_by")


def _select_ranking(space: EmbeddingSpace, query: Query, params: SearchParams) -> Ranking:
    if not query.has_visual_query:  # The rerankers treat the query as an image.
        return "plain"
    # `max_distance` is in the metric's own scale, and reranking lowers the precision for text.
    prefers_plain = params.max_distance < inf or query.text is not None
    return params.ranking or ("plain" if prefers_plain else space.ranking)


def build_rerank_inputs(
    reader: CatalogReader, space: EmbeddingSpace, views: ViewEmbeddings, candidates: list[Candidate]
) -> tuple[RerankQuery, CandidatePool]:
    """`candidates` come from `RetrievalMode.POOL`, and there must be at least one."""
    query_vector = views.vectors[candidates[0].view_index]
    pool = CandidatePool(
        ids=np.array([candidate.content_id for candidate in candidates]),
        vectors=np.array([candidate.vector for candidate in candidates], np.float32),
        distances=np.array([candidate.distance for candidate in candidates]),
        load_local_descriptors=partial(reader.vectors.get_local_descriptors, space),
    )
    return RerankQuery(query_vector, space.metric, views.local_descriptors), pool
