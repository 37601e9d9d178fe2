"""A soak test: 20,000 mixed requests from 32 clients on loopback, with every response checked.

An indexer and slow, idle and disconnecting clients run concurrently. Afterwards, one client's
latency is measured with and without the slow clients.
"""

import itertools
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.measuring import (
    SearchClient,
    measure_median_ms,
    print_result,
    read_memory_mb,
    run_benchmark,
)
from benchmarks.slow_clients import run_slow_clients
from harness.images import encode_image, make_noise_image, make_png, write_files
from harness.programs import ServerClient, run_cli, start_server

REQUEST_COUNT = 20_000
CLIENT_COUNT = 32
LATENCY_TEST_SECONDS = 30
MAX_UPLOAD_MB = 2
MAX_UPLOAD_BYTES = MAX_UPLOAD_MB << 20
STATIC_IMAGES = [make_png(seed) for seed in range(500)]
"""The indexed images that no client and no indexer changes."""
TOO_MANY_PIXELS = make_png(0, (2100, 2000))[:9000]
TOO_MANY_BYTES = bytes(MAX_UPLOAD_BYTES + 1)
REQUEST_WEIGHTS = {
    "search": 60,
    "corrupt": 8,
    "too many pixels": 3,
    "too many bytes": 2,
    "upload": 9,
    "delete": 8,
    "search upload": 10,
}


class RequestResult(NamedTuple):
    request_type: str
    status_code: int
    is_correct: bool


class SoakClient:
    """Sends random requests, and checks each response against its own uploads and deletions."""

    def __init__(self, http: httpx.Client, client_index: int):
        self._http = http
        self._rng = random.Random(client_index)
        self._unused_seeds = itertools.count(10**6 * (client_index + 1))
        self._ids_by_upload: dict[bytes, int | None] = {}  # None after a deletion.

    def send_random_request(self) -> RequestResult:
        [request_type] = self._rng.choices([*REQUEST_WEIGHTS], [*REQUEST_WEIGHTS.values()])
        if request_type in ("delete", "search upload") and not self._ids_by_upload:
            request_type = "upload"
        match request_type:
            case "upload":
                response, is_correct = self._upload_image()
            case "delete":
                response, is_correct = self._delete_upload()
            case "search upload":
                response, is_correct = self._search_upload()
            case "search":
                response, is_correct = self._search_static_image()
            case _:
                response, is_correct = self._search_invalid_image(request_type)
        return RequestResult(request_type, response.status_code, is_correct)

    def _upload_image(self):
        image = make_png(next(self._unused_seeds))
        response = self._http.post("/images", files={"file": image})
        self._ids_by_upload[image] = response.json().get("id")
        return response, response.status_code == 201

    def _delete_upload(self):
        stored_images = [image for image, image_id in self._ids_by_upload.items() if image_id]
        if not stored_images:
            response = self._http.delete("/images/0")
            return response, response.status_code == 404
        image = self._rng.choice(stored_images)
        response = self._http.delete(f"/images/{self._ids_by_upload[image]}")
        self._ids_by_upload[image] = None
        return response, response.status_code == 204

    def _search_upload(self):
        """An upload must be found at distance 0, unless it has been deleted."""
        image = self._rng.choice(list(self._ids_by_upload))
        response = self._http.post("/search", content=image)
        top_hit = response.json()["results"][0]
        exact_match_id = top_hit["id"] if top_hit["distance"] == 0 else None
        return response, exact_match_id == self._ids_by_upload[image]

    def _search_static_image(self):
        index = self._rng.randrange(len(STATIC_IMAGES))
        response = self._http.post("/search", files={"file": STATIC_IMAGES[index]})
        hits = response.json()["results"]
        actual = hits[0]["path"], hits[0]["distance"], len(hits)
        return response, actual == (f"static/{index}.png", 0, 16)

    def _search_invalid_image(self, request_type: str):
        body, expected_status = {
            "corrupt": (self._rng.choice(STATIC_IMAGES)[:900], 422),
            "too many pixels": (TOO_MANY_PIXELS, 413),
            "too many bytes": (TOO_MANY_BYTES, 413),
        }[request_type]
        response = self._http.post("/search", content=body)
        return response, response.status_code == expected_status


def run_client(url: str, client_index: int, results: list[RequestResult]):
    """Send this client's part of REQUEST_COUNT, and append each result to the shared list."""
    with httpx.Client(base_url=url, headers={"Authorization": "Bearer k"}, timeout=60) as http:
        client = SoakClient(http, client_index)
        for _ in range(REQUEST_COUNT // CLIENT_COUNT):
            results.append(client.send_random_request())


def run_indexer(image_directory: Path, collection_directory: Path, stop_event: threading.Event):
    """Rewrite 100 files and index them, until `stop_event` is set. Return the number of runs."""
    run_count = 0
    while not stop_event.is_set():
        run_count += 1
        seeds = {f"changing/{index}.png": 1000 + 100 * run_count + index for index in range(100)}
        run_cli("index", write_files(image_directory, seeds), collection=collection_directory)
        stop_event.wait(3)
    return run_count


def measure_p99_ms(server: ServerClient) -> float:
    """Measure an anonymous client, which shares its address and so its queue with the slow ones."""
    client, query_images = SearchClient(server.base_url.port), itertools.cycle(STATIC_IMAGES)
    durations_ms, deadline = [], time.monotonic() + LATENCY_TEST_SECONDS
    while time.monotonic() < deadline:
        durations_ms.append(measure_median_ms(client.search_image, [next(query_images)]))
    return statistics.quantiles(durations_ms, n=100)[-1]


def benchmark_single_client(server: ServerClient, large_image_id: int, generate_slow_load):
    idle_p99_ms, stop_event = measure_p99_ms(server), threading.Event()
    preview_ms = measure_median_ms(server.get, [f"/images/{large_image_id}/preview"] * 9)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(generate_slow_load, stop_event)
        try:
            loaded_p99_ms = measure_p99_ms(server)
        finally:
            stop_event.set()
    print_result(
        f"One client's p99: {idle_p99_ms:.1f} ms idle, {loaded_p99_ms:.1f} ms with slow clients."
    )
    print_result(f"With fair queuing it may wait for one of their previews: {preview_ms:.1f} ms.")


def main(encoder: str = "texture"):
    results: list[RequestResult] = []
    memory_samples_mb: list[int] = []
    stop_event = threading.Event()
    with tempfile.TemporaryDirectory() as work_directory:
        collection_directory = Path(work_directory, "collection")
        files = {f"static/{index}.png": image for index, image in enumerate(STATIC_IMAGES)}
        image_directory = write_files(Path(work_directory, "images"), files)
        run_cli("index", image_directory, "--encoder", encoder, collection=collection_directory)
        limits = {"max_upload_mb": MAX_UPLOAD_MB, "max_megapixels": 4, "queue_mb": 16}
        with (
            start_server(collection_directory, api_key="k", public=True, **limits) as server,
            ThreadPoolExecutor(CLIENT_COUNT + 2) as pool,
        ):
            large_image = encode_image(make_noise_image(1, (2000, 1900)), "JPEG")
            large_file = large_image.ljust(MAX_UPLOAD_BYTES, b"\0")
            large_image_id = server.post("/images", content=large_file).json()["id"]
            generate_slow_load = partial(
                run_slow_clients,
                server,
                large_image_id=large_image_id,
                query_image=STATIC_IMAGES[0],
                max_upload_bytes=MAX_UPLOAD_BYTES,
            )
            slow_load_future = pool.submit(generate_slow_load, stop_event)
            indexer_future = pool.submit(
                run_indexer, image_directory, collection_directory, stop_event
            )
            client_futures = [
                pool.submit(run_client, server.url, index, results) for index in range(CLIENT_COUNT)
            ]
            while not all(future.done() for future in client_futures):
                time.sleep(0.2)
                if len(results) >= (len(memory_samples_mb) + 1) * REQUEST_COUNT // 10:
                    memory_samples_mb.append(round(read_memory_mb(server.process)))
            stop_event.set()
            for future in client_futures:
                future.result()
            print_result(f"{len(results)} requests during {indexer_future.result()} indexer runs")
            print_result(f"and {slow_load_future.result()} connections of slow clients")
            benchmark_single_client(server, large_image_id, generate_slow_load)
            time.sleep(2)
            print_result(f"Idle memory afterwards: {read_memory_mb(server.process):.0f} MB")
    for (request_type, status_code, is_correct), count in sorted(Counter(results).items()):
        print_result(
            f"  {request_type} {status_code} {'correct' if is_correct else 'WRONG'}: {count}"
        )
    print_result(f"Memory after each tenth of the requests, in MB: {memory_samples_mb}")
    sys.exit(not all(result.is_correct for result in results))


if __name__ == "__main__":
    run_benchmark(main)
