"""Qualified paths: a source's prefix, followed by a path relative to that source. Both are bytes.

The first source's prefix is empty. Each later prefix is a NUL and the source's name, which can't
collide with a relative path, since no path contains a NUL.
"""

from collections.abc import Iterable, Iterator

from serupa.models.imaging.formats import FORMATS_BY_EXTENSION, ImageFormat

_PREFIX_MARKER = b"\0"
_SYSTEM_DIRECTORIES = frozenset(
    {b"@eaDir", b"__MACOSX", b"#recycle", b"#snapshot", b"@Recycle", b"$RECYCLE.BIN", b"lost+found"}
)


def make_source_prefix(source_name: str) -> bytes:
    return _PREFIX_MARKER + source_name.encode()


def join_qualified_path(prefix: bytes, relative_path: bytes) -> bytes:
    return prefix + b"/" + relative_path if prefix and relative_path else prefix + relative_path


def get_source_prefix(qualified_path: bytes) -> bytes:
    has_prefix = qualified_path.startswith(_PREFIX_MARKER)
    return qualified_path.partition(b"/")[0] if has_prefix else b""


def get_relative_path(qualified_path: bytes) -> bytes:
    has_prefix = qualified_path.startswith(_PREFIX_MARKER)
    return qualified_path.partition(b"/")[2] if has_prefix else qualified_path


def get_prefix_range(prefix: bytes) -> tuple[bytes, bytes | None]:
    """Return the half-open range of a source's qualified paths in byte order. None is unbounded."""
    return (prefix + b"/", prefix + b"0") if prefix else (b"\1", None)


def iter_parent_paths(qualified_path: bytes) -> Iterator[bytes]:
    """Yield each ancestor directory, from the parent up to the source prefix."""
    prefix = get_source_prefix(qualified_path)
    while qualified_path != prefix:
        qualified_path = qualified_path.rpartition(b"/")[0]
        yield qualified_path


def collect_parent_paths(qualified_paths: Iterable[bytes]) -> set[bytes]:
    return {directory for path in qualified_paths for directory in iter_parent_paths(path)}


def format_path(path: bytes) -> str:
    """Return `path` for display, as `source:path` if it has a source prefix."""
    if path.startswith(_PREFIX_MARKER):
        path = path[1:].replace(b"/", b":", 1)
    return path.decode(errors="backslashreplace")


def is_hidden_name(name: bytes) -> bool:
    return name.startswith(b".") or name in _SYSTEM_DIRECTORIES or _PREFIX_MARKER in name


def get_format_by_extension(path: bytes) -> ImageFormat | None:
    return FORMATS_BY_EXTENSION.get(path.rpartition(b".")[2].lower())


def has_image_extension(path: bytes) -> bool:
    """Return whether `path` has the extension of a supported image format."""
    image_format = get_format_by_extension(path)
    return bool(image_format and image_format.reader_module)


def is_image_candidate(path: bytes) -> bool:
    """Return whether `path` has an image extension or none, unlike a `.log` or a `.part` file."""
    return has_image_extension(path) or b"." not in path.rpartition(b"/")[2]
