"""Limits NumPy's BLAS to one thread for small matrix products.

Its worker threads otherwise spin-wait after each product, which doubles the next inference's time.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_thread_limit = ExitStack()
_reference_count = 0


@cache
def _get_numpy_controller() -> ThreadpoolController:
    return ThreadpoolController().select(threading_layer="pthreads")  # FAISS's BLAS uses OpenMP.


@contextmanager
def use_single_blas_thread() -> Iterator[None]:
    """Apply the limit. It is process-wide, so the last thread to exit restores the old value."""
    global _reference_count
    with _lock:
        if not _reference_count:
            _thread_limit.enter_context(_get_numpy_controller().limit(limits=1))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _thread_limit.close()
