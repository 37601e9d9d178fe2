"""Tests keys, signed URLs, anonymous access and the checks of the Host and proxy headers."""

import os
import time
from unittest import mock

import httpx
import psutil
import pytest
import yaml

from harness.programs import (
    PROJECT_ROOT,
    build_request_head,
    run_cli,
    send_raw_request,
    start_server,
)
from serupa.app.api.auth import AccessPolicy, check_bind_address
from serupa.app.settings import Settings

READ_PATHS = [
    "/collection",
    "/images",
    "/images/1",
    "/images/1/similar",
    "/images/1/thumbnail",
    "/images/1/preview",
    "/docs",
    "/openapi.json",
]
PRIVATE_PATHS = ["/images/1/file", "/metrics"]
UNRESTRICTED_PATHS = ["/", "/static/main.js", "/healthz", "/readyz"]


@pytest.fixture(scope="module")
def authenticated(indexed):
    """A client with the API key, of a server that requires it."""
    with start_server(indexed, api_key="k") as client:
        yield client


@pytest.fixture
def anonymous(authenticated):
    """A client of the same server, without the key."""
    with httpx.Client(base_url=authenticated.url) as client:
        yield client


def get_status_codes(client, paths):
    return {client.get(path).status_code for path in paths}


def test_default_bind_address_is_loopback(service):
    connections = psutil.Process(service.process.pid).net_connections()
    assert [item.laddr.ip for item in connections if item.status == "LISTEN"] == ["127.0.0.1"]


@pytest.mark.parametrize("host", ["localhost:1", "[::1]:8000", "LOCALHOST"])
def test_loopback_host_header_is_allowed_by_default(service, host):
    assert service.get("/collection", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["rebound.example", "localhost.example", "localhost@x.example"])
def test_other_host_header_is_rejected_by_default(service, host):
    response = service.get("/collection", headers={"Host": host})
    assert response.status_code == 400
    assert "SERUPA_ALLOWED_HOSTS" in response.text


def test_service_is_read_only_by_default(service, query):
    assert get_status_codes(service, READ_PATHS + PRIVATE_PATHS + UNRESTRICTED_PATHS) == {200}
    for response in (
        service.post("/images", content=query),
        service.delete("/images/1", headers={"Authorization": "Bearer"}),
    ):
        assert response.status_code == 403
        assert "SERUPA_API_KEY" in response.text


def test_cross_origin_reads_are_blocked_by_default(service):
    headers = service.get("/images/1/thumbnail", headers={"Origin": "http://site.example"}).headers
    assert "access-control-allow-origin" not in headers
    assert headers["cross-origin-resource-policy"] == "same-site"


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP", "Via"])
def test_proxied_request_is_rejected_by_default(service, header):
    for path in ("/images/1/file", "/images/1/preview", "/images"):
        response = service.get(path, headers={header: "192.0.2.1"})
        assert response.status_code == 403
        assert "SERUPA_API_KEY" in response.text
    assert service.get("/readyz", headers={header: "192.0.2.1"}).is_success


@pytest.mark.slow
def test_non_loopback_bind_address_requires_key_or_public(indexed):
    result = run_cli(
        "serve", "--host", "0.0.0.0", expect_success=False, collection=indexed, api_key=""
    )
    assert "SERUPA_API_KEY" in result.stderr
    assert "SERUPA_PUBLIC" in result.stderr


@pytest.mark.slow
def test_read_key_must_differ_from_api_key():
    result = run_cli("serve", expect_success=False, api_key="k", read_key="k")
    assert "SERUPA_READ_KEY" in result.stderr


def test_configured_key_is_required_except_on_unrestricted_routes(authenticated, anonymous, query):
    assert get_status_codes(authenticated, READ_PATHS + PRIVATE_PATHS) == {200}
    assert get_status_codes(anonymous, UNRESTRICTED_PATHS) == {200}
    unknown_paths = ["/static/%2e%2e%2fimages", "/no-such-route"]
    assert get_status_codes(anonymous, READ_PATHS + PRIVATE_PATHS + unknown_paths) == {401}
    assert anonymous.post("/search", content=query).status_code == 401


def test_signed_url_authorizes_only_its_path_until_it_expires(authenticated, anonymous):
    signed_url = authenticated.get("/images/1").json()["thumbnail_url"]
    assert anonymous.get(signed_url).status_code == 200

    path = "/images/1/thumbnail"
    with mock.patch("time.time", return_value=time.time() - 7300):
        expired_url = f"{path}?v=1" + AccessPolicy(Settings(api_key="k")).sign_path(path)
    tampered_urls = [
        signed_url.replace("/1/", "/2/"),
        signed_url.replace("thumbnail", "file"),
        signed_url.replace("expires=", "expires=9"),
    ]
    assert get_status_codes(anonymous, [*tampered_urls, expired_url]) == {401}
    assert "signature" not in authenticated.log_path.read_text()


def test_invalid_key_is_rejected_before_the_body_is_sent(authenticated):
    head = build_request_head("POST /search", Authorization="Bearer invalid", Content_Length=9999)
    with send_raw_request(authenticated, head) as connection:
        connection.settimeout(5)
        assert connection.recv(12) == b"HTTP/1.1 401"


@pytest.mark.slow
@pytest.mark.parametrize(("key", "denied_status"), [(None, 403), ("k", 401)])
def test_anonymous_client_sees_only_public_fields(indexed, sample, query, key, denied_status):
    settings = {"public": "true", "public_fields": "sku", "allowed_hosts": "127.0.0.1, *.example"}
    with (
        start_server(indexed, api_key=key, **settings) as service,
        httpx.Client(base_url=service.url) as anonymous,
    ):
        assert get_status_codes(anonymous, READ_PATHS) == {200}
        assert get_status_codes(anonymous, PRIVATE_PATHS) == {denied_status}
        assert anonymous.delete("/images/1").status_code == denied_status
        assert anonymous.get("/", headers={"Host": "shop.example"}).status_code == 200
        assert anonymous.get("/", headers={"Host": "localhost"}).status_code == 400

        result = anonymous.post("/search?group_by=SKU", content=query).json()["results"][0]
        assert (result["metadata"], result["file_url"]) == ({"SKU": "<b>002</b>"}, None)
        responses = [anonymous.get(path) for path in [*READ_PATHS, f"/images/{result['id']}"]]
        responses.append(anonymous.post("/search/batch", files={"file": query}))
        for response in responses:
            assert "secret-cost" not in response.text
            assert str(sample) not in response.text
        private_field_paths = [
            "/images?where=cost:x",
            "/images/1/similar?where=COST:x",
            "/images/1/similar?group_by=cost",
        ]
        assert get_status_codes(anonymous, private_field_paths) == {403}
        if key:
            assert service.search(query)[0]["metadata"]["cost"] == "secret-cost"


@pytest.mark.slow
def test_file_replaced_by_a_symlink_is_not_served(images, tmp_path):
    run_cli("index", images, "--encoder", "lbp", collection=tmp_path / "collection")
    with start_server(tmp_path / "collection") as service:
        image_path = images / service.get("/images/1").json()["path"]
        private_path = tmp_path / "private"
        private_path.write_bytes(b"p" * image_path.stat().st_size)
        image_path.unlink()
        image_path.symlink_to(private_path)
        assert service.get("/images/1/file").status_code == 404
        thumbnail = service.get("/images/1/thumbnail").content
        assert service.get("/images/1/preview").content == thumbnail


@pytest.mark.slow
def test_compose_without_a_key_has_the_loopback_access_policy(indexed):
    services = yaml.safe_load((PROJECT_ROOT / "docker-compose.yml").read_text())["services"]
    ports = [port for config in services.values() for port in config.get("ports", ())]
    assert all(port.startswith("127.0.0.1:") for port in ports)
    variables = {name: value for name, value in services["serupa"]["environment"].items() if value}
    with mock.patch.dict(os.environ, variables):
        check_bind_address(Settings(), "0.0.0.0")
    with start_server(indexed, env=variables) as service:
        assert service.get("/images/9").json()["metadata"]["cost"] == "secret-cost"
        assert service.get("/images/9/file").headers["cross-origin-resource-policy"] == "same-site"
        assert service.get("/images", headers={"Host": "rebound.example"}).status_code == 400
