"""Instance identification: retrieve candidates, and keep those that pass geometric verification."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import islice
from typing import NamedTuple

import numpy as np

from serupa.concurrency import map_in_threads
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.search.blas import use_single_blas_thread
from serupa.indexer.search.options import SearchParams
from serupa.indexer.search.pipeline import validate_search_params
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.search.results import select_best_per_group
from serupa.indexer.sources.file_reader import compute_digest
from serupa.indexer.verification.candidates import CandidateRetriever, EncodersChangedError
from serupa.indexer.verification.evidence import Evidence, VerifiedMatch
from serupa.indexer.verification.homography import MAX_TRACKED_POINTS, Correspondences
from serupa.indexer.verification.verifier import AlignedCandidate, Verifier
from serupa.models.imaging import Box, DecodedImage, DecoderInput


class _Round(NamedTuple):
    candidate_count: int
    forced_count: int
    """The number of its first candidates that are aligned however few votes they have."""


_ROUNDS = (_Round(16, 2), _Round(32, 0), _Round(64, 0))
_MAX_CANDIDATES = sum(candidate_count for candidate_count, _ in _ROUNDS)
_CANDIDATES_BEFORE_CROPS = _MAX_CANDIDATES - _ROUNDS[-1].candidate_count
_MIN_VOTES_BY_RANK = (4,) * 3 + (15,) * 13
"""The votes that a candidate needs to be aligned, by its rank in its round's vote."""
_MATCH_NEIGHBOR_COUNT = 8
_QUERY_MIN_EDGE = 512
_MIN_BACKGROUND_AREA_FRACTION = 0.8
_MAX_EXTRA_REGIONS = 4
_MIN_REGION_EDGE_FRACTION = 0.6
"""The shorter edge of a region that is searched too, relative to the match beside it."""


def identify_image(
    catalog: Catalog,
    resources: ResourceCache,
    source: DecoderInput,
    box: Box | None,
    params: SearchParams,
    min_strength: float,
) -> list[VerifiedMatch]:
    """Return the images that show the same object as `source`, the strongest match first."""
    with catalog.read_transaction() as reader:
        validate_search_params(reader, params)
        decoder = resources.get_decoder(reader)
    query_image = decoder.decode(source, _QUERY_MIN_EDGE, box)
    digest = compute_digest(BytesIO(source)) if isinstance(source, bytes) and not box else b""
    while True:
        with suppress(EncodersChangedError), use_single_blas_thread():
            retriever = CandidateRetriever(catalog, resources, params)
            find_in_region = partial(_find_in_region, catalog, retriever, min_strength)
            query_box = box or Box(0, 0, query_image.width, query_image.height)
            matches = _find_identical_file(catalog, params, digest)
            matches += find_in_region(query_image, query_box, _ROUNDS, matches)
            for region in _iter_unexplained_regions(query_box, matches):
                crop_box = region._replace(x=region.x - query_box.x, y=region.y - query_box.y)
                crop = DecodedImage(query_image.crop(crop_box), region.w, region.h)
                matches += find_in_region(crop, region, _ROUNDS[:1], matches)
            return _select_results(catalog, params, matches)


def _find_identical_file(
    catalog: Catalog, params: SearchParams, digest: bytes
) -> list[VerifiedMatch]:
    """Match by content hash, which also works for an image with no local features."""
    with catalog.read_transaction() as reader:
        content_ids = reader.get_content_ids_by_digest([digest]).values()
        image = next(reader.iter_images_by_content_ids(content_ids, params.where), None)
    if image is None:
        return []
    corners = [(0, 0), (image.width, 0), (image.width, image.height), (0, image.height)]
    perfect_evidence = Evidence(MAX_TRACKED_POINTS, 1, 1, 1, 1, 1, 1)
    return [VerifiedMatch(image, perfect_evidence, corners, corners)]


def _find_in_region(
    catalog: Catalog,
    retriever: CandidateRetriever,
    min_strength: float,
    image: DecodedImage,
    box: Box,
    rounds: Sequence[_Round],
    known_matches: list[VerifiedMatch],
) -> list[VerifiedMatch]:
    """Return the new matches in `image`, which is the region `box` of the query."""
    known_ids = {match.image.content_id for match in known_matches}
    # Known matches are aligned again, since their variants must be compared with them.
    finder = _MatchFinder(catalog, Verifier(image, box))
    candidate_ids = finder.iter_unvisited(
        retriever.retrieve_for_image(image, _MAX_CANDIDATES, _CANDIDATES_BEFORE_CROPS)
    )
    matches: list[VerifiedMatch] = []
    for candidate_count, forced_count in rounds:
        aligned = finder.align_candidates(islice(candidate_ids, candidate_count), forced_count)
        best = max((candidate.match for candidate in aligned), key=_get_strength, default=None)
        if best and _get_strength(best) >= min_strength:
            # Query expansion finds the object's other images, and its variants.
            neighbor_ids = retriever.retrieve_neighbors(
                best.image.content_id, _MATCH_NEIGHBOR_COUNT
            )
            aligned += finder.align_candidates(finder.iter_unvisited(neighbor_ids))
        new = [item for item in aligned if item.match.image.content_id not in known_ids]
        matches += finder.select_matches(new, min_strength)
        if any(not _is_background(match, image) for match in (*known_matches, *matches)):
            break
    return matches


def _iter_unexplained_regions(query_box: Box, matches: list[VerifiedMatch]) -> Iterator[Box]:
    """Yield the regions beside the matches that could hold another object of a similar size.

    The caller appends each region's matches to `matches`, which may leave further regions.
    """
    pending, yielded_count = [query_box], 0
    while pending and yielded_count < _MAX_EXTRA_REGIONS:
        region = pending.pop(0)
        if region != query_box and _find_match_box(region, matches) is None:
            yielded_count += 1
            yield region
        if match_box := _find_match_box(region, matches):
            pending += _split_around_box(region, match_box)


def _find_match_box(region: Box, matches: list[VerifiedMatch]) -> Box | None:
    """Return the bounding box of a match whose center is inside `region`."""
    for match in matches:
        (left, top), (right, bottom) = (
            np.min(match.query_outline, 0),
            np.max(match.query_outline, 0),
        )
        x, y = (left + right) / 2 - region.x, (top + bottom) / 2 - region.y
        if 0 < x < region.w and 0 < y < region.h:
            return Box(*map(int, (left, top, right - left, bottom - top)))
    return None


def _split_around_box(region: Box, box: Box) -> list[Box]:
    """Return the strips of `region` to the left of, to the right of, above and below `box`."""
    right, bottom = box.x + box.w, box.y + box.h
    strips = [
        region._replace(w=box.x - region.x),
        region._replace(x=right, w=region.x + region.w - right),
        region._replace(h=box.y - region.y),
        region._replace(y=bottom, h=region.y + region.h - bottom),
    ]
    min_edge = max(1, _MIN_REGION_EDGE_FRACTION * max(box.w, box.h))
    return [strip for strip in strips if min(strip.w, strip.h) >= min_edge]


class _MatchFinder:
    """Aligns candidates with one region of a query, each content at most once."""

    def __init__(self, catalog: Catalog, verifier: Verifier) -> None:
        self._catalog, self._verifier = catalog, verifier
        self._visited_ids: set[int] = set()
        self._aligned: list[AlignedCandidate] = []

    def select_matches(
        self, candidates: list[AlignedCandidate], min_strength: float
    ) -> list[VerifiedMatch]:
        """Return those that have `min_strength`, also after a comparison with their competitors."""
        matches = map_in_threads(
            lambda candidate: candidate.compare_with_competitors(self._aligned),
            (
                candidate
                for candidate in candidates
                if _get_strength(candidate.match) >= min_strength
            ),
        )
        return [match for match in matches if _get_strength(match) >= min_strength]

    def iter_unvisited(self, content_ids: Iterable[int]) -> Iterator[int]:
        for content_id in content_ids:
            if content_id not in self._visited_ids:
                self._visited_ids.add(content_id)
                yield content_id

    def align_candidates(
        self, candidate_ids: Iterable[int], forced_count: int = 0
    ) -> list[AlignedCandidate]:
        """Match local features with every candidate, and align those with the most votes."""
        content_ids = list(candidate_ids)
        with self._catalog.read_transaction() as reader:
            thumbnails = reader.get_thumbnails(content_ids)
        content_ids = [content_id for content_id in content_ids if content_id in thumbnails]
        results = map_in_threads(
            self._verifier.find_correspondences, [thumbnails[id_] for id_ in content_ids]
        )
        correspondences: dict[int, Correspondences] = dict(zip(content_ids, results, strict=True))

        ranked_ids = sorted(
            content_ids[forced_count:], key=lambda id_: -correspondences[id_].max_votes
        )
        selected_ids = content_ids[:forced_count] + [
            content_id
            for content_id, min_votes in zip(ranked_ids, _MIN_VOTES_BY_RANK, strict=False)
            if correspondences[content_id].max_votes >= min_votes
        ]
        with self._catalog.read_transaction() as reader:
            images = {
                image.content_id: image for image in reader.iter_images_by_content_ids(selected_ids)
            }
        candidates = map_in_threads(
            lambda content_id: self._verifier.verify_candidate(
                images[content_id], thumbnails[content_id], correspondences[content_id]
            ),
            images,
        )
        aligned = [candidate for candidate in candidates if candidate]
        self._aligned += aligned
        return aligned


def _select_results(
    catalog: Catalog, params: SearchParams, matches: list[VerifiedMatch]
) -> list[VerifiedMatch]:
    """Expand each matched content to its images, and return the best of the first k groups."""
    by_content_id = {match.image.content_id: match for match in matches}
    with catalog.read_transaction() as reader:
        images = reader.iter_images_by_content_ids(by_content_id, params.where)
        matches = [replace(by_content_id[image.content_id], image=image) for image in images]
    best_matches = select_best_per_group(
        matches, params.group_by, lambda match: -_get_strength(match)
    )
    return best_matches[: params.k]


def _get_strength(match: VerifiedMatch) -> float:
    return match.evidence.strength


def _is_background(match: VerifiedMatch, query_image: DecodedImage) -> bool:
    """Return whether the match fills the query but is occluded, perhaps by another object."""
    width, height = np.ptp(match.query_outline, axis=0)
    min_area = _MIN_BACKGROUND_AREA_FRACTION * query_image.width * query_image.height
    return bool(width * height > min_area) and not match.evidence.is_whole
