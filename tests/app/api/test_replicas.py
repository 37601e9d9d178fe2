"""Tests several service replicas that share one PostgreSQL database."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.images import make_png
from harness.programs import run_cli, start_server, wait_until


@pytest.fixture
def shared_url(postgres, indexed):
    url = postgres.create_database()
    assert "Copied 48 images" in run_cli("copy", indexed, url).stdout
    return url


@pytest.fixture
def replicas(shared_url, tmp_path):
    with (
        start_server(tmp_path / "a", database_url=shared_url, api_key="k") as first,
        start_server(tmp_path / "b", database_url=shared_url, api_key="k") as second,
    ):
        yield first, second


def get_ranking(service, image):
    return [
        (result["id"], result["distance"], result["metadata"])
        for result in service.search(image, k=1000)
    ]


def test_concurrent_writes_are_visible_on_every_replica(replicas):
    def write_and_verify(seed):
        writer, reader = replicas[seed % 2], replicas[1 - seed % 2]
        image_id = writer.post("/images", content=make_png(seed)).json()["id"]
        assert reader.search(make_png(seed), k=1)[0]["id"] == image_id
        if seed % 3 == 0:
            assert reader.delete(f"/images/{image_id}").status_code == 204
            assert writer.search(make_png(seed), k=1)[0]["distance"] > 0

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_and_verify, range(90)))
    first, second = (get_ranking(replica, make_png(0)) for replica in replicas)
    assert first == second
    assert len(first) == 48 + 60


def test_replicas_recover_from_a_database_outage(replicas, postgres, query):
    postgres.stop()
    try:
        for replica in replicas:
            response = replica.post("/search", content=query)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert replica.get("/healthz").status_code == 200
            assert replica.get("/readyz").status_code == 503
    finally:
        postgres.start()
    for replica in replicas:
        wait_until(lambda replica=replica: replica.get("/readyz").status_code == 200)
        assert replica.search(query)[0]["distance"] == 0


def test_copy_round_trip_through_postgres_preserves_the_collection(
    service, replicas, shared_url, tmp_path, query, sample
):
    assert get_ranking(replicas[0], query) == get_ranking(service, query)
    replicas[0].post("/images", content=make_png(1))
    replicas[0].delete("/images/1")
    run_cli("copy", shared_url, tmp_path / "restored")
    result = run_cli("index", sample, collection=tmp_path / "restored")
    assert result.stdout.startswith("0 added, 0 changed")
    with start_server(tmp_path / "restored") as restored:
        assert get_ranking(restored, query) == get_ranking(replicas[1], query)
        assert restored.get("/images/49/file").content == make_png(1)
    assert (
        "empty" in run_cli("copy", tmp_path / "restored", shared_url, expect_success=False).stderr
    )


def test_error_message_omits_the_database_password(shared_url):
    invalid_url = shared_url.replace("serupa@", "nobody:hunter2@")
    message = run_cli("status", expect_success=False, database_url=invalid_url).stderr
    assert "nobody" in message
    assert "hunter2" not in message
