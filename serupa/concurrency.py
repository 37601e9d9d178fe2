"""Runs a function on a thread pool, and yields the results in the order of the inputs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from joblib import cpu_count

_MAX_PENDING_PER_CORE = 32


def iter_results_in_order[R](futures: Iterable[Future[R]], max_pending: int) -> Iterator[R]:
    """Yield the results, with at most `max_pending` futures submitted and not yet consumed."""
    pending: deque[Future[R]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) >= max_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int = 0, max_pending: int = 0
) -> Iterator[R]:
    """Like `map`, but in parallel. A limit of 0 is derived from the number of CPU cores.

    Threads suffice, because hashlib, Pillow and ONNX Runtime all release the GIL.
    """
    pool = ThreadPoolExecutor(thread_count or cpu_count())
    max_pending = max_pending or _MAX_PENDING_PER_CORE * cpu_count()
    try:
        futures = (pool.submit(function, item) for item in items)
        yield from iter_results_in_order(futures, max_pending)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
