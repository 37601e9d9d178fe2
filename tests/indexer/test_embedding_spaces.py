"""Adding, reconfiguring, replacing and removing the encoders of a collection."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
from joblib import cpu_count

from harness.images import make_png, write_files
from harness.programs import PROJECT_ROOT, run_cli, start_server
from serupa.app.api.scheduler import CapacityLimiter, RequestScheduler
from serupa.collection import Collection
from serupa.errors import InvalidValueError, SerupaError
from serupa.indexer.catalog import batching, vectors
from serupa.indexer.catalog.records import SpaceStage
from serupa.indexer.catalog.writer import CatalogWriter
from serupa.indexer.embedding.embedder import Embedder
from serupa.indexer.search.index_manager import load_or_build_index
from serupa.messages import Interface, format_message
from tests.support.collections import (
    clear_directory,
    get_counts,
    get_images_by_path,
    index_images,
    upload_image,
)

LARGE_PNG = make_png(50, (1700, 1600))
"""Large enough that an encoder with regions decodes it at another size."""


def get_distances_and_regions(collection, **options):
    hits = collection.search(LARGE_PNG, k=99, **options)
    return {hit.path: (hit.distance, hit.region) for hit in hits}


def list_encoder_names(collection):
    return [encoder.name for encoder in collection.encoders()]


def list_stored_space_names(collection):
    """Return the names of all spaces, including those that are backfilling or retired."""
    with collection.catalog.read_transaction() as reader:
        return [space.name for stage in SpaceStage for space in reader.list_spaces(stage)]


def interrupt_after_four_items(stage, done, total):
    if done == 5:
        raise KeyboardInterrupt


# Re-embedding and reconfiguring with `index`


def test_a_different_encoder_is_rejected_without_reembed(collection, indexed_directory):
    with pytest.raises(SerupaError, match="`reembed=True`") as error:
        collection.index(indexed_directory, encoder="ltp")
    cli_message = format_message(error.value, Interface.CLI)
    for reference in ("--encoder", "--reembed", "`serupa encoders add`"):
        assert reference in cli_message
    assert "Collection(" not in cli_message
    for encoder in (None, "lbp"):
        assert get_counts(collection.index(indexed_directory, encoder=encoder)) == {}
    assert list_encoder_names(collection) == ["lbp"]


def test_reembedding_resumes_keeps_records_and_serves_searches(
    collection, indexed_directory, write_metadata, monkeypatch
):
    collection.index(indexed_directory, metadata=write_metadata("path,sku\na,007\n"))
    upload_image(collection, make_png(100), "first.png", "uploaded", price="5")
    collection.remove(2)
    expected = get_images_by_path(collection)
    monkeypatch.setattr(batching, "COMMIT_BATCH_SIZE", 1)

    def upload_during_backfill(stage, done, total):
        if stage == "Re-embedding" and "late.png" not in expected:
            assert total == 5
            assert collection.search(make_png(100)).encoder == "lbp"
            expected["late.png"] = upload_image(collection, make_png(101), "late.png")

    reembed = partial(collection.index, indexed_directory, encoder="ltp", reembed=True)
    with pytest.raises(KeyboardInterrupt):
        reembed(progress=interrupt_after_four_items)
    reembed(progress=upload_during_backfill)
    assert get_images_by_path(collection) == expected
    assert collection.get_info().dimension == 118
    for seed, path in ((0, "a/0.png"), (100, "first.png"), (101, "late.png")):
        hit = collection.search(make_png(seed))[0]
        assert (hit.id, hit.distance) == (expected[path].id, 0)
    assert list_stored_space_names(collection) == ["ltp"]


def test_reembedding_fails_while_files_are_unavailable(collection, indexed_directory):
    clear_directory(indexed_directory / "a")
    with pytest.raises(SerupaError, match="old vectors remain active"):
        collection.index(indexed_directory, encoder="ltp", reembed=True)
    assert list_encoder_names(collection) == ["lbp"]
    assert len(get_images_by_path(collection)) == 9


def test_changing_the_metric_embeds_nothing(collection, indexed_directory, embed_calls):
    manhattan_distance = collection.search(make_png(0))[1].distance
    embed_calls.clear()
    collection.index(indexed_directory, metric="braycurtis")
    assert embed_calls == []
    assert collection.search(make_png(0))[1].distance == pytest.approx(manhattan_distance / 2)


def test_a_partly_purged_space_is_never_reused(collection, indexed_directory, monkeypatch):
    collection.index(indexed_directory, regions=True)
    purge_space_batch = CatalogWriter.purge_space_batch

    def purge_one_batch(writer, space_id):
        assert purge_space_batch(writer, space_id)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(vectors, "_DELETE_BATCH_SIZE", 3)
        patch.setattr(CatalogWriter, "purge_space_batch", purge_one_batch)
        collection.index(indexed_directory, regions=False)
    collection.index(indexed_directory, regions=True)
    assert collection.search(make_png(0))[0].region == (0, 0, 64, 48)
    assert list_stored_space_names(collection) == ["lbp"]


def test_indexing_reconfigures_only_the_named_encoder(collection, indexed_directory):
    collection.add_encoder("ltp", name="second")
    collection.index(indexed_directory, encoder="second", metric="cosine", regions=True)
    collection.index(indexed_directory, encoder="ltp")
    settings = [(encoder.metric, encoder.regions) for encoder in collection.encoders()]
    assert settings == [("manhattan", False), ("cosine", True)]
    with pytest.raises(SerupaError, match="add_encoder"):
        collection.index(indexed_directory, encoder="clbp")
    collection.index(indexed_directory, encoder="clbp", reembed=True)
    assert list_encoder_names(collection) == ["clbp", "second"]
    collection.index(indexed_directory, encoder="second", reembed=True)
    assert list_encoder_names(collection) == ["second"]
    assert collection.search(make_png(1))[0].distance == 0


def test_reembedding_rejects_the_name_of_another_encoder(collection, indexed_directory):
    collection.add_encoder("ltp", name="clbp")
    with pytest.raises(SerupaError, match="Another encoder is named clbp"):
        collection.index(indexed_directory, encoder="clbp", reembed=True)
    assert list_encoder_names(collection) == ["lbp", "clbp"]


def test_reembedding_distinguishes_two_spaces_of_one_model(collection, indexed_directory):
    collection.add_encoder("lbp", name="parts", regions=True)
    collection.set_default_encoder("parts")
    collection.index(indexed_directory, encoder="lbp", reembed=True)
    [encoder] = collection.encoders()
    assert (encoder.name, encoder.regions) == ("lbp", False)


# Additional encoders


@pytest.mark.slow
def test_each_space_equals_a_collection_with_only_that_encoder(
    collection, indexed_directory, tmp_path
):
    upload_image(collection, make_png(60), "early.png")
    collection.add_encoder("ltp", name="parts", regions=True, metric="cosine")
    (indexed_directory / "a/0.png").unlink()
    collection.index(write_files(indexed_directory, {"a/1.png": 61, "large.png": LARGE_PNG}))
    collection.remove(5)
    upload_image(collection, make_png(62), "late.png")
    collection.undelete(5)

    with Collection(tmp_path / "copy") as copy:
        collection.copy_to(copy)
        for name, encoder, options in (
            (None, "lbp", {}),
            ("parts", "ltp", {"regions": True, "metric": "cosine"}),
        ):
            with Collection(tmp_path / encoder) as reference:
                index_images(reference, indexed_directory, encoder, **options)
                upload_image(reference, make_png(60), "early.png")
                upload_image(reference, make_png(62), "late.png")
                expected = get_distances_and_regions(reference)
            assert get_distances_and_regions(collection, encoder=name) == expected
            assert get_distances_and_regions(copy, encoder=name) == expected


def test_an_interrupted_addition_is_inactive_and_resumes(
    collection, indexed_directory, monkeypatch
):
    monkeypatch.setattr(batching, "COMMIT_BATCH_SIZE", 1)
    stage_totals = []

    def upload_during_backfill(stage, done, total):
        if not stage_totals:
            upload_image(collection, make_png(70))
        if done == 1:
            stage_totals.append(total)

    with pytest.raises(KeyboardInterrupt):
        collection.add_encoder("ltp", progress=interrupt_after_four_items)
    assert list_encoder_names(collection) == ["lbp"]
    collection.index(indexed_directory, metric="cosine")
    for _ in range(2):
        collection.add_encoder("ltp", progress=upload_during_backfill)
    assert stage_totals == [5, 1]
    assert collection.search(make_png(70), encoder="ltp")[0].distance == 0


def test_an_interrupted_addition_can_be_removed(collection, indexed_directory):
    with pytest.raises(KeyboardInterrupt):
        collection.add_encoder("ltp", name="interrupted", progress=interrupt_after_four_items)
    collection.remove_encoder("interrupted")
    assert list_stored_space_names(collection) == ["lbp"]


def test_an_addition_requires_one_unmodified_copy_of_each_file(collection, indexed_directory):
    collection.index(write_files(indexed_directory, {"copies/1.png": 80, "copies/2.png": 80}))
    write_files(indexed_directory, {"copies/2.png": 81})
    collection.add_encoder("ltp")
    assert [hit.distance for hit in collection.search(make_png(80), k=2, encoder="ltp")] == [0, 0]
    write_files(indexed_directory, {"copies/1.png": 82})
    with pytest.raises(SerupaError, match="index their source again"):
        collection.add_encoder("clbp")
    collection.index(indexed_directory)
    collection.add_encoder("clbp")
    assert collection.search(make_png(82), encoder="clbp")[0].distance == 0


def test_changing_the_default_allows_removing_the_old_default(collection, indexed_directory):
    collection.add_encoder("ltp")
    expected = get_distances_and_regions(collection, encoder="ltp")
    with pytest.raises(InvalidValueError, match="is the default"):
        collection.remove_encoder("lbp")
    with pytest.raises(InvalidValueError, match="ltp already exists with different regions"):
        collection.add_encoder("ltp", regions=True)
    collection.set_default_encoder("ltp")
    assert list_encoder_names(collection) == ["ltp", "lbp"]
    assert get_distances_and_regions(collection) == expected
    collection.remove_encoder("lbp")
    assert [path.name for path in collection.directory.glob("*.faiss")] == ["vectors.1.faiss"]
    with pytest.raises(InvalidValueError, match=r"'lbp'.* ltp"):
        collection.search(make_png(1), encoder="lbp")


def test_adding_an_encoder_again_uses_the_stored_model(collection, indexed_directory, monkeypatch):
    collection.add_encoder("ltp")
    with pytest.raises(InvalidValueError, match="Another encoder is named lbp"):
        collection.add_encoder("ltp", name="lbp")
    monkeypatch.setattr("serupa.indexer.embedding_spaces.load_model", Mock(side_effect=OSError))
    collection.add_encoder("ltp", ranking="context")
    rankings = [(encoder.name, encoder.ranking) for encoder in collection.encoders()]
    assert rankings == [("lbp", "plain"), ("ltp", "context")]


def test_searches_waiting_for_an_index_do_not_block_others(
    collection, indexed_directory, monkeypatch
):
    collection.add_encoder("ltp")
    refresh, *_ = collection.maintenance.prepare_service()
    build_started, build_released = threading.Event(), threading.Event()

    def load_index_when_released(*arguments):
        build_started.set()
        assert build_released.wait(timeout=20)
        return load_or_build_index(*arguments)

    monkeypatch.setattr(
        "serupa.indexer.search.index_manager.load_or_build_index", load_index_when_released
    )
    scheduler, caller = RequestScheduler(CapacityLimiter(999, 999)), Mock()

    def start_search(**options):
        search = partial(collection.search, make_png(1), **options)
        return asyncio.create_task(scheduler.run(caller, search))

    async def run_searches():
        blocked_tasks = [start_search(encoder="ltp") for _ in range(2 * cpu_count() + 2)]
        assert await asyncio.to_thread(build_started.wait, 20)
        await asyncio.to_thread(refresh)
        default_hits = await start_search()
        build_released.set()
        return [default_hits, *await asyncio.gather(*blocked_tasks)]

    assert {hits[0].distance for hits in asyncio.run(run_searches())} == {0}
    scheduler.close()


def test_an_encoder_is_loaded_on_first_use(
    collection, indexed_directory, database_url, monkeypatch
):
    collection.add_encoder("ltp")
    loaded_architectures, initialize_embedder = [], Embedder.__init__

    def record_load(embedder, model, *arguments):
        loaded_architectures.append(model.config.architecture)
        initialize_embedder(embedder, model, *arguments)

    monkeypatch.setattr(Embedder, "__init__", record_load)
    with Collection(collection.directory, database_url=database_url) as reopened:
        refresh, *_ = reopened.maintenance.prepare_service()
        assert loaded_architectures == ["lbp"]
        for _ in range(2):
            reopened.search(make_png(1), encoder="ltp")
            refresh()
    assert loaded_architectures == ["lbp", "ltp"]


def test_a_format_1_collection_accepts_a_second_encoder(tmp_path):
    fixture = shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-1", tmp_path / "format-1")
    query = fixture / "images/kawung/generated.jpg"
    with Collection(fixture / "collection") as collection:
        collection.index(fixture / "images")
        expected_hits = collection.search(query)
        assert collection.add_encoder("lbp", name="plain").dimension == 59
        defaults = [(encoder.name, encoder.default) for encoder in collection.encoders()]
        assert defaults == [("cae", True), ("plain", False)]
        assert collection.search(query) == expected_hits
        _, stored_vectors = collection.vectors(encoder="plain")
        assert stored_vectors[0].tolist() == collection.embed(query, encoder="plain").tolist()


@pytest.mark.slow
def test_the_service_keeps_responding_during_encoder_commands(images, tmp_path, database_url):
    run_command = partial(run_cli, collection=tmp_path / "collection", database_url=database_url)
    run_command("index", images, "--encoder", "lbp")
    query_path = images / "parang/generated-soga-1.jpg"
    query = query_path.read_bytes()
    service_directory = tmp_path / ("replica" if database_url else "collection")
    with (
        start_server(service_directory, database_url=database_url, api_key="k") as service,
        ThreadPoolExecutor() as executor,
    ):
        default_hits = service.search(query)
        future = executor.submit(
            run_command, "encoders", "add", "ltp", "--regions", "--as", "parts"
        )
        while not future.done():
            assert service.search(query) == default_hits
        future.result()

        response = service.post("/search?encoder=parts", content=query).json()
        hits = response["results"]
        assert (response["encoder"], hits[0]["region"]["w"]) == ("parts", 96)
        vector = service.post("/embed?encoder=parts", content=query).json()["vector"]
        by_vector = service.post("/search/vector?encoder=parts", json={"vector": vector}).json()
        similar = service.get(f"/images/{default_hits[0]['id']}/similar?encoder=parts&k=15").json()
        similar_ids = [hit["id"] for hit in similar["results"]]
        assert [hit["id"] for hit in by_vector["results"][1:]] == similar_ids
        problem = service.post("/classify?encoder=absent", content=query).json()
        assert problem["errors"][0]["field"] == "encoder"
        output = run_command("search", query_path, "--encoder", "parts", "--json").stdout
        cli_distances = [hit["distance"] for hit in json.loads(output)["results"]]
        assert cli_distances == [hit["distance"] for hit in hits]

        run_command("encoders", "default", "parts")
        encoders = json.loads(run_command("encoders", "list", "--json").stdout)["encoders"]
        assert service.get("/collection").json()["encoders"] == encoders
        run_command("encoders", "remove", "lbp")
        assert service.search(query) == hits


def test_another_addition_keeps_an_unfinished_one(
    collection, indexed_directory, embed_calls, caplog, monkeypatch
):
    monkeypatch.setattr(batching, "COMMIT_BATCH_SIZE", 2)
    with pytest.raises(KeyboardInterrupt):
        collection.add_encoder("ltp", progress=interrupt_after_four_items)
    with pytest.raises(InvalidValueError, match=r"An unfinished encoder .* is named ltp"):
        collection.add_encoder("ldp", name="ltp")
    collection.add_encoder("ldp")
    assert "The encoder ltp is unfinished" in caplog.text
    embed_calls.clear()
    collection.add_encoder("ltp")
    assert 0 < len(embed_calls) < 9
    assert [len(collection.vectors(encoder=name)[0]) for name in ("ltp", "ldp")] == [9, 9]
