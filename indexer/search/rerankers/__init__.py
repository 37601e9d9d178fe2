"""Rerankers, which reorder the nearest candidates of a search or an evaluation.

To add one, write a `Reranker` in a new file here and list it in RERANKERS. Nothing in this package
may import faiss, because training evaluates through it.
"""

from dataclasses import replace

import numpy as np

from serupa.indexer.search.rerankers.base import CandidatePool, Reranker, RerankQuery
from serupa.indexer.search.rerankers.local_features import rerank_by_local_features
from serupa.indexer.search.rerankers.neighborhood import rerank_by_neighborhood
from serupa.models.encoders.metric import Ranking

RERANKERS: dict[Ranking, list[Reranker]] = {
    "plain": [],
    "context": [
        rerank_by_neighborhood,
        rerank_by_local_features,
    ],
}
"""The rerankers of each ranking, in the order in which they run."""

MAX_POOL_SIZE = 150


def apply_rerankers(
    ranking: Ranking, query: RerankQuery, candidates: CandidatePool, pool_size: int = MAX_POOL_SIZE
) -> np.ndarray:
    """Return the reranked distances of up to `pool_size` of the first `candidates`, in their order.

    The pool ends before a tie that continues beyond `pool_size`, so pass one candidate more.
    """
    distances = candidates.distances.copy()
    if len(distances) > pool_size:
        distances = distances[distances < distances[pool_size]]
    if not len(distances):
        return distances
    for reranker in RERANKERS[ranking]:
        order = np.argsort(distances, kind="stable")
        distances[order] = reranker(
            query, replace(candidates, distances=distances).select_rows(order)
        )
    return distances
