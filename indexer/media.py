"""Reads an image's thumbnail, preview and original file."""

import os
from typing import BinaryIO, NamedTuple

from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.originals import open_original
from serupa.indexer.catalog.records import ImageRecord
from serupa.indexer.catalog.sources import get_stored_sources, open_sources
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.sources.paths import format_path, get_relative_path, get_source_prefix
from serupa.indexer.sources.source import SourceType
from serupa.models.imaging import DecoderInput
from serupa.models.imaging.formats import detect_image_format

_PREVIEW_MAX_EDGE = 1600
_PREVIEW_JPEG_QUALITY = 88


class OriginalFile(NamedTuple):
    image: ImageRecord
    media_type: str
    size: int
    file: BinaryIO
    """Positioned at its start. The caller closes it."""


class MediaReader:
    """Serves the pixels of a collection's images, at three sizes."""

    def __init__(self, catalog: Catalog, resources: ResourceCache) -> None:
        self._catalog, self._resources = catalog, resources

    def get_image(self, image_id: int) -> ImageRecord:
        """Return the stored record, whose digest and content id identify its pixels."""
        with self._catalog.read_transaction() as reader:
            return reader.get_image(image_id)

    def get_thumbnail(self, image_id: int) -> tuple[ImageRecord, bytes]:
        """Return the record and its JPEG thumbnail, from one snapshot."""
        with self._catalog.read_transaction() as reader:
            image = reader.get_image(image_id)
            return image, reader.get_thumbnail(image.content_id)

    def render_preview(self, image: DecoderInput) -> tuple[bytes, tuple[int, int]]:
        """Return a large JPEG of `image`, and the size of the upright original."""
        with self._catalog.read_transaction() as reader:
            decoder = self._resources.get_decoder(reader)
        decoded = decoder.decode(image, _PREVIEW_MAX_EDGE * 3 // 4)
        jpeg = decoded.encode_jpeg(_PREVIEW_MAX_EDGE, _PREVIEW_JPEG_QUALITY)
        return jpeg, (decoded.width, decoded.height)

    def is_remote(self, image: ImageRecord) -> bool:
        """Return whether opening the original of `image` takes a download."""
        with self._catalog.read_transaction() as reader:
            return any(
                source.config.name == image.source and source.download_concurrency
                for source in open_sources(reader).values()
            )

    def open_original(self, image_id: int) -> OriginalFile:
        """Open the original file, or raise NotFoundError if it is unavailable or has changed."""
        image, file = open_original(self._catalog, image_id, retry_enabled=False)
        media_type, size = detect_image_format(file).media_type, file.seek(0, os.SEEK_END)
        file.seek(0)
        return OriginalFile(image, media_type, size, file)

    def find_example_path(self) -> str | None:
        """Return the local path of the first indexed file, for an example command."""
        with self._catalog.read_transaction() as reader:
            image_ids = [image.id for image in reader.list_images(0, 1)]
            for file in reader.files.list_by_image_ids(image_ids):
                source = get_stored_sources(reader)[get_source_prefix(file.qualified_path)].config
                if source.source_type is SourceType.DIRECTORY:
                    relative_path = get_relative_path(file.qualified_path)
                    return format_path(os.path.join(source.location, relative_path))
        return None
