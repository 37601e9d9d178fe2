"""The migration to format 3 keeps the filters that 0.2.0 answered correctly, and its rows."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

import serupa
from harness.images import make_png, write_files
from harness.programs import PROJECT_ROOT
from harness.web_server import MockWebServer
from serupa import migrations


def copy_format_2_catalog(sqlite_path, target_engine):
    """Create format 2's tables in `target_engine`, and copy every row of the SQLite catalog."""
    source_engine = sa.create_engine(f"sqlite:///{sqlite_path}", poolclass=sa.NullPool)
    with source_engine.connect() as source, target_engine.begin() as target:
        alembic_config = config.Config(attributes={"connection": target})
        alembic_config.set_main_option("script_location", str(Path(migrations.__file__).parent))
        command.upgrade(alembic_config, "0002")
        (metadata := sa.MetaData()).reflect(target)
        for table in metadata.sorted_tables:
            target.execute(table.delete())
            if rows := source.execute(sa.select(table)).mappings().all():
                target.execute(table.insert(), rows)


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-2-ambiguous", tmp_path / "fixture")


@pytest.fixture
def collection(directory, database_url):
    """The fixture's collection, still in format 2, on each database."""
    with serupa.Collection(directory / "collection", database_url=database_url) as stored:
        if database_url:
            sqlite_path = directory / "collection/catalog.sqlite"
            copy_format_2_catalog(sqlite_path, stored.catalog.backend.write_engine)
        yield stored


def list_ids(collection, expression):
    return [record.id for record in collection.images(where=expression)]


def test_correct_filters_are_kept_and_a_wrong_one_is_fixed(collection):
    expected = {
        "weight<10": [2, 3, 5],
        "weight=5125": [6],
        "weight:1.125": [2],
        "made<1900": [3, 5],
        "cost>150000": [3],
        "taken=2024-03-01": [2],
        "price<=20": [2],  # 0.2.0 also matched 20.99.
        "taken<2024-02-29T20:00Z": [2],
    }
    assert {expression: list_ids(collection, expression) for expression in expected} == expected
    assert "gone" not in [field.name for field in collection.fields()]


def test_a_workbooks_numbers_survive_below_an_edit_and_in_a_tombstone(collection, directory):
    collection.index(directory / "images")
    collection.revert(3)
    collection.undelete(4)
    assert list_ids(collection, "weight<10") == [2, 3, 4, 5]


def test_a_migrated_row_does_not_pass_to_an_unrelated_file(collection, directory):
    (directory / "images/01.png").unlink()
    write_files(directory / "images", {"loans/01.png": 80})
    collection.index(directory / "images", metadata=directory / "metadata.xlsx", prune=True)
    assert [record.label for record in collection.images(folder="loans")] == [None]


@pytest.mark.postgres
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_dry_run_does_not_migrate_postgresql(collection):
    for _ in range(2):
        with pytest.raises(serupa.SerupaError, match="has an older format"):
            collection.index(dry_run=True)


def test_a_manifest_keeps_its_url_column_and_its_long_urls(directory, tmp_path):
    with MockWebServer() as server:
        path = "/" + "a" * 2000
        image = (directory / "images/01.png").read_bytes()
        server.routes = {path: image, "/thumbnail": make_png(80)}
        url, manifest = server.url + path, tmp_path / "feed.csv"
        manifest.write_text(f"url,thumbnailUrl\n{url},{server.url}/thumbnail\n")
        with (
            closing(sqlite3.connect(directory / "collection/catalog.sqlite")) as database,
            database,
        ):
            database.execute(
                "INSERT INTO sources SELECT ?, 'feed', 'urls', ?, 1, 64, NULL, id, '{}' FROM sheet",
                (b"\0feed", bytes(manifest)),
            )
            [[image_id]] = database.execute("SELECT id FROM images WHERE path = '01.png'")
            update = "UPDATE images SET source = 'feed', path = ? WHERE id = ?"
            database.execute(update, (url, image_id))
            update = "UPDATE files SET path = ? WHERE image_id = ?"
            database.execute(update, (f"\0feed/{url}".encode(), image_id))
        with serupa.Collection(directory / "collection") as collection:
            report = collection.index(manifest, prune=True)
            assert (report.added, report.moved, report.removed) == (0, 0, 0)
            assert (collection.get(image_id).path, report.unused_image_columns) == (
                url,
                ("thumbnailUrl",),
            )
