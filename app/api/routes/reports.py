"""The routes that report on many records: values, doubts, duplicates, skipped files, exports."""

from functools import partial
from itertools import chain
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from serupa.app.api.auth import Permission, require_permission
from serupa.app.api.openapi import BINARY_SCHEMA
from serupa.app.api.parameters import DoubtsQuery, ExportQuery, SkippedQuery, ValuesQuery
from serupa.app.api.service import ContextDep
from serupa.app.responses import Doubts, Duplicates
from serupa.errors import ConflictError, InvalidValueError
from serupa.indexer.label_issues import select_top_label_issues
from serupa.options import ExportOptions
from serupa.schemas import Doubt, Duplicate

_MAX_IMAGES_PER_REPORT = 50_000
_MEDIA_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}

router = APIRouter(tags=["images"])


class ValueCount(BaseModel):
    value: str
    count: int


class Values(BaseModel):
    values: list[ValueCount]
    more: bool = Field(description="Whether `limit` left some out.")


class SkippedFile(BaseModel):
    path: str
    reason: str


class Skipped(BaseModel):
    files: list[SkippedFile]
    more: bool


@router.get("/fields/{field:path}", name="field_values")
@require_permission(Permission.READ)
async def count_values(
    field: str, query: Annotated[ValuesQuery, Query()], context: ContextDep
) -> Values:
    """Count the matching images for each value of `label` or a field, most common first."""
    keywords = query.to_keywords() | {"limit": query.limit + 1}
    counts = await context.run(partial(context.collection.values, field, **keywords))
    values = [ValueCount(value=value, count=count) for value, count in counts.items()]
    return Values(values=values[: query.limit], more=len(values) > query.limit)


@router.get("/doubts", name="doubts")
@require_permission(Permission.READ_PRIVATE)
async def list_label_issues(query: Annotated[DoubtsQuery, Query()], context: ContextDep) -> Doubts:
    """List the images whose neighbours disagree with their label, the most doubtful first."""
    keywords = query.to_keywords()
    limit = keywords.pop("limit")
    scan = await context.run(partial(context.collection.scan, labeled_only=True, **keywords))
    if len(scan.image_ids) > _MAX_IMAGES_PER_REPORT:
        raise InvalidValueError(
            "where",
            f"{len(scan.image_ids)} images match, and a request checks at most "
            f"{_MAX_IMAGES_PER_REPORT}; narrow the filter, or run `serupa doubts`.",
        )
    batches = await context.run_batch(scan.find_label_issues, scan.split_into_batches())
    issues = select_top_label_issues(list(chain.from_iterable(batches)), limit)
    return context.serializer.serialize_label_issues(list(map(Doubt.from_label_issue, issues)))


@router.get("/duplicates", name="duplicates")
@require_permission(Permission.READ_PRIVATE)
async def list_duplicates(context: ContextDep) -> Duplicates:
    """List groups of duplicate images."""

    def find_groups() -> list[list[Duplicate]]:
        if (image_count := context.collection.get_info().images) > _MAX_IMAGES_PER_REPORT:
            raise ConflictError(
                f"The collection has {image_count} images, and a request compares at most "
                f"{_MAX_IMAGES_PER_REPORT}; run `serupa duplicates`."
            )
        return context.collection.duplicates()

    return context.serializer.serialize_duplicates(await context.run_long_task(find_groups))


@router.get("/skipped", name="skipped")
@require_permission(Permission.READ_PRIVATE)
async def list_skipped(query: Annotated[SkippedQuery, Query()], context: ContextDep) -> Skipped:
    """List the files that could not be indexed, each with the reason."""
    reasons = await context.run(
        partial(context.collection.list_skipped, offset=query.offset, limit=query.limit + 1)
    )
    files = [SkippedFile(path=path, reason=reason) for path, reason in reasons.items()]
    return Skipped(files=files[: query.limit], more=len(files) > query.limit)


@router.get(
    "/export",
    name="export",
    response_class=StreamingResponse,
    responses={
        200: {"content": {name: {"schema": BINARY_SCHEMA} for name in _MEDIA_TYPES.values()}}
    },
)
@require_permission(Permission.READ_PRIVATE)
async def export_records(
    query: Annotated[ExportQuery, Query()], context: ContextDep
) -> StreamingResponse:
    """Stream a row for each matching image."""
    keywords = query.to_keywords()
    export_format = keywords.pop("format")
    options = ExportOptions(vectors=keywords.pop("vectors"), neighbours=keywords.pop("neighbours"))
    scan = await context.run(partial(context.collection.scan, **keywords))
    return StreamingResponse(
        context.stream(scan.iter_export_chunks(export_format, options)),
        headers={"Content-Disposition": f"attachment; filename=serupa.{export_format}"},
        media_type=_MEDIA_TYPES[export_format],
    )
