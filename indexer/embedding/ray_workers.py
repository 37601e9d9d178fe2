"""Reads and embeds files on a Ray cluster. Every node must have access to the sources."""

import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stdout,
)
from itertools import batched, chain
from typing import Any, BinaryIO

from serupa.concurrency import iter_results_in_order
from serupa.errors import SerupaError, format_error_cause
from serupa.indexer.catalog.records import ImageContent
from serupa.indexer.embedding.image_processor import ImageProcessor, SpaceModel
from serupa.indexer.embedding.workers import (
    DigestsByPath,
    LocalWorkers,
    WorkerPool,
    make_file_processor,
    read_files,
)
from serupa.indexer.sources.file_reader import FileResult
from serupa.indexer.sources.paths import format_path
from serupa.indexer.sources.scan import SourceMap
from serupa.indexer.sources.source import FileVersion, FileVersionsByPath, SourceUnavailableError
from serupa.messages import OptionRef
from serupa.models.imaging import Decoder

_FILES_PER_TASK = 32
_MAX_PENDING_TASKS_PER_CORE = 3
_MAX_TASK_RETRIES = 10

# Ray reuses a worker process between tasks, so each worker loads a job's models only once.
_processors_by_job_id: dict[str, ImageProcessor] = {}


def _run_embed_task(
    sources: SourceMap,
    batch: list[tuple[bytes, FileVersion, bytes | None]],
    job: tuple[str, list[SpaceModel], Decoder],
) -> list[FileResult[ImageContent]]:
    _check_sources_available(sources)
    job_id, models, decoder = job
    if job_id not in _processors_by_job_id:
        _processors_by_job_id.clear()
        _processors_by_job_id[job_id] = ImageProcessor.from_models(models, decoder)
    files = {path: version for path, version, _ in batch}
    digests = {path: digest for path, _, digest in batch if digest}
    process_file = make_file_processor(_processors_by_job_id[job_id], sources, digests)
    return list(read_files(sources, files, process_file, thread_count=1))


def _run_read_task(
    sources: SourceMap, batch: list[tuple[bytes, FileVersion]], read_file: Callable[[BinaryIO], Any]
) -> list[FileResult[Any]]:
    _check_sources_available(sources)
    return list(read_files(sources, dict(batch), lambda file, _: read_file(file), thread_count=1))


def _check_sources_available(sources: SourceMap) -> None:
    for source in sources.values():
        try:
            source.check_available()
        except SourceUnavailableError:
            location = format_path(source.config.location)
            raise SerupaError(f"a node can't access {location}") from None


class RayWorkers:
    """A `WorkerPool` on Ray. Only the driver writes, so Ray can safely retry a lost task."""

    def __init__(self, ray: Any, decoder: Decoder) -> None:
        self._ray = ray
        self._decoder = decoder

    def map_files(
        self, sources: SourceMap, files: FileVersionsByPath, read_file: Callable[[BinaryIO], Any]
    ) -> Iterator[FileResult[Any]]:
        return self._map_batches(_run_read_task, sources, files.items(), read_file)

    def process_files(
        self,
        sources: SourceMap,
        files: FileVersionsByPath,
        digests: DigestsByPath,
        models: list[SpaceModel],
    ) -> Iterator[FileResult[ImageContent]]:
        job_id = uuid.uuid4().hex
        job_ref = self._ray.put((job_id, models, self._decoder))
        items = ((path, version, digests.get(path)) for path, version in files.items())
        return self._map_batches(_run_embed_task, sources, items, job_ref)

    def _map_batches(
        self, function: Any, sources: SourceMap, items: Iterable[Any], *arguments: Any
    ) -> Iterator[FileResult[Any]]:
        """Run `function(sources, batch, *arguments)` as a task for each batch of `items`."""
        task = self._ray.remote(max_retries=_MAX_TASK_RETRIES)(function)
        batches = batched(items, _FILES_PER_TASK)
        futures = (task.remote(sources, batch, *arguments).future() for batch in batches)
        core_count = max(1, int(self._ray.cluster_resources().get("CPU", 1)))
        try:
            yield from chain.from_iterable(
                iter_results_in_order(futures, _MAX_PENDING_TASKS_PER_CORE * core_count)
            )
        except self._ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", error)).strip().splitlines()[-1]
            raise SerupaError(
                f"Indexing on Ray failed ({cause}); give every node this version of Serupa and "
                "the same paths and AWS settings, then run again to resume."
            ) from error


@contextmanager
def connect_ray_workers(address: str, decoder: Decoder) -> Iterator[RayWorkers]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise SerupaError(
            t"{OptionRef('ray')} requires Ray; install Serupa with the `ray` extra."
        ) from None
    if address == "local":  # Ray would start a new cluster, which contacts other hosts.
        raise SerupaError(
            t"{OptionRef('ray')} must be the address of a running cluster; omit it to index "
            t"on this machine."
        )
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Authentication and version errors share no base class.
        raise SerupaError(
            f"Connecting to the Ray cluster at {address} failed ({format_error_cause(error)}); "
            "fix that, or start a cluster with `ray start --head`."
        ) from error
    # Until it has shut down, Ray logs to stdout, which is reserved for the command's results.
    with redirect_stdout(sys.stderr), ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        yield RayWorkers(ray, decoder)


def create_workers(ray_address: str | None, decoder: Decoder) -> AbstractContextManager[WorkerPool]:
    if ray_address:
        return connect_ray_workers(ray_address, decoder)
    return nullcontext(LocalWorkers(decoder))
