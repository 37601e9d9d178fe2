"""A probably accidental change requires `prune`, and a metadata update is atomic."""

from contextlib import suppress
from itertools import count

import pytest

from harness.images import write_files
from harness.programs import run_cli
from serupa.indexer.catalog import batching
from tests.support.collections import FILES, clear_directory, get_counts, get_images_by_path


def make_complete_csv(version):
    """Return a metadata file that gives each of `FILES` a label and a field with `version`."""
    return "path,label,sku\n" + "".join(f"{path},label {version},{version}\n" for path in FILES)


def get_distinct_values(collection):
    return {(image.label, *image.metadata.values()) for image in collection.images()}


@pytest.mark.parametrize("confirmation", ["prune", "replace_metadata"])
@pytest.mark.parametrize(
    ("header", "cells"), [("label,sku", ","), ("label", "x"), ("sku", "1"), ("label,sku", "x,")]
)
def test_rows_that_erase_most_values_require_confirmation(
    collection, index_metadata, header, cells, confirmation
):
    assert get_counts(index_metadata(make_complete_csv(1))) == {"changed": 9, "described": 9}
    expected = get_images_by_path(collection)
    text = f"path,{header}\n" + "".join(f"{path},{cells}\n" for path in FILES)
    report = index_metadata(text)
    assert "metadata.csv would erase" in report.withheld
    assert report.changed == 0
    assert get_images_by_path(collection) == expected
    assert index_metadata(text, **{confirmation: True}).described == 9


def test_metadata_may_change_every_value_and_erase_a_minority(collection, index_metadata):
    index_metadata(make_complete_csv(1))
    report = index_metadata("path,label,SKU\na,a,2\nb,x,3\nc/0.png,,\nc/1.png,,\nc/2.png,,\n")
    assert get_counts(report) == {"changed": 9, "described": 9}
    assert get_distinct_values(collection) == {("a", "2"), ("x", "3"), (None,)}


@pytest.mark.slow
def test_the_cli_counts_metadata_changes_and_exits_with_3_when_blocked(tmp_path, write_metadata):
    write_files(tmp_path / "images", FILES)
    run_cli("index", "images", "--encoder", "lbp", cwd=tmp_path)
    result = run_cli("index", "--metadata", write_metadata(make_complete_csv(1)), cwd=tmp_path)
    assert result.stdout.startswith("0 added, 9 changed")
    clear_directory(tmp_path / "images/a")
    metadata_path = write_metadata("path,label\nb/0.png,x\n")
    result = run_cli("index", "--metadata", metadata_path, expect_success=False, cwd=tmp_path)
    assert result.returncode == 3
    assert result.stderr.count("run again with --prune.") == 2  # The removals, and the metadata.


def test_an_interrupted_metadata_update_is_applied_completely_or_not_at_all(
    collection, indexed_directory, index_metadata, monkeypatch
):
    monkeypatch.setattr(batching, "COMMIT_BATCH_SIZE", 2)
    write_transaction, rollback_outcomes = collection.catalog.write_transaction, set()
    for version in range(1, 5):
        for path in FILES:
            (indexed_directory / path).touch()
        transaction_numbers = count(1)

        def interrupt_transaction(numbers=transaction_numbers, interrupted_number=version):
            if next(numbers) == interrupted_number:
                raise KeyboardInterrupt
            return write_transaction()

        old_values = get_distinct_values(collection)
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(collection.catalog, "write_transaction", interrupt_transaction)
            index_metadata(make_complete_csv(version))
        collection.index(indexed_directory)
        values = get_distinct_values(collection)
        assert values in (old_values, {(f"label {version}", f"{version}")})
        rollback_outcomes.add(values == old_values)
    assert rollback_outcomes == {True, False}


@pytest.mark.parametrize("prune", [False, True])
def test_new_metadata_applies_to_missing_images(
    collection, indexed_directory, index_metadata, prune
):
    index_metadata(make_complete_csv(1))
    clear_directory(indexed_directory / "a")
    index_metadata(make_complete_csv(2), prune=prune)
    assert collection.index(write_files(indexed_directory, FILES)).images == 9
    assert get_distinct_values(collection) == {("label 2", "2")}


@pytest.mark.parametrize("shared_path_count", [9, 4])
def test_different_files_at_the_same_location_require_prune(
    collection, indexed_directory, index_metadata, shared_path_count
):
    index_metadata(make_complete_csv(1))
    expected = get_images_by_path(collection)
    clear_directory(indexed_directory)
    shared_paths = list(FILES)[:shared_path_count]
    write_files(indexed_directory, {path: 100 + FILES[path] for path in shared_paths})
    assert "more than half" in collection.index(indexed_directory).withheld
    assert get_images_by_path(collection) == expected
    assert "more than half" in index_metadata(make_complete_csv(2)).withheld
    assert get_images_by_path(collection) == expected
    report = collection.index(indexed_directory, prune=True)
    assert (report.changed, report.removed) == (shared_path_count, 9 - shared_path_count)
    assert get_counts(report).keys() <= {"changed", "removed"}


@pytest.mark.parametrize("reuses_paths", [True, False])
def test_files_added_by_a_blocked_run_do_not_unblock_the_next(
    collection, indexed_directory, reuses_paths
):
    original_images = get_images_by_path(collection)
    for path in list(FILES)[1:]:
        (indexed_directory / path).unlink()
    offset = 0 if reuses_paths else 3
    files = {f"{'abc'[i % 3]}/{i // 3 + offset}.png": 100 + i for i in range(1, 30)}
    write_files(indexed_directory, files)
    for _ in range(3):
        assert "more than half" in collection.index(indexed_directory).withheld
        assert get_images_by_path(collection).items() >= original_images.items()
    collection.index(indexed_directory, prune=True)
    (indexed_directory / "a/0.png").unlink()
    assert get_counts(collection.index(indexed_directory)) == {"removed": 1}


def test_the_metadata_check_covers_unavailable_files(collection, indexed_directory, index_metadata):
    index_metadata(make_complete_csv(1))
    for name in "ab":
        clear_directory(indexed_directory / name)
    assert "would erase" in index_metadata(make_complete_csv(1).replace(",1\n", ",\n", 6)).withheld
    assert get_distinct_values(collection) == {("label 1", "1")}


def test_a_column_may_be_emptied_but_not_omitted(index_metadata):
    index_metadata("path,origin,sale\n.,Solo,\na,,yes\n")
    assert "no column 'sale'" in index_metadata("path,origin\n.,Solo\na,\n").withheld
    assert index_metadata("path,origin,sale\n.,Solo,\na,,\n").described == 3


def test_an_emptied_directory_blocks_only_the_removals_below_it(collection, indexed_directory):
    for name in "ab":
        clear_directory(indexed_directory / name)
    (indexed_directory / "c/0.png").unlink()
    report = collection.index(indexed_directory)
    assert (report.removed, report.images) == (1, 8)
    assert report.withheld.startswith("6 of the images are missing, but a is unexpectedly empty")


@pytest.mark.parametrize("prune", [False, True])
def test_images_without_a_row_keep_their_values(collection, index_metadata, prune):
    index_metadata(make_complete_csv(1))
    half = "".join(make_complete_csv(2).splitlines(keepends=True)[:5])
    report = index_metadata(half, prune=prune)
    assert (get_counts(report), report.without_row) == ({"changed": 4, "described": 4}, 5)
    assert collection.values("sku") == {"1": 5, "2": 4}
    assert collection.values("label") == {"label 1": 5, "label 2": 4}
    assert get_counts(index_metadata(half)) == {}
    assert index_metadata(half, replace_metadata=True).described == 5
    assert collection.values("sku") == {"2": 4}


def test_a_truncated_file_does_not_let_directory_rows_override_own_values(
    collection, index_metadata
):
    text = "path,origin\na,Solo\na/0.png,Bali\na/1.png,Yogyakarta\n"
    index_metadata(text)
    assert get_counts(index_metadata(text.removesuffix("a/1.png,Yogyakarta\n"))) == {}


def test_one_sources_metadata_file_leaves_another_source_alone(
    collection, indexed_directory, index_metadata, write_metadata, tmp_path
):
    loans = write_files(tmp_path / "loans", {"x.png": 70})
    text = "path,label,sku\nx.png,loan,7\nlate.png,loan,8\n"
    collection.index(loans, name="loans", metadata=write_metadata(text))
    assert collection.index(metadata=write_metadata(make_complete_csv(1))).without_row == 1
    collection.index(write_files(loans, {"late.png": 71}))
    assert get_distinct_values(collection) == {("label 1", "1"), ("loan", "7"), ("loan", "8")}
