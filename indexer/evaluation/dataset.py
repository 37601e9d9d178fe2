"""Reads a directory or an S3 bucket as a labeled dataset, for training and evaluation."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from serupa.errors import SerupaError
from serupa.indexer.embedding.workers import read_files
from serupa.indexer.metadata.matcher import MetadataMatcher
from serupa.indexer.metadata.rows import MetadataTable
from serupa.indexer.metadata.source_metadata import SourceMetadata
from serupa.indexer.sources.file_reader import compute_digest
from serupa.indexer.sources.locations import parse_source_location
from serupa.indexer.sources.paths import format_path
from serupa.indexer.sources.scan import SourceScan, scan_source
from serupa.indexer.sources.source import SourceType
from serupa.messages import OptionRef
from serupa.models.imaging import DecodedImage, Decoder
from serupa.progress import ProgressReporter, track_progress

_VALIDATION_MIN_EDGE = 32
"""The size at which a file is decoded only to check that it is a readable image."""

log = logging.getLogger("serupa")


class Example(NamedTuple):
    path: bytes
    label: str | None
    digest: bytes
    """The SHA-256 of the file."""


@dataclass(frozen=True)
class Dataset:
    scan: SourceScan
    decoder: Decoder
    examples: list[Example]
    """One for each file that decodes as an image."""

    def map_images[T](
        self, examples: Sequence[Example], min_edge: int, function: Callable[[DecodedImage], T]
    ) -> Iterator[T]:
        """Decode `examples` at `min_edge` in parallel; yield `function` of each image, in order."""
        files = {example.path: self.scan.files[example.path] for example in examples}
        results = read_files(
            self.scan.sources, files, lambda file, _: function(self.decoder.decode(file, min_edge))
        )
        for path, result in zip(files, results, strict=True):
            if result.value is None:
                cause = result.error_message or "The file changed during the run; run it again."
                raise SerupaError(f"Failed to reread {format_path(path)}: {cause}")
            yield result.value


def read_dataset(
    location: Path,
    metadata_table: MetadataTable | None,
    decoder: Decoder,
    progress: ProgressReporter,
) -> Dataset:
    """List, validate and label the images at `location`. Unreadable files are logged and skipped.

    Labels come from `metadata_table` and from subdirectory names, as they do in indexing.
    """
    source_config = parse_source_location(location)
    if source_config.source_type is SourceType.URL_MANIFEST:
        raise SerupaError(
            t"{location} is not a directory or a bucket; pass a metadata file as "
            t"{OptionRef('metadata')}."
        )
    scan = scan_source(source_config)
    matcher = metadata_table and MetadataMatcher(scan, metadata_table)
    metadata = SourceMetadata(source_config, matcher)
    if metadata_table and metadata_table.encoding_warning:
        log.warning("%s", metadata_table.encoding_warning)

    def validate_and_hash(file: BinaryIO, _: bytes) -> bytes:
        decoder.decode(file, min_edge=_VALIDATION_MIN_EDGE)
        return compute_digest(file)

    examples = []
    results = read_files(scan.sources, scan.files, validate_and_hash)
    tracked_results = track_progress(results, "Checking", len(scan.files), progress)
    for path, result in zip(scan.files, tracked_results, strict=True):
        if result.value:
            label = metadata.build_attributes(path, metadata.get_new_row(path)).label
            examples.append(Example(path, label, result.value))
        elif result.error_message:
            log.warning("Skipped %s: %s", format_path(path), result.error_message)
    if matcher:
        matcher.warn_unmatched_rows(example.path for example in examples)
    return Dataset(scan, decoder, examples)


def select_holdout_digests(examples: Sequence[Example], fraction: float, seed: int) -> set[bytes]:
    """Return the digests of a stratified holdout set, with `fraction` of each label's images.

    Each label keeps at least one training image. The split depends only on `seed` and the digests,
    so it is independent of file names and order, and never separates duplicate files.
    """
    digests_by_label = defaultdict(set)
    for example in examples:
        digests_by_label[example.label].add(example.digest)
    holdout_digests, training_digests = set(), set()
    for digests in digests_by_label.values():
        shuffled_digests = sorted(
            digests, key=lambda digest: hashlib.sha256(b"%d:%b" % (seed, digest)).digest()
        )
        holdout_count = min(round(len(digests) * fraction), len(digests) - 1)
        holdout_digests.update(shuffled_digests[:holdout_count])
        training_digests.update(shuffled_digests[holdout_count:])
    return holdout_digests - training_digests
