"""The result types of a collection. The command line and HTTP format these same objects."""

import os
import re
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self
from urllib.parse import unquote

from serupa.indexer.catalog.records import URL_SCHEME_SEPARATOR, ImageRecord
from serupa.indexer.collection_info import CollectionInfo, EncoderFacts, SourceFacts
from serupa.indexer.feedback.results import CrossValidation, Feedback, TuningReport
from serupa.indexer.field_definitions import FieldFacts
from serupa.indexer.filtering.stored_fields import UnparsedValue
from serupa.indexer.sync.plan import PlannedChange
from serupa.indexer.verification.evidence import Evidence, Polygon
from serupa.models.encoders.metric import Metric, Ranking
from serupa.models.imaging import Box

if TYPE_CHECKING:
    from serupa.indexer.label_issues import LabelIssue
    from serupa.indexer.search.results import RankedResults
    from serupa.indexer.sync.run import SyncReport

__all__ = [
    "Box",
    "CrossValidation",
    "EncoderFacts",
    "Evidence",
    "Feedback",
    "FieldFacts",
    "PlannedChange",
    "SourceFacts",
    "TuningReport",
    "UnparsedValue",
]
"""The public result types that are defined elsewhere."""

_URL_SUFFIX = re.compile(r"(?:[?#]|(?<=\.\w{3})[;&]|(?<=\.\w{4})[;&]).*", re.DOTALL)
"""A query, a fragment, or a parameter after a file extension, which may contain a slash."""


@dataclass(frozen=True)
class Record:
    """An image of a collection."""

    id: int
    path: str
    """The path below its source; or its URL; or the file name of an upload."""
    label: str | None
    metadata: dict[str, str | list[str]] = field(hash=False)
    width: int
    height: int
    uploaded: bool
    key: str | None
    source: str | None
    edited: tuple[str, ...]
    """The names of the label and the fields whose values come from an edit."""

    content_id: ClassVar[int] = 0
    """Changes with the pixels. Set on each instance, but not a field: it is not record data."""

    @classmethod
    def from_stored(cls, image: ImageRecord, **extra_fields: Any) -> Self:
        record = cls(**{name: getattr(image, name) for name in _RECORD_FIELDS}, **extra_fields)
        vars(record)["content_id"] = image.content_id
        return record


_RECORD_FIELDS = [record_field.name for record_field in fields(Record)]


def get_file_name(record: Record | ImageRecord) -> str:
    """Return the last component of the record's path, or of its URL without any parameter."""
    if not is_url(record):
        return re.split(r"[/\\]" if record.uploaded else "/", record.path)[-1]
    name, previous_name = record.path, None
    while name != previous_name:  # A proxy's URL may contain another one, percent-encoded.
        previous_name, segment = name, _URL_SUFFIX.sub("", name).rpartition("/")[2]
        name = unquote(re.split(r";|&[\w-]+=", segment)[0])
    return name


def is_url(record: Record | ImageRecord) -> bool:
    return not record.uploaded and URL_SCHEME_SEPARATOR in record.path


@dataclass(frozen=True)
class Hit(Record):
    """A search result."""

    distance: float
    plain_distance: float
    """The metric's raw value, before any reranking."""
    region: Box | None
    """The best-matching region, if the encoder has regions."""
    confidence: float | None = None
    """The probability that it is the right answer, for a search by image in a tuned collection."""


class SearchResults(list[Hit]):
    """The hits of one search, nearest first, with how they were found."""

    encoder: str
    metric: Metric
    ranking: Ranking
    offset: int
    stage_seconds: dict[str, float]

    @classmethod
    def from_ranked(cls, ranked: RankedResults, offset: int) -> Self:
        results = cls(
            Hit.from_stored(
                hit.image,
                distance=hit.distance,
                plain_distance=hit.plain_distance,
                region=hit.region,
                confidence=hit.confidence,
            )
            for hit in ranked.hits
        )
        results.encoder, results.metric = ranked.encoder, ranked.metric
        results.ranking, results.offset = ranked.ranking, offset
        results.stage_seconds = ranked.stage_seconds
        return results


class LabelScores(dict[str, float]):
    """Labels with their scores, best first."""

    source: Literal["model", "neighbours"]


@dataclass(frozen=True)
class Match(Record):
    """An image that is verified to show the same object as the query."""

    strength: float
    evidence: Evidence
    outline: Polygon = field(hash=False)
    query_outline: Polygon = field(hash=False)


@dataclass(frozen=True)
class Duplicate(Record):
    """A member of a group of duplicates."""

    bytes: int
    confirmed: bool
    """False if an original of its group was unavailable, so only thumbnails were compared."""


@dataclass(frozen=True)
class Doubt(Record):
    """An image whose nearest neighbours vote for another label."""

    likelier: str
    doubt: float
    """The likelier label's fraction of the vote, minus that of the image's own label."""

    @classmethod
    def from_label_issue(cls, issue: LabelIssue) -> Self:
        return cls.from_stored(issue.image, likelier=issue.suggested_label, doubt=issue.margin)


@dataclass(frozen=True)
class IndexReport:
    """The outcome of one indexing run."""

    added: int
    changed: int
    """The images whose pixels, label or fields changed."""
    moved: int
    removed: int
    described: int
    """Those of `changed` whose label or fields changed."""
    withheld: str | None
    """Why a safety check blocked some changes, if one did."""
    skipped: int
    images: int
    """The number of images in the collection afterwards."""
    guess: str | None
    """The encoding that was detected for a metadata file, if detection was needed."""
    excluded: int = 0
    """The files that deletions keep out."""
    without_row: int = 0
    """The images that kept their values, because the metadata file has no row for them."""
    new_fields: tuple[FieldFacts, ...] = ()
    """The fields that got their first values, and so their types, in this run."""
    plan: tuple[PlannedChange, ...] = ()
    """What a dry run would do."""
    image_columns: tuple[str, ...] = ()
    """The columns of a URL manifest whose images are indexed."""
    unused_image_columns: tuple[str, ...] = ()
    """The columns of a URL manifest that seem to hold images' URLs, but are not indexed."""

    file_counts: ClassVar[dict[str, int]] = {}
    """The number of files listed at each source location. Set on each instance; not a field."""

    @classmethod
    def from_sync_report(cls, sync_report: SyncReport) -> Self:
        counts = sync_report.counts
        report = cls(
            added=counts.added,
            changed=counts.changed,
            moved=counts.moved,
            removed=counts.removed,
            described=counts.metadata_updated_count,
            withheld=counts.blocked_reason,
            skipped=sync_report.skipped_count,
            images=sync_report.image_count,
            guess=sync_report.encoding_warning,
            excluded=sync_report.excluded_count,
            without_row=sync_report.without_row_count,
            new_fields=tuple(sync_report.new_fields),
            plan=tuple(sync_report.planned_changes),
            image_columns=tuple(dict.fromkeys(sync_report.image_columns)),
            unused_image_columns=tuple(dict.fromkeys(sync_report.unused_image_columns)),
        )
        vars(report)["file_counts"] = {
            os.fsdecode(source.location): count for source, count in sync_report.file_counts.items()
        }
        return report


@dataclass(frozen=True)
class Status(CollectionInfo):
    """A collection's summary, with its sources and the files that are left out."""

    sources: list[SourceFacts]
    skipped: dict[str, str]
    """The reason for each file that could not be indexed."""
    deleted: dict[int, str]
    """The path of each deleted image of a source, by its id."""
    excluded: dict[str, int]
    """The files that deletions keep out, each with the id of the deleted image."""
