"""The record types that the catalog stores and returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from serupa.errors import InvalidValueError
from serupa.indexer.filtering.field_types import Notation
from serupa.indexer.metadata.fields import ImageAttributes, Metadata
from serupa.indexer.sources.source import FileVersion
from serupa.indexer.vectors.ids import VectorIdMapper
from serupa.messages import CommandRef
from serupa.models.encoders.metric import Metric, Ranking
from serupa.models.encoders.model import ModelConfig
from serupa.models.imaging import Box

BLOB_CHUNK_BYTES = 128 << 10
"""The size of each stored chunk of an upload or a graph. It is part of the stored format."""
PROVISIONAL_DECODER_VERSION = -1
"""Marks a content that has vectors of its thumbnail, until its original is available."""
URL_SCHEME_SEPARATOR = "://"
"""A source image's path contains this if and only if it is a URL."""


class CatalogState(NamedTuple):
    """The collection's counters and settings."""

    revision: int
    last_image_id: int
    last_content_id: int
    deleted_content_count: int
    last_edit_revision: int
    """The revision that last added or changed an image."""
    default_space_id: int
    encoder_config_version: int
    """A random token that is regenerated whenever the spaces or the decoder's settings change."""
    decoder_version: int
    """Incremented when new `bands` or a migration may change the decoded pixels."""
    bands: str
    """In the syntax of `parse_bands`."""
    filter_index_version: int
    """The `FILTER_INDEX_VERSION` that built the inverted index."""
    decimal_mark: str
    date_order: str
    """With `decimal_mark`, the notation for ambiguous values. Each is empty if it isn't set."""
    last_feedback_id: int
    tuning_version: int
    """A random token that is regenerated whenever a space's tuning changes."""

    @property
    def notation(self) -> Notation:
        return Notation(self.decimal_mark, self.date_order)


class SpaceStage(StrEnum):
    BACKFILLING = "filling"
    READY = "ready"
    """Every content has vectors in this space, and every write preserves that invariant."""
    RETIRED = "retired"
    """The space is unused, and its rows are pending deletion."""


class Modality(StrEnum):
    """Names a space's stored data: the graph for each input type, and what belongs to them."""

    IMAGE = "pictures"
    TEXT = "words"
    VOCABULARY = "vocabulary"
    TUNING = "tuning"


@dataclass(frozen=True)
class EmbeddingSpace:
    """An encoder with its metric and region setting. Only vectors of one space are comparable."""

    id: int
    name: str
    metric: Metric
    ranking: Ranking
    index_file_number: int
    """The number in the name of the space's FAISS index file."""
    regions: bool
    fingerprint: str
    model_config: ModelConfig

    @property
    def id_mapper(self) -> VectorIdMapper:
        return VectorIdMapper(self.regions)

    @property
    def supports_text(self) -> bool:
        """Text and image vectors align by cosine similarity, which the other metrics ignore."""
        return self.model_config.supports_text and self.metric in ("cosine", "euclidean")


def find_text_space(spaces: Sequence[EmbeddingSpace], encoder_name: str | None) -> EmbeddingSpace:
    """Return the space named `encoder_name`, or for None the first that supports text queries."""
    text_spaces = [space for space in spaces if space.supports_text]
    if not text_spaces:
        command = CommandRef("add_encoder('semantic')", "encoders add semantic")
        raise InvalidValueError(
            "text",
            t"No encoder of this collection supports text queries; run {command}, and keep its "
            t"default metric.",
        )
    space = text_spaces[0] if encoder_name is None else find_space(spaces, encoder_name)
    if space not in text_spaces:
        names = ", ".join(space.name for space in text_spaces)
        raise InvalidValueError(
            "encoder", f"{encoder_name!r} doesn't support text queries; choose from {names}."
        )
    return space


def find_space(spaces: Sequence[EmbeddingSpace], encoder_name: str | None) -> EmbeddingSpace:
    """Return the space named `encoder_name`, or for None the first."""
    for space in spaces:
        if encoder_name in (None, space.name):
            return space
    names = ", ".join(space.name for space in spaces)
    raise InvalidValueError(
        "encoder", f"The collection has no {encoder_name!r}; choose from {names}."
    )


class ImageRecord(NamedTuple):
    id: int
    content_id: int
    path: str
    label: str | None
    metadata: Metadata
    uploaded: bool
    width: int
    height: int
    digest: bytes
    key: str | None = None
    source: str | None = None
    edited: tuple[str, ...] = ()
    """The names of the label and the fields whose values come from an edit."""


class RegionEmbeddings(NamedTuple):
    """An image's vectors in one space. The first box and vector are those of the whole image."""

    boxes: list[Box]
    vectors: np.ndarray
    local_descriptors: bytes = b""
    """Those of the whole image, if the space has them."""


class ImageContent(NamedTuple):
    """The data computed from one distinct file, which all images with its digest share."""

    digest: bytes
    width: int
    height: int
    thumbnail: bytes
    embeddings_by_space: dict[int, RegionEmbeddings]


class StoredVectors(NamedTuple):
    ids: np.ndarray
    data: np.ndarray
    boxes: list[tuple[int, int, int, int]]


class FileState(StrEnum):
    INDEXED = "indexed"
    """The file has an image, whose content has `digest`."""
    DELETED = "deleted"
    """The file is excluded: it is that of the deleted image `deleted_id`, or a copy of it."""
    SKIPPED = "skipped"
    """The file can't be read or decoded, for the reason in `error_message`."""
    NOT_AN_IMAGE = "not an image"


class FileRecord(NamedTuple):
    """The state of a source's file as of the last scan."""

    qualified_path: bytes
    """The source's prefix, followed by the relative path; see `sources/paths.py`."""
    size: int
    version_token: str
    state: FileState
    digest: bytes | None = None
    image_id: int | None = None
    error_message: str | None = None
    """Why the last read failed. An indexed file may keep its image despite the failure."""
    retry: bool = False
    """Whether the next run reads the file again even if it is unchanged."""
    deleted_id: int | None = None
    retry_token: str | None = None
    """For an archived file: it isn't read again while `SourceScan.get_retry_token` returns this."""

    @property
    def version(self) -> FileVersion:
        return FileVersion(self.size, self.version_token)

    @property
    def is_indexed(self) -> bool:
        return self.state is FileState.INDEXED

    def with_version(self, version: FileVersion) -> FileRecord:
        """Return the record for the same content, without `error_message` or `retry`."""
        return self._replace(**version._asdict(), error_message=None, retry=False, retry_token=None)


class RemovalReason(StrEnum):
    DELETED = "deleted"
    """A user deleted the image. Its file and any copies are excluded until it is undeleted."""
    UNDELETED = "undeleted"
    """A user undeleted the image while its file was unavailable. The next run restores it."""
    MISSING = "missing"
    """The file no longer exists. A file with its key or its digest restores the image."""
    UNREADABLE = "unreadable"
    """The file can't be decoded. Like a missing one, but a repaired file restores it too."""


class Tombstone(NamedTuple):
    """The record of a removed source image, from which it can be restored with the same id."""

    id: int
    reason: RemovalReason
    removed_at: int
    """In seconds of Unix time."""
    qualified_path: bytes
    size: int
    digest: bytes
    attributes: ImageAttributes | None
    """None if the image was removed under format 1, which didn't store its attributes."""
    removed_source_location: bytes | None = None
    """The location of its source, if that has been removed."""
    last_size: int | None = None
    last_digest: bytes | None = None
    """With `last_size`, describes a deleted image's file if that has been modified since."""

    @property
    def sizes(self) -> list[int]:
        return [self.size] if self.last_size is None else [self.size, self.last_size]

    @property
    def digests(self) -> list[bytes]:
        return [self.digest] if self.last_digest is None else [self.digest, self.last_digest]

    def get_attributes(self) -> ImageAttributes:
        """Return `attributes`, or else empty ones, which have no source."""
        return self.attributes or ImageAttributes("", None, {})

    def has_file(self, record: FileRecord) -> bool:
        """Return whether `record`, which is at this image's path, is still that of its file."""
        if self.reason is RemovalReason.UNREADABLE:
            return record.state in (FileState.SKIPPED, FileState.NOT_AN_IMAGE)
        if self.reason is RemovalReason.MISSING or record.state is not FileState.DELETED:
            return False
        return record.deleted_id == self.id if record.deleted_id else record.digest == self.digest
