"""Indexing on a real Ray cluster of two nodes, both on loopback."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
import pytest

from harness.cluster import start_ray_cluster
from harness.images import make_png, write_files
from harness.programs import run_cli, wait_until
from serupa.collection import Collection
from serupa.concurrency import iter_results_in_order
from serupa.errors import SerupaError
from serupa.messages import Interface, format_message
from tests.support.collections import get_images_by_path, index_images


@pytest.fixture
def cluster():
    pytest.importorskip("ray")
    with start_ray_cluster() as running_cluster:
        yield running_cluster


def test_indexing_survives_a_node_failure_and_equals_local_indexing(cluster, tmp_path):
    files = {f"{seed % 7}/{seed}.png": make_png(seed, (128, 128)) for seed in range(400)}
    files |= {"broken.png": b"", "copy.png": files["0/0.png"]}
    image_directory = write_files(tmp_path / "images", files)
    [worker_node] = cluster.worker_nodes
    raylet = psutil.Process(worker_node.all_processes["raylet"][0].process.pid)
    arguments = "index", image_directory, "--encoder", "gabor", "--ray", cluster.address

    with (
        Collection(tmp_path / "ray") as distributed,
        Collection(tmp_path / "local") as local,
        ThreadPoolExecutor() as pool,
    ):

        def has_images():
            return distributed.catalog.open() and distributed.get_info().images

        future = pool.submit(run_cli, *arguments, collection=distributed.directory)
        wait_until(lambda: future.done() or has_images(), timeout_seconds=90)
        has_task = any("ray::" in child.name() for child in raylet.children(recursive=True))
        assert has_task, future.result()
        assert distributed.get_info().images < 400
        cluster.remove_node(worker_node, allow_graceful=False)
        assert future.result().stdout.startswith("401 added")

        index_images(local, image_directory, "gabor")
        assert get_images_by_path(distributed) == get_images_by_path(local)
        assert distributed.list_skipped() == local.list_skipped()
        query = make_png(1000)
        assert distributed.search(query, k=500) == local.search(query, k=500)


def test_a_cluster_updates_every_encoder_and_reports_an_invalid_token(
    cluster, tmp_path, images, monkeypatch
):
    def get_distances_by_path(collection):
        hits = collection.search(make_png(1), k=99, encoder="ltp")
        return {hit.path: hit.distance for hit in hits}

    ray_options = "--ray", cluster.address
    run_cli("index", images, "--encoder", "lbp", cwd=tmp_path)
    run_cli("encoders", "add", "ltp", *ray_options, cwd=tmp_path)
    run_cli("index", write_files(images, {"new.png": 1}), *ray_options, cwd=tmp_path)
    with (
        Collection(tmp_path / "collection") as distributed,
        Collection(tmp_path / "local") as local,
    ):
        index_images(local, images, "ltp")
        assert get_distances_by_path(distributed) == get_distances_by_path(local)

    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    result = run_cli("index", images, *ray_options, expect_success=False, cwd=tmp_path)
    assert "token" in result.stderr.splitlines()[-1].lower()


def test_the_error_for_a_missing_ray_package_references_the_option(tmp_path, images, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")  # So that it is restored afterwards.
    with Collection(tmp_path / "collection") as collection, pytest.raises(SerupaError) as raised:
        index_images(collection, images, ray="unused")
    assert format_message(raised.value, Interface.CLI).startswith("--ray requires Ray")


def test_the_number_of_pending_futures_is_bounded():
    submitted = []

    def iter_futures():
        for index in range(100):
            submitted.append(index)
            (future := Future()).set_result(index)
            yield future

    results = iter_results_in_order(iter_futures(), max_pending=5)
    assert max(len(submitted) - index for index in results) == 5
