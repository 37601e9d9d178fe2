"""The source for a directory on a local or network file system."""

import os
import stat
from collections import deque
from pathlib import Path
from typing import BinaryIO

from serupa.indexer.sources.paths import format_path, is_hidden_name
from serupa.indexer.sources.source import (
    FileIdentity,
    FileListing,
    FileVersion,
    Source,
    SourceConfig,
    SourceFileNotFoundError,
    SourceUnavailableError,
)
from serupa.messages import Message


def _make_file_version(stat_result: os.stat_result) -> FileVersion:
    """The token includes the ctime, because some editors restore the mtime after a write."""
    ctime_ns = stat_result.st_ctime_ns if os.name == "posix" else 0
    return FileVersion(stat_result.st_size, f"{stat_result.st_mtime_ns} {ctime_ns}")


def _get_size_and_mtime(version: FileVersion) -> tuple[int, str]:
    return version.size, version.version_token.split()[0]


class FilesystemSource(Source):
    def __init__(
        self,
        config: SourceConfig,
        *,
        retry_enabled: bool = True,
        excluded_directory: Path | None = None,
    ) -> None:
        super().__init__(config, retry_enabled=retry_enabled)
        self._root, self._excluded_directory = config.location, excluded_directory

    def check_available(self) -> None:
        if not os.path.isdir(self._root):
            raise SourceUnavailableError(
                f"{format_path(self._root)} is not a directory; check the path, and that its "
                "file system is mounted."
            )

    def list_files(self) -> FileListing:
        """Follow symlinks, but list no directory twice, and no ancestor of the root."""
        self.check_available()
        listing, root = FileListing(), Path(os.fsdecode(self._root))
        excluded = [*root.resolve().parents, *filter(None, [self._excluded_directory])]
        visited = {os.fsencode(path.resolve()) for path in excluded} - {self._root}
        queue = deque([b""])
        while queue:
            directory = queue.popleft()
            try:
                real_path = os.path.realpath(os.path.join(self._root, directory))
                if real_path in visited:
                    continue
                visited.add(real_path)
                with os.scandir(real_path) as entries:
                    for entry in sorted(entries, key=lambda entry: entry.name):
                        _visit_entry(entry, directory, listing, queue)
                listing.directories.add(directory)
            except OSError as error:
                listing.unavailable_paths[directory] = Message(error.strerror)
        if reason := listing.unavailable_paths.get(b""):
            raise SourceUnavailableError(
                t"{root} can't be listed ({reason}); check its permissions."
            )
        return listing

    def open(self, path: bytes, version: FileVersion) -> tuple[BinaryIO, FileVersion]:
        absolute_path = os.path.join(self._root, path)
        if not stat.S_ISREG(os.stat(absolute_path).st_mode):  # Opening a FIFO would block.
            raise SourceFileNotFoundError("The path is no longer a regular file; index again.")
        return open(absolute_path, "rb"), version

    def has_files(self) -> bool:
        try:
            with os.scandir(self._root) as entries:
                return any(not is_hidden_name(entry.name) for entry in entries)
        except OSError:
            return False

    def is_being_written(self, path: bytes, version: FileVersion) -> bool:
        try:
            current_version = _make_file_version(os.stat(os.path.join(self._root, path)))
        except OSError:
            return True
        # The ctime is ignored: another machine's mount of the directory may report another one.
        return _get_size_and_mtime(current_version) != _get_size_and_mtime(version)

    @staticmethod
    def get_modification_time(version: FileVersion) -> str | None:
        return version.version_token.partition(" ")[0] or None

    def get_file_identity(self, path: bytes) -> FileIdentity:
        absolute_path = os.path.normpath(os.path.join(os.path.realpath(self._root), path))
        real_path, stat_result = os.path.realpath(absolute_path), os.stat(absolute_path)
        # Some network file systems have no inode numbers.
        file_id = (stat_result.st_dev, stat_result.st_ino) if stat_result.st_ino else real_path
        return FileIdentity(file_id, is_symlink=real_path != absolute_path)


def _visit_entry(
    entry: os.DirEntry[bytes], parent: bytes, listing: FileListing, queue: deque[bytes]
) -> None:
    """Add a file to `listing`, or a directory to `queue`."""
    if is_hidden_name(entry.name):
        return
    path = parent + b"/" + entry.name if parent else entry.name
    try:
        stat_result = entry.stat()
    except OSError as error:
        if entry.is_symlink():
            listing.dangling_symlinks.add(path)
        else:
            listing.unavailable_paths[path] = Message(error.strerror)
        return
    if stat.S_ISREG(stat_result.st_mode):
        listing.files[path] = _make_file_version(stat_result)
    elif stat.S_ISDIR(stat_result.st_mode):
        # Symlinks go last, so that a directory inside the root is listed under its real path.
        (queue.append if entry.is_symlink() else queue.appendleft)(path)
