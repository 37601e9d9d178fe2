"""The pages of one query partition one ranking, also where the index misses neighbors."""

import numpy as np
import pytest

from serupa import Collection
from serupa.indexer.vectors import build
from serupa.indexer.vectors.calibration import RecallCalibrator
from serupa.indexer.vectors.index import IvfSearchParams
from tests.support.collections import store_vectors
from tests.support.vectors import make_image_attributes

VECTORS = np.float32(np.random.default_rng(0).normal(size=(3000, 30)))
QUERIES = np.float32(np.random.default_rng(1).normal(size=(2, 30)))
PAGE_SIZES = (1, 6, 10, 31, 5, 64, 33, 50)
RANKING_LENGTH = sum(PAGE_SIZES)


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    """A compressed index with so few probes that each wider search finds missed images."""
    with (
        pytest.MonkeyPatch.context() as patch,
        Collection(tmp_path_factory.mktemp("pagination")) as collection,
    ):
        patch.setattr(build, "MAX_FLAT_INDEX_VALUES", 20_000)
        patch.setattr(RecallCalibrator, "find_cheapest_params", lambda *_: IvfSearchParams(2, 2))
        store_vectors(collection, VECTORS, "cosine", make_image_attributes)
        collection.maintenance.refresh(preload_default=True)
        yield collection


@pytest.mark.parametrize("ranking", ["plain", "context"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"like": [1, 2]},
        {"label": "common 1"},
        {"label": "common 1", "folder": "folder2"},
        {"where": "sku<300"},
        {"group_by": "sku"},
        {"group_by": "sku", "folder": "folder2"},
        {"group_by": "label"},
        {"max_distance": 0.65},
    ],
    ids=str,
)
def test_pages_of_any_size_partition_one_ranking(collection, ranking, options):
    for query in QUERIES:

        def search(k, offset=0, query=query):
            hits = collection.search(vector=query, k=k, offset=offset, ranking=ranking, **options)
            return [(hit.distance, hit.id) for hit in hits]

        expected = search(RANKING_LENGTH)
        assert len({image_id for _, image_id in expected}) == len(expected) > 0
        assert expected == sorted(expected, key=lambda hit: hit[0])
        pages = []
        for page_size in PAGE_SIZES:
            pages += search(page_size, offset=len(pages))
        assert pages == expected


@pytest.mark.parametrize("ranking", ["plain", "context"])
def test_the_pages_together_contain_every_image(collection, ranking):
    image_ids = [
        hit.id
        for offset in range(0, 4000, 1000)
        for hit in collection.search(vector=QUERIES[0], k=1000, offset=offset, ranking=ranking)
    ]
    assert sorted(image_ids) == list(range(1, 3001))


def test_an_image_that_was_found_late_keeps_its_plain_distance(collection):
    hits = collection.search(vector=QUERIES[0], k=48)
    assert hits[16].plain_distance < hits[15].distance == hits[16].distance
