"""Reads request bodies into memory, and enforces the limits on their size and transfer rate."""

import asyncio
from collections.abc import AsyncGenerator
from io import BytesIO
from typing import NamedTuple, Self

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from serupa.app.api.auth import Principal
from serupa.app.api.parameters import ImageSearchQuery
from serupa.app.api.scheduler import CapacityLimiter, make_busy_error
from serupa.app.api.timeouts import ClientTimeouts
from serupa.errors import InvalidValueError, NotAnImageError
from serupa.models.imaging.formats import BASE64_IMAGE_MESSAGE, is_base64_image

MEGABYTE = 1 << 20

_MIN_BYTES_PER_SECOND = 4 << 10
"""A slower body gets 408."""
_PREFERRED_BYTES_PER_SECOND = 64 << 10
"""A slower body can be evicted when the byte budget is exhausted."""
_MAX_FIELD_BYTES = 64 << 10
_MAX_FIELD_COUNT = 8
_MULTIPART_OVERHEAD_BYTES = 2 * _MAX_FIELD_BYTES
"""The allowance for a form's boundaries, part headers and text fields."""


def compute_min_queue_bytes(max_upload_bytes: int) -> int:
    """Return the smallest byte budget that admits an upload of `max_upload_bytes`."""
    return max_upload_bytes + _MULTIPART_OVERHEAD_BYTES


class _RateDeadline:
    """A deadline that received bytes extend, to at most `grace_seconds` from the current time."""

    def __init__(self, bytes_per_second: int, grace_seconds: float) -> None:
        self._bytes_per_second, self._grace_seconds = bytes_per_second, grace_seconds
        self._loop = asyncio.get_running_loop()
        self.expiry_time = self._loop.time() + grace_seconds

    @property
    def has_expired(self) -> bool:
        return self._loop.time() > self.expiry_time

    def record_bytes(self, byte_count: int) -> None:
        self.expiry_time = min(
            self.expiry_time + byte_count / self._bytes_per_second,
            self._loop.time() + self._grace_seconds,
        )


class BodyReceiver:
    """Receives one body, whose bytes count against `byte_budget` until `release` is called.

    `active_receivers` is shared by all requests, and holds the receivers of incomplete bodies.
    """

    def __init__(
        self,
        request: Request,
        principal: Principal,
        byte_budget: CapacityLimiter,
        active_receivers: set[BodyReceiver],
        timeouts: ClientTimeouts,
    ) -> None:
        self._request = request
        self._principal = principal
        self._byte_budget = byte_budget
        self._active_receivers = active_receivers
        self._reserved_bytes = 0
        self._read_deadline = _RateDeadline(_MIN_BYTES_PER_SECOND, timeouts.body_grace)
        self._eviction_deadline = _RateDeadline(
            _PREFERRED_BYTES_PER_SECOND, timeouts.eviction_grace
        )
        self._read_timeout: asyncio.Timeout | None = None
        self._is_evicted = False

    def release(self) -> None:
        self._active_receivers.discard(self)
        self._byte_budget.release(self._principal, self._reserved_bytes)
        self._reserved_bytes = 0

    async def iter_chunks(self, max_bytes: int, overhead_bytes: int = 0) -> AsyncGenerator[bytes]:
        """Yield the body's chunks. Raises 413 beyond `max_bytes + overhead_bytes`, 408 or 503."""
        content_length = int(self._request.headers.get("content-length", 0))
        _check_body_size(content_length - overhead_bytes, max_bytes)
        self._ensure_capacity(content_length)
        self._active_receivers.add(self)
        stream = self._request.stream()
        while (chunk := await self._read_chunk(stream)) is not None:
            _check_body_size(self._reserved_bytes + len(chunk) - overhead_bytes, max_bytes)
            self._ensure_capacity(len(chunk))
            self._byte_budget.acquire(self._principal, len(chunk))
            self._reserved_bytes += len(chunk)
            self._read_deadline.record_bytes(len(chunk))
            self._eviction_deadline.record_bytes(len(chunk))
            yield chunk
        self._active_receivers.discard(self)

    async def _read_chunk(self, stream: AsyncGenerator[bytes]) -> bytes | None:
        """Return the next chunk, or None at the end of `stream`."""
        try:
            async with asyncio.timeout_at(self._read_deadline.expiry_time) as self._read_timeout:
                chunk = None if self._is_evicted else await anext(stream, None)
        except TimeoutError:
            if not self._is_evicted:
                raise HTTPException(
                    408,
                    f"The body arrived at less than {_MIN_BYTES_PER_SECOND >> 10} kB per second; "
                    "send it again.",
                    {"Connection": "close"},
                ) from None
        finally:
            self._read_timeout = None
        if self._is_evicted:
            raise make_busy_error()
        return chunk

    def _ensure_capacity(self, byte_count: int) -> None:
        """Evict incomplete bodies until `byte_count` more bytes fit the budget, or raise 503.

        Without eviction, a few large bodies that never complete would block all other uploads.
        """
        while not self._byte_budget.has_capacity(self._principal, byte_count):
            evictable = [
                other for other in self._active_receivers if self._can_evict(other, byte_count)
            ]
            if not evictable:
                raise make_busy_error()
            max(evictable, key=BodyReceiver._get_eviction_priority)._evict()

    def _can_evict(self, other: BodyReceiver, byte_count: int) -> bool:
        if other._principal.is_anonymous != self._principal.is_anonymous:
            return other._principal.is_anonymous
        is_slow = other is not self and other._eviction_deadline.has_expired
        return is_slow or other._reserved_bytes > 2 * (self._reserved_bytes + byte_count)

    def _get_eviction_priority(self) -> tuple[bool, int]:
        return self._principal.is_anonymous, self._reserved_bytes

    def _evict(self) -> None:
        """Release the reserved bytes, and interrupt the pending read so that it raises 503."""
        self._is_evicted = True
        self.release()
        if self._read_timeout and not self._read_timeout.expired():
            self._read_timeout.reschedule(asyncio.get_running_loop().time())


class UploadedFile(NamedTuple):
    filename: str
    data: bytes


class UploadForm(NamedTuple):
    files: list[UploadedFile]
    fields: dict[str, str]


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # SpooledTemporaryFile never rolls over to disk with max_size=0.
    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


class RequestBody:
    """A request's body, whose bytes count against the byte budget until the `with` block ends."""

    def __init__(self, request: Request, receiver: BodyReceiver, max_bytes: int) -> None:
        self._headers, self._receiver, self._max_bytes = request.headers, receiver, max_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._receiver.release()

    async def read_bytes(self) -> bytes:
        buffer = BytesIO()  # A list of very small chunks would use many times their size.
        async for chunk in self._receiver.iter_chunks(self._max_bytes):
            buffer.write(chunk)
        return buffer.getvalue()

    async def read_image(self) -> bytes:
        return (await self.read_query_files(max_files=1))[0].data

    async def read_query_files(self, max_files: int) -> list[UploadedFile]:
        """Return the query images, and reject search parameters that were sent as form fields."""
        form = await self.read_form(max_files)
        if misplaced_names := form.fields.keys() & ImageSearchQuery.model_fields.keys():
            raise InvalidValueError(
                min(misplaced_names), "Send this parameter in the query string, not in the form."
            )
        return form.files

    async def read_form(self, max_files: int = 1) -> UploadForm:
        """Return a form with at least one file. A body that isn't multipart is itself the file."""
        if self._headers.get("content-type", "").lower().startswith("multipart/form-data"):
            form = await self._parse_multipart(max_files)
        else:
            data = await self.read_bytes()
            form = UploadForm([UploadedFile("", data)] if data else [], {})
        if form.files:
            return form
        if any(is_base64_image(text.encode(errors="replace")) for text in form.fields.values()):
            raise NotAnImageError(BASE64_IMAGE_MESSAGE)
        raise InvalidValueError(
            "file", "No image was sent; send it as the multipart file `file`, or as the raw body."
        )

    async def _parse_multipart(self, max_files: int) -> UploadForm:
        parser = _InMemoryParser(
            self._headers,
            self._receiver.iter_chunks(self._max_bytes, _MULTIPART_OVERHEAD_BYTES),
            max_files=max_files,
            max_fields=_MAX_FIELD_COUNT,
            max_part_size=_MAX_FIELD_BYTES,
        )
        try:
            parts = await parser.parse()
        except MultiPartException as error:
            raise InvalidValueError("file", _describe_multipart_error(error)) from None
        if not parser.is_complete:
            raise InvalidValueError("file", "The multipart form is truncated; send it again.")
        files = [
            UploadedFile(part.filename or "", await part.read())
            for part in parts.getlist("file")
            if isinstance(part, UploadFile)
        ]
        await parts.close()
        _check_body_size(sum(len(file.data) for file in files), self._max_bytes)
        fields = {name: value for name, value in parts.items() if isinstance(value, str)}
        return UploadForm(files, fields)


def _describe_multipart_error(error: MultiPartException) -> str:
    if "maximum size" in error.message:
        return (
            f"A text field exceeds {_MAX_FIELD_BYTES >> 10} kB. "
            "If it is a base64-encoded image, decode it, and send the bytes as a file."
        )
    return f"The multipart form is invalid: {error.message}"


def _check_body_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise HTTPException(
            413,
            f"The body exceeds the limit of {max_bytes / MEGABYTE:g} MB; send a smaller one or, "
            "for images, raise SERUPA_MAX_UPLOAD_MB.",
        )
