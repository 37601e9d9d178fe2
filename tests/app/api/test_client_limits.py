"""Tests the limits on clients that are slow, idle or disconnected, or send oversized requests."""

import json
import select
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from harness.images import make_png
from harness.programs import (
    PROJECT_ROOT,
    build_request_head,
    send_raw_request,
    start_server,
    wait_until,
)
from serupa.app.api.timeouts import DEFAULT_TIMEOUTS

AUTH_HEADERS = {"Authorization": "Bearer k"}
LARGE_FILE_BYTES = 12 << 20


def get_rss_megabytes(service):
    return psutil.Process(service.process.pid).memory_info().rss >> 20


def is_closed(connection):
    """Discard the pending data, and return whether the server has closed `connection`."""
    connection.setblocking(False)
    try:
        while connection.recv(1 << 16):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


def make_large_file():
    return make_png(1).ljust(LARGE_FILE_BYTES, b"x")


def upload_large_file(service):
    """Store a file that exceeds the socket buffers, and return its signed URL."""
    return service.post("/images", content=make_large_file()).json()["file_url"]


def start_stalled_download(service, url):
    return send_raw_request(service, build_request_head(f"GET {url}"), small_window=True)


# Request heads


@pytest.mark.parametrize(
    "head",
    [
        build_request_head("GET /healthz", X="x" * 70_000),
        build_request_head(f"GET /healthz?{'x' * 70_000}"),
        build_request_head("GET /healthz", **{f"X{n}": 1 for n in range(200)}),
        build_request_head("GET /healthz")[:-2] + b"X: " + b"x" * (30 << 20),
    ],
    ids=["long-header", "long-url", "many-headers", "unterminated-header"],
)
def test_oversized_request_head_gets_431(service, head):
    initial_rss = get_rss_megabytes(service)
    with send_raw_request(service, head) as connection:
        response = connection.makefile("rb").read()
    assert json.loads(response.partition(b"\r\n\r\n")[2])["status"] == 431
    assert get_rss_megabytes(service) - initial_rss < 10
    assert service.get("/healthz", headers={"X": "x" * 60_000}).is_success


@pytest.mark.parametrize(
    "data",
    [
        build_request_head("POST /search", Transfer_Encoding="chunked")
        + b"0\r\n"
        + b"X: x\r\n" * 50_000,
        build_request_head("GET /images") * 5000,
    ],
    ids=["trailers", "pipelined-requests"],
)
def test_excess_trailers_or_pipelining_close_the_connection(service, data):
    with suppress(ConnectionError), send_raw_request(service, data) as connection:
        wait_until(lambda: is_closed(connection), 4)


def test_short_pipeline_is_served(service):
    last_request = build_request_head("GET /readyz", Connection="close")
    pipeline = build_request_head("GET /healthz") * 2 + last_request
    with send_raw_request(service, pipeline) as connection:
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 3


def test_query_parameter_count_is_limited(service):
    query_string = "&".join(map(str, range(9000)))
    assert "800" in service.get(f"/images?{query_string}").json()["detail"]


def test_http2_upgrade_is_ignored_and_the_body_is_read(service, query):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for _ in range(2):
        response = service.post("/search", content=query.ljust(99_000, b"\0"), headers=headers)
        assert response.json()["results"][0]["distance"] == 0


# Timeouts and the connection limit


@pytest.mark.slow
def test_idle_connections_are_evicted_at_the_connection_limit(indexed, query):
    resource = pytest.importorskip("resource")
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    with (
        start_server(indexed, process_options=options, timeouts={"request_head": 600}) as service,
        ExitStack() as stack,
    ):
        for _ in range(300):
            stack.enter_context(send_raw_request(service, b""))
        assert len(service.search(query)) == 16


@pytest.mark.slow
def test_idle_and_slow_clients_time_out(indexed):
    timeouts = {"request_head": 0.5, "body_grace": 0.5, "poll_interval": 0.1}
    incomplete_request = build_request_head("POST /search", Content_Length=99_000) + bytes(90_000)
    with (
        start_server(indexed, timeouts=timeouts) as service,
        send_raw_request(service, b"") as idle,
        send_raw_request(service, b"GET /") as slow_head,
        send_raw_request(service, incomplete_request) as slow_body,
    ):

        def send_byte_and_check_timeouts():
            for connection in (slow_head, slow_body):
                with suppress(ConnectionError):
                    connection.sendall(b"x")
            has_response = select.select([slow_body], [], [], 0)[0]
            return has_response and is_closed(idle) and is_closed(slow_head)

        wait_until(send_byte_and_check_timeouts, 4)
        assert slow_body.recv(12) == b"HTTP/1.1 408"


@pytest.mark.slow
def test_draining_a_rejected_body_times_out(indexed):
    head = build_request_head("POST /images", Content_Length=99_000)
    with (
        start_server(indexed, timeouts={"body_drain": 0.2, "poll_interval": 0.1}) as service,
        send_raw_request(service, head) as connection,
    ):
        assert connection.recv(12) == b"HTTP/1.1 403"
        wait_until(lambda: is_closed(connection), 3)


@pytest.mark.slow
def test_unread_response_times_out(collection_copy):
    timeouts = {"response_stall": 0.2, "poll_interval": 0.1}
    with (
        start_server(collection_copy, api_key="k", timeouts=timeouts) as service,
        start_stalled_download(service, upload_large_file(service)),
    ):
        wait_until(lambda: "/file" in service.log_path.read_text(), 3)


def test_default_timeouts_match_the_documented_limits():
    timeouts = DEFAULT_TIMEOUTS
    documentation = (PROJECT_ROOT / "docs/deployment.md").read_text()
    assert f"128 headers, within {timeouts.request_head} seconds" in documentation
    assert f"with {timeouts.body_grace} seconds' grace" in documentation
    assert f"64 kB a second for {timeouts.eviction_grace} seconds" in documentation
    assert f"dropped for {timeouts.body_drain} seconds" in documentation
    assert f"{timeouts.response_stall} seconds without progress" in documentation


# Request bodies


@pytest.mark.slow
def test_incomplete_bodies_block_neither_authenticated_nor_small_requests(collection_copy, query):
    largest_body = query.ljust(1 << 20, b"\0")
    partial_body = largest_body[:-9]
    incomplete_request = build_request_head("POST /search", Content_Length=1 << 20) + partial_body
    limits = {"max_upload_mb": 1, "queue_mb": 4, "timeouts": {"eviction_grace": 60}}
    with (
        start_server(collection_copy, api_key="k", public=True, **limits) as service,
        httpx.Client(base_url=service.url) as anonymous,
        ExitStack() as stack,
    ):
        for _ in range(2):
            stack.enter_context(send_raw_request(service, incomplete_request))
        wait_until(lambda: service.get_metric("serupa_queue_bytes") == 2 * len(partial_body))
        for _ in range(2):
            connection = stack.enter_context(send_raw_request(service, incomplete_request))
            assert connection.recv(12) == b"HTTP/1.1 503"
        assert service.get_metric("serupa_queue_bytes") == 2 * len(partial_body)
        assert service.post("/images", content=largest_body).status_code == 201
        assert anonymous.post("/search", content=query).status_code == 200


@pytest.mark.slow
def test_slow_bodies_of_any_size_are_evicted(indexed, query):
    limits = {"max_upload_mb": 1, "queue_mb": 1, "timeouts": {"eviction_grace": 0}}
    incomplete_request = build_request_head("POST /search", Content_Length=120_000) + bytes(100_000)
    with start_server(indexed, **limits) as service, ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(send_raw_request(service, incomplete_request))
        wait_until(lambda: service.get_metric("serupa_queue_bytes") == 1_000_000)
        assert service.search(query.ljust(900_000, b"\0"))


@pytest.mark.parametrize(
    "body",
    [
        b'{"vector":[' + b"[]," * 340_000 + b"[]]}",
        b'{"vector":[' + b'"",' * 30_000 + b"0]}",
        b'{"vector":' + b"[" * 500_000,
        json.dumps({f"k{n}": 0 for n in range(30_000)}).encode(),
    ],
    ids=["many-lists", "many-strings", "deep-nesting", "many-keys"],
)
def test_invalid_vector_is_rejected_with_bounded_memory(service, body):
    initial_rss = get_rss_megabytes(service)
    assert service.post("/search/vector", content=body).status_code == 422
    assert get_rss_megabytes(service) - initial_rss < 20


@pytest.mark.slow
@pytest.mark.parametrize(("headers", "expected_status"), [({}, 401), (AUTH_HEADERS, 413)])
def test_client_that_sends_its_whole_body_first_receives_the_error(
    indexed, headers, expected_status
):
    with start_server(indexed, api_key="k", max_upload_mb=1) as service:
        for _ in range(5):
            request = urllib.request.Request(f"{service.url}/search", bytes(20 << 20), headers)
            with pytest.raises(urllib.error.HTTPError) as error:
                urllib.request.urlopen(request)
            assert error.value.code == json.load(error.value)["status"] == expected_status


def test_truncated_form_is_rejected(service, query):
    request = service.build_request("POST", "/search", files={"file": query})
    headers = {"Content-Type": request.headers["content-type"]}
    response = service.post("/search", content=request.read()[:-9], headers=headers)
    assert "form is truncated" in response.text


# Responses


@pytest.mark.slow
def test_stalled_and_cancelled_downloads_leak_no_memory_or_descriptors(collection_copy):
    with start_server(collection_copy, api_key="k") as service:
        large_url = upload_large_file(service)
        assert service.get(large_url).content == make_large_file()
        process = psutil.Process(service.process.pid)
        initial_rss, initial_fd_count = get_rss_megabytes(service), process.num_fds()
        with ExitStack() as stack:
            for _ in range(20):
                stack.enter_context(start_stalled_download(service, large_url)).recv(99)
            small_url = service.get("/images/1").json()["file_url"]
            for url in (large_url, small_url) * 50:
                with send_raw_request(service, build_request_head(f"GET {url}")) as connection:
                    connection.recv(99)
            assert get_rss_megabytes(service) - initial_rss < 60
        max_fd_count = initial_fd_count + 16  # The catalog's connection pool may have grown.
        wait_until(
            lambda: process.num_fds() <= max_fd_count and len(process.net_connections()) <= 2
        )
        assert "Traceback" not in service.log_path.read_text()


@pytest.mark.slow
def test_stalled_downloads_are_aborted_at_the_unsent_byte_limit(collection_copy):
    with start_server(collection_copy, api_key="k", queue_mb=2) as service, ExitStack() as stack:
        url = upload_large_file(service)
        for _ in range(20):
            stack.enter_context(start_stalled_download(service, url))
        wait_until(lambda: service.log_path.read_text().count("/file") >= 12, 10)
        assert len(service.get(url).content) == LARGE_FILE_BYTES


# Scheduling


@pytest.mark.slow
def test_anonymous_clients_cannot_starve_an_authenticated_client(indexed, query, slow_image):
    with (
        start_server(indexed, api_key="k", public=True, queue_requests=24) as service,
        httpx.Client(base_url=service.url, timeout=60) as anonymous,
        ThreadPoolExecutor(30) as pool,
    ):
        futures = [pool.submit(anonymous.post, "/search", content=slow_image) for _ in range(30)]
        wait_until(lambda: service.get_metric("serupa_queue_requests") == 12)
        assert len(service.search(query)) == 16
        assert service.get_metric("serupa_queue_requests") > 3
        assert {future.result().status_code for future in futures} == {200, 503}


@pytest.mark.slow
def test_disconnect_cancels_queued_work(collection_copy, query, slow_image):
    with start_server(collection_copy, api_key="k") as service:
        preview_url = service.post("/images", content=slow_image).json()["preview_url"]
        process = psutil.Process(service.process.pid)

        def measure_cpu_seconds(action):
            initial_seconds = sum(process.cpu_times()[:2])
            action()
            wait_until(lambda: service.get_metric("serupa_queue_requests") == 0)
            service.search(query)
            return sum(process.cpu_times()[:2]) - initial_seconds

        def send_requests_and_disconnect():
            head = build_request_head(
                "POST /search", Content_Length=len(slow_image), **AUTH_HEADERS
            )
            requests = [build_request_head(f"GET {preview_url}"), head + slow_image] * 20
            connections = [send_raw_request(service, request) for request in requests]
            wait_until(lambda: service.get_metric("serupa_queue_requests") > 30)
            for connection in connections:
                connection.close()

        cancelled_seconds = measure_cpu_seconds(send_requests_and_disconnect)
        single_request_seconds = measure_cpu_seconds(lambda: service.get(preview_url))
        assert cancelled_seconds < 15 * single_request_seconds
