"""A dry run reports the plan of the real run, and writes nothing."""

import shutil

import pytest

import serupa
from harness.images import write_files
from harness.programs import PROJECT_ROOT, run_cli
from tests.support.collections import FILES, clear_directory, get_counts


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_dry_run_predicts_the_real_run(collection, indexed_directory, write_metadata):
    collection.remove(9)
    (indexed_directory / "a/0.png").rename(indexed_directory / "a/moved.png")
    (indexed_directory / "a/1.png").unlink()
    new_files = {"a/2.png": 80, "new.png": 81, "copy.png": FILES["c/2.png"], "notes.txt": b"text"}
    options = {"metadata": write_metadata("path,n\nb/0.png,1\n")}
    revision = collection.get_info().revision
    preview = collection.index(write_files(indexed_directory, new_files), dry_run=True, **options)
    assert collection.get_info().revision == revision
    assert set(preview.plan) == {
        ("move", 1, "a/moved.png", "a/0.png"),
        ("remove", 2, "a/1.png", None),
        ("change", 3, "a/2.png", None),
        ("update", 4, "b/0.png", None),
        ("exclude", 9, "copy.png", None),
        ("add", None, "new.png", None),
    }
    report = collection.index(indexed_directory, **options)
    assert (get_counts(preview), preview.images, preview.excluded) == (
        get_counts(report),
        report.images,
        report.excluded,
    )


def test_a_dry_run_creates_no_collection(collection, tmp_path):
    report = collection.index(write_files(tmp_path / "images", FILES), dry_run=True)
    assert (report.added, report.images) == (9, 9)
    assert not collection.directory.exists()
    with pytest.raises(serupa.CatalogUnavailableError, match="There is no collection"):
        collection.get_info()


def test_a_dry_run_does_not_migrate(tmp_path):
    directory = shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-2", tmp_path / "format-2")
    expected = read_files(directory)
    with serupa.Collection(directory / "collection") as collection:
        assert collection.index(directory / "loans", name="loans", dry_run=True).plan == ()
    assert read_files(directory) == expected


@pytest.mark.slow
def test_the_command_prints_the_plan_and_has_the_real_exit_status(tmp_path):
    directory = write_files(tmp_path / "images", FILES)
    run_cli("index", directory, "--encoder", "lbp", cwd=tmp_path)
    (directory / "a/0.png").rename(directory / "a/moved.png")
    clear_directory(directory / "b")
    expected = read_files(tmp_path)
    result = run_cli("index", "--dry-run", cwd=tmp_path, expect_success=False)
    assert result.stdout.startswith("move  1  a/0.png -> a/moved.png\nThis is a dry run")
    assert (result.returncode, "b is unexpectedly empty" in result.stderr) == (3, True)
    assert read_files(tmp_path) == expected
    result = run_cli("index", "--dry-run", "--watch", cwd=tmp_path, expect_success=False)
    assert result.returncode == 2
