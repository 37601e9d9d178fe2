"""Creates the FastAPI application from the routers and the middleware."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

import anyio.to_thread
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from serupa.app.api import problems
from serupa.app.api.middleware import (
    AuthMiddleware,
    NormalizeRequestMiddleware,
    RequestLogMiddleware,
)
from serupa.app.api.openapi import PROBLEM_RESPONSES
from serupa.app.api.routes import feedback, images, media, pages, reports, search, status
from serupa.app.api.service import Service
from serupa.app.api.timeouts import DEFAULT_TIMEOUTS, ClientTimeouts
from serupa.app.settings import Settings
from serupa.collection import Collection

_LOOKUP_THREAD_COUNT = 8
"""The size of AnyIO's thread pool, which runs the short lookups that bypass the scheduler."""


def create_app(
    settings: Settings, collection: Collection, timeouts: ClientTimeouts = DEFAULT_TIMEOUTS
) -> FastAPI:
    service = Service(settings, collection, timeouts)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _LOOKUP_THREAD_COUNT
        with service.run_background_tasks():
            yield

    app = FastAPI(
        title="Serupa",
        summary="Reverse image search.",
        version=version("serupa"),
        servers=[{"url": settings.root_path or "/"}],
        openapi_url=None,
        redirect_slashes=False,
        responses=PROBLEM_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError), problems.handle_exception
        ),
        lifespan=lifespan,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    # `images` comes first, so that a key such as "similar" or "file" matches its routes.
    for module in (images, search, feedback, media, reports, status, pages):
        app.include_router(module.router)

    # The middleware that is added last is the outermost.
    app.add_middleware(AuthMiddleware, service.access_policy, app.routes)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["ETag", "Location", "Retry-After", "Serupa-Size"],
        )
    app.add_middleware(NormalizeRequestMiddleware, settings.root_path)
    app.add_middleware(RequestLogMiddleware, service.metrics)
    return app
