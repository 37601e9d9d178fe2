"""The source for the files that a URL manifest lists. Each file's path is its URL."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, BinaryIO

from serupa.concurrency import map_in_threads
from serupa.errors import NotAnImageError
from serupa.indexer.sources.source import (
    DownloadDeferredError,
    FileIdentity,
    FileListing,
    FileVersion,
    Source,
    SourceConfig,
    SourceUnavailableError,
    write_spooled_file,
)
from serupa.messages import Message, OptionRef
from serupa.models.imaging.formats import detect_image_format

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

_CHUNK_BYTES = 64 << 10
_HTTP_SCHEME = re.compile("https?://", re.IGNORECASE)
_USERINFO = re.compile(r"(?<=://)[^/?#]*@")
_SIGNATURE_PARAMETER = re.compile(
    r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|sig|expires|se|st|policy|jwt)=[^&]*",
    re.IGNORECASE,
)
"""The parameters of a presigned URL, which differ in each redirect to one object."""
# WebP and AVIF are not listed, because a CDN would then transcode the original file.
_ACCEPT_IMAGE = {"Accept": "image/*, */*;q=0.5"}
_ACCEPT_DOCUMENT = {"Accept": "application/ld+json, application/json, */*;q=0.5"}
_CONDITIONAL_HEADERS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
"""The request header for each cache validator, in order of preference."""

log = logging.getLogger("serupa")


def is_http_url(text: str) -> bool:
    return _HTTP_SCHEME.match(text) is not None


def remove_credentials(url: str) -> str:
    return _USERINFO.sub("", url, count=1) if "@" in url else url


def _get_version_token(url: str, response: BaseHTTPResponse) -> str:
    """Return the conditional request header that revalidates `response`, or "" if there is none.

    A validator holds for one resource only, so a second line identifies a redirect's target.
    """
    for response_header, request_header in _CONDITIONAL_HEADERS.items():
        value = response.headers.get(response_header, "")
        # A file that was modified in the second of the response may be modified in it again.
        if value and value.isprintable() and value != response.headers.get("Date"):
            return f"{request_header}: {value}{_format_redirect_line(url, response)}"
    return ""


def _format_redirect_line(url: str, response: BaseHTTPResponse) -> str:
    if response.url == url:
        return ""
    target = _SIGNATURE_PARAMETER.sub("", str(response.url))
    return "\n" + blake2b(target.encode(), digest_size=8).hexdigest()


def _compare_version(url: str, version: FileVersion, response: BaseHTTPResponse) -> bool | None:
    """Return whether `response` shows that `url` still has `version`, or None if it can't tell."""
    if response.status == 200:  # For a HEAD request, or from a server that ignores conditions.
        has_same_size = response.headers.get("Content-Length") in (None, str(version.size))
        return has_same_size and _get_version_token(url, response) == version.version_token
    condition = version.version_token.partition("\n")[0]
    if condition + _format_redirect_line(url, response) != version.version_token:
        return False
    if condition.startswith("If-None-Match"):
        return True
    # A 304 to If-Modified-Since also comes for an older file: see RFC 9110, section 13.1.3.
    last_modified = response.headers.get("Last-Modified")
    return condition == f"If-Modified-Since: {last_modified}" if last_modified else None


class UrlSource(Source):
    download_concurrency = 16

    def __init__(self, config: SourceConfig, *, retry_enabled: bool = True) -> None:
        super().__init__(config, retry_enabled=retry_enabled)
        self._cached_errors: dict[str, SourceUnavailableError] = {}
        """By URL. A run may open a file several times, and each failure can take long."""

    def list_files(self) -> FileListing:
        return FileListing()  # Only the manifest can list them.

    @staticmethod
    def get_canonical_path(path: bytes) -> bytes:
        return path.partition(b"#")[0]

    def get_file_identity(self, path: bytes) -> FileIdentity:
        return FileIdentity(self.get_canonical_path(path), is_symlink=False)

    def is_unchanged(self, path: bytes, version: FileVersion) -> bool:
        url = self.get_canonical_path(path).decode()
        header, _, value = version.version_token.partition("\n")[0].partition(": ")
        if not value:
            return False
        compare_version = partial(_compare_version, url, version)
        with suppress(SourceUnavailableError):
            result = self._get_image(url, compare_version, {header: value})
            if result is None:
                result = self._send(url, compare_version, _ACCEPT_IMAGE, "HEAD")
            return bool(result)
        return False

    def open(self, path: bytes, version: FileVersion) -> tuple[BinaryIO, FileVersion]:
        url = self.get_canonical_path(path).decode()
        return self._get_image(url, partial(self._download_image, url), {})

    def download_document(self, url: str) -> BinaryIO:
        """Download a URL manifest or a member of one, within the same limits as an image."""
        return self._send(url, self._download_body, _ACCEPT_DOCUMENT)

    def list_deferred_paths(self) -> list[bytes]:
        errors = self._cached_errors.items()
        return [url.encode() for url, error in errors if isinstance(error, DownloadDeferredError)]

    def stop_deferring(self) -> None:
        super().stop_deferring()
        for path in self.list_deferred_paths():
            del self._cached_errors[path.decode()]

    def probe_deferred_files(self) -> bool:
        def download_file(path: bytes) -> SourceUnavailableError | None:
            try:
                self._send(path.decode(), self._download_body, _ACCEPT_IMAGE).close()
            except SourceUnavailableError as error:
                return error
            return None

        paths = self.list_deferred_paths()
        self.stop_deferring()
        errors = map_in_threads(download_file, paths, self.download_concurrency)
        for path, error in zip(paths, errors, strict=True):
            if error is None:
                return True
            log.warning("Skipped %s: %s", path.decode(), error)
        return False

    def _get_image[T](
        self, url: str, handle_response: Callable[[BaseHTTPResponse], T], headers: dict[str, str]
    ) -> T:
        if url not in self._cached_errors:
            try:
                return self._send(url, handle_response, _ACCEPT_IMAGE | headers)
            except SourceUnavailableError as error:
                # The copy has no traceback, which would keep the response alive.
                self._cached_errors[url] = type(error)(Message(error))
        raise self._cached_errors[url]

    def _send[T](
        self,
        url: str,
        handle_response: Callable[[BaseHTTPResponse], T],
        headers: dict[str, str],
        method: str = "GET",
    ) -> T:
        # Imported lazily, since most runs need no urllib3.
        from serupa.indexer.sources.http_client import HttpRequest, get_http_client

        client = get_http_client(self.config.allow_private, self.retry_enabled)
        return client.send(
            HttpRequest(url, headers, method, self.defers_slow_files), handle_response
        )

    def _download_image(self, url: str, response: BaseHTTPResponse) -> tuple[BinaryIO, FileVersion]:
        file = self._download_body(response)
        with suppress(NotAnImageError):
            detect_image_format(file)
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            return file, FileVersion(size, _get_version_token(url, response))
        file.close()
        # This is a source error, so that a maintenance page doesn't remove the site's images.
        content_type = response.headers.get("Content-Type", "no Content-Type")[:60]
        raise SourceUnavailableError(
            f"The response ({content_type}) is not in a supported image format."
        )

    def _download_body(self, response: BaseHTTPResponse) -> BinaryIO:
        return write_spooled_file(self._iter_body_chunks(response))

    def _iter_body_chunks(self, response: BaseHTTPResponse) -> Iterator[bytes]:
        max_bytes, received_bytes = self.config.max_download_mb * 2**20, 0
        if (response.length_remaining or 0) <= max_bytes:
            for chunk in response.stream(_CHUNK_BYTES):
                received_bytes += len(chunk)
                if received_bytes > max_bytes:
                    break
                yield chunk
            else:
                return
        raise SourceUnavailableError(
            t"The download exceeds {self.config.max_download_mb:g} MB; raise "
            t"{OptionRef('max_download_mb')} to allow it."
        )
