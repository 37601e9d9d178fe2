"""The `Reranker` interface, and the neighborhood reranker: its arithmetic and its guarantees."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from serupa import Collection
from serupa.indexer.evaluation.retrieval import RankingConfig, score_queries
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.indexer.search.metrics import compute_distances
from serupa.indexer.search.rerankers import RERANKERS, apply_rerankers, neighborhood
from serupa.indexer.search.rerankers.base import CandidatePool, RerankQuery
from tests.support.collections import index_images, store_vectors
from tests.support.vectors import get_rows, make_clustered_vectors, make_image_attributes


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def build_knn_affinity(points, neighbor_count):
    neighbors = np.argsort(cdist(points, points, "cosine"))[:, 1 : neighbor_count + 1]
    rows = range(len(points))
    return np.array(
        [[(0, 0.3, 2)[int(j in neighbors[i]) + int(i in neighbors[j])] for j in rows] for i in rows]
    )


def reverse_candidates(query, candidates):
    """A reranker that reverses the order of all candidates but the first."""
    assert (np.diff(candidates.distances) >= 0).all()
    return np.concatenate([candidates.distances[:1], candidates.distances[:0:-1]])


def test_a_new_reranker_applies_to_both_search_and_evaluation(collection, monkeypatch):
    vectors = make_clustered_vectors(1, 300)
    store_vectors(collection, vectors, "cosine")
    rows_before = get_rows(collection.search(like=1, k=149, ranking="context"))
    monkeypatch.setitem(RERANKERS, "context", [*RERANKERS["context"], reverse_candidates])

    rows = get_rows(collection.search(like=1, k=149, ranking="context"))
    assert rows == rows_before[::-1]
    config = RankingConfig("cosine", "context")
    scores = score_queries(vectors, np.arange(300) % 3, np.array([0]), config, (1,))
    assert scores.neighbors[0].tolist() == rows[:8]


def test_the_gram_matrix_gives_the_same_values_as_the_vectors():
    vectors = make_clustered_vectors(1, 61)
    points = normalize_rows(np.float64(vectors))
    points = normalize_rows(points - 0.7 * points[1:].mean(0))
    cosines = points @ points.T
    centered_cosines = neighborhood._compute_centered_cosines(vectors, "cosine")
    assert centered_cosines == pytest.approx(cosines, abs=1e-5)

    affinity = build_knn_affinity(points[1:], 5)
    scatter = sum(
        affinity[i, j] * np.outer(points[1 + i] - points[1 + j], points[1 + i] - points[1 + j])
        for i in range(60)
        for j in range(i)
    )
    variances, axes = np.linalg.eigh(scatter)
    whitened = normalize_rows(points @ axes / np.sqrt(variances + 0.008 * variances.sum()))
    assert neighborhood._whiten_cosines(cosines) == pytest.approx(whitened @ whitened.T, abs=1e-5)

    query, candidates = whitened[0], whitened[1:]
    transition = build_knn_affinity(candidates, 8)
    transition /= np.sqrt(np.outer(transition.sum(1), transition.sum(1)))
    smoothed = transition @ transition @ candidates
    best_rows = np.argsort(-candidates @ query)[:8]
    expanded_query = sum(smoothed[row] / rank for rank, row in enumerate(best_rows, start=1))
    similarities = neighborhood._compute_diffusion_similarity(
        candidates @ candidates.T, candidates @ query
    )
    expected = normalize_rows(smoothed) @ normalize_rows(expanded_query)
    assert similarities == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("error")
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([1, 2, 19, 21, 60, 151]),
    dimension=st.sampled_from([1, 2, 30]),
    metric=st.sampled_from(["cosine", "euclidean", "manhattan", "braycurtis"]),
    spread=st.sampled_from([0, 1e-6, 1]),
    scale=st.sampled_from([1e-20, 1, 1e12]),
    is_zero_query=st.booleans(),
)
def test_reranking_preserves_the_maximum_zeros_and_ties(
    seed, count, dimension, metric, spread, scale, is_zero_query
):
    rng = np.random.default_rng(seed)
    vectors = np.float32(scale * (1 + spread * rng.normal(size=(count, dimension))))
    vectors[rng.integers(count, size=count // 8)] = 0
    vectors[rng.integers(count, size=count // 8)] = vectors[-1]
    query = np.zeros_like(vectors[0]) if is_zero_query else vectors[0]
    distances = compute_distances(query[None], vectors, metric)[0]
    order = np.argsort(distances)
    pool = CandidatePool(order, vectors[order], distances[order])
    reranked = apply_rerankers("context", RerankQuery(query, metric), pool)
    plain = pool.distances[: len(reranked)]
    assert np.isfinite(reranked).all()
    assert reranked.max(initial=0) == plain.max(initial=0)
    assert np.array_equal(reranked == 0, plain == 0)
    assert all(len(set(reranked[plain == distance])) == 1 for distance in plain)


def make_vectors_with_nuisance(seed, count):
    """Return vectors and their 20 classes, which all vary along the same 3 nuisance directions."""
    centers, directions = np.split(np.random.default_rng(0).normal(size=(23, 48)), [20])
    rng = np.random.default_rng(seed)
    classes = np.arange(count) % 20
    noise = rng.normal(size=(count, 3)) @ directions + 0.5 * rng.normal(size=(count, 48))
    return np.float32(0.8 * centers[classes] + noise), classes


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"folder": ["0", "1"]}, {"folder": "0"}], ids=str)
def test_context_ranking_improves_precision(tmp_path, min_recall, options):
    vectors, classes = make_vectors_with_nuisance(1, 1200)

    def make_attributes(row):
        return ImageAttributes(f"{row % 3}/{row}", str(classes[row]), {})

    def measure_precision(ranking):
        return np.mean(
            [
                hit.label == str(label)
                for query, label in zip(*make_vectors_with_nuisance(2, 20), strict=True)
                for hit in collection.search(vector=query, ranking=ranking, **options)
            ]
        )

    with Collection(tmp_path) as collection:
        store_vectors(collection, vectors, "cosine", make_attributes)
        assert measure_precision("context") > measure_precision("plain") + 0.1


@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
def test_the_pool_comes_first_and_the_rest_follows_in_plain_order(collection, metric, min_recall):
    vectors = make_clustered_vectors(1, 2000)
    store_vectors(collection, vectors, metric, make_image_attributes)
    collection.remove(int(np.argsort(cdist(vectors[:1], vectors))[0, 3]) + 1)

    def search(ranking="context", **options):
        return list(collection.search(vector=vectors[0], ranking=ranking, **options))

    hits = search(k=400)
    distances = [hit.distance for hit in hits]
    assert (hits[0].id, distances[0]) == (1, 0)
    assert distances == sorted(distances)
    true_distances = compute_distances(vectors[:1], vectors, metric)[0]
    assert [hit.plain_distance for hit in hits] == true_distances[get_rows(hits)].tolist()
    assert len({hit.id for hit in hits}) == 400
    assert all(search(k=k) == hits[:k] for k in (1, 16, 112))
    assert search(k=400, max_distance=distances[30]) == hits[:31]
    assert collection.search(like=1, ranking="context") == hits[1:17]

    plain_hits = search("plain", k=400)
    assert get_rows(hits[:150]) != get_rows(plain_hits[:150])
    if min_recall == 1:
        assert distances[149] == plain_hits[149].distance
        assert hits[150:] == plain_hits[150:]


@pytest.mark.parametrize(
    ("group_by", "get_group"),
    [("sku", lambda hit: hit.metadata["SKU"]), ("label", lambda hit: hit.label)],
)
def test_grouping_keeps_the_first_hit_of_each_group(collection, group_by, get_group):
    vectors = make_clustered_vectors(1, 1000)
    store_vectors(collection, vectors, "cosine", make_image_attributes)
    first_by_group = {}
    for hit in collection.search(vector=vectors[0], ranking="context", k=1000):
        first_by_group.setdefault(get_group(hit), hit)
    hits = collection.search(vector=vectors[0], ranking="context", k=130, group_by=group_by)
    assert hits == [*first_by_group.values()][:130]


@pytest.mark.parametrize("labels", [["rare"], ["common 1"], ["common 1", "common 2"]])
def test_a_filter_ranks_as_a_collection_of_its_matches_would(tmp_path, labels):
    vectors = make_clustered_vectors(1, 2000)
    rows = [row for row in range(2000) if make_image_attributes(row).label in labels]
    with Collection(tmp_path / "all") as full, Collection(tmp_path / "subset") as subset:
        store_vectors(full, vectors, "cosine", make_image_attributes)
        store_vectors(subset, vectors[rows], "cosine", lambda n: make_image_attributes(rows[n]))
        for query in make_clustered_vectors(2, 4):
            hits = full.search(vector=query, ranking="context", label=labels)
            expected = subset.search(vector=query, ranking="context")
            assert [(hit.path, hit.distance) for hit in hits] == [
                (hit.path, hit.distance) for hit in expected
            ]


def test_a_tie_that_overflows_the_pool_is_ordered_by_id(collection):
    vectors = make_clustered_vectors(1, 700)
    vectors[100:600] = vectors[100]
    store_vectors(collection, vectors, "cosine")
    for query in (vectors[100], vectors[100] + 0.01, np.zeros(30)):
        plain_hits = collection.search(vector=query, ranking="plain")
        assert collection.search(vector=query, ranking="context") == plain_hits
        assert len(plain_hits) == 16


def test_reranked_hits_keep_their_best_region(collection):
    regions = make_clustered_vectors(1, 1000).reshape(100, 10, -1)
    store_vectors(collection, regions, "cosine")
    queries = make_clustered_vectors(2, 1)
    for hit in collection.search(vector=queries[0], ranking="context"):
        assert hit.region.x == cdist(queries, regions[hit.id - 1], "cosine").argmin()


def test_an_open_collection_follows_a_change_of_the_default_ranking(collection, sample):
    index_images(collection, sample)
    plain_hits = collection.search(like=1)
    context_hits = collection.search(like=1, ranking="context")
    index_images(collection, sample, ranking="context")
    assert collection.search(like=1) == context_hits != plain_hits
