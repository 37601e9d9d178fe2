"""Turns an image file into an `ImageContent`: its digest, size, thumbnail and vectors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace, ImageContent, ImageRecord
from serupa.indexer.embedding.embedder import Embedder
from serupa.indexer.sources.file_reader import compute_digest
from serupa.models.encoders.model import Model
from serupa.models.imaging import DecodedImage, Decoder

THUMBNAIL_MAX_EDGE = 256
_THUMBNAIL_QUALITY = 80
_THUMBNAIL_TOLERANCE = 2
"""The largest 8-bit difference that another library or decode size causes in an 8x8 downsample."""


class SpaceModel(NamedTuple):
    space: EmbeddingSpace
    model: Model


def load_space_models(reader: CatalogReader, spaces: Iterable[EmbeddingSpace]) -> list[SpaceModel]:
    return [SpaceModel(space, reader.load_image_model(space)) for space in spaces]


class ImageProcessor:
    """Decodes a file at each space's own size, so a space's vectors don't depend on the others."""

    def __init__(self, embedders: Mapping[int, Embedder], decoder: Decoder) -> None:
        """`embedders` is keyed by space id. The thumbnail uses the first one's decode size."""
        self._embedders, self._decoder = embedders, decoder
        self._decode_min_edge = next(iter(embedders.values())).decode_min_edge

    @staticmethod
    def from_models(models: Iterable[SpaceModel], decoder: Decoder) -> ImageProcessor:
        embedders = {space.id: Embedder(model, space.regions, decoder) for space, model in models}
        return ImageProcessor(embedders, decoder)

    def process_file(self, file: BinaryIO, digest: bytes | None = None) -> ImageContent:
        image = self._decoder.decode(file, self._decode_min_edge)
        return self._build_content(file, image, digest or compute_digest(file))

    def process_thumbnail(self, thumbnail: bytes, record: ImageRecord) -> ImageContent:
        """Embed `thumbnail` as the image of `record`, with boxes in the original's pixels."""
        image = self._decoder.decode(thumbnail, THUMBNAIL_MAX_EDGE)
        image = replace(image, width=record.width, height=record.height)
        embeddings_by_space = {
            space_id: embedder.embed_regions(image)
            for space_id, embedder in self._embedders.items()
        }
        return ImageContent(
            record.digest, image.width, image.height, thumbnail, embeddings_by_space
        )

    def process_file_if_changed(
        self, file: BinaryIO, record: ImageRecord, stored_thumbnail: bytes
    ) -> ImageContent | None:
        """Return None if `file` still decodes to the size in `record` and to `stored_thumbnail`."""
        image = self._decoder.decode(file, self._decode_min_edge)
        if (image.width, image.height) == (record.width, record.height):
            thumbnail = image.encode_jpeg(THUMBNAIL_MAX_EDGE, _THUMBNAIL_QUALITY)
            if thumbnail == stored_thumbnail or self._is_similar(thumbnail, stored_thumbnail):
                return None
        return self._build_content(file, image, record.digest)

    def _is_similar(self, thumbnail: bytes, other_thumbnail: bytes) -> bool:
        first, second = map(self._downsample_thumbnail, (thumbnail, other_thumbnail))
        return np.abs(first - second).max() <= _THUMBNAIL_TOLERANCE

    def _downsample_thumbnail(self, thumbnail: bytes) -> np.ndarray:
        pixels = self._decoder.decode(thumbnail, THUMBNAIL_MAX_EDGE).pixels
        return np.asarray(pixels.resize((8, 8), Image.Resampling.BILINEAR), int)

    def _build_content(self, file: BinaryIO, image: DecodedImage, digest: bytes) -> ImageContent:
        images_by_min_edge, embeddings_by_space = {self._decode_min_edge: image}, {}
        for space_id, embedder in self._embedders.items():
            min_edge = embedder.decode_min_edge
            if min_edge not in images_by_min_edge:
                images_by_min_edge[min_edge] = self._decoder.decode(file, min_edge)
            embeddings_by_space[space_id] = embedder.embed_regions(images_by_min_edge[min_edge])
        thumbnail = image.encode_jpeg(THUMBNAIL_MAX_EDGE, _THUMBNAIL_QUALITY)
        return ImageContent(digest, image.width, image.height, thumbnail, embeddings_by_space)
