"""The overhead of Ray and PostgreSQL, on one machine with the same cores. Needs the `dev` extra."""

import tempfile
from pathlib import Path

from benchmarks.measuring import (
    list_jpeg_files,
    measure_latency_ms,
    measure_serupa,
    measure_throughput,
    print_result,
    run_benchmark,
)
from harness.cluster import start_ray_cluster
from harness.postgres import PostgresServer
from harness.programs import start_server


def main(images: Path):
    files = list_jpeg_files(images)
    query_images = [file.read_bytes() for file in files[::5]]
    index_command = "index", images, "--encoder", "general"
    with tempfile.TemporaryDirectory() as work_directory, PostgresServer.launch() as postgres:
        for name, database_url in (("SQLite", None), ("PostgreSQL", postgres.create_database())):
            directory = Path(work_directory, name)
            seconds, _ = measure_serupa(
                *index_command, collection=directory, database_url=database_url
            )
            with start_server(directory, database_url=database_url) as client:
                throughput = measure_throughput(client.base_url.port, query_images)
                latency_ms = measure_latency_ms(client.base_url.port, query_images)
            print_result(
                f"{name}: index {len(files) / seconds:.0f} images/s; search {throughput:.0f}/s, "
                f"single client {latency_ms:.1f} ms"
            )
        with start_ray_cluster() as cluster:
            directory = Path(work_directory, "ray")
            seconds, _ = measure_serupa(
                *index_command, "--ray", cluster.address, collection=directory
            )
        print_result(f"Ray, two nodes of one core: index {len(files) / seconds:.0f} images/s")


if __name__ == "__main__":
    run_benchmark(main)
