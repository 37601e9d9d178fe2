"""Admission control, and round-robin scheduling of the requests' work on thread pools."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from weakref import WeakValueDictionary

from fastapi import HTTPException
from joblib import cpu_count

from serupa.app.api.auth import Principal
from serupa.indexer.search.index_manager import IndexNotLoadedError, run_if_index_loaded

_MAX_CONCURRENT_FETCHES = 8


def make_busy_error() -> HTTPException:
    return HTTPException(503, "The service is busy; try again shortly.")


class CapacityLimiter:
    """Limits the use of a shared resource, such as request slots or bytes. Not thread-safe.

    All anonymous principals together may use at most `anonymous_capacity` of `capacity`.
    """

    def __init__(self, capacity: int, anonymous_capacity: int) -> None:
        self._capacity, self._anonymous_capacity = capacity, anonymous_capacity
        self.usage = 0
        self._anonymous_usage = 0

    def has_capacity(self, principal: Principal, amount: int) -> bool:
        if principal.is_anonymous and self._anonymous_usage + amount > self._anonymous_capacity:
            return False
        return self.usage + amount <= self._capacity

    def check_capacity(self, principal: Principal, amount: int) -> None:
        """Raise 503 unless `amount` is available to `principal`."""
        if not self.has_capacity(principal, amount):
            raise make_busy_error()

    def acquire(self, principal: Principal, amount: int) -> None:
        self.check_capacity(principal, amount)
        self._add_usage(principal, amount)

    def release(self, principal: Principal, amount: int) -> None:
        self._add_usage(principal, -amount)

    @contextmanager
    def reserve(self, principal: Principal, amount: int) -> Iterator[None]:
        self.acquire(principal, amount)
        try:
            yield
        finally:
            self.release(principal, amount)

    def _add_usage(self, principal: Principal, delta: int) -> None:
        self.usage += delta
        if principal.is_anonymous:
            self._anonymous_usage += delta


class _RoundRobinPool:
    """A thread pool with a queue per principal, so that one's backlog can't starve the others."""

    def __init__(self, thread_count: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(thread_count, thread_name_prefix=name)
        # One extra task waits in the executor, so that no thread idles until the event loop runs.
        self._free_permits = thread_count + 1
        self._waiters: dict[Hashable, deque[asyncio.Future[None]]] = {}

    async def run[T](self, principal: Principal, task: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        await self._acquire_permit(principal.queue_key)
        future = self._executor.submit(task)
        # A running task outlives a cancelled request, so the future releases the permit.
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(self._release_permit))
        return await asyncio.wrap_future(future)

    def shutdown(self) -> None:
        self._executor.shutdown()

    async def _acquire_permit(self, queue_key: Hashable) -> None:
        if self._free_permits:
            self._free_permits -= 1
            return
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(queue_key, deque()).append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # The permit was granted just before the cancellation.
                self._release_permit()
            raise

    def _release_permit(self) -> None:
        """Grant the permit to the head of the first queue, and move that queue to the end."""
        while self._waiters:
            queue_key = next(iter(self._waiters))
            queue = self._waiters.pop(queue_key)
            waiter = queue.popleft()
            if queue:
                self._waiters[queue_key] = queue
            if not waiter.cancelled():
                waiter.set_result(None)
                return
        self._free_permits += 1


class RequestScheduler:
    """Runs each request's blocking work, while it holds one of `request_slots`.

    Work that can block for long has separate pools, so that it never delays a search: a write
    waits for an indexer's transaction, a load for an index build, and a download for a server.
    """

    def __init__(self, request_slots: CapacityLimiter) -> None:
        self.request_slots = request_slots
        self._core_count = cpu_count()
        self._read_pool = _RoundRobinPool(self._core_count, "serupa-read")
        self._write_pool = _RoundRobinPool(self._core_count, "serupa-write")
        self._load_pool = _RoundRobinPool(self._core_count, "serupa-load")
        self._file_pool = _RoundRobinPool(_MAX_CONCURRENT_FETCHES, "serupa-file")
        self._download_pool = _RoundRobinPool(_MAX_CONCURRENT_FETCHES, "serupa-download")
        self._download_locks = WeakValueDictionary[Hashable, asyncio.Lock]()
        self._long_task_pool = _RoundRobinPool(1, "serupa-long-task")

    async def run[T](
        self, principal: Principal, task: Callable[[], T], *, writes: bool = False
    ) -> T:
        with self.request_slots.reserve(principal, 1):
            if writes:
                return await self._write_pool.run(principal, task)
            return await self._run_read(principal, task)

    async def run_fetch[T](
        self, principal: Principal, task: Callable[[], T], download_key: Hashable | None
    ) -> T:
        """Open a local file, or download the one that `download_key` identifies.

        Downloads of one file run in turn, so that a silent server occupies only one thread.
        """
        with self.request_slots.reserve(principal, 1):
            if download_key is None:
                return await self._file_pool.run(principal, task)
            async with self._download_locks.setdefault(download_key, asyncio.Lock()):
                return await self._download_pool.run(principal, task)

    async def run_long_task[T](self, principal: Principal, task: Callable[[], T]) -> T:
        """Run a task that may use all cores for minutes. Such tasks run one at a time."""
        with self.request_slots.reserve(principal, 1):
            return await self._long_task_pool.run(principal, task)

    async def run_batch[T](self, principal: Principal, tasks: Iterable[Callable[[], T]]) -> list[T]:
        """Run `tasks` in one request slot, with bounded concurrency so that others interleave."""
        semaphore = asyncio.Semaphore(self._core_count + 1)

        async def run_task(task: Callable[[], T]) -> T:
            async with semaphore:
                return await self._run_read(principal, task)

        with self.request_slots.reserve(principal, 1):
            return await asyncio.gather(*map(run_task, tasks))

    async def stream(self, principal: Principal, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Yield `chunks`. Each is a separate task of the load pool, since it may need an index."""
        get_next_chunk = partial(next, chunks, None)
        while (chunk := await self._load_pool.run(principal, get_next_chunk)) is not None:
            yield chunk

    def close(self) -> None:
        self._read_pool.shutdown()
        self._write_pool.shutdown()
        self._load_pool.shutdown()
        self._file_pool.shutdown()
        self._download_pool.shutdown()
        self._long_task_pool.shutdown()

    async def _run_read[T](self, principal: Principal, task: Callable[[], T]) -> T:
        """Run `task` in the read pool, or again in the load pool if its index isn't loaded."""
        with suppress(IndexNotLoadedError):
            return await self._read_pool.run(principal, partial(run_if_index_loaded, task))
        return await self._load_pool.run(principal, task)
