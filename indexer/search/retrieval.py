"""The retriever: nearest-neighbor search with FAISS, filtering, and exact rescoring.

Search, `classify`, `identify`, `doubts` and the neighbors of an export all retrieve through it.
"""

from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import batched
from math import ceil
from typing import NamedTuple

import numpy as np

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.filtering.cache import AllowedIdsGetter
from serupa.indexer.filtering.filters import Filter, GroupKey
from serupa.indexer.filtering.parser import Predicate
from serupa.indexer.search.index_manager import SpaceIndex
from serupa.indexer.search.metrics import compute_distances
from serupa.indexer.vectors.ids import is_in_dense
from serupa.indexer.vectors.index import CALIBRATED_NEIGHBOR_COUNT, Neighbors

EXTRA_CANDIDATE_COUNT = 8
"""Fetched beyond the requested count, to make up for ties and deleted images."""
RETRY_GROWTH_FACTOR = 4
"""Widens the next round when nothing indicates how wide it must be."""

_MAX_OVERFETCH, _MAX_POOL_OVERFETCH = 10, 16
"""Beyond these multiples of the requested count, pre-filtering is faster than post-filtering."""
_MIN_GROWTH = 1.5
_SELECTIVITY_SAMPLE_SIZE = 100
_MAX_RESCORE_RATIO = 4
"""If pre-filtering leaves at most this multiple of a shortlist, all of it is rescored."""
_RESCORE_BATCH_SIZE = 256
_FLOAT32_TOLERANCE = 1e-5
"""The relative error of FAISS's single-precision distances."""
_MAX_TIE_CANDIDATES = 2048
_NO_VECTOR = np.empty(0, np.float32)

type Postfilter = Callable[[set[int]], set[int]]
"""Returns those of the given content ids that have a matching image."""


class RetrievalMode(Enum):
    """How accurate the order of the candidates must be."""

    FINAL = auto()
    """They are shown in this order, so probes and oversampling grow with their number.

    The caller reads their records anyway, so it post-filters them in that same SQL query, and calls
    `enable_prefilter` if too few match.
    """
    POOL = auto()
    """A reranker or a verifier reorders them, so the last ones may be approximate."""
    APPROXIMATE = auto()
    """FAISS's own order suffices, so no vector is read from the catalog."""


class Candidate(NamedTuple):
    """An image content, at the least distance between any of its regions and any query view."""

    distance: float
    vector_id: int
    content_id: int
    view_index: int
    """The row of the query's vectors that is nearest."""
    box: tuple[int, int, int, int]
    vector: np.ndarray
    """The stored vector in `RetrievalMode.POOL`. Otherwise it is empty, to save memory."""


class RetrievalResult(NamedTuple):
    candidates: list[Candidate]
    """Nearest first."""
    is_exhaustive: bool
    """Whether no matching content is left out."""


class _Shortlist(NamedTuple):
    """The contents that FAISS found for one query, after any post-filtering."""

    content_ids: list[int]
    vector_ids: list[int]
    """At least the best vector of each of `content_ids`, and perhaps vectors of other contents."""
    reliable_count: int
    """The length of the prefix that has the calibrated recall. The rest is oversampling."""
    is_exhaustive: bool


class Retriever:
    """Finds the nearest contents that match `image_filter`, in one snapshot.

    It starts by post-filtering: it fetches neighbors and tests them, and fetches more if too few
    match. If the filter proves selective, it switches to pre-filtering: it lists the matches and
    restricts FAISS to them. Later calls continue from there, so the same sequence of calls always
    gives the same results.
    """

    def __init__(
        self,
        reader: CatalogReader,
        index: SpaceIndex,
        image_filter: Filter,
        mode: RetrievalMode,
        group_by: str | None = None,
    ) -> None:
        self._reader, self._index, self._mode = reader, index, mode
        self._filter, self._group_by = image_filter, group_by
        self._oversampling = index.vector_index.search_params.oversampling
        self._calibrated_count = CALIBRATED_NEIGHBOR_COUNT * self._oversampling
        self._overfetch = 1.0
        self._get_allowed_ids: AllowedIdsGetter | None = None
        self._rescored_by_query: dict[bytes, dict[int, Candidate]] = {}

    def retrieve_candidates(
        self, query_vectors: np.ndarray, count: int, excluded_groups: Collection[GroupKey] = ()
    ) -> RetrievalResult:
        """Return at least `count` candidates with exact distances, or else all that there are.

        `query_vectors` has a row for each view of one query. `excluded_groups` is an optimization
        that only pre-filtering applies, so the caller must still expect those groups. In
        `RetrievalMode.FINAL` the same holds for the filter.
        """
        shortlist_size = count
        while True:
            [shortlist] = self._find_shortlists(
                query_vectors[None], shortlist_size, excluded_groups, self._select_matching_ids
            )
            candidates = self._rescore_exact(query_vectors, shortlist)
            if shortlist.is_exhaustive:
                return RetrievalResult(candidates, is_exhaustive=True)
            if self._mode is RetrievalMode.FINAL:
                candidates = _select_reliable(candidates, shortlist)
            if len(candidates) >= count:
                return RetrievalResult(candidates, is_exhaustive=False)
            shortlist_size *= RETRY_GROWTH_FACTOR  # Many are deleted, or tie at the boundary.

    def retrieve_content_ids(
        self, queries: np.ndarray, count: int, postfilter: Postfilter
    ) -> list[list[int]]:
        """Return at least `count` content ids for each row of `queries`, or else all that match.

        FAISS searches the whole batch at once, and nothing is rescored. `postfilter` lets a caller
        that reads the matches anyway test the filter in that same SQL query.
        """
        assert self._mode is RetrievalMode.APPROXIMATE
        # A round is expensive for a batch, so a sample plans the first.
        sample = np.random.default_rng(0).random(_SELECTIVITY_SAMPLE_SIZE)
        sample_ids = set((1 + sample * self._reader.state.last_content_id).astype(int).tolist())
        selectivity = len(postfilter(sample_ids)) / len(sample_ids)
        if (match_count := selectivity * (count + EXTRA_CANDIDATE_COUNT)) < count:
            self._expand_search(count, match_count)
        shortlists = self._find_shortlists(queries[:, None], count, (), postfilter)
        return [shortlist.content_ids for shortlist in shortlists]

    @property
    def is_prefiltering(self) -> bool:
        return self._get_allowed_ids is not None

    def can_postfilter(self, growth: float) -> bool:
        """Return whether post-filtering is still the faster plan for `growth` times as many."""
        limit = _MAX_POOL_OVERFETCH if self._mode is RetrievalMode.POOL else _MAX_OVERFETCH
        return not self.is_prefiltering and self._overfetch * growth <= limit

    def enable_prefilter(self) -> None:
        """Restrict every later search to the matching contents outside `excluded_groups`."""
        if not self.is_prefiltering:
            self._overfetch = 1.0
            self._get_allowed_ids = self._index.filter_cache.evaluate_predicates(
                self._reader, self._predicates, self._group_by
            )

    @cached_property
    def _predicates(self) -> tuple[Predicate, ...]:
        return self._reader.compile_filter(self._filter)

    def _find_shortlists(
        self,
        queries: np.ndarray,
        count: int,
        excluded_groups: Collection[GroupKey],
        postfilter: Postfilter,
    ) -> list[_Shortlist]:
        """Search in widening rounds until each query has `count` matches or has seen them all.

        `queries` has the shape (query, view, dimension).
        """
        # The last reliable candidate only sets the distance bound: see `_select_reliable`.
        required_count = count + 1 if self._mode is RetrievalMode.FINAL else count
        shortlists: dict[int, _Shortlist] = {}
        pending = list(range(len(queries)))
        while True:
            found = self._search_index(queries[pending], count, excluded_groups)
            new_shortlists = self._build_shortlists(found, count, postfilter)
            shortlists.update(zip(pending, new_shortlists, strict=True))
            pending = [
                row
                for row in pending
                if not shortlists[row].is_exhaustive
                and shortlists[row].reliable_count < required_count
            ]
            if not pending:
                return list(shortlists.values())
            match_count = sum(shortlists[row].reliable_count for row in pending) / len(pending)
            self._expand_search(count, match_count)

    def _expand_search(self, count: int, match_count: float) -> None:
        """Plan the next round from the selectivity of the last, which found `match_count`."""
        growth = estimate_growth(count, match_count)
        if self.can_postfilter(growth):
            self._overfetch *= growth
        elif self._predicates and not self.is_prefiltering:
            self.enable_prefilter()
        else:
            self._overfetch *= min(growth, RETRY_GROWTH_FACTOR)

    def _search_index(
        self, queries: np.ndarray, count: int, excluded_groups: Collection[GroupKey]
    ) -> list[Neighbors]:
        """Run one round of FAISS, for `count` matches."""
        fetch_count = ceil((count + EXTRA_CANDIDATE_COUNT) * self._overfetch)
        if self._mode is RetrievalMode.FINAL:
            nprobe_multiplier = max(1, fetch_count / CALIBRATED_NEIGHBOR_COUNT)
            fetch_count *= self._oversampling
        else:
            nprobe_multiplier = int(self._overfetch)
        if self._mode is RetrievalMode.POOL:
            fetch_count = max(fetch_count, int(nprobe_multiplier * self._calibrated_count))

        allowed_ids = self._get_allowed_ids(excluded_groups) if self._get_allowed_ids else None
        if allowed_ids is not None and self._mode is not RetrievalMode.APPROXIMATE:
            id_mapper = self._index.space.id_mapper
            allowed_vector_count = len(allowed_ids) * id_mapper.ids_per_content
            if allowed_vector_count <= self._get_brute_force_limit(fetch_count):
                allowed_ids = np.unique(allowed_ids)
                vector_ids = id_mapper.to_vector_ids(allowed_ids).tolist()
                return [Neighbors(allowed_ids.tolist(), vector_ids, is_exhaustive=True)]
        return self._index.vector_index.search(queries, fetch_count, nprobe_multiplier, allowed_ids)

    def _get_brute_force_limit(self, fetch_count: int) -> int:
        """Return the number of allowed vectors up to which all are rescored, without FAISS."""
        if self._mode is RetrievalMode.FINAL:
            return _MAX_RESCORE_RATIO * fetch_count
        return max(fetch_count, _MAX_RESCORE_RATIO * self._calibrated_count)

    def _build_shortlists(
        self, found: list[Neighbors], count: int, postfilter: Postfilter
    ) -> list[_Shortlist]:
        """Post-filter each query's neighbors, and keep those that are worth rescoring."""
        if self._mode is RetrievalMode.FINAL:
            return [
                _Shortlist(ids, vector_ids, len(ids) // self._oversampling, is_exhaustive)
                for ids, vector_ids, is_exhaustive in found
            ]
        matching_ids = postfilter(set[int]().union(*(neighbors.content_ids for neighbors in found)))
        max_count = max(count + EXTRA_CANDIDATE_COUNT, self._calibrated_count)
        shortlists = []
        for ids, vector_ids, is_exhaustive in found:
            ids = list(filter(matching_ids.__contains__, ids))
            if not is_exhaustive:
                del ids[max_count:]
            shortlists.append(_Shortlist(ids, vector_ids, len(ids), is_exhaustive))
        return shortlists

    def _select_matching_ids(self, content_ids: set[int]) -> set[int]:
        """Return those of `content_ids` that have a matching image. Some may be deleted."""
        if not self._predicates:
            return content_ids
        if self._cached_match_ids is None:
            return self._reader.filter_content_ids(sorted(content_ids), self._filter)
        ids = np.fromiter(content_ids, np.int64)
        return set(ids[is_in_dense(ids, self._cached_match_ids)].tolist())

    @cached_property
    def _cached_match_ids(self) -> np.ndarray | None:
        """The matching contents, if the filter cache can list them without SQL."""
        cache = self._index.filter_cache
        # A term may have so many postings that reading them is slower than testing the candidates.
        has_terms = any(predicate.term_hashes for predicate in self._predicates)
        if has_terms or not cache.is_cached(self._predicates):
            return None
        return cache.evaluate_predicates(self._reader, self._predicates)(())

    def _rescore_exact(self, query_vectors: np.ndarray, shortlist: _Shortlist) -> list[Candidate]:
        """Return the shortlist's contents that still exist, by the true metric, nearest first."""
        space = self._index.space
        vector_ids = shortlist.content_ids
        if space.regions:
            content_ids, stride = set(shortlist.content_ids), space.id_mapper.ids_per_content
            vector_ids = [id_ for id_ in shortlist.vector_ids if id_ // stride in content_ids]

        # Each round contains most of the previous one.
        rescored = self._rescored_by_query.setdefault(query_vectors.tobytes(), {})
        new_ids = [vector_id for vector_id in vector_ids if vector_id not in rescored]
        for batch in batched(new_ids, _RESCORE_BATCH_SIZE):
            candidates = self._read_candidates(query_vectors, batch)
            rescored.update({candidate.vector_id: candidate for candidate in candidates})

        candidates = sorted(filter(None, map(rescored.get, vector_ids)))
        if not space.regions:
            return candidates
        best_by_content: dict[int, Candidate] = {}
        for candidate in candidates:
            best_by_content.setdefault(candidate.content_id, candidate)
        return list(best_by_content.values())

    def _read_candidates(
        self, query_vectors: np.ndarray, vector_ids: Sequence[int]
    ) -> list[Candidate]:
        """Return a candidate for each of `vector_ids` that the catalog still has."""
        space = self._index.space
        ids, vectors, boxes = self._reader.vectors.get_by_ids(space, vector_ids)
        distances = compute_distances(query_vectors, vectors, space.metric)
        return list(
            map(
                Candidate,
                distances.min(axis=0).tolist(),
                ids.tolist(),
                space.id_mapper.to_content_ids(ids).tolist(),
                distances.argmin(axis=0).tolist(),
                boxes,
                vectors if self._mode is RetrievalMode.POOL else [_NO_VECTOR] * len(ids),
                strict=True,
            )
        )


def estimate_growth(required_count: int, found_count: float) -> float:
    """Return how many times wider the next round must be, with a margin, after `found_count`."""
    target_count = required_count + max(EXTRA_CANDIDATE_COUNT, required_count // 4)
    return max(target_count / max(1, found_count), _MIN_GROWTH)


def _select_reliable(candidates: list[Candidate], shortlist: _Shortlist) -> list[Candidate]:
    """Return the candidates below the distance at which FAISS may have missed a nearer content.

    Ties at that bound are left out, so that a wider round fetches all of them. Once the shortlist
    has _MAX_TIE_CANDIDATES they are included, which ends the search.
    """
    reliable_ids = set(shortlist.content_ids[: shortlist.reliable_count])
    stored_count = sum(candidate.content_id in reliable_ids for candidate in candidates)
    if not stored_count:
        return []
    distance = candidates[stored_count - 1].distance
    tolerance = _FLOAT32_TOLERANCE * (distance + _FLOAT32_TOLERANCE)
    includes_ties = len(shortlist.content_ids) >= _MAX_TIE_CANDIDATES
    bound = distance + tolerance if includes_ties else distance - tolerance
    return [candidate for candidate in candidates if candidate.distance < bound]
