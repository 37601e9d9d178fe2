"""Watches a directory for changes, through the file system's notifications."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

import watchfiles

from serupa.errors import format_error_cause
from serupa.indexer.sources.paths import is_hidden_name, is_image_candidate

_MOUNT_POLL_SECONDS = 1
_ERROR_BACKOFF_SECONDS = 600

log = logging.getLogger("serupa")


def watch_directory(
    directory: Path,
    excluded_directory: Path,
    on_change: Callable[[], None],
    stop_event: threading.Event,
) -> None:
    """Call `on_change` after each batch of changes, until `stop_event` is set.

    It is also called whenever watching starts, as after a remount, since events may have been lost.
    """

    def is_ignored(path: Path) -> bool:
        components = path.parts[len(directory.parts) :]
        is_hidden = any(is_hidden_name(os.fsencode(name)) for name in components)
        return is_hidden or path.is_relative_to(excluded_directory)

    def is_relevant_change(_: watchfiles.Change, changed_path: str) -> bool:
        path = Path(changed_path)
        # Otherwise each write to a log file would trigger a run.
        may_be_image = is_image_candidate(os.fsencode(path.name)) or not path.is_file()
        return may_be_image and not is_ignored(path)

    def watch_until_stale(directory_id: tuple[int, int], recursive: bool) -> None:
        """Return when `directory` is replaced or, unless `recursive`, a subdirectory appears."""
        paths = [directory] if recursive else _list_readable_directories(directory, is_ignored)
        batches = watchfiles.watch(
            *paths,
            watch_filter=is_relevant_change,
            debounce=400,
            step=100,
            stop_event=stop_event,
            rust_timeout=1000 * _MOUNT_POLL_SECONDS,
            yield_on_timeout=True,
            force_polling=False,
            recursive=recursive,
            ignore_permission_denied=False,  # True would hide every error of the set-up.
        )
        for batch_index, changes in enumerate(batches):
            if changes or batch_index == 0:
                on_change()
            is_outdated = not recursive and any(os.path.isdir(path) for _, path in changes)
            if is_outdated or _get_directory_id(directory) != directory_id:
                return

    recursive = True
    while not stop_event.is_set():
        if directory_id := _get_directory_id(directory):
            try:
                watch_until_stale(directory_id, recursive)
                continue
            except (OSError, RuntimeError, UnicodeError) as error:
                if isinstance(error, PermissionError) and recursive:
                    recursive = False  # A recursive watch stops at an unreadable directory.
                    continue
                is_race = isinstance(error, FileNotFoundError)  # A directory was just removed.
                if _get_directory_id(directory) == directory_id and not is_race:
                    cause = format_error_cause(error)
                    log.warning("%s is only polled for now (%s).", directory, cause)
                    stop_event.wait(_ERROR_BACKOFF_SECONDS)
        stop_event.wait(_MOUNT_POLL_SECONDS)


def _list_readable_directories(root: Path, is_ignored: Callable[[Path], bool]) -> list[Path]:
    """Return `root` and its listable descendants. Like a recursive watch, follow symlinks."""
    paths_by_id = {}
    for path, names, _ in root.walk(follow_symlinks=True):
        directory_id = _get_directory_id(path)
        if directory_id is None or directory_id in paths_by_id or is_ignored(path):
            names.clear()
        else:
            paths_by_id[directory_id] = path
    return list(paths_by_id.values()) or [root]


def _get_directory_id(directory: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers, or None if `directory` is unavailable."""
    try:
        stat_result = directory.stat()
    except OSError:
        return None
    return stat_result.st_dev, stat_result.st_ino
