"""Retrieving an image from a fragment of it: recall, latency, indexing speed and storage."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import (
    get_directory_size_mb,
    list_jpeg_files,
    measure_latency_ms,
    measure_serupa,
    print_result,
    run_benchmark,
)
from benchmarks.peers.control import CORE_COUNT, THREAD_COUNTS, IndexingConfig, Peer
from benchmarks.versus_peers import write_distinct_copies
from harness.programs import start_server
from serupa.models.imaging.photo_simulation import simulate_photo

SAMPLE_SIZE = 200


def simulate_queries(image_directory: Path, *, hard: bool) -> dict[str, bytes]:
    """Return a simulated photograph of a fragment of each image, by the image's file name."""
    rng = np.random.default_rng(2027)
    return {
        file.name: simulate_photo(Image.open(file), rng, hard=hard)
        for file in list_jpeg_files(image_directory)
    }


def benchmark_encoder(dataset_name, image_directory, encoder, queries_by_type, work_directory):
    """Index without and with regions, and print the scores for each type of query."""
    image_count = len(list_jpeg_files(image_directory))
    for flag in ("--no-regions", "--regions"):
        collection_directory = work_directory / f"{dataset_name}{encoder}{flag}"
        command = "index", image_directory, "--encoder", encoder, flag
        seconds = measure_serupa(*command, collection=collection_directory).seconds
        print_result(
            f"{dataset_name}, {encoder} {flag}: {image_count / seconds:.1f} images/s, "
            f"{get_directory_size_mb(collection_directory) * 1000 / image_count:.0f} kB each"
        )
        with start_server(collection_directory) as client:
            for query_type, queries in queries_by_type.items():
                results = [
                    (expected_path, [hit["path"] for hit in client.search(query)])
                    for expected_path, query in queries.items()
                ]
                recall_at_1 = np.mean([paths[0] == expected for expected, paths in results])
                recall_at_16 = np.mean([expected in paths for expected, paths in results])
                latency_ms = measure_latency_ms(client.base_url.port, list(queries.values())[:50])
                print_result(
                    f"  {query_type}: recall@1 {recall_at_1:.3f}, recall@16 {recall_at_16:.3f}, "
                    f"{latency_ms:.1f} ms"
                )


def benchmark_peer_latency(image_directory: Path, query_images):
    peer = Peer("ResNet")
    peer.measure_indexing_seconds(image_directory, IndexingConfig(1, 1, CORE_COUNT))
    for thread_count in THREAD_COUNTS:
        with peer.start_server(thread_count) as port:
            latency_ms = measure_latency_ms(port, query_images)
        print_result(f"The peer's whole-image query, {thread_count} threads: {latency_ms:.1f} ms")


def main(data: Path):
    cloth_directory = data / "fragments/cloths"
    cloth_queries = {
        "plain": {
            file.name: file.read_bytes() for file in list_jpeg_files(data / "fragments/queries")
        },
        "hard": simulate_queries(cloth_directory, hard=True),
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        benchmark_encoder("cloths", cloth_directory, "texture", cloth_queries, work_directory)
        benchmark_peer_latency(cloth_directory, cloth_queries["plain"].values())
        for name in ("wang", "ucmerced"):
            files, sample_directory = list_jpeg_files(data / name), work_directory / name
            write_distinct_copies(
                files[:: len(files) // SAMPLE_SIZE], SAMPLE_SIZE, sample_directory
            )
            queries = {
                "plain": simulate_queries(sample_directory, hard=False),
                "hard": simulate_queries(sample_directory, hard=True),
            }
            for encoder in ("texture", "general"):
                benchmark_encoder(name, sample_directory, encoder, queries, work_directory)


if __name__ == "__main__":
    run_benchmark(main)
