"""The JSON documents of HTTP responses, which the commands' --json prints too.

The name of each model is a schema name in the OpenAPI document, so it must not change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from serupa import schemas
from serupa.indexer.filtering.filters import is_public_field
from serupa.indexer.metadata.edits import LABEL_FIELD
from serupa.models.encoders.metric import Metric, Ranking
from serupa.schemas import Evidence


class Region(BaseModel):
    """A box, in pixels of the upright original."""

    x: int
    y: int
    w: int
    h: int


class Image(BaseModel):
    id: int
    key: str | None = Field(description="Your own id for it.")
    source: str | None = Field(description="Its source's name; null for an upload.")
    path: str = Field(
        description="The path below its source; or its URL; or an upload's file name."
    )
    label: str | None
    metadata: dict[str, str | list[str]]
    edited: list[str] = Field(description="The label and the fields that come from an edit.")
    width: int
    height: int
    uploaded: bool
    thumbnail_url: str
    preview_url: str
    file_url: str | None = Field(description="Null for anonymous readers of a public service.")


class Match(Image):
    rank: int
    distance: float
    plain_distance: float = Field(description="The metric's own value, whatever the ranking.")
    region: Region | None = Field(
        description="The best-matching region, if the collection has regions."
    )
    confidence: float | None = Field(
        description="The probability that this is the right answer; null until it is tuned."
    )


class SearchResponse(BaseModel):
    results: list[Match]
    encoder: str
    metric: Metric
    ranking: Ranking
    took_ms: float


class VerifiedImage(Image):
    rank: int
    strength: float = Field(description="The verification score, up to 150.")
    evidence: Evidence
    outline: list[tuple[int, int]] = Field(description="The matched polygon, as x and y.")
    query_outline: list[tuple[int, int]] = Field(description="The same polygon in the query.")


class Identification(BaseModel):
    matches: list[VerifiedImage]


class DoubtfulImage(Image):
    likelier: str = Field(description="The label that its neighbours favour.")
    doubt: float = Field(description="That label's fraction of the vote, minus its own label's.")


class Copy(Image):
    bytes: int
    confirmed: bool = Field(description="False if only thumbnails could be compared.")


class Duplicates(BaseModel):
    groups: list[list[Copy]] = Field(description="In each, the copy with the most pixels first.")


class Doubts(BaseModel):
    doubts: list[DoubtfulImage]


class LabelScore(BaseModel):
    label: str
    score: float


class Classification(BaseModel):
    labels: list[LabelScore]
    source: Literal["model", "neighbours"]


def serialize_classification(scores: schemas.LabelScores) -> Classification:
    labels = [LabelScore(label=label, score=score) for label, score in scores.items()]
    return Classification(labels=labels, source=scores.source)


@dataclass(frozen=True)
class ResponseSerializer:
    """Turns results into documents, with their URLs and without what the reader may not see."""

    public_fields: frozenset[str] | None = None
    """The normalized names of the visible fields, or None for a reader with full access."""
    root_path: str = ""
    sign_path: Callable[[str], str] = lambda path: ""
    """Returns the query parameters that authorize a GET of the path."""
    can_write: bool = False

    @property
    def has_full_access(self) -> bool:
        return self.public_fields is None

    def can_read_field(self, name: str) -> bool:
        return is_public_field(name, self.public_fields)

    def can_read_attribute(self, name: Literal["key", "source"]) -> bool:
        return self.public_fields is None or name in self.public_fields

    def serialize_image(self, record: schemas.Record) -> Image:
        return Image(**self._serialize_fields(record))

    def serialize_search_results(self, results: schemas.SearchResults) -> SearchResponse:
        matches = [
            Match(
                **self._serialize_fields(hit),
                rank=rank,
                distance=hit.distance,
                plain_distance=hit.plain_distance,
                region=Region(**hit.region._asdict()) if hit.region else None,
                confidence=hit.confidence,
            )
            for rank, hit in enumerate(results, start=results.offset + 1)
        ]
        return SearchResponse(
            results=matches,
            encoder=results.encoder,
            metric=results.metric,
            ranking=results.ranking,
            took_ms=round(1000 * sum(results.stage_seconds.values()), 2),
        )

    def serialize_identification(self, matches: list[schemas.Match]) -> Identification:
        return Identification(
            matches=[
                VerifiedImage(
                    **self._serialize_fields(match),
                    rank=rank,
                    strength=match.strength,
                    evidence=match.evidence,
                    outline=match.outline,
                    query_outline=match.query_outline,
                )
                for rank, match in enumerate(matches, start=1)
            ]
        )

    def serialize_label_issues(self, issues: list[schemas.Doubt]) -> Doubts:
        return Doubts(
            doubts=[
                DoubtfulImage(
                    **self._serialize_fields(issue), likelier=issue.likelier, doubt=issue.doubt
                )
                for issue in issues
            ]
        )

    def serialize_duplicates(self, groups: list[list[schemas.Duplicate]]) -> Duplicates:
        def serialize(image: schemas.Duplicate) -> Copy:
            return Copy(
                **self._serialize_fields(image), bytes=image.bytes, confirmed=image.confirmed
            )

        return Duplicates(groups=[[serialize(image) for image in group] for group in groups])

    def _serialize_fields(self, record: schemas.Record) -> dict[str, Any]:
        """Return the fields of `Image`, which every other document of a record extends."""
        # A URL would give an anonymous reader the original, and an upload's path is its client's.
        hides_path = (record.uploaded or schemas.is_url(record)) and not self.has_full_access
        return {
            "id": record.id,
            "key": record.key if self.can_read_attribute("key") else None,
            "edited": [
                name for name in record.edited if name == LABEL_FIELD or self.can_read_field(name)
            ],
            "source": record.source if self.can_read_attribute("source") else None,
            "path": schemas.get_file_name(record) if hides_path else record.path,
            "label": record.label,
            "metadata": {
                name: value for name, value in record.metadata.items() if self.can_read_field(name)
            },
            "width": record.width,
            "height": record.height,
            "uploaded": record.uploaded,
            "thumbnail_url": self._build_url(record, "thumbnail"),
            "preview_url": self._build_url(record, "preview"),
            "file_url": self._build_url(record, "file") if self.has_full_access else None,
        }

    def _build_url(self, record: schemas.Record, rendition: str) -> str:
        # `v` changes with the pixels: an open page reuses the image of a URL, whatever its ETag.
        path = f"/images/{record.id}/{rendition}"
        return f"{self.root_path}{path}?v={record.content_id}{self.sign_path(path)}"
