"""Authentication and authorization. A route that declares no permission is denied to everyone."""

import hmac
import ipaddress
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fastapi import HTTPException, Request
from fastapi.routing import RouteContext
from starlette.routing import Match
from starlette.types import Scope

from serupa.app.responses import ResponseSerializer
from serupa.app.settings import LOOPBACK_HOSTS, Settings
from serupa.errors import SerupaError
from serupa.indexer.metadata.fields import normalize_field_name

_HOST_HEADER_PATTERN = re.compile(r"\[(?P<ip>[\da-f:.]+)\](:\d+)?|(?P<name>[\w.-]+)(:\d+)?")
_SIGNATURE_PERIOD_SECONDS = 3600
_PROXY_HEADERS = (
    "cf-connecting-ip",
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
)
_REMOTE_ACCESS_HINT = (
    "set SERUPA_API_KEY to require a key, or SERUPA_PUBLIC=true to allow anonymous reads."
)


class Permission(Enum):
    UNRESTRICTED = auto()
    READ = auto()
    """Granted to anonymous clients too, if the service is public."""
    READ_PRIVATE = auto()
    """Granted only to clients that may read every field."""
    WRITE = auto()
    """Granted only with the API key."""
    DENIED = auto()


def require_permission[Endpoint: Callable[..., Any]](
    permission: Permission,
) -> Callable[[Endpoint], Endpoint]:
    """Return a decorator that declares a route's permission, which `AuthMiddleware` enforces."""

    def set_permission(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["required_permission"] = permission
        return endpoint

    return set_permission


def get_route_permission(route: RouteContext) -> Permission:
    return getattr(route.endpoint, "required_permission", Permission.DENIED)


def find_request_permission(scope: Scope, routes: Sequence[RouteContext]) -> Permission:
    """Return the permission of the first route that matches `scope`."""
    for route in routes:
        if route.matches(scope)[0] is Match.FULL:
            return get_route_permission(route)
    return Permission.READ  # A 404 or 405 discloses which routes exist.


def check_bind_address(settings: Settings, host: str) -> None:
    """Raise SerupaError if binding to `host` would expose a service that has no access control."""
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not (is_loopback or settings.loopback_port or settings.has_key or settings.public):
        raise SerupaError(
            f"Binding to {host or 'all interfaces'} would expose the collection to other "
            f"machines; {_REMOTE_ACCESS_HINT}"
        )


class Principal(NamedTuple):
    """The client of a request, with the serializer that applies its field visibility."""

    serializer: ResponseSerializer
    address: str

    @property
    def is_anonymous(self) -> bool:
        return not self.serializer.has_full_access

    @property
    def queue_key(self) -> tuple[bool, str]:
        """Requests with equal keys share one queue in the round-robin scheduler."""
        return self.is_anonymous, self.address


class AccessPolicy:
    """Authorizes requests by bearer key, by signed URL, or as anonymous."""

    def __init__(self, settings: Settings) -> None:
        self._api_key, self._read_key = (
            key.get_secret_value().encode() if key else b""
            for key in (settings.api_key, settings.read_key)
        )
        self._signing_key = self._api_key or self._read_key
        self._has_key = bool(self._signing_key)
        self._is_public = settings.public
        default_hosts = ("*",) if self._has_key else LOOPBACK_HOSTS
        self._allowed_hosts = settings.allowed_hosts or default_hosts
        public_fields = frozenset(map(normalize_field_name, settings.public_fields))
        self._anonymous_serializer = ResponseSerializer(public_fields, settings.root_path)
        self._full_serializer = ResponseSerializer(None, settings.root_path, self.sign_path)

    def authorize(self, request: Request, permission: Permission) -> Principal:
        """Return the request's principal, or raise HTTPException if it lacks `permission`."""
        self._check_host_header(request.headers.get("host", "").lower())
        address = request.client.host if request.client else ""
        return Principal(self._select_serializer(request, permission), address)

    def requires_key(self, permission: Permission) -> bool:
        match permission:
            case Permission.UNRESTRICTED:
                return False
            case Permission.READ:
                return self._has_key and not self._is_public
            case Permission.READ_PRIVATE:
                return self._has_key or self._is_public
            case Permission.WRITE | Permission.DENIED:
                return True

    def sign_path(self, path: str) -> str:
        """Return the query parameters that authorize a GET of `path` for one to two hours.

        The result is constant within an hour, so that browsers can cache the URL.
        """
        if not self._has_key:
            return ""
        expires = (int(time.time()) // _SIGNATURE_PERIOD_SECONDS + 2) * _SIGNATURE_PERIOD_SECONDS
        return f"&expires={expires}&signature={self._compute_signature(path, expires)}"

    def _select_serializer(self, request: Request, permission: Permission) -> ResponseSerializer:
        if permission is Permission.DENIED:
            raise HTTPException(403, "This route declares no permission, so access is denied.")
        if permission is Permission.UNRESTRICTED:
            return self._anonymous_serializer
        if key := self._authenticate_key(request):
            can_write = key == self._api_key
            if permission is Permission.WRITE and not can_write:
                raise HTTPException(403, "This key is read-only; writes require SERUPA_API_KEY.")
            return replace(self._full_serializer, can_write=can_write)
        if permission is not Permission.WRITE and self._has_valid_signature(request):
            return self._full_serializer
        if self.requires_key(permission):
            raise self._make_missing_key_error(permission)
        if self._is_public:
            return self._anonymous_serializer
        if any(header in request.headers for header in _PROXY_HEADERS):
            raise HTTPException(
                403,
                "This request came through a proxy, but the service accepts only local clients; "
                + _REMOTE_ACCESS_HINT,
            )
        return self._full_serializer

    def _check_host_header(self, header: str) -> None:
        """Raise 400 unless the host name is allowed, which prevents DNS rebinding."""
        match = _HOST_HEADER_PATTERN.fullmatch(header)
        host = (match["ip"] or match["name"]) if match else ""
        if not any(fnmatchcase(host, pattern) for pattern in self._allowed_hosts):
            raise HTTPException(
                400, f"The host name {host!r} is not allowed; add it to SERUPA_ALLOWED_HOSTS."
            )

    def _make_missing_key_error(self, permission: Permission) -> HTTPException:
        """Return 401 if a configured key grants `permission`, and otherwise 403."""
        if permission is Permission.WRITE:
            operation, is_configured = "Changing the collection", bool(self._api_key)
        else:
            operation, is_configured = "This route", self._has_key
        if is_configured:
            return _make_unauthorized_error(
                f"{operation} requires a key; send `Authorization: Bearer KEY`."
            )
        return HTTPException(
            403, f"{operation} requires a key, but none is configured; set SERUPA_API_KEY."
        )

    def _authenticate_key(self, request: Request) -> bytes | None:
        """Return the key that matches the bearer token, or None without a token or a key."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not self._has_key or scheme.lower() != "bearer":
            return None
        for key in (self._api_key, self._read_key):
            if key and hmac.compare_digest(token.strip().encode("latin-1"), key):
                return key
        raise _make_unauthorized_error(
            "The key is invalid; send the service's SERUPA_API_KEY or SERUPA_READ_KEY."
        )

    def _compute_signature(self, path: str, expires: int) -> str:
        return hmac.digest(self._signing_key, f"{path} {expires}".encode(), "sha256").hex()[:32]

    def _has_valid_signature(self, request: Request) -> bool:
        if not self._has_key or request.method != "GET":
            return False
        expires = request.query_params.get("expires", "")
        if not re.fullmatch(r"[0-9]{1,12}", expires) or int(expires) <= time.time():
            return False
        expected = self._compute_signature(request.scope["path"], int(expires))
        signature = request.query_params.get("signature", "")
        return hmac.compare_digest(signature.encode(), expected.encode())


def _make_unauthorized_error(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
