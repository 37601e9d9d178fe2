"""Verifies a query against thumbnails: feature matching, alignment and photometric comparison."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from heapq import nlargest
from typing import NamedTuple

import cv2
import numpy as np

from serupa.indexer.catalog.records import ImageRecord
from serupa.indexer.embedding.image_processor import THUMBNAIL_MAX_EDGE
from serupa.indexer.verification.evidence import Polygon, VerifiedMatch
from serupa.indexer.verification.features import (
    LocalFeatures,
    extract_query_features,
    extract_thumbnail_features,
)
from serupa.indexer.verification.homography import (
    AlignedPair,
    Correspondences,
    align_images,
    make_scale_matrix,
    match_features,
)
from serupa.indexer.verification.photometric import is_grayscale, verify_alignment
from serupa.indexer.verification.variants import add_variant_evidence
from serupa.models.imaging import Box, DecodedImage, Decoder
from serupa.models.imaging.decoded_image import shrink_to_max_edge

_QUERY_MAX_EDGE = 1600
_EARLY_EXIT_AGREEMENT = 0.98
_MAX_COMPETITOR_COUNT = 4
_FEATURE_CACHE_SIZE = 256
"""The number of thumbnails. Each entry takes up to 150 kB."""


class AlignedCandidate(NamedTuple):
    """A candidate that fits a homography. It may still be far too weak for a match."""

    match: VerifiedMatch
    pair: AlignedPair
    object_mask: np.ndarray

    def compare_with_competitors(self, candidates: Iterable[AlignedCandidate]) -> VerifiedMatch:
        """Return `match` after a comparison with the best aligned of the other `candidates`."""
        pairs = (candidate.pair for candidate in candidates if candidate is not self)
        competitors = nlargest(_MAX_COMPETITOR_COUNT, pairs, key=lambda pair: pair.inlier_count)
        evidence = add_variant_evidence(
            self.match.evidence, self.pair, self.object_mask, competitors
        )
        return replace(self.match, evidence=evidence)


class Verifier:
    """Verifies candidates for one query, which was cropped to `box` if given. Thread-safe."""

    def __init__(self, query: DecodedImage, box: Box | None) -> None:
        self._query_box = box or Box(0, 0, query.width, query.height)
        self._query_pixels = np.asarray(shrink_to_max_edge(query.pixels, _QUERY_MAX_EDGE))
        self._query_features = extract_query_features(self._query_pixels)
        self._is_query_grayscale = is_grayscale(self._query_pixels)

    def find_correspondences(self, jpeg: bytes) -> Correspondences:
        """Match the thumbnail `jpeg` to the query. This cheap step rejects most candidates."""
        return match_features(_get_thumbnail_features(jpeg), self._query_features)

    def verify_candidate(
        self, image: ImageRecord, jpeg: bytes, correspondences: Correspondences
    ) -> AlignedCandidate | None:
        """Return the result of the strongest hypothesis, without applying a minimum strength."""
        thumbnail = _decode_thumbnail(jpeg)
        has_color = not (self._is_query_grayscale or is_grayscale(thumbnail))
        image_box = Box(0, 0, image.width, image.height)
        best: AlignedCandidate | None = None
        for hypothesis in correspondences.generate_hypotheses():
            pair = align_images(thumbnail, self._query_pixels, hypothesis)
            if pair is None or (result := verify_alignment(pair, has_color)) is None:
                continue
            evidence, polygon, object_mask = result
            if best is None or evidence.strength > best.match.evidence.strength:
                match = VerifiedMatch(
                    image,
                    evidence,
                    _project_polygon(polygon, pair.to_thumbnail, thumbnail, image_box),
                    _project_polygon(polygon, pair.to_query, self._query_pixels, self._query_box),
                )
                best = AlignedCandidate(match, pair, object_mask)
            if best.match.evidence.agreement > _EARLY_EXIT_AGREEMENT:
                break
        return best


def _decode_thumbnail(jpeg: bytes) -> np.ndarray:
    return np.asarray(Decoder().decode(jpeg, THUMBNAIL_MAX_EDGE).pixels)


@lru_cache(_FEATURE_CACHE_SIZE)
def _get_thumbnail_features(jpeg: bytes) -> LocalFeatures:
    return extract_thumbnail_features(_decode_thumbnail(jpeg))


def _project_polygon(
    vertices: np.ndarray, matrix: np.ndarray, pixels: np.ndarray, box: Box
) -> Polygon:
    """Return `vertices` in the coordinates of the original.

    `matrix` maps `vertices` to `pixels`, which is the region `box` of the original, resized.
    """
    scale_matrix = make_scale_matrix(box.w / pixels.shape[1], box.h / pixels.shape[0])
    projected = cv2.perspectiveTransform(vertices[None].astype(float), scale_matrix @ matrix)[0]
    clipped = (projected + 0.5).clip(0, (box.w, box.h)).round().astype(int)
    return [(box.x + x, box.y + y) for x, y in clipped.tolist()]
