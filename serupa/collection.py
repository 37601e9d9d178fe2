"""`Collection`: the one entry point for Python programs, the command line and the HTTP API."""

import copy
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import NonNegativeInt, SkipValidation

from serupa import requests
from serupa.errors import InvalidValueError
from serupa.indexer import (
    collection_info,
    embedding_spaces,
    feedback_records,
    field_definitions,
    records,
    tuning,
)
from serupa.indexer.catalog.backup import copy_catalog
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import RemovalReason
from serupa.indexer.collection_info import CollectionInfo
from serupa.indexer.duplicates.grouping import find_duplicate_groups
from serupa.indexer.filtering.facets import count_field_values
from serupa.indexer.filtering.filters import Filter
from serupa.indexer.maintenance import Maintenance
from serupa.indexer.media import MediaReader
from serupa.indexer.metadata.fields import build_upload_attributes, select_id_or_key
from serupa.indexer.scan import CollectionScan, infer_export_format
from serupa.indexer.search.classify import classify_image
from serupa.indexer.search.index_manager import load_or_build_index
from serupa.indexer.search.options import SearchParams
from serupa.indexer.search.pipeline import run_search
from serupa.indexer.search.query import Query
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.sources.paths import format_path
from serupa.indexer.sync.run import index_sources, preview_index
from serupa.indexer.sync.source_removal import remove_source
from serupa.indexer.sync.watcher import SourceWatcher
from serupa.models.imaging import Box, Decoder
from serupa.models.imaging.memory_limit import DEFAULT_MAX_MEGAPIXELS
from serupa.options import (
    DateOrder,
    DecimalMark,
    FieldType,
    FilterOptions,
    ImageId,
    Limit,
    PathLike,
    PositiveFloat,
    Scalar,
)
from serupa.progress import ProgressReporter, ignore_progress
from serupa.schemas import (
    Doubt,
    Duplicate,
    EncoderFacts,
    Feedback,
    FieldFacts,
    IndexReport,
    LabelScores,
    Match,
    Record,
    SearchResults,
    SourceFacts,
    Status,
    TuningReport,
    UnparsedValue,
)
from serupa.validation import (
    ImageInput,
    build_filter,
    encode_upload,
    load_image_input,
    method_accepts_request,
    to_id_tuple,
    to_path_list,
    to_vector,
    validate_arguments,
)

_ITERATION_BATCH_SIZE = 1000


class Collection:
    """The collection in the directory `folder`, or in the PostgreSQL database at `database_url`.

    It is thread-safe, and safe beside a service or an indexer on the same collection. A method
    that takes a request has the fields of that request as its parameters; see `requests.py`.
    """

    @validate_arguments
    def __init__(
        self,
        folder: PathLike = "collection",
        *,
        database_url: str | None = None,
        max_megapixels: PositiveFloat = DEFAULT_MAX_MEGAPIXELS,
    ) -> None:
        self.directory = Path(folder).absolute()
        self.catalog = Catalog(self.directory, database_url)
        self._decoder = Decoder(max_megapixels)
        self._resources = ResourceCache(self.catalog, self.directory, self._decoder)
        self.maintenance = Maintenance(self.catalog, self._resources)
        self.media = MediaReader(self.catalog, self._resources)
        self._owns_directory = database_url is None
        self._public_fields: frozenset[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<serupa.Collection in {self.catalog.backend.name}>"

    def close(self) -> None:
        """Wait for background maintenance to finish, and close the database connections."""
        self.maintenance.wait()
        self.catalog.close()

    def restrict_fields(self, public_fields: frozenset[str]) -> Self:
        """Return a view whose filters, groups and counts can name only `public_fields`.

        Its records still have every field; the HTTP serializer removes the private ones.
        """
        view = copy.copy(self)
        view._public_fields = public_fields
        return view

    # Indexing

    @method_accepts_request(requests.CreateRequest)
    def create(self, request: requests.CreateRequest) -> None:
        """Create the collection with no images, for `add`."""
        embedding_spaces.create_empty_collection(
            self.catalog, self.directory, request, request.reporter
        )

    @method_accepts_request(requests.IndexRequest)
    def index(self, request: requests.IndexRequest) -> IndexReport:
        """Create the collection from sources, or synchronize it with some or all of its own."""
        locations = to_path_list(request.images)
        run = preview_index if request.dry_run else index_sources
        report = run(
            self.catalog, self.directory, self._decoder, request.reporter, locations, request
        )
        return IndexReport.from_sync_report(report)

    @method_accepts_request(requests.WatchRequest)
    def watch(self, request: requests.WatchRequest) -> Iterator[IndexReport]:
        """Index whenever a source changes, for as long as the result is iterated.

        Yields the report of the first run, and of each later run that changed or blocked something.
        """
        index = partial(
            index_sources, self.catalog, self.directory, self._decoder, request.reporter
        )
        watcher = SourceWatcher(index, self.catalog, to_path_list(request.images), request)
        reports = watcher.iter_reports(self.directory.resolve(), request.stop or threading.Event())
        return (IndexReport.from_sync_report(report) for report in reports)

    def sources(self) -> list[SourceFacts]:
        """Return the sources, each with its number of images."""
        with self._read() as reader:
            return collection_info.list_source_info(reader)

    @validate_arguments
    def remove_source(self, name: str, *, progress: ProgressReporter | None = None) -> int:
        """Remove a source and its images, and return their number. No file is touched."""
        return remove_source(self.catalog, name, progress or ignore_progress)

    # Queries

    @method_accepts_request(requests.SearchRequest)
    def search(self, request: requests.SearchRequest) -> SearchResults:
        """Return the nearest images to an image, text, a vector or stored examples, or several."""
        query = Query(
            image=None if request.picture is None else load_image_input(request.picture),
            box=Box(*request.box) if request.box else None,
            vector=None if request.vector is None else to_vector(request.vector),
            text=request.text,
            positive_ids=to_id_tuple(request.like),
            negative_ids=to_id_tuple(request.unlike),
        )
        params = SearchParams(
            request.k,
            self._build_filter(request),
            request.group_by,
            request.max_distance,
            request.encoder,
            request.ranking,
            request.offset,
            request.min_confidence,
        )
        self.maintenance.prepare_for_query()
        results = run_search(self.catalog, self._resources, query, params)
        return SearchResults.from_ranked(results, request.offset)

    @method_accepts_request(requests.IdentifyRequest)
    def identify(self, request: requests.IdentifyRequest) -> list[Match]:
        """Return the images that are verified to show the same object, the strongest first."""
        from serupa.indexer.verification.identify import identify_image  # OpenCV is slow to load.

        image, box = request.load_image()
        image_filter = self._build_filter(request)
        params = SearchParams(request.k, image_filter, request.group_by, encoder=request.encoder)
        self.maintenance.prepare_for_query()
        return [
            Match.from_stored(
                match.image,
                strength=match.evidence.strength,
                evidence=match.evidence,
                outline=match.outline,
                query_outline=match.query_outline,
            )
            for match in identify_image(
                self.catalog, self._resources, image, box, params, request.min_strength
            )
        ]

    @method_accepts_request(requests.EmbedRequest)
    def embed(self, request: requests.EmbedRequest) -> np.ndarray:
        """Return the image's vector."""
        image, box = request.load_image()
        with self._read() as reader:
            space = self._resources.get_space(reader, request.encoder)
            embedder = self._resources.get_embedder(reader, space)
        return embedder.run_inference(image, box).vector

    @method_accepts_request(requests.ClassifyRequest)
    def classify(self, request: requests.ClassifyRequest) -> LabelScores:
        """Return labels with scores, best first: the model's own, or else a kNN vote."""
        query = Query(*request.load_image())
        self.maintenance.prepare_for_query()
        classification = classify_image(self.catalog, self._resources, query, request.encoder)
        scores = LabelScores(classification.scores[: request.k])
        scores.source = classification.source
        return scores

    # Feedback

    @method_accepts_request(requests.FeedbackRequest)
    def add_feedback(self, request: requests.FeedbackRequest) -> Feedback:
        """Record a query photograph with its right image; or, without one, as an absent object."""
        data = encode_upload(request.picture, self._decoder)
        return feedback_records.add_feedback(self._open_catalog(), self._resources, data, request)

    @validate_arguments
    def add_feedback_directory(
        self, directory: PathLike, *, progress: ProgressReporter | None = None
    ) -> int:
        """Record the query photographs in a subdirectory for each label; return their number."""
        return feedback_records.add_feedback_directory(
            self._open_catalog(), self._resources, Path(directory), progress or ignore_progress
        )

    @validate_arguments
    def list_feedback(self, *, after: ImageId = 0, limit: Limit | None = None) -> list[Feedback]:
        """Return the feedback whose ids follow `after`."""
        with self._read() as reader:
            return feedback_records.list_feedback(reader, after, limit)

    @validate_arguments
    def get_feedback_photograph(self, id: ImageId) -> bytes:
        """Return the stored copy of a query photograph, as a JPEG."""
        with self._read() as reader:
            return feedback_records.get_photograph(reader, id)

    @validate_arguments
    def remove_feedback(self, ids: list[ImageId] | ImageId) -> int:
        """Erase the feedback with these ids, and return the count."""
        return feedback_records.remove_feedback(self._open_catalog(), to_id_tuple(ids))

    def clear_feedback(self) -> int:
        """Erase all feedback, and return the count."""
        return feedback_records.remove_feedback(self._open_catalog(), None)

    @method_accepts_request(requests.TuneRequest)
    def tune_ranking(self, request: requests.TuneRequest) -> TuningReport:
        """Fit the query adapter and the confidence to the feedback, or remove them."""
        catalog = self._open_catalog()
        if request.reset:
            return tuning.reset_tuning(catalog, request.encoder)
        return tuning.tune_space(catalog, self._resources, request.encoder, request.reporter)

    # Changing records

    def add(
        self,
        picture: ImageInput,
        *,
        key: str | None = None,
        name: str | None = None,
        label: str | None = None,
        metadata: Mapping[str, Scalar | Sequence[Scalar]] | None = None,
    ) -> Record:
        """Store an image, replacing any upload with this key. An array is stored as a PNG."""
        return self.upsert(picture, key=key, name=name, label=label, metadata=metadata)[0]

    @validate_arguments
    def upsert(
        self,
        picture: SkipValidation[ImageInput],
        *,
        key: str | None = None,
        name: str | None = None,
        label: str | None = None,
        metadata: SkipValidation[Mapping[str, Scalar | Sequence[Scalar]] | None] = None,
    ) -> tuple[Record, bool]:
        """Like `add`, but also return whether the record is new."""
        if name is None and isinstance(picture, str | os.PathLike):
            name = os.path.basename(picture)
        fields = {} if metadata is None else metadata
        attributes = build_upload_attributes(name or "", label, fields, key)
        file = encode_upload(picture, self._decoder)
        image, is_new = records.store_upload(
            self._open_catalog(), file, attributes, self._resources.create_image_processor
        )
        return Record.from_stored(image), is_new

    @validate_arguments
    def edit(
        self,
        id: ImageId | None = None,
        *,
        key: str | None = None,
        label: str | None = None,
        metadata: SkipValidation[Mapping[str, Scalar | Sequence[Scalar] | None] | None] = None,
    ) -> Record:
        """Change the label or fields. A label of "" or a value of None removes it."""
        changes = {"label": label, "metadata": metadata}
        patch = {name: value for name, value in changes.items() if value is not None}
        return self.apply_patch(patch, id, key=key)

    @validate_arguments
    def apply_patch(
        self, patch: object, id: ImageId | None = None, *, key: str | None = None
    ) -> Record:
        """Apply a JSON merge patch (RFC 7396) of `label` and `metadata` as an edit."""
        id_or_key = select_id_or_key(id, key)
        return Record.from_stored(records.edit_image(self._open_catalog(), id_or_key, patch))

    @validate_arguments
    def revert(
        self, id: ImageId | None = None, *, key: str | None = None, fields: Sequence[str] = ()
    ) -> Record:
        """Discard the edits of `fields`, or else all edits."""
        id_or_key = select_id_or_key(id, key)
        return Record.from_stored(records.revert_edits(self._open_catalog(), id_or_key, fields))

    @validate_arguments
    def remove(self, id: ImageId | None = None, *, key: str | None = None) -> None:
        """Delete an image from the collection. A source's file is never touched."""
        id_or_key = select_id_or_key(id, key)
        with self._open_catalog().write_transaction() as writer:
            writer.remove_images([records.find_image(writer, id_or_key).id])

    @method_accepts_request(requests.DeleteRequest)
    def remove_matching(self, request: requests.DeleteRequest) -> int:
        """Delete every matching image if `confirm` is their number. The error gives that number."""
        image_filter = self._build_filter(request)
        return records.remove_matching_images(self._open_catalog(), image_filter, request.confirm)

    @validate_arguments
    def undelete(self, id: ImageId) -> Record | None:
        """Restore a source's deleted image. Return None if it must wait for the next `index`."""
        with self._read() as reader:
            config_version = reader.state.encoder_config_version
            processor = self._resources.create_image_processor(reader)
        image = records.undelete_image(self.catalog, id, config_version, processor)
        return Record.from_stored(image) if image else None

    @validate_arguments
    def set_notation(
        self, *, decimal_mark: DecimalMark | None = None, date_order: DateOrder | None = None
    ) -> None:
        """Set how to parse the numbers and dates that their own fields leave ambiguous."""
        field_definitions.set_notation(self._open_catalog(), decimal_mark, date_order)

    @validate_arguments
    def set_field_type(self, field: str, type: FieldType) -> FieldFacts:
        """Change a field's type, infer its notation and unit again, and return its description."""
        field_definitions.set_field_type(self._open_catalog(), field, type)
        with self._read() as reader:
            stored_field = field_definitions.find_field(reader, field)
            field_definitions.warn_unparsed_values([stored_field])
            return field_definitions.get_field_info(stored_field)

    # Reading records

    @validate_arguments
    def get(self, id: ImageId | None = None, *, key: str | None = None) -> Record:
        """Return the record with this id or key, or raise NotFoundError."""
        with self._read() as reader:
            return Record.from_stored(records.find_image(reader, select_id_or_key(id, key)))

    @method_accepts_request(requests.PageRequest)
    def list_page(self, request: requests.PageRequest) -> list[Record]:
        """Return up to `limit` matching records whose ids follow `after` (keyset pagination)."""
        image_filter = self._build_filter(request)
        with self._read() as reader:
            images = reader.list_images(request.after, request.limit, image_filter, request.name)
        return [Record.from_stored(image) for image in images]

    @method_accepts_request(requests.FilterRequest)
    def images(self, request: requests.FilterRequest) -> Iterator[Record]:
        """Yield every matching record, in the order of their ids."""
        return self._iter_records(self._build_filter(request))

    def _iter_records(self, image_filter: Filter) -> Iterator[Record]:
        last_id = 0
        while True:
            with self._read() as reader:
                images = reader.list_images(last_id, _ITERATION_BATCH_SIZE, image_filter)
            if not images:
                return
            yield from map(Record.from_stored, images)
            last_id = images[-1].id

    def fields(self) -> list[FieldFacts]:
        """Return each metadata field, with its type."""
        with self._read() as reader:
            return field_definitions.list_field_info(reader)

    @validate_arguments
    def list_unparsed(self, field: str, *, limit: Limit = 100) -> list[UnparsedValue]:
        """Return the values of `field` that don't parse as its type, each with its image."""
        with self._read() as reader:
            stored_field = field_definitions.find_field(reader, field, self._public_fields)
            return stored_field.list_unparsed_values(limit)

    @method_accepts_request(requests.ValuesRequest)
    def values(self, request: requests.ValuesRequest) -> dict[str, int]:
        """Count the matching images for each value of "label" or a field, most common first."""
        image_filter = self._build_filter(request)
        with self._read() as reader:
            return count_field_values(reader, request.field, image_filter, request.limit)

    @validate_arguments
    def vectors(self, *, encoder: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return every image's id in order, and a float32 row with its whole-image vector."""
        with self._read() as reader:
            space = self._resources.get_space(reader, encoder)
            return reader.vectors.get_all_image_vectors(space, reader.count_images())

    # Jobs over the whole collection

    @method_accepts_request(requests.ScanRequest)
    def scan(self, request: requests.ScanRequest) -> CollectionScan:
        """Return a batched scan of the matching images, for a caller that schedules each batch."""
        return self._create_scan(request, request.encoder, labeled_only=request.labeled_only)

    @method_accepts_request(requests.DoubtsRequest)
    def doubts(self, request: requests.DoubtsRequest) -> list[Doubt]:
        """Return the images whose neighbours disagree with their label, the most doubtful first."""
        scan = self._create_scan(request, request.encoder, labeled_only=True)
        issues = scan.find_top_label_issues(request.limit, request.reporter)
        return [Doubt.from_label_issue(issue) for issue in issues]

    @method_accepts_request(requests.ExportRequest)
    def export(self, request: requests.ExportRequest) -> int:
        """Write the matching images to `out`, a .parquet or .csv file, and return their number."""
        output_path = Path(request.out)
        export_format = infer_export_format(output_path)
        scan = self._create_scan(request, request.encoder)
        return scan.export_to_file(output_path, export_format, request, request.reporter)

    @validate_arguments
    def duplicates(self, *, progress: ProgressReporter | None = None) -> list[list[Duplicate]]:
        """Return groups of duplicate images. Each begins with the copy that has the most pixels."""
        catalog = self._open_catalog()
        return [
            [
                Duplicate.from_stored(image, bytes=file_size, confirmed=is_confirmed)
                for image, file_size, is_confirmed in group
            ]
            for group in find_duplicate_groups(catalog, self._decoder, progress or ignore_progress)
        ]

    # Encoders

    def encoders(self) -> list[EncoderFacts]:
        """Return the collection's encoders, the default first."""
        with self._read() as reader:
            return collection_info.list_encoder_info(self._resources.list_spaces(reader))

    @method_accepts_request(requests.AddEncoderRequest)
    def add_encoder(self, request: requests.AddEncoderRequest) -> EncoderFacts:
        """Embed every image with another encoder as well. Searches continue meanwhile."""
        encoder = os.fspath(request.encoder)
        space = embedding_spaces.add_encoder(
            self.catalog, self.directory, encoder, request, self._decoder, request.reporter
        )
        return next(info for info in self.encoders() if info.name == space.name)

    @validate_arguments
    def set_default_encoder(self, encoder: str) -> None:
        """Choose the encoder of the searches that name none."""
        embedding_spaces.set_default_encoder(self.catalog, encoder)

    @validate_arguments
    def remove_encoder(self, encoder: str) -> None:
        """Remove an encoder other than the default, with its vectors."""
        embedding_spaces.remove_encoder(self.catalog, self.directory, encoder)

    # The collection as a whole

    def get_info(self) -> CollectionInfo:
        """Return the counts, encoders and fields, without the integrity check of `status`."""
        with self._read() as reader:
            return collection_info.get_collection_info(reader, self._resources.list_spaces(reader))

    @validate_arguments
    def list_skipped(
        self, *, offset: NonNegativeInt = 0, limit: Limit | None = None
    ) -> dict[str, str]:
        """Return the files that could not be indexed, each with the reason."""
        with self._read() as reader:
            reasons = reader.files.get_skipped(offset, limit)
        return {format_path(path): reason for path, reason in reasons.items()}

    def status(self) -> Status:
        """Check the integrity of the whole catalog, and return the collection's summary."""
        self._open_catalog().check_integrity()
        with self._read() as reader:
            tombstones = reader.tombstones.list_all(RemovalReason.DELETED)
            excluded_files = reader.files.get_excluded()
        return Status(
            **vars(self.get_info()),
            sources=self.sources(),
            skipped=self.list_skipped(),
            deleted={
                tombstone.id: format_path(tombstone.qualified_path) for tombstone in tombstones
            },
            excluded={format_path(path): image_id for path, image_id in excluded_files.items()},
        )

    def copy_to(
        self,
        target: Collection,
        *,
        replace: bool = False,
        progress: ProgressReporter | None = None,
    ) -> int:
        """Copy everything into an empty collection, or over another. Return the image count."""
        if not isinstance(target, Collection):
            raise InvalidValueError(
                "target", f"Expected a `serupa.Collection`; got {type(target).__name__}."
            )

        def write_indexes(reader: CatalogReader) -> None:
            """Let a service on `target` load its indexes, instead of building them."""
            if replace and target._owns_directory:
                for space in reader.list_spaces():
                    load_or_build_index(reader, space, target.directory)

        reporter = progress or ignore_progress
        return copy_catalog(self.catalog, target.catalog, replace, reporter, write_indexes)

    def _open_catalog(self) -> Catalog:
        self.maintenance.ensure_open()
        return self.catalog

    def _read(self) -> AbstractContextManager[CatalogReader]:
        return self._open_catalog().read_transaction()

    def _build_filter(self, options: FilterOptions) -> Filter:
        return build_filter(options, self._public_fields)

    def _create_scan(
        self, options: FilterOptions, encoder: str | None, *, labeled_only: bool = False
    ) -> CollectionScan:
        image_filter = replace(self._build_filter(options), labeled_only=labeled_only)
        return CollectionScan(self._open_catalog(), self._resources, image_filter, encoder)
