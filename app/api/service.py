"""The state that all requests share, and the context that each route receives."""

import ctypes
import logging
import sys
import threading
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

from fastapi import Depends, Request

from serupa.app.api.auth import AccessPolicy, Principal
from serupa.app.api.monitoring import ServiceMetrics
from serupa.app.api.scheduler import CapacityLimiter, RequestScheduler
from serupa.app.api.timeouts import ClientTimeouts
from serupa.app.api.uploads import MEGABYTE, BodyReceiver, RequestBody, compute_min_queue_bytes
from serupa.app.settings import Settings
from serupa.collection import Collection
from serupa.errors import SerupaError
from serupa.indexer.maintenance import REFRESH_INTERVAL_SECONDS

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None

log = logging.getLogger("serupa")


class Service:
    """The collection, with the access policy, the limits and the scheduler in front of it."""

    def __init__(
        self, settings: Settings, collection: Collection, timeouts: ClientTimeouts
    ) -> None:
        self.settings, self.collection, self._timeouts = settings, collection, timeouts
        self.access_policy = AccessPolicy(settings)
        self._maintenance_tasks = collection.maintenance.prepare_service()

        # Anonymous callers may use half of each limit, and either half fits the largest upload.
        tier_count = 2 if settings.has_key and settings.public else 1
        self._max_upload_bytes = round(settings.max_upload_mb * MEGABYTE)
        min_bytes = tier_count * compute_min_queue_bytes(self._max_upload_bytes)
        queue_bytes = max(round(settings.queue_mb * MEGABYTE), min_bytes)
        slot_count = max(tier_count, settings.queue_requests)
        self._body_bytes = CapacityLimiter(queue_bytes, queue_bytes // tier_count)
        self._active_receivers: set[BodyReceiver] = set()
        self.scheduler = RequestScheduler(CapacityLimiter(slot_count, slot_count // tier_count))
        self.metrics = ServiceMetrics(self.scheduler.request_slots, self._body_bytes)

    def open_body(
        self, request: Request, principal: Principal, max_bytes: int | None
    ) -> RequestBody:
        """Return the request's unread body, or raise 503 if the queue is full already."""
        self.scheduler.request_slots.check_capacity(principal, 1)
        receiver = BodyReceiver(
            request, principal, self._body_bytes, self._active_receivers, self._timeouts
        )
        return RequestBody(request, receiver, max_bytes or self._max_upload_bytes)

    @contextmanager
    def run_background_tasks(self) -> Iterator[None]:
        """Repeat each maintenance task on a thread of its own, until the block ends."""
        stop = threading.Event()
        for task in (*self._maintenance_tasks, _release_free_memory):
            threading.Thread(target=_run_periodically, args=[task, stop], daemon=True).start()
        try:
            yield
        finally:
            stop.set()
            self.scheduler.close()


def _release_free_memory() -> None:
    """Return to the system what glibc keeps in its arenas after large bodies and images."""
    if _malloc_trim:
        _malloc_trim(0)


def _run_periodically(task: Callable[[], None], stop: threading.Event) -> None:
    """Repeat `task` until `stop` is set. Of consecutive failures, only the first is logged."""
    is_failing = False
    while not stop.is_set():
        try:
            task()
            is_failing = False
        except Exception as error:  # The loop must survive any failure, to detect the recovery.
            if not is_failing:
                log.error("%s", error, exc_info=not isinstance(error, SerupaError))
            is_failing = True
        stop.wait(REFRESH_INTERVAL_SECONDS)


class RequestContext:
    """The service as one request's principal may use it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.service: Service = request.app.state.service
        self._principal: Principal = request.state.principal
        self._scheduler = self.service.scheduler
        self.serializer = self._principal.serializer
        self.collection = self.service.collection
        if (public_fields := self.serializer.public_fields) is not None:
            self.collection = self.collection.restrict_fields(public_fields)

    def open_body(self, max_bytes: int | None = None) -> RequestBody:
        return self.service.open_body(self.request, self._principal, max_bytes)

    async def run[T](self, task: Callable[[], T]) -> T:
        return await self._scheduler.run(self._principal, task)

    async def run_write[T](self, task: Callable[[], T]) -> T:
        return await self._scheduler.run(self._principal, task, writes=True)

    async def run_fetch[T](self, task: Callable[[], T], download_key: Hashable | None) -> T:
        return await self._scheduler.run_fetch(self._principal, task, download_key)

    async def run_long_task[T](self, task: Callable[[], T]) -> T:
        return await self._scheduler.run_long_task(self._principal, task)

    async def run_batch[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        tasks = [partial(function, item) for item in items]
        return await self._scheduler.run_batch(self._principal, tasks)

    def stream(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        return self._scheduler.stream(self._principal, chunks)


async def _create_context(request: Request) -> RequestContext:
    """A coroutine, so that FastAPI calls it on the event loop and not on a thread."""
    return RequestContext(request)


ContextDep = Annotated[RequestContext, Depends(_create_context)]
