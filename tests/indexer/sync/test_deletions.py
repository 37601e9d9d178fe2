"""A deleted image stays deleted, and a missing image is restored with its id and attributes."""

import json
import random
import shutil
import time

import pytest

from harness.images import make_png, write_files
from harness.programs import PROJECT_ROOT, run_cli, start_server
from serupa.collection import Collection
from serupa.errors import NotFoundError
from tests.support.collections import (
    FILES,
    clear_directory,
    get_counts,
    get_images_by_path,
    upload_image,
)


def take_snapshot(collection):
    """Return the id, label, metadata and digest of each image, by path."""
    return {
        image.path: (
            image.id,
            image.label,
            image.metadata,
            collection.media.get_image(image.id).digest,
        )
        for image in collection.images()
    }


@pytest.fixture
def expected(collection, indexed_directory, write_metadata):
    """A snapshot of the collection, after each image has been given a metadata field."""
    rows = "".join(f"{path},{sku}\n" for sku, path in enumerate(FILES))
    collection.index(indexed_directory, metadata=write_metadata(f"path,sku\n{rows}"))
    return take_snapshot(collection)


def test_a_restored_directory_keeps_its_ids_and_deletions(
    collection, indexed_directory, expected, tmp_path
):
    collection.remove(expected.pop("a/0.png")[0])
    (indexed_directory / "a").rename(tmp_path / "backup")
    assert get_counts(collection.index(indexed_directory)) == {"removed": 2}
    assert collection.search(make_png(1), label="a") == []
    (tmp_path / "backup").rename(indexed_directory / "a")
    assert get_counts(collection.index(indexed_directory)) == {"added": 2}
    assert take_snapshot(collection) == expected
    assert len(collection.search(make_png(20), k=2, label="a")) == 2


def test_truncated_files_keep_their_ids_and_deletions(collection, indexed_directory, expected):
    collection.remove(expected.pop("a/0.png")[0])
    truncated = {path: make_png(FILES[path])[:900] for path in ("a/0.png", "a/1.png", "a/2.png")}
    assert get_counts(collection.index(write_files(indexed_directory, truncated))) == {"removed": 2}
    collection.index(write_files(indexed_directory, FILES | {"a/2.png": 99}))
    actual = take_snapshot(collection)
    assert actual.pop("a/2.png")[:3] == expected.pop("a/2.png")[:3]
    assert actual == expected
    assert collection.list_skipped() == {}


def test_a_deletion_blocks_new_copies_but_not_an_existing_one(
    collection, indexed_directory, embed_calls
):
    collection.index(write_files(indexed_directory, {"b/copy.png": 0}))
    collection.remove(1)
    existing_copy = get_images_by_path(collection)["b/copy.png"]
    (indexed_directory / "b/copy.png").unlink()
    collection.index(indexed_directory)
    write_files(indexed_directory, {"b/copy.png": 0, "c/third.png": 0})
    assert get_counts(collection.index(indexed_directory)) == {"added": 1}
    assert len(embed_calls) == 1
    [hit] = collection.search(make_png(0), max_distance=0)
    assert (hit.id, hit.path) == (existing_copy.id, existing_copy.path)


def test_a_different_image_at_a_removed_path_gets_a_new_id(collection, indexed_directory):
    (indexed_directory / "a/0.png").unlink()
    collection.index(indexed_directory)
    collection.index(write_files(indexed_directory, {"a/0.png": 99}))
    assert get_images_by_path(collection)["a/0.png"].id == 10


def test_a_tombstone_expires_after_30_days_unless_it_is_a_deletion(
    collection, indexed_directory, monkeypatch
):
    collection.remove(2)
    for path in ("a/0.png", "a/1.png"):
        (indexed_directory / path).unlink()
    collection.index(indexed_directory)
    future_time = time.time() + 31 * 86_400
    monkeypatch.setattr(time, "time", lambda: future_time)
    collection.index(indexed_directory)
    assert get_counts(collection.index(write_files(indexed_directory, FILES))) == {"added": 1}
    assert get_images_by_path(collection)["a/0.png"].id == 10


def test_undelete_restores_an_image_immediately_or_in_the_next_run(
    collection, indexed_directory, expected
):
    for image_id in (1, 2):
        collection.remove(image_id)
    (indexed_directory / "a/1.png").rename(indexed_directory / "a/moved.png")
    collection.index(indexed_directory)
    assert collection.status().deleted == {1: "a/0.png", 2: "a/moved.png"}
    assert collection.undelete(1) == collection.get(1)
    assert collection.search(make_png(0))[0].id == 1
    (indexed_directory / "a/moved.png").rename(indexed_directory / "a/moved again.png")
    assert collection.undelete(2) is None
    assert get_counts(collection.index(indexed_directory)) == {"added": 1}
    expected["a/moved again.png"] = expected.pop("a/1.png")
    assert take_snapshot(collection) == expected
    assert collection.status().deleted == {}
    collection.remove(upload_image(collection, make_png(50)).id)
    for image_id in (1, 10):
        with pytest.raises(NotFoundError):
            collection.undelete(image_id)


@pytest.mark.slow
def test_the_cli_and_the_api_list_and_undo_deletions(images, tmp_path):
    collection_directory = tmp_path / "collection"
    run_cli("index", images, "--encoder", "lbp", collection=collection_directory)
    with start_server(collection_directory, api_key="k") as service:
        records = [service.get(f"/images/{image_id}").json() for image_id in (1, 2)]
        for image_id in (1, 2):
            service.delete(f"/images/{image_id}")
        status = json.loads(run_cli("status", "--json", collection=collection_directory).stdout)
        assert status["deleted"] == [
            {"id": image["id"], "path": image["path"]} for image in records
        ]
        assert "serupa undelete 2" in run_cli("status", collection=collection_directory).stdout
        assert service.post("/images/1/undelete").json()["path"] == records[0]["path"]
        assert records[1]["path"] in run_cli("undelete", 2, collection=collection_directory).stdout
        assert service.get("/collection").json()["images"] == 48


def test_a_format_1_deletion_is_listed_and_can_be_undone(tmp_path):
    fixture = shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-1", tmp_path / "format-1")
    with Collection(fixture / "collection") as collection:
        assert collection.status().deleted == {3: "tumpal/generated.jpg"}
        collection.undelete(3)
        collection.index(fixture / "images")
        assert collection.get(3).label == "tumpal"


@pytest.mark.parametrize("seed", range(3))
def test_restoring_the_files_restores_the_records_after_any_history(
    collection, indexed_directory, expected, seed
):
    rng = random.Random(seed)
    deleted_id = expected.pop("b/1.png")[0]
    collection.remove(deleted_id)
    for _ in range(6):
        clear_directory(indexed_directory)
        for path, image_seed in FILES.items():
            variants = [
                {path: image_seed},
                {path: make_png(image_seed)[:700]},
                {f"{path}.part": image_seed},
                {},
            ]
            write_files(indexed_directory, rng.choice(variants))
        collection.index(indexed_directory, prune=True)
        assert all(image.id != deleted_id for image in collection.images())
    shutil.rmtree(indexed_directory)
    collection.index(write_files(indexed_directory, FILES), prune=True)
    assert take_snapshot(collection) == expected


def test_a_deleted_file_does_not_restore_a_missing_copy(collection, indexed_directory):
    collection.index(write_files(indexed_directory, {"b/copy.png": 0}))
    (indexed_directory / "b/copy.png").unlink()
    collection.index(indexed_directory)
    collection.remove(1)
    (indexed_directory / "a/0.png").touch()
    assert get_counts(collection.index(indexed_directory)) == {}


def test_one_of_two_deleted_copies_can_be_undeleted_after_a_move(collection, indexed_directory):
    collection.index(write_files(indexed_directory, {"a/copy.png": 0}))
    for image_id in (1, 10):
        collection.remove(image_id)
    (indexed_directory / "a").rename(indexed_directory / "moved")
    collection.index(indexed_directory)
    collection.undelete(10)
    assert get_counts(collection.index(indexed_directory)) == {}
    assert collection.get(10).path == "moved/copy.png"


def test_undeleting_during_a_run_creates_one_record(collection, indexed_directory):
    collection.remove(1)
    (indexed_directory / "a/0.png").touch()

    def undelete_during_run(stage, done, total):
        if (stage, done) == ("Embedding", 1):
            collection.undelete(1)

    collection.index(write_files(indexed_directory, {"new.png": 99}), progress=undelete_during_run)
    assert [hit.id for hit in collection.search(make_png(0), max_distance=0)] == [1]
