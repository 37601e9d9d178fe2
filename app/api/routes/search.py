"""The routes that take a query: search, identify, embed and classify.

A route's `name` is its OpenAPI operation id and its Prometheus label, so it must not change.
"""

from functools import partial
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, ValidationError

from serupa.app.api.auth import Permission, require_permission
from serupa.app.api.openapi import BINARY_SCHEMA, IMAGE_BODY, build_form_content, build_request_body
from serupa.app.api.parameters import (
    ClassifyQuery,
    EmbedQuery,
    IdentifyQuery,
    ImageIdParameter,
    ImageSearchQuery,
    SearchQuery,
)
from serupa.app.api.problems import Problem, build_problem
from serupa.app.api.service import ContextDep, RequestContext
from serupa.app.api.uploads import MEGABYTE, UploadedFile
from serupa.app.responses import (
    Classification,
    Identification,
    SearchResponse,
    serialize_classification,
)
from serupa.errors import InvalidValueError, UnreadableImageError
from serupa.indexer.export import ExportSchema, build_result_rows, format_csv
from serupa.indexer.search.query import MAX_VECTOR_COMPONENT
from serupa.schemas import SearchResults

_MAX_BATCH_SIZE = 64
_MAX_VECTOR_BODY_BYTES = MEGABYTE
_MAX_VECTOR_LENGTH = 32_768
_MAX_JSON_CONTAINERS = 100
_BATCH_BODY = build_request_body(
    build_form_content(
        {"type": "array", "items": BINARY_SCHEMA, "minItems": 1, "maxItems": _MAX_BATCH_SIZE}
    )
)

router = APIRouter(tags=["search"])


class VectorRequest(BaseModel, extra="forbid"):
    vector: list[
        Annotated[float, Field(ge=-MAX_VECTOR_COMPONENT, le=MAX_VECTOR_COMPONENT, strict=True)]
    ] = Field(fail_fast=True)


class Embedding(BaseModel):
    vector: list[float]
    encoder: str


class BatchItem(BaseModel):
    filename: str
    result: SearchResponse | None = None
    error: Problem | None = None


class BatchResponse(BaseModel):
    items: list[BatchItem]


@router.post("/search", name="search", response_model=SearchResponse, openapi_extra=IMAGE_BODY)
@require_permission(Permission.READ)
async def search_by_image(
    query: Annotated[ImageSearchQuery, Query()], context: ContextDep
) -> SearchResponse | Response:
    """Return the nearest images to the image in the body."""
    with context.open_body() as body:
        search = partial(context.collection.search, await body.read_image(), **query.to_keywords())
        return await _negotiate_response(await context.run(search), context)


@router.get("/search", name="search_without_picture", response_model=SearchResponse)
@require_permission(Permission.READ)
async def search_without_image(
    query: Annotated[SearchQuery, Query()], context: ContextDep
) -> SearchResponse | Response:
    """Return the nearest images to text, or to stored examples."""
    search = partial(context.collection.search, **query.to_keywords())
    return await _negotiate_response(await context.run(search), context)


@router.post("/search/batch", openapi_extra=_BATCH_BODY)
@require_permission(Permission.READ)
async def search_batch(
    query: Annotated[SearchQuery, Query()], context: ContextDep
) -> BatchResponse:
    """Search by several images, each with its own result or error."""
    keywords = query.to_keywords()

    def search_file(file: UploadedFile) -> BatchItem:
        try:
            results = context.collection.search(file.data, **keywords)
        except UnreadableImageError as error:
            return BatchItem(filename=file.filename, error=build_problem(error))
        return BatchItem(filename=file.filename, result=_serialize_results(results, context))

    with context.open_body() as body:
        files = await body.read_query_files(_MAX_BATCH_SIZE)
        return BatchResponse(items=await context.run_batch(search_file, files))


@router.post(
    "/search/vector",
    openapi_extra=build_request_body({"application/json": VectorRequest.model_json_schema()}),
)
@require_permission(Permission.READ)
async def search_vector(
    query: Annotated[SearchQuery, Query()], context: ContextDep
) -> SearchResponse:
    """Return the nearest images to a vector from `/embed`."""
    with context.open_body(_MAX_VECTOR_BODY_BYTES) as body:
        vector = _parse_vector(await body.read_bytes())
        search = partial(context.collection.search, vector=vector, **query.to_keywords())
        return _serialize_results(await context.run(search), context)


@router.get("/images/{id}/similar", name="similar")
@require_permission(Permission.READ)
async def search_similar(
    image_id: ImageIdParameter, query: Annotated[SearchQuery, Query()], context: ContextDep
) -> SearchResponse:
    """Return the nearest images to a stored image, without that image."""
    keywords = query.to_keywords() | {"like": [image_id, *query.like]}
    results = await context.run(partial(context.collection.search, **keywords))
    return _serialize_results(results, context)


@router.post("/identify", name="identify", openapi_extra=IMAGE_BODY)
@require_permission(Permission.READ)
async def identify_image(
    query: Annotated[IdentifyQuery, Query()], context: ContextDep
) -> Identification:
    """Return the images that are verified to show the same object. There may be none."""
    keywords = query.to_keywords()
    with context.open_body() as body:
        identify = partial(context.collection.identify, await body.read_image(), **keywords)
        return context.serializer.serialize_identification(await context.run(identify))


@router.post("/embed", name="embed", openapi_extra=IMAGE_BODY)
@require_permission(Permission.READ)
async def embed_image(query: Annotated[EmbedQuery, Query()], context: ContextDep) -> Embedding:
    """Return the image's vector."""

    def embed(image: bytes) -> Embedding:
        # Named explicitly, so that the answer stays true if the default changes meanwhile.
        keywords = {"encoder": context.collection.encoders()[0].name} | query.to_keywords()
        vector = context.collection.embed(image, **keywords)
        return Embedding(vector=vector.tolist(), encoder=keywords["encoder"])

    with context.open_body() as body:
        return await context.run(partial(embed, await body.read_image()))


@router.post("/classify", name="classify", openapi_extra=IMAGE_BODY)
@require_permission(Permission.READ)
async def classify_image(
    query: Annotated[ClassifyQuery, Query()], context: ContextDep
) -> Classification:
    """Return labels with scores: the model's own classes, or else a vote of the neighbours."""
    keywords = query.to_keywords()
    with context.open_body() as body:
        classify = partial(context.collection.classify, await body.read_image(), **keywords)
        return serialize_classification(await context.run(classify))


def _parse_vector(body: bytes) -> np.ndarray:
    # Once parsed, a megabyte of empty lists or unknown keys would take hundreds of megabytes.
    container_count = sum(map(body.count, (b"[", b"{", b":")))
    if body.count(b",") >= _MAX_VECTOR_LENGTH or container_count > _MAX_JSON_CONTAINERS:
        raise InvalidValueError(
            "vector",
            f'Expected one list of up to {_MAX_VECTOR_LENGTH} numbers, as {{"vector": [0.5, 1]}}.',
        )
    try:
        return np.array(VectorRequest.model_validate_json(body).vector)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = str(first_error["loc"][0]) if first_error["loc"] else "vector"
        raise InvalidValueError(field, first_error["msg"]) from None


def _serialize_results(results: SearchResults, context: RequestContext) -> SearchResponse:
    """Serialize `results` for the caller, and record the duration of each stage."""
    context.service.metrics.record_stage_durations(results.stage_seconds)
    return context.serializer.serialize_search_results(results)


async def _negotiate_response(
    results: SearchResults, context: RequestContext
) -> SearchResponse | Response:
    """Return CSV if the Accept header asks for it, and otherwise JSON."""
    response = _serialize_results(results, context)
    if "text/csv" not in context.request.headers.get("accept", ""):
        return response
    fields = await run_in_threadpool(context.collection.fields)
    schema = ExportSchema([item for item in fields if context.serializer.can_read_field(item.name)])
    table = format_csv(build_result_rows(response.results, schema))
    return Response(table.encode("utf-8-sig"), media_type="text/csv")
