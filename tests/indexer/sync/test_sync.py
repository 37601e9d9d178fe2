"""Incremental synchronization of one directory."""

import hashlib
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from harness.images import encode_image, make_noise_image, make_png, write_files
from harness.programs import run_cli
from serupa.collection import Collection
from serupa.errors import SerupaError
from serupa.indexer.catalog import batching
from serupa.indexer.embedding import workers
from serupa.messages import Interface, Message, format_message
from tests.support.collections import (
    FILES,
    clear_directory,
    get_counts,
    get_images_by_path,
    index_images,
    upload_image,
)


def test_unchanged_files_are_not_opened(collection, indexed_directory, monkeypatch):
    collection.index(write_files(indexed_directory, {"notes.txt": b"text", "corrupt.jpg": b""}))
    revision = collection.get_info().revision
    monkeypatch.setattr(workers, "read_source_file", None)
    assert get_counts(collection.index(indexed_directory)) == {}
    assert collection.get_info().revision == revision


def test_added_modified_and_deleted_files_are_synchronized(collection, indexed_directory):
    modified_id = get_images_by_path(collection)["a/0.png"].id
    write_files(indexed_directory, {"a/0.png": 100, "top.png": 101})
    (indexed_directory / "b/0.png").unlink()
    report = collection.index(indexed_directory)
    assert get_counts(report) == {"added": 1, "changed": 1, "removed": 1}
    images = get_images_by_path(collection)
    assert images.keys() == {*FILES, "top.png"} - {"b/0.png"}
    assert images["a/0.png"].id == modified_id
    assert (images["top.png"].id, images["top.png"].label) == (10, None)
    hit = collection.search(make_png(100))[0]
    assert (hit.id, hit.distance) == (modified_id, 0)
    assert collection.search(make_png(FILES["a/0.png"]))[0].distance > 0


def test_a_modification_that_keeps_size_and_mtime_is_detected(collection, indexed_directory):
    path = indexed_directory / "a/scan.bmp"
    path.write_bytes(encode_image(make_noise_image(100), "BMP"))
    collection.index(indexed_directory)
    original_stat = path.stat()
    path.write_bytes(encode_image(make_noise_image(101), "BMP"))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert get_counts(collection.index(indexed_directory)) == {"changed": 1}


def test_moves_swaps_and_copies_embed_nothing(collection, indexed_directory, embed_calls):
    old_images = get_images_by_path(collection)
    (indexed_directory / "a/0.png").rename(indexed_directory / "c/moved.png")
    write_files(indexed_directory, {"b/0.png": FILES["b/1.png"], "b/1.png": FILES["b/0.png"]})
    write_files(indexed_directory, {"d/e/copy.png": FILES["c/0.png"]})
    assert get_counts(collection.index(indexed_directory)) == {"added": 1, "moved": 3}
    assert embed_calls == []
    images = get_images_by_path(collection)
    assert images["c/moved.png"].id == old_images["a/0.png"].id
    assert images["c/moved.png"].label == "c"
    assert images["b/0.png"].id == old_images["b/1.png"].id
    hits = collection.search(make_png(FILES["c/0.png"]), max_distance=0)
    assert [(hit.path, hit.label) for hit in hits] == [("c/0.png", "c"), ("d/e/copy.png", "d/e")]


def test_new_copies_are_embedded_once(collection, indexed_directory, embed_calls):
    write_files(indexed_directory, {"x.png": 100, "y.png": 100, "z.png": 100})
    assert get_counts(collection.index(indexed_directory)) == {"added": 3}
    assert len(embed_calls) == 1


def test_a_new_mount_point_changes_no_record(collection, indexed_directory, tmp_path, embed_calls):
    expected = get_images_by_path(collection)
    mount_point = shutil.copytree(indexed_directory, tmp_path / "mount")
    shutil.rmtree(indexed_directory)
    assert get_counts(collection.index(mount_point)) == {}
    assert get_images_by_path(collection) == expected
    assert embed_calls == []
    with collection.media.open_original(1).file as file:
        assert file.read() == make_png(0)


def replace_with_dangling_symlink(directory):
    shutil.rmtree(directory)
    directory.symlink_to(directory.with_name("unmounted"))


@pytest.mark.parametrize(
    ("inject_fault", "expected_cause", "missing_count"),
    [
        (clear_directory, "unexpectedly empty", 9),
        (lambda root: clear_directory(root / "a"), "a is unexpectedly empty", 3),
        (lambda root: replace_with_dangling_symlink(root / "a"), "a is unavailable", 3),
        (lambda root: [shutil.rmtree(root / name) for name in "ab"], "more than half", 6),
        (lambda root: write_files(root, dict.fromkeys(list(FILES)[:6], b"")), "more than half", 6),
    ],
)
def test_a_probably_accidental_removal_requires_prune(
    collection, indexed_directory, inject_fault, expected_cause, missing_count
):
    expected = get_images_by_path(collection)
    inject_fault(indexed_directory)
    for _ in range(2):
        reason = collection.index(indexed_directory).withheld
        assert expected_cause in reason
        assert "`prune=True`" in reason
        assert "--prune" in format_message(reason, Interface.CLI)
        assert get_images_by_path(collection) == expected
    assert get_counts(collection.index(indexed_directory, prune=True)) == {"removed": missing_count}


def test_an_unlistable_subdirectory_blocks_only_its_own_removals(
    collection, indexed_directory, monkeypatch
):
    scandir = os.scandir

    def scan_with_permission_error(path):
        if os.fsdecode(path).endswith("/b"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_with_permission_error)
    (indexed_directory / "a/0.png").unlink()
    assert "b is unavailable" in collection.index(indexed_directory).withheld
    assert get_images_by_path(collection).keys() == FILES.keys() - {"a/0.png"}


def test_a_missing_directory_is_an_error_even_with_prune(collection, indexed_directory):
    shutil.rmtree(indexed_directory)
    with pytest.raises(SerupaError, match=r"not a (folder|directory)"):
        collection.index(indexed_directory, prune=True)
    assert len(get_images_by_path(collection)) == 9


def test_an_unrelated_directory_is_rejected(collection, indexed_directory, tmp_path):
    expected = get_images_by_path(collection)
    same_paths = write_files(tmp_path / "other", {path: seed + 100 for path, seed in FILES.items()})
    for directory, prune in (
        (same_paths, False),
        (same_paths, True),
        (indexed_directory / "a", False),
        (tmp_path, False),
    ):
        with pytest.raises(SerupaError, match="a separate collection"):
            collection.index(directory, prune=prune)
    clear_directory(indexed_directory)
    with pytest.raises(SerupaError, match="a separate collection") as error:
        collection.index(write_files(indexed_directory, {"new.png": 200}))
    assert "`" not in format_message(error.value, Interface.CLI)  # No Python keyword remains.
    assert get_images_by_path(collection) == expected


def test_an_unrelated_empty_directory_is_rejected_even_with_prune(
    collection, indexed_directory, tmp_path
):
    (tmp_path / "other").mkdir()
    with pytest.raises(SerupaError, match="a separate collection"):
        collection.index(tmp_path / "other", prune=True)


def test_uploads_and_deletions_persist_across_runs(collection, indexed_directory):
    upload = upload_image(collection, make_png(100), "../a/0.png")
    collection.remove(get_images_by_path(collection)["a/0.png"].id)
    assert (indexed_directory / "a/0.png").read_bytes() == make_png(0)
    (indexed_directory / "a/0.png").touch()
    assert get_counts(collection.index(indexed_directory)) == {}
    (indexed_directory / "a/0.png").rename(indexed_directory / "a/renamed.png")
    assert get_counts(collection.index(indexed_directory)) == {}
    (indexed_directory / "a/renamed.png").unlink()
    collection.index(indexed_directory)
    write_files(indexed_directory, {"a/renamed.png": 101})
    assert get_counts(collection.index(indexed_directory)) == {"added": 1}
    assert get_images_by_path(collection)["a/renamed.png"].id > upload.id
    clear_directory(indexed_directory)
    collection.index(indexed_directory, prune=True)
    assert list(collection.images()) == [upload]


def test_unusual_names_are_indexed_and_non_images_are_not(collection, tmp_path, caplog):
    valid_paths = ["UPPER.PNG", "wrong.jpg", "no extension", "é ü/バティック.png"]
    valid_paths.append(os.fsdecode(b"latin\xe9.png"))
    ignored_paths = [".hidden.png", ".git/x.png", "._a.png", "@eaDir/x.png", "__MACOSX/x.png"]
    truncated_png = make_png(50)[:2000]
    corrupt_files = {"empty.jpg": b"", "truncated.png": truncated_png, "copy.png": truncated_png}
    files = {path: seed for seed, path in enumerate(valid_paths + ignored_paths)}
    directory = write_files(tmp_path / "images", files | corrupt_files | {"notes.txt": b"hello"})
    write_files(tmp_path, {"outside.png": 60})
    symlinks = {"dangling.png": "nonexistent", "loop": ".", "parent": "..", "self": "self"}
    for name, target in symlinks.items():
        (directory / name).symlink_to(target)
    os.mkfifo(directory / "pipe.png")

    assert get_counts(index_images(collection, directory)) == {"added": 5}
    assert collection.list_skipped().keys() == corrupt_files.keys()
    assert len(caplog.records) == 3
    for seed, path in enumerate([*valid_paths[:4], "latin\\xe9.png"]):
        assert collection.search(make_png(seed))[0].path == path
    write_files(directory, {"truncated.png": 50})
    assert get_counts(collection.index(directory)) == {"added": 1}
    assert "truncated.png" not in collection.list_skipped()


def test_a_collection_directory_inside_the_source_is_excluded(images):
    with Collection(images / "collection") as collection:
        assert get_counts(index_images(collection, images)) == {"added": 48}
        assert get_counts(index_images(collection, images)) == {}


def test_an_image_over_the_pixel_limit_is_retried(tmp_path):
    files = {"small.png": 1, "large.png": make_png(2, (400, 300))}
    directory = write_files(tmp_path / "images", files)
    with (
        Collection(tmp_path / "collection", max_megapixels=0.1) as with_low_limit,
        Collection(tmp_path / "collection") as with_default_limit,
    ):
        assert get_counts(index_images(with_low_limit, directory)) == {"added": 1}
        assert "max_megapixels" in with_low_limit.list_skipped()["large.png"]
        assert get_counts(index_images(with_default_limit, directory)) == {"added": 1}


def test_a_skip_reason_is_logged_with_references_and_stored_in_http_wording(tmp_path, caplog):
    directory = write_files(tmp_path / "images", {"large.png": make_png(2, (400, 300))})
    with Collection(tmp_path / "collection", max_megapixels=0.1) as collection:
        index_images(collection, directory)
        stored_reason = collection.list_skipped()["large.png"]
    [(_, logged_reason)] = [record.args for record in caplog.records]
    assert "`max_megapixels=`" in logged_reason
    assert stored_reason == format_message(logged_reason, Interface.HTTP)
    assert "`max_megapixels` (SERUPA_MAX_MEGAPIXELS)" in stored_reason


@pytest.mark.slow
def test_the_encoding_warning_keeps_its_references(tmp_path):
    directory = write_files(tmp_path / "images", FILES)
    metadata_path = tmp_path / "metadata.csv"
    label = "Шёлковый платок ручной работы из коллекции городского музея"
    metadata_path.write_bytes(f"path,label\na,{label}\n".encode("cp1251"))
    with Collection(tmp_path / "collection") as collection:
        warning = index_images(collection, directory, metadata=metadata_path).guess
        assert collection.index(directory).guess is None
    assert isinstance(warning, Message)
    assert "`encoding=`" in warning
    assert "--encoding" in run_cli("index", "--metadata", metadata_path, cwd=tmp_path).stdout


def test_a_file_replaced_by_one_over_the_pixel_limit_is_removed(tmp_path):
    directory = write_files(tmp_path / "images", FILES)
    with Collection(tmp_path / "collection", max_megapixels=0.1) as collection:
        index_images(collection, directory)
        write_files(directory, {"a/0.png": make_png(100, (400, 300))})
        assert get_counts(collection.index(directory)) == {"removed": 1}


@pytest.mark.slow
def test_a_concurrent_indexer_is_rejected(collection, indexed_directory, database_url):
    with (
        collection.catalog.acquire_indexer_lock(),
        Collection(collection.directory, database_url=database_url) as second_collection,
        pytest.raises(SerupaError, match="Another indexer"),
    ):
        second_collection.index(indexed_directory)


def take_verified_snapshot(collection):
    """Assert that the index and the catalog agree, and return the images and the skipped files."""
    hits = collection.search(make_png(0), k=100)
    assert len(hits) == collection.get_info().images
    with collection.catalog.read_transaction() as reader:
        digests = {hit.id: reader.get_image(hit.id).digest for hit in hits}
        assert reader.vectors.count_vectors(reader.get_space()) == len(set(digests.values()))
    images = {hit.path: (hit.label, digests[hit.id], hit.distance) for hit in hits}
    return images, collection.list_skipped()


def apply_random_change(directory, rng):
    existing_paths = sorted(directory.rglob("*.png"))
    target_path = Path(rng.choice("abc"), f"{rng.randrange(5)}.png")
    operations = ["write", "write", "corrupt", "rename", "rename", "delete"]
    match rng.choice(operations) if existing_paths else "write":
        case "write":
            write_files(directory, {target_path: rng.randrange(12)})
        case "corrupt":
            write_files(directory, {target_path: b"corrupt"})
        case "rename":
            rng.choice(existing_paths).replace(directory / target_path)
        case "delete":
            rng.choice(existing_paths).unlink()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_history_converges_to_a_new_collection(
    collection, indexed_directory, tmp_path, seed, monkeypatch
):
    rng, write_transaction = random.Random(seed), collection.catalog.write_transaction
    monkeypatch.setattr(batching, "COMMIT_BATCH_SIZE", 2)

    def interrupt_randomly():
        if rng.random() < 0.25:
            raise KeyboardInterrupt
        return write_transaction()

    for iteration in range(4):
        for _ in range(3):
            for _ in range(rng.randrange(8)):
                apply_random_change(indexed_directory, rng)
            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                patch.setattr(collection.catalog, "write_transaction", interrupt_randomly)
                collection.index(indexed_directory, prune=True)
            take_verified_snapshot(collection)
        collection.index(indexed_directory, prune=True)
        with Collection(tmp_path / f"reference-{iteration}") as reference:
            index_images(reference, indexed_directory)
            assert take_verified_snapshot(collection) == take_verified_snapshot(reference)


@pytest.mark.parametrize("new_path", ["a/kept.png", "a/0.png"])
def test_moving_the_copy_of_a_deleted_image_keeps_its_id(collection, indexed_directory, new_path):
    collection.index(write_files(indexed_directory, {"a/copy.png": 0}))
    old_images = get_images_by_path(collection)
    collection.remove(old_images["a/0.png"].id)
    (indexed_directory / "a/0.png").unlink()
    (indexed_directory / "a/copy.png").rename(indexed_directory / new_path)
    assert get_counts(collection.index(indexed_directory)) == {"moved": 1}
    assert get_images_by_path(collection)[new_path].id == old_images["a/copy.png"].id


def test_a_modified_file_is_hashed_once(collection, indexed_directory, monkeypatch):
    hashed_paths, file_digest = [], hashlib.file_digest

    def record_digest(file, algorithm):
        hashed_paths.append(file.name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", record_digest)
    write_files(indexed_directory, {"a/0.png": 100})
    assert get_counts(collection.index(indexed_directory)) == {"changed": 1}
    assert hashed_paths == [os.fsencode(indexed_directory / "a/0.png")]
    image_id = get_images_by_path(collection)["a/0.png"].id
    assert collection.media.get_image(image_id).digest == hashlib.sha256(make_png(100)).digest()
