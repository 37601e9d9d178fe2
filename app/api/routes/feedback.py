"""The routes that record confirmed results, and tune the ranking by them. All need the API key."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel

from serupa.app.api.auth import Permission, require_permission
from serupa.app.api.openapi import IMAGE_BODY, build_image_responses
from serupa.app.api.parameters import ClearQuery, FeedbackPageQuery, FeedbackQuery, TuneQuery
from serupa.app.api.routes.images import Deleted
from serupa.app.api.service import ContextDep
from serupa.options import MAX_ID
from serupa.schemas import Feedback, TuningReport

FeedbackIdParameter = Annotated[int, Path(alias="id", ge=0, le=MAX_ID)]

router = APIRouter(tags=["feedback"])


class FeedbackPage(BaseModel):
    feedback: list[Feedback]
    next_url: str | None


@router.post("/feedback", status_code=201, openapi_extra=IMAGE_BODY)
@require_permission(Permission.WRITE)
async def add_feedback(query: Annotated[FeedbackQuery, Query()], context: ContextDep) -> Feedback:
    """Record a query photograph with its right image; or, without one, as an absent object."""
    keywords = query.to_keywords()
    with context.open_body() as body:
        add = partial(context.collection.add_feedback, await body.read_image(), **keywords)
        return await context.run_write(add)


@router.get("/feedback")
@require_permission(Permission.WRITE)
async def list_feedback(
    query: Annotated[FeedbackPageQuery, Query()], context: ContextDep
) -> FeedbackPage:
    """Return a page of feedback, in the order of its ids."""
    list_page = partial(context.collection.list_feedback, after=query.after, limit=query.limit + 1)
    records, next_url = await context.run(list_page), None
    if len(records) > query.limit:
        root_path = context.serializer.root_path
        next_url = f"{root_path}/feedback?after={records[-2].id}&limit={query.limit}"
    return FeedbackPage(feedback=records[: query.limit], next_url=next_url)


@router.get(
    "/feedback/{id}/photograph",
    response_class=Response,
    responses=build_image_responses("image/jpeg"),
)
@require_permission(Permission.WRITE)
def get_feedback_photograph(feedback_id: FeedbackIdParameter, context: ContextDep) -> Response:
    """Return the stored copy of a query photograph."""
    jpeg = context.collection.get_feedback_photograph(feedback_id)
    return Response(jpeg, headers={"Cache-Control": "no-store"}, media_type="image/jpeg")


@router.delete("/feedback/{id}", status_code=204)
@require_permission(Permission.WRITE)
async def delete_feedback(feedback_id: FeedbackIdParameter, context: ContextDep) -> None:
    """Erase one photograph and its answer."""
    await context.run_write(partial(context.collection.remove_feedback, feedback_id))


@router.delete("/feedback")
@require_permission(Permission.WRITE)
async def clear_feedback(_: Annotated[ClearQuery, Query()], context: ContextDep) -> Deleted:
    """Erase all feedback. The tuning stays until it is reset."""
    return Deleted(deleted=await context.run_write(context.collection.clear_feedback))


@router.post("/tune")
@require_permission(Permission.WRITE)
async def tune_ranking(query: Annotated[TuneQuery, Query()], context: ContextDep) -> TuningReport:
    """Fit the query adapter and the confidence to the feedback."""
    tune = partial(context.collection.tune_ranking, **query.to_keywords())
    return await context.run_long_task(tune)
