"""Finds the cheapest `nprobe` and oversampling at which a compressed index reaches the recall."""

from itertools import product

import faiss
import numpy as np

from serupa.indexer.vectors.faiss_utils import get_faiss_metric
from serupa.indexer.vectors.index import CALIBRATED_NEIGHBOR_COUNT, IvfSearchParams
from serupa.models.encoders.metric import Metric

_TARGET_RECALL = 0.995
"""Well over the documented 0.97, because stored vectors are easier queries than new images."""
_QUERY_COUNT = 200
_RECALL_DEPTH = 16
_NPROBE_CHOICES = (16, 24, 32, 48, 64, 128, 256)
_OVERSAMPLING_CHOICES = (2, 4, 8, 16, 32)
_OVERSAMPLING_COST = 8
"""One more unit of oversampling takes about as long as this many probes."""


class RecallCalibrator:
    """Tracks the exact neighbors of a sample of `rows` while all vectors are streamed through."""

    def __init__(self, rows: np.ndarray, metric: Metric) -> None:
        self._queries = rows[:: max(1, len(rows) // _QUERY_COUNT)].copy()
        self._faiss_metric = get_faiss_metric(metric)
        self._ground_truth = faiss.ResultHeap(len(self._queries), _RECALL_DEPTH + 1)

    def update_ground_truth(self, rows: np.ndarray, ids: np.ndarray) -> None:
        """Include one block of vectors in the exact search."""
        distances, indices = faiss.knn(self._queries, rows, _RECALL_DEPTH + 1, self._faiss_metric)
        self._ground_truth.add_result(distances, np.where(indices < 0, -1, ids[indices]))

    def find_cheapest_params(self, index: faiss.Index) -> IvfSearchParams | None:
        """Return the cheapest parameters that reach the target recall, or None if none do."""
        self._ground_truth.finalize()
        choices = {
            IvfSearchParams(min(nprobe, index.nlist), oversampling)
            for nprobe, oversampling in product(_NPROBE_CHOICES, _OVERSAMPLING_CHOICES)
        }
        for params in sorted(choices, key=_estimate_cost):
            if self._measure_recall(index, params) >= _TARGET_RECALL:
                return params
        return None

    def _measure_recall(self, index: faiss.Index, params: IvfSearchParams) -> float:
        """Return the fraction of true neighbors among the candidates, before rescoring."""
        _, candidate_ids = index.search(
            self._queries,
            CALIBRATED_NEIGHBOR_COUNT * params.oversampling,
            params=faiss.SearchParametersIVF(nprobe=params.nprobe),
        )
        is_found = (self._ground_truth.I[:, :, None] == candidate_ids[:, None]).any(axis=2)
        # Column 0 is the query itself. Among identical vectors, any one counts as correct.
        return float((is_found | (self._ground_truth.D == 0))[:, 1:].mean())


def _estimate_cost(params: IvfSearchParams) -> int:
    return params.nprobe + _OVERSAMPLING_COST * params.oversampling
