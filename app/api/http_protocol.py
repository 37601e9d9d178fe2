"""Uvicorn's HTTP protocol, with the limits on connections, headers and idle time that it lacks."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from http import HTTPStatus
from typing import Any

import httptools
from fastapi import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from serupa.app.api.problems import PROBLEM_MEDIA_TYPE, build_problem
from serupa.app.api.timeouts import ClientTimeouts

_MAX_CONNECTIONS = 2048
_MAX_HEAD_BYTES = 64 << 10
_MAX_HEADER_COUNT = 128
_MAX_PIPELINED_REQUESTS = 16
_PARSER_CHUNK_BYTES = 16 << 10
_MAX_KERNEL_UNSENT_BYTES = 64 << 10


class WaitState(Enum):
    """What the server awaits from a client. At the connection limit, this is the eviction order."""

    REQUEST_HEAD = auto()
    BODY_DRAIN = auto()
    RESPONSE_READ = auto()


def configure_connection_limit() -> int:
    """Raise the soft RLIMIT_NOFILE if necessary, and return how many connections it supports.

    Each connection may need a second file descriptor, for the file that it downloads.
    """
    if sys.platform == "win32":
        return _MAX_CONNECTIONS
    import resource

    required_limit = 4 * _MAX_CONNECTIONS
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if not 0 <= soft_limit < required_limit:
        return _MAX_CONNECTIONS
    is_unlimited = hard_limit == resource.RLIM_INFINITY
    new_limit = required_limit if is_unlimited else min(required_limit, hard_limit)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
        soft_limit = new_limit
    return min(_MAX_CONNECTIONS, soft_limit // 3)


@dataclass
class ConnectionManager:
    """Tracks a server's connections, and evicts the longest stalled ones at either limit."""

    max_connections: int
    max_unsent_bytes: int
    timeouts: ClientTimeouts
    open_connections: dict[LimitedHttpProtocol, None] = field(default_factory=dict)
    """An ordered set, oldest first."""
    unsent_bytes: dict[LimitedHttpProtocol, int] = field(default_factory=dict)
    """The size of each non-empty write buffer, least recently updated first."""

    def create_protocol(self, **kwargs: Any) -> LimitedHttpProtocol:
        return LimitedHttpProtocol(self, **kwargs)

    def get_timeout(self, state: WaitState) -> float:
        return {
            WaitState.REQUEST_HEAD: self.timeouts.request_head,
            WaitState.BODY_DRAIN: self.timeouts.body_drain,
            WaitState.RESPONSE_READ: self.timeouts.response_stall,
        }[state]

    def register(self, connection: LimitedHttpProtocol) -> None:
        if len(self.open_connections) >= self.max_connections:
            min(self.open_connections, key=LimitedHttpProtocol.get_eviction_priority).abort()
        self.open_connections[connection] = None

    def unregister(self, connection: LimitedHttpProtocol) -> None:
        self.open_connections.pop(connection, None)
        self.unsent_bytes.pop(connection, None)

    def update_unsent_bytes(self, connection: LimitedHttpProtocol, byte_count: int) -> None:
        """Record a write buffer's size, and abort other connections while over the limit."""
        self.unsent_bytes.pop(connection, None)
        if not byte_count:
            return
        excess_bytes = sum(self.unsent_bytes.values()) + byte_count - self.max_unsent_bytes
        while excess_bytes > 0 and self.unsent_bytes:
            stalled_connection = next(iter(self.unsent_bytes))
            excess_bytes -= self.unsent_bytes.pop(stalled_connection)
            stalled_connection.abort()
        self.unsent_bytes[connection] = byte_count


@dataclass
class _TransportProxy:
    """Intercepts the transport calls that Uvicorn makes to send a response."""

    write: Callable[[bytes], None]
    close: Callable[[], None]
    is_closing: Callable[[], bool]


class LimitedHttpProtocol(HttpToolsProtocol):
    def __init__(self, manager: ConnectionManager, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._manager = manager
        self._inner_app, self.app = self.app, self._run_app
        self._pending_requests: list[RequestResponseCycle] = []
        self._request_task: asyncio.Task[Any] | None = None
        self._non_body_bytes = 0
        """Received since the last complete head or body chunk."""
        self._is_receiving_body = False
        self._should_close_after_body = False
        self._is_rejected = False
        self._wait_state: WaitState | None = None
        self._wait_start_time = 0.0
        self._timeout_timer: asyncio.TimerHandle | None = None

    # Connection lifecycle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            # Otherwise the kernel buffers megabytes, and a slow reader appears to have stalled.
            with suppress(OSError):
                transport.get_extra_info("socket").setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_KERNEL_UNSENT_BYTES
                )
        self._manager.register(self)
        self._update_wait_state()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._release_resources()
        # Break the reference cycles, so that buffers are freed without a garbage collection.
        self.app = self.cycle = None  # type: ignore[assignment]

    def abort(self) -> None:
        self._release_resources()
        self.transport.abort()

    def get_eviction_priority(self) -> tuple[int, float]:
        """Return a sort key: `WaitState` order, then uploading, then being processed."""
        if self._wait_state:
            return self._wait_state.value, self._wait_start_time
        return len(WaitState) + (1 if self._is_receiving_body else 2), self._wait_start_time

    @property
    def _is_open(self) -> bool:
        return self in self._manager.open_connections

    def _release_resources(self) -> None:
        self._manager.unregister(self)
        if self._timeout_timer:
            self._timeout_timer.cancel()
        for request in self._pending_requests:
            request.disconnected = True
        if self._request_task:
            self._request_task.cancel()
        self._pending_requests, self._request_task, self._timeout_timer = [], None, None

    async def _run_app(self, *args: Any) -> None:
        """Run the ASGI application in a task that a disconnect cancels."""
        if not self._is_open:
            return
        self._request_task = asyncio.current_task()
        try:
            await self._inner_app(*args)
        except asyncio.CancelledError:
            if self._is_open:
                raise

    # Requests

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse `data` in chunks, so that the head limit is checked at short intervals."""
        for start in range(0, len(data), _PARSER_CHUNK_BYTES):
            if self._is_rejected or self.transport.is_closing():
                return
            chunk = bytes(data[start : start + _PARSER_CHUNK_BYTES])
            self._non_body_bytes += len(chunk)
            try:
                super().data_received(chunk)
            except httptools.HttpParserUpgrade as upgrade:
                self._ignore_upgrade(chunk[upgrade.args[0] :])
            self._enforce_head_limits(self._non_body_bytes - _PARSER_CHUNK_BYTES)

    def _unsupported_upgrade_warning(self) -> None:
        """Re-raise the HttpParserUpgrade that Uvicorn is handling, for `data_received`."""
        raise

    def _ignore_upgrade(self, unparsed_data: bytes) -> None:
        """Parse the request again without its Upgrade header, at which httptools drops the body.

        Java's HTTP client and `curl --http2` send that header.
        """
        request_line = b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)
        headers = (b"%b: %b" % header for header in self.headers if header[0] != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)
        try:
            super().data_received(b"\r\n".join((request_line, *headers, b"", unparsed_data)))
        except httptools.HttpParserUpgrade:  # CONNECT is an upgrade even without the header.
            self.abort()

    def _enforce_head_limits(self, head_bytes: int) -> None:
        """Reject an oversized request head, or oversized trailers of a chunked body."""
        header_count = len(self.headers or ())
        is_within_limits = head_bytes <= _MAX_HEAD_BYTES and header_count <= _MAX_HEADER_COUNT
        if self._is_rejected or is_within_limits:
            return
        self._is_rejected, self.url, self.headers = True, b"", []
        if self._pending_requests:
            self.abort()
        else:
            self.transport.write(_build_head_too_large_response())
            # Half-close: closing with unread data sends a TCP reset, which can lose the response.
            self.transport.write_eof()

    def on_headers_complete(self) -> None:
        header_bytes = sum(len(name) + len(value) for name, value in self.headers)
        self._enforce_head_limits(len(self.url) + header_bytes)
        if len(self._pending_requests) >= _MAX_PIPELINED_REQUESTS:
            self._is_rejected = True
            self.abort()
        if self._is_rejected or self.parser.should_upgrade():
            return
        super().on_headers_complete()
        proxy: Any = _TransportProxy(
            self._write_response, self._close_after_body, self.transport.is_closing
        )
        self.cycle.transport = proxy
        self._pending_requests.append(self.cycle)
        self._non_body_bytes, self._is_receiving_body = 0, True
        self._update_wait_state()

    def on_body(self, body: bytes) -> None:
        if not self._is_rejected:
            self._non_body_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_rejected or self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._is_receiving_body = False
        if self._should_close_after_body:
            self.transport.close()
        elif not self.pipeline:
            self.flow.resume_reading()  # A disconnect is detected only by reading.
        self._update_wait_state()

    # Responses

    def _write_response(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)
            self._record_unsent_bytes()

    def _record_unsent_bytes(self) -> None:
        self._manager.update_unsent_bytes(self, self.transport.get_write_buffer_size())
        self._update_wait_state(reset_timeout=self._wait_state is WaitState.RESPONSE_READ)

    def _close_after_body(self) -> None:
        """Close once the body has arrived, since many clients read no response before that."""
        self._should_close_after_body = self._is_receiving_body and len(self._pending_requests) == 1
        if not self._should_close_after_body:
            self.transport.close()

    def on_response_complete(self) -> None:
        del self._pending_requests[:1]
        self._request_task = None
        super().on_response_complete()
        self._update_wait_state()

    # Timeouts

    def _update_wait_state(self, *, reset_timeout: bool = False) -> None:
        state = None
        if self in self._manager.unsent_bytes:
            state = WaitState.RESPONSE_READ
        elif not self._pending_requests:
            state = WaitState.BODY_DRAIN if self._is_receiving_body else WaitState.REQUEST_HEAD
        if state is not self._wait_state or reset_timeout:
            self._wait_state, self._wait_start_time = state, self.loop.time()
        if state and self._timeout_timer is None and self._is_open:
            poll_interval = self._manager.timeouts.poll_interval
            self._timeout_timer = self.loop.call_later(poll_interval, self._check_timeout)

    def _check_timeout(self) -> None:
        self._timeout_timer = None
        if self.transport.get_write_buffer_size() < self._manager.unsent_bytes.get(self, 0):
            self._record_unsent_bytes()
        elapsed_seconds = self.loop.time() - self._wait_start_time
        if self._wait_state and elapsed_seconds > self._manager.get_timeout(self._wait_state):
            self.abort()
        self._update_wait_state()


def _build_head_too_large_response() -> bytes:
    status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
    detail = (
        f"The URL and headers exceed the limit of {_MAX_HEAD_BYTES >> 10} kB "
        f"or {_MAX_HEADER_COUNT} headers."
    )
    body = build_problem(HTTPException(status, detail)).model_dump_json().encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n"
        f"content-type: {PROBLEM_MEDIA_TYPE}\r\n"
        f"content-length: {len(body)}\r\n"
        "connection: close\r\n\r\n"
    )
    return head.encode() + body
