"""Batched scans of a collection, for exports and label issues. Each batch has its own snapshot."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from serupa.atomic import check_writable, write_atomically
from serupa.concurrency import map_in_threads
from serupa.errors import ConflictError, InvalidValueError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace, ImageRecord
from serupa.indexer.embedding.embedder import ViewEmbeddings
from serupa.indexer.export import ExportBatch, ExportFormat, ExportSchema, encode_table
from serupa.indexer.field_definitions import list_field_info
from serupa.indexer.filtering.filters import Filter
from serupa.indexer.label_issues import LabelIssue, detect_label_issues, select_top_label_issues
from serupa.indexer.search.options import SearchParams
from serupa.indexer.search.pipeline import rank_images
from serupa.indexer.search.query import Query
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.search.results import SearchHit
from serupa.options import ExportOptions
from serupa.progress import ProgressReporter, track_progress

IMAGE_BATCH_SIZE = 500
_SEARCH_BATCH_SIZE = 25

type BatchReader = Callable[[np.ndarray], ExportBatch]
type MapFunction = Callable[[BatchReader, list[np.ndarray]], Iterable[ExportBatch]]
"""`map`, or a parallel equivalent."""


def infer_export_format(output_path: Path) -> ExportFormat:
    """Return the format that the extension of `output_path` names."""
    for export_format in get_args(ExportFormat):
        if output_path.suffix.lower() == f".{export_format}":
            return export_format
    raise InvalidValueError(
        "out", f"The file name must end in .parquet or .csv; got {output_path.name!r}."
    )


class CollectionScan:
    """A scan of the images that matched `image_filter` when it was created."""

    def __init__(
        self,
        catalog: Catalog,
        resources: ResourceCache,
        image_filter: Filter,
        encoder_name: str | None,
    ) -> None:
        self._catalog, self._resources = catalog, resources
        with catalog.read_transaction() as reader:
            self._space = resources.get_space(reader, encoder_name)
            self._fields = list_field_info(reader)
            self.image_ids = np.sort(np.array(reader.list_matching_ids(image_filter), np.int64))

    def split_into_batches(self, batch_size: int | None = None) -> list[np.ndarray]:
        """Return `image_ids` in batches of `batch_size`, or else of IMAGE_BATCH_SIZE."""
        batch_size = batch_size or IMAGE_BATCH_SIZE
        starts = range(0, len(self.image_ids), batch_size)
        return [self.image_ids[start : start + batch_size] for start in starts]

    def find_label_issues(self, image_ids: np.ndarray) -> list[LabelIssue]:
        """Return the label issues in one batch."""
        with self._catalog.read_transaction() as reader:
            images = self._read_images(reader, image_ids)
            labeled_images = [image for image in images if image.label is not None]
            index = self._resources.get_index(reader, self._space)
            return detect_label_issues(reader, index, labeled_images)

    def find_top_label_issues(self, limit: int, progress: ProgressReporter) -> list[LabelIssue]:
        """Check all batches in parallel, and return the `limit` issues with the largest margins."""
        batches = self.split_into_batches()
        issue_lists = map_in_threads(self.find_label_issues, batches)
        top_issues: list[LabelIssue] = []
        for issues in track_progress(issue_lists, "Comparing", len(batches), progress):
            top_issues = select_top_label_issues(top_issues + issues, limit)
        return top_issues

    def iter_export_chunks(
        self, export_format: ExportFormat, options: ExportOptions, map_batches: MapFunction = map
    ) -> Iterator[bytes]:
        """Yield the bytes of the exported file."""
        dimension = self._space.model_config.dimension if options.vectors else 0
        schema = ExportSchema(self._fields, dimension, options.neighbours)
        id_batches = self.split_into_batches(_SEARCH_BATCH_SIZE if options.neighbours else None)
        batches = map_batches(partial(self._read_export_batch, schema), id_batches)
        return encode_table((batch for batch in batches if batch.images), schema, export_format)

    def export_to_file(
        self,
        output_path: Path,
        export_format: ExportFormat,
        options: ExportOptions,
        progress: ProgressReporter,
    ) -> int:
        """Export in parallel, write `output_path` atomically, and return the number of images."""

        def map_with_progress(
            read_batch: BatchReader, id_batches: list[np.ndarray]
        ) -> Iterable[ExportBatch]:
            batches = map_in_threads(read_batch, id_batches)
            return track_progress(batches, "Exporting", len(id_batches), progress)

        check_writable(output_path)
        with write_atomically(output_path) as file:
            file.writelines(self.iter_export_chunks(export_format, options, map_with_progress))
        return len(self.image_ids)

    def _read_images(self, reader: CatalogReader, image_ids: np.ndarray) -> list[ImageRecord]:
        """Return the images that still exist, or raise if the scan's encoder has changed."""
        spaces = self._resources.list_spaces(reader)
        if not any(_is_same_except_ranking(space, self._space) for space in spaces):
            raise ConflictError(
                f"Encoder {self._space.name!r} was changed or removed during the scan; try again."
            )
        return reader.get_images(image_ids.tolist())

    def _read_export_batch(self, schema: ExportSchema, image_ids: np.ndarray) -> ExportBatch:
        with self._catalog.read_transaction() as reader:
            images = self._read_images(reader, image_ids)
            vectors = np.empty((len(images), 0), np.float32)
            if images and (schema.dimension or schema.neighbor_count):
                content_ids = [image.content_id for image in images]
                by_content_id = reader.vectors.get_global_vectors(self._space, content_ids)
                vectors = np.stack([by_content_id[content_id] for content_id in content_ids])
            neighbors = [
                self._find_neighbors(reader, image, vector, schema.neighbor_count)
                for image, vector in zip(images, vectors, strict=True)
            ]
            return ExportBatch(images, vectors[:, : schema.dimension], neighbors)

    def _find_neighbors(
        self, reader: CatalogReader, image: ImageRecord, vector: np.ndarray, count: int
    ) -> list[SearchHit]:
        """Return what a search with `like=image.id` and `k=count` would."""
        if not count:
            return []
        index = self._resources.get_index(reader, self._space)
        query, params = Query(positive_ids=(image.id,)), SearchParams(count)
        [descriptors] = reader.vectors.get_local_descriptors(self._space, [image.content_id])
        views = ViewEmbeddings(vector[None], descriptors)
        return rank_images(reader, index, query, views, self._space.ranking, params)


def _is_same_except_ranking(first: EmbeddingSpace, second: EmbeddingSpace) -> bool:
    return replace(first, ranking=second.ranking) == second
