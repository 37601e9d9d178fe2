"""Writes files atomically, so that a reader never sees a partial file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from serupa.errors import SerupaError


def check_writable(path: Path) -> None:
    """Raise SerupaError if `path` can't be written. Call it before a long job, to fail early."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise SerupaError(f"{path} can't be written; give a file name in a writable directory.")


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `path` if the block exits without an exception."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
