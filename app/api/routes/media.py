"""The routes that serve an image's thumbnail, preview and original."""

from contextlib import suppress
from functools import partial
from typing import BinaryIO
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from serupa.app.api.auth import Permission, require_permission
from serupa.app.api.openapi import IMAGE_BODY, build_image_responses
from serupa.app.api.parameters import ImageIdParameter
from serupa.app.api.service import ContextDep, RequestContext
from serupa.errors import NotFoundError, UnreadableImageError
from serupa.indexer.catalog.records import BLOB_CHUNK_BYTES, ImageRecord
from serupa.indexer.media import OriginalFile
from serupa.schemas import get_file_name

_JPEG = "image/jpeg"
_JPEG_RESPONSES = build_image_responses(_JPEG)

router = APIRouter(tags=["images"], default_response_class=Response)


@router.get("/images/{id}/thumbnail", name="thumbnail", responses=_JPEG_RESPONSES)
@require_permission(Permission.READ)
def get_thumbnail(image_id: ImageIdParameter, context: ContextDep) -> Response:
    """Return a JPEG whose longer edge has at most 256 pixels."""
    image, jpeg = context.collection.media.get_thumbnail(image_id)
    headers = _build_cache_headers(image, "thumbnail", context)
    if _is_not_modified(headers, context):
        return Response(status_code=304, headers=headers)
    return Response(jpeg, headers=headers, media_type=_JPEG)


@router.get("/images/{id}/preview", name="preview", responses=_JPEG_RESPONSES)
@require_permission(Permission.READ)
async def get_preview(image_id: ImageIdParameter, context: ContextDep) -> Response:
    """Return a JPEG of at most 1,600 pixels; or the thumbnail, if the original is unavailable."""
    media = context.collection.media
    image = await run_in_threadpool(media.get_image, image_id)
    headers = _build_cache_headers(image, "preview", context)
    if _is_not_modified(headers, context):
        return Response(status_code=304, headers=headers)
    with suppress(NotFoundError, UnreadableImageError):
        original = await _open_original(image, context)
        with original.file as file:
            jpeg, _ = await context.run(partial(media.render_preview, file))
        return Response(jpeg, headers=headers, media_type=_JPEG)
    return await run_in_threadpool(get_thumbnail, image_id, context)


@router.post(
    "/preview", name="preview_of_query", openapi_extra=IMAGE_BODY, responses=_JPEG_RESPONSES
)
@require_permission(Permission.READ)
async def render_query_preview(context: ContextDep) -> Response:
    """Return a query image as a search decodes it. `Serupa-Size` has the size that `box` uses."""
    with context.open_body() as body:
        render = partial(context.collection.media.render_preview, await body.read_image())
        jpeg, (width, height) = await context.run(render)
    return Response(jpeg, headers={"Serupa-Size": f"{width}x{height}"}, media_type=_JPEG)


@router.get("/images/{id}/file", name="original", responses=build_image_responses("image/*"))
@require_permission(Permission.READ_PRIVATE)
async def get_original(image_id: ImageIdParameter, context: ContextDep) -> Response:
    """Return the original file, byte for byte."""
    media = context.collection.media
    image = await run_in_threadpool(media.get_image, image_id)
    headers = _build_cache_headers(image, "file", context)
    if _is_not_modified(headers, context):
        return Response(status_code=304, headers=headers)
    original = await _open_original(image, context)
    file_name = quote(get_file_name(original.image).replace("\\", "_"), safe="")
    headers = _build_cache_headers(original.image, "file", context) | {
        "Content-Disposition": f"inline; filename*=UTF-8''{file_name}",
        "Content-Length": str(original.size),
    }
    return _FileStreamResponse(original.file, headers, original.media_type)


async def _open_original(image: ImageRecord, context: RequestContext) -> OriginalFile:
    media = context.collection.media
    is_remote = await run_in_threadpool(media.is_remote, image)
    download_key = image.content_id if is_remote else None
    return await context.run_fetch(partial(media.open_original, image.id), download_key)


def _build_cache_headers(
    image: ImageRecord, rendition: str, context: RequestContext
) -> dict[str, str]:
    # An id keeps its URL when its file changes, so caches must revalidate each time.
    headers = {
        "ETag": f'"{rendition}-{image.digest[:12].hex()}-{image.content_id}"',
        "Cache-Control": "private, no-cache",
    }
    settings = context.service.settings
    if not (settings.has_key or settings.public or settings.cors_origins):
        # Otherwise any site that the owner visits could show these images in an <img>.
        headers["Cross-Origin-Resource-Policy"] = "same-site"
    return headers


def _is_not_modified(headers: dict[str, str], context: RequestContext) -> bool:
    return headers["ETag"] in context.request.headers.get("if-none-match", "")


class _FileStreamResponse(StreamingResponse):
    """Streams a file in chunks, and closes it however the response ends."""

    def __init__(self, file: BinaryIO, headers: dict[str, str], media_type: str) -> None:
        super().__init__(iter(partial(file.read, BLOB_CHUNK_BYTES), b""), 200, headers, media_type)
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)
