"""Compares catalog snapshots, to validate data that was cached from one of them."""

from enum import Enum, auto

from serupa.indexer.catalog.reader import CatalogReader

_TOKEN_HISTORY_LENGTH = 64
"""More revisions than are committed during one search."""


class RevisionRelation(Enum):
    """The position of a reader's snapshot relative to a `RevisionMarker`."""

    EARLIER = auto()
    SAME = auto()
    LATER = auto()
    UNRELATED = auto()
    """The catalog was replaced by another one, or by a diverged copy."""


class RevisionMarker:
    """A snapshot's revision with its recent tokens: diverged copies reuse revision numbers."""

    def __init__(self, reader: CatalogReader) -> None:
        self.revision = reader.state.revision
        self._tokens = reader.get_revision_tokens(
            self.revision - _TOKEN_HISTORY_LENGTH, self.revision
        )

    @property
    def token(self) -> int | None:
        return self._tokens.get(self.revision)

    def compare_to(self, reader: CatalogReader) -> RevisionRelation:
        revision = reader.state.revision
        common_revision = min(revision, self.revision)
        token = self._tokens.get(common_revision)
        if token is None or reader.get_revision_token(common_revision) != token:
            return RevisionRelation.UNRELATED
        if revision == self.revision:
            return RevisionRelation.SAME
        return RevisionRelation.LATER if revision > self.revision else RevisionRelation.EARLIER
