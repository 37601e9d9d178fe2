"""Retrieval metrics, by exhaustive search. An image is relevant if it has the query's label."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from serupa.concurrency import map_in_threads
from serupa.indexer.search.metrics import compute_distances
from serupa.indexer.search.rerankers import MAX_POOL_SIZE, RERANKERS, apply_rerankers
from serupa.indexer.search.rerankers.base import CandidatePool, RerankQuery
from serupa.models.encoders.metric import Metric, Ranking
from serupa.models.encoders.model import ModelConfig

RECALL_LEVELS = np.linspace(0.05, 1, 20)
REPORT_NEIGHBOR_COUNT = 8
_QUERY_BATCH_SIZE = 16
_BLOCK_VALUES = 100_000
"""Each batch of queries scans the gallery in blocks of this size, which fit the CPU's cache."""


@dataclass(frozen=True)
class QueryScores:
    """A row for each query. Unless a name says otherwise, the query is left out of its results."""

    precision: dict[int, np.ndarray]
    """At each cutoff, or at the number of relevant images if that is less."""
    precision_including_query: dict[int, np.ndarray]
    average_precision: np.ndarray
    recall_including_query: np.ndarray
    """At the size of the query's class. Its mean is the papers' APR."""
    precision_recall_curve: np.ndarray
    """The precision on reaching each of `RECALL_LEVELS`."""
    neighbors: np.ndarray


class RankingConfig(NamedTuple):
    """The metric and the ranking by which results are ordered."""

    metric: Metric
    ranking: Ranking = "plain"

    @staticmethod
    def from_model_config(model_config: ModelConfig) -> RankingConfig:
        return RankingConfig(model_config.metric, model_config.get_default_ranking())


class GalleryRanker:
    """Ranks the rows of `gallery` as a collection with an exact index would."""

    def __init__(
        self,
        vectors: np.ndarray,
        descriptors: Sequence[bytes],
        gallery_size: int | None,
        config: RankingConfig,
    ) -> None:
        self._vectors, self._descriptors, self._config = vectors, descriptors, config
        self._gallery = gallery = vectors[:gallery_size]
        if RERANKERS[config.ranking]:  # In a collection, duplicates share one candidate.
            _, self._distinct_rows, self._inverse_indices = np.unique(
                gallery, return_index=True, return_inverse=True, axis=0
            )

    def rank_rows(self, query_rows: np.ndarray) -> list[np.ndarray]:
        """Return the gallery's row numbers for each query, nearest first."""
        distances = self._compute_distances(self._vectors[query_rows])
        if RERANKERS[self._config.ranking]:
            distances = np.array(
                list(map(self._rerank_distances, query_rows, distances, strict=True))
            )
        return list(np.argsort(distances, kind="stable"))

    def rerank_row(self, query_row: int) -> tuple[RerankQuery, CandidatePool, np.ndarray]:
        """Return a query, its nearest distinct rows, and the reranked distances of the first."""
        return self._rerank_pool(query_row, self._compute_distances(self._vectors[[query_row]])[0])

    def _compute_distances(self, query_vectors: np.ndarray) -> np.ndarray:
        block_size = max(1, _BLOCK_VALUES // self._gallery.shape[1])
        blocks = np.split(self._gallery, range(block_size, len(self._gallery), block_size))
        return np.hstack(
            [compute_distances(query_vectors, block, self._config.metric) for block in blocks]
        )

    def _rerank_pool(
        self, query_row: int, distances: np.ndarray
    ) -> tuple[RerankQuery, CandidatePool, np.ndarray]:
        nearest = np.argsort(distances[self._distinct_rows], kind="stable")[: MAX_POOL_SIZE + 1]
        rows = self._distinct_rows[nearest]
        query = RerankQuery(
            self._vectors[query_row], self._config.metric, self._descriptors[query_row]
        )
        pool = CandidatePool(rows, self._gallery[rows], distances[rows], self._get_descriptors)
        return query, pool, apply_rerankers(self._config.ranking, query, pool)

    def _rerank_distances(self, query_row: int, distances: np.ndarray) -> np.ndarray:
        _, pool, reranked = self._rerank_pool(query_row, distances)
        distances[pool.ids[: len(reranked)]] = reranked
        return distances[self._distinct_rows[self._inverse_indices]]

    def _get_descriptors(self, rows: list[int]) -> list[bytes]:
        return [self._descriptors[row] for row in rows]


def score_queries(
    vectors: np.ndarray,
    labels: np.ndarray,
    query_rows: np.ndarray,
    config: RankingConfig,
    cutoffs: tuple[int, ...],
    gallery_size: int | None = None,
    local_descriptors: Sequence[bytes] = (),
) -> QueryScores:
    """Score each of `query_rows` against the first `gallery_size` rows of `vectors`, or else all.

    Each query needs another row with its label in the gallery. Ties go to the earlier row.
    """
    ranker = GalleryRanker(vectors, local_descriptors or [b""] * len(vectors), gallery_size, config)

    def score_batch(rows: np.ndarray) -> list[tuple[ArrayLike, ...]]:
        return [
            _score_ranking(row, ranked_rows, labels, cutoffs)
            for row, ranked_rows in zip(rows, ranker.rank_rows(rows), strict=True)
        ]

    batches = np.array_split(query_rows, ceil(len(query_rows) / _QUERY_BATCH_SIZE))
    scores = (score for batch in map_in_threads(score_batch, batches) for score in batch)
    precision, precision_including_query, *other_columns = map(np.array, zip(*scores, strict=True))
    return QueryScores(
        dict(zip(cutoffs, precision.T, strict=True)),
        dict(zip(cutoffs, precision_including_query.T, strict=True)),
        *other_columns,
    )


def _score_ranking(
    query_row: int, ranked_rows: np.ndarray, labels: np.ndarray, cutoffs: tuple[int, ...]
) -> tuple[ArrayLike, ...]:
    """Return one query's value for each field of `QueryScores`."""
    other_rows = ranked_rows[ranked_rows != query_row]
    ranks = np.flatnonzero(labels[other_rows] == labels[query_row]) + 1
    precisions = np.arange(1, len(ranks) + 1) / ranks
    ranks_including_query = np.flatnonzero(labels[ranked_rows] == labels[query_row]) + 1
    return (
        _compute_precision_at(ranks, np.array(cutoffs)),
        _compute_precision_at(ranks_including_query, np.array(cutoffs)),
        precisions.mean(),
        (ranks_including_query <= len(ranks_including_query)).mean(),
        precisions[np.ceil(RECALL_LEVELS * len(ranks) - 1e-9).astype(int) - 1],
        other_rows[:REPORT_NEIGHBOR_COUNT].copy(),
    )


def _compute_precision_at(relevant_ranks: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    cutoffs = np.minimum(cutoffs, len(relevant_ranks))
    precision: np.ndarray = np.searchsorted(relevant_ranks, cutoffs, side="right") / cutoffs
    return precision
