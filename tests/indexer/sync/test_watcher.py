"""Watching sources, with real file system events and real processes."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import serupa
from harness.images import make_png, write_files
from harness.programs import SERUPA_EXECUTABLE, run_cli, start_server, wait_until
from serupa.indexer.sources import file_watcher
from serupa.indexer.sync import watcher
from tests.support.collections import FILES, clear_directory, get_counts, get_images_by_path
from tests.support.watching import start_watcher


@pytest.fixture
def directory(tmp_path):
    return write_files(tmp_path / "images", FILES)


@pytest.fixture
def collection(tmp_path, monkeypatch):
    """An empty SQLite collection, whose watchers have a short debounce time."""
    monkeypatch.setattr(watcher, "_DEBOUNCE_SECONDS", 0.4)
    with serupa.Collection(tmp_path / "collection") as empty_collection:
        empty_collection.create(encoder="lbp")
        yield empty_collection


def test_file_events_trigger_additions_moves_and_removals(collection, directory):
    with start_watcher(collection, directory, every=999) as reports:
        moved_id = get_images_by_path(collection)["b/0.png"].id
        write_files(directory, {"new/deep/x.png": 50})
        wait_until(lambda: "new/deep/x.png" in get_images_by_path(collection))
        (directory / "b").rename(directory / "b.old")
        wait_until(lambda: "b.old/0.png" in get_images_by_path(collection))
        (directory / "a/0.png").unlink()
        wait_until(lambda: len(reports) == 4)
    expected = [{"added": 9}, {"added": 1}, {"moved": 3}, {"removed": 1}]
    assert list(map(get_counts, reports)) == expected
    assert get_images_by_path(collection)["b.old/0.png"].id == moved_id


@pytest.mark.slow
def test_watch_accepts_encoder_key_column_and_prune(
    directory, tmp_path, write_metadata, monkeypatch
):
    monkeypatch.setattr(watcher, "_DEBOUNCE_SECONDS", 0.4)
    metadata_path = write_metadata("path,sku\nb/0.png,K1\n")
    options = {"encoder": "ltp", "metadata": metadata_path, "key_column": "sku"}
    with serupa.Collection(tmp_path / "collection") as collection:
        with start_watcher(collection, directory, **options):
            assert [encoder.name for encoder in collection.encoders()] == ["ltp"]
            assert collection.get(key="K1").path == "b/0.png"
            write_metadata("path,sku\nb/0.png,K2\n")
            wait_until(lambda: get_images_by_path(collection)["b/0.png"].key == "K2")

        clear_directory(directory / "a")
        assert collection.index(directory).withheld
        with start_watcher(collection, directory, prune=True, every=0.2, **options) as reports:
            assert get_counts(reports[0]) == {"removed": 3}
            # `prune` applies to the initial run only. Renaming removes all the files atomically.
            directory.rename(tmp_path / "unmounted")
            directory.mkdir()
            wait_until(lambda: reports[-1].withheld)
        assert collection.get_info().images == 6


@pytest.mark.slow
def test_a_file_is_deferred_while_it_is_being_written(collection, directory, caplog):
    new_png, modified_png = make_png(51, (200, 200)), make_png(52, (200, 200))
    with start_watcher(collection, directory) as reports:
        with (
            (directory / "slow.png").open("wb", buffering=0) as new_file,
            (directory / "a/0.png").open("wb", buffering=0) as modified_file,
        ):
            for offset in range(0, 100_000, 4000):
                new_file.write(new_png[offset : offset + 4000])
                modified_file.write(modified_png[offset : offset + 4000])
                time.sleep(0.1)
        wait_until(lambda: sum(report.added + report.changed for report in reports) == 11)
    assert sum(report.removed + report.skipped for report in reports) == 0
    assert caplog.messages == []
    assert collection.search(modified_png)[0].id == 1


@pytest.mark.slow
def test_polling_recovers_from_an_unmounted_share(collection, directory, monkeypatch, caplog):
    monkeypatch.setattr(file_watcher, "watch_directory", lambda *_: None)
    with start_watcher(collection, directory, every=0.2) as reports:
        unmounted = directory.rename(directory.with_name("unmounted"))
        wait_until(lambda: caplog.messages)
        directory.mkdir()
        wait_until(lambda: reports[-1].withheld)
        time.sleep(1)
        write_files(unmounted, {"new.png": 53})
        shutil.copytree(unmounted, directory.with_name("remounted")).replace(directory)
        wait_until(lambda: len(reports) == 3)
    assert [(report.added, report.removed) for report in reports] == [(9, 0), (0, 0), (1, 0)]
    assert len(caplog.messages) == 1


@pytest.mark.slow
def test_metadata_is_reloaded_and_an_invalid_file_delays_no_images(
    collection, directory, write_metadata, caplog
):
    with start_watcher(collection, directory, metadata=write_metadata("path,n\na,1\n")):
        write_metadata("path,n\na,2\n")
        wait_until(lambda: collection.get(1).metadata == {"n": "2"})
        write_metadata("file,n\na,3\n")
        wait_until(lambda: "no `path` column" in caplog.text)
        write_files(directory, {"a/new.png": 54})
        new_image = wait_until(lambda: get_images_by_path(collection).get("a/new.png"))
        assert new_image.metadata == {"n": "2"}
        write_metadata("path,n\na,4\n")
        wait_until(lambda: collection.get(1).metadata == {"n": "4"})


@pytest.mark.slow
def test_sources_are_tracked_by_name_and_fail_independently(
    collection, directory, tmp_path, caplog
):
    loans = write_files(tmp_path / "loans", {"0.png": 65, "1.png": 70})
    failing = write_files(tmp_path / "failing", {"0.png": 61, "1.png": 70})
    with start_watcher(collection, directory, loans, failing, every=0.3):
        shutil.rmtree(failing)
        write_files(failing, {"other.png": 80})
        wait_until(lambda: "has none of" in caplog.text)
        collection.remove_source("loans")
        new_location = directory.rename(tmp_path / "moved")
        collection.index(new_location, name="images")
        write_files(new_location, {"new.png": 81})
        wait_until(lambda: "new.png" in get_images_by_path(collection))
    image_counts = {source.name: source.images for source in collection.sources()}
    assert image_counts == {"images": 10, "failing": 2}


@pytest.mark.slow
def test_the_cli_applies_prune_to_the_initial_run_only(directory, tmp_path):
    arguments = SERUPA_EXECUTABLE, "index", directory, "--watch", "--prune", "--encoder", "lbp"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, cwd=tmp_path, **pipes) as process:
        try:
            assert process.stdout.readline().startswith("9 added")
            for name in "abc":
                (directory / name).rename(tmp_path / name)
            assert "0 removed" in process.stdout.readline()
            assert "are missing" in process.stdout.readline()
            run_cli("sources", "list", cwd=tmp_path)
            run_cli("encoders", "default", "lbp", cwd=tmp_path)
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.slow
def test_the_service_responds_during_the_initial_run(tmp_path):
    files = {f"{seed}.png": make_png(seed, (128, 128)) for seed in range(1500)}
    arguments = "--watch", write_files(tmp_path / "images", files), "--encoder", "gabor"
    with start_server(tmp_path / "collection", *arguments) as service:

        def get_embedding_progress():
            progress = service.get("/collection").json()["indexing"]
            return progress if progress and progress["stage"] == "Embedding" else None

        progress = wait_until(get_embedding_progress)
        assert 0 < progress["done"] < progress["total"] == 1500
        # Progress is published before the first images are committed.
        assert wait_until(lambda: service.search(files["0.png"]))[0]["path"] == "0.png"
        assert service.get("/collection").json()["images"] < 1500
        [indexer] = psutil.Process(service.process.pid).children()
        service.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not indexer.is_running() or indexer.status() == "zombie")


@pytest.mark.slow
def test_the_service_exits_if_the_watched_directory_is_rejected(directory, tmp_path):
    run_cli("index", directory, "--encoder", "lbp", cwd=tmp_path)
    unrelated = write_files(tmp_path / "unrelated", {"x.png": 99})
    result = run_cli("serve", "--port", 0, "--watch", unrelated, cwd=tmp_path, expect_success=False)
    assert "has none of the 9" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only inotify watches each directory")
def test_an_unreadable_directory_does_not_stop_file_events(collection, directory):
    for name in ("0", "lost+found", "m", "z"):
        (directory / name).mkdir(0)
    command = [SERUPA_EXECUTABLE, "index", directory, "--watch", "--every", "999"]
    if os.geteuid() == 0:  # Without these capabilities, permissions apply to root too.
        command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *command]
    with subprocess.Popen([*command, "--collection", collection.directory]) as process:
        try:
            wait_until(lambda: collection.get_info().images == 9, 30)
            for seed, path in enumerate(
                ["a/x.png", "b/x.png", "c/x.png", "d/e/x.png", "d/e/y.png"]
            ):
                time.sleep(1)
                write_files(directory, {path: 50 + seed})
                wait_until(lambda path=path: path in get_images_by_path(collection), 30)
        finally:
            process.terminate()
    assert collection.get_info().images == 14


def test_a_failure_to_watch_is_reported(collection, directory, monkeypatch, caplog):
    def exceed_limit(*_, ignore_permission_denied, **__):
        if not ignore_permission_denied:
            raise OSError("OS file watch limit reached")
        return []

    monkeypatch.setattr(file_watcher.watchfiles, "watch", exceed_limit)
    with start_watcher(collection, directory):
        wait_until(lambda: caplog.messages)
    assert caplog.messages == [f"{directory} is only polled for now (OS file watch limit reached)."]
