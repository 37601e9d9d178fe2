"""The source for the objects under a prefix in S3, or in an S3-compatible object store."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from io import BytesIO
from typing import Any, BinaryIO

from serupa.errors import NotAnImageError, SerupaError
from serupa.indexer.sources.aws_session import get_aws_environment, get_s3_client
from serupa.indexer.sources.paths import (
    format_path,
    has_image_extension,
    is_hidden_name,
    iter_parent_paths,
)
from serupa.indexer.sources.source import (
    FileListing,
    FileVersion,
    Source,
    SourceConfig,
    SourceFileArchivedError,
    SourceUnavailableError,
    write_spooled_file,
)
from serupa.messages import Message, OptionRef
from serupa.models.imaging.formats import detect_image_format

S3_SCHEME = b"s3://"

_CHUNK_BYTES = 256 << 10
_ARCHIVE_STORAGE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
_RESTORE_STATUS = {"OptionalObjectAttributes": ["RestoreStatus"]}


def _describe_error(error: Exception) -> str:
    """Return a short cause. The server's message is omitted, as it may echo a key or a token."""
    from botocore import exceptions

    if isinstance(error, OSError) and error.strerror:  # Such as a full temporary directory.
        return error.strerror
    if isinstance(error, exceptions.ClientError):
        return str(error.response.get("Error", {}).get("Code") or type(error).__name__)
    is_network_error = isinstance(error, exceptions.HTTPClientError | exceptions.ConnectionError)
    is_local_error = isinstance(error, exceptions.BotoCoreError) and not is_network_error
    return str(error).strip().removesuffix(".") if is_local_error else type(error).__name__


def _is_archived(entry: dict[str, Any]) -> bool:
    is_restored = entry.get("RestoreStatus", {}).get("IsRestoreInProgress") is False
    return entry.get("StorageClass") in _ARCHIVE_STORAGE_CLASSES and not is_restored


class S3Source(Source):
    download_concurrency = 16

    def __init__(self, config: SourceConfig, *, retry_enabled: bool = True) -> None:
        super().__init__(config, retry_enabled=retry_enabled)
        self._bucket, _, prefix = format_path(config.location[len(S3_SCHEME) :]).partition("/")
        self._key_prefix = prefix and f"{prefix}/"
        self._listing_error_prefix = f"{format_path(config.location)} can't be listed"
        self._aws_environment = get_aws_environment()
        self._bucket_parameters = {"Bucket": self._bucket}
        if config.requester_pays:
            self._bucket_parameters["RequestPayer"] = "requester"

    @contextmanager
    def _use_client(self, error_prefix: str) -> Iterator[Any]:
        """Yield a client, and convert the block's exceptions to SourceUnavailableError."""
        try:
            yield get_s3_client(self._aws_environment, self.retry_enabled)
        except SerupaError:
            raise
        except Exception as error:  # botocore, urllib3 and the XML parser share no base class.
            raise self._translate_error(error_prefix, _describe_error(error)) from None

    def _translate_error(self, error_prefix: str, cause: str) -> SourceUnavailableError:
        if cause == "InvalidObjectState":
            return SourceFileArchivedError(
                f"The object is archived ({cause}); restore it in S3, and index again."
            )
        remedy = Message("check the bucket's name, and the AWS credentials and endpoint")
        if cause == "AccessDenied" and not self.config.requester_pays:
            option = OptionRef("requester_pays", True)
            remedy = Message(t"{remedy}, or pass {option} if the bucket charges its readers")
        return SourceUnavailableError(t"{error_prefix} ({cause}); {remedy}.")

    def check_available(self) -> None:
        self._has_objects()

    def _has_objects(self) -> bool:
        with self._use_client(self._listing_error_prefix) as client:
            page = client.list_objects_v2(
                **self._bucket_parameters, Prefix=self._key_prefix, MaxKeys=1
            )
            return bool(page.get("Contents"))

    def list_files(self) -> FileListing:
        # Other stores may reject this parameter, so it is sent only if it matters.
        listing = self._list_objects({}) or self._list_objects(_RESTORE_STATUS)
        assert listing
        return listing

    def _list_objects(self, options: dict[str, Any]) -> FileListing | None:
        """Return None at the first archived object, unless `options` ask for its restore status."""
        listing = FileListing(directories={b""})
        with self._use_client(self._listing_error_prefix) as client:
            parameters = self._bucket_parameters | {"Prefix": self._key_prefix} | options
            for page in client.get_paginator("list_objects_v2").paginate(**parameters):
                for entry in page.get("Contents", ()):
                    path = entry["Key"].removeprefix(self._key_prefix).encode()
                    components = path.split(b"/")
                    if components[-1] and not any(map(is_hidden_name, components)):
                        version_token = entry.get("ETag") or entry["LastModified"]
                        listing.files[path] = FileVersion(entry["Size"], version_token)
                        if _is_archived(entry):
                            if not options:
                                return None
                            listing.archived_paths.add(path)
        # The paginator stops at any page without a continuation token, even a proxy's login page.
        if page.get("IsTruncated") is not False:
            raise SourceUnavailableError(
                f"{self._listing_error_prefix} (the listing is truncated); try again."
            )
        listing.directories.update(
            directory for path in listing.files for directory in iter_parent_paths(path)
        )
        return listing

    def open(self, path: bytes, version: FileVersion) -> tuple[BinaryIO, FileVersion]:
        with self._use_client("The download failed") as client:
            parameters = self._bucket_parameters | {"Key": self._key_prefix + path.decode()}
            if version.size > _CHUNK_BYTES and not has_image_extension(path):
                # The first chunk suffices to skip a large file that isn't an image, like a video.
                response = client.get_object(**parameters, Range=f"bytes=0-{_CHUNK_BYTES - 1}")
                with closing(response["Body"]) as body:
                    first_chunk = BytesIO(body.read())
                try:
                    detect_image_format(first_chunk)
                except NotAnImageError:
                    return first_chunk, version
            with closing(client.get_object(**parameters)["Body"]) as body:
                return write_spooled_file(body.iter_chunks(_CHUNK_BYTES)), version

    def has_files(self) -> bool:
        with suppress(SourceUnavailableError):
            return self._has_objects()
        return False
