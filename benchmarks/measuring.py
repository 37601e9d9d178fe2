"""Shared helpers: timing commands and requests, reading memory use, and running a benchmark."""

import http.client
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import psutil
import typer

from harness.programs import SERUPA_EXECUTABLE, make_environment, wait_until

_MEMORY_SAMPLE_INTERVAL_SECONDS = 0.05


class CommandMeasurement(NamedTuple):
    seconds: float
    peak_mb: float


def measure_command(*command, env=None) -> CommandMeasurement:
    """Run `command`, and return its wall time and its sampled peak resident memory."""
    os.sync()  # Otherwise this command would wait for the previous one's disk writes.
    start_time, peak_mb = time.perf_counter(), 0.0
    with (
        subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=env) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        exit_future = pool.submit(lambda: (process.wait(), time.perf_counter()))
        while not wait([exit_future], timeout=_MEMORY_SAMPLE_INTERVAL_SECONDS).done:
            peak_mb = max(peak_mb, _read_status_mb(process, "VmHWM"))
    exit_code, end_time = exit_future.result()
    assert exit_code == 0, f"{command} exited with code {exit_code}"
    return CommandMeasurement(end_time - start_time, peak_mb)


def measure_serupa(*arguments, **settings) -> CommandMeasurement:
    """Measure a `serupa` command. Each of `settings` becomes a SERUPA_* variable."""
    return measure_command(SERUPA_EXECUTABLE, *arguments, env=make_environment(**settings))


def _read_status_mb(process: subprocess.Popen, field: str) -> float:
    """Return `field` of /proc/PID/status in MB, or 0 if `process` has exited."""
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith(field):
                return int(line.split()[1]) * 1024 / 1e6
    return 0


def read_memory_mb(process: subprocess.Popen) -> float:
    """Return the current resident memory of `process`."""
    return _read_status_mb(process, "VmRSS")


def wait_for_startup_tasks(server_process: subprocess.Popen) -> None:
    """Wait until a new server is idle. It starts by checking the catalog in the background."""
    process = psutil.Process(server_process.pid)
    wait_until(lambda: process.cpu_percent(0.5) < 20, 300)


def list_jpeg_files(directory) -> list[Path]:
    return sorted(Path(directory).rglob("*.jpg"))


def get_directory_size_mb(directory) -> float:
    """Return the total size of the entries directly in `directory`."""
    return sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6


def measure_median_ms(function, arguments) -> float:
    """Call `function` with each of `arguments`, and return the median duration."""
    durations_ms = []
    for argument in arguments:
        start_time = time.perf_counter()
        function(argument)
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(durations_ms)


class SearchClient:
    """A minimal HTTP client, since it shares the CPU cores with the server that it measures."""

    def __init__(self, port):
        self._connection = http.client.HTTPConnection("127.0.0.1", port)

    def search_image(self, image: bytes) -> None:
        head = b'--part\r\nContent-Disposition: form-data; name="file"; filename="q.jpg"\r\n\r\n'
        headers = {"Content-Type": "multipart/form-data; boundary=part"}
        self._send_request("POST", "/search", head + image + b"\r\n--part--\r\n", headers)

    def search_text(self, text: str) -> None:
        self._send_request("GET", f"/search?text={quote(text)}")

    def _send_request(self, *request):
        self._connection.request(*request)
        response = self._connection.getresponse()
        body = response.read()
        assert response.status == 200, body


def measure_latency_ms(port, query_images) -> float:
    """Return the median latency of image searches from a single client."""
    return measure_median_ms(SearchClient(port).search_image, query_images)


def measure_throughput(port, query_images, client_count=8) -> float:
    """Return the image searches per second of `client_count` concurrent clients."""
    partitions = [query_images[index::client_count] for index in range(client_count)]
    start_time = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(lambda partition: measure_latency_ms(port, partition), partitions))
    return len(query_images) / (time.perf_counter() - start_time)


def print_result(text: str) -> None:
    print(text, flush=True)


def run_benchmark(main) -> None:
    """Run `main` as a command, with its parameters as options and its module docstring as help."""
    main.__doc__ = main.__globals__["__doc__"]
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
