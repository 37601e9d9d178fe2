"""S3 sources, against SeaweedFS behind a proxy that logs requests and injects faults."""

import os
import uuid
from types import SimpleNamespace

import pytest

from harness.cluster import start_ray_cluster
from harness.images import encode_image, make_noise_image, make_png, write_files
from harness.programs import run_cli, start_server
from harness.s3 import (
    ACCESS_KEY_ID,
    SECRET_ACCESS_KEY,
    FaultInjectingProxy,
    S3Server,
    make_aws_environment,
)
from serupa import evaluate
from serupa.collection import Collection
from serupa.errors import InvalidValueError, SerupaError
from serupa.indexer.sources import aws_session, scan
from serupa.indexer.sources.locations import parse_source_location
from tests.support.collections import FILES, get_counts, get_images_by_path, index_images
from tests.support.programs import require_program

IMAGE_FILES = {path: make_png(seed) for path, seed in FILES.items()}


@pytest.fixture(scope="module")
def store():
    require_program("weed")
    pytest.importorskip("botocore")
    with S3Server.launch() as server:
        yield server


@pytest.fixture
def proxy(store, monkeypatch):
    with FaultInjectingProxy(store.port) as server:
        for name, value in (make_aws_environment(server.port) | {"AWS_MAX_ATTEMPTS": "2"}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def prefix():
    return f"shop/{uuid.uuid4().hex}"


@pytest.fixture
def collection(tmp_path):
    with Collection(tmp_path / "collection") as empty_collection:
        yield empty_collection


def build_response(status, body):
    head = f"HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def build_error_response(status, code):
    body = f"<Error><Code>{code}</Code><Message>{ACCESS_KEY_ID}</Message></Error>"
    return build_response(status, body)


def test_a_prefix_is_indexed_like_a_directory(store, proxy, prefix, collection, tmp_path):
    files = IMAGE_FILES | {
        "d/é #1+%20?.tif": encode_image(make_noise_image(50, (1500, 1200)), "TIFF"),
        "no extension": make_png(51),
        ".hidden/0.png": make_png(52),
        "video.mov": os.urandom(3 << 20),
    }
    location = store.put_objects(prefix, files)
    store.put_objects(f"{prefix}2", {"sibling.png": make_png(53)})
    assert get_counts(index_images(collection, location)) == {"added": 11}
    assert len(proxy.download_requests) == 12
    with Collection(tmp_path / "local") as local:
        index_images(local, write_files(tmp_path / prefix, files))
        assert get_images_by_path(local) == get_images_by_path(collection)
        assert (local.vectors()[1] == collection.vectors()[1]).all()

    proxy.request_lines.clear()
    assert get_counts(index_images(collection, f"{location}/")) == {}
    assert (len(proxy.request_lines), proxy.download_requests) == (1, [])

    original_records = get_images_by_path(collection)
    store.put_objects(prefix, {"a/0.png": make_png(60), "e/moved.png": IMAGE_FILES["b/0.png"]})
    store.delete_objects(prefix, "b/0.png", "c/0.png")
    report = index_images(collection, location)
    assert get_counts(report) == {"changed": 1, "moved": 1, "removed": 1}
    assert get_images_by_path(collection)["e/moved.png"].id == original_records["b/0.png"].id
    assert collection.search(make_png(60))[0].id == original_records["a/0.png"].id
    collection.add_encoder("ltp")
    assert len(collection.vectors(encoder="ltp")[0]) == 10


def test_a_directory_source_can_be_relocated_to_s3(store, proxy, prefix, collection, tmp_path):
    image_directory = write_files(tmp_path / "images", IMAGE_FILES)
    index_images(collection, image_directory)
    original_records = get_images_by_path(collection)
    assert get_counts(index_images(collection, store.put_objects(prefix, IMAGE_FILES))) == {}
    image_directory.rename(tmp_path / "renamed")
    assert get_images_by_path(collection) == original_records
    with collection.media.open_original(1).file as file:
        assert file.read() == IMAGE_FILES["a/0.png"]


def test_a_failed_listing_or_download_removes_no_image(store, proxy, prefix, collection):
    second_page_filler = {f"a/0.txt{number}": b"x" for number in range(1100)}
    location = store.put_objects(prefix, IMAGE_FILES | second_page_filler)
    assert get_counts(index_images(collection, location)) == {"added": 9}
    truncated_page = "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    for response, expected_error in [
        (build_error_response(503, "SlowDown"), "SlowDown"),
        (build_error_response(400, "ExpiredToken"), "ExpiredToken"),
        (build_response(200, truncated_page), "listing is truncated"),
        (build_response(200, "<html>Please log in</html>"), "listing is truncated"),
        (build_response(200, truncated_page)[:-20], "can't be listed"),
    ]:
        proxy.override_response = lambda line, response=response: (
            "continuation-token" in line and response
        )
        with pytest.raises(SerupaError, match=expected_error) as raised:
            index_images(collection, location, prune=True)
        assert ACCESS_KEY_ID not in str(raised.value)

    store.put_objects(prefix, {"a/0.png": make_png(60), "new.png": make_png(61)})
    access_denied = build_error_response(403, "AccessDenied")
    proxy.override_response = lambda line: "list-type" not in line and access_denied
    assert get_counts(index_images(collection, location, prune=True)) == {}
    assert ["AccessDenied" in reason for reason in collection.list_skipped().values()] == [True] * 2
    proxy.override_response = lambda line: None
    assert get_counts(index_images(collection, location)) == {"added": 1, "changed": 1}


def test_credentials_are_neither_stored_nor_printed(store, proxy, prefix, tmp_path, monkeypatch):
    location, collection_directory = store.put_objects(prefix, IMAGE_FILES), tmp_path / "collection"
    outputs = []

    def run_command(*arguments, **options):
        result = run_cli(*arguments, collection=collection_directory, **options)
        outputs.append(result.stdout + result.stderr)
        return result

    credentials_file = tmp_path / "credentials"
    credentials_file.write_text(
        f"[shop]\naws_access_key_id = {ACCESS_KEY_ID}\n"
        f"aws_secret_access_key = {SECRET_ACCESS_KEY}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials_file))
    monkeypatch.setenv("AWS_PROFILE", "shop")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    result = run_command("index", location, "--encoder", "lbp", expect_success=False)
    assert "SignatureDoesNotMatch" in result.stderr
    run_command("index", f"s3://{ACCESS_KEY_ID}:{SECRET_ACCESS_KEY}@bucket/a", expect_success=False)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    run_command("index", location, "--encoder", "lbp")
    run_command("status", "--json")

    stored_files = [file.read_bytes().decode("latin-1") for file in collection_directory.iterdir()]
    all_text = "".join(stored_files + outputs)
    assert location in all_text
    assert ACCESS_KEY_ID not in all_text
    assert SECRET_ACCESS_KEY not in all_text


def test_the_service_reads_originals_from_s3(store, proxy, prefix, collection):
    large_image = make_png(70, (900, 600))
    index_images(collection, store.put_objects(prefix, {"large.png": large_image}))
    with start_server(collection.directory) as service:
        assert service.get("/images/1/file").content == large_image
        thumbnail = service.get("/images/1/thumbnail").content
        assert len(service.get("/images/1/preview").content) > 2 * len(thumbnail)
        proxy.override_response = lambda line: build_error_response(503, "SlowDown")
        assert service.get("/images/1/preview").content == thumbnail
        assert service.get("/images/1/file").status_code == 404


@pytest.mark.ray
def test_evaluation_training_and_ray_read_from_s3(store, proxy, prefix, sample, tmp_path):
    pytest.importorskip("ray")
    files = {str(path.relative_to(sample)): path.read_bytes() for path in sample.glob("*/*")}
    location, model_path = store.put_objects(prefix, files), tmp_path / "model.onnx"
    assert evaluate(location, encoder="lbp") == evaluate(sample, encoder="lbp")
    run_cli("train", location, "--encoder", "cnn", "--epochs", 1, "--out", model_path)
    with start_ray_cluster() as cluster:
        options = "--encoder", model_path, "--ray", cluster.address
        result = run_cli("index", location, *options, collection=tmp_path / "collection")
    assert result.stdout.startswith("48 added")


@pytest.mark.parametrize("location", ["s3://", "gs://bucket/a", "ftp://shop.invalid/feed.csv"])
def test_an_unsupported_location_is_rejected(location):
    with pytest.raises(InvalidValueError, match="s3://bucket/prefix"):
        parse_source_location(location)


@pytest.mark.parametrize("storage_class", ["GLACIER", "INTELLIGENT_TIERING"])
def test_an_archived_object_is_requested_again_only_when_it_may_be_restored(
    store, proxy, prefix, collection, monkeypatch, storage_class
):
    location = store.put_objects(prefix, {"a.png": make_png(1)})

    def override_responses(restore_status, download_response):
        listing = f"""<ListBucketResult><IsTruncated>false</IsTruncated><Contents>
            <Key>{prefix}/a.png</Key><ETag>1</ETag><Size>9</Size>{restore_status}
            <StorageClass>{storage_class}</StorageClass></Contents></ListBucketResult>"""
        proxy.override_response = lambda line: (
            build_response(200, listing) if "list-type" in line else download_response
        )

    monkeypatch.setattr(scan, "time", SimpleNamespace(time=lambda: 0))
    override_responses("", build_error_response(403, "InvalidObjectState"))
    for _ in range(3):
        assert get_counts(index_images(collection, location)) == {}
    assert (b"RestoreStatus" in proxy.last_request) == (storage_class == "GLACIER")
    assert len(proxy.download_requests) == 1
    assert "is archived (InvalidObjectState); restore it" in collection.list_skipped()["a.png"]
    if storage_class == "GLACIER":
        status = "<RestoreStatus><IsRestoreInProgress>false</IsRestoreInProgress></RestoreStatus>"
        override_responses(status, None)
    else:
        override_responses("", None)
        scan.time.time = lambda: 86_400
    assert get_counts(index_images(collection, location)) == {"added": 1}


def test_a_requester_pays_bucket_needs_consent(store, proxy, prefix, collection):
    location = store.put_objects(prefix, {"a.png": make_png(1)})
    proxy.override_response = lambda _: (
        b"x-amz-request-payer: requester" not in proxy.last_request
        and build_error_response(403, "AccessDenied")
    )
    with pytest.raises(SerupaError, match="pass `requester_pays=True`"):
        index_images(collection, location)
    assert get_counts(index_images(collection, location, requester_pays=True)) == {"added": 1}
    store.put_objects(prefix, {"b.png": make_png(2)})
    assert get_counts(collection.index()) == {"added": 1}


def test_the_region_and_the_retry_mode_come_from_the_environment(proxy, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-2")
    monkeypatch.setenv("AWS_RETRY_MODE", "adaptive")
    client = aws_session.get_s3_client(aws_session.get_aws_environment(), retry_enabled=True)
    assert (client.meta.region_name, client.meta.config.retries["mode"]) == (
        "eu-west-2",
        "adaptive",
    )


@pytest.fixture
def write_profile(proxy, tmp_path, monkeypatch):
    """A function that makes its text the default AWS profile, and the only credentials."""

    def write_config(text):
        (tmp_path / "config").write_text(f"[default]\n{text}")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    return write_config


def test_botocores_own_advice_is_shown(collection, write_profile, tmp_path, monkeypatch):
    write_profile("login_session = arn:aws:iam::1:user/a")
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    with pytest.raises(SerupaError, match="Error loading login session token"):
        index_images(collection, "s3://bucket")
    monkeypatch.setattr("botocore.credentials.EC", None)
    with pytest.raises(SerupaError, match=r"pip install .botocore\[crt]"):
        index_images(collection, "s3://bucket")


def test_an_mfa_code_is_requested_once_while_the_session_is_valid(
    collection, proxy, write_profile, monkeypatch
):
    write_profile("""role_arn = arn:aws:iam::123456789012:role/reader
mfa_serial = arn:aws:iam::123456789012:mfa/user
source_profile = user
[profile user]
aws_access_key_id = a
aws_secret_access_key = b""")
    credentials = """<AssumeRoleResponse><AssumeRoleResult><Credentials>
        <AccessKeyId>c</AccessKeyId><SecretAccessKey>d</SecretAccessKey>
        <SessionToken>e</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>
        </Credentials></AssumeRoleResult></AssumeRoleResponse>"""
    listing = "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
    proxy.override_response = lambda line: build_response(
        200, listing if "list-type" in line else credentials
    )
    prompts = []
    monkeypatch.setattr(
        "botocore.credentials.AssumeRoleCredentialFetcher._assume_role_kwargs",
        lambda fetcher: prompts.append(1) or fetcher._assume_kwargs,
    )
    monkeypatch.setattr(aws_session, "_STATIC_CREDENTIALS_TTL_SECONDS", 0)
    for _ in range(3):
        assert get_counts(index_images(collection, "s3://bucket")) == {}
    assert (prompts, b"Credential=c/" in proxy.last_request) == ([1], True)
