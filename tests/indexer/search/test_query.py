"""Relevance feedback by positive and negative examples."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from serupa.errors import InvalidValueError, NotFoundError
from tests.support.collections import store_vectors
from tests.support.vectors import make_clustered_vectors

VECTORS = make_clustered_vectors(1, 1000)
UNIT_VECTORS = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
each_normalization = pytest.mark.parametrize(
    ("metric", "rows"), [("cosine", UNIT_VECTORS), ("euclidean", VECTORS)]
)


def search_ids(collection, **query):
    return [hit.id for hit in collection.search(**query)]


def find_nearest_ids(vector, metric, excluded_ids):
    image_ids = np.argsort(cdist([vector], VECTORS, metric)[0]) + 1
    return [image_id for image_id in image_ids.tolist() if image_id not in excluded_ids][:16]


@each_normalization
def test_positive_examples_are_averaged_and_excluded(collection, metric, rows):
    store_vectors(collection, VECTORS, metric)
    expected = find_nearest_ids(rows[:3].mean(0), metric, {1, 2, 3})
    assert search_ids(collection, like=[1, 2, 3, 3]) == expected


@each_normalization
def test_negative_examples_move_the_query_away_and_are_excluded(collection, metric, rows):
    store_vectors(collection, VECTORS, metric)
    expected = find_nearest_ids(2 * rows[:3].mean(0) - rows[3:5].mean(0), metric, {1, 2, 4, 5})
    assert search_ids(collection, vector=VECTORS[2], like=[1, 2], unlike=[4, 5]) == expected


def test_negative_examples_alone_find_the_most_dissimilar_images(collection, min_recall):
    store_vectors(collection, VECTORS, "cosine")
    expected = find_nearest_ids(-VECTORS[0], "cosine", {1})
    assert len({*search_ids(collection, unlike=1)} & {*expected}) >= int(16 * min_recall)


@pytest.mark.parametrize(
    ("query", "error", "message"),
    [
        ({}, InvalidValueError, "query: The query is empty"),
        ({"unlike": 1}, InvalidValueError, "unlike: .* 'cosine', but .* uses 'manhattan'"),
        ({"like": [1, 2], "unlike": 2}, InvalidValueError, "unlike: Image 2 is also in `like=`"),
        ({"like": [1, 5000]}, NotFoundError, "5000"),
        ({"like": [*range(1, 61)], "unlike": [*range(61, 102)]}, InvalidValueError, "100.*101"),
        ({"vector": [1, 2]}, InvalidValueError, r"vector: .* 30 values; got the shape \(2,\)"),
    ],
)
def test_an_invalid_query_is_rejected_with_its_value(collection, query, error, message):
    store_vectors(collection, VECTORS[:10], "manhattan")
    with pytest.raises(error, match=message):
        collection.search(**query)
