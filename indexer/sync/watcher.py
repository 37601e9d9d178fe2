"""Schedules a full synchronization, with its safety checks, whenever a source may have changed."""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from enum import Enum, auto
from math import inf
from pathlib import Path
from typing import NamedTuple

from serupa.errors import CatalogUnavailableError, SerupaError
from serupa.indexer.catalog.backend import IndexerRunningError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.sources.locations import SourceLocation
from serupa.indexer.sources.source import Source, SourceConfig, SourceType
from serupa.indexer.sources.urls import is_http_url
from serupa.indexer.sync.discovery import AllSourcesUnavailableError
from serupa.indexer.sync.log_filter import suppress_repeated_warnings
from serupa.indexer.sync.run import RunTiming, SyncReport
from serupa.indexer.sync.source_resolution import (
    is_url_manifest,
    load_stored_sources,
    resolve_requested_sources,
)
from serupa.options import IndexOptions, WatchOptions

IndexFunction = Callable[[Sequence[SourceLocation], IndexOptions, RunTiming], SyncReport]
"""Runs one synchronization of the given locations."""


class _PollInterval(NamedTuple):
    min_seconds: float
    seconds_per_file: float


_POLL_INTERVALS = {
    SourceType.DIRECTORY: _PollInterval(10, 0.002),
    SourceType.S3: _PollInterval(30, 0.006),
    SourceType.URL_MANIFEST: _PollInterval(3600, 0.1),
}
"""Chosen so that polling uses about 1% of a core."""
_DEBOUNCE_SECONDS = 1.5
_TICK_SECONDS = 0.1
_RETRY_SECONDS = 10
_MANIFEST_URL_RETRY_SECONDS = 300
"""Longer, because each attempt to download from a silent server delays the other sources."""
_JOIN_TIMEOUT_SECONDS = 2
_TRANSIENT_ERRORS = (AllSourcesUnavailableError, IndexerRunningError, CatalogUnavailableError)

log = logging.getLogger("serupa")


class _DebouncedFile:
    """Polls a metadata file or a URL manifest for changes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stable_version = self._last_version = self._read_version()
        self._last_change_time = time.monotonic()

    def _read_version(self) -> tuple[int, ...] | None:
        try:
            stat_result = self._path.stat()
        except OSError:
            return None
        return stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns

    def poll_change(self) -> bool:
        """Return True once for each change, when the debounce time has passed since it."""
        if (version := self._read_version()) != self._last_version:
            self._last_version, self._last_change_time = version, time.monotonic()
        is_debouncing = time.monotonic() < self._last_change_time + _DEBOUNCE_SECONDS
        if version in (None, self._stable_version) or is_debouncing:
            return False
        self._stable_version = version
        return True

    @property
    def is_stable(self) -> bool:
        return self._stable_version is not None and self._read_version() == self._stable_version


class _WatchedSource:
    """A source, with the time of its next poll."""

    def __init__(self, config: SourceConfig) -> None:
        self.config = config
        self.next_poll_time = 0.0
        self.needs_metadata_update = not is_url_manifest(config)
        self._path = Path(os.fsdecode(config.location))
        self._manifest_file = _DebouncedFile(self._path) if is_url_manifest(config) else None
        self._watcher_thread: threading.Thread | None = None
        self._stop_event = threading.Event()
        self.has_slow_files = False
        """Whether a deferred download has responded since, so the next run should wait for it."""
        self._probe_thread: threading.Thread | None = None

    def start_probe(self, source: Source) -> None:
        """Wait in the background for the files that `source` deferred, so that no run has to."""

        def probe_files() -> None:
            if source.probe_deferred_files():
                self.has_slow_files = True
                self.schedule_poll()

        if not (self._probe_thread and self._probe_thread.is_alive()):
            self._probe_thread = threading.Thread(target=probe_files, daemon=True)
            self._probe_thread.start()

    def start_file_watcher(self, excluded_directory: Path) -> None:
        """Subscribe to file system events, if the source is a directory. This is idempotent."""
        from serupa.indexer.sources import file_watcher  # Only a watcher needs watchfiles.

        if self.config.source_type is SourceType.DIRECTORY and not self._watcher_thread:
            arguments = self._path, excluded_directory, self.schedule_poll, self._stop_event
            self._watcher_thread = threading.Thread(
                target=file_watcher.watch_directory, args=arguments, daemon=True
            )
            self._watcher_thread.start()

    def close(self) -> None:
        self._stop_event.set()
        if self._watcher_thread:
            self._watcher_thread.join(_JOIN_TIMEOUT_SECONDS)

    def schedule_poll(self, delay_seconds: float = 0) -> None:
        """Poll after `delay_seconds`, unless an earlier poll is scheduled."""
        self.next_poll_time = min(self.next_poll_time, time.monotonic() + delay_seconds)

    def is_poll_due(self) -> bool:
        """Return whether to synchronize now. A changed URL manifest makes a poll due."""
        manifest_file = self._manifest_file
        if manifest_file and manifest_file.poll_change():
            self.schedule_poll()
        is_being_written = manifest_file and self._path.exists() and not manifest_file.is_stable
        return self.next_poll_time <= time.monotonic() and not is_being_written


def _get_retry_delay(config: SourceConfig) -> float:
    is_remote = is_http_url(os.fsdecode(config.location))
    return _MANIFEST_URL_RETRY_SECONDS if is_remote else _RETRY_SECONDS


class _Failure(Enum):
    TRANSIENT = auto()
    PERMANENT = auto()


class SourceWatcher:
    """Keeps sources synchronized. After the initial run, it tracks them by their stored names."""

    def __init__(
        self,
        run_index: IndexFunction,
        catalog: Catalog,
        locations: Sequence[SourceLocation],
        options: WatchOptions,
    ) -> None:
        self._run_index, self._catalog, self._options = run_index, catalog, options
        self._initial_options: IndexOptions | None = options
        """None once the initial run has succeeded."""
        self._watches_all_sources = not locations
        self._metadata_file = _DebouncedFile(Path(options.metadata)) if options.metadata else None
        configs = resolve_requested_sources(locations, load_stored_sources(catalog))
        self._sources = [_WatchedSource(config) for config in configs]
        self._blocked_reasons: dict[SourceConfig, str | None] = {}

    def iter_reports(
        self, excluded_directory: Path, stop: threading.Event
    ) -> Generator[SyncReport]:
        """Yield the initial run's report, and each later one with a change or a new blocked reason.

        Only a permanent error of the initial run is raised. Other errors are logged and retried.
        """
        with suppress_repeated_warnings(), ExitStack() as cleanup:
            cleanup.callback(self._close_sources)
            while not stop.is_set():
                for source in self._sources:
                    source.start_file_watcher(excluded_directory)
                if self._initial_options:
                    yield from self._run_initial_sync(self._initial_options)
                else:
                    yield from self._sync_due_sources()
                stop.wait(_TICK_SECONDS)

    def _close_sources(self) -> None:
        for source in self._sources:
            source.close()

    def _run_initial_sync(self, options: IndexOptions) -> Iterator[SyncReport]:
        """Synchronize all sources in one run: a new source is accepted only with a stored one."""
        if not any(source.is_poll_due() for source in self._sources):
            return
        # `prune` confirms the state at startup, so it doesn't apply to a retry.
        self._initial_options = replace(options, prune=False)
        if isinstance(report := self._try_sync(self._sources, options), SyncReport):
            self._initial_options = None
            stored_configs = {config.location: config for config in report.file_counts}
            for source in self._sources:
                source.config = stored_configs.get(source.config.location, source.config)
            self._record_report(report)
            yield report

    def _sync_due_sources(self) -> Iterator[SyncReport]:
        if self._metadata_file and self._metadata_file.poll_change():
            for source in self._list_metadata_targets():
                source.needs_metadata_update = True
                source.schedule_poll()
        if not any(source.is_poll_due() for source in self._sources):
            return
        with suppress(CatalogUnavailableError):  # The run below logs this error.
            self._reload_sources()
        due_sources = [source for source in self._sources if source.is_poll_due()]
        has_stable_metadata = self._metadata_file and self._metadata_file.is_stable
        results = []
        if has_stable_metadata and any(source.needs_metadata_update for source in due_sources):
            # A row may refer to any of the targets, so the run includes them all.
            included_sources = {*due_sources, *self._list_metadata_targets()}
            due_sources = [source for source in self._sources if source in included_sources]
            options = self._build_options(due_sources, with_metadata=True)
            results.append(self._try_sync(due_sources, options))
        # An invalid metadata file must not delay new files, so retry without it.
        if due_sources and results in ([], [_Failure.PERMANENT]):
            results.append(self._try_sync(due_sources, self._build_options(due_sources)))
            if len(results) == 2 and isinstance(results[1], SyncReport):
                for source in due_sources:
                    source.needs_metadata_update = False
        # A failing source must not delay the others, so retry each one separately.
        if len(due_sources) > 1 and results[-1] is _Failure.PERMANENT:
            for source in due_sources:
                results.append(self._try_sync([source], self._build_options([source])))
        for result in results:
            if isinstance(result, SyncReport) and self._record_report(result):
                yield result

    def _list_metadata_targets(self) -> list[_WatchedSource]:
        """Return the sources that the metadata file applies to."""
        return [source for source in self._sources if not is_url_manifest(source.config)]

    def _reload_sources(self) -> None:
        """Follow the sources that another process has added, relocated or removed."""
        stored_sources = load_stored_sources(self._catalog).values()
        configs = {source.config.name: source.config for source in stored_sources}
        watched_sources = {source.config.name: source for source in self._sources}
        names = [name for name in configs if name in watched_sources or self._watches_all_sources]
        for name, source in list(watched_sources.items()):
            if name not in configs or configs[name].location != source.config.location:
                log.warning("%s has been %s.", name, "moved" if name in configs else "removed")
                watched_sources.pop(name).close()
        self._sources = [
            watched_sources.get(name) or _WatchedSource(configs[name]) for name in names
        ]

    def _try_sync(
        self, sources: list[_WatchedSource], options: IndexOptions
    ) -> SyncReport | _Failure:
        """Synchronize `sources` in one run, and schedule their next polls."""
        timing = RunTiming(_DEBOUNCE_SECONDS, any(source.has_slow_files for source in sources))
        for source in sources:
            source.next_poll_time, source.has_slow_files = inf, False
        locations = [os.fsdecode(source.config.location) for source in sources]
        try:
            report = self._run_index(locations, options, timing)
        except (SerupaError, OSError) as error:
            is_transient = isinstance(error, _TRANSIENT_ERRORS)
            if self._initial_options and not is_transient:
                raise
            log.error("%s", error)
            for source in sources:
                source.schedule_poll(self._options.every or _get_retry_delay(source.config))
            return _Failure.TRANSIENT if is_transient else _Failure.PERMANENT
        for source in sources:
            if options.metadata and not report.counts.blocked_reason:
                source.needs_metadata_update = False
            source.schedule_poll(self._compute_poll_delay(source.config, report))
            for deferring_source in report.deferring_sources:
                if deferring_source.config.location == source.config.location:
                    source.start_probe(deferring_source)
        return report

    def _compute_poll_delay(self, config: SourceConfig, report: SyncReport) -> float:
        if report.deferred_file_count and config.source_type is SourceType.DIRECTORY:
            return 0
        if self._options.every:
            return self._options.every
        for listed_config, file_count in report.file_counts.items():
            if listed_config.location == config.location:
                interval = _POLL_INTERVALS[config.source_type]
                return max(interval.min_seconds, interval.seconds_per_file * file_count)
        return _get_retry_delay(config)  # The source was unavailable.

    def _build_options(
        self, sources: list[_WatchedSource], *, with_metadata: bool = False
    ) -> IndexOptions:
        """Return the options of a later run. The others apply to the initial run only."""
        watch_options = self._options
        options = IndexOptions(
            metadata=watch_options.metadata if with_metadata else None,
            replace_metadata=watch_options.replace_metadata and with_metadata,
            encoding=watch_options.encoding,
            ray=watch_options.ray,
        )
        if not (with_metadata or any(is_url_manifest(source.config) for source in sources)):
            return options
        return replace(
            options,
            path_column=watch_options.path_column,
            label_column=watch_options.label_column,
            key_column=watch_options.key_column,
            list_columns=watch_options.list_columns,
            worksheet=watch_options.worksheet,
        )

    def _record_report(self, report: SyncReport) -> bool:
        """Store the blocked reason, and return whether it is new or `report` has any change."""
        counts = report.counts
        is_reason_new = counts.blocked_reason not in (None, *self._blocked_reasons.values())
        self._blocked_reasons |= dict.fromkeys(report.file_counts, counts.blocked_reason)
        return is_reason_new or any((counts.added, counts.changed, counts.moved, counts.removed))
