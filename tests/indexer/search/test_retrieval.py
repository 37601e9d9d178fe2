"""Searches against SciPy's brute force, on exact and on compressed indexes."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from serupa import Collection
from serupa.indexer.search.index_manager import load_cached_index
from tests.support.collections import store_vectors
from tests.support.vectors import get_rows, make_clustered_vectors, make_image_attributes

each_metric = pytest.mark.parametrize("metric", ["cosine", "euclidean", "manhattan", "braycurtis"])
IMAGE_COUNT = 3000
QUERIES = make_clustered_vectors(2, 8)


def compute_true_distances(query, vectors, metric):
    return cdist([query], vectors, "cityblock" if metric == "manhattan" else metric)[0]


def get_label(row):
    return make_image_attributes(row).label


class GroundTruth:
    """A collection of 3,000 indexed images and 50 in the delta index, with their vectors."""

    def __init__(self, collection, metric, min_recall):
        self.collection, self._metric, self._min_recall = collection, metric, min_recall
        self.vectors = make_clustered_vectors(1, IMAGE_COUNT + 50)
        store_vectors(collection, self.vectors[:IMAGE_COUNT], metric, make_image_attributes)
        collection.maintenance.refresh(preload_default=True)
        with collection.catalog.read_transaction() as reader:
            index = load_cached_index(reader, reader.get_space(), collection.directory)
        assert index.vector_index.is_compressed == (min_recall < 1)
        store_vectors(collection, self.vectors[IMAGE_COUNT:], metric, make_image_attributes)

    def assert_recall(self, is_match=lambda row: True, get_group=lambda row: row, k=16, **options):
        """Assert that searches with `options` find the best matching row of the first groups."""
        recalls = []
        for query in QUERIES:
            hits = self.collection.search(vector=query, k=k, **options)
            true_distances = compute_true_distances(query, self.vectors, self._metric)
            best_by_group = {}
            for row in filter(is_match, np.argsort(true_distances, kind="stable").tolist()):
                best_by_group.setdefault(get_group(row), row)
            rows, expected_rows = get_rows(hits), [*best_by_group.values()][:k]
            assert len(rows) == len(expected_rows)
            assert all(map(is_match, rows))
            plain_distances = [hit.plain_distance for hit in hits]
            assert plain_distances == pytest.approx(true_distances[rows], abs=1e-12)
            assert [hit.distance for hit in hits] == np.maximum.accumulate(plain_distances).tolist()
            assert plain_distances[:16] == sorted(plain_distances[:16])
            recalls.append(len({*rows} & {*expected_rows}) / len(expected_rows))
        assert np.mean(recalls) >= self._min_recall


@pytest.mark.slow
@each_metric
def test_searches_filters_and_groups_reach_the_recall(collection, metric, min_recall):
    truth = GroundTruth(collection, metric, min_recall)
    truth.assert_recall()
    truth.assert_recall(k=100)
    truth.assert_recall(lambda row: row % 170 == 0, label="rare")
    truth.assert_recall(lambda row: row // 7 == 3, where="sku:0003")
    labels = ["common 1", "rare"]
    truth.assert_recall(
        lambda row: row % 5 == 2 and get_label(row) in labels, label=labels, folder="folder2/"
    )
    truth.assert_recall(get_group=lambda row: row // 7, group_by="sku")
    truth.assert_recall(get_group=get_label, group_by="label")
    truth.assert_recall(lambda row: row % 5 == 0, get_label, folder="folder0", group_by="label")
    assert collection.search(vector=QUERIES[0], label="absent") == []


def test_searches_follow_additions_and_deletions(collection, min_recall):
    truth = GroundTruth(collection, "cosine", min_recall)
    [hit] = collection.search(vector=truth.vectors[-1], k=1)
    assert (hit.id, hit.distance) == (len(truth.vectors), 0)

    deleted_rows = set(np.argsort(cdist(QUERIES[:1], truth.vectors)[0])[:300].tolist())
    with collection.catalog.write_transaction() as writer:
        writer.remove_images([row + 1 for row in deleted_rows])
    truth.assert_recall(lambda row: row not in deleted_rows)


@pytest.mark.parametrize(
    ("options", "rows"), [({}, range(300)), ({"folder": "folder1"}, range(1, 300, 5))]
)
def test_an_image_is_ranked_by_its_best_region(collection, min_recall, options, rows):
    regions = make_clustered_vectors(1, IMAGE_COUNT).reshape(300, 10, -1)
    store_vectors(collection, regions, "euclidean", make_image_attributes)
    recalls = []
    for query in QUERIES:
        true_distances = np.linalg.norm(np.float64(regions) - query, axis=2)
        nearest_rows = np.array(rows)[np.argsort(true_distances[rows].min(axis=1))[:16]]
        expected = {(row, true_distances[row].argmin()) for row in nearest_rows}
        hits = collection.search(vector=query, **options)
        actual = [(hit.id - 1, hit.region.x) for hit in hits]
        recalls.append(len(expected & {*actual}) / 16)
        assert [hit.distance for hit in hits] == pytest.approx(
            [true_distances[pair] for pair in actual]
        )
    assert np.mean(recalls) >= min_recall


@each_metric
def test_ties_are_ordered_by_id_and_zero_vectors_have_finite_distances(collection, metric):
    vectors = make_clustered_vectors(1, 300)
    vectors[50:250:2], vectors[51:250:2] = 0, vectors[0]
    store_vectors(collection, vectors, metric)
    for query_row, expected_rows in [(50, [*range(50, 82, 2)]), (0, [0, *range(51, 81, 2)])]:
        hits = collection.search(vector=vectors[query_row])
        assert (get_rows(hits), {hit.distance for hit in hits}) == (expected_rows, {0})
    distances = [hit.distance for hit in collection.search(vector=vectors[50], k=1000)]
    assert len(distances) == 300
    assert np.isfinite(distances).all()


def test_max_distance_truncates_the_results(collection):
    vectors = make_clustered_vectors(1, 200)
    store_vectors(collection, vectors, "manhattan")
    true_distances = compute_true_distances(vectors[7], vectors, "manhattan")
    hits = collection.search(vector=vectors[7], max_distance=np.sort(true_distances)[3] + 1e-9)
    assert get_rows(hits) == np.argsort(true_distances)[:4].tolist()


def test_a_cached_filter_follows_additions_and_edits(collection):
    vectors = make_clustered_vectors(1, 400)

    def list_rare_rows():
        return sorted(get_rows(collection.search(vector=vectors[1], label="rare")))

    store_vectors(collection, vectors[:300], "cosine", make_image_attributes)
    assert list_rare_rows() == [0, 170]
    store_vectors(collection, vectors[300:], "cosine", make_image_attributes)
    assert list_rare_rows() == [0, 170, 340]
    collection.edit(1, label="common 0")
    collection.edit(100, label="rare")
    assert list_rare_rows() == [99, 170, 340]


@pytest.mark.slow
def test_thousands_of_ties_take_little_memory(tmp_path, min_recall):
    vectors = make_clustered_vectors(1, 4000, dimension=768)
    vectors[500:3500] = vectors[500]
    with Collection(tmp_path) as collection:
        store_vectors(collection, vectors, "cosine")
        collection.maintenance.refresh(preload_default=True)
        tracemalloc.start()
        hits = collection.search(vector=vectors[500])
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert [hit.distance for hit in hits] == [0] * 16
    assert peak_bytes < 10e6
    assert get_rows(hits) == list(range(500, 516)) or min_recall < 1
