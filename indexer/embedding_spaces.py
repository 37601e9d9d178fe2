"""Selects, adds, replaces and removes embedding spaces, while the active ones keep serving.

A new space is prepared, backfilled with vectors, and then activated in one transaction.
"""

import logging
import os
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from serupa.errors import (
    ConflictError,
    InvalidValueError,
    SerupaError,
)
from serupa.indexer.backfill import backfill_space
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.indexing_progress import publish_progress
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import (
    EmbeddingSpace,
    SpaceStage,
    find_space,
)
from serupa.indexer.embedding.ray_workers import create_workers
from serupa.indexer.embedding.workers import WorkerPool
from serupa.indexer.metadata.fields import validate_name
from serupa.indexer.search.index_manager import load_or_build_index, remove_unused_index_files
from serupa.messages import CommandRef, Message, OptionRef
from serupa.models.encoders.metric import Metric, Ranking
from serupa.models.encoders.model import Model
from serupa.models.encoders.registry import BUILTIN_ENCODERS, is_builtin_or_hub_encoder, load_model
from serupa.models.imaging import Decoder
from serupa.models.imaging.bands import parse_bands
from serupa.models.pretrained import DEFAULT_ENCODER
from serupa.options import AddEncoderOptions, CreateOptions, IndexOptions
from serupa.progress import ProgressReporter

_ADD_ENCODER_COMMAND = CommandRef("add_encoder()", "encoders add")
_TUNE_COMMAND = CommandRef("tune_ranking()", "tune")
_INDEX_COMMAND = CommandRef("Collection.index()", "index")

log = logging.getLogger("serupa")


@dataclass(frozen=True)
class SpaceConfig:
    """The target configuration of an embedding space."""

    model: Model
    regions: bool
    metric: Metric
    ranking: Ranking
    name: str
    replaced_spaces: tuple[EmbeddingSpace, ...] = ()
    is_default: bool = False


# Selecting the space from the options of `create` and `index`


def create_empty_collection(
    catalog: Catalog, collection_directory: Path, options: CreateOptions, progress: ProgressReporter
) -> None:
    """Create the catalog and its default space. Raise ConflictError if a collection exists."""
    with catalog.acquire_indexer_lock():
        if catalog.open():
            raise ConflictError(
                t"There is a collection in {catalog.backend.name} already; specify another with "
                t"{catalog.backend.location_argument}."
            )
        index_options = IndexOptions(
            encoder=options.encoder,
            metric=options.metric,
            ranking=options.ranking,
            regions=options.regions,
        )
        apply_space_options(catalog, index_options, collection_directory, progress)


def apply_space_options(
    catalog: Catalog, options: IndexOptions, collection_directory: Path, progress: ProgressReporter
) -> SpaceConfig | None:
    """Activate the space that `options` selects if the collection is empty or doesn't exist yet.

    Otherwise return that space's configuration, which the caller backfills after synchronizing
    the sources; or None if the space is already active as configured.
    """
    if catalog.open():
        with catalog.read_transaction() as reader:
            config = _resolve_space_config(
                reader, options, catalog.backend.location_argument, progress
            )
            if config is None or reader.list_images(0, 1):
                return config
    else:
        model = load_model(os.fspath(options.encoder or DEFAULT_ENCODER), progress)
        config = _build_default_space_config(model, options)
        catalog.create()
    space = prepare_space(catalog, config)
    return None if activate_space(catalog, space, config, collection_directory) else config


def _build_default_space_config(
    model: Model, options: IndexOptions, replaced_space: EmbeddingSpace | None = None
) -> SpaceConfig:
    inherited_regions = replaced_space is not None and replaced_space.regions
    regions = inherited_regions if options.regions is None else options.regions
    return SpaceConfig(
        model=model,
        regions=regions,
        metric=options.metric or model.config.metric,
        ranking=options.ranking or model.config.get_default_ranking(regions),
        name=model.config.architecture,
        replaced_spaces=(replaced_space,) if replaced_space else (),
        is_default=True,
    )


def _resolve_space_config(
    reader: CatalogReader, options: IndexOptions, location_argument: str, progress: ProgressReporter
) -> SpaceConfig | None:
    """Return the configuration that `options` requests, or None if it is already active."""
    active_spaces = reader.list_spaces()
    default_space, *other_spaces = active_spaces
    target = _resolve_encoder(active_spaces, options, progress)
    if isinstance(target, Model):
        architecture = target.config.architecture
        if not options.reembed and reader.list_images(0, 1):
            raise SerupaError(
                t"This collection was created with another encoder ({default_space.name}); omit "
                t"{OptionRef('encoder')} to keep it, pass {OptionRef('reembed', True)} to switch "
                t"to {options.encoder}, use both with {_ADD_ENCODER_COMMAND}, or specify another "
                t"collection with {location_argument}."
            )
        if any(space.name == architecture for space in other_spaces):
            raise SerupaError(
                t"Another encoder is named {architecture}; remove it first, or use "
                t"{_ADD_ENCODER_COMMAND} with {OptionRef('name')}."
            )
        return _build_default_space_config(target, options, default_space)

    regions = target.regions if options.regions is None else options.regions
    metric = options.metric or target.metric
    ranking = options.ranking or ("plain" if regions and not target.regions else target.ranking)
    is_unchanged = (regions, metric, ranking) == (target.regions, target.metric, target.ranking)
    replaces_default = options.reembed and target is not default_space
    if is_unchanged and not replaces_default:
        return None
    replaced_spaces = (target, default_space) if replaces_default else (target,)
    return SpaceConfig(
        model=reader.load_full_model(target),
        regions=regions,
        metric=metric,
        ranking=ranking,
        name=target.name,
        replaced_spaces=replaced_spaces,
        is_default=default_space in replaced_spaces,
    )


def _resolve_encoder(
    active_spaces: list[EmbeddingSpace], options: IndexOptions, progress: ProgressReporter
) -> EmbeddingSpace | Model:
    """Return the space that `options.encoder` names, or its model if no space has that model."""
    encoder = os.fspath(options.encoder or "")
    if not encoder:
        return active_spaces[0]
    named_spaces = [space for space in active_spaces if space.name == encoder]
    named_spaces += [
        space
        for space in active_spaces
        if space.model_config.architecture == encoder and is_builtin_or_hub_encoder(encoder)
    ]
    # A name resolves to the stored model, unless `reembed` requests the latest export.
    if named_spaces and not (options.reembed and is_builtin_or_hub_encoder(encoder)):
        return named_spaces[0]
    model = load_model(encoder, progress)
    candidates = (*named_spaces, *active_spaces)
    return next((space for space in candidates if space.fingerprint == model.fingerprint), model)


# The lifecycle of a space


def prepare_space(catalog: Catalog, config: SpaceConfig) -> EmbeddingSpace:
    """Return a space for `config`, reusing the vectors of a replaced or partly backfilled one."""

    def find_reusable_space(reader: CatalogReader) -> EmbeddingSpace | None:
        for space in (*config.replaced_spaces, *reader.list_spaces(SpaceStage.BACKFILLING)):
            if (space.fingerprint, space.regions) == (config.model.fingerprint, config.regions):
                return space
        return None

    with catalog.write_transaction() as writer:
        if find_reusable_space(writer) is None:
            writer.add_space(config.model, config.regions, config.name)
        space = find_reusable_space(writer)
        assert space
        file_number = space.index_file_number
        if space not in config.replaced_spaces:
            writer.deactivate_spaces(_list_superseded_ids(writer, space, config))
            used_file_numbers = {
                other.index_file_number
                for other in writer.list_spaces()
                if other not in config.replaced_spaces
            }
            file_number = next(number for number in count() if number not in used_file_numbers)
    return replace(
        space,
        name=config.name,
        metric=config.metric,
        ranking=config.ranking,
        index_file_number=file_number,
    )


def _list_superseded_ids(
    reader: CatalogReader, space: EmbeddingSpace, config: SpaceConfig
) -> list[int]:
    """Return the unfinished spaces that re-embedding as `space` replaces. The others are kept."""
    superseded_ids = []
    for other in reader.list_spaces(SpaceStage.BACKFILLING):
        if other.id == space.id:
            continue
        command = CommandRef(f"remove_encoder({other.name!r})", f"encoders remove {other.name}")
        if other.name != config.name:
            log.warning(
                "%s",
                Message(
                    t"The encoder {other.name} is unfinished; add it again to resume, or "
                    t"discard it with {command}."
                ),
            )
        elif config.is_default or config.replaced_spaces:
            superseded_ids.append(other.id)
        else:
            raise InvalidValueError(
                "name",
                t"An unfinished encoder with another model or other regions is named {other.name}; "
                t"pass a different {OptionRef('name')}, or discard it with {command}.",
            )
    return superseded_ids


def backfill_and_activate(
    catalog: Catalog,
    config: SpaceConfig,
    collection_directory: Path,
    workers: WorkerPool,
    decoder: Decoder,
    progress: ProgressReporter,
) -> None:
    """Embed every content for `config`, including concurrent uploads, and activate the space."""
    space = prepare_space(catalog, config)
    while not activate_space(catalog, space, config, collection_directory):
        backfill_space(catalog, space, workers, decoder, progress)


def activate_space(
    catalog: Catalog, space: EmbeddingSpace, config: SpaceConfig, collection_directory: Path
) -> bool:
    """Activate `space` if every content has vectors in it, and return whether it is now active.

    The index file is written first, so that a service can load it instead of building it.
    """
    with catalog.read_transaction() as reader:
        if reader.vectors.find_missing(space):
            return False
        load_or_build_index(reader, space, collection_directory)
        last_checked_id = reader.state.last_content_id
    with catalog.write_transaction() as writer:
        if writer.vectors.find_missing(space, after_content_id=last_checked_id):
            return False
        replaced_ids = {replaced.id for replaced in config.replaced_spaces} - {space.id}
        if replaced_ids & writer.list_tuned_space_ids():
            log.warning("%s", Message(t"The new encoder is untuned; run {_TUNE_COMMAND} again."))
        writer.deactivate_spaces(replaced_ids)
        writer.activate_space(space)
        if config.is_default:
            writer.update_encoder_config(default_space_id=space.id)
    return True


def purge_retired_spaces(catalog: Catalog, collection_directory: Path) -> None:
    """Delete the retired spaces in short transactions, so that uploads aren't blocked."""
    with catalog.read_transaction() as reader:
        retired_spaces = reader.list_spaces(SpaceStage.RETIRED)
        remove_unused_index_files(collection_directory, reader.list_spaces())
    for space in retired_spaces:
        has_more_rows = True
        while has_more_rows:
            with catalog.write_transaction() as writer:
                has_more_rows = writer.purge_space_batch(space.id)
    catalog.compact()


# Managing additional encoders


def add_encoder(
    catalog: Catalog,
    collection_directory: Path,
    encoder: str,
    options: AddEncoderOptions,
    decoder: Decoder,
    progress: ProgressReporter,
) -> EmbeddingSpace:
    """Add a space for `encoder`. The call is idempotent, and resumes an interrupted backfill."""
    validate_name(options.name)
    catalog.require_collection()
    model = _load_stored_model(catalog, encoder, options.name) or load_model(encoder, progress)
    config = SpaceConfig(
        model=model,
        regions=options.regions,
        metric=options.metric or model.config.metric,
        ranking=options.ranking or model.config.get_default_ranking(options.regions),
        name=options.name or model.config.architecture,
    )
    with catalog.acquire_indexer_lock():
        with catalog.read_transaction() as reader:
            existing_space = {space.name: space for space in reader.list_spaces()}.get(config.name)
            decoder = decoder.with_bands(parse_bands(reader.state.bands))
        if existing_space is None:
            with (
                create_workers(options.ray, decoder) as workers,
                publish_progress(catalog, progress) as progress,
            ):
                backfill_and_activate(
                    catalog, config, collection_directory, workers, decoder, progress
                )
            purge_retired_spaces(catalog, collection_directory)
        else:
            _raise_if_space_conflicts(existing_space, config)
            if options.ranking:
                with catalog.write_transaction() as writer:
                    writer.activate_space(replace(existing_space, ranking=options.ranking))
    with catalog.read_transaction() as reader:
        return reader.get_space(config.name)


def _raise_if_space_conflicts(space: EmbeddingSpace, config: SpaceConfig) -> None:
    if space.fingerprint != config.model.fingerprint:
        raise InvalidValueError(
            "name",
            t"Another encoder is named {config.name}; pass a different {OptionRef('name')}.",
        )
    if (space.regions, space.metric) != (config.regions, config.metric):
        raise InvalidValueError(
            "name",
            t"{config.name} already exists with different regions or a different metric; pass a "
            t"different {OptionRef('name')}, or reconfigure it with {_INDEX_COMMAND} and "
            t"{OptionRef('encoder')}.",
        )


def _load_stored_model(catalog: Catalog, encoder: str, space_name: str | None) -> Model | None:
    """Return the stored model of a built-in `encoder`, even if the latest export differs."""
    if encoder not in BUILTIN_ENCODERS:
        return None
    with catalog.read_transaction() as reader:
        for space in reader.list_spaces():
            if (space.name, space.model_config.architecture) == (space_name or encoder, encoder):
                return reader.load_full_model(space)
    return None


def set_default_encoder(catalog: Catalog, name: str) -> None:
    catalog.require_collection()
    with catalog.acquire_indexer_lock(), catalog.write_transaction() as writer:
        writer.update_encoder_config(default_space_id=writer.get_space(name).id)


def remove_encoder(catalog: Catalog, collection_directory: Path, name: str) -> None:
    """Remove the space named `name`, whether it is active or partly backfilled."""
    catalog.require_collection()
    with catalog.acquire_indexer_lock():
        with catalog.write_transaction() as writer:
            backfilling_spaces = [
                space for space in writer.list_spaces(SpaceStage.BACKFILLING) if space.name == name
            ]
            space = find_space([*writer.list_spaces(), *backfilling_spaces], name)
            if space.id == writer.state.default_space_id:
                raise InvalidValueError(
                    "encoder", f"{name} is the default; make another encoder the default first."
                )
            writer.deactivate_spaces([space.id])
        purge_retired_spaces(catalog, collection_directory)
