"""An SQLite catalog on read-only and full disks, and its release of deleted data."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest

from harness.images import make_png, write_files
from harness.programs import PROJECT_ROOT, run_cli, start_server, wait_until
from serupa.collection import Collection
from tests.support.collections import index_images, upload_image

FORMAT_1_FIXTURES = PROJECT_ROOT / "tests/fixtures/format-1"


@pytest.fixture
def disk(tmp_path):
    """The mount point of a 12 MB tmpfs."""
    (mount_point := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", mount_point]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("This user lacks permission to mount a file system.")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def remount_read_only(disk):
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)


def fill_disk(disk):
    with suppress(OSError), open(disk / "filler", "wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def get_catalog_size(collection):
    return sum(path.stat().st_size for path in collection.directory.glob("catalog.sqlite*"))


@pytest.mark.parametrize("inject_fault", [remount_read_only, fill_disk])
@pytest.mark.parametrize("is_format_1", [False, True])
def test_an_unwritable_collection_can_be_searched_served_and_copied(
    disk, tmp_path, inject_fault, is_format_1
):
    directory = disk / "collection"
    query_path = FORMAT_1_FIXTURES / "images/kawung/generated.jpg"
    if is_format_1:
        shutil.copytree(FORMAT_1_FIXTURES / "collection", directory)
    else:
        run_cli("index", FORMAT_1_FIXTURES / "images", "--encoder", "lbp", collection=directory)
    inject_fault(disk)
    search_output = run_cli("search", query_path, collection=directory).stdout
    assert "0.0000  kawung/generated.jpg" in search_output
    assert "Copied 3" in run_cli("copy", directory, tmp_path / "copy").stdout
    with start_server(directory, api_key="k") as service:
        assert service.get("/readyz").is_success
        response = service.post("/images", content=make_png(1))
        assert response.status_code == 503
        assert "read-only or full" in response.text
        assert len(service.search(query_path.read_bytes(), group_by="label")) == 3


@pytest.mark.parametrize(
    ("writer", "is_format_1"), [("indexer", False), ("service", False), ("service", True)]
)
def test_a_service_sees_new_writes_after_disk_space_is_freed(disk, images, writer, is_format_1):
    directory = disk / "collection"
    if is_format_1:
        shutil.copytree(FORMAT_1_FIXTURES / "collection", directory)
    else:
        run_cli("index", images, "--encoder", "lbp", collection=directory)
    fill_disk(disk)
    with start_server(directory, api_key="k") as service:
        (disk / "filler").unlink()
        if writer == "indexer":
            run_cli("index", write_files(images, {"new.png": 1}), collection=directory)
        else:
            service.post("/images", files={"file": ("new.png", make_png(1))}).raise_for_status()
        assert service.search(make_png(1))[0]["path"] == "new.png"
        wait_until(lambda: service.get("/readyz").is_success)


@pytest.mark.slow
def test_deleting_an_upload_shrinks_the_catalog_and_erases_its_data(tmp_path, sample):
    with Collection(tmp_path) as collection:
        index_images(collection, sample)
        initial_size, secret = get_catalog_size(collection), os.urandom(32)
        uploads = [
            upload_image(collection, make_png(seed) + secret * 30_000, label=secret.hex())
            for seed in range(5)
        ]
        upload_image(collection, make_png(9))
        assert get_catalog_size(collection) > initial_size + 4_000_000
        for record in uploads:
            collection.remove(record.id)
        for regions in (True, False):
            index_images(collection, sample, regions=regions)
        assert get_catalog_size(collection) < initial_size + 100_000
        stored_bytes = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert secret not in stored_bytes
        assert secret.hex().encode() not in stored_bytes


def test_indexing_compacts_a_format_1_catalog(tmp_path):
    fixtures = shutil.copytree(FORMAT_1_FIXTURES, tmp_path / "format-1")
    with Collection(fixtures / "collection") as collection:
        collection.catalog.require_collection()
        initial_size = get_catalog_size(collection)
        collection.remove(upload_image(collection, make_png(1).ljust(5 << 20, b"x")).id)
        index_images(collection, fixtures / "images", encoder=None)
        assert get_catalog_size(collection) < 2 * initial_size
        assert len(collection.search(make_png(1))) == 3
