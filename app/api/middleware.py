"""ASGI middleware for logging, request normalization and authorization."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import perf_counter

from fastapi import Request
from fastapi.responses import RedirectResponse
from fastapi.routing import iter_route_contexts
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serupa.app.api.auth import AccessPolicy, find_request_permission
from serupa.app.api.monitoring import ServiceMetrics
from serupa.app.api.parameters import MAX_QUERY_PARAMETERS
from serupa.app.api.problems import build_error_response
from serupa.app.api.routes.pages import build_docs_login_response
from serupa.errors import InvalidValueError

_STATUS_CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a client that disconnected before the response."""

log = logging.getLogger("serupa")


class _HttpMiddleware(ABC):
    """Calls `handle_request` for HTTP scopes, and forwards all other scopes unchanged."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self.handle_request if scope["type"] == "http" else self.app
        await handler(scope, receive, send)

    @abstractmethod
    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class RequestLogMiddleware(_HttpMiddleware):
    """Records each request's status and duration in the access log and the metrics."""

    def __init__(self, app: ASGIApp, metrics: ServiceMetrics) -> None:
        super().__init__(app)
        self._metrics = metrics

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = perf_counter(), _STATUS_CLIENT_CLOSED_REQUEST
        # Inner middleware rewrites HEAD to GET, but Uvicorn needs the original method.
        inner_scope = dict(scope)

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        try:
            await self.app(inner_scope, receive, send_and_record_status)
        finally:
            duration_seconds = perf_counter() - start_time
            route_name = getattr(inner_scope.get("route"), "name", "other")
            self._metrics.record_request(route_name, status, duration_seconds)
            # The query string is omitted, because it may contain a signature.
            client, method, path = (scope["client"] or "-")[0], scope["method"], scope["path"]
            log.info("%s %s %s %d %.1f ms", client, method, path, status, 1000 * duration_seconds)


class NormalizeRequestMiddleware(_HttpMiddleware):
    """Strips `root_path` from the path, and routes HEAD as GET."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        super().__init__(app)
        self._root_path = root_path

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == self._root_path and scope["method"] == "GET":
            # The page's relative URLs resolve correctly only with the trailing slash.
            await RedirectResponse(f"{path}/")(scope, receive, send)
            return
        if path.startswith(f"{self._root_path}/"):
            scope["path"] = path.removeprefix(self._root_path)
        if scope["method"] == "HEAD":
            scope["method"] = "GET"
        await self.app(scope, receive, send)


class AuthMiddleware(_HttpMiddleware):
    """Authorizes a request before its body is read, and converts exceptions to responses.

    It runs inside CORSMiddleware, so that error responses have CORS headers too.
    """

    def __init__(self, app: ASGIApp, policy: AccessPolicy, routes: Sequence[BaseRoute]) -> None:
        super().__init__(app)
        self._policy, self._routes = policy, list(iter_route_contexts(routes))

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_response_started = Request(scope), False

        async def send_and_record_start(message: Message) -> None:
            nonlocal has_response_started
            has_response_started = True
            await send(message)

        try:
            permission = find_request_permission(scope, self._routes)
            request.state.principal = self._policy.authorize(request, permission)
            if scope["query_string"].count(b"&") >= MAX_QUERY_PARAMETERS:
                raise InvalidValueError(
                    "query", f"Expected at most {MAX_QUERY_PARAMETERS} query parameters."
                )
            await self.app(scope, receive, send_and_record_start)
        except Exception as error:
            if has_response_started:
                raise  # Uvicorn closes the connection, which truncates the response.
            response = build_docs_login_response(request, error) or build_error_response(error)
            await response(scope, receive, send)
