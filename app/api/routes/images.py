"""The routes that list, read and change records, by id or by the caller's own key."""

import json
from functools import partial
from pathlib import PureWindowsPath
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from serupa.app.api.auth import Permission, require_permission
from serupa.app.api.openapi import build_form_content, build_request_body
from serupa.app.api.parameters import DeleteQuery, ImageIdParameter, PageQuery, RevertQuery
from serupa.app.api.service import ContextDep, RequestContext
from serupa.app.responses import Image
from serupa.errors import InvalidValueError, PrivateFieldError
from serupa.indexer.metadata.fields import (
    MAX_LABEL_LENGTH,
    NumericString,
    validate_metadata_mapping,
)

KeyParameter = Annotated[str, Path(description="Your own id. It may contain slashes.")]

_BY_KEY_PATH = "/images/by-key/{key:path}"
_MAX_PATCH_BYTES = 64 << 10
_SCALAR_SCHEMA = {"type": ["string", "number", "boolean"]}
_VALUE_SCHEMA = {
    "anyOf": [_SCALAR_SCHEMA, {"type": "array", "items": _SCALAR_SCHEMA}, {"type": "null"}]
}
_PATCH_SCHEMA = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "label": {"type": ["string", "number", "boolean", "null"], "maxLength": MAX_LABEL_LENGTH},
        "metadata": {"type": ["object", "null"], "additionalProperties": _VALUE_SCHEMA},
    },
}
_PATCH_BODY = build_request_body(
    {"application/json": _PATCH_SCHEMA, "application/merge-patch+json": _PATCH_SCHEMA}
)
_UPLOAD_BODY = build_request_body(
    build_form_content(
        # Swagger UI prefills its form with the examples.
        label={"type": "string", "maxLength": MAX_LABEL_LENGTH, "examples": [""]},
        metadata={
            "type": "string",
            "description": 'A JSON object, such as {"sku": "007"}.',
            "examples": ["{}"],
        },
    )
)

router = APIRouter(tags=["images"])


class Deleted(BaseModel):
    deleted: int


class Page(BaseModel):
    images: list[Image]
    next_url: str | None


# By key. These routes must match first, since a key may be "similar", "file" or "edits".


@router.get(_BY_KEY_PATH)
@require_permission(Permission.READ)
def get_by_key(key: KeyParameter, context: ContextDep) -> Image:
    """Return one record."""
    if not context.serializer.can_read_attribute("key"):
        raise PrivateFieldError("Anonymous readers need `key` in SERUPA_PUBLIC_FIELDS for this.")
    return context.serializer.serialize_image(context.collection.get(key=key))


@router.put(
    _BY_KEY_PATH,
    openapi_extra=_UPLOAD_BODY,
    responses={201: {"model": Image, "description": "The key was new."}},
)
@require_permission(Permission.WRITE)
async def put_by_key(response: Response, key: KeyParameter, context: ContextDep) -> Image:
    """Store an image, replacing any upload with this key. Its id and its edits are kept."""
    return await _store_upload(response, context, key)


@router.patch(_BY_KEY_PATH, openapi_extra=_PATCH_BODY)
@require_permission(Permission.WRITE)
async def edit_by_key(key: KeyParameter, context: ContextDep) -> Image:
    """Change the label or fields; null removes one."""
    return await _apply_patch(context, None, key)


@router.delete(_BY_KEY_PATH, status_code=204)
@require_permission(Permission.WRITE)
async def delete_by_key(key: KeyParameter, context: ContextDep) -> None:
    """Delete an image from the collection."""
    await context.run_write(partial(context.collection.remove, key=key))


# By filter and by id


@router.get("/images")
@require_permission(Permission.READ)
async def list_images(query: Annotated[PageQuery, Query()], context: ContextDep) -> Page:
    """Return a page of records, in the order of their ids."""
    keywords = query.to_keywords()
    list_page = partial(context.collection.list_page, **keywords | {"limit": query.limit + 1})
    # A search by name may scan every path, so it is scheduled like a query.
    records = await (context.run(list_page) if query.name else run_in_threadpool(list_page))
    serializer, next_url = context.serializer, None
    if len(records) > query.limit:
        next_query = urlencode(keywords | {"after": records[-2].id}, doseq=True)
        next_url = f"{serializer.root_path}/images?{next_query}"
    images = [serializer.serialize_image(record) for record in records[: query.limit]]
    return Page(images=images, next_url=next_url)


@router.delete("/images")
@require_permission(Permission.WRITE)
async def delete_matching(query: Annotated[DeleteQuery, Query()], context: ContextDep) -> Deleted:
    """Delete every matching image, if `confirm` is their number."""
    remove = partial(context.collection.remove_matching, **query.to_keywords())
    return Deleted(deleted=await context.run_write(remove))


@router.get("/images/{id}")
@require_permission(Permission.READ)
def get_image(image_id: ImageIdParameter, context: ContextDep) -> Image:
    """Return one record."""
    return context.serializer.serialize_image(context.collection.get(image_id))


@router.post("/images", status_code=201, openapi_extra=_UPLOAD_BODY)
@require_permission(Permission.WRITE)
async def add_image(response: Response, context: ContextDep) -> Image:
    """Store an image. It is durable, and found by searches, once this answers."""
    return await _store_upload(response, context, None)


@router.patch("/images/{id}", openapi_extra=_PATCH_BODY)
@require_permission(Permission.WRITE)
async def edit_image(image_id: ImageIdParameter, context: ContextDep) -> Image:
    """Change the label or fields; null removes one. Re-indexing and moves keep the edit."""
    return await _apply_patch(context, image_id, None)


@router.delete("/images/{id}/edits")
@require_permission(Permission.WRITE)
async def revert_image(
    image_id: ImageIdParameter, query: Annotated[RevertQuery, Query()], context: ContextDep
) -> Image:
    """Discard edits, so that the values of the directory, metadata file or upload show again."""
    revert = partial(context.collection.revert, image_id, fields=query.field)
    return context.serializer.serialize_image(await context.run_write(revert))


@router.delete("/images/{id}", status_code=204)
@require_permission(Permission.WRITE)
async def delete_image(image_id: ImageIdParameter, context: ContextDep) -> None:
    """Delete an image from the collection. A source's file is never touched."""
    await context.run_write(partial(context.collection.remove, image_id))


@router.post(
    "/images/{id}/undelete",
    response_model=Image,
    responses={202: {"description": "Its file is unavailable; the next indexing restores it."}},
)
@require_permission(Permission.WRITE)
async def undelete_image(image_id: ImageIdParameter, context: ContextDep) -> Image | Response:
    """Restore a deleted image of a source, with its id, label and fields."""
    record = await context.run_write(partial(context.collection.undelete, image_id))
    return context.serializer.serialize_image(record) if record else Response(status_code=202)


async def _store_upload(response: Response, context: RequestContext, key: str | None) -> Image:
    with context.open_body() as body:
        form = await body.read_form()
        unknown = [*context.request.query_params, *(form.fields.keys() - {"label", "metadata"})]
        if unknown:
            raise InvalidValueError(
                unknown[0], "An upload takes only the form fields file, label and metadata."
            )
        metadata = _parse_json(form.fields.get("metadata") or "{}", "metadata")
        upsert = partial(
            context.collection.upsert,
            form.files[0].data,
            key=key,
            name=PureWindowsPath(form.files[0].filename).name,  # Some clients send their path.
            label=form.fields.get("label"),
            metadata=validate_metadata_mapping(metadata),
        )
        record, is_new = await context.run_write(upsert)
    if is_new:
        response.status_code = 201
        response.headers["Location"] = f"{context.serializer.root_path}/images/{record.id}"
    return context.serializer.serialize_image(record)


async def _apply_patch(context: RequestContext, image_id: int | None, key: str | None) -> Image:
    with context.open_body(_MAX_PATCH_BYTES) as body:
        patch = _parse_json(await body.read_bytes(), "body")
        apply = partial(context.collection.apply_patch, patch, image_id, key=key)
        return context.serializer.serialize_image(await context.run_write(apply))


def _parse_json(text: str | bytes, field: str) -> object:
    """Parse JSON, and keep each number as the text that the client sent."""
    try:
        return json.loads(text, parse_int=NumericString, parse_float=NumericString)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(field, f"Expected a JSON object ({error}).") from None
