"""URL manifest sources, against mock web servers on loopback."""

import pickle
import ssl
import time

import pytest

from harness.images import make_png
from harness.programs import run_cli, start_server
from harness.web_server import MockWebServer
from serupa.collection import Collection
from serupa.errors import SerupaError
from serupa.indexer.sources import http_client, http_connection
from serupa.indexer.sources.file_reader import open_source_file
from serupa.indexer.sources.scan import SourceMap
from serupa.indexer.sources.source import UNKNOWN_VERSION, SourceConfig, SourceType
from serupa.messages import Interface, format_message
from tests.support.collections import get_counts, get_images_by_path, index_images
from tests.support.manifests import index_private_urls, make_route, make_url_rows
from tests.support.programs import create_self_signed_certificate


@pytest.fixture
def collection(tmp_path):
    with Collection(tmp_path / "collection") as empty_collection:
        yield empty_collection


def test_manifest_columns_become_keys_labels_and_fields(collection, server, write_manifest):
    server.routes["/w_3,h_2;a.png"] = make_png(20)
    rows = ['"@/0, @/1",A,hat,http://page', '"@/w_3,h_2;a.png",B,,', "@/2,C,,", "@/2,D,,", ",E,,"]
    manifest = write_manifest(*rows, header="Image_Link,sku,label,url")
    assert get_counts(index_private_urls(collection, manifest, key_column="sku")) == {"added": 5}
    assert {
        image.key: (image.path.removeprefix(server.url), image.label)
        for image in collection.images()
    } == {
        "A": ("/0", "hat"),
        "A~2": ("/1", "hat"),
        "B": ("/w_3,h_2;a.png", None),
        "C": ("/2#C", None),
        "D": ("/2#D", None),
    }
    assert collection.get(key="A").metadata == {"sku": "A", "url": "http://page"}
    assert collection.search(make_png(20))[0].key == "B"
    assert collection.duplicates() == []


@pytest.mark.parametrize("has_etags", [True, False])
def test_later_runs_revalidate_urls_and_apply_changes(
    collection, server, write_manifest, has_etags
):
    server.has_etags, server.delay_seconds = has_etags, 0.02
    report = index_private_urls(collection, write_manifest(*make_url_rows(12)))
    assert get_counts(report) == {"added": 12}
    assert (len(server.request_log), server.peak_concurrency) == (12, 4)
    server.request_log.clear()
    revision = collection.get_info().revision
    assert get_counts(index_images(collection, [])) == {}
    assert [status for _, status in server.request_log] == [304 if has_etags else 200] * 12
    assert collection.get_info().revision == revision

    original_records = get_images_by_path(collection)
    server.routes |= {"/0": make_png(30), "/1?signature=2": make_png(1), "/new": make_png(31)}
    rows = "@/0", "@/1?signature=2", "@/new", *make_url_rows(11)[2:]
    report = index_private_urls(collection, write_manifest(*rows, name="updated.csv"))
    assert get_counts(report) == {"added": 1, "changed": 1, "moved": 1, "removed": 1}
    moved_record = get_images_by_path(collection)[f"{server.url}/1?signature=2"]
    assert moved_record.id == original_records[f"{server.url}/1"].id
    report = index_images(collection, write_manifest("@/0", name="updated.csv"))
    assert "more than half" in report.withheld
    with pytest.raises(SerupaError, match="has none of"):
        index_images(collection, write_manifest("@/other", name="unrelated.csv"))


def test_a_failed_download_is_reported_and_keeps_its_image(collection, server, write_manifest):
    def send_unbounded_body(request):
        request.send_reply(200, Content_Length=None)
        while True:
            request.wfile.write(bytes(1 << 16))

    manifest = write_manifest(*make_url_rows(12))
    index_private_urls(collection, manifest, max_download_mb=1)
    working_routes = dict(server.routes)
    routes_by_expected_error = {
        "status 404": None,
        "status 500": make_route(500),
        "(text/html) is not": make_route(200, b"Closed", Content_Type="text/html"),
        "exceeds 1 MB": send_unbounded_body,
        "exceeds 1 MB;": make_route(200, Content_Length=2 << 20),
        "IncompleteRead": make_route(
            200, make_png(1)[:99], Content_Length=5000, Connection="close"
        ),
        "more than 5 times": lambda request: request.send_reply(302, Location=request.path),
        "Only absolute http": make_route(302, Location="file:///a.png"),
    }
    for number, route in enumerate(routes_by_expected_error.values()):
        server.routes[f"/{number}"] = route
    for _ in range(2):
        report = index_images(collection, manifest)
        assert get_counts(report) == {"withheld": "8 of the 12 downloads of feed failed."}
        reasons = collection.list_skipped().values()
        for expected_error, reason in zip(routes_by_expected_error, reasons, strict=True):
            assert expected_error in reason
        assert collection.get_info().images == 12
    assert server.request_log.count(("/1", 500)) == 2 * 3
    assert index_images(collection, manifest, prune=True).removed == 1
    server.routes = working_routes
    assert get_counts(index_images(collection, manifest)) == {"added": 1}
    assert collection.list_skipped() == {}


@pytest.mark.parametrize(
    ("allow_private", "expected_text"),
    [(False, "pass --allow-private."), (True, "raise SERUPA_MAX_UPLOAD_MB to")],
)
def test_a_file_error_keeps_its_option_references(server, allow_private, expected_text):
    server.routes["/large"] = make_route(200, Content_Length=2 << 20)
    config = SourceConfig("feed", b"", SourceType.URL_MANIFEST, b"", allow_private, 1)
    url = f"{server.url}/large".encode()
    result = open_source_file(SourceMap.from_configs([config]), url, UNKNOWN_VERSION)
    result = pickle.loads(pickle.dumps(result))  # As when a Ray task returns it.
    assert expected_text in format_message(result.error_message, Interface.CLI)


def test_failing_urls_do_not_starve_a_new_url(collection, server, write_manifest):
    index_private_urls(collection, write_manifest(*make_url_rows(12)))
    server.routes = dict.fromkeys(server.routes, make_route(500)) | {"/z": make_png(60)}
    assert index_images(collection, write_manifest(*make_url_rows(12), "@/z")).added == 1


def test_the_edits_of_a_key_survive_until_its_new_url_works(collection, server, write_manifest):
    def index_with_last_url(url):
        manifest = write_manifest("@/0,A,1", "@/0/back,B,", f"{url},C,3", header="url,sku,stock")
        return index_private_urls(collection, manifest, key_column="sku")

    server.routes["/0/back"] = make_png(61)
    index_with_last_url("@/2")
    assert collection.get(key="B").metadata == {"sku": "B"}
    collection.edit(key="C", metadata={"stock": "edited"})
    assert get_counts(index_with_last_url("@/missing")) == {}
    assert collection.get(key="C").path == f"{server.url}/2"
    assert get_counts(index_with_last_url("@/3")) == {"changed": 1}
    assert collection.get(key="C").metadata["stock"] == "edited"


def test_retry_after_is_honored_up_to_a_limit(collection, server, write_manifest):
    request_times = []

    def throttle_first_request(request):
        request_times.append(time.monotonic())
        if len(request_times) == 1:
            request.send_reply(429, Retry_After=1)
        else:
            request.send_reply(200, make_png(40))

    server.routes["/0"] = throttle_first_request
    assert get_counts(index_private_urls(collection, write_manifest("@/0"))) == {"added": 1}
    assert request_times[1] - request_times[0] >= 1
    server.routes = dict.fromkeys(server.routes, make_route(503, Retry_After=3600))
    server.request_log.clear()
    report = index_private_urls(collection, write_manifest(*make_url_rows(12)))
    assert "12 of the 12" in report.withheld
    assert len(server.request_log) <= 4
    assert all("are suspended" in reason for reason in collection.list_skipped().values())


def test_an_unresponsive_or_slow_host_times_out(server):
    def send_bytes_slowly(request):
        while True:
            request.wfile.write(b"x")
            time.sleep(0.05)

    def send_slow_body(request):
        request.send_reply(200, Content_Length=None)
        send_bytes_slowly(request)

    def send_slow_headers(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
        send_bytes_slowly(request)

    server.routes = {
        "/unresponsive": lambda _: time.sleep(2),
        "/slow-body": send_slow_body,
        "/slow-headers": send_slow_headers,
    }
    client = http_client.HttpClient(
        allow_private=True,
        socket_timeout_seconds=0.3,
        body_timeout_seconds=0.3,
        retry_enabled=False,
    )
    for path in server.routes:
        with pytest.raises(SerupaError, match="timed out"):
            client.send(
                http_client.HttpRequest(server.url + path), lambda response: response.read()
            )


def test_private_addresses_require_allow_private(collection, server, write_manifest, monkeypatch):
    host = f"localhost:{server.server_port}"
    manifest = write_manifest("@/0", f"http://user:hunter2@{host}/1", f"ftp://{host}/a", "/a.png")
    assert index_images(collection, manifest).added == 0
    reasons = collection.list_skipped()
    assert sum("private address" in reason for reason in reasons.values()) == 2
    assert sum("Only absolute http" in reason for reason in reasons.values()) == 2
    assert server.request_log == []
    assert "hunter2" not in str(reasons)

    monkeypatch.setattr(http_connection, "is_public_address", "127.0.0.1".__eq__)
    with MockWebServer("127.0.0.2") as private_server:
        server.routes["/1"] = make_route(302, Location=f"{private_server.url}/secret")
        server.routes["/2"] = make_route(301, Location="/3")
        report = index_images(collection, write_manifest(*make_url_rows(3)))
        assert get_counts(report) == {"added": 2}
        assert "127.0.0.2 is a private" in collection.list_skipped()[f"{server.url}/1"]
        assert private_server.request_log == []


def test_only_global_unicast_addresses_are_public():
    private = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
        168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1
        ::ffff:10.0.0.1 ::127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1::"""
    public = "8.8.8.8 172.32.0.1 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::808:808"
    addresses = f"{private} {public}".split()
    assert list(filter(http_connection.is_public_address, addresses)) == public.split()


@pytest.mark.programs
def test_tls_certificates_are_verified(collection, write_manifest, tmp_path, monkeypatch):
    certificate, key = create_self_signed_certificate(tmp_path)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate, key)
    monkeypatch.setattr(http_connection, "is_public_address", "127.0.0.1".__eq__)
    with MockWebServer(tls=tls_context) as tls_server:
        tls_server.routes["/a"] = make_png(1)
        assert index_images(collection, write_manifest(f"{tls_server.url}/a")).added == 0
        assert "CERTIFICATE_VERIFY_FAILED" in str(collection.list_skipped())
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert get_counts(index_images(collection, [])) == {"added": 1}


@pytest.mark.slow
def test_the_service_fetches_no_client_url_and_hides_urls_from_anonymous_clients(
    server, write_manifest, tmp_path
):
    server.routes["/a%20b.png?token=secret"] = make_png(50)
    manifest, directory = write_manifest("@/a%20b.png?token=secret"), tmp_path / "collection"
    run_cli("index", manifest, "--allow-private", "--encoder", "lbp", collection=directory)
    with start_server(directory, api_key="k", public=True) as service:
        assert service.get("/images/1").json()["path"] == f"{server.url}/a%20b.png?token=secret"
        assert service.get("/images/1/file").content == make_png(50)
        server.request_log.clear()
        assert service.post("/search", content=f"{server.url}/1").is_client_error
        assert service.post("/images", json={"url": f"{server.url}/1"}).is_client_error
        assert server.request_log == []

        del service.headers["Authorization"]
        record = service.get("/images/1").json()
        assert (record["path"], record["source"]) == ("a b.png", None)
        assert service.get("/images?name=token=s").json()["images"] == []
        response = service.post("/search", content=make_png(50), headers={"Accept": "text/csv"})
        assert "a b.png" in response.text
        assert "secret" not in response.text
