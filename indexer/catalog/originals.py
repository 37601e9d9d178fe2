"""Opens an image's original file: from the catalog for an upload, and otherwise from its source."""

import io
from typing import Any, BinaryIO

from serupa.errors import NotFoundError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.records import BLOB_CHUNK_BYTES, ImageRecord
from serupa.indexer.catalog.sources import open_sources
from serupa.indexer.sources.file_reader import open_if_unchanged


def open_original(
    catalog: Catalog, image_id: int, *, retry_enabled: bool = True
) -> tuple[ImageRecord, BinaryIO]:
    """Return the image's record and its file, which the caller must close."""
    with catalog.read_transaction() as reader:
        image = reader.get_image(image_id)
        if image.uploaded:
            stream = _UploadStream(catalog, image, reader.get_upload_sizes([image.id])[image.id])
            return image, io.BufferedReader(stream, BLOB_CHUNK_BYTES)
        [record] = reader.files.list_by_image_ids([image.id])
        sources = open_sources(reader, retry_enabled=retry_enabled)
    if file := open_if_unchanged(sources, record.qualified_path, record.size, image.digest):
        return image, file
    raise NotFoundError(
        f"The file of image {image.id} has moved or changed, or is inaccessible from this host; "
        "index its source again."
    )


class _UploadStream(io.RawIOBase):
    """Reads each chunk in its own transaction, so that a slow client holds no connection."""

    def __init__(self, catalog: Catalog, image: ImageRecord, size: int) -> None:
        self._catalog, self._image, self._size = catalog, image, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(BLOB_CHUNK_BYTES), b""))

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        chunk_index, start = divmod(self._position, BLOB_CHUNK_BYTES)
        with self._catalog.read_transaction() as reader:
            chunk = reader.read_upload_chunk(self._image, chunk_index)
        data = chunk[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
