"""Revalidation, redirects, TLS and proxies, against mock servers on loopback."""

import base64
import socket
import ssl
from types import SimpleNamespace

import pytest

from harness.images import make_png
from harness.web_server import MockProxy, MockWebServer
from serupa.indexer.sources import http_connection
from tests.support.collections import get_counts, index_images
from tests.support.manifests import index_private_urls, make_route, make_url_rows
from tests.support.programs import create_self_signed_certificate

OLD_DATE, NEW_DATE = "Mon, 01 Jan 2024 00:00:00 GMT", "Wed, 01 Jan 2025 00:00:00 GMT"


@pytest.fixture
def database_url():
    return None


@pytest.fixture
def tls_server(tmp_path, monkeypatch):
    """A server with an image at `/a`, whose certificate for 127.0.0.1 is trusted."""
    certificate, key = create_self_signed_certificate(tmp_path)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with MockWebServer(tls=tls_context) as web_server:
        web_server.routes["/a"] = make_png(1)
        yield web_server


def make_dated_route(image, date, downloads, *, repeats_date=False):
    """Answer as RFC 9110 specifies: with 304 unless the file is newer than the condition."""

    def send_file(request):
        if request.headers["If-Modified-Since"] in (date, NEW_DATE):
            request.send_reply(304, Last_Modified=date if repeats_date else None)
        else:
            downloads.extend([date] * (request.command == "GET"))
            request.send_reply(200, image, Last_Modified=date)

    return send_file


@pytest.mark.parametrize("repeats_date", [False, True])
def test_a_replacement_by_an_older_file_is_detected(
    collection, server, write_manifest, repeats_date
):
    downloads = []
    server.routes["/0"] = make_dated_route(
        make_png(0), NEW_DATE, downloads, repeats_date=repeats_date
    )
    index_private_urls(collection, write_manifest(*make_url_rows(3)))
    assert (get_counts(collection.index()), downloads) == ({}, [NEW_DATE])
    server.routes["/0"] = make_dated_route(make_png(9), OLD_DATE, [], repeats_date=repeats_date)
    assert get_counts(collection.index()) == {"changed": 1}


@pytest.mark.parametrize("validator", [{"ETag": '"1"'}, {"Last_Modified": OLD_DATE}])
def test_a_changed_redirect_is_detected(collection, server, write_manifest, validator):
    def send_file(request):
        if request.headers["If-None-Match"] or request.headers["If-Modified-Since"]:
            request.send_reply(304, **validator)
        else:
            request.send_reply(200, make_png(int(request.path[-2:])), **validator)

    server.routes |= dict.fromkeys(["/i?sig=1&v=20", "/i?sig=2&v=20", "/i?sig=2&v=21"], send_file)
    server.routes["/0"] = make_route(302, Location="/i?sig=1&v=20")
    index_private_urls(collection, write_manifest(*make_url_rows(3)))
    server.request_log.clear()
    server.routes["/0"] = make_route(302, Location="/i?sig=2&v=20")
    assert get_counts(collection.index()) == {}
    assert {status for _, status in server.request_log} == {302, 304}
    server.routes["/0"] = make_route(302, Location="/i?sig=2&v=21")
    assert get_counts(collection.index()) == {"changed": 1}


def test_unusual_urls_are_requested_as_a_browser_does(collection, server, write_manifest):
    server.routes = {
        "/moved": make_route(302, Location="/łódź 1.png".encode().decode("latin-1")),
        "/%C5%82%C3%B3d%C5%BA%201.png": make_png(0),
        "/50%_off%20sale.png?q=5%": make_png(1),
        "/100%.png": make_route(400),
        "/100%25.png": make_png(2),
    }
    manifest = write_manifest("@/moved", "@/50%_off%20sale.png?q=5%", "@/100%.png")
    assert get_counts(index_private_urls(collection, manifest)) == {"added": 3}


def test_status_522_is_retried_and_the_user_agent_is_set(
    collection, server, write_manifest, monkeypatch
):
    user_agents = []

    def fail_once(request):
        user_agents.append(request.headers["User-Agent"])
        request.send_reply(522 if len(user_agents) == 1 else 200, make_png(0))

    server.routes["/0"] = fail_once
    monkeypatch.setenv("SERUPA_USER_AGENT", "Archive/1.0 (it@archive.example)")
    assert get_counts(index_private_urls(collection, write_manifest("@/0"))) == {"added": 1}
    assert user_agents == ["Archive/1.0 (it@archive.example)"] * 2


@pytest.mark.programs
def test_a_dropped_tls_handshake_is_retried(collection, tls_server, write_manifest):
    def drop_handshake():
        del tls_server.get_request
        with socket.socket.accept(tls_server.socket)[0] as connection:
            connection.recv(1 << 16)
        raise ConnectionAbortedError

    tls_server.get_request = drop_handshake
    report = index_private_urls(collection, write_manifest(f"{tls_server.url}/a"))
    assert (report.added, "get_request" in vars(tls_server)) == (1, False)


@pytest.mark.programs
def test_https_proxy_is_used_unless_bypassed(collection, tls_server, write_manifest, monkeypatch):
    monkeypatch.setattr(http_connection, "is_public_address", "127.0.0.1".__eq__)
    with MockProxy(tls_server) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//user:p%40ss@"))
        report = index_images(collection, write_manifest(f"{tls_server.url}/a"))
        assert get_counts(report) == {"added": 1}
        credentials = f"Basic {base64.b64encode(b'user:p@ss').decode()}"
        assert proxy.request_log == [(tls_server.url.removeprefix("https://"), credentials)]
    with MockProxy(tls_server) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (collection.index().skipped, proxy.request_log) == (0, [])


def test_private_addresses_are_refused_behind_a_proxy(
    collection, server, write_manifest, monkeypatch
):
    resolve_address = socket.getaddrinfo

    def resolve_without_dns(host, *arguments, **options):
        return resolve_address(host, *arguments, **options, flags=socket.AI_NUMERICHOST)

    with MockProxy(server) as proxy:
        monkeypatch.setattr(http_connection, "socket", SimpleNamespace(**vars(socket)))
        monkeypatch.setattr(http_connection.socket, "getaddrinfo", resolve_without_dns)
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        manifest = write_manifest("@/0", "http://cdn.invalid/1", "https://intranet/2")
        assert index_images(collection, manifest).added == 0
        assert all("private address" in reason for reason in collection.list_skipped().values())
        assert proxy.request_log == []
        assert index_private_urls(collection, write_manifest("http://cdn.invalid/1")).added == 1
