"""An immutable FAISS index: a base index, and a small delta index of newer vectors."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import faiss
import numpy as np

from serupa.indexer.vectors.faiss_utils import (
    VectorBlock,
    add_vector_blocks,
    compute_inverted_list_mask,
    create_flat_index,
    to_faiss_vectors,
    use_faiss_threads,
)
from serupa.indexer.vectors.ids import VectorIdMapper
from serupa.models.encoders.metric import Metric

CALIBRATED_NEIGHBOR_COUNT = 24
"""The number of neighbors that a default search fetches: 16, and a margin of 8."""
MAX_DELTA_VALUES = 2_000_000
"""A delta index with more float32 values than this is due for a merge."""

_COMPRESSED_REGIONS_PER_CONTENT = 3
"""Quantization may misorder a content's regions, so this many of them are returned."""
_ALLOWED_VECTORS_PER_NEIGHBOR = 3
"""A filtered search probes enough lists to meet this many allowed vectors for each neighbor."""
_DISTANT_NPROBE_FRACTION = 1 / 8
"""The fraction of the inverted lists to probe when the neighbors may be far from the query."""
_OUT_OF_DISTRIBUTION_OVERSAMPLING = 16
_OUT_OF_DISTRIBUTION_QUERY_SCALE = 30


class IvfSearchParams(NamedTuple):
    """The calibrated parameters of a compressed (IVF) index. The defaults are a flat index's."""

    nprobe: int = 0
    oversampling: int = 1
    """The number of candidates to rescore for each neighbor."""


class Neighbors(NamedTuple):
    """The result of one query, nearest first by FAISS's distances."""

    content_ids: list[int]
    vector_ids: list[int]
    """The best vector of each content, or its best few on a compressed index with regions."""
    is_exhaustive: bool
    """Whether no allowed content is left out."""


class _SearchPlan(NamedTuple):
    """The part of the index that one search scans."""

    nprobe: int
    is_complete: bool
    """Whether that part includes every allowed vector."""
    vector_bitmap: np.ndarray | None = None
    list_bitmap: np.ndarray | None = None


@dataclass(frozen=True)
class VectorIndex:
    """A searchable set of vectors. Updates are copy-on-write, so searches need no lock.

    New vectors go to `delta_index`, which is small enough to copy. Deleted vectors stay until the
    next build, so the caller must expect ids that no longer exist.
    """

    metric: Metric
    id_mapper: VectorIdMapper
    search_params: IvfSearchParams
    base_index: faiss.Index
    delta_index: faiss.Index | None = None
    query_scale: float = 1
    """A factor for each query. Among unit vectors it doesn't change the exact order."""

    @property
    def is_compressed(self) -> bool:
        return self.search_params.nprobe > 0

    @property
    def vector_count(self) -> int:
        return int(self.base_index.ntotal + (self.delta_index.ntotal if self.delta_index else 0))

    @property
    def needs_merge(self) -> bool:
        delta = self.delta_index
        return delta is not None and delta.ntotal * delta.d > MAX_DELTA_VALUES

    def with_added_blocks(self, blocks: Iterable[VectorBlock]) -> VectorIndex:
        """Return a copy whose delta index also has the vectors of `blocks`."""
        base, delta = self.base_index, self.delta_index
        delta = faiss.clone_index(delta) if delta else create_flat_index(base.d, base.metric_type)
        add_vector_blocks(delta, blocks, self.metric)
        return replace(self, delta_index=delta)

    def with_merged_delta(self) -> VectorIndex:
        """Return a copy whose base index has all the vectors."""
        if self.delta_index is None:
            return self
        base = faiss.clone_index(self.base_index)
        rows = faiss.downcast_index(self.delta_index.index).reconstruct_n()
        base.add_with_ids(rows, faiss.vector_to_array(self.delta_index.id_map))
        return replace(self, base_index=base, delta_index=None)

    def with_out_of_distribution_params(self) -> VectorIndex:
        """Return a copy that searches wider, for queries unlike those used in calibration."""
        if not self.is_compressed:
            return self
        search_params = IvfSearchParams(
            max(self.search_params.nprobe, int(self.base_index.nlist * _DISTANT_NPROBE_FRACTION)),
            max(self.search_params.oversampling, _OUT_OF_DISTRIBUTION_OVERSAMPLING),
        )
        # A long query selects lists by direction; a unit one would select the most diffuse lists.
        query_scale = _OUT_OF_DISTRIBUTION_QUERY_SCALE if self.metric == "cosine" else 1
        return replace(self, search_params=search_params, query_scale=query_scale)

    def search(
        self,
        queries: np.ndarray,
        content_count: int,
        nprobe_multiplier: float,
        allowed_content_ids: np.ndarray | None,
    ) -> list[Neighbors]:
        """Return up to `content_count` nearest contents for each query.

        `queries` has the shape (query, view, dimension); a vector counts at its nearest view.
        """
        if allowed_content_ids is not None and not len(allowed_content_ids):
            return [Neighbors([], [], is_exhaustive=True) for _ in queries]
        # The regions of one image resemble each other, so many of them fill the top ranks.
        vectors_per_content = ceil(self.id_mapper.ids_per_content / 4)
        vector_count = min(content_count * vectors_per_content, self.vector_count + 1)
        plan = self._plan_search(vector_count, nprobe_multiplier, allowed_content_ids)
        results = []
        for ids in self._search_vector_ids(queries, vector_count, plan):
            is_exhaustive = plan.is_complete and len(ids) < vector_count
            ids = ids[:vector_count]
            neighbors = Neighbors(ids, ids, is_exhaustive)
            if self.id_mapper.regions:
                neighbors = self._group_regions(ids, content_count, is_exhaustive)
            results.append(neighbors)
        return results

    def _plan_search(
        self, vector_count: int, nprobe_multiplier: float, allowed_ids: np.ndarray | None
    ) -> _SearchPlan:
        vector_bitmap = None if allowed_ids is None else self.id_mapper.build_bitmap(allowed_ids)
        if not self.is_compressed:
            return _SearchPlan(0, True, vector_bitmap)
        nprobe, nlist = ceil(self.search_params.nprobe * nprobe_multiplier), self.base_index.nlist
        if allowed_ids is None:
            return _SearchPlan(min(nprobe, nlist), nprobe >= nlist)
        # The allowed vectors may be far from the query, and sparse in each list.
        list_mask = compute_inverted_list_mask(self.base_index, self.id_mapper, allowed_ids)
        list_count = int(list_mask.sum())
        nprobe_if_distant = nprobe_multiplier * nlist * _DISTANT_NPROBE_FRACTION
        nprobe_if_sparse = (
            _ALLOWED_VECTORS_PER_NEIGHBOR * vector_count * list_count / len(allowed_ids)
        )
        nprobe = ceil(max(2 * nprobe, nprobe_if_distant, nprobe_if_sparse))
        list_bitmap = np.packbits(list_mask, bitorder="little")
        return _SearchPlan(
            max(1, min(nprobe, list_count)), nprobe >= list_count, vector_bitmap, list_bitmap
        )

    def _search_vector_ids(
        self, queries: np.ndarray, count: int, plan: _SearchPlan
    ) -> list[list[int]]:
        """Return each query's distinct vector ids: `count` for each view and each index, merged."""
        query_count, view_count, dimension = queries.shape
        rows = self.query_scale * to_faiss_vectors(queries.reshape(-1, dimension), self.metric)
        vector_selector, list_selector = (
            None if bitmap is None else faiss.IDSelectorBitmap(bitmap)
            for bitmap in (plan.vector_bitmap, plan.list_bitmap)
        )
        base_params = flat_params = faiss.SearchParameters(sel=vector_selector)
        if self.is_compressed:
            quantizer_params = faiss.SearchParameters(sel=list_selector)
            base_params = faiss.SearchParametersIVF(
                sel=vector_selector, nprobe=plan.nprobe, quantizer_params=quantizer_params
            )
        with use_faiss_threads(1):  # Requests already run in parallel.
            results = [self.base_index.search(rows, count, params=base_params)]
            if self.delta_index:
                results.append(self.delta_index.search(rows, count, params=flat_params))

        distances, ids = results[0]
        if len(results) > 1 or view_count > 1:
            distances, ids = (
                np.hstack(arrays).reshape(query_count, -1) for arrays in zip(*results, strict=True)
            )
            ids = np.take_along_axis(ids, np.argsort(distances, kind="stable"), axis=1)
        id_lists = [row[row >= 0].tolist() for row in ids]  # FAISS pads with -1.
        return id_lists if view_count == 1 else [list(dict.fromkeys(row)) for row in id_lists]

    def _group_regions(
        self, vector_ids: list[int], content_count: int, is_exhaustive: bool
    ) -> Neighbors:
        """Return the first `content_count` contents of `vector_ids`, each with its best regions."""
        region_count = _COMPRESSED_REGIONS_PER_CONTENT if self.is_compressed else 1
        stride = self.id_mapper.ids_per_content
        regions_by_content: dict[int, list[int]] = {}
        for vector_id in vector_ids:
            if (content_id := vector_id // stride) in regions_by_content:
                regions_by_content[content_id].append(vector_id)
            elif len(regions_by_content) < content_count:
                regions_by_content[content_id] = [vector_id]
            else:
                is_exhaustive = False
        best_ids = [id_ for ids in regions_by_content.values() for id_ in ids[:region_count]]
        return Neighbors(list(regions_by_content), best_ids, is_exhaustive)
