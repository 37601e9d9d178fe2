"""The results of a search, their grouping, and the timing of its stages."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from time import perf_counter
from typing import NamedTuple, Protocol

from serupa.indexer.catalog.records import ImageRecord
from serupa.indexer.filtering.filters import GroupKey, compute_group_key
from serupa.models.encoders.metric import Metric, Ranking
from serupa.models.imaging import Box


class SearchHit(NamedTuple):
    """One ranked image."""

    image: ImageRecord
    distance: float
    """The value by which results are ordered."""
    plain_distance: float
    """The metric's own value."""
    region: Box | None
    confidence: float | None = None

    def get_group_key(self, group_by: str | None) -> GroupKey:
        return get_image_group_key(self.image, group_by)


class RankedResults(NamedTuple):
    """One page of hits, with the settings that produced it."""

    hits: list[SearchHit]
    encoder: str
    metric: Metric
    ranking: Ranking
    stage_seconds: dict[str, float]


class Stopwatch:
    """Accumulates the time that a search spends in each stage."""

    def __init__(self) -> None:
        self.stage_seconds: dict[str, float] = {}
        self._stage_start = perf_counter()

    def record_stage(self, stage: str) -> None:
        """Add the time since the previous call to `stage`."""
        now = perf_counter()
        self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + now - self._stage_start
        self._stage_start = now


class _HasImage(Protocol):
    @property
    def image(self) -> ImageRecord: ...


def get_image_group_key(image: ImageRecord, group_by: str | None) -> GroupKey:
    """Return the image's value of the field `group_by`, or its id if it has none."""
    return compute_group_key(image.id, image.label, image.metadata, group_by)


def select_best_per_group[Result: _HasImage](
    results: Iterable[Result],
    group_by: str | None,
    get_distance: Callable[[Result], float] = attrgetter("distance"),
) -> list[Result]:
    """Return the nearest result of each group, ordered by distance and then by image id."""
    best_by_group: dict[GroupKey, Result] = {}
    for result in sorted(results, key=lambda result: (get_distance(result), result.image.id)):
        best_by_group.setdefault(get_image_group_key(result.image, group_by), result)
    return list(best_by_group.values())
