"""The parts of the OpenAPI document that FastAPI can't infer, such as streamed bodies."""

from typing import Any

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from serupa.app.api.auth import AccessPolicy, Permission, get_route_permission
from serupa.app.api.problems import PROBLEM_MEDIA_TYPE, Problem

JsonObject = dict[str, Any]
OpenApiResponses = dict[int | str, JsonObject]

BINARY_SCHEMA = {"type": "string", "format": "binary"}

_PROBLEM_CONTENT = {
    "content": {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
}
PROBLEM_RESPONSES: OpenApiResponses = {
    "4XX": {
        "description": "The request was rejected; `detail` has the reason.",
        **_PROBLEM_CONTENT,
    },
    "5XX": {
        "description": "503: busy, or the database is down; see Retry-After.",
        **_PROBLEM_CONTENT,
    },
}


def build_request_body(schemas: JsonObject) -> JsonObject:
    """Return the `openapi_extra` of a route, given the body's schema for each media type."""
    content = {media_type: {"schema": schema} for media_type, schema in schemas.items()}
    return {"requestBody": {"required": True, "content": content}}


def build_form_content(file: JsonObject = BINARY_SCHEMA, **fields: JsonObject) -> JsonObject:
    schema = {"type": "object", "required": ["file"], "properties": {"file": file, **fields}}
    return {"multipart/form-data": schema}


IMAGE_BODY = build_request_body(build_form_content() | {"application/octet-stream": BINARY_SCHEMA})


def build_image_responses(media_type: str) -> OpenApiResponses:
    return {
        200: {"description": "The image.", "content": {media_type: {"schema": BINARY_SCHEMA}}},
        304: {"description": "Unchanged since the ETag in If-None-Match."},
    }


def _build_security_requirements(permission: Permission, policy: AccessPolicy) -> list[JsonObject]:
    if permission is Permission.UNRESTRICTED:
        return []
    key_requirement: JsonObject = {"key": []}
    return [key_requirement] if policy.requires_key(permission) else [{}, key_requirement]


def build_openapi_document(app: FastAPI, policy: AccessPolicy) -> JsonObject:
    """Return FastAPI's document, plus the Problem schema and each operation's security."""
    document = app.openapi()
    problem_schema = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
    components = document["components"]
    components["schemas"] |= problem_schema.pop("$defs") | {"Problem": problem_schema}
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    permissions = {
        (route.path_format, method.lower()): get_route_permission(route)
        for route in iter_route_contexts(app.routes)
        for method in route.methods or ()
    }
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["security"] = _build_security_requirements(permissions[path, method], policy)
            for parameter in operation.get("parameters", ()):
                # A query parameter can be omitted but can't be null, so drop that alternative.
                schema = parameter["schema"]
                schema |= schema.pop("anyOf", [{}])[0]
    return document
