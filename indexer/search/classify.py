"""Classification, by a model's own class scores or by a kNN vote."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Literal, NamedTuple

from serupa.indexer.catalog.database import Catalog
from serupa.indexer.filtering.filters import Filter
from serupa.indexer.search.options import SearchParams
from serupa.indexer.search.pipeline import run_search
from serupa.indexer.search.query import Query
from serupa.indexer.search.resource_cache import ResourceCache

VOTE_SEARCH_OPTIONS = SearchParams(where=Filter(labeled_only=True))
_VOTE_EXPONENT = 8
_MIN_VOTE_DISTANCE = 1e-6


class Classification(NamedTuple):
    scores: list[tuple[str, float]]
    """Labels with scores that sum to 1, the highest first."""
    source: Literal["model", "neighbours"]


def _normalize_scores(scores: Mapping[str, float]) -> list[tuple[str, float]]:
    total = sum(scores.values())
    fractions = [(label, score / total) for label, score in scores.items()]
    return sorted(fractions, key=itemgetter(1), reverse=True)


def classify_by_vote(labels: Sequence[str], weights: Sequence[float]) -> Classification:
    """Sum the `weights` of each of `labels`."""
    votes: dict[str, float] = defaultdict(float)
    for label, weight in zip(labels, weights, strict=True):
        votes[label] += weight
    return Classification(_normalize_scores(votes), "neighbours")


def _compute_vote_weights(distances: Sequence[float]) -> list[float]:
    """Return descending weights from the ratios of `distances`, which suit any metric's scale.

    They are sorted because a reranker's order is more reliable than that of the plain distances.
    """
    ascending = sorted(max(distance, _MIN_VOTE_DISTANCE) for distance in distances)
    return [(ascending[0] / distance) ** _VOTE_EXPONENT for distance in ascending]


def classify_image(
    catalog: Catalog, resources: ResourceCache, query: Query, encoder_name: str | None
) -> Classification:
    """Classify `query.image` by the model's own classes, or else by a vote of its neighbors."""
    assert query.image is not None
    with catalog.read_transaction() as reader:
        space = resources.get_space(reader, encoder_name)
        embedder = resources.get_embedder(reader, space)
    if classes := space.model_config.classes:
        scores = embedder.run_inference(query.image, query.box).scores
        scores_by_label = dict(zip(classes, scores.tolist(), strict=True))
        return Classification(_normalize_scores(scores_by_label), "model")
    params = replace(VOTE_SEARCH_OPTIONS, encoder=encoder_name)
    hits = run_search(catalog, resources, query, params).hits
    weights = _compute_vote_weights([hit.plain_distance for hit in hits])
    return classify_by_vote([str(hit.image.label) for hit in hits], weights)
