"""The `WorkerPool` protocol, and its implementation on a local thread pool."""

from collections.abc import Callable, Iterator, Mapping
from itertools import batched, chain
from typing import BinaryIO, Protocol

from joblib import cpu_count

from serupa.concurrency import map_in_threads
from serupa.indexer.catalog.records import ImageContent
from serupa.indexer.embedding.image_processor import ImageProcessor, SpaceModel
from serupa.indexer.sources.file_reader import FileResult, open_source_file, read_source_file
from serupa.indexer.sources.scan import SourceMap
from serupa.indexer.sources.source import FileVersionsByPath
from serupa.models.imaging import Decoder

_DOWNLOAD_BATCH_SIZE = 32

DigestsByPath = Mapping[bytes, bytes]


class WorkerPool(Protocol):
    """Each method yields one result for each of `files`, in the same order."""

    def map_files[T](
        self, sources: SourceMap, files: FileVersionsByPath, read_file: Callable[[BinaryIO], T]
    ) -> Iterator[FileResult[T]]: ...

    def process_files(
        self,
        sources: SourceMap,
        files: FileVersionsByPath,
        digests: DigestsByPath,
        models: list[SpaceModel],
    ) -> Iterator[FileResult[ImageContent]]:
        """Embed each file with `models`. A local file that is in `digests` isn't hashed again."""


def read_files[T](
    sources: SourceMap,
    files: FileVersionsByPath,
    read_file: Callable[[BinaryIO, bytes], T],
    thread_count: int = cpu_count(),
) -> Iterator[FileResult[T]]:
    """Call `read_file(file, qualified_path)` for each of `files`; yield the results in order."""

    def open_file(path: bytes) -> tuple[bytes, FileResult[BinaryIO]]:
        return path, open_source_file(sources, path, files[path])

    def read_opened_file(opened_file: tuple[bytes, FileResult[BinaryIO]]) -> FileResult[T]:
        path, open_result = opened_file
        return read_source_file(sources, path, open_result, lambda file: read_file(file, path))

    if not sources.download_concurrency:
        return map_in_threads(lambda path: read_opened_file(open_file(path)), files, thread_count)
    downloads = map_in_threads(open_file, files, sources.download_concurrency, _DOWNLOAD_BATCH_SIZE)
    # Without batching, the download threads would keep preempting the CPU-bound ones.
    batched_downloads = chain.from_iterable(batched(downloads, _DOWNLOAD_BATCH_SIZE))
    max_pending = max(_DOWNLOAD_BATCH_SIZE, 2 * thread_count)
    return map_in_threads(read_opened_file, batched_downloads, thread_count, max_pending)


def make_file_processor(
    processor: ImageProcessor, sources: SourceMap, digests: DigestsByPath
) -> Callable[[BinaryIO, bytes], ImageContent]:
    """Return a `read_file` callback for `read_files` that embeds each file."""

    def process_file(file: BinaryIO, qualified_path: bytes) -> ImageContent:
        # A remote file is hashed again: a second download may differ without a change of version.
        source, _ = sources.resolve_path(qualified_path)
        digest = None if source.download_concurrency else digests.get(qualified_path)
        return processor.process_file(file, digest)

    return process_file


class LocalWorkers:
    """A `WorkerPool` on this machine's cores."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def map_files[T](
        self, sources: SourceMap, files: FileVersionsByPath, read_file: Callable[[BinaryIO], T]
    ) -> Iterator[FileResult[T]]:
        return read_files(sources, files, lambda file, _: read_file(file))

    def process_files(
        self,
        sources: SourceMap,
        files: FileVersionsByPath,
        digests: DigestsByPath,
        models: list[SpaceModel],
    ) -> Iterator[FileResult[ImageContent]]:
        processor = ImageProcessor.from_models(models, self._decoder)
        return read_files(sources, files, make_file_processor(processor, sources, digests))
