"""The `evaluate` operation: reads a dataset, evaluates encoders on it, and writes the report."""

from collections.abc import Sequence
from pathlib import Path

from serupa.atomic import check_writable
from serupa.indexer.evaluation.dataset import read_dataset
from serupa.indexer.evaluation.evaluate import Evaluation, compare_encoders
from serupa.indexer.evaluation.report import write_report
from serupa.indexer.metadata.rows import MetadataTable
from serupa.models.imaging import Decoder
from serupa.progress import ProgressReporter


def compare_encoders_on_directory(
    image_directory: Path,
    metadata_table: MetadataTable | None,
    decoder: Decoder,
    encoder_names: Sequence[str],
    report_path: Path | None,
    progress: ProgressReporter,
    query_directory: Path | None = None,
) -> list[Evaluation]:
    """Evaluate each encoder, with the queries in `query_directory` or else the images' own."""
    if report_path:
        check_writable(report_path)
    dataset = read_dataset(image_directory, metadata_table, decoder, progress)
    queries = read_dataset(query_directory, None, decoder, progress) if query_directory else None
    evaluations = compare_encoders(dataset, encoder_names, progress, queries)
    if report_path:
        write_report(dataset, queries or dataset, evaluations, report_path)
    return evaluations
