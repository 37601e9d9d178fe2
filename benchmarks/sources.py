"""Indexing speed from a directory, an S3 bucket and URLs; then watching a large directory.

It needs SeaweedFS's `weed` on the PATH.
"""

import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measuring import measure_serupa, print_result, run_benchmark
from harness.images import make_png, write_files
from harness.programs import start_server, wait_until
from harness.s3 import FaultInjectingProxy, S3Server, make_aws_environment
from harness.web_server import MockWebServer

REQUEST_DELAY_SECONDS = 0.03
DISTINCT_IMAGE_COUNT = 200
"""The other files are copies, which share their vectors."""


def benchmark_source_types(image_directory: Path, s3_server: S3Server, work_directory: Path):
    files = {
        str(file.relative_to(image_directory)): file.read_bytes()
        for file in sorted(image_directory.glob("*/*"))
    }
    with MockWebServer() as web_server:
        web_server.routes = {f"/{path}": content for path, content in files.items()}
        web_server.delay_seconds = REQUEST_DELAY_SECONDS
        manifest_path = work_directory / "manifest.csv"
        urls = [web_server.url + route for route in web_server.routes]
        manifest_path.write_text("\n".join(["url", *urls]))
        locations = {
            "directory": image_directory,
            "bucket": s3_server.put_objects("wang", files),
            "URLs": manifest_path,
        }
        durations_by_type = defaultdict(list)
        for round_index in range(3):
            for source_type, location in locations.items():
                command = "index", location, "--encoder", "general", "--allow-private"
                collection_directory = work_directory / f"{source_type}{round_index}"
                seconds, _ = measure_serupa(*command, collection=collection_directory)
                durations_by_type[source_type].append(seconds)
        for source_type, durations in durations_by_type.items():
            rate = len(files) / median(durations)
            relative_rate = median(durations_by_type["directory"]) / median(durations)
            print_result(f"{source_type}: {rate:.0f} images/s, {relative_rate:.0%}")
        seconds, _ = measure_serupa("index", collection=work_directory / "URLs0")
        print_result(f"URLs, unchanged: {len(files) / seconds:.0f} images/s")


def benchmark_unchanged_bucket(
    files, s3_server: S3Server, proxy: FaultInjectingProxy, work_directory: Path
):
    proxy.delay_seconds = 0
    command = "index", s3_server.put_objects("many", files), "--encoder", "lbp"
    measure_serupa(*command, collection=work_directory / "many")
    proxy.delay_seconds, proxy.request_lines = REQUEST_DELAY_SECONDS, []
    seconds, _ = measure_serupa(*command, collection=work_directory / "many")
    print_result(
        f"{len(files):,} unchanged objects: {seconds:.1f} s, {len(proxy.request_lines)} requests, "
        f"of which {len(proxy.download_requests)} downloads"
    )


def benchmark_watcher(files, work_directory: Path):
    image_directory = write_files(work_directory / "images", files)
    collection_directory = work_directory / "watched"
    measure_serupa(
        "index", image_directory, "--encoder", "semantic", collection=collection_directory
    )
    with start_server(collection_directory, "--watch", image_directory) as client:
        [watcher] = psutil.Process(client.process.pid).children()
        latencies = []
        for index in range(5):
            wait_until(lambda: watcher.cpu_percent(2) < 5, 120)
            start_time = time.perf_counter()
            write_files(image_directory, {f"{index}/new.png": make_png(10_000 + index)})
            while client.get(f"/images/{len(files) + index + 1}/similar").is_error:
                time.sleep(0.05)
            latencies.append(time.perf_counter() - start_time)
        print_result(
            f"a new file is searchable in {median(latencies):.1f} s, maximum {max(latencies):.1f}"
        )
        wait_until(lambda: watcher.cpu_percent(2) < 5, 120)
        # The interval is long enough to include exactly one poll.
        cpu_percent = watcher.cpu_percent(max(10, len(files) * 0.002) + 5)
        memory_mb = watcher.memory_info().rss >> 20
        print_result(f"the idle watcher uses {cpu_percent:.1f}% of a core, and {memory_mb} MB")


def main(data: Path, count: int = 100_000):
    images = [make_png(seed, (16, 16)) for seed in range(DISTINCT_IMAGE_COUNT)]
    files = {f"{index // 1000}/{index}.png": images[index % len(images)] for index in range(count)}
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        with (
            S3Server.launch() as s3_server,
            FaultInjectingProxy(s3_server.port, REQUEST_DELAY_SECONDS) as proxy,
        ):
            os.environ.update(make_aws_environment(proxy.port))
            benchmark_source_types(data / "wang", s3_server, work_directory)
            benchmark_unchanged_bucket(files, s3_server, proxy, work_directory)
        benchmark_watcher(files, work_directory)


if __name__ == "__main__":
    run_benchmark(main)
