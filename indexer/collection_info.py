"""Summarizes a collection: its counts, encoders, fields and sources."""

from dataclasses import dataclass

from serupa.indexer.catalog.indexing_progress import Activity, get_indexing_progress
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace
from serupa.indexer.catalog.sources import count_images_by_source, get_stored_sources
from serupa.indexer.field_definitions import FieldFacts, list_field_info
from serupa.indexer.sources.paths import format_path
from serupa.models.encoders.metric import Metric, Ranking
from serupa.models.encoders.registry import is_outdated_export


@dataclass(frozen=True)
class EncoderFacts:
    """One of a collection's encoders. `kind` is its architecture."""

    name: str
    kind: str
    dimension: int
    metric: Metric
    ranking: Ranking
    regions: bool
    takes_words: bool
    default: bool
    outdated: bool
    """Whether this is an older export of a built-in encoder than new collections get."""


@dataclass(frozen=True)
class SourceFacts:
    """A source of images."""

    name: str
    kind: str
    """`folder`, `bucket` or `urls`."""
    location: str
    images: int


@dataclass(frozen=True)
class CollectionInfo:
    """A collection's summary."""

    images: int
    labels: dict[str, int]
    encoder: str
    """The default encoder, which the next three fields describe."""
    dimension: int
    metric: Metric
    regions: bool
    revision: int
    root: str | None
    """The location of the first source."""
    bands: str
    encoders: list[EncoderFacts]
    fields: list[FieldFacts]
    indexing: Activity | None
    """The progress of the indexer, while one is running."""


def get_collection_info(reader: CatalogReader, spaces: list[EmbeddingSpace]) -> CollectionInfo:
    state, counts, default = reader.state, reader.count_images_by_label(), spaces[0]
    return CollectionInfo(
        images=sum(counts.values()),
        labels=dict(sorted((label, count) for label, count in counts.items() if label is not None)),
        encoder=default.name,
        dimension=default.model_config.dimension,
        metric=default.metric,
        regions=default.regions,
        revision=state.revision,
        root=next(
            (format_path(stored.config.location) for stored in get_stored_sources(reader).values()),
            None,
        ),
        bands=state.bands or "auto",
        encoders=list_encoder_info(spaces),
        fields=list_field_info(reader),
        indexing=get_indexing_progress(reader),
    )


def list_source_info(reader: CatalogReader) -> list[SourceFacts]:
    counts = count_images_by_source(reader)
    configs = [stored.config for stored in get_stored_sources(reader).values()]
    return [
        SourceFacts(
            source.name,
            source.source_type.value,
            format_path(source.location),
            counts.get(source.name, 0),
        )
        for source in configs
    ]


def list_encoder_info(spaces: list[EmbeddingSpace]) -> list[EncoderFacts]:
    return [_get_encoder_info(space, space is spaces[0]) for space in spaces]


def _get_encoder_info(space: EmbeddingSpace, is_default: bool) -> EncoderFacts:
    return EncoderFacts(
        name=space.name,
        kind=space.model_config.architecture,
        dimension=space.model_config.dimension,
        metric=space.metric,
        ranking=space.ranking,
        regions=space.regions,
        takes_words=space.supports_text,
        default=is_default,
        outdated=is_outdated_export(space.model_config),
    )
