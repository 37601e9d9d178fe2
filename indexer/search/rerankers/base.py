"""The `Reranker` interface and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from serupa.models.encoders.metric import Metric

MAX_IDENTICAL_DISTANCE = 1e-9


@dataclass(frozen=True)
class RerankQuery:
    """What a reranker knows about the query."""

    vector: np.ndarray
    """The view of the query that is nearest to the first candidate."""
    metric: Metric
    local_descriptors: bytes = b""


@dataclass(frozen=True)
class CandidatePool:
    """The candidates to rerank, nearest first. Each field has an item for each of them."""

    ids: np.ndarray
    """Content ids in a collection, and row numbers in an evaluation."""
    vectors: np.ndarray
    """A float32 matrix."""
    distances: np.ndarray
    """The scores of the previous reranker, or else the metric's own values."""
    load_local_descriptors: Callable[[list[int]], list[bytes]] = lambda ids: [b""] * len(ids)
    """Takes some of `ids`. They are read on demand, because few are needed."""
    match_scores: dict[int, float] = field(default_factory=dict)
    """By id, for those whose local descriptors have been compared. Every copy shares it."""

    def select_rows(self, rows: np.ndarray) -> CandidatePool:
        return replace(
            self, ids=self.ids[rows], vectors=self.vectors[rows], distances=self.distances[rows]
        )


class Reranker(Protocol):
    """Returns a score for each candidate, as a distance: lower is better.

    A candidate at distance 0 must stay there, and no score may exceed the largest of
    `candidates.distances`, so that the images beyond the pool follow in order.
    """

    def __call__(self, query: RerankQuery, candidates: CandidatePool) -> np.ndarray: ...
