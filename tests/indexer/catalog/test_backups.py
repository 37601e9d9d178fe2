"""Backing up, restoring and replacing a catalog, also under a running service."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.images import make_png, write_files
from harness.programs import PROJECT_ROOT, run_cli, start_server, wait_until
from serupa.collection import Collection
from serupa.errors import CatalogCorruptError, NotFoundError, SerupaError
from serupa.indexer.catalog.health import CatalogHealthMonitor
from serupa.indexer.metadata.fields import ImageAttributes
from tests.support.collections import index_images, upload_image


@pytest.fixture
def collection_directory(sample, tmp_path):
    """The directory of an SQLite collection of the 48 sample images."""
    with Collection(tmp_path / "live") as collection:
        index_images(collection, sample)
    return tmp_path / "live"


def count_images(directory):
    return json.loads(run_cli("status", "--json", collection=directory).stdout)["images"]


def corrupt_catalog(directory):
    """Overwrite the root page of the `thumbnails` table."""
    with closing(sqlite3.connect(directory / "catalog.sqlite")) as connection:
        [page_number] = connection.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'thumbnails'"
        ).fetchone()
        [page_size] = connection.execute("PRAGMA page_size").fetchone()
    with open(directory / "catalog.sqlite", "r+b") as file:
        file.seek((page_number - 1) * page_size)
        file.write(b"\xff" * page_size)


@pytest.mark.slow
def test_after_a_wal_checkpoint_the_file_is_self_contained_and_can_be_overwritten(
    collection_directory, tmp_path
):
    run_cli("copy", collection_directory, tmp_path / "backup")
    with start_server(collection_directory, api_key="k") as service:
        for seed in range(35):
            service.post("/images", content=make_png(seed)).raise_for_status()
        wait_until(lambda: not (collection_directory / "catalog.sqlite-wal").stat().st_size, 2)
        service.process.kill()
    (tmp_path / "single_file").mkdir()
    shutil.copy(collection_directory / "catalog.sqlite", tmp_path / "single_file")
    assert count_images(tmp_path / "single_file") == 48 + 35
    shutil.copytree(tmp_path / "backup", collection_directory, dirs_exist_ok=True)
    assert count_images(collection_directory) == 48


@pytest.mark.slow
def test_replacing_a_served_catalog_is_atomic(collection_directory, tmp_path, database_url):
    staging, target = tmp_path / "staging", database_url or collection_directory
    files = {f"new/{seed}.png": seed for seed in range(20)}
    run_cli(
        "index", write_files(tmp_path / "images", files), "--encoder", "ltp", collection=staging
    )
    if database_url:
        run_cli("copy", collection_directory, database_url)
    with (
        start_server(collection_directory, database_url=database_url, api_key="k") as service,
        ThreadPoolExecutor() as pool,
    ):
        old_results = service.search(make_png(3), k=99)
        old_revision = service.get("/collection").json()["revision"]
        assert "--replace" in run_cli("copy", staging, target, expect_success=False).stderr
        copy_future = pool.submit(run_cli, "copy", staging, target, "--replace")
        concurrent_results = []
        while not copy_future.done():
            concurrent_results.append(service.search(make_png(3), k=99))
        copy_future.result()
        new_results = service.search(make_png(3), k=99)
        assert {result["path"] for result in new_results} == files.keys()
        assert new_results[0]["distance"] == 0
        assert all(results in (old_results, new_results) for results in concurrent_results)
        assert service.get("/collection").json()["revision"] > old_revision
        assert service.post("/images", content=make_png(50)).json()["id"] == 49


def test_an_interrupted_copy_is_rolled_back_and_can_be_retried(collection_directory, collection):
    def interrupt_at_last_table(stage, done, total):
        if done == total:
            raise KeyboardInterrupt

    with Collection(collection_directory) as source:
        with pytest.raises(KeyboardInterrupt):
            source.copy_to(collection, progress=interrupt_at_last_table)
        assert source.copy_to(collection) == 48
        uploaded = upload_image(collection, make_png(1))
        with pytest.raises(KeyboardInterrupt):
            source.copy_to(collection, replace=True, progress=interrupt_at_last_table)
    assert collection.get(collection.search(make_png(1))[0].id) == uploaded


def test_a_late_corruption_error_from_a_replaced_file_is_cleared(collection_directory):
    with Collection(collection_directory) as collection:
        collection.catalog.open()
        monitor = CatalogHealthMonitor(collection.catalog)
        monitor.run_check()
        collection.catalog.corruption_error = CatalogCorruptError("The old file.", "is corrupt")
        monitor.run_check()
        assert collection.catalog.corruption_error is None


@pytest.mark.slow
def test_corruption_fails_readiness_status_and_copy_until_a_backup_is_restored(
    collection_directory, tmp_path
):
    run_cli("copy", collection_directory, tmp_path / "backup")
    corrupt_catalog(collection_directory)
    for command in (["status"], ["copy", collection_directory, tmp_path / "other"]):
        message = run_cli(*command, expect_success=False, collection=collection_directory).stderr
        assert "is corrupt" in message
        assert "--replace" in message
    with start_server(collection_directory) as service:
        response = service.get("/readyz")
        assert response.status_code == 503
        assert "is corrupt" in response.text
        assert str(collection_directory) not in response.text
        restore = run_cli("copy", tmp_path / "backup", collection_directory, "--replace")
        assert "kept as damaged-" in restore.stderr
        wait_until(lambda: service.get("/readyz").is_success)
        assert service.get("/images/48/thumbnail").is_success
        corrupt_catalog(collection_directory)
        wait_until(lambda: service.get("/readyz").status_code == 503)


@pytest.mark.slow
@pytest.mark.parametrize("replacement", ["rebuilt", "restored", "directory copy"])
def test_replacing_a_catalog_invalidates_the_filter_cache(tmp_path, replacement):
    common_files = {f"common/{index}.png": index for index in range(100)}
    rare_files = {f"rare/{index}.png": 200 + index for index in range(3)}
    image_directory = write_files(tmp_path / "images", common_files | rare_files)
    with Collection(tmp_path / "live") as live, Collection(tmp_path / "other") as other:
        index_images(live, image_directory)
        if replacement == "restored":
            live.copy_to(other)
        elif replacement == "rebuilt":
            index_images(other, image_directory)
        else:
            shutil.copytree(live.directory, other.directory)
        other.close()
        live.remove(101)
        with live.catalog.write_transaction() as writer:
            writer.update_attributes({102: ImageAttributes("rare/1.png", "common", {})})
        for seed in range(5):
            upload_image(live, make_png(300 + seed))
        assert len(live.search(make_png(1), label="rare")) == 1

        if replacement == "restored":
            other.copy_to(live, replace=True)
        else:
            live.maintenance.wait()
            shutil.rmtree(live.directory)
            other.directory.rename(live.directory)
        assert len(live.search(make_png(1), label="rare")) == 3


def test_a_download_never_mixes_chunks_of_two_catalogs(collection_directory, tmp_path):
    with Collection(collection_directory) as live, Collection(tmp_path / "other") as other:
        live.copy_to(other)
        live_data, other_data = (make_png(seed).ljust(600_000, b"%d" % seed) for seed in (1, 2))
        assert upload_image(live, live_data).id == upload_image(other, other_data).id == 49
        with live.media.open_original(49).file as file:
            assert file.read() == live_data
            file.seek(0)
            other.copy_to(live, replace=True)
            with pytest.raises(NotFoundError):
                file.read()


def test_a_copy_rejects_a_directory_with_unrelated_files(collection_directory, images):
    with Collection(collection_directory) as source, pytest.raises(SerupaError, match="not empty"):
        source.copy_to(Collection(images), replace=True)
    assert not (images / "catalog.sqlite").exists()


@pytest.mark.slow
def test_restoring_a_format_1_backup_does_not_modify_it(collection_directory, tmp_path):
    backup = shutil.copytree(
        PROJECT_ROOT / "tests/fixtures/format-1/collection", tmp_path / "backup"
    )
    original_bytes = (backup / "catalog.sqlite").read_bytes()
    run_cli("copy", backup, collection_directory, "--replace")
    assert count_images(collection_directory) == 3
    assert (backup / "catalog.sqlite").read_bytes() == original_bytes
