"""Parses a user's path or URL into a `SourceConfig`, and creates the `Source` for a config."""

import mimetypes
import os
import re
from pathlib import Path, PurePosixPath

from serupa.errors import InvalidValueError, SerupaError
from serupa.indexer.sources.filesystem import FilesystemSource
from serupa.indexer.sources.paths import format_path, get_format_by_extension
from serupa.indexer.sources.s3 import S3_SCHEME, S3Source
from serupa.indexer.sources.source import Source, SourceConfig, SourceType
from serupa.indexer.sources.urls import UrlSource, remove_credentials
from serupa.messages import CommandRef

SourceLocation = str | os.PathLike[str]

_SOURCE_CLASSES: dict[SourceType, type[Source]] = {
    SourceType.DIRECTORY: FilesystemSource,
    SourceType.S3: S3Source,
    SourceType.URL_MANIFEST: UrlSource,
}
# pathlib normalizes `s3://` to `s3:/`.
_URL_PATTERN = re.compile(r"(\w\w+)://(.*)|(s3|https?):/(.*)", re.DOTALL | re.IGNORECASE)
_MANIFEST_EXTENSIONS = (
    *(".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods"),
    *(".xml", ".rss", ".atom", ".json", ".jsonld"),
)


def create_source(config: SourceConfig, *, retry_enabled: bool = True) -> Source:
    return _SOURCE_CLASSES[config.source_type](config, retry_enabled=retry_enabled)


def parse_source_location(location: SourceLocation) -> SourceConfig:
    """Return a config with the first source's empty prefix, and a name derived from `location`."""
    if match := _URL_PATTERN.fullmatch(os.fspath(location)):
        scheme, rest = match.group(1, 2) if match[1] else match.group(3, 4)
        if scheme.lower() in ("http", "https"):
            manifest_url = remove_credentials(f"{scheme.lower()}://{rest}")
            base_name = PurePosixPath(re.split("[?#]", manifest_url)[0]).stem
            return _make_config(
                SourceType.URL_MANIFEST, *map(os.fsencode, (manifest_url, base_name))
            )
        if scheme.lower() != "s3":
            raise InvalidValueError(
                "images", "Give a directory, s3://bucket/prefix, or a URL manifest's file or URL."
            )
        if not re.fullmatch(r"[\w.-]+", rest.partition("/")[0]):
            raise InvalidValueError(
                "images", "Give s3://bucket/prefix, and any credentials in the AWS settings."
            )
        url = S3_SCHEME + os.fsencode(rest.rstrip("/"))
        return _make_config(SourceType.S3, url, url.rpartition(b"/")[2])
    path = Path(location).resolve()
    suffixes = {path.suffix.lower(), Path(location).suffix.lower()}
    has_manifest_extension = not suffixes.isdisjoint(_MANIFEST_EXTENSIONS)
    if path.is_file() and path.suffix and not has_manifest_extension:
        raise _make_other_file_error(path)
    if path.is_file() or (has_manifest_extension and not path.is_dir()):
        # A symlink to a manifest stays unresolved, since its target may change between runs.
        path = Path(location).parent.resolve() / Path(location).name
        return _make_config(SourceType.URL_MANIFEST, os.fsencode(path), os.fsencode(path.stem))
    return _make_config(SourceType.DIRECTORY, os.fsencode(path), os.fsencode(path.name))


def _make_other_file_error(path: Path) -> SerupaError:
    if (image_format := get_format_by_extension(os.fsencode(path))) and image_format.reader_module:
        return SerupaError(
            t"{path} is a single {image_format.name} image; give its directory, or store it with "
            t"{CommandRef('add()', 'add')}."
        )
    media_type, compression = mimetypes.guess_file_type(path)
    return SerupaError(
        f"{path} is a {path.suffix} file ({compression or media_type or 'of an unknown type'}), "
        "which Serupa can't index; give a directory, or a URL manifest: "
        f"{', '.join(_MANIFEST_EXTENSIONS)}."
    )


def _make_config(source_type: SourceType, location: bytes, base_name: bytes) -> SourceConfig:
    name = re.sub(r"[^\w.-]+", "-", format_path(base_name)).strip("-.")[:60] or "images"
    return SourceConfig(name, b"", source_type, location)
