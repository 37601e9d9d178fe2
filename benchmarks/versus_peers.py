"""Serupa against the peers, timing whole commands and requests: `make bench DATA=directory`."""

import shutil
import sys
import tempfile
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Annotated

import numpy as np
import typer

from benchmarks import peers
from benchmarks.measuring import (
    SearchClient,
    list_jpeg_files,
    measure_latency_ms,
    measure_median_ms,
    measure_serupa,
    measure_throughput,
    print_result,
    run_benchmark,
)
from benchmarks.peers.control import INDEXING_CONFIGS, THREAD_COUNTS, IndexingConfig, Peer
from harness.programs import start_server

SERVICE_METRICS = (
    ("requests/s from 8 clients", max),
    ("ms for a single client", min),
    ("ms for text", min),
)
"""The unit of each value of `measure_service`, and the function that selects the best value."""


def write_distinct_copies(files: list[Path], count: int, output_directory: Path) -> Path:
    """Write `count` copies of the JPEG `files`, with trailing bytes that make each hash unique."""
    output_directory.mkdir()
    for index, file in enumerate(islice(cycle(files), count)):
        (output_directory / f"{index}.jpg").write_bytes(file.read_bytes() + b"%d" % index)
    return output_directory


def measure_service(port, query_images, texts) -> list[float]:
    """Return the values of SERVICE_METRICS. The last is omitted if there are no `texts`."""
    measure_latency_ms(port, query_images[:5])  # Warm-up.
    # Throughput is measured last, so that its load can't affect the single-client latencies.
    text_latencies_ms = [measure_median_ms(SearchClient(port).search_text, texts)] if texts else []
    image_latency_ms = measure_latency_ms(port, query_images[::3])
    return [measure_throughput(port, query_images), image_latency_ms, *text_latencies_ms]


class PeerComparison:
    """Measures Serupa and `peer` alternately, and prints the medians of `round_count` rounds."""

    def __init__(self, peer: Peer, work_directory: Path, round_count: int):
        self._peer, self._work_directory, self._round_count = peer, work_directory, round_count
        self._collection_directory = work_directory / "collection"

    def _measure_indexing_seconds(self, image_directory: Path, encoder) -> float:
        shutil.rmtree(self._collection_directory, ignore_errors=True)
        command = "index", image_directory, "--encoder", encoder
        return measure_serupa(*command, collection=self._collection_directory).seconds

    def _find_fastest_peer_config(self, files: list[Path]) -> IndexingConfig:
        with tempfile.TemporaryDirectory() as temporary_directory:
            sample_directory = write_distinct_copies(files, 32, Path(temporary_directory, "sample"))
            return min(
                INDEXING_CONFIGS,
                key=lambda config: self._peer.measure_indexing_seconds(sample_directory, config),
            )

    def compare_indexing(self, image_directory: Path, *encoders):
        files = list_jpeg_files(image_directory)
        peer_config = self._find_fastest_peer_config(files)
        warmup_directory = self._work_directory / "warmup"
        if not warmup_directory.exists():
            write_distinct_copies(files, 2, warmup_directory)
        for encoder in encoders:  # Downloads and exports each model before it is timed.
            self._measure_indexing_seconds(warmup_directory, encoder)
        peer_durations, durations_by_encoder = [], defaultdict(list)
        for _ in range(self._round_count):
            peer_durations.append(self._peer.measure_indexing_seconds(image_directory, peer_config))
            for encoder in encoders:
                seconds = self._measure_indexing_seconds(image_directory, encoder)
                durations_by_encoder[encoder].append(seconds)
        peer_rate = len(files) / median(peer_durations)
        print_result(
            f"index {image_directory.name}: {self._peer.name} {peer_rate:.1f} images/s "
            f"with {peer_config}"
        )
        for encoder, durations in durations_by_encoder.items():
            rate = len(files) / median(durations)
            print_result(f"  {Path(encoder).stem}: {rate:.1f} images/s, {rate / peer_rate:.2f}x")

    def compare_services(self, query_images, texts=()):
        """Serve the images that were indexed last. The peer uses its best thread count."""
        rounds, peer_rounds_by_threads = [], defaultdict(list)
        for _ in range(self._round_count):
            for thread_count in THREAD_COUNTS:
                with self._peer.start_server(thread_count) as port:
                    values = measure_service(port, query_images, texts)
                peer_rounds_by_threads[thread_count].append(values)
            with start_server(self._collection_directory) as client:
                rounds.append(measure_service(client.base_url.port, query_images, texts))
        medians = np.median(rounds, axis=0)
        peer_medians = np.median(list(peer_rounds_by_threads.values()), axis=1).T
        for (unit, select_best), value, peer_values in zip(
            SERVICE_METRICS, medians, peer_medians, strict=False
        ):
            peer_value = select_best(peer_values)
            print_result(
                f"  /search: {value:.1f} against {peer_value:.1f} {unit}, {value / peer_value:.2f}x"
            )


def main(
    data: Path,
    peer: Annotated[list[str] | None, typer.Option(help=" or ".join(peers.NAMES))] = None,
    rounds: int = 3,
):
    if not (data / "wang").is_dir():
        sys.exit("DATA must contain wang, photos, batik97 and caltech101: see docs/development.md.")
    query_files, camera_files = (
        list_jpeg_files(data / "caltech101"),
        list_jpeg_files(data / "photos"),
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        small_camera_set, large_camera_set = (
            write_distinct_copies(camera_files, count, work_directory / f"{count} camera JPEGs")
            for count in (200, 1000)
        )
        if not peer or "SigLIP" in peer:
            comparison = PeerComparison(Peer("SigLIP"), work_directory, rounds)
            comparison.compare_indexing(small_camera_set, "semantic")
            comparison.compare_indexing(data / "wang", "semantic")
            names = sorted({file.parent.name.replace("_", " ") for file in query_files})
            texts = [*names[::2], *(f"a photo of {name} on a white table" for name in names[1::2])]
            comparison.compare_services([file.read_bytes() for file in query_files[::26]], texts)
        if not peer or "ResNet" in peer:
            cnn_path = (
                work_directory / "cnn.onnx"
            )  # One epoch suffices: weights don't affect speed.
            measure_serupa(
                "train", data / "batik97", "--encoder", "cnn", "--out", cnn_path, "--epochs", 1
            )
            comparison = PeerComparison(Peer("ResNet"), work_directory, rounds)
            comparison.compare_indexing(data / "batik97", "texture", cnn_path)
            comparison.compare_indexing(small_camera_set, "general")
            comparison.compare_indexing(large_camera_set, "general")
            comparison.compare_indexing(data / "wang", "general")
            comparison.compare_services([file.read_bytes() for file in query_files[::6]])
    help_seconds = min(measure_serupa("--help").seconds for _ in range(5))
    print_result(f"serupa --help: {help_seconds:.2f} s")


if __name__ == "__main__":
    run_benchmark(main)
