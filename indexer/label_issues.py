"""kNN label-noise detection, for `doubts`: finds the labels that an image's neighbors outvote."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import ImageRecord
from serupa.indexer.search.classify import VOTE_SEARCH_OPTIONS, classify_by_vote
from serupa.indexer.search.index_manager import SpaceIndex
from serupa.indexer.search.retrieval import RetrievalMode, Retriever


class LabelIssue(NamedTuple):
    """An image whose label lost its neighbors' vote."""

    image: ImageRecord
    suggested_label: str
    margin: float
    """The suggested label's fraction of the vote, minus that of the image's own label."""


class _VoterCache:
    """The labeled images of the contents that have been retrieved."""

    def __init__(self, reader: CatalogReader) -> None:
        self._reader = reader
        self._voters_by_content: dict[int, list[tuple[int, str]]] = defaultdict(list)

    def load_labeled_contents(self, content_ids: set[int]) -> set[int]:
        """Read the labels of `content_ids`, and return the ids of those that have one."""
        new_ids = sorted(content_ids.difference(self._voters_by_content))
        for content_id, image_id, label in self._reader.get_content_labels(new_ids):
            self._voters_by_content[content_id].append((image_id, label))
        return self._voters_by_content.keys() & content_ids

    def list_votes(self, content_ids: list[int], judged_image_id: int) -> list[str]:
        """Return one label for each content, however many images share it."""
        labels = []
        for content_id in content_ids:
            for image_id, label in self._voters_by_content[content_id]:
                if image_id != judged_image_id:
                    labels.append(label)
                    break
        return labels


def detect_label_issues(
    reader: CatalogReader, index: SpaceIndex, images: Sequence[ImageRecord]
) -> list[LabelIssue]:
    """Return an issue for each of `images` whose nearest labeled neighbors prefer another label."""
    vectors = reader.vectors.get_global_vectors(index.space, (image.content_id for image in images))
    if not vectors:
        return []
    vote_count, voters = VOTE_SEARCH_OPTIONS.k, _VoterCache(reader)
    retriever = Retriever(reader, index, VOTE_SEARCH_OPTIONS.where, RetrievalMode.APPROXIMATE)
    # One more than the votes, since an image finds its own content.
    id_lists = retriever.retrieve_content_ids(
        np.stack([*vectors.values()]), vote_count + 1, voters.load_labeled_contents
    )
    neighbor_ids = dict(zip(vectors, id_lists, strict=True))

    issues = []
    for image in images:
        labels = voters.list_votes(neighbor_ids.get(image.content_id, []), image.id)
        # By rank, so that one mislabeled near-duplicate can't outvote all other neighbors.
        weights = [1 / rank for rank, _ in enumerate(labels[:vote_count], start=1)]
        scores = classify_by_vote(labels[:vote_count], weights).scores
        if scores and scores[0][0] != image.label:
            suggested_label, top_score = scores[0]
            margin = top_score - dict(scores).get(str(image.label), 0)
            issues.append(LabelIssue(image, suggested_label, margin))
    return issues


def select_top_label_issues(issues: list[LabelIssue], limit: int) -> list[LabelIssue]:
    """Return the `limit` issues with the largest margins, ties by image id."""
    return sorted(issues, key=lambda issue: (-issue.margin, issue.image.id))[:limit]
