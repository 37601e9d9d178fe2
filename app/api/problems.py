"""Converts exceptions to RFC 9457 problem documents."""

import logging
import reprlib
from collections.abc import Iterator, Mapping
from http import HTTPMethod, HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from serupa.errors import (
    CatalogUnavailableError,
    ConflictError,
    ImageTooLargeError,
    InvalidValueError,
    NotAnImageError,
    NotFoundError,
    PrivateFieldError,
    UnreadableImageError,
    UnsupportedFormatError,
)
from serupa.messages import Interface, format_message

PROBLEM_MEDIA_TYPE = "application/problem+json"
RETRY_AFTER_HEADERS = {"Retry-After": "1"}

_STATUS_BY_ERROR_TYPE = {
    NotAnImageError: 415,
    UnsupportedFormatError: 415,
    ImageTooLargeError: 413,
    UnreadableImageError: 422,
    PrivateFieldError: 403,
    NotFoundError: 404,
    ConflictError: 409,
}

log = logging.getLogger("serupa")


class FieldError(BaseModel):
    field: str
    message: str


class Problem(BaseModel):
    type: str
    title: str
    status: int
    detail: str
    errors: list[FieldError]


def build_problem(error: Exception) -> Problem:
    match error:
        case HTTPException():
            return _make_problem(error.status_code, error.detail)
        case RequestValidationError():
            messages = {
                _get_field_name(item["loc"]): _describe_error(item) for item in error.errors()
            }
            return _make_validation_problem(messages)
        case InvalidValueError():
            return _make_validation_problem(
                {error.field: format_message(error.reason, Interface.HTTP)}
            )
        case ClientDisconnect():
            return _make_problem(400, "The connection closed before the body was complete.")
        case CatalogUnavailableError():
            log.error("%s", error)  # The full message contains server paths, so it is only logged.
            return _make_problem(503, error.public_message)
    if status := _STATUS_BY_ERROR_TYPE.get(type(error)):  # type: ignore[arg-type]
        return _make_problem(status, format_message(error, Interface.HTTP))
    log.error("Unhandled exception in a request.", exc_info=error)
    return _make_problem(500, "An internal error occurred; see the service's log for the cause.")


def _make_problem(status: int, detail: str, errors: list[FieldError] | None = None) -> Problem:
    title = HTTPStatus(status).phrase
    return Problem(
        type="about:blank", title=title, status=status, detail=detail, errors=errors or []
    )


def _make_validation_problem(messages: Mapping[str, str]) -> Problem:
    errors = [FieldError(field=field, message=message) for field, message in messages.items()]
    detail = " ".join(f"{error.field}: {error.message.rstrip('.')}." for error in errors)
    return _make_problem(422, detail, errors)


def _describe_error(error: Mapping[str, Any]) -> str:
    """Return pydantic's message for one parameter, with the value that the client sent."""
    return f"{error['msg']}; got {reprlib.repr(error['input'])}"


def _get_field_name(location: tuple[str | int, ...]) -> str:
    """Return the field of a Pydantic `location`, which begins with "query", "path" or "body"."""
    return str(location[1] if len(location) > 1 else location[0])


def build_error_response(error: Exception) -> Response:
    problem = build_problem(error)
    headers = dict(getattr(error, "headers", None) or {})
    if problem.status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers |= RETRY_AFTER_HEADERS
    return Response(problem.model_dump_json(), problem.status, headers, PROBLEM_MEDIA_TYPE)


async def handle_exception(request: Request, error: Exception) -> Response:
    response = build_error_response(error)
    if response.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        response.headers["Allow"] = ", ".join(_iter_allowed_methods(request))
    return response


def _iter_allowed_methods(request: Request) -> Iterator[str]:
    """Yield the methods of all routes with the request's path. Starlette lists only the first's."""
    for method in HTTPMethod:
        scope = {**request.scope, "method": method}
        if any(route.matches(scope)[0] == Match.FULL for route in request.app.routes):
            yield method
