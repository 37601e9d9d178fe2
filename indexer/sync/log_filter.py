"""Suppresses the warnings that repeated synchronizations would log again."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS_PER_DAY = 86_400


class _DuplicateLogFilter(logging.Filter):
    """Passes each warning or error of the creating thread once a day, since runs repeat them."""

    def __init__(self) -> None:
        self._logged_messages: set[str] = set()
        self._day, self._thread_id = 0.0, threading.get_ident()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.thread != self._thread_id or record.levelno < logging.WARNING:
            return True
        if (day := time.monotonic() // _SECONDS_PER_DAY) != self._day:
            self._day, self._logged_messages = day, set()
        message = record.getMessage()
        is_new = message not in self._logged_messages
        self._logged_messages.add(message)
        return is_new


@contextmanager
def suppress_repeated_warnings() -> Iterator[None]:
    logger, log_filter = logging.getLogger("serupa"), _DuplicateLogFilter()
    logger.addFilter(log_filter)
    try:
        yield
    finally:
        logger.removeFilter(log_filter)
