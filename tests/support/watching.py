"""Runs a watcher beside a test."""

import threading
from contextlib import contextmanager

from harness.programs import wait_until


@contextmanager
def start_watcher(collection, *locations, **options):
    """Run `watch` on a thread, wait for its initial run, and yield the growing list of reports."""
    stop, reports = threading.Event(), []
    report_iterator = collection.watch(locations, stop=stop, **options)

    def collect_reports():
        for report in report_iterator:
            reports.append(report)

    thread = threading.Thread(target=collect_reports)
    thread.start()
    try:
        wait_until(lambda: reports)
        yield reports
    finally:
        stop.set()
        thread.join()
