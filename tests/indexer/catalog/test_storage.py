"""Stored collections: migrations, corrupt index files, diverged copies and crash recovery."""

import random
import shutil
import signal
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from harness.images import make_png, write_files
from harness.programs import PROJECT_ROOT, SERUPA_EXECUTABLE, run_cli, start_server, wait_until
from serupa import migrations
from serupa.collection import Collection
from serupa.errors import NotFoundError
from serupa.indexer.catalog import schema
from serupa.indexer.embedding.image_processor import ImageProcessor
from serupa.indexer.search.index_manager import load_cached_index
from tests.support.collections import get_images_by_path, index_images, upload_image

FORMAT_1_FIXTURES = PROJECT_ROOT / "tests/fixtures/format-1"


def read_original(collection, image_id):
    with collection.media.open_original(image_id).file as file:
        return file.read()


def make_near_duplicate(image_directory):
    """Return a file with the pixels of an indexed image, but with a different digest."""
    return next(image_directory.glob("*/*")).read_bytes() + b"\0"


def test_the_migrations_produce_the_declared_schema(collection, sample, database_url):
    collection.directory.mkdir()
    collection.catalog.backend.prepare_database()
    collection.catalog.backend.migrate_schema(migrations.upgrade)
    assert index_images(collection, sample).added == 48
    with collection.catalog.read_transaction() as reader:
        # On SQLite, Alembic reports a false difference for an empty default.
        options = {"compare_server_default": bool(database_url)}
        context = MigrationContext.configure(reader.connection, opts=options)
        assert compare_metadata(context, schema.catalog_metadata) == []
    scripts = ScriptDirectory(str(Path(migrations.__file__).parent)).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == migrations.REVISIONS


def test_a_format_1_collection_and_model_open_without_data_loss(tmp_path):
    fixtures = shutil.copytree(FORMAT_1_FIXTURES, tmp_path / "format-1")
    with Collection(fixtures / "collection") as collection:
        records = get_images_by_path(collection)
        assert {
            path: (record.id, record.label, record.metadata) for path, record in records.items()
        } == {
            "kawung/generated.jpg": (1, "kawung", {"SKU": "007"}),
            "parang/generated.jpg": (2, "parang", {}),
            "uploaded.jpg": (4, "ceplok", {"origin": "generated"}),
        }
        queries = {
            4: read_original(collection, 4),
            1: (fixtures / "images/kawung/generated.jpg").read_bytes(),
        }
        for image_id, query in queries.items():
            top_hit = collection.search(query)[0]
            assert (top_hit.id, top_hit.distance) == (image_id, pytest.approx(0, abs=1e-3))
        index_images(collection, fixtures / "images", encoder=str(fixtures / "model.onnx"))
        assert get_images_by_path(collection) == records  # Image 3's tombstone excludes its file.


@pytest.mark.slow
def test_a_collection_from_a_newer_version_is_rejected_and_not_modified(tmp_path, sample):
    run_cli("index", sample, "--encoder", "lbp", collection=tmp_path)
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for command in (["index", sample], ["status"], ["serve"]):
        assert "newer Serupa" in run_cli(*command, expect_success=False, collection=tmp_path).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 0x40
    path.write_bytes(data)


@pytest.mark.parametrize(
    "corrupt_file",
    [
        pytest.param(Path.unlink, id="deleted"),
        pytest.param(flip_bit, id="bit flip"),
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:99]), id="truncated"),
    ],
)
def test_a_corrupt_index_file_is_rebuilt_without_embedding(
    tmp_path, sample, corrupt_file, monkeypatch
):
    with Collection(tmp_path) as collection:
        index_images(collection, sample)
        expected = collection.search(make_png(1))
    corrupt_file(tmp_path / "vectors.faiss")
    monkeypatch.setattr(ImageProcessor, "process_file", None)
    with Collection(tmp_path) as collection:
        assert collection.search(make_png(1)) == expected
        with collection.catalog.read_transaction() as reader:
            cached_index = load_cached_index(reader, reader.get_space(), tmp_path)
        assert cached_index.vector_index.vector_count == 48


def test_the_index_file_of_a_diverged_copy_is_ignored(tmp_path, sample):
    with Collection(tmp_path / "a") as collection:
        index_images(collection, sample)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name, image in (("a", make_near_duplicate(sample)), ("b", make_png(1))):
        with Collection(tmp_path / name) as collection:
            upload_image(collection, image)
            index_images(collection, sample)
    shutil.copy(tmp_path / "a/vectors.faiss", tmp_path / "b")
    with Collection(tmp_path / "b") as collection:
        assert collection.search(make_png(1), k=1)[0].distance == 0


def test_a_copied_collection_works_without_its_source_directory(tmp_path, images):
    with Collection(tmp_path / "original") as collection:
        index_images(collection, images)
        expected = collection.search(make_png(1))
    copy_directory = shutil.copytree(tmp_path / "original", tmp_path / "còpy #1")
    shutil.rmtree(images)
    with Collection(copy_directory) as copy:
        assert copy.search(make_png(1)) == expected
        assert copy.media.get_thumbnail(1)[1].startswith(b"\xff\xd8")
        with pytest.raises(NotFoundError, match="inaccessible from this host"):
            copy.media.open_original(1)


@pytest.mark.slow
def test_after_a_full_disk_a_collection_is_searchable_and_indexing_resumes(tmp_path):
    import resource

    directory = tmp_path / "collection"
    image_directory = write_files(tmp_path / "images", {f"{seed}.png": seed for seed in range(20)})
    run_cli("index", image_directory, "--encoder", "lbp", collection=directory)
    write_files(image_directory, {f"{seed}.png": seed for seed in range(20, 400)})
    # Writes beyond RLIMIT_FSIZE fail, which simulates a full disk.
    size_limit = (directory / "catalog.sqlite").stat().st_size
    result = subprocess.run(
        [SERUPA_EXECUTABLE, "index", image_directory, "--collection", directory],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit)),
    )
    assert result.returncode == 1
    assert result.stderr.endswith("its disk has free space.\n")
    with Collection(directory) as collection:
        assert collection.search(make_png(7))[0].path == "7.png"
        index_images(collection, image_directory)
        assert collection.get_info().images == 400


def run_write_load(service, seeds, retained_ids, deleted_ids):
    """Upload and delete images until the service exits, and record each acknowledged write."""
    with suppress(httpx.TransportError):
        for seed in seeds:
            response = service.post("/images", content=make_png(seed)).raise_for_status()
            image_id = response.json()["id"]
            if seed % 3:
                retained_ids.add(image_id)
            else:
                service.delete(f"/images/{image_id}").raise_for_status()
                deleted_ids.add(image_id)


@pytest.mark.slow
def test_acknowledged_writes_survive_sigkill(tmp_path):
    rng, seeds = random.Random(0), iter(range(10_000, 99_000))
    retained_ids, deleted_ids = set(), set()
    directory = tmp_path / "collection"
    image_directory = write_files(tmp_path / "images", {"0.png": 0})
    run_cli("index", image_directory, "--encoder", "lbp", collection=directory)
    index_command = [SERUPA_EXECUTABLE, "index", image_directory, "--collection", directory]
    for start in range(0, 3000, 300):  # Each iteration kills a service and an indexer.
        write_files(image_directory, {f"{seed}.png": seed for seed in range(start, start + 300)})
        with start_server(directory, api_key="k") as service:
            indexer = subprocess.Popen(index_command)
            client = threading.Thread(
                target=run_write_load, args=(service, seeds, retained_ids, deleted_ids)
            )
            client.start()
            time.sleep(rng.uniform(0.7, 1.6))
            indexer.kill()
            time.sleep(rng.uniform(0, 0.1))
            service.process.kill()
            client.join()
            indexer.wait()
        with Collection(directory) as collection:
            image_ids = [record.id for record in collection.images()]
            assert retained_ids.issubset(image_ids)
            assert deleted_ids.isdisjoint(image_ids)
            for image_id in rng.sample(image_ids, min(10, len(image_ids))):
                [hit] = collection.search(read_original(collection, image_id), k=1)
                assert (hit.id, hit.distance) == (image_id, 0)
    assert len(retained_ids) > 20
    with Collection(directory) as collection:
        index_images(collection, image_directory)
        assert sum(not record.uploaded for record in collection.images()) == 3000


@pytest.mark.slow
def test_sigint_prints_no_traceback_and_the_next_run_resumes(tmp_path):
    directory = tmp_path / "collection"
    image_directory = write_files(
        tmp_path / "images", {f"{seed}.png": make_png(seed, (200, 200)) for seed in range(120)}
    )
    arguments = ["index", image_directory, "--encoder", "gabor", "--collection", directory]
    indexer = subprocess.Popen(
        [SERUPA_EXECUTABLE, *arguments],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with Collection(directory) as collection:
        wait_until(lambda: collection.catalog.open() and collection.get_info().images)
        indexer.send_signal(signal.SIGINT)
        assert b"Traceback" not in indexer.communicate()[1]
        indexed_count = collection.get_info().images
        assert index_images(collection, image_directory, encoder=None).added == 120 - indexed_count


def test_an_open_collection_reloads_when_a_diverged_copy_replaces_it(tmp_path, sample):
    with Collection(tmp_path / "a") as collection:
        index_images(collection, sample)
    with Collection(shutil.copytree(tmp_path / "a", tmp_path / "b")) as other:
        for seed in (1, 2):
            upload_image(other, make_png(seed))
    with Collection(tmp_path / "a") as collection:
        upload_image(collection, make_near_duplicate(sample))
        collection.maintenance.refresh(preload_default=True)
        (tmp_path / "a").rename(tmp_path / "old")
        (tmp_path / "b").rename(tmp_path / "a")
        collection.maintenance.refresh(preload_default=True)
        assert collection.search(make_png(1), k=1)[0].distance == 0


@pytest.mark.slow
def test_threads_and_processes_can_migrate_concurrently(tmp_path):
    *thread_directories, process_directory = (
        shutil.copytree(FORMAT_1_FIXTURES / "collection", tmp_path / name) for name in "abc"
    )

    def count_images(directory):
        with Collection(directory) as collection:
            return collection.get_info().images

    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(count_images, thread_directories * 4)) == [3] * 8
        outputs = pool.map(
            lambda _: run_cli("status", collection=process_directory).stdout, range(4)
        )
        assert len(set(outputs)) == 1
