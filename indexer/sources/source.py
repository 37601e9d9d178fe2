"""The interface of a source: it lists its files with their versions, and opens them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import StrEnum
from io import BytesIO
from itertools import chain
from tempfile import TemporaryFile
from typing import BinaryIO, ClassVar, NamedTuple, cast

from serupa.errors import SerupaError
from serupa.messages import Message

DEFAULT_MAX_DOWNLOAD_MB = 64.0

_MAX_IN_MEMORY_BYTES = 2 << 20


class SourceType(StrEnum):
    """The values are stored in the catalog."""

    DIRECTORY = "folder"
    S3 = "bucket"
    URL_MANIFEST = "urls"


class SourceConfig(NamedTuple):
    """The stored configuration of a source. It holds no credentials."""

    name: str
    source_prefix: bytes
    source_type: SourceType
    location: bytes
    allow_private: bool = False
    max_download_mb: float = DEFAULT_MAX_DOWNLOAD_MB
    requester_pays: bool = False


class FileVersion(NamedTuple):
    """The attributes that detect a change to a file without reading it."""

    size: int
    version_token: str
    """Timestamps or an ETag. If it is empty, only the file's digest can detect a change."""


UNKNOWN_VERSION = FileVersion(-1, "")

FileVersionsByPath = Mapping[bytes, FileVersion]


@dataclass
class FileListing:
    files: dict[bytes, FileVersion] = field(default_factory=dict)
    directories: set[bytes] = field(default_factory=set)
    unavailable_paths: dict[bytes, Message] = field(default_factory=dict)
    """The paths that could not be listed, each with the reason."""
    dangling_symlinks: set[bytes] = field(default_factory=set)
    archived_paths: set[bytes] = field(default_factory=set)
    """The files that are listed as being in cold storage, and not restored."""


class SourceUnavailableError(SerupaError):
    """A source or one of its files is currently inaccessible."""


class SourceFileNotFoundError(SourceUnavailableError):
    """The source reports that the file doesn't exist."""


class SourceFileArchivedError(SourceUnavailableError):
    """The file is in cold storage, and can't be read until its owner restores it."""


class DownloadDeferredError(SourceUnavailableError):
    """The file's server is slow to respond, so the run handles the other files first."""


class FileIdentity(NamedTuple):
    file_id: object
    """Equal for all paths to one file, such as its hard links and symlinks."""
    is_symlink: bool


class Source(ABC):
    """A thread-safe source of files. Its paths are relative, in bytes, with forward slashes."""

    download_concurrency: ClassVar[int] = 0
    """The number of concurrent downloads, or 0 if the files are local."""

    def __init__(self, config: SourceConfig, *, retry_enabled: bool = True) -> None:
        """With `retry_enabled=False`, for when a client is waiting, timeouts are shorter too."""
        self.config, self.retry_enabled = config, retry_enabled
        self.defers_slow_files = False
        """Whether `open` may raise DownloadDeferredError."""

    @abstractmethod
    def list_files(self) -> FileListing:
        """List every file. Report a failure in `unavailable_paths` or raise it; never hide it."""

    @abstractmethod
    def open(self, path: bytes, version: FileVersion) -> tuple[BinaryIO, FileVersion]:
        """Return the file and the version to store: `version`, unless only opening reveals it."""

    def check_available(self) -> None:  # noqa: B027
        """Raise SourceUnavailableError if a quick check shows that the source is inaccessible."""

    def has_files(self) -> bool:
        """Return whether the source is known to be non-empty, unlike an unmounted mount point."""
        return False

    def is_unchanged(self, path: bytes, version: FileVersion) -> bool:
        """Return whether a file that is listed with `UNKNOWN_VERSION` still has `version`."""
        return False

    def is_being_written(self, path: bytes, version: FileVersion) -> bool:
        """Return whether the file was modified after it was listed with `version`."""
        return False

    @staticmethod
    def get_modification_time(version: FileVersion) -> str | None:
        """Return the part of `version` that a rename preserves and a copy doesn't, if any."""
        return None

    @staticmethod
    def get_canonical_path(path: bytes) -> bytes:
        """Return a path that is equal for all paths that one download serves."""
        return path

    def list_deferred_paths(self) -> list[bytes]:
        """Return the canonical paths whose downloads were deferred."""
        return []

    def stop_deferring(self) -> None:
        """From now on, wait for every file, including those that were deferred."""
        self.defers_slow_files = False

    def probe_deferred_files(self) -> bool:
        """Wait for the deferred files, and return whether any responds. Log those that fail."""
        return False

    def get_file_identity(self, path: bytes) -> FileIdentity:
        return FileIdentity((self.config.location, path), is_symlink=False)


def write_spooled_file(chunks: Iterable[bytes]) -> BinaryIO:
    """Return `chunks` as a file at offset 0: in memory if it is small, or else a temporary file."""
    remaining_chunks, buffer = iter(chunks), BytesIO()
    for chunk in remaining_chunks:
        if buffer.write(chunk) and buffer.tell() > _MAX_IN_MEMORY_BYTES:
            break
    else:
        buffer.seek(0)
        return buffer
    with ExitStack() as cleanup:
        file = cleanup.enter_context(TemporaryFile())
        file.writelines(chain([buffer.getvalue()], remaining_chunks))
        file.seek(0)
        cleanup.pop_all()
    return cast(BinaryIO, file)
