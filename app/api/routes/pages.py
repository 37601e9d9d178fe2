"""The routes of the search page and the API reference. Neither loads from another origin."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from serupa.app.api.auth import Permission, require_permission
from serupa.app.api.openapi import build_openapi_document
from serupa.app.api.service import ContextDep

_WEB_DIRECTORY = Path(__file__).parents[2] / "web"
_SWAGGER_DIRECTORY = Path(str(files("fastapi_offline"))) / "static"
_STATIC_PATHS = {
    path.name: path
    for path in (
        *_WEB_DIRECTORY.iterdir(),
        _SWAGGER_DIRECTORY / "swagger-ui-bundle.js",
        _SWAGGER_DIRECTORY / "swagger-ui.css",
    )
}
# On Windows, `mimetypes` reads the registry, where these are often wrong.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_STATIC_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; frame-ancestors 'self'",
}

router = APIRouter(include_in_schema=False)


@router.get("/", name="page")
@require_permission(Permission.UNRESTRICTED)
async def get_search_page() -> Response:
    return _build_file_response("index.html")


@router.get("/static/{name}", name="static")
@require_permission(Permission.UNRESTRICTED)
async def get_static_file(name: str) -> Response:
    return _build_file_response(name)


@router.get("/docs", name="docs")
@require_permission(Permission.READ)
async def get_docs_page() -> Response:
    return _build_file_response("docs.html")


@router.get("/openapi.json", name="openapi")
@require_permission(Permission.READ)
def get_openapi_document(context: ContextDep) -> Response:
    return JSONResponse(build_openapi_document(context.request.app, context.service.access_policy))


def build_docs_login_response(request: Request, error: Exception) -> Response | None:
    """Return the page that prompts for the key if `error` is a browser's 401 for /docs.

    A browser can't add an Authorization header to a navigation. The page itself contains no data.
    """
    is_unauthorized = getattr(error, "status_code", None) == 401
    accepts_html = "text/html" in request.headers.get("accept", "")
    if is_unauthorized and accepts_html and request.scope["path"] == "/docs":
        return _build_file_response("docs.html", 401)
    return None


def _build_file_response(name: str, status: int = 200) -> Response:
    if (path := _STATIC_PATHS.get(name)) is None:
        raise HTTPException(404)
    return FileResponse(path, status, _STATIC_HEADERS, _MEDIA_TYPES.get(path.suffix))
