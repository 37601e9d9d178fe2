"""Tests the service at its size and queue limits, at shutdown, and during concurrent indexing."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.images import make_png, write_files
from harness.programs import build_request_head, run_cli, send_raw_request, start_server, wait_until
from serupa.indexer.catalog.database import Catalog


@pytest.mark.slow
def test_upload_size_and_pixel_limits_give_413(indexed):
    with start_server(indexed, max_upload_mb=1, max_megapixels=1) as service:
        largest_body = make_png(1).ljust(1 << 20, b"\0")
        assert service.post("/search", files={"file": largest_body}).status_code == 200
        for request_options in (
            {"content": largest_body + b"\0"},
            {"files": {"file": largest_body + b"\0"}},
            {"content": iter([largest_body] * 3)},
        ):
            response = service.post("/search", **request_options)
            assert response.status_code == 413
            assert "SERUPA_MAX_UPLOAD_MB" in response.text
        assert service.post("/search", content=make_png(1, (1001, 1000))[:5000]).status_code == 413

        head = build_request_head("POST /search", Transfer_Encoding="chunked")
        unterminated_body = b"100000\r\n%b\r\n" % largest_body * 2
        with send_raw_request(service, head + unterminated_body) as connection:
            connection.settimeout(5)
            assert connection.recv(12) == b"HTTP/1.1 413"
        assert service.get_metric("serupa_queue_bytes") == 0


def test_query_image_is_not_written_to_disk(service, query):
    process = psutil.Process(service.process.pid)
    initial_written_bytes = process.io_counters().write_chars
    assert service.post("/search", files={"file": query.ljust(20 << 20, b"\0")}).status_code == 200
    assert process.io_counters().write_chars - initial_written_bytes < 1 << 20


@pytest.mark.slow
def test_full_queue_gives_503_while_probes_succeed(indexed, slow_image):
    with start_server(indexed, queue_requests=3) as service, ThreadPoolExecutor(12) as pool:
        futures = [pool.submit(service.post, "/search", content=slow_image) for _ in range(12)]
        wait_until(lambda: service.get_metric("serupa_queue_requests") == 3)
        assert service.get("/healthz").status_code == 200
        assert service.get("/readyz").status_code == 200
        assert not all(future.done() for future in futures)
        responses = [future.result() for future in futures]
    outcomes = {(item.status_code, item.headers.get("retry-after")) for item in responses}
    assert outcomes == {(200, None), (503, "1")}


@pytest.mark.slow
def test_exhausted_byte_budget_gives_503(indexed, query):
    incomplete_request = build_request_head("POST /search", Content_Length=10**6) + bytes(900_000)
    padded_query = query.ljust(500_000, b"\0")
    with start_server(indexed, max_upload_mb=1, queue_mb=1) as service:
        with send_raw_request(service, incomplete_request):
            wait_until(lambda: service.get_metric("serupa_queue_bytes") == 900_000)
            assert service.post("/search", content=padded_query).status_code == 503
        wait_until(lambda: service.get_metric("serupa_queue_bytes") == 0)
        assert service.search(padded_query)


@pytest.mark.slow
def test_sigterm_completes_in_flight_requests(collection_copy, slow_image):
    with start_server(collection_copy) as service, ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(service.search, slow_image) for _ in range(4)]

        def count_accepted_requests():
            queued_count = service.get_metric("serupa_queue_requests")
            return queued_count + sum(future.done() for future in futures)

        wait_until(lambda: count_accepted_requests() >= 4)
        service.process.terminate()
        assert [len(future.result()) for future in futures] == [16] * 4
        assert service.process.wait(20) == 0
    assert not (collection_copy / "catalog.sqlite-wal").exists()


@pytest.mark.slow
def test_concurrent_indexing_becomes_visible_without_failed_requests(images, tmp_path):
    directory = tmp_path / "collection"
    run_cli("index", images, "--encoder", "lbp", collection=directory)
    with start_server(directory) as service, ThreadPoolExecutor() as pool:
        write_files(images, {"new.png": 1})
        shutil.rmtree(images / "kawung")
        for flags in ([], ["--encoder", "ltp", "--reembed"], ["--regions", "--metric", "cosine"]):
            indexing = pool.submit(run_cli, "index", images, *flags, collection=directory)
            while not indexing.done():
                assert len(service.search(make_png(1))) == 16
                time.sleep(0.01)
            indexing.result()
            results = service.search(make_png(1), k=100)
            assert (results[0]["path"], results[0]["distance"], len(results)) == ("new.png", 0, 41)
        info = service.get("/collection").json()
        assert (info["encoder"], info["regions"]) == ("ltp", True)

        shutil.rmtree(directory)
        run_cli("index", images / "parang", "--encoder", "lbp", collection=directory)
        wait_until(lambda: service.get("/collection").json().get("images") == 8, 2)
        assert len(service.search(make_png(1))) == 8


@pytest.mark.slow
def test_writes_blocked_on_the_catalog_do_not_block_searches(collection_copy, query):
    with start_server(collection_copy, api_key="k") as service, ThreadPoolExecutor(20) as pool:
        with Catalog(collection_copy) as catalog, catalog.write_transaction():
            futures = [pool.submit(service.delete, f"/images/{n}") for n in range(1, 21)]
            wait_until(lambda: service.get_metric("serupa_queue_requests") == 20)
            assert len(service.search(query, k=100)) == 48
        assert {future.result().status_code for future in futures} == {204}
