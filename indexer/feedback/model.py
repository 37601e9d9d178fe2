"""What tuning stores for an embedding space, and how a search applies it."""

from io import BytesIO
from typing import NamedTuple

import numpy as np

from serupa.indexer.feedback.adapter import QueryAdapter, Shortlist, build_shortlist
from serupa.indexer.feedback.calibration import build_calibration_inputs, compute_confidences
from serupa.indexer.search.blas import use_single_blas_thread
from serupa.indexer.search.rerankers.base import MAX_IDENTICAL_DISTANCE, CandidatePool, RerankQuery


class TunedModel(NamedTuple):
    adapter: QueryAdapter
    ridge: float
    weights: np.ndarray
    """Of the adapter's features."""
    is_active: bool
    """Whether the scores reorder the results. Otherwise they serve only the confidence."""
    background_score: float
    """The typical total score of a query's wrong candidates."""
    calibration: np.ndarray
    """Empty if there was too little feedback."""

    @property
    def is_calibrated(self) -> bool:
        return self.calibration.size > 0

    def order_candidates(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of `features` in the results' order, and their calibration inputs."""
        scores = features @ self.weights
        order = np.argsort(-scores, kind="stable") if self.is_active else np.arange(len(scores))
        return order, build_calibration_inputs(
            features[order], scores[order], self.background_score
        )

    def rank_shortlist(
        self, shortlist: Shortlist, is_first: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the shortlist's rows in their new order, and each one's confidence or else 0.

        `is_first` is False if an identical image precedes the shortlist.
        """
        with use_single_blas_thread():
            [features] = self.adapter.compute_features(shortlist, np.array([self.ridge]))
        order, inputs = self.order_candidates(features)
        if not self.is_calibrated:
            return order, np.zeros(len(order))
        return order, compute_confidences(self.calibration, inputs, is_first)

    def rerank(
        self, query: RerankQuery, pool: CandidatePool, distances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Permute the first of the reranked `distances`, and return them with their confidences.

        Ties are preserved. An identical image stays at 0 and has a confidence of 1; beyond the
        shortlist, or without a calibration, it is 0.
        """
        new_distances = distances.copy()
        confidences = (distances <= MAX_IDENTICAL_DISTANCE).astype(np.float64)
        shortlist = build_shortlist(query, pool, distances)
        if len(shortlist.ids):
            order, ranked_confidences = self.rank_shortlist(shortlist, not confidences.any())
            rows, ranks = np.nonzero(distances[:, None] == shortlist.distances[order])
            new_distances[rows] = shortlist.distances[ranks]
            confidences[rows] = ranked_confidences[ranks]
        return new_distances, confidences

    def serialize(self) -> bytes:
        """Return a NumPy archive. The names of its arrays are part of the stored format."""
        arrays = self._asdict()
        adapter = arrays.pop("adapter")
        arrays |= adapter._replace(offsets=adapter.offsets.astype(np.float16))._asdict()
        np.savez(buffer := BytesIO(), allow_pickle=False, **arrays)
        return buffer.getvalue()

    @staticmethod
    def deserialize(data: bytes) -> TunedModel:
        with np.load(BytesIO(data), allow_pickle=False) as arrays:
            return TunedModel(
                QueryAdapter(*(arrays[name] for name in QueryAdapter._fields)),
                float(arrays["ridge"]),
                arrays["weights"],
                bool(arrays["is_active"]),
                float(arrays["background_score"]),
                arrays["calibration"],
            )
