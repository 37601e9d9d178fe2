"""Exports and label issues."""

import csv

import numpy as np
import pytest
from pyarrow import parquet
from scipy.spatial.distance import cdist

import serupa
from harness.images import make_png
from serupa.indexer import export, scan
from serupa.indexer.embedding.embedder import Embedder
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.indexer.vectors import build
from tests.support.collections import store_vectors


@pytest.fixture
def shop(tmp_path, database_url, sample, monkeypatch):
    """A collection of 49 images that exports in several batches, and can no longer embed."""
    monkeypatch.setattr(scan, "IMAGE_BATCH_SIZE", 20)
    monkeypatch.setattr(export, "_ROW_GROUP_BYTES", 5000)
    with serupa.Collection(tmp_path / "c", database_url=database_url) as collection:
        collection.index(sample, encoder="lbp", ranking="context")
        fields = {"id": "00412", "=cmd": '=1+"1"\n', "price": "-5", "sizes": ["S", "é"]}
        collection.add(make_png(1), key="@me", metadata=fields)
        collection.edit(1, metadata={"SIZES": "M"})
        monkeypatch.setattr(Embedder, "embed_regions", None)
        yield collection


def test_parquet_has_the_records_vectors_and_search_results(shop, tmp_path):
    assert shop.export(tmp_path / "out.parquet", vectors=True, neighbours=3) == 49
    rows = parquet.read_table(tmp_path / "out.parquet").to_pylist()
    ids, vectors = shop.vectors()
    assert [row["id"] for row in rows] == ids.tolist()
    assert np.array_equal([row["vector"] for row in rows], vectors)
    for row in rows:
        expected = [(hit.id, hit.distance) for hit in shop.search(like=row["id"], k=3)]
        assert list(zip(row["neighbours"], row["distances"], strict=True)) == expected
    last = rows[-1]
    assert (last["key"], last["metadata.id"], last["=cmd"]) == ("@me", "00412", '=1+"1"\n')
    assert [rows[n]["sizes"] for n in (0, 1, -1)] == [["M"], None, ["S", "é"]]


def test_an_export_without_matches_has_no_rows(shop, tmp_path):
    assert shop.export(tmp_path / "none.parquet", label="none") == 0
    assert parquet.read_table(tmp_path / "none.parquet").num_rows == 0


def test_csv_escapes_formulas_and_has_a_column_for_each_value(shop, tmp_path):
    shop.export(tmp_path / "out.csv", vectors=True, neighbours=60, where="price<0")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    cells = [row[name] for name in ("key", "'=cmd", "price", "sizes", "neighbour_49")]
    assert cells == ["'@me", '\'=1+"1"\n', "-5", "S; é", ""]
    assert int(row["neighbour_1"]) == shop.search(like=49)[0].id
    assert np.array_equal(
        np.float32([row[f"vector_{n}"] for n in range(59)]), shop.vectors()[1][-1]
    )


def test_an_unknown_extension_is_rejected(shop, tmp_path):
    with pytest.raises(serupa.InvalidValueError, match=r"\.parquet or \.csv; got 'out.xlsx'"):
        shop.export(tmp_path / "out.xlsx")


def make_classes(image_count, class_count):
    """Return vectors in separate clusters, and the cluster of each."""
    rng = np.random.default_rng(0)
    classes = np.arange(image_count) % class_count
    centers = rng.normal(size=(class_count, 30))
    return np.float32(centers[classes] + 0.6 * rng.normal(size=(image_count, 30))), classes


def store_labeled_vectors(collection, vectors, labels_by_row):
    store_vectors(
        collection, vectors, "cosine", lambda row: ImageAttributes("", labels_by_row.get(row), {})
    )


@pytest.fixture(params=["exact", "compressed"])
def index_type(request, monkeypatch):
    if request.param == "compressed":
        monkeypatch.setattr(build, "MAX_FLAT_INDEX_VALUES", 10_000)


@pytest.mark.usefixtures("index_type")
def test_swapped_labels_come_first_with_the_true_label(collection):
    vectors, classes = make_classes(1200, 20)
    swapped_rows = np.random.default_rng(1).choice(1200, 30, replace=False).tolist()
    labels = {row: f"{classes[row]}" for row in range(1200) if row % 9}
    labels |= {row: f"{(classes[row] + 1) % 20}" for row in swapped_rows}
    store_labeled_vectors(collection, vectors, labels)
    issues = collection.doubts(limit=30)
    assert {issue.id - 1: issue.likelier for issue in issues} == {
        row: f"{classes[row]}" for row in swapped_rows
    }
    margins = [issue.doubt for issue in issues]
    assert margins == sorted(margins, reverse=True)


@pytest.mark.usefixtures("index_type")
def test_with_5_percent_labeled_only_wrong_labels_are_reported(collection):
    vectors, classes = make_classes(2000, 2)
    labels = {row: f"{classes[row]}" for row in range(100)}
    wrong_rows = {0, 1, 2, 3}
    labels |= {row: f"{1 - classes[row]}" for row in wrong_rows}
    store_labeled_vectors(collection, vectors, labels)
    assert {issue.id - 1 for issue in collection.doubts()} == wrong_rows


@pytest.mark.parametrize("labeled_count", [10, 50, 500, 1000])
def test_the_16_nearest_labeled_images_vote(collection, labeled_count):
    vectors, _ = make_classes(1000, 4)
    labels = {row: f"{row % 3}" for row in range(labeled_count)}
    store_labeled_vectors(collection, vectors, labels)
    collection.doubts()  # The index and the filter cache keep the images that are deleted below.
    with collection.catalog.write_transaction() as writer:
        writer.remove_images([row + 1 for row in range(0, labeled_count, 8)])

    rows, expected_margins = np.array([row for row in labels if row % 8]), {}
    for row in rows:
        voters = rows[np.argsort(cdist(vectors[[row]], vectors[rows], "cosine")[0])[1:17]]
        weights = 1 / np.arange(1, len(voters) + 1)
        votes = np.bincount(voters % 3, weights, minlength=3) / weights.sum()
        if votes.max() > votes[row % 3]:
            expected_margins[row] = votes.max() - votes[row % 3]
    margins = {issue.id - 1: issue.doubt for issue in collection.doubts(limit=1000)}
    assert margins == pytest.approx(expected_margins)


def test_a_labeled_copy_votes_between_two_unlabeled_copies(collection):
    collection.create(encoder="lbp")
    for label in (None, "parang", None):
        collection.add(make_png(1), label=label)
    judged = collection.add(make_png(2), label="kawung")
    issues = {issue.id: issue.likelier for issue in collection.doubts()}
    assert issues[judged.id] == "parang"
