"""A search waits for an index build only if there is no usable index file."""

import threading
from unittest.mock import Mock

import pytest

from serupa import Collection
from serupa.errors import SerupaError
from serupa.indexer import maintenance
from serupa.indexer.search import index_manager
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.vectors import build
from serupa.indexer.vectors.index import VectorIndex
from tests.support.collections import store_vectors
from tests.support.vectors import get_rows, make_clustered_vectors

VECTORS = make_clustered_vectors(1, 1200)


def assert_finds_last_vector(collection):
    assert get_rows(collection.search(vector=VECTORS[-1], k=1)) == [len(VECTORS) - 1]


def is_index_file_compressed(collection):
    with collection.catalog.read_transaction() as reader:
        index = index_manager.load_cached_index(reader, reader.get_space(), collection.directory)
    return index.vector_index.is_compressed


@pytest.fixture
def outgrown(tmp_path, monkeypatch):
    """A collection that has loaded nothing, and whose flat index file is due for a rebuild."""
    monkeypatch.setattr(build, "MAX_FLAT_INDEX_VALUES", 20_000)
    with Collection(tmp_path) as collection:
        store_vectors(collection, VECTORS[:100], "cosine")
        collection.maintenance.refresh(preload_default=True)
        store_vectors(collection, VECTORS[100:], "cosine")
    with Collection(tmp_path) as collection:
        yield collection


def test_a_search_uses_an_index_file_that_is_due_for_a_rebuild(outgrown, monkeypatch):
    monkeypatch.setattr(index_manager, "build_vector_index", None)
    assert_finds_last_vector(outgrown)
    assert not is_index_file_compressed(outgrown)


def test_a_search_builds_the_index_if_the_file_is_missing(outgrown):
    (outgrown.directory / "vectors.faiss").unlink()
    assert_finds_last_vector(outgrown)
    assert is_index_file_compressed(outgrown)


def test_a_search_builds_the_index_if_a_flat_one_would_take_too_much_memory(outgrown, monkeypatch):
    monkeypatch.setattr(index_manager, "MAX_FLAT_BACKLOG_VALUES", 30_000)
    assert_finds_last_vector(outgrown)
    assert is_index_file_compressed(outgrown)


def test_searches_continue_during_the_rebuild_that_they_start(outgrown, monkeypatch):
    build_started, searches_finished, build_threads = threading.Event(), threading.Event(), []

    def build_after_searches(*arguments):
        build_threads.append(threading.current_thread())
        build_started.set()
        assert searches_finished.wait(20)
        return build.build_vector_index(*arguments)

    monkeypatch.setattr(index_manager, "build_vector_index", build_after_searches)
    monkeypatch.setattr(maintenance, "REFRESH_INTERVAL_SECONDS", -1)
    assert_finds_last_vector(outgrown)
    assert_finds_last_vector(outgrown)
    assert build_started.wait(20)
    assert_finds_last_vector(outgrown)
    searches_finished.set()
    outgrown.maintenance.wait()
    assert [thread.name for thread in build_threads] == ["serupa-refresh"]
    assert is_index_file_compressed(outgrown)
    assert_finds_last_vector(outgrown)


def test_a_failed_background_refresh_is_logged_and_retried(outgrown, monkeypatch, caplog):
    refresh = Mock(side_effect=SerupaError("The disk is full."))
    monkeypatch.setattr(ResourceCache, "refresh", refresh)
    monkeypatch.setattr(maintenance, "REFRESH_INTERVAL_SECONDS", -1)
    for _ in range(3):
        assert_finds_last_vector(outgrown)
        outgrown.maintenance.wait()
    assert refresh.call_count == caplog.text.count("The disk is full.") == 2


def test_a_search_by_vector_or_example_loads_no_model(outgrown, monkeypatch):
    load_model = Mock()
    monkeypatch.setattr(ResourceCache, "get_embedder", load_model)
    monkeypatch.setattr(ResourceCache, "get_text_encoder", load_model)
    monkeypatch.setattr(maintenance, "REFRESH_INTERVAL_SECONDS", -1)
    outgrown.search(vector=VECTORS[0])
    outgrown.search(like=1)
    outgrown.maintenance.wait()
    load_model.assert_not_called()


def test_a_refresh_merges_a_large_delta_index(collection, monkeypatch, min_recall):
    monkeypatch.setattr("serupa.indexer.vectors.index.MAX_DELTA_VALUES", 100)
    merge = Mock(side_effect=VectorIndex.with_merged_delta)
    monkeypatch.setattr(VectorIndex, "with_merged_delta", lambda index: merge(index))
    store_vectors(collection, VECTORS[:1000], "cosine")
    collection.maintenance.refresh(preload_default=True)
    merge.reset_mock()
    store_vectors(collection, VECTORS[1000:], "cosine")
    for _ in range(2):
        collection.maintenance.refresh()
    merge.assert_called_once()
    assert_finds_last_vector(collection)


def test_an_index_file_that_is_behind_is_extended(tmp_path, monkeypatch, min_recall):
    with Collection(tmp_path) as collection:
        store_vectors(collection, VECTORS[:1000], "cosine")
        collection.maintenance.refresh(preload_default=True)
        store_vectors(collection, VECTORS[1000:], "cosine")
    monkeypatch.setattr(index_manager, "build_vector_index", None)
    with Collection(tmp_path) as collection:
        assert_finds_last_vector(collection)
        assert is_index_file_compressed(collection) == (min_recall < 1)
