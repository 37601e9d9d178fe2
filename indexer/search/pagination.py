"""The last stage of a search: from candidates to images, one for each group, and to one page."""

from collections.abc import Iterable
from itertools import batched
from operator import itemgetter

import numpy as np

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.filtering.filters import MATCH_ALL
from serupa.indexer.search.index_manager import SpaceIndex
from serupa.indexer.search.options import SearchParams
from serupa.indexer.search.results import SearchHit, get_image_group_key, select_best_per_group
from serupa.indexer.search.retrieval import (
    EXTRA_CANDIDATE_COUNT,
    RETRY_GROWTH_FACTOR,
    Candidate,
    RetrievalMode,
    Retriever,
    estimate_growth,
)
from serupa.indexer.vectors.index import CALIBRATED_NEIGHBOR_COUNT
from serupa.models.imaging import Box

_FIRST_BLOCK_DEPTH = CALIBRATED_NEIGHBOR_COUNT - EXTRA_CANDIDATE_COUNT
_BLOCK_GROWTH_FACTOR = 3
_RECORD_BATCH_SIZE = 2000

type ScoredCandidate = tuple[float, Candidate]
"""A candidate, after the distance by which it is ranked."""


class Paginator:
    """Builds one query's ranking from the top, as far as the requested page.

    A wider search of a compressed index can find an image that a narrower one missed. So the
    ranking grows in blocks that end at fixed depths (16, 48, 144, ...), whatever `k` and `offset`
    are, and a block never changes an earlier one. Pages therefore partition one ranking.
    """

    def __init__(
        self,
        reader: CatalogReader,
        index: SpaceIndex,
        query_vectors: np.ndarray,
        params: SearchParams,
        example_ids: Iterable[int],
    ) -> None:
        self._reader, self._index = reader, index
        self._query_vectors, self._params = query_vectors, params
        # An example's whole group is left out, so that a product doesn't recommend itself.
        self._example_groups = {
            get_image_group_key(reader.get_image(image_id), params.group_by)
            for image_id in example_ids
        }
        self._closed_groups = set(self._example_groups)
        self._hits: list[SearchHit] = []
        # These contents have no image left to rank, so their records aren't read again.
        self._consumed_ids: set[int] = set()

    def build_page(self, pool: list[ScoredCandidate]) -> list[SearchHit]:
        """Return the page of the ranking that starts with `pool` and continues in plain order."""
        params = self._params
        page_end = params.offset + params.k
        pool = sorted(pool, key=itemgetter(0))
        self._append_hits(self._select_hits(pool, page_end, page_end + EXTRA_CANDIDATE_COUNT))
        if len(self._hits) < page_end:
            self._consumed_ids.update(candidate.content_id for _, candidate in pool)
            self._extend_ranking(page_end, min_distance=pool[-1][0] if pool else 0)
        page = self._hits[params.offset : page_end]
        return [hit for hit in page if hit.distance <= params.max_distance]

    def _extend_ranking(self, page_end: int, min_distance: float) -> None:
        """Append blocks until the ranking has `page_end` hits, or there are no more."""
        params = self._params
        retriever = Retriever(
            self._reader, self._index, params.where, RetrievalMode.FINAL, params.group_by
        )
        # An exact index gives the same ranking at any depth, so one block suffices.
        depth = _FIRST_BLOCK_DEPTH if self._index.vector_index.is_compressed else page_end
        while len(self._hits) < page_end:
            while depth <= len(self._hits):
                depth *= _BLOCK_GROWTH_FACTOR
            block = self._retrieve_block(retriever, depth)
            # An image that the pool or an earlier block missed must not break the order.
            self._append_hits(
                hit._replace(distance=min_distance) if hit.distance < min_distance else hit
                for hit in block
            )
            if len(self._hits) < depth:
                return
            min_distance = self._hits[-1].distance
            self._consumed_ids.update(
                hit.image.content_id for hit in block if hit.distance < block[-1].distance
            )

    def _retrieve_block(self, retriever: Retriever, depth: int) -> list[SearchHit]:
        """Return the hits that extend the ranking to `depth`; fewer only if it ends before that."""
        group_by, block_size = self._params.group_by, depth - len(self._hits)
        count = initial_count = max(
            depth, depth + 2 * len(self._example_groups) - EXTRA_CANDIDATE_COUNT
        )
        can_prefilter = group_by is not None or self._params.where != MATCH_ALL
        block: list[SearchHit] = []
        while True:
            excluded_groups = []
            if group_by is not None:
                excluded_groups = [
                    *self._closed_groups,
                    *(h.get_group_key(group_by) for h in block),
                ]
            candidates, is_exhaustive = retriever.retrieve_candidates(
                self._query_vectors, count, excluded_groups
            )
            scored = [
                (candidate.distance, candidate)
                for candidate in candidates
                if candidate.content_id not in self._consumed_ids
            ]
            hits = self._select_hits(scored, block_size, _RECORD_BATCH_SIZE)
            previous_size = len(block)
            block = select_best_per_group(block + hits, group_by)[:block_size] if block else hits
            if (
                len(block) == block_size
                or is_exhaustive
                or candidates[-1].distance > self._params.max_distance
            ):
                return block

            # Too few match or are in new groups: search wider if that is cheap, or else pre-filter.
            fetch_count = estimate_growth(block_size, len(block)) * (count + EXTRA_CANDIDATE_COUNT)
            if not can_prefilter or (retriever.is_prefiltering and len(block) == previous_size):
                count *= RETRY_GROWTH_FACTOR
            elif retriever.can_postfilter(fetch_count / (initial_count + EXTRA_CANDIDATE_COUNT)):
                count = int(fetch_count) - EXTRA_CANDIDATE_COUNT
            else:
                retriever.enable_prefilter()

    def _select_hits(
        self, candidates: list[ScoredCandidate], max_count: int, batch_size: int
    ) -> list[SearchHit]:
        """Return the best image of each of the first `max_count` groups that aren't closed.

        `candidates` are in ascending order. Their records are read `batch_size` at a time.
        """
        group_by, has_regions = self._params.group_by, self._index.space.regions
        hits: list[SearchHit] = []
        for batch in batched(candidates, batch_size):
            if len(hits) == max_count and hits[-1].distance < batch[0][0]:
                break
            by_content_id = {scored[1].content_id: scored for scored in batch}
            images = self._reader.iter_images_by_content_ids(by_content_id, self._params.where)
            # One content may have any number of images.
            for image_batch in batched(images, _RECORD_BATCH_SIZE):
                for image in image_batch:
                    if get_image_group_key(image, group_by) not in self._closed_groups:
                        distance, candidate = by_content_id[image.content_id]
                        region = Box(*candidate.box) if has_regions else None
                        hits.append(SearchHit(image, distance, candidate.distance, region))
                hits = select_best_per_group(hits, group_by)[:max_count]
        return hits

    def _append_hits(self, hits: Iterable[SearchHit]) -> None:
        for hit in hits:
            self._hits.append(hit)
            self._closed_groups.add(hit.get_group_key(self._params.group_by))
