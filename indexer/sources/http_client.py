"""An HTTP client for untrusted URLs, with redirects, retries and per-host limits."""

import os
import re
import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from string import punctuation
from typing import NamedTuple
from urllib.parse import quote, urljoin

import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, InvalidHeader, ProxyError
from urllib3.util import Url

from serupa.errors import format_error_cause
from serupa.indexer.sources.http_connection import (
    LITERAL_PERCENT,
    MAX_CONNECTIONS_PER_HOST,
    ConnectionManager,
    enforce_timeout,
)
from serupa.indexer.sources.source import (
    DownloadDeferredError,
    SourceFileNotFoundError,
    SourceUnavailableError,
)

_MAX_REDIRECTS = 5
_RETRY_DELAYS_SECONDS = (1.0, 4.0)
"""The delay before each retry, unless the response has a Retry-After header."""
_MAX_BACKOFF_WAIT_SECONDS = 60
"""If a host's backoff lasts longer than this, a request fails instead of waiting."""
_DEFERRAL_TIMEOUT_SECONDS = 3.0
_DEFERRAL_MESSAGE = "The download failed (timed out)."
_CIRCUIT_BREAKER_THRESHOLD = 8
"""After this many consecutive failed URLs, a host gets no retries; if unresponsive, no requests."""
_CIRCUIT_BREAKER_SECONDS = 600
# From 520, these are Cloudflare's, for an origin server that is down or slow.
_RETRYABLE_STATUSES = frozenset({408, 429, 500, 502, 503, 504, *range(520, 526)})
_BARE_PERCENT = re.compile("%(?![0-9a-fA-F]{2})")

type _ResponseHandler[T] = Callable[[BaseHTTPResponse], T]


class HttpRequest(NamedTuple):
    url: str
    headers: Mapping[str, str] = {}
    method: str = "GET"
    is_deferrable: bool = False
    """Whether to raise DownloadDeferredError soon, instead of waiting for a silent server."""


@dataclass
class _HostState:
    connection_slots: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(MAX_CONNECTIONS_PER_HOST)
    )
    backoff_deadline: float = 0
    """The `time.monotonic()` before which no request is sent."""
    consecutive_failure_count: int = 0
    consecutive_deferral_count: int = 0
    silent_url_deadlines: dict[str, float] = field(default_factory=dict)
    """Until then, a client without retries doesn't request the URL again."""

    @property
    def is_failing(self) -> bool:
        return self.consecutive_failure_count >= _CIRCUIT_BREAKER_THRESHOLD

    def set_backoff(self, seconds: float) -> None:
        self.backoff_deadline = max(self.backoff_deadline, time.monotonic() + seconds)

    def suspend_url(self, url: str, seconds: float) -> None:
        now, deadlines = time.monotonic(), self.silent_url_deadlines
        unexpired = {other: deadline for other, deadline in deadlines.items() if deadline > now}
        self.silent_url_deadlines = unexpired | {url: now + seconds}


@dataclass
class _Redirect:
    url: str


@dataclass
class _TransientError(Exception):
    cause: str
    has_response: bool = False
    is_timeout: bool = False
    retry_after_seconds: float | None = None


class HttpClient:
    """A thread-safe client.

    `socket_timeout_seconds` limits connecting, each read, and the headers as a whole.
    `body_timeout_seconds` limits the body as a whole.
    """

    def __init__(
        self,
        allow_private: bool,
        socket_timeout_seconds: float,
        body_timeout_seconds: float,
        retry_enabled: bool,
    ) -> None:
        self._socket_timeout_seconds = socket_timeout_seconds
        self._body_timeout_seconds = body_timeout_seconds
        self._retry_enabled = retry_enabled
        self._connections = ConnectionManager(allow_private)
        self._host_states: dict[str | None, _HostState] = defaultdict(_HostState)
        self._lock = threading.Lock()

    def send[T](self, request: HttpRequest, handle_response: _ResponseHandler[T]) -> T:
        """Follow redirects, and return the result of `handle_response` for a 200 or a 304.

        The response's `url` is the one that was requested last.
        """
        for _ in range(_MAX_REDIRECTS + 1):
            result = self._send_with_retries(request, handle_response)
            if not isinstance(result, _Redirect):
                return result
            request = request._replace(url=result.url)
        raise SourceUnavailableError(f"The URL redirects more than {_MAX_REDIRECTS} times.")

    def _send_with_retries[T](
        self, request: HttpRequest, handle_response: _ResponseHandler[T]
    ) -> T | _Redirect:
        """A timeout isn't retried, since each attempt would take as long again."""
        url = _parse_url(request.url)
        with self._lock:
            state = self._host_states[url.netloc]
        with state.connection_slots:
            delays = _RETRY_DELAYS_SECONDS if self._retry_enabled and not state.is_failing else ()
            for delay_seconds in (*delays, 0):
                self._wait_until_allowed(request, url, state)
                try:
                    result = self._send_request(request, url, handle_response)
                except _TransientError as error:
                    last_error = error
                    if error.is_timeout:
                        break
                    if error.retry_after_seconds is None:
                        time.sleep(delay_seconds)
                    else:
                        state.set_backoff(error.retry_after_seconds)
                else:
                    state.consecutive_failure_count = state.consecutive_deferral_count = 0
                    return result
            self._record_failure(request, state, last_error)
        raise SourceUnavailableError(f"The download failed ({last_error.cause}).")

    def _record_failure(
        self, request: HttpRequest, state: _HostState, error: _TransientError
    ) -> None:
        if error.is_timeout and request.is_deferrable:
            state.consecutive_deferral_count += 1
            raise DownloadDeferredError(_DEFERRAL_MESSAGE)
        if error.is_timeout and not self._retry_enabled:
            state.suspend_url(request.url, self._body_timeout_seconds)
        state.consecutive_failure_count += 1
        if state.is_failing and not error.has_response:
            state.set_backoff(
                _CIRCUIT_BREAKER_SECONDS if self._retry_enabled else self._body_timeout_seconds
            )

    def _wait_until_allowed(self, request: HttpRequest, url: Url, state: _HostState) -> None:
        if request.is_deferrable and state.consecutive_deferral_count >= _CIRCUIT_BREAKER_THRESHOLD:
            raise DownloadDeferredError(_DEFERRAL_MESSAGE)
        deadline = max(state.backoff_deadline, state.silent_url_deadlines.get(request.url, 0))
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds > (_MAX_BACKOFF_WAIT_SECONDS if self._retry_enabled else 0):
            raise SourceUnavailableError(
                f"{url.netloc} is overloaded or unreachable, so requests to it are suspended; "
                "retry later."
            )
        time.sleep(max(0, remaining_seconds))

    def _send_request[T](
        self, request: HttpRequest, url: Url, handle_response: _ResponseHandler[T]
    ) -> T | _Redirect:
        timeout = (
            _DEFERRAL_TIMEOUT_SECONDS if request.is_deferrable else self._socket_timeout_seconds
        )
        try:
            response = self._connections.get_pools(url).request(
                request.method,
                _BARE_PERCENT.sub(LITERAL_PERCENT, request.url),
                headers={"User-Agent": _get_user_agent(), **request.headers},
                timeout=timeout,
                redirect=False,
                preload_content=False,
            )
            try:
                response.url = request.url
                with enforce_timeout(self._body_timeout_seconds, response.shutdown):
                    return _dispatch_response(request.url, response, handle_response)
            finally:
                if response.length_remaining == 0:
                    response.drain_conn()
                else:
                    response.close()
                response.release_conn()
        except (HTTPError, TimeoutError) as error:
            raise _translate_error(error) from None


@cache
def get_http_client(allow_private: bool, retry_enabled: bool) -> HttpClient:
    """Return the process's shared client, so that all requests count towards a host's limits."""
    socket_timeout_seconds, body_timeout_seconds = (20, 120) if retry_enabled else (5, 15)
    return HttpClient(allow_private, socket_timeout_seconds, body_timeout_seconds, retry_enabled)


def _get_user_agent() -> str:
    user_agent = os.environ.get("SERUPA_USER_AGENT", "").strip() or "Serupa"
    if not (user_agent.isascii() and user_agent.isprintable()):
        raise SourceUnavailableError("SERUPA_USER_AGENT must be one line of ASCII text.")
    return user_agent


def _parse_url(url: str) -> Url:
    with suppress(HTTPError):
        parsed_url = urllib3.util.parse_url(url)
        if parsed_url.scheme in ("http", "https") and parsed_url.host:
            return parsed_url
    raise SourceUnavailableError("Only absolute http and https URLs are supported.")


def _translate_error(error: BaseException) -> Exception:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    description = format_error_cause(error)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return SourceUnavailableError(f"The download failed ({description}).")
    is_timeout = any(isinstance(cause, TimeoutError) for cause in causes)
    root_cause = "timed out" if is_timeout else description.rpartition("; ")[2]
    prefix = "through the proxy: " if isinstance(error, ProxyError) else ""
    return _TransientError(prefix + root_cause, is_timeout=is_timeout)


def _dispatch_response[T](
    url: str, response: BaseHTTPResponse, handle_response: _ResponseHandler[T]
) -> T | _Redirect:
    if location := response.get_redirect_location():
        try:
            # Headers are decoded as Latin-1, so this escapes the bytes that the server sent.
            return _Redirect(urljoin(url, quote(location, safe=punctuation, encoding="latin-1")))
        except ValueError:
            raise SourceUnavailableError("The redirect's Location is not a valid URL.") from None
    if response.status in (400, 404) and _BARE_PERCENT.search(url):
        return _Redirect(_BARE_PERCENT.sub("%25", url))  # nginx, for one, requires the escape.
    if response.status in _RETRYABLE_STATUSES:
        retry_after_seconds = None
        with suppress(InvalidHeader, ValueError, OverflowError):
            retry_after_seconds = urllib3.Retry().get_retry_after(response)
        raise _TransientError(
            f"status {response.status}", has_response=True, retry_after_seconds=retry_after_seconds
        )
    if response.status not in (200, 304):
        is_missing = response.status in (404, 410)
        error_class = SourceFileNotFoundError if is_missing else SourceUnavailableError
        raise error_class(f"The download failed (status {response.status}).")
    return handle_response(response)
