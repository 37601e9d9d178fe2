"""Opens, reads and hashes one source file, and returns any error as a `FileResult`."""

import hashlib
import os
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, cast

from serupa.errors import ImageTooLargeError, NotAnImageError, SerupaError, UnreadableImageError
from serupa.indexer.sources.paths import get_format_by_extension
from serupa.indexer.sources.scan import SourceMap
from serupa.indexer.sources.source import (
    FileVersion,
    SourceFileNotFoundError,
    SourceUnavailableError,
)
from serupa.messages import Message
from serupa.models.imaging.formats import make_unsupported_format_error

_TAIL_BYTES = 4096


@dataclass(frozen=True)
class FileResult[T]:
    """A value or an error. A file with neither image data nor an image extension has neither."""

    value: T | None = None
    error_message: Message | None = None
    is_transient: bool = False
    """True if a retry may succeed although the file's bytes are the same."""
    version: FileVersion | None = None
    """The file's version, if it was opened."""
    source_error_type: type[SourceUnavailableError] | None = None
    """Set if the source failed rather than this file, as with throttling or an expired token."""


def open_source_file(
    sources: SourceMap, qualified_path: bytes, version: FileVersion
) -> FileResult[BinaryIO]:
    try:
        file, version = sources.open(qualified_path, version)
    except (OSError, SourceUnavailableError) as error:
        return _make_error_result(error)
    return FileResult(file, version=version)


def read_source_file[T](
    sources: SourceMap,
    qualified_path: bytes,
    open_result: FileResult[BinaryIO],
    read_file: Callable[[BinaryIO], T],
) -> FileResult[T]:
    """Call `read_file` on the file in `open_result` and close it, or pass on the open error."""
    if open_result.value is None or open_result.version is None:
        return cast(FileResult[T], open_result)
    try:
        with open_result.value as file:
            result = read_image_stream(file, qualified_path, read_file)
    except OSError as error:
        return _make_error_result(error)
    if sources.is_being_written(qualified_path, open_result.version):
        message = Message("The file changed during the run; index again.")
        return FileResult(error_message=message, is_transient=True)
    return replace(result, version=open_result.version)


def _make_error_result(error: OSError | SourceUnavailableError) -> FileResult[Any]:
    if isinstance(error, SourceUnavailableError):
        error_type = None if isinstance(error, SourceFileNotFoundError) else type(error)
        return FileResult(
            error_message=Message(error), is_transient=True, source_error_type=error_type
        )
    message = Message(
        f"The file can't be read ({error.strerror}); check its permissions and its disk."
    )
    return FileResult(error_message=message, is_transient=True)


def read_image_stream[T](
    file: BinaryIO, path: bytes, read_file: Callable[[BinaryIO], T]
) -> FileResult[T]:
    """Call `read_file`, and return a decoding error as the result's `error_message`."""
    try:
        return FileResult(read_file(file))
    except UnreadableImageError as error:
        if type(error) is NotAnImageError:
            # Data that isn't an image is an error only if `path` has an image extension.
            if (image_format := get_format_by_extension(path)) is None:
                return FileResult()
            if not image_format.reader_module:
                error = make_unsupported_format_error(image_format.name)
        return FileResult(
            error_message=Message(error), is_transient=isinstance(error, ImageTooLargeError)
        )


def compute_digest(file: Any) -> bytes:
    """Return the SHA-256 digest of the whole file."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").digest()


def compute_tail_checksum(file: BinaryIO) -> int:
    """Return the size and the CRC-32 of the last bytes, which cheaply rule out a duplicate."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    return size << 32 | zlib.crc32(file.read())


def open_if_unchanged(
    sources: SourceMap, qualified_path: bytes, size: int, digest: bytes
) -> BinaryIO | None:
    """Return the open file if it still has the indexed `size` and `digest`, or else None."""
    with suppress(OSError, SerupaError, KeyError), ExitStack() as cleanup:
        file = cleanup.enter_context(sources.open(qualified_path, FileVersion(size, ""))[0])
        if file.seek(0, os.SEEK_END) == size and compute_digest(file) == digest:
            cleanup.pop_all()
            return file
    return None
