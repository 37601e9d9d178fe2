"""PostgreSQL in production configurations: a pooler, timeouts, encodings and shared databases."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.images import make_png, write_files
from harness.programs import run_cli
from serupa.collection import Collection
from serupa.errors import CatalogUnavailableError, SerupaError
from serupa.indexer.filtering.filters import Filter
from tests.support.collections import get_images_by_path, index_images, upload_image
from tests.support.programs import require_program

psycopg = pytest.importorskip("psycopg")


def execute_sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


def test_behind_pgbouncer_the_advisory_lock_excludes_indexers_but_not_searches(
    postgres, tmp_path, sample
):
    with (
        postgres.start_pgbouncer(
            require_program("pgbouncer", "/usr/sbin"), postgres.create_database()
        ) as url,
        Collection(tmp_path, database_url=url) as first,
        Collection(tmp_path, database_url=url) as second,
        ThreadPoolExecutor(6) as pool,
    ):
        index_images(first, sample)
        for lock_holder, other in ((first, second), (second, first)):
            with lock_holder.catalog.acquire_indexer_lock():
                results = pool.map(first.search, map(make_png, range(60)))
                assert set(map(len, results)) == {16}
                with pytest.raises(SerupaError, match="Another indexer"):
                    index_images(other, sample)
        assert index_images(second, sample).added == 0


def test_idle_timeouts_do_not_release_the_advisory_lock(postgres, tmp_path, sample):
    timeouts = ["idle_session_timeout = 200", "idle_in_transaction_session_timeout = 200"]
    url = postgres.create_database(settings=timeouts)
    with Collection(tmp_path, database_url=url) as first, first.catalog.acquire_indexer_lock():
        time.sleep(0.6)
        with (
            Collection(tmp_path, database_url=url) as second,
            pytest.raises(SerupaError, match="Another indexer"),
        ):
            index_images(second, sample)


def test_an_indexer_stops_writing_after_it_loses_the_advisory_lock(postgres, tmp_path, sample):
    url = postgres.create_database()

    def terminate_lock_holder(stage, done, total):
        if (stage, done) == ("Embedding", 1):
            execute_sql(
                url,
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'",
            )

    with Collection(tmp_path, database_url=url) as collection:
        with pytest.raises(SerupaError, match="held the indexer lock was closed"):
            index_images(collection, sample, progress=terminate_lock_holder)
        assert index_images(collection, sample).added == 48


def test_a_new_collection_accepts_sql_ascii_and_rejects_latin1(postgres, tmp_path):
    image_directory = write_files(tmp_path / "images", {"東京/1.png": 1})
    ascii_url, latin1_url = (
        postgres.create_database(f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
        for encoding in ("SQL_ASCII", "LATIN1")
    )
    with Collection(tmp_path / "collection", database_url=ascii_url) as collection:
        index_images(collection, image_directory)
        assert get_images_by_path(collection)["東京/1.png"].label == "東京"
    command = ["index", image_directory, "--encoder", "lbp"]
    result = run_cli(*command, expect_success=False, cwd=tmp_path, database_url=latin1_url)
    assert "LATIN1" in result.stderr


def test_an_existing_latin1_collection_opens_and_reports_unencodable_text(
    postgres, tmp_path, sample, monkeypatch
):
    url = postgres.create_database("ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    with Collection(tmp_path, database_url=url) as collection:
        monkeypatch.setattr(collection.catalog.backend, "prepare_database", lambda: None)
        index_images(collection, sample)
        assert upload_image(collection, make_png(1), label="crème").label == "crème"
        with pytest.raises(CatalogUnavailableError, match="ENCODING 'UTF8'"):
            upload_image(collection, make_png(1), label="東京")


@pytest.mark.parametrize("version", ["0001", "3f2a9c"])
def test_another_programs_database_is_rejected(postgres, tmp_path, sample, version):
    url = postgres.create_database()
    execute_sql(url, f"CREATE TABLE alembic_version AS SELECT '{version}' AS version_num")
    message = run_cli("index", sample, expect_success=False, cwd=tmp_path, database_url=url).stderr
    assert "Another program" in message
    assert "SERUPA_DATABASE_URL" in message


@pytest.mark.slow
def test_connect_timeout_in_the_url_overrides_the_default(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        port = unresponsive_server.getsockname()[1]
        url = f"postgresql://u@127.0.0.1:{port}/d?connect_timeout=4"
        start_time = time.monotonic()
        with (
            Collection(tmp_path, database_url=url) as collection,
            pytest.raises(CatalogUnavailableError),
        ):
            collection.get_info()
    assert time.monotonic() - start_time >= 4


def test_errors_name_the_setting_that_selects_the_database(postgres, tmp_path):
    message = run_cli(
        "status", expect_success=False, cwd=tmp_path, database_url=postgres.create_database()
    ).stderr
    assert "SERUPA_DATABASE_URL" in message
    assert "--collection" not in message


def test_a_filter_of_200_fields_runs_within_the_statement_timeout(collection, sample):
    index_images(collection, sample)
    fields = {f"f{index}": "1" for index in range(200)}
    expected_id = upload_image(collection, make_png(1), **fields).id
    upload_image(collection, make_png(2), **fields | {"f199": "2"})
    upload_image(collection, make_png(3), **fields | {"f0": "2", "F1": "1"})
    with collection.catalog.read_transaction() as reader:
        if reader.connection.dialect.name == "postgresql":
            reader.connection.exec_driver_sql("SET LOCAL statement_timeout = 3000")
        images = reader.list_images(0, 9, Filter(exact_values=tuple(fields.items())))
    assert [image.id for image in images] == [expected_id]
    assert [hit.id for hit in collection.search(make_png(5), where=fields)] == [expected_id]
