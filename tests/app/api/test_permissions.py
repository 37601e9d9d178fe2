"""Tests the permission of every route, for each kind of principal and each access setting."""

import asyncio
import re

import httpx
import pytest
from fastapi import Request
from fastapi.routing import iter_route_contexts

from serupa.app.api.app import create_app
from serupa.app.settings import Settings
from serupa.collection import Collection

UNRESTRICTED_ROUTES = {"GET /", "GET /static/{name}", "GET /healthz", "GET /readyz"}
PRIVATE_ROUTES = {"GET /images/{id}/file", "GET /metrics", "GET /doubts", "GET /export"}
PRIVATE_ROUTES |= {"GET /duplicates", "GET /skipped"}
BY_KEY_PATH = "/images/by-key/{key:path}"
WRITE_ROUTES = {"POST /images", "DELETE /images/{id}", "POST /images/{id}/undelete"}
WRITE_ROUTES |= {"DELETE /images", "PATCH /images/{id}", "DELETE /images/{id}/edits"}
WRITE_ROUTES |= {f"{method} {BY_KEY_PATH}" for method in ("PUT", "PATCH", "DELETE")}
WRITE_ROUTES |= {f"{method} /feedback" for method in ("POST", "GET", "DELETE")}
WRITE_ROUTES |= {"DELETE /feedback/{id}", "GET /feedback/{id}/photograph", "POST /tune"}
READ_ROUTES = {
    *(f"GET /{name}" for name in ("collection", "images", "docs", "openapi.json")),
    *(f"GET /images/{{id}}{suffix}" for suffix in ("", "/similar", "/thumbnail", "/preview")),
    "GET /search",
    "POST /identify",
    "POST /preview",
    "GET /fields/{field:path}",
    f"GET {BY_KEY_PATH}",
    *(f"POST /{name}" for name in ("search", "search/batch", "search/vector", "embed", "classify")),
}
ALL_ROUTES = UNRESTRICTED_ROUTES | PRIVATE_ROUTES | WRITE_ROUTES | READ_ROUTES
# Each setting, with the routes that it allows without a key.
ACCESS_CASES = [
    ({}, UNRESTRICTED_ROUTES | READ_ROUTES | PRIVATE_ROUTES),
    ({"api_key": "k"}, UNRESTRICTED_ROUTES),
    ({"read_key": "r"}, UNRESTRICTED_ROUTES),
    ({"api_key": "k", "read_key": "r"}, UNRESTRICTED_ROUTES),
    ({"public": True}, UNRESTRICTED_ROUTES | READ_ROUTES),
    ({"api_key": "k", "public": True}, UNRESTRICTED_ROUTES | READ_ROUTES),
]


@pytest.fixture
def make_app(collection_copy):
    with Collection(collection_copy) as collection:
        yield lambda settings: create_app(Settings(**settings, public_fields="1,key"), collection)


def list_routes(app):
    routes = iter_route_contexts(app.routes)
    return {f"{method} {route.path}" for route in routes for method in route.methods}


def send_request(app, route, key=None):
    """Return the response, and assert that a 401 or 403 was sent without reading the body."""
    method, path = re.sub(r"\{[\w:]+\}", "1", route).split()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    was_body_read = False

    async def iter_body():
        nonlocal was_body_read
        was_body_read = True
        yield b"{}"

    async def get_response():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            url = f"http://localhost{path}"
            return await client.request(method, url, headers=headers, content=iter_body())

    response = asyncio.run(get_response())
    assert response.status_code < 500
    assert not (was_body_read and response.status_code in (401, 403))
    return response


def list_allowed_routes(app, key=None):
    statuses = {route: send_request(app, route, key).status_code for route in list_routes(app)}
    return {route for route, status in statuses.items() if status not in (401, 403)}


@pytest.mark.parametrize(("settings", "keyless_routes"), ACCESS_CASES)
def test_allowed_routes_for_each_key(make_app, settings, keyless_routes):
    app = make_app(settings)
    assert list_routes(app) == ALL_ROUTES
    assert list_allowed_routes(app) == keyless_routes
    if "api_key" in settings:
        assert list_allowed_routes(app, "k") == ALL_ROUTES
        assert list_allowed_routes(app, "invalid") == UNRESTRICTED_ROUTES
    else:
        assert list_allowed_routes(app, "k") == keyless_routes
    if "read_key" in settings:
        assert list_allowed_routes(app, "r") == ALL_ROUTES - WRITE_ROUTES
        assert {send_request(app, route, "r").status_code for route in WRITE_ROUTES} == {403}


@pytest.mark.parametrize(("settings", "keyless_routes"), ACCESS_CASES)
def test_openapi_security_matches_the_access_policy(make_app, settings, keyless_routes):
    response = send_request(make_app(settings), "GET /openapi.json", settings.get("read_key", "k"))
    security = {
        f"{method.upper()} {path}": operation["security"]
        for path, operations in response.json()["paths"].items()
        for method, operation in operations.items()
    }
    key_routes = {
        route for route, requirements in security.items() if requirements and {} not in requirements
    }
    assert key_routes == security.keys() - {route.replace(":path", "") for route in keyless_routes}


@pytest.mark.parametrize("settings", [settings for settings, _ in ACCESS_CASES])
def test_route_without_a_permission_is_denied(make_app, settings):
    app = make_app(settings)

    @app.patch("/undeclared/{id}")
    async def get_body_length(request: Request):
        return len(await request.body())

    for key in (None, "k"):
        assert send_request(app, "PATCH /undeclared/1", key).status_code == 403
