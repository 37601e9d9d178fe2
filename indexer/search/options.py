"""The parameters of a search, after validation."""

from dataclasses import dataclass
from math import inf

from serupa.indexer.filtering.filters import MATCH_ALL, Filter
from serupa.models.encoders.metric import Ranking
from serupa.options import DEFAULT_K


@dataclass(frozen=True)
class SearchParams:
    """Which images may be results, how they are ranked, and which page is returned."""

    k: int = DEFAULT_K
    where: Filter = MATCH_ALL
    group_by: str | None = None
    max_distance: float = inf
    encoder: str | None = None
    """The name of one of the collection's encoders; None for its default."""
    ranking: Ranking | None = None
    """None for the encoder's default."""
    offset: int = 0
    min_confidence: float | None = None
